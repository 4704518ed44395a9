"""A file that declares more than there is memory for gives one line that names it."""

import struct
import sys

import pytest
import zstandard

from tests.support import frame, masked_crc, run_python
from tests.support.tar import END, sparse

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")

CAPPED = """
import resource, sys, tfd
from tfd._storage.local import local
from tfd import wds
from tfd._formats.tar.archive import Archive
path = sys.argv[1]
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 30),) * 2)
for call in sys.argv[2:]:
    try:
        eval(call)
    except tfd.Error as error:
        print(isinstance(error, MemoryError), error)
"""


def assert_each_names(path, *calls):
    lines = run_python(CAPPED, path, *calls).stdout.splitlines()
    assert [line.startswith("True ") and str(path) in line for line in lines] == [True] * len(calls)


def test_a_sparse_member(tmp_path):
    path = tmp_path / "a.tar"
    path.write_bytes(sparse("gnu", "a.bin", 3_500_000_000, [(0, b"x")]) + END)
    assert_each_names(
        path,
        "tfd.Dataset(path)[0]",
        "list(tfd.Dataset(path))",
        "tfd.TarRandomAccess(path)['a']",
        "list(wds.WebDataset(path, shardshuffle=False))",
        "list(Archive(local(path), 'last_dot').samples())",
    )


@pytest.mark.parametrize("declared", ["record", "window"])
def test_a_small_zstd_file(tmp_path, declared):
    path, length = tmp_path / "a.tfrecord.zst", struct.pack("<Q", 3_000_000_000)
    if declared == "record":
        header = length + struct.pack("<I", masked_crc(length))
        path.write_bytes(zstandard.compress(header + bytes(40 << 20)))
    else:  # A frame with a window of 2 GiB, and one raw block.
        block = (len(frame(b"a")) << 3 | 1).to_bytes(3, "little") + frame(b"a")
        path.write_bytes(b"\x28\xb5\x2f\xfd\x00" + bytes([(31 - 10) << 3]) + block)
    assert_each_names(
        path,
        "list(tfd.read_records(path, on_corrupt='skip'))",
        "tfd.Dataset(path)",
        "tfd.repair(path, path + '.out')",
    )
