"""Rearranges decoded columns as `as_supervised` and `videos` ask, into batches, episodes or Arrow."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tfd._read.scan.base import pyarrow
from tfd._tfds.choosing import is_under, stored_form
from tfd._tfds.decoding import BatchDecoder, as_samples
from tfd._tfds.prepared import INFO_FILE, Prepared
from tfd._tfds.schema import Feature, Leaf, Path, Schema, Sequence, describe, leaves, rewritten, steps_name
from tfd._tfds.video import VideoFrameSequence
from tfd.errors import InputError, SchemaError

_ROLES = "input", "target", "sample_weight"


def _parse_keys(node: Mapping[str, Any]) -> Any:
    if node.get("tuple") is not None:
        return {str(number): _parse_keys(item) for number, item in enumerate(node["tuple"]["items"])}
    if node.get("dict") is not None:
        return {name: _parse_keys(item) for name, item in sorted(node["dict"]["dict"].items())}
    return str(node.get("featureKey") or node["feature_key"])


def supervised_keys(prepared: Prepared) -> dict[str, Any]:
    """Map each role to its feature, or dict of them. An inner tuple has the keys "0", "1" and so on."""
    keys = prepared.supervised_keys
    try:
        items = _parse_keys(keys).values() if keys.get("tuple") else [str(keys["input"]), str(keys["output"])]
    except (KeyError, TypeError, AttributeError):
        items = []
    if len(items) not in (2, 3):
        raise InputError(
            f"{prepared.directory} has no usable supervisedKeys in its {INFO_FILE}. "
            "Leave out as_supervised, and choose with features=."
        )
    return dict(zip(_ROLES, items, strict=False))


def _pick(tree: Any, keys: Any) -> Any:
    """Select the features that `keys` names, nested as it is, from a schema or from its columns."""
    if not isinstance(keys, str):
        return {name: _pick(tree, child) for name, child in keys.items()}
    children = tree if isinstance(tree, dict) else {}
    if keys in children:
        return children[keys]
    for name, child in children.items():
        if is_under(keys, name):
            return _pick(child, keys[len(name) + 1 :])
    raise SchemaError(f"as_supervised needs the feature {keys!r}, which is not among those read.")


def video_leaves(schema: Schema | None, videos: Any) -> dict[str, Leaf]:
    """Resolve the `videos` argument to the feature of each video, by name."""
    if not videos:
        return {}
    if not isinstance(videos, Mapping):
        paths = [videos] if isinstance(videos, str) else list(videos)
        videos = {str(path).rpartition("/")[2]: path for path in paths}
        if len(videos) < len(paths):
            raise InputError(f"Two of the videos {paths} end in one name. Give a dict of names to paths.")
    if schema is None or steps_name(schema) is None:
        raise SchemaError("videos needs episodes, as in RLDS, and this dataset has none. Leave it out.")
    known = {leaf.key: leaf for leaf in leaves(schema) if _can_be_video(leaf)}
    for path in videos.values():
        if path not in known:
            raise SchemaError(
                f"{path!r} is not an image in the steps. Those are: {', '.join(known) or 'none'}."
            )
    return {name: known[path] for name, path in videos.items()}


def _can_be_video(leaf: Leaf) -> bool:
    """Return whether a feature of the steps is an array of pixels, or a string that may be an image file."""
    in_steps = [sequence.kind for sequence in leaf.outer] == ["Dataset"] and len(leaf.path) > 1
    return in_steps and len(leaf.feature.shape) in ((0,) if leaf.feature.dtype == "string" else (2, 3))


def with_frames_encoded(schema: Schema, videos: Mapping[str, Leaf]) -> Schema:
    """Return the schema with the videos' features left undecoded, where one value holds a whole frame."""
    lazy = {leaf.path: stored_form(leaf.feature) for leaf in videos.values()}

    def change(path: Path, feature: Feature) -> Schema:
        return form if isinstance(form := lazy.get(path), Feature) else feature

    return rewritten(schema, change) or schema


def require_compatible(first: Prepared, one: Schema | None, second: Prepared, other: Schema | None) -> None:
    """Raise SchemaError if two datasets' schemas differ."""
    ours, theirs = ({leaf.key: leaf for leaf in leaves(schema or {})} for schema in (one, other))
    for key in sorted(ours.keys() | theirs.keys()):
        if ours.get(key) != theirs.get(key):
            a, b = (describe(found[key]) if key in found else "absent" for found in (ours, theirs))
            b = b if a != b else "has other class names or another encoding"
            raise SchemaError(
                f"Feature {key!r} is {a} in {first.directory}, but {b} in {second.directory}. "
                "Read them apart, or leave it out with features=."
            )


def _pop_path(tree: Any, path: Path) -> tuple[Any, Any]:
    """Split a schema, or its columns, into a copy without `path` and what was at `path`."""
    if isinstance(tree, Sequence):
        rest, found = _pop_path(tree.feature, path)
        return Sequence(rest, tree.length, tree.kind), Sequence(found, tree.length)
    rest = dict(tree)
    if len(path) == 1:
        return rest, rest.pop(path[0])
    rest[path[0]], found = _pop_path(tree[path[0]], path[1:])
    return rest, found


class Arranger:
    """Rearranges columns that follow `schema` into what the reader yields."""

    def __init__(
        self, schema: Schema | None, supervised: dict[str, Any] | None, videos: dict[str, Leaf], fps: float
    ) -> None:
        self.episodic = steps_name(schema) is not None
        self._supervised, self._videos, self._fps = supervised, videos, fps
        self._arranged = BatchDecoder(None if schema is None else self._arrange(schema))

    def _arrange(self, tree: Any) -> Any:
        frames = {}
        for path in dict.fromkeys(leaf.path for leaf in self._videos.values()):
            tree, frames[path] = _pop_path(tree, path)
        if self._supervised is not None:
            tree = _pick(tree, self._supervised)
        if frames:
            tree["videos"] = {name: frames[leaf.path] for name, leaf in self._videos.items()}
        return tree

    def render(self, columns: dict[str, Any], arrow: bool, where: str) -> Any:
        """Return a batch, an Arrow batch or one episode. `where` locates the episode in error messages."""
        columns = self._arrange(columns)
        if arrow:
            return self._arranged.arrow(pyarrow(), columns)
        if not self.episodic:
            return columns
        episode = as_samples(columns, 1, lists=False)[0]
        for name, leaf in self._videos.items():
            feature = None if leaf.feature.dtype == "string" else leaf.feature
            episode["videos"][name] = VideoFrameSequence._of(
                episode["videos"][name], self._fps, feature, f"{where}: feature {leaf.key!r}"
            )
        return episode
