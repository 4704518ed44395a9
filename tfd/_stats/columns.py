"""Reads some of a view's samples as flat columns, whatever features and types each one has."""

from __future__ import annotations

import io
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tfd import _core
from tfd._features.parser import Locate, Parser, not_an_example
from tfd._features.ragged import Ragged, Steps, object_array
from tfd._features.specs import VarLenFeature
from tfd._read.tables.tfrecord import RecordBatches
from tfd._read.views.files import Records
from tfd._read.views.selection import Choice
from tfd._read.views.view import Context, View
from tfd._util.images import IMAGE_SIGNATURE
from tfd._util.imports import import_if_installed
from tfd._util.probing import read_headers

SHAPE = "\0shape"  # Ends the name of a column that says how another's values are grouped. It is only hashed.
_MOST_CELLS = 1 << 22  # Records times features. The parser has a row for each, whether present or not.
_DTYPES = {"bytes": "string", "int64": "int64", "float": "float32"}


class Column(NamedTuple):
    """The values of one type under one name. The samples at `rows` have `lengths` of them each."""

    name: str
    rows: Any
    lengths: Any
    values: Any  # A flat array of numbers, or of bytes objects.


def read_columns(view: View, positions: Any, context: Context) -> list[Column]:
    if found := _stored(view, positions, context):
        return _of_records(*found)
    samples = view.read(positions, context._replace(as_samples=True))
    if any(table.config.format.fields_are_files for table in view.description.tables):
        samples = map(_with_members_parsed, samples)
    return _of_samples(_leaves(sample, "", "/") for sample in samples)


def _stored(view: View, positions: Any, context: Context) -> tuple[_core.Batch, Locate] | None:
    """Return the records, if the samples are just those."""
    if type(view) is Records and isinstance(view.batches, RecordBatches) and view.description.is_uneven:
        return view.batches.table.batch(positions, context.reads)
    if isinstance(view, Choice) and len(parts := view.parts(positions, context)) == 1:
        return _stored(*parts[0][:3])
    return None


def _of_records(batch: _core.Batch, locate: Locate) -> list[Column]:
    try:
        plain, lists = _core.survey(batch, False), _core.survey(batch, True)
    except _core.MalformedMessage as error:
        raise not_an_example(locate(error.args[0])) from None
    kinds = [found[0] for found in (*plain.values(), *lists.values())]
    is_simple = all(len(each) == 1 and each[0] for each in kinds) and not plain.keys() & lists.keys()
    if not is_simple or not 0 < len(kinds) * batch.count <= max(_MOST_CELLS, batch.size):
        return _of_samples(map(_features, batch.payloads(True)))
    specs = [{n: VarLenFeature(_DTYPES[str(s[0][0])]) for n, s in each.items()} for each in (plain, lists)]
    parsed, columns = Parser(*specs, nulls=True).kernel.parse([batch])[0], []
    if parsed.failure:
        return _of_samples(map(_features, batch.payloads(True)))
    for number, name in enumerate([*plain, *lists]):
        values, ends, steps = parsed.take(number, "bytes")
        rows, lengths = np.arange(batch.count), np.diff(ends if steps is None else ends[steps])
        if (absent := parsed.take_absent(number)) is not None:
            rows = np.delete(rows, absent)
        columns.append(Column(name, rows, lengths[rows], values))
        if steps is not None:
            columns.append(Column(name + SHAPE, rows, np.diff(steps)[rows], np.diff(ends)))
    return columns


def _features(payload: bytes) -> Iterator[tuple[str, Any]]:
    lists = _core.example_feature_lists(payload).items()
    steps = [(name, step) for name, each in lists for step in each or [(None, [])]]
    steps += [(name + SHAPE, ("int64", [len(values) for _, values in each])) for name, each in lists]
    for name, (kind, values) in (*_core.example_features(payload).items(), *steps):
        yield name, np.array(values, _DTYPES[kind]) if kind in ("int64", "float") else object_array(values)


class _Json(NamedTuple):
    content: bytes
    parsed: Any


def _with_members_parsed(sample: Any) -> Any:
    def parsed(name: str, content: Any) -> Any:
        kind = name.rpartition(".")[2].lower()
        if kind not in ("json", "cls") or not isinstance(content, (bytes, memoryview)):
            return content
        try:
            return int(content) if kind == "cls" else _Json(bytes(content), json.loads(bytes(content)))
        except (ValueError, RecursionError):
            return content if kind == "cls" else _Json(bytes(content), {"(not JSON)": True})

    return {n: parsed(str(n), v) for n, v in sample.items()} if isinstance(sample, Mapping) else sample


def _leaves(value: Any, name: str, separator: str) -> Iterator[tuple[str, Any]]:
    """Yield flat arrays by name: "a/b" in nested dicts, and "json:a.b" in a JSON member. None is absent."""
    if isinstance(value, _Json):
        yield name, object_array([value.content])
        yield from _leaves(value.parsed, f"{name}:", ".")
    elif isinstance(value, (Mapping, tuple)):
        prefix = name if not name or name.endswith(":") else name + separator
        named = value._asdict() if hasattr(value, "_asdict") else value
        for key, item in named.items() if isinstance(named, Mapping) else enumerate(named):
            yield from _leaves(item, f"{prefix}{key}", separator)
    elif isinstance(value, (str, bytes, memoryview)):
        text = value.encode(errors="surrogatepass") if isinstance(value, str) else bytes(value)
        yield name, object_array([text])
    elif isinstance(value, (list, Ragged)):
        yield name, np.empty(0, object)
        sizes = [len(row) for row in value if isinstance(row, (list, Ragged)) or getattr(row, "shape", None)]
        if sizes or isinstance(value, (Ragged, Steps)):
            yield name + SHAPE, np.array(sizes, np.int64)
        for item in value:
            yield from _leaves(item, name, separator)
    elif value is not None:
        array = np.asarray(value.values if (is_sparse := hasattr(value, "dense_shape")) else value)
        if is_sparse or array.ndim > 1:
            yield name + SHAPE, np.asarray(value.indices if is_sparse else array.shape, np.int64).reshape(-1)
        array = array.reshape(-1)
        if array.dtype.kind in "biuf" or array.dtype.name == "bfloat16":
            yield name, array if array.dtype.kind in "biuf" else array.astype(np.float32)
        elif array.dtype.kind in "SU" or (array.dtype == object and np.ndim(value)):
            yield from _leaves(array.tolist(), name, separator)
        else:
            yield from _leaves(array.tobytes() if np.ndim(value) else repr(value), name, separator)


def _of_samples(samples: Iterable[Iterable[tuple[str, Any]]]) -> list[Column]:
    found: dict[tuple[str, Any], tuple[dict[int, int], list[Any]]] = {}
    for row, leaves in enumerate(samples):
        for name, values in leaves:
            dtype = values.dtype.str if len(values) else ""
            lengths, arrays = found.setdefault((name or "value", dtype), ({}, []))
            lengths[row] = lengths.get(row, 0) + len(values)
            arrays.append(values)
    return [
        Column(name, np.array(list(lengths)), np.array(list(lengths.values())), np.concatenate(arrays))
        for (name, _), (lengths, arrays) in found.items()
    ]


def _image_size(file: bytes) -> tuple[float, ...]:
    if header := _core.jpeg_header(file) or _core.png_header(file):
        return header[1], header[0]
    if not IMAGE_SIGNATURE.match(file) or not import_if_installed("PIL"):
        return ()
    found = read_headers(io.BytesIO(file), ("width", "height"))
    return (found["width"], found["height"]) if found else ()


def image_sizes(column: Column) -> list[Column]:
    """Return the columns NAME=width and NAME=height of those values that are image files."""
    files = column.values.tolist()
    if not any(map(IMAGE_SIGNATURE.match, files)):
        return []
    sizes = list(map(_image_size, files))
    owners = np.repeat(column.rows, column.lengths)[list(map(bool, sizes))]
    rows, lengths = np.unique(owners, return_counts=True)
    sides = zip(("width", "height"), np.array(list(filter(None, sizes)), np.int64).T, strict=False)
    return [Column(f"{column.name}={side}", rows, lengths, values) for side, values in sides]
