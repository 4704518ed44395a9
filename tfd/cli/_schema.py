"""The schema that `tfd info` shows, inferred from a dataset's first records."""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import tfd
from tfd._index.request import Request
from tfd._inputs.resolve import Files
from tfd._read.table import Access
from tfd._read.tables import TarTable
from tfd.cli import _console as console
from tfd.cli import _source as source
from tfd.cli._records import from_payload

_TAR_SAMPLES = 100
_LABELS = {"features": "Features", "feature_lists": "Lists"}


def infer(files: Files, args: argparse.Namespace) -> dict[str, Any] | None:
    """The schema as JSON holds it, or None if the records are not Examples."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tfd.DataWarning)  # Opening the index has told of the damage.
        if files.format == "tar":
            return {"fields": _tar_fields(files, args)}
        first = next(iter(tfd.read_records(files.paths, on_corrupt=args.on_corrupt)), None)
        if first is None or from_payload(first).opaque is not None:
            return None
        specs = partial(tfd.infer_features, files.paths, on_corrupt=args.on_corrupt)
        try:
            return {"features": _described(specs()), "feature_lists": _described(specs(feature_lists=True))}
        except tfd.SchemaError as error:
            console.warn(f"the first records have no common schema: {error}")
            return None


def _tar_fields(files: Files, args: argparse.Namespace) -> list[str]:
    """From the index alone, so that no member is read or inflated."""
    request = Request.of(files, index_file=args.index_file, on_corrupt=args.on_corrupt)
    opened = TarTable(request, Access(key_rule=source.key_rule(args)))
    first = range(min(_TAR_SAMPLES, len(opened)))
    try:
        return sorted({name for i in first for name in opened.reader.places(i)})
    finally:
        opened.close()


def _described(specs: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: {
            "dtype": spec.dtype,
            "shape": None if isinstance(spec, tfd.VarLenFeature) else list(spec.shape),
        }
        for name, spec in sorted(specs.items())
    }


def rows(schema: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Labels and text. Only the first row of each part has a label."""
    if schema.get("fields"):
        yield "Fields", ", ".join(schema["fields"])
    for part, label in _LABELS.items():
        features = {console.shown(name): feature for name, feature in schema.get(part, {}).items()}
        width = max(map(len, features), default=0)
        for number, (name, feature) in enumerate(features.items()):
            shape = "[variable]" if feature["shape"] is None else feature["shape"] or ""
            yield "" if number else label, f"{name:<{width}}  {feature['dtype']}{shape}"
