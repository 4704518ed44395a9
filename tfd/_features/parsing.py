"""The `tf.io` parsing functions."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tfd import _core
from tfd._features.arrays import Record, from_tensor
from tfd._features.nested import Nested, to_columns, to_sample
from tfd._features.parser import Parser, cached_parser
from tfd._features.specs import FixedLenSequenceFeature

Specs = Mapping[str, Any]
Values = dict[str, Any]


def _parse(records: Iterable[Record], parser: Parser) -> tuple[dict[str, Nested], dict[str, Nested]]:
    if isinstance(records, np.ndarray) and records.dtype.kind == "S":
        raise TypeError("NumPy's bytes dtype drops trailing zero bytes. Pass a list, or an object array.")
    batch = _core.Batch([*records])
    return parser.finish(parser.kernel.parse([batch])[0], "record {}".format)


def parse_single_example(record: Record, features: Specs) -> Values:
    """Parse one Example.

    Args:
        record: The serialized Example.
        features: Specs by name, such as `FixedLenFeature`, from tfd or `tf.io`.

    Returns:
        Values by name: NumPy scalars and arrays, and `bytes` or lists of them.

    Raises:
        SchemaError: A spec is invalid, or the record is malformed or does not match it.
    """
    record, parser = from_tensor(record), cached_parser(features, None, False)
    sample = parser.prepared and parser.prepared.sample_of(record, True)
    return sample or to_sample(_parse([record], parser)[0])


def parse_example(records: Iterable[Record] | Record, features: Specs) -> Values:
    """Parse a batch of Examples into columns.

    Args:
        records: Serialized Examples. One record's bytes are parsed as by `parse_single_example`.
        features: Specs by name, such as `FixedLenFeature`, from tfd or `tf.io`.

    Returns:
        An array or `Ragged` for each name, with a row for each record.

    Raises:
        SchemaError: A spec is invalid, or a record is malformed or does not match it.
    """
    records = from_tensor(records)
    if isinstance(records, Record):
        return parse_single_example(records, features)
    return to_columns(_parse(records, cached_parser(features, None, False))[0])


def parse_single_sequence_example(
    record: Record, context_features: Specs | None = None, sequence_features: Specs | None = None
) -> tuple[Values, Values]:
    """Parse one SequenceExample.

    Args:
        record: The serialized SequenceExample.
        context_features: Specs by name, for the context.
        sequence_features: Specs by name, for the feature lists.

    Returns:
        The context's values and the feature lists' values, each by name.

    Raises:
        SchemaError: A spec is invalid, or the record is malformed or does not match it.
    """
    context, lists = _parse([from_tensor(record)], cached_parser(context_features, sequence_features, True))
    return to_sample(context), to_sample(lists)


def parse_sequence_example(
    records: Iterable[Record] | Record,
    context_features: Specs | None = None,
    sequence_features: Specs | None = None,
) -> tuple[Values, Values, Values]:
    """Parse a batch of SequenceExamples into columns.

    Args:
        records: Serialized SequenceExamples. One record's bytes give results without the batch axis.
        context_features: Specs by name, for the context.
        sequence_features: Specs by name, for the feature lists.

    Returns:
        The context's columns, the feature lists' columns, and the step counts of the padded lists.

    Raises:
        SchemaError: A spec is invalid, or a record is malformed or does not match it.
    """
    records, parser = from_tensor(records), cached_parser(context_features, sequence_features, True)
    context, lists = _parse([records] if isinstance(records, Record) else records, parser)
    padded = [name for name, spec in parser.list_specs.items() if isinstance(spec, FixedLenSequenceFeature)]
    lengths = {name: np.diff(lists[name].levels[-1]) for name in padded}
    if isinstance(records, Record):
        return to_sample(context), to_sample(lists), {name: lengths[name][0] for name in padded}
    return to_columns(context), to_columns(lists), lengths
