"""Imports the packages that only some uses of tfd need."""

from __future__ import annotations

import importlib
from typing import Any

from tfd._util.fork import FORK_BARRIER
from tfd.errors import Error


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


def require_extra(module: str, package: str, purpose: str) -> Any:
    """Import `module`, which pip knows as `package`. `purpose` starts the error: "Reading zstd files"."""
    try:
        return import_late(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # The package is there, but lacks something of its own.
        noun, pronoun = ("packages", "them") if " " in package else ("package", "it")
        names = package.replace(" ", " and ")
        message = f"{purpose} needs the {noun} {names}. Install {pronoun} with: pip install {package}"
        raise MissingExtra(message, name=module) from None
