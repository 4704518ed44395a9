"""Turns a command line's URLs into ones that carry --storage-options and print without credentials."""

from __future__ import annotations

import argparse

from tfd._storage.locate import as_path
from tfd._storage.outputs import output_path
from tfd._storage.remote import Url, is_url
from tfd.errors import InputError


def _usable(path: str) -> str:
    if isinstance(path, Url):
        try:
            path.store.fs  # noqa: B018
        except InputError:
            raise
        except (ValueError, TypeError, ImportError) as error:
            detail = path.scrub(str(error)).rstrip(".")
            advice = "" if isinstance(error, ImportError) else " Check the URL and --storage-options."
            raise InputError(f"Cannot open {path}: {detail}.{advice}") from None
    return path


def located(word: str, args: argparse.Namespace) -> str:
    return _usable(as_path(word, storage_options=args.storage_options)) if is_url(word) else word


def locate_inputs(args: argparse.Namespace, words: list[str]) -> list[str]:
    """`words` as paths. The outputs in `args` follow, since their credentials depend on the inputs'."""
    paths = [located(word, args) for word in words]
    like = next((path for path in paths if isinstance(path, Url)), "")
    for name in ("index_file", "output_dir", "output"):
        if place := getattr(args, name, None):
            setattr(args, name, _usable(output_path(place, None, args.storage_options, like)))
    return paths


def locate(args: argparse.Namespace) -> None:
    if hasattr(args, "paths"):
        args.paths = locate_inputs(args, args.paths)
    elif hasattr(args, "path"):
        (args.path,) = locate_inputs(args, [args.path])
