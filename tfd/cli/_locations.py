"""Turns a command line's URLs into ones that carry --storage-options and print without credentials."""

from __future__ import annotations

import argparse

from tfd._storage.locate import locate_all, locate_output
from tfd._storage.store import Location
from tfd.errors import InputError


def _usable(path: Location) -> Location:
    try:
        path.store.connect()
    except InputError:
        raise
    except (ValueError, TypeError, ImportError) as error:
        detail = path.store.scrub(str(error), path).rstrip(".")
        advice = "" if isinstance(error, ImportError) else " Check the URL and --storage-options."
        raise InputError(f"Cannot open {path}: {detail}.{advice}") from None
    return path


def locate_inputs(args: argparse.Namespace, words: list[str]) -> list[Location]:
    """Locate `words`, and then the outputs in `args`, whose credentials depend on the inputs'."""
    paths = list(map(_usable, locate_all(words, options=args.storage_options)))
    remote = next((path for path in paths if not path.store.is_mounted), None)
    for name in ("index_file", "output_dir", "output"):
        if output := getattr(args, name, None):
            setattr(args, name, _usable(locate_output(output, None, args.storage_options, remote)))
    return paths


def locate(args: argparse.Namespace) -> None:
    if hasattr(args, "paths"):
        args.paths = locate_inputs(args, args.paths)
    elif hasattr(args, "path"):
        (args.path,) = locate_inputs(args, [args.path])
