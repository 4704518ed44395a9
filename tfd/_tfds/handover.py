"""What only tensorflow_datasets can do: prepare a dataset, follow a ReadConfig, and run its own decoders."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tfd._features.ragged import Ragged, object_array, unchecked_ragged
from tfd._read.scan.planning import FileRange
from tfd._read.scan.reader import missing_shard
from tfd._storage.store import Location
from tfd._tfds.choosing import SkipDecoding, by_path, is_under
from tfd._tfds.decoding import nest
from tfd._tfds.schema import Feature, Path, Schema, Sequence, leaves, numpy_dtype, rewritten
from tfd._util.imports import require_extra
from tfd.errors import InputError


def _tfds(purpose: str) -> Any:
    return require_extra("tensorflow_datasets", "tensorflow-datasets tensorflow", purpose)


def _location(directory: Location, purpose: str) -> str:
    if not directory.store.is_default:
        raise InputError(
            f"{purpose} is handed to tensorflow_datasets, which cannot use fs or storage_options. "
            "Give the credentials in the environment, or use a local directory."
        )
    return directory.path


def prepare(name: str, root: Location) -> str:
    """Download and prepare a dataset, and return the path of its directory."""
    purpose = f"download=True for {name!r}"
    builder = _tfds(purpose).builder(name, data_dir=_location(root, purpose), file_format="tfrecord")
    builder.download_and_prepare()
    return str(builder.data_dir)


def _split_text(ranges: list[FileRange]) -> str:
    merged: list[tuple[str, int, int]] = []
    for part in ranges:
        start = part.before + part.first
        stop = start + part.weight
        if merged and merged[-1][::2] == (part.split, start):
            start = merged.pop()[1]
        merged.append((part.split, start, stop))
    return "+".join(f"{split}[{start}:{stop}]" for split, start, stop in merged if start < stop)


def _schema_of(spec: Any) -> Schema:
    if isinstance(spec, Mapping):
        return {name: _schema_of(child) for name, child in sorted(spec.items())}
    if hasattr(spec, "element_spec"):
        return Sequence(_schema_of(spec.element_spec), None, "Dataset")
    depth = spec.ragged_rank + 1 if hasattr(spec, "ragged_rank") else 0
    shape = (None,) * 2 if spec.shape.rank is None else tuple(spec.shape.as_list())
    schema: Schema = Feature("Tensor", spec.dtype.name, shape[depth:])
    for _ in range(depth):
        schema = Sequence(schema)
    return schema


def _column(value: Any, schema: Any) -> Any:
    """Convert a batch of tensors to the form that tfd's own decoder gives."""
    if isinstance(schema, dict):
        return {name: _column(value[name], child) for name, child in schema.items()}
    if not hasattr(value, "row_splits"):
        return np.array(value.numpy())
    if isinstance(schema, Feature) and None in schema.shape[1:]:
        return object_array(
            [np.array(row.to_tensor() if hasattr(row, "row_splits") else row) for row in value]
        )
    return unchecked_ragged(_column(value.values, None), np.array(value.row_splits, np.int64))


def no_rows(schema: Schema) -> Any:
    """Return the columns of an empty batch."""
    if isinstance(schema, dict):
        return {name: no_rows(child) for name, child in schema.items()}
    if isinstance(schema, Sequence) and isinstance(schema.feature, dict):
        return {name: no_rows(Sequence(child)) for name, child in schema.feature.items()}
    if isinstance(schema, Sequence):
        return unchecked_ragged(no_rows(schema.feature), np.zeros(1, np.int64))
    if None in schema.shape[1:]:
        return object_array([])
    shape: Any = schema.shape
    empty = np.empty((0, *(size for size in shape if size is not None)), numpy_dtype(schema.dtype))
    return unchecked_ragged(empty, np.zeros(1, np.int64)) if None in shape else empty


def _one_row(column: Any) -> Any:
    if isinstance(column, dict):
        return {name: _one_row(child) for name, child in column.items()}
    return Ragged(column, [0, len(column)])


def _episode(value: Any, schema: Schema) -> Any:
    """Convert one example to a batch of one."""
    if isinstance(schema, dict):
        return {name: _episode(value[name], child) for name, child in schema.items()}
    if isinstance(schema, Feature):
        array = np.array(value.numpy(), numpy_dtype(schema.dtype))
        if None in schema.shape[1:]:
            return object_array([array])
        return _one_row(array) if None in schema.shape else array[None]
    if schema.kind != "Dataset":
        return _one_row(_column(value, None))
    count = int(value.cardinality())
    count = count if count >= 0 else sum(1 for _ in value)
    steps = value.ragged_batch(count).get_single_element() if count else None
    return _one_row(no_rows(schema.feature) if steps is None else _column(steps, schema.feature))


class Handover:
    """Reads ranges of examples with `as_dataset`. It pickles if its decoders do."""

    def __init__(
        self, directories: list[Location], stored: Schema, chosen: Schema, read_config: Any, decoders: Any
    ) -> None:
        self._purpose = "read_config" if read_config is not None else "A decoder other than SkipDecoding"
        _tfds(self._purpose)
        require_extra("tensorflow", "tensorflow", self._purpose)
        self._directories = [_location(directory, self._purpose) for directory in directories]
        self._read_config, self._builders = read_config, dict[int, Any]()
        paths = [leaf.path for leaf in leaves(chosen)]
        self._chosen = None if len(paths) == len(list(leaves(stored))) else paths
        # TFDS cannot choose within a Dataset, so it gives all of one, and the schema drops the rest.
        self._whole = {
            leaf.path[0] for leaf in leaves(chosen) if leaf.outer and leaf.outer[0].kind == "Dataset"
        }
        self._decoders = list(self._by_tfds_path(decoders, paths))

    @staticmethod
    def _by_tfds_path(decoders: Any, paths: list[Path]) -> Iterator[tuple[Path, Any]]:
        """Yield each decoder with its path in the schema. TFDS wants our SkipDecoding on each leaf."""
        for name, decoder in by_path(decoders):
            under = [path for path in paths if decoder is not None and is_under("/".join(path), name)]
            if isinstance(decoder, SkipDecoding):
                yield from ((path, decoder) for path in under)
            elif under:
                heads = (under[0][:size] for size in range(1, len(under[0]) + 1))
                yield next((head for head in heads if "/".join(head) == name), under[0]), decoder

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_builders": {}}

    def _dataset(self, input: int, split: str) -> Any:
        tfds = _tfds(self._purpose)
        if input not in self._builders:
            self._builders[input] = tfds.builder_from_directory(self._directories[input])
        skip = tfds.decode.SkipDecoding
        decoders: Any = nest((at, skip() if isinstance(d, SkipDecoding) else d) for at, d in self._decoders)
        if self._chosen is not None:
            wanted = nest((at[:1] if at[0] in self._whole else at, True) for at in self._chosen)
            decoders = tfds.decode.PartialDecoding(wanted, decoders or None)
        config = self._read_config or tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
        return self._builders[input].as_dataset(split=split, decoders=decoders or None, read_config=config)

    def schema(self, ranges: list[FileRange]) -> Schema:
        """Return the schema of the features once the decoders have run."""
        given = _schema_of(self._dataset(ranges[0].input, _split_text(ranges)).element_spec)
        chosen = self._chosen or [()]

        def kept(path: Path, feature: Feature) -> Feature | None:
            wanted = path[0] not in self._whole or any(path[: len(at)] == at for at in chosen)
            return feature if wanted else None

        return (rewritten(given, kept) or given) if self._whole and self._chosen else given

    def columns(self, ranges: list[FileRange], schema: Schema, size: int | None) -> Iterator[Any]:
        """Yield batches of `size` examples of one input; with None, of one episode."""
        for part in ranges:
            if part.path.store.is_mounted and part.path.kind() is None:
                raise missing_shard(part.path)
        if split := _split_text(ranges):
            dataset = self._dataset(ranges[0].input, split)
            if size is None:
                yield from (_episode(example, schema) for example in dataset)
            else:
                yield from (_column(batch, schema) for batch in dataset.ragged_batch(size).prefetch(1))
