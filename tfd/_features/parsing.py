"""The `tf.io` parsing functions."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tfd import _core
from tfd._features.nested import Nested, to_columns, to_samples
from tfd._features.parser import Parser, parser_of
from tfd._features.specs import FixedLenSequenceFeature

Record = bytes | bytearray | memoryview
Specs = Mapping[str, Any]
Values = dict[str, Any]


def _plain(records: Any) -> Any:
    return records.numpy() if hasattr(records, "numpy") else records


def _parse(records: Iterable[Record], parser: Parser) -> tuple[dict[str, Nested], dict[str, Nested]]:
    if isinstance(records, np.ndarray) and records.dtype.kind == "S":
        raise TypeError("NumPy's bytes dtype drops trailing zero bytes. Pass a list, or an object array.")
    batch = _core.Batch([*records])
    return parser.finish(parser.kernel.parse([batch])[0], "record {}".format)


def parse_single_example(record: Record, features: Specs) -> Values:
    """One Example's features: NumPy scalars and arrays, and `bytes` or lists of them."""
    return to_samples(_parse([_plain(record)], parser_of(features, None, False))[0], 1)[0]


def parse_example(records: Iterable[Record] | Record, features: Specs) -> Values:
    """The columns of a batch of Examples. Given one record's bytes, the same as `parse_single_example`."""
    records = _plain(records)
    if isinstance(records, Record):
        return parse_single_example(records, features)
    return to_columns(_parse(records, parser_of(features, None, False))[0])


def parse_single_sequence_example(
    record: Record, context_features: Specs | None = None, sequence_features: Specs | None = None
) -> tuple[Values, Values]:
    """One SequenceExample's context and feature lists."""
    context, lists = _parse([_plain(record)], parser_of(context_features, sequence_features, True))
    return to_samples(context, 1)[0], to_samples(lists, 1)[0]


def parse_sequence_example(
    records: Iterable[Record] | Record,
    context_features: Specs | None = None,
    sequence_features: Specs | None = None,
) -> tuple[Values, Values, Values]:
    """The columns of a batch's context and feature lists, and the step counts of the padded lists."""
    records, parser = _plain(records), parser_of(context_features, sequence_features, True)
    context, lists = _parse([records] if isinstance(records, Record) else records, parser)
    padded = [name for name, spec in parser.list_specs.items() if isinstance(spec, FixedLenSequenceFeature)]
    lengths = {name: np.diff(lists[name].levels[-1]) for name in padded}
    if isinstance(records, Record):
        return to_samples(context, 1)[0], to_samples(lists, 1)[0], {name: lengths[name][0] for name in padded}
    return to_columns(context), to_columns(lists), lengths
