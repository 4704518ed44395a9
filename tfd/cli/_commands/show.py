"""`tfd show`: the first samples as one HTML page."""

from __future__ import annotations

import argparse
import sys

from tfd._formats.sniff import compression_of
from tfd._inputs.names import format_by_name
from tfd._storage.atomic import is_stream
from tfd._storage.local import local
from tfd._storage.outputs import writing
from tfd._storage.store import Location
from tfd._tfds.prepared import prepared_in
from tfd.cli import _console as console
from tfd.cli import _source as source
from tfd.cli import _tfds as tfds
from tfd.cli._page import contents, layout

_DEFAULT_FILE = "tfd-show.html"
_SNIFF_BYTES = 1 << 16


def run(args: argparse.Namespace) -> None:
    path = args.output or local(_DEFAULT_FILE if sys.stdout.isatty() else "-")
    piped, target = path.text in ("-", "/dev/stdout"), path.resolved()
    existed = not piped and not is_stream(path) and target.is_file()
    if existed and _holds_data(target):
        raise console.UsageFailure(f"{path} holds data. Give -o another name, such as samples.html.")
    page = layout.render(_contents(args), args.limit)
    if piped:
        console.raw(page)
        return
    with writing(path, replace=existed) as file:
        file.write(page)
    console.note(f"Wrote {path}")


def _holds_data(path: Location) -> bool:
    """Return whether a file is anything but text, so that even damaged data is not replaced."""
    if not path.stat().size:
        return False
    with path.open() as file:
        head = file.read_at(0, _SNIFF_BYTES)
    return bool(format_by_name(path.name) or b"\0" in head or compression_of(head))


def _contents(args: argparse.Namespace) -> contents.PageContents:
    if (
        len(args.paths) == 1
        and args.paths[0] is not source.STDIN
        and (directories := prepared_in(args.paths))
    ):
        tfds.check_options(args)
        return contents.of_tfds(directories[0], args.split)
    if args.split is not None:
        raise console.UsageFailure("--split is for one prepared TFDS directory")
    return contents.of_files(source.files_to_read(args.paths, args), args)
