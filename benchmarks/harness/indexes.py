"""tfd's indexes of the datasets, kept between runs."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.harness import page_cache
from tfd._index.container import VERSION


def warm_index(folder: Path, suffix: str, open_reader: Callable[[Path], Any]) -> Path:
    """An index in the page cache as a plain read or a copy leaves it: in small pages, the slowest state."""
    path = folder / f"tfd-v{VERSION}{suffix}"
    if not path.exists():
        for old in folder.glob(f"tfd-*{suffix}"):
            old.unlink()
        built = folder / f"tfd-built{suffix}"
        open_reader(built).close()
        shutil.copyfile(built, path)
        built.unlink()
    page_cache.warm([path])
    return path
