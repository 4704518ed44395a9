"""tfd's indexes of the datasets, kept between runs."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.harness import page_cache
from tfd._index.container import VERSION


def warm_index(folder: Path, suffix: str, open_reader: Callable[[Path], Any]) -> Path:
    """An index that is in the page cache as tfd left it there; one that is not is built again.

    Never pass it to `page_cache.warm`: tfd writes and maps its index in huge pages, and a plain read would
    bring it back in small ones.
    """
    path = folder / f"tfd-v{VERSION}{suffix}"
    if not path.exists() or not page_cache.is_resident(path):
        for old in folder.glob(f"tfd-*{suffix}"):
            old.unlink()
        open_reader(path).close()
        with open(path, "rb") as file:
            os.fsync(file.fileno())
    return path
