"""The Python side of the Example parser: turns specs into the kernel's columns, and those into features."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tfd import _core
from tfd._features import partitions, stored_arrays
from tfd._features.nested import Coordinates, Nested, Uniform, uniform_levels
from tfd._features.ragged import unchecked_ragged
from tfd._features.sparse import sorting_order
from tfd._features.specs import (
    KINDS,
    ArrayFeature,
    FixedLenFeature,
    FixedLenSequenceFeature,
    RaggedFeature,
    SparseFeature,
    Spec,
    UniformRowLength,
    VarLenFeature,
    default_values,
    normalize_specs,
)
from tfd.errors import SchemaError

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Describes, for an error message, where the record with this number in the batch came from.
Locate = Callable[[int], str]

OTHER_RECORDS = "Read such records with tfd.Dataset(files, YourMessage.FromString), or (files, bytes)."
DTYPES = {kind: dtype for dtype, kind in KINDS.items()}
_PLAIN = FixedLenFeature, VarLenFeature
_NEVER_LISTS = FixedLenFeature, SparseFeature, ArrayFeature

# Every reader of batches, by position or in order, imports this module. This affects the whole process.
if os.environ.get("TFD_TUNE_MALLOC") != "0":
    _core.keep_batch_memory()


class _Column(NamedTuple):
    """One stored feature to extract, with the fields that `_core.Parser` expects."""

    name: bytes
    in_lists: bool
    kind: str
    size: int = -1
    required: bool = False
    default: bytes | tuple[bytes, ...] | None = None
    kindless_is_missing: bool = True


class _Field(NamedTuple):
    name: str
    spec: Spec
    in_lists: bool
    column: int  # The column of its values. The columns of its keyed partitions or coordinates follow.
    padding: Any


class Parser:
    """Parses batches by specs for a record's features and its feature lists. Threads can share one.

    Features in `required` must be present even where their spec would allow their absence.

    Readers take one spec for both. They pass `listed`, the names in `features` that are known to be feature
    lists, and `resolve_lists` finds the others. Without it, `features` are only features, as in `tf.io`.

    With `nulls`, which is for Arrow output, any feature may be absent, and `Nested.absent` says where.
    """

    def __init__(
        self,
        features: Mapping[str, Any] | None,
        feature_lists: Mapping[str, Any] | None = None,
        *,
        sequence: bool = False,
        required: Collection[str] = (),
        listed: frozenset[str] | None = None,
        nulls: bool = False,
    ) -> None:
        self.specs, self.list_specs = normalize_specs(features), normalize_specs(feature_lists)
        self._sequence, self._required, self._listed = sequence, required, listed
        self._nulls = nulls
        self._variants: dict[str, Parser] = {}
        self._columns: list[_Column] = []
        self._fields: list[_Field] = []
        for in_lists, specs in ((False, self.specs), (True, self.list_specs)):
            for name, spec in specs.items():
                try:
                    self._add(name, spec, in_lists or self._is_listed(name, spec))
                except SchemaError as error:
                    raise SchemaError(f"Feature {name!r}: {error}") from None
        self.kernel = _core.Parser(list(self._columns), listed is not None, nulls)
        self.prepared = self._prepare()

    def _prepare(self) -> _core.Prepared | None:
        """Return the kernel's form of specs whose results need no padding, partitions or feature lists."""
        specs = [field.spec for field in self._fields if not field.in_lists]
        if len(specs) < len(self._fields) or not all(isinstance(spec, _PLAIN) for spec in specs):
            return None
        shapes = tuple(tuple(spec.shape) if isinstance(spec, FixedLenFeature) else None for spec in specs)
        return _core.Prepared(self.kernel, tuple(self.specs), shapes, unchecked_ragged)

    def __getstate__(self) -> tuple[Any, ...]:
        return self.specs, self.list_specs, self._sequence, self._required, self._listed, self._nulls

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Parser.__init__(
            self,
            state[0],
            state[1],
            sequence=state[2],
            required=state[3],
            listed=state[4],
            nulls=any(state[5:]),
        )

    def _is_listed(self, name: str, spec: Spec) -> bool:
        only_for_lists = isinstance(spec, FixedLenSequenceFeature) and not spec.allow_missing
        return self._listed is not None and (only_for_lists or name in self._listed)

    def _add(self, name: str, spec: Spec, in_lists: bool) -> None:
        stored = (
            spec.value_key if isinstance(spec, (RaggedFeature, SparseFeature)) and spec.value_key else name
        )
        kind = "bytes" if isinstance(spec, ArrayFeature) else KINDS[spec.dtype]
        column = _Column(_encode(stored), in_lists, kind, required=name in self._required)
        padding = None
        if in_lists and isinstance(spec, (FixedLenFeature, ArrayFeature)):
            raise SchemaError(f"a feature list takes FixedLenSequenceFeature, not {type(spec).__name__}")
        if isinstance(spec, ArrayFeature):
            blank = (stored_arrays.stored_form(spec),) if self._nulls else None
            column = column._replace(size=1, required=True, default=blank)
        elif isinstance(spec, FixedLenFeature):
            size, default = math.prod(spec.shape), None
            if spec.default_value is not None:
                values = default_values(spec.default_value, spec.dtype, size)
                default = tuple(values) if spec.dtype == "string" else values.tobytes()
            elif self._nulls:
                default = (b"",) * size if spec.dtype == "string" else np.zeros(size, spec.dtype).tobytes()
            column = column._replace(
                size=size, required=True, default=default, kindless_is_missing=not self._sequence
            )
        elif isinstance(spec, FixedLenSequenceFeature):
            padding = b"" if spec.dtype == "string" else 0
            if in_lists and spec.default_value is not None and self._listed is None:
                raise SchemaError("a feature list takes no default_value")
            if in_lists:
                column = column._replace(
                    size=math.prod(spec.shape),
                    required=not (spec.allow_missing or self._nulls),
                    kindless_is_missing=False,
                )
            elif self._sequence:
                raise SchemaError("FixedLenSequenceFeature belongs in sequence_features, not in the context")
            elif not spec.allow_missing:
                raise SchemaError("outside a feature list, FixedLenSequenceFeature needs allow_missing=True")
            if spec.default_value is not None:
                padding = default_values(spec.default_value, spec.dtype, 1)[0]
        self._fields.append(_Field(name, spec, in_lists, len(self._columns), padding))
        self._columns.append(column)
        if isinstance(spec, SparseFeature):
            if in_lists:
                raise SchemaError("a feature list takes VarLenFeature or RaggedFeature, not SparseFeature")
            self._columns += [_Column(_encode(key), False, "int64") for key in spec.index_key]
        for partition in spec.partitions if isinstance(spec, RaggedFeature) else ():
            if not isinstance(partition, UniformRowLength):
                self._columns.append(_Column(_encode(partition.key), in_lists, "int64"))

    def paddings(self) -> dict[str, Any]:
        """Return the padding value of each feature whose column is padded."""
        return {field.name: field.padding for field in self._fields if field.padding is not None}

    def parse(self, batch: _core.Batch, locate: Locate, bytes_as: str = "bytes") -> dict[str, Nested]:
        """Parse a batch, and return its features and feature lists in one dict."""
        parser, parsed = self.resolve_lists(batch, self.kernel.parse([batch])[0])
        features, lists = parser.finish(parsed, locate, bytes_as)
        return features | lists if lists else features

    def resolve_lists(self, batch: _core.Batch, parsed: _core.Parsed) -> tuple[Parser, _core.Parsed]:
        """Parse again while a name turns out to be a feature list. Returns the last parser and its result."""
        parser = self
        while (failure := parsed.failure) is not None and failure[0] == "other map":
            field = parser._field_of(failure[2])
            if field.in_lists or isinstance(field.spec, _NEVER_LISTS):
                break
            if field.name not in parser._variants:
                listed = frozenset([*(parser._listed or ()), field.name])
                parser._variants[field.name] = Parser(self.specs, listed=listed, nulls=self._nulls)
            parser = parser._variants[field.name]
            parsed = parser.kernel.parse([batch])[0]
        return parser, parsed

    def _field_of(self, column: int) -> _Field:
        return [field for field in self._fields if field.column <= column][-1]

    def finish(
        self, parsed: _core.Parsed, locate: Locate, bytes_as: str = "bytes"
    ) -> tuple[dict[str, Nested], dict[str, Nested]]:
        """Turn the kernel's result into (features, feature lists), or raise its failure as a SchemaError."""
        if (failure := parsed.failure) is not None:
            raise self._error(locate(failure[1]), *failure)
        features: dict[str, Nested] = {}
        lists: dict[str, Nested] = {}
        for field in self._fields:
            group = lists if field.in_lists and self._listed is None else features
            group[field.name] = self._nested(field, parsed, locate, bytes_as)
            if self._nulls:
                group[field.name] = group[field.name]._replace(absent=parsed.take_absent(field.column))
        return features, lists

    def _nested(self, field: _Field, parsed: _core.Parsed, locate: Locate, bytes_as: str) -> Nested:
        spec = field.spec
        if isinstance(spec, ArrayFeature):
            return stored_arrays.to_nested(spec, field.name, parsed.take(field.column, "batch")[0], locate)
        values, ends, steps = parsed.take(field.column, bytes_as)
        if isinstance(spec, FixedLenFeature):
            return Nested(values, uniform_levels(parsed.count, tuple(spec.shape)))
        if isinstance(spec, FixedLenSequenceFeature):
            shape = tuple(spec.shape)
            # The functions of `tf.io` return feature lists apart, so only a reader's need a mark.
            marked = len(shape) if field.in_lists and self._listed is not None else None
            if steps is None:
                try:
                    steps = partitions.split_uniformly(math.prod(shape), ends)
                except partitions.BadPartition as bad:
                    raise SchemaError(
                        f"{locate(bad.args[0])}: feature {field.name!r}: expected a multiple of "
                        f"{math.prod(shape)} values for steps of shape {shape}, found {bad.args[1]}"
                    ) from None
            levels = [*uniform_levels(int(steps[-1]), shape), steps]
            return Nested(values, levels, field.padding, step_ndim=marked)
        if isinstance(spec, SparseFeature):
            return Nested(values, [ends], coordinates=_coordinates(field, spec, parsed, ends, locate))
        missing = parsed.take_missing(field.column)
        if not isinstance(spec, RaggedFeature):
            return Nested(values, [ends] if steps is None else [ends, steps], missing=missing)
        levels = self._partitioned(field, spec, parsed, ends, steps, locate)
        if max(level[-1] for level in levels if not isinstance(level, Uniform)) < 2**31:
            dtype = spec.row_splits_dtype
            levels = [level if isinstance(level, Uniform) else level.astype(dtype) for level in levels]
        return Nested(values, levels, missing=missing)

    def _partitioned(
        self,
        field: _Field,
        spec: RaggedFeature,
        parsed: _core.Parsed,
        bounds: Any,
        steps: Any,
        locate: Locate,
    ) -> list[Uniform | NDArray[Any]]:
        levels: list[Uniform | NDArray[Any]] = []
        column = field.column + sum(not isinstance(part, UniformRowLength) for part in spec.partitions)
        for part in reversed(spec.partitions):
            try:
                if isinstance(part, UniformRowLength):
                    bounds = partitions.split_uniformly(part.length, bounds)
                    levels.append(Uniform(int(bounds[-1]), part.length))
                    continue
                numbers, ends, own_steps = parsed.take(column, "bytes")
                column -= 1
                if steps is not None and not np.array_equal(steps, own_steps):
                    record = int((steps != own_steps).argmax()) - 1
                    raise SchemaError(
                        f"{locate(record)}: feature list {field.name!r}: needs as many steps in {part.key!r}"
                    )
                offsets, bounds = partitions.split(part, numbers, ends, bounds)
                levels.append(offsets)
            except partitions.BadPartition as bad:
                group, count = bad.args
                record = group if steps is None else int(np.searchsorted(steps, group, "right")) - 1
                raise SchemaError(
                    f"{locate(record)}: feature {field.name!r}: expected {part} to describe the {count} "
                    "items found, and it does not"
                ) from None
        return [*levels, bounds] if steps is None else [*levels, bounds, steps]

    def _error(
        self, where: str, problem: str, _record: int, number: int, step: int, kind: str | None, count: int
    ) -> SchemaError:
        if problem == "malformed":
            return not_an_example(where)
        column = self._columns[number]
        spec = self._field_of(number).spec
        name = column.name.decode(errors="replace")
        what = f"feature{' list' if column.in_lists else ''} {name!r}"
        if problem == "other map":
            return _in_other_map(f"{where}: {name!r}", spec, column.in_lists)
        if isinstance(spec, ArrayFeature):
            found = {"missing": "no such feature", "count": f"{count} values"}.get(problem, f"{kind}_list")
            return SchemaError(
                f"{where}: {what}: expected one bytes value for a {type(spec).__name__}, found {found}. "
                "Check its name, or use another spec."
            )
        what += f", step {step}" if step >= 0 else ""
        expected = DTYPES[column.kind]
        if column.size >= 0:
            expected = f"{_values(column.size, expected)} for shape {getattr(spec, 'shape', ())}"
        if problem == "missing":
            advice = "Set allow_missing=True" if column.in_lists else "Give it a default_value"
            advice = f"{advice}, or check its name" if column.size >= 0 else "Check its name, or use a spec"
            return SchemaError(f"{where}: {what} is missing; expected {expected}. {advice}.")
        if problem == "kind":
            found = f"{DTYPES[kind]} ({kind}_list)" if kind else "a feature with no list"
            return SchemaError(
                f"{where}: {what}: expected {expected}, found {found}. Change the spec's dtype."
            )
        return SchemaError(
            f"{where}: {what}: expected {expected}, found {_values(count, DTYPES[column.kind])}. "
            "Change the spec's shape, or use VarLenFeature."
        )


def _coordinates(
    field: _Field, spec: SparseFeature, parsed: _core.Parsed, ends: Any, locate: Locate
) -> Coordinates:
    axes, counts = [], np.diff(ends)
    for column, key in enumerate(spec.index_key, field.column + 1):
        numbers, own_ends, _ = parsed.take(column, "bytes")
        if (differs := np.diff(own_ends) != counts).any():
            record = int(differs.argmax())
            raise SchemaError(
                f"{locate(record)}: feature {field.name!r}: expected an index in {key!r} for each of the "
                f"{counts[record]} values in {spec.value_key!r}, found {np.diff(own_ends)[record]}. "
                "Check the keys, or read both with VarLenFeature."
            )
        axes.append(numbers)
    size = tuple(np.ravel(spec.size).tolist())
    order = None if spec.already_sorted else sorting_order(axes, ends, size)
    return Coordinates(axes if order is None else [axis[order] for axis in axes], size, order)


def _in_other_map(what: str, spec: Spec, wanted_list: bool) -> SchemaError:
    if isinstance(spec, _NEVER_LISTS):
        return SchemaError(f"{what} is a feature list. Use FixedLenSequenceFeature or VarLenFeature for it.")
    if wanted_list and isinstance(spec, FixedLenSequenceFeature) and not spec.allow_missing:
        return SchemaError(
            f"{what} is not a feature list, so its FixedLenSequenceFeature needs allow_missing=True."
        )
    return SchemaError(
        f"{what} is a feature list in some records but not in others, so it has no one column type. "
        "Read these records one at a time, with ds[i]."
    )


def _encode(name: str) -> bytes:
    return name.encode("utf-8", "surrogateescape")


def _values(count: int, dtype: str) -> str:
    return f"{count} {dtype} value{'' if count == 1 else 's'}"


def not_an_example(where: str) -> SchemaError:
    return SchemaError(f"{where} is not an Example. {OTHER_RECORDS}")


_MAX_CACHED_PARSERS = 64
_parsers: dict[Any, tuple[Parser, Any]] = {}


def cached_parser(
    features: Mapping[str, Any] | None,
    lists: Mapping[str, Any] | None,
    sequence: bool,
    listed: frozenset[str] | None = None,
) -> Parser:
    """Return a Parser, cached by the identity of the specs, which a loop passes again and again."""
    if not features and not lists:
        raise SchemaError("The spec is empty. Name at least one feature.")
    features, lists = features or {}, lists or {}
    if not isinstance(features, (dict, Mapping)) or not isinstance(lists, (dict, Mapping)):
        return Parser(features, lists)  # Raises the error for a wrong type.
    # The entry keeps the specs alive, so that no other object can take their ids.
    held = (*features.values(), *lists.values())
    identity = (sequence, listed, len(features), *features, *lists, *map(id, held))
    found = _parsers.get(identity)
    if found is None:
        if len(_parsers) >= _MAX_CACHED_PARSERS:
            _parsers.clear()
        found = _parsers[identity] = Parser(features, lists, sequence=sequence, listed=listed), held
    return found[0]
