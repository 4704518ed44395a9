"""A file that waits for its server holds up no other."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tfd._storage.locate import locate

fsspec = pytest.importorskip("fsspec")


def test_the_sizes_of_several_files_are_asked_for_at_once():
    together = threading.Barrier(4, timeout=5)

    class Slow(fsspec.AbstractFileSystem):
        protocol, cachable = "slow", False

        def info(self, path, **options):
            together.wait()
            return {"name": path, "type": "file", "size": len(path)}

    with ThreadPoolExecutor(4) as pool:
        sizes = pool.map(lambda name: locate(name, fs=Slow()).stat().size, ["a", "bb", "ccc", "dddd"])
    assert list(sizes) == [1, 2, 3, 4]
