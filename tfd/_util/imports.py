"""Imports the packages that only some uses of tfd need."""

from __future__ import annotations

import importlib
import shlex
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


def install_command(packages: str) -> str:
    """Return the command that installs space-separated `packages`, in the versions that tfd's extras need.

    It does not name an extra: `pip install tfd[s3]` may fetch the unrelated tfd of PyPI.
    """
    installed = import_late("importlib.metadata").distributions(name="tfd")
    specs = [spec.partition(";")[0].strip() for each in installed for spec in each.requires or ()]
    floors = {spec.partition(">=")[0]: spec for spec in reversed(specs)}
    return f"pip install {shlex.join(floors.get(name, name) for name in packages.split())}"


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
