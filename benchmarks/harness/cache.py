"""Files and folders that are made once and kept between runs."""

import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path


def cached(path: Path, make: Callable[[Path], None]) -> Path:
    """Return `path`. If it is missing, `make` writes it under another name, so a cut run leaves no half."""
    if not path.exists():
        print(f"making {path}", file=sys.stderr, flush=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="partial-", dir=path.parent) as folder:
            partial = Path(folder) / path.name
            make(partial)
            partial.rename(path)
        os.sync()
    return path
