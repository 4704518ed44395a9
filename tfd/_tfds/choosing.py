"""Narrows a schema to the features asked for, and leaves some of them undecoded."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from tfd._tfds.leaf_decoding import is_dynamic
from tfd._tfds.schema import Feature, Path, Schema, leaves, rewritten
from tfd.errors import SchemaError


class SkipDecoding:
    """In `decoders=`, leaves a feature as it is stored, such as an image as the bytes of its file."""

    def __repr__(self) -> str:
        return "SkipDecoding()"


def by_path(tree: Any, path: Path = ()) -> Iterator[tuple[str, Any]]:
    """Flatten nested dicts to ("a/b", value) pairs. Each name in a list or set has the value True."""
    if isinstance(tree, Mapping):
        for name, child in tree.items():
            yield from by_path(child, (*path, name))
    elif isinstance(tree, (set, frozenset, list, tuple)):
        yield from (("/".join((*path, name)), True) for name in tree)
    else:
        yield "/".join(path), tree


def is_under(key: str, name: str) -> bool:
    return not name or key == name or key.startswith(name + "/")


def _is_named(path: Path, names: list[str]) -> bool:
    return any(is_under("/".join(path), name) for name in names)


def require_known(schema: Schema, names: Iterable[str]) -> None:
    keys = [leaf.key for leaf in leaves(schema)]
    for name in names:
        if not any(is_under(key, name) for key in keys):
            raise SchemaError(f"The dataset has no feature {name!r}. Its features are: {', '.join(keys)}.")


def selected(schema: Schema, features: Any) -> Schema:
    """Keep only `features`: None for all, a list of paths such as "steps/action", or nested booleans."""
    if features is None:
        return schema
    features = [features] if isinstance(features, str) else features
    names = [name for name, wanted in by_path(features) if wanted]
    require_known(schema, names)
    kept = rewritten(schema, lambda path, feature: feature if _is_named(path, names) else None, prune=True)
    if kept is None:
        raise SchemaError("features is empty. Name at least one feature, or pass None for all of them.")
    return kept


def only_skips(decoders: Any) -> bool:
    """Return whether `decoders` holds nothing but SkipDecoding, ours or TFDS's."""
    return all(
        decoder is None or type(decoder).__name__ == "SkipDecoding" for _, decoder in by_path(decoders)
    )


def stored_form(feature: Feature) -> Schema:
    """Return the schema that reads a feature without decoding it."""
    if feature.encoding in ("none", "stored"):
        return feature
    value = replace(feature, dtype="string", shape=(), encoding="none")
    if is_dynamic(feature):
        return {"shape": Feature("Tensor", "int32", (len(feature.shape),)), "value": value}
    return value


def as_image_file(feature: Feature) -> Feature:
    """Return an 8-bit image's stored form, and any other feature as it is."""
    if (feature.encoding, feature.dtype) != ("image", "uint8"):
        return feature
    return replace(feature, dtype="string", shape=(), encoding="none")


def undecoded(schema: Schema, decoders: Any) -> Schema:
    """Apply the SkipDecoding entries of `decoders`, which is nested like the schema or keyed by paths."""
    if not only_skips(decoders):
        raise SchemaError(
            "Only SkipDecoding() can be used here. Decode the stored form with ds.map, or use read_tfds, "
            "which hands other decoders to tensorflow_datasets."
        )
    names = [name for name, decoder in by_path(decoders) if decoder is not None]
    require_known(schema, names)
    skipped = rewritten(schema, lambda path, f: stored_form(f) if _is_named(path, names) else f)
    return schema if skipped is None else skipped
