"""Opening the data that a command line names. The subcommands that read records get them only from here."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator, Sequence
from typing import Any

import tfd
from tfd.cli import console
from tfd.cli.records import Record, from_payload
from tfd.storage.inputs import is_data
from tfd.storage.sniff import sniff

FORMAT_NAMES = {"tfrecord": "TFRecord", "tar": "tar"}


def data_paths(words: Sequence[str]) -> list[str]:
    """Leave out what a shell's `data/*` takes in and a quoted glob does not: the index, a README."""
    strays = {
        word
        for word in words
        if os.path.isfile(word) and not is_data(word, None, True) and sniff(word).format is None
    }
    kept = [word for word in words if word not in strays]
    if not kept:
        return list(words)  # Reading them gives the better error.
    for word in sorted(strays):
        if not word.endswith((".index", ".tar_index", ".lock")):
            console.warn(f"ignoring {word}, which is not a data file")
    return kept


def key_feature(args: argparse.Namespace) -> str:
    return "key" if args.key_feature is None else str(args.key_feature)


def index_options(args: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `tfd.index` functions, which also take data that has no keys."""
    key = "auto" if args.key_feature is None else args.key_feature
    return {"key": key, "index_file": args.index_file, "on_corrupt": args.on_corrupt}


def in_order(paths: Sequence[str], on_corrupt: Any = "raise") -> Iterator[Record]:
    """Every record, without an index."""
    return map(from_payload, tfd.read_records(data_paths(paths), on_corrupt=on_corrupt))


class ByKey:
    """Records by key, through the index."""

    def __init__(self, paths: Sequence[str], args: argparse.Namespace) -> None:
        self._reader = tfd.TFRecordRandomAccess(
            data_paths(paths),
            key_feature_name=key_feature(args),
            index_file=args.index_file,
            on_corrupt=args.on_corrupt,
        )

    def __enter__(self) -> ByKey:
        return self

    def __exit__(self, *_: object) -> None:
        self._reader.close()

    def __iter__(self) -> Iterator[str]:
        return iter(self._reader)

    def get(self, key: str) -> Record | None:
        payload = self._reader.get_raw(key)
        return None if payload is None else from_payload(payload)
