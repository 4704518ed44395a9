"""Finds a field in a sample or a batch, and the images in the field's value."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tfd._features.ragged import Ragged

Path = tuple[str, ...]
Shape = tuple[int, ...]


def path_of(tree: Any, name: str) -> Path | None:
    """Return the keys that lead to a name such as "a/b", which may be one key or several, or None."""
    if not isinstance(tree, Mapping):
        return None
    if name in tree:
        return (name,)
    for key, child in tree.items():
        if name.startswith(f"{key}/") and (rest := path_of(child, name[len(f"{key}/") :])):
            return (key, *rest)
    return None


def value_at(tree: Any, path: Path) -> Any:
    for key in path:
        tree = tree[key]
    return tree


def replaced(tree: Mapping[str, Any], path: Path, value: Any) -> dict[str, Any]:
    """Return a copy with another value at `path`. A mapped function may still hold the original."""
    return {**tree, path[0]: replaced(tree[path[0]], path[1:], value) if path[1:] else value}


def names_in(tree: Mapping[str, Any]) -> list[str]:
    return [
        name
        for key, child in tree.items()
        for name in ([f"{key}/{inner}" for inner in names_in(child)] if isinstance(child, Mapping) else [key])
    ]


def images_in(value: Any) -> tuple[list[Any], Shape]:
    """Flatten a value to its image files or RGB arrays. Also return the shape that they were in."""
    if isinstance(value, (bytes, bytearray, memoryview)):
        return [value], ()
    if isinstance(value, np.ndarray) and value.dtype != object and value.shape != (0,):
        if value.dtype != np.uint8 or value.ndim < 3 or value.shape[-1] not in (1, 3, 4):
            raise ValueError(f"it holds {value.dtype} of shape {value.shape}, not an image file or pixels")
        rgb = np.broadcast_to(value[..., :3], (*value.shape[:-1], 3))
        return [rgb[index] for index in np.ndindex(value.shape[:-3])], value.shape[:-3]
    if not isinstance(value, (list, tuple, np.ndarray, Ragged)):
        raise ValueError(f"it holds {type(value).__name__}, not the bytes of an image file")
    parts = [images_in(item) for item in value]
    shapes = {shape for _, shape in parts} or {()}
    if len(shapes) > 1:
        raise ValueError("it holds lists of different lengths")
    return [image for images, _ in parts for image in images], (len(parts), *shapes.pop())
