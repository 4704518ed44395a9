"""`tfd show`: the first samples as one HTML page."""

from __future__ import annotations

import argparse
import os
import sys

from tfd.cli import console, source, tfds
from tfd.cli.page import contents, layout
from tfd.storage.atomic import AtomicFile
from tfd.storage.outputs import is_file
from tfd.storage.remote import is_url
from tfd.storage.sniff import sniff

_DEFAULT_FILE = "tfd-show.html"


def run(args: argparse.Namespace) -> None:
    path = args.output or (_DEFAULT_FILE if sys.stdout.isatty() else "-")
    if is_file(path) and (is_url(path) or os.path.getsize(path)) and sniff(path).format is not None:
        raise console.UsageFailure(f"{path} holds data. Give -o another name, such as samples.html.")
    page = layout.render(_contents(args), args.limit)
    if path == "-":
        console.raw(page)
        return
    with AtomicFile(path) as output:
        output.file.write(page)
    console.note(f"Wrote {path}")


def _contents(args: argparse.Namespace) -> contents.Contents:
    if len(args.paths) == 1 and (directories := tfds.prepared_in(args.paths)):
        tfds.check_options(args)
        return contents.of_tfds(directories[0], args.split)
    if args.split is not None:
        raise console.UsageFailure("--split is for one prepared TFDS directory")
    return contents.of_files(source.files_to_read(args.paths, args), args)
