"""tfd-utils' conversion functions. New code should call `tfd.convert`, which prints nothing."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable

from tfd._formats import TAR
from tfd._formats.tar.listing import KEY_RULES, KeyRule
from tfd._inputs.resolve import resolve
from tfd._storage.locate import PathLike, locate_output
from tfd._tools.convert import batch
from tfd._tools.convert.archive import Job, convert_archive
from tfd._util.checks import check_choice
from tfd._util.messages import escape, warn
from tfd.errors import InputError

__all__ = ["convert_tar_to_tfrecord", "convert_tars", "resolve_input_paths"]


def convert_tar_to_tfrecord(
    tar_path: PathLike, output_path: PathLike, *, key_rule: KeyRule = "last_dot"
) -> int:
    """Convert one archive, and return the number of records in the output. Raises as `tfd.convert` does."""
    check_choice("key_rule", key_rule, *KEY_RULES)
    source = locate_output(tar_path)
    output = locate_output(output_path, credentials_from=source)
    result = convert_archive(Job(source.absolute(), output.absolute(), key_rule))
    batch.warn_about(result, False, [])
    return result.records


def _print(line: str) -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(escape(line).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def convert_tars(
    input_paths: Iterable[PathLike],
    output_dir: PathLike | None,
    delete_after: bool,
    workers: int = batch.DEFAULT_WORKERS,
    *,
    key_rule: KeyRule = "last_dot",
) -> None:
    """Convert a list of archives, printing what becomes of each. A bad one is reported, and not raised."""
    jobs = batch.plan(input_paths, output_dir, delete_after, key_rule)
    batch.run_and_report(jobs, max(1, workers), _print, _print, warn)


def resolve_input_paths(path_spec: str | os.PathLike[str]) -> list[str]:
    """Return the sorted archives that a file, folder or pattern names, relative if it is. May be empty."""
    text = os.fspath(path_spec)
    if os.path.isfile(text):
        return [text]
    try:
        paths = sorted(map(str, resolve(text, TAR, strict=False).paths))
    except InputError:
        return []
    return paths if os.path.isabs(os.path.expanduser(text)) else [os.path.relpath(path) for path in paths]
