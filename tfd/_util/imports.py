"""Imports the packages that only some uses of tfd need."""

from __future__ import annotations

import importlib
from typing import Any

from tfd._util.fork import FORK_BARRIER
from tfd.errors import Error

# The oldest version of each optional package, as the extras in pyproject.toml give it.
FLOORS = {
    "adlfs": "2026.8",
    "aiohttp": "3.10",
    "av": "14.0.1",
    "cbor2": "5.6",
    "cramjam": "2.11",
    "cykooz.resizer": "4.0.1",
    "fsspec": "2025.9",
    "gcsfs": "2025.9",
    "huggingface-hub": "1.0",
    "lmdb": "1.4.1",
    "ml-dtypes": "0.4",
    "msgpack": "1.0.5",
    "paramiko": "3.4",
    "pillow": "10.3",
    "pyarrow": "20.0",
    "pyyaml": "6.0.1",
    "ray[data]": "2.49",
    "s3fs": "2025.9",
    "simplejpeg": "1.9",
    "tensorflow": "2.20",
    "tensorflow-datasets": "4.9.10",
    "torch": "2.13",
    "zstandard": "0.22",
}


class MissingExtra(Error, ImportError):
    """An optional package is needed, and is not installed."""


def import_late(module: str) -> Any:
    """Import a module on first use, from any thread."""
    with FORK_BARRIER:  # A fork during another thread's import leaves that module locked in the child.
        return importlib.import_module(module)


def import_if_installed(module: str) -> Any:
    """Import a top-level module, or return None if it is not installed."""
    try:
        return require_extra(module, module, "")
    except MissingExtra:
        return None


def install_command(packages: str) -> str:
    """Return the command that installs `packages`, which spaces separate.

    It does not name an extra: `pip install tfd[s3]` may fetch the unrelated tfd of PyPI.
    """
    specs = (f"'{name}>={FLOORS[name]}'" if name in FLOORS else name for name in packages.split())
    return f"pip install {' '.join(specs)}"


def missing_extra(module: str, packages: str, purpose: str) -> MissingExtra:
    """Return the error for a `module` that could not be imported."""
    names = packages.split()
    noun, pronoun = ("packages", "them") if len(names) > 1 else ("package", "it")
    needs = f"{purpose} needs the {noun} {' and '.join(names)}"
    return MissingExtra(f"{needs}. Install {pronoun} with: {install_command(packages)}", name=module)


def require_extra(module: str, packages: str, purpose: str) -> Any:
    """Import `module`, which pip knows as `packages`. `purpose` starts the error: "Reading zstd files"."""
    try:
        return import_late(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # The package is there, but lacks something of its own.
        raise missing_extra(module, packages, purpose) from None
