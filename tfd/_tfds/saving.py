"""Writes a TFDSDataset as one split of a prepared directory."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd._features.encoding import encode_example
from tfd._features.ragged import offsets_of
from tfd._formats.tfrecord import OVERHEAD
from tfd._read.columns.reading import Query
from tfd._read.views.view import Context, View, walk
from tfd._storage.locate import locate_output
from tfd._tfds.episodes import Episodes, overlap
from tfd._tfds.prepared import INFO_FILE, Prepared, read_json, read_text
from tfd._tfds.schema import Schema, Sequence, leaves
from tfd._tfds.transforming import with_feature
from tfd._util.imports import import_late
from tfd.errors import InputError, SchemaError
from tfd.writer._encoded import Encoded
from tfd.writer._saving import ViewWriter

if TYPE_CHECKING:
    from tfd._read.views.view import Positions
    from tfd.dataset import Dataset

_AS_BYTES = "float64", "complex64", "complex128", "uint64"  # An Example's lists would change them.


class _Rewritten(Encoded):
    """Applies `map_steps` to the stored values, so that no image is encoded again."""

    def records(self, view: View, positions: Positions, context: Context) -> list[Any]:
        if not isinstance(view, Episodes):
            return super().records(view, positions, context)
        records = super().records(view.children[0], positions, context)
        counts = view.source.column(Query(view.name or "", "lengths"), view.rows[positions])
        return [_episode(view, *each) for each in zip(records, positions, counts, strict=True)]


def _episode(view: Episodes, record: bytes, position: int, count: int) -> bytes:
    example = import_late("tfd.pb2").Example.FromString(bytes(record))
    features, steps = example.features.feature, np.arange(*view.starts[position : position + 2])
    for name in [name for name in features if any(overlap(name, key) for key in view.computed)]:
        del features[name]
    kept = {
        name: _kept(features, name, view.kept.array[steps].tolist(), count)
        for name in features
        if len(steps) < count and name.startswith(f"{view.name}/") and features[name].WhichOneof("kind")
    }
    for name, values in kept.items():
        getattr(features[name], features[name].WhichOneof("kind")).value[:] = values
    new = {key: computed.take(steps) for key, computed in view.computed.items()}
    new |= {key: [step.tobytes() for step in new[key]] for key in new if new[key].dtype.name in _AS_BYTES}
    example.MergeFromString(encode_example(new))
    return bytes(example.SerializeToString(deterministic=True))


def _kept(features: Any, name: str, items: list[int], count: int) -> list[Any]:
    """Return the values of some of `count` steps. A sequence within a step has its row lengths beside it."""
    base, level = name.rpartition("/ragged_")[0], 0
    while (rows := f"{base}/ragged_row_lengths_{level}") in features and rows != name:
        starts = offsets_of(list(features[rows].int64_list.value)).tolist()
        items = [inner for item in items for inner in range(starts[item], starts[item + 1])]
        count, level = starts[-1], level + 1
    values = getattr(features[name], features[name].WhichOneof("kind")).value
    width = len(values) // max(count, 1)
    return [value for item in items for value in values[item * width : (item + 1) * width]]


def _node(schema: Schema) -> dict[str, Any]:
    """Describe a feature as features.json does."""
    body: dict[str, Any]
    if isinstance(schema, dict):
        name, field = "features_dict.FeaturesDict", "featuresDict"
        body = {"features": {key: _node(child) for key, child in schema.items()}}
    elif isinstance(schema, Sequence):
        name = "dataset_feature.Dataset" if schema.kind == "Dataset" else "sequence_feature.Sequence"
        field, body = "sequence", {"feature": _node(schema.feature), "length": schema.length or -1}
    else:
        body = {
            "dtype": schema.dtype,
            "shape": {"dimensions": [-1 if n is None else n for n in schema.shape]},
        }
        if schema.encoding == "image":
            name, field = "image_feature.Image", "image"
        elif schema.kind == "ClassLabel":
            name, field = "class_label_feature.ClassLabel", "classLabel"
            body = {"numClasses": schema.num_classes}
        elif (schema.kind, schema.dtype) == ("Text", "string"):
            name, field, body = "text_feature.Text", "text", {}
        else:
            name, field = "tensor_feature.Tensor", "tensor"
            body |= {"encoding": schema.encoding, "optional": schema.optional}
    return {"pythonClassName": f"tensorflow_datasets.core.features.{name}", field: body}


def _schema_after(view: Episodes, stored: Any) -> Schema:
    for leaf in leaves(stored):
        if leaf.feature.encoding == "stored" or (
            leaf.outer and leaf.feature.encoding == "none" and None in leaf.feature.shape
        ):
            raise SchemaError(f"{leaf.key!r} cannot be saved after map_steps, as its layout is not known.")
    step = stored[view.name].feature
    for leaf in (view.leaves[key] for key in view.computed):
        encoding = "bytes" if leaf.feature.dtype in _AS_BYTES else "none"
        step = with_feature(step, list(leaf.path[1:]), replace(leaf.feature, encoding=encoding))
    return {**stored, view.name: replace(stored[view.name], feature=step, length=None)}


def _metadata(ds: Dataset, source: Prepared) -> dict[str, str]:
    """Return the files that describe the features."""
    stems = [
        "-".join(n.replace("/", ".") for n in leaf.path)
        for leaf in leaves(source.schema or {})
        if leaf.feature.names
    ]
    files = {}
    for name in ["features.json", "metadata.json", "LICENSE", *(f"{stem}.labels.txt" for stem in stems)]:
        with (path := source.directory.child(name)).optional():
            if (text := read_text(path)) is not None:
                files[name] = text
    if changed := next((view for view in walk(ds._view) if isinstance(view, Episodes)), None):
        files["features.json"] = json.dumps(_node(_schema_after(changed, source.schema)), indent=2)
    return files


class _SplitWriter(ViewWriter):
    encoded, _extension = _Rewritten, ""

    def __init__(self, ds: Dataset, source: Prepared, folder: Any, split: str, **options: Any) -> None:
        folder = locate_output(folder, options.pop("fs", None), options.pop("storage_options", None))
        if not len(ds) or options.get("compression") or not split.replace("-", "_").isidentifier():
            raise InputError(
                f"{folder}: TFDS needs at least one example, a word as split, and no compression."
            )
        files, older = _metadata(ds, source), {}
        with folder.optional():
            older = read_json(folder.child(INFO_FILE)) or {}
        others = [each for each in older.get("splits", ()) if each["name"] != split]
        if others and (older["name"], read_text(folder.child("features.json"))) != (
            source.name,
            files.get("features.json"),
        ):
            raise InputError(
                f"{folder} has splits of another dataset or other features. Choose a new folder."
            )
        info = older if others else read_json(source.directory.child(INFO_FILE)) or {}
        outdated = "alternativeFileFormats", "alternative_file_formats", "file_format", "features"
        self._info = {name: value for name, value in info.items() if name not in outdated}
        self._info |= {"fileFormat": "tfrecord", "splits": [*others, {"name": split}]}
        self._beside = {name: text.encode() for name, text in files.items()} | {INFO_FILE: b""}
        super().__init__(folder.child(f"{source.name}-{split}.tfrecord"), **options)

    def _finish(self) -> None:
        counts = [*self.counts, self._records]
        size = self.total - OVERHEAD * sum(counts)
        self._info["splits"][-1] |= {"shardLengths": list(map(str, counts)), "numBytes": str(size)}
        self._shards.beside[INFO_FILE] = json.dumps(self._info, indent=2).encode()


def save(ds: Dataset, source: Prepared, folder: Any, split: str, workers: int, options: Any) -> list[str]:
    return _SplitWriter(ds, source, folder, split, **options).save(ds, workers)
