"""Parses a dataset's features from any of the three formats of features.json, importing nothing it names."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, Union

import numpy as np

from tfd.errors import SchemaError

Shape = tuple[int | None, ...]
Path = tuple[str, ...]

_BODIES = ["featuresDict", "tensor", "text", "classLabel", "image", "video", "audio", "boundingBox"]
_BODIES += ["translation", "sequence", "jsonFeature"]
_DTYPE = re.compile(r"u?int(8|16|32|64)|float(16|32|64)|bfloat16|bool|string|complex(64|128)")


@dataclass(frozen=True)
class Feature:
    """One value. `shape` has None for an unknown size, and `dtype` is a NumPy name or "string"."""

    kind: str  # The TFDS class, such as "Image".
    dtype: str = "string"
    shape: Shape = ()
    encoding: str = "none"  # Or "bytes", "zlib", "image"; or "stored" for a class that is not known.
    optional: bool = False
    num_classes: int | None = None
    names: tuple[str, ...] | None = None  # A ClassLabel's, if they were saved.
    sample_rate: int | None = None


@dataclass(frozen=True)
class Sequence:
    """A list of `feature`. RLDS steps are the kind that TFDS calls a Dataset."""

    feature: Schema
    length: int | None = None
    kind: str = "Sequence"  # Or "Dataset" or "Video".


Schema = Union[Feature, Sequence, dict[str, "Schema"]]  # noqa: UP007


@dataclass(frozen=True)
class Leaf:
    """A feature, the names that lead to it, and the sequences around it, outermost first."""

    path: Path
    feature: Feature
    outer: tuple[Sequence, ...] = ()

    @property
    def key(self) -> str:
        return "/".join(self.path)


def leaves(schema: Schema, path: Path = (), outer: tuple[Sequence, ...] = ()) -> Iterator[Leaf]:
    if isinstance(schema, Feature):
        yield Leaf(path, schema, outer)
    elif isinstance(schema, Sequence):
        yield from leaves(schema.feature, path, (*outer, schema))
    else:
        for name, child in schema.items():
            yield from leaves(child, (*path, name), outer)


def class_names(schema: Schema | None) -> dict[str, list[str]]:
    return {leaf.key: list(leaf.feature.names) for leaf in leaves(schema or {}) if leaf.feature.names}


def steps_name(schema: Schema | None) -> str | None:
    """Return the name of the top-level feature that holds an episode's steps, or None."""
    children = schema.items() if isinstance(schema, dict) else ()
    names = [name for name, child in children if isinstance(child, Sequence) and child.kind == "Dataset"]
    return "steps" if "steps" in names else next(iter(names), None)


def empty_groups(schema: Schema, path: Path = ()) -> Iterator[Path]:
    """Yield the paths of groups with no features, such as episode_metadata in many RLDS datasets."""
    if isinstance(schema, Sequence):
        yield from empty_groups(schema.feature, path)
    elif isinstance(schema, dict):
        if path and not schema:
            yield path
        for name, child in schema.items():
            yield from empty_groups(child, (*path, name))


def rewritten(
    schema: Schema, change: Callable[[Path, Feature], Schema | None], path: Path = (), prune: bool = False
) -> Schema | None:
    """Replace each feature of the schema with what `change` returns. None removes it.

    With `prune`, groups that were empty to begin with go too.
    """
    if isinstance(schema, Feature):
        return change(path, schema)
    if isinstance(schema, Sequence):
        inner = rewritten(schema.feature, change, path, prune)
        return None if inner is None else replace(schema, feature=inner)
    if not schema and not prune:
        return schema
    children = {name: rewritten(child, change, (*path, name), prune) for name, child in schema.items()}
    return {name: child for name, child in children.items() if child is not None} or None


def describe(leaf: Leaf) -> str:
    """Describe a feature, as in "Dataset of Image uint8 (64, 64, 3)"."""
    feature = leaf.feature
    around = "".join(f"{s.kind}{'' if s.length is None else f'[{s.length}]'} of " for s in leaf.outer)
    if feature.encoding == "stored":
        return f"{around}{feature.kind}, as stored"
    classes = "" if feature.num_classes is None else f", {feature.num_classes} classes"
    return f"{around}{feature.kind} {feature.dtype} {feature.shape}{classes}"


def json_field(body: Mapping[str, Any], name: str, default: Any = None) -> Any:
    """Get a field by its camelCase or snake_case name. As in protobuf's JSON, null means absent."""
    value = body.get(name, body.get(re.sub("[A-Z]", lambda letter: "_" + letter[0].lower(), name)))
    return default if value is None else value


def json_integer(value: Any) -> int:
    """Parse an int64 in any form that protobuf's JSON allows, such as 1000, "1000", 1000.0 or "1e3"."""
    if re.fullmatch(r"[-+]?\d+(\.\d*)?([eE][-+]?\d{1,3})?", text := str(value).strip()):
        number = Decimal(text)
        if -(2**63) <= number < 2**63 and number == int(number):
            return int(number)
    raise ValueError(f"{value!r} is not a 64-bit integer")


def _size(size: Any) -> int | None:
    return None if size is None or (number := json_integer(size)) < 0 else number


def _shape(body: Mapping[str, Any], default: Shape = ()) -> Shape:
    shape = body.get("shape")
    if shape is None:
        return default
    return tuple(map(_size, json_field(shape, "dimensions", ()) if isinstance(shape, Mapping) else shape))


def _dtype(body: Mapping[str, Any], default: str | None = None) -> str:
    name = str(body.get("dtype") or default).removeprefix("tf.").removeprefix("np.")
    name = {"str": "string", "str_": "string", "object": "string", "bool_": "bool"}.get(name, name)
    if not _DTYPE.fullmatch(name):
        raise ValueError(f"the dtype {name!r} is not known")
    return name


def _tensor(kind: str, body: Mapping[str, Any], dtype: str | None = None, shape: Shape = ()) -> Feature:
    encoding = str(json_field(body, "encoding", "none") or "none").lower()
    if encoding not in ("none", "bytes", "zlib"):
        raise ValueError(f"the encoding {encoding!r} is not known")
    return Feature(
        kind, _dtype(body, dtype), _shape(body, shape), encoding, json_field(body, "optional") is True
    )


def _image(kind: str, body: Mapping[str, Any], shape: Shape) -> Feature:
    if len(shape) != 3:
        raise ValueError(f"an image has height, width and channels, not the shape {shape}")
    classes = json_field(json_field(body, "label", {}), "numClasses")
    return Feature(kind, _dtype(body, "uint8"), shape, "image", num_classes=_size(classes))


def _node(node: Mapping[str, Any], path: Path) -> Schema:
    is_old = "type" in node and "proto_cls" not in node
    if "type" in node:
        name, body = node["type"], node.get("content") or {}
        body = json.loads(body) if isinstance(body, str) else body
    else:
        name = json_field(node, "pythonClassName") or ""
        body = next((found for field in _BODIES if (found := json_field(node, field)) is not None), {})
    module, _, kind = name.rpartition(".")
    if not name:
        raise ValueError("it names no class")
    if not module.startswith("tensorflow_datasets.core.features"):
        return Feature(kind, encoding="stored")
    if json_field(node, "jsonFeature") is not None:
        body, is_old = json.loads(body["json"]), True  # The old content, inside the new format.
    if kind == "FeaturesDict":
        children = body if is_old else json_field(body, "features", {})
        return {name: parse_node(child, (*path, name)) for name, child in sorted(children.items())}
    if kind in ("Sequence", "Dataset"):
        # The protobuf formats leave out a length of zero.
        length = json_field(body, "length", None if is_old else 0)
        return Sequence(parse_node(body["feature"], path), _size(length), kind)
    return _leaf_node(kind, body)


def _leaf_node(kind: str, body: Mapping[str, Any]) -> Schema:
    if kind in ("Tensor", "Scalar"):
        return _tensor(kind, body)
    if kind == "Text":  # With an encoder, what is stored is the ids of the tokens.
        return Feature(kind, "int64", (None,)) if json_field(body, "useEncoder") else Feature(kind)
    if kind == "ClassLabel":
        return Feature(kind, "int64", num_classes=_size(json_field(body, "numClasses")))
    if kind in ("Image", "LabeledImage"):
        return _image(kind, body, _shape(body, (None, None, 3)))
    if kind == "Video":
        frames, *frame = _shape(body)
        return Sequence(_image("Image", body, tuple(frame)), frames, kind)
    if kind == "Audio":
        audio = Feature(kind) if json_field(body, "lazyDecode") else _tensor(kind, body, "int64", (None,))
        return replace(audio, sample_rate=_size(json_field(body, "sampleRate")))
    if kind == "BBoxFeature":
        return _tensor(kind, body, "float32", (4,))
    if kind == "Translation":
        return {language: Feature("Text") for language in sorted(json_field(body, "languages", ()))}
    if kind == "TranslationVariableLanguages":
        return Sequence({"language": Feature("Text"), "translation": Feature("Text")})
    return Feature(kind, encoding="stored")


def parse_node(node: Any, path: Path = ()) -> Schema:
    """Parse one node of features.json. Raises a SchemaError that names the feature."""
    try:
        return _node(node, path)
    except SchemaError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        why = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise SchemaError(f"feature {'/'.join(path) or '(top level)'!r} cannot be read: {why}") from None


def shape_of(leaf: Leaf) -> tuple[int | None, ...]:
    return (*(sequence.length for sequence in leaf.outer), *leaf.feature.shape)


def numpy_dtype(name: str) -> np.dtype[Any]:
    """Return the NumPy dtype for a feature's. NumPy lacks bfloat16, which float32 holds exactly."""
    return np.dtype({"string": "object", "bfloat16": "float32"}.get(name, name))
