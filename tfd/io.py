"""The names of `tf.io` that concern records, with TensorFlow's arguments. Results are NumPy, not tensors.

`name` and `example_names` only label things in TensorFlow, and are ignored.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tfd._features import parsing
from tfd._features.arrays import Record
from tfd._features.parsing import Specs, Values
from tfd._features.specs import (
    FixedLenFeature,
    FixedLenSequenceFeature,
    RaggedFeature,
    SparseFeature,
    VarLenFeature,
)
from tfd._features.tensors import decode_raw, parse_tensor, serialize_tensor
from tfd.errors import InputError
from tfd.writer import tf_writer

__all__ = [
    "FixedLenFeature",
    "FixedLenSequenceFeature",
    "RaggedFeature",
    "SparseFeature",
    "TFRecordOptions",
    "TFRecordWriter",
    "VarLenFeature",
    "decode_raw",
    "parse_example",
    "parse_sequence_example",
    "parse_single_example",
    "parse_single_sequence_example",
    "parse_tensor",
    "serialize_tensor",
]

# The numbers are those of TensorFlow 1's TFRecordCompressionType.
_COMPRESSIONS = {None: "", "": "", "ZLIB": "ZLIB", "GZIP": "GZIP", 0: "", 1: "ZLIB", 2: "GZIP"}


@dataclass
class TFRecordOptions:
    """How `TFRecordWriter` compresses. The arguments other than these two tune zlib, and are ignored.

    Args:
        compression_type: "GZIP", "ZLIB", or "" or None for none.
        compression_level: 0 (fastest) to 9 (smallest). None and -1 mean 6.

    Raises:
        InputError: The type is unknown.
    """

    compression_type: str | int | None = None
    flush_mode: int | None = None
    input_buffer_size: int | None = None
    output_buffer_size: int | None = None
    window_bits: int | None = None
    compression_level: int | None = None
    compression_method: int | None = None
    mem_level: int | None = None
    compression_strategy: int | None = None

    def __post_init__(self) -> None:
        self.get_compression_type_string(self)

    @classmethod
    def get_compression_type_string(cls, options: TFRecordOptions | str | int | None) -> str:
        """Return "GZIP", "ZLIB" or "" for some options or a compression type."""
        kind: Any = getattr(options, "compression_type", options)
        if kind not in _COMPRESSIONS:
            raise InputError(f"The compression type is 'GZIP', 'ZLIB' or '', not {kind!r}")
        return _COMPRESSIONS[kind]


class TFRecordWriter(tf_writer.TFRecordWriter):
    """A `tfd.TFRecordWriter` with TensorFlow's arguments. The file's suffix never chooses the compression.

    Args:
        path: The file or URL to write.
        options: A `TFRecordOptions`, from tfd or `tf.io`, or just its compression type.
        atomic: False writes in place, as TensorFlow does. By default, the file appears on `close()`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        options: TFRecordOptions | str | int | None = None,
        *,
        atomic: bool = True,
    ) -> None:
        compression = TFRecordOptions.get_compression_type_string(options).lower() or None
        level: Any = getattr(options, "compression_level", None)
        super().__init__(
            path, compression, compression_level=6 if level in (None, -1) else level, atomic=atomic
        )


def parse_example(
    serialized: Iterable[Record] | Record, features: Specs, example_names: Any = None, name: str | None = None
) -> Values:
    """Parse a batch of Examples into columns, as `tfd.parse_example` does."""
    return parsing.parse_example(serialized, features)


def parse_single_example(
    serialized: Record, features: Specs, example_names: Any = None, name: str | None = None
) -> Values:
    """Parse one Example, as `tfd.parse_single_example` does."""
    return parsing.parse_single_example(serialized, features)


def parse_sequence_example(
    serialized: Iterable[Record] | Record,
    context_features: Specs | None = None,
    sequence_features: Specs | None = None,
    example_names: Any = None,
    name: str | None = None,
) -> tuple[Values, Values, Values]:
    """Parse a batch of SequenceExamples, as `tfd.parse_sequence_example` does."""
    return parsing.parse_sequence_example(serialized, context_features, sequence_features)


def parse_single_sequence_example(
    serialized: Record,
    context_features: Specs | None = None,
    sequence_features: Specs | None = None,
    example_name: Any = None,
    name: str | None = None,
) -> tuple[Values, Values]:
    """Parse one SequenceExample, as `tfd.parse_single_sequence_example` does."""
    return parsing.parse_single_sequence_example(serialized, context_features, sequence_features)
