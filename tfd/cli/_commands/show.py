"""`tfd show`: the first samples as one HTML page."""

from __future__ import annotations

import argparse
import os
import sys

from tfd._formats.sniff import compression_of
from tfd._inputs.names import format_by_name
from tfd._storage.atomic import is_stream
from tfd._storage.files import open_file, size_and_stamp
from tfd._storage.outputs import is_file, writing
from tfd._storage.remote import is_url
from tfd._storage.window import FileStream, Window
from tfd.cli import _console as console
from tfd.cli import _source as source
from tfd.cli import _tfds as tfds
from tfd.cli._page import contents, layout

_DEFAULT_FILE = "tfd-show.html"
_LOOK_BYTES = 1 << 16


def run(args: argparse.Namespace) -> None:
    path = args.output or (_DEFAULT_FILE if sys.stdout.isatty() else "-")
    if path == "/dev/stdout":
        path = "-"
    target = path if is_url(path) else os.path.realpath(path)
    existed = path != "-" and not is_stream(path) and is_file(target)
    if existed and _holds_data(target):
        raise console.UsageFailure(f"{path} holds data. Give -o another name, such as samples.html.")
    page = layout.render(_contents(args), args.limit)
    if path == "-":
        console.raw(page)
        return
    with writing(path, replace=existed) as file:
        file.write(page)
    console.note(f"Wrote {path}")


def _holds_data(path: str) -> bool:
    """Whether it is anything but text, which a damaged data file is too."""
    if not size_and_stamp(path)[0]:
        return False
    with Window(FileStream(open_file(path))) as window:
        window.need(_LOOK_BYTES, ahead=0)
        head = bytes(window.data)
    return bool(format_by_name(path) or b"\0" in head or compression_of(head))


def _contents(args: argparse.Namespace) -> contents.Contents:
    if len(args.paths) == 1 and (directories := tfds.prepared_in(args.paths)):
        tfds.check_options(args)
        return contents.of_tfds(directories[0], args.split)
    if args.split is not None:
        raise console.UsageFailure("--split is for one prepared TFDS directory")
    return contents.of_files(source.files_to_read(args.paths, args), args)
