"""Runs the function of `map_steps` over episodes, and collects what it returns."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._features.columns import by_name
from tfd._features.ragged import offsets_of
from tfd._read.columns.reading import Query, binary
from tfd._read.views.combining import Concatenated
from tfd._read.views.selection import Picked
from tfd._read.views.tracing import attach_sample, describe
from tfd._read.views.view import PLAIN, View
from tfd._tfds.choosing import is_under
from tfd._tfds.decoding import BatchDecoder, as_samples, nest
from tfd._tfds.episodes import Computed, Episodes, items_of, overlap
from tfd._tfds.examples import Examples
from tfd._tfds.schema import Feature, Leaf, Schema
from tfd._tfds.steps import name_of, require_steps
from tfd._util.messages import add_note
from tfd._util.sharing import Shared
from tfd.errors import SchemaError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tfd._read.views.view import Positions

_KEEP = "__keep__"
_CHUNK_STEPS = 1 << 15  # Episodes are copied out of the columns' mappings this many steps at a time.


class Paths(dict[str, Any]):
    """Nested dicts in which a path such as "a/b" is another name for the same item."""

    def _place(self, path: Any) -> tuple[dict[str, Any], Any]:
        group: dict[str, Any] = self
        while not dict.__contains__(group, path) and "/" in str(path):
            name, rest = path.split("/", 1)
            if not isinstance(inner := dict.get(group, name), dict):
                break
            group, path = inner, rest
        return group, path

    def __missing__(self, path: str) -> Any:
        if path not in self:
            raise KeyError(path)
        return self.get(path)

    def __contains__(self, path: object) -> bool:
        return dict.__contains__(*self._place(path))

    def __setitem__(self, path: str, value: Any) -> None:
        dict.__setitem__(*self._place(path), value)

    def get(self, path: str, default: Any = None) -> Any:
        return dict.get(*self._place(path), default)

    def pop(self, path: str, *default: Any) -> Any:
        return dict.pop(*self._place(path), *default)


def _to_read(known: dict[str, Leaf], name: str, path: str) -> list[Leaf]:
    """Return the features under a path, of the steps or else of the episode, without images."""
    found = [leaf for leaf in known.values() if is_under(leaf.key, f"{name}/{path}")]
    found = found or [leaf for leaf in known.values() if is_under(leaf.key, path)]
    small = [leaf for leaf in found if leaf.feature.kind != "Image" and leaf.feature.encoding != "stored"]
    if found and not small:
        raise SchemaError(f"map_steps reads only small features, not {path!r}. Change it in a later map.")
    if not found:
        raise SchemaError(f"reads names {path!r}, but the episodes have only: {', '.join(known)}.")
    return small


def with_feature(group: Any, path: list[str], feature: Feature) -> Schema:
    group = group if isinstance(group, dict) else {}
    return group | {path[0]: with_feature(group.get(path[0]), path[1:], feature)} if path else feature


class Transform:
    """One call of `map_steps`. `name` is that of the steps, and `lengths` those of all the episodes.

    What it collects is numbered through all the kept steps, in the order of the calls of `run`.
    """

    def __init__(self, fn: Callable[[Any], Any], reads: list[str], name: str, lengths: Positions) -> None:
        self._fn, self._reads, self._name, self._total = fn, reads, name, int(lengths.sum())
        self._layout: dict[str, tuple[Any, tuple[int, ...]]] = {}  # What every episode must give.
        self._arrays: dict[str, NDArray[Any]] = {}  # Their unused ends are never touched, so take no memory.
        self._texts: dict[bytes, int] = {}
        self.kept, self.count = np.empty(self._total, np.int32), 0  # Each step's number in its record.

    def run(self, view: Examples | Episodes, rows: Positions, lengths: Positions) -> Positions:
        """Transform episodes of these lengths, and return how many steps each keeps, and a CRC of which."""
        name, prefix, starts = self._name, f"{self._name}/", offsets_of(lengths)
        chosen = {leaf.key: leaf for path in self._reads for leaf in _to_read(view.leaves, name, path)}
        inner = [leaf for leaf in chosen.values() if leaf.path[0] == name]
        outer = [leaf for leaf in chosen.values() if leaf.path[0] != name]
        for leaf, other in itertools.product(outer, inner):
            if overlap(leaf.key, name_of(other)):
                raise SchemaError(f"Both the episodes and their steps have {leaf.key!r}. Read only one.")
        earlier = list(view.computed) if isinstance(view, Episodes) else []
        along, found = tuple(map(Query, chosen)), np.zeros((2, len(rows)), np.int64)
        for chunk in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(starts[:-1] // _CHUNK_STEPS)) + 1):

            def column(key: str, chunk: Positions = chunk) -> Any:
                return view.column(Query(key, along=along), rows[chunk])

            given = [(leaf.path[1:] or leaf.path, items_of(column(leaf.key))) for leaf in inner]
            metadata = [(leaf.path, as_samples(column(leaf.key), len(chunk))) for leaf in outer]
            carried = {key[len(name) + 1 :]: column(key).values for key in earlier}
            ends = offsets_of(lengths[chunk]).tolist()
            for number, (start, stop) in enumerate(itertools.pairwise(ends)):
                if start == stop:
                    continue
                episode = [(path, values[start:stop]) for path, values in given]
                episode += [(path, values[number]) for path, values in metadata]
                at = chunk[number]
                try:
                    result = self._fn(Paths(nest(episode)))
                except Exception as error:
                    attach_sample(error, view, int(rows[at]), PLAIN, "the episode in ")
                    if isinstance(error, KeyError):
                        add_note(error, "The function gets only what `reads` names, and no images.")
                    raise
                try:
                    if not isinstance(result, Mapping):
                        raise ValueError(f"it returned {type(result).__name__}, not a dict")
                    new = by_name(result)
                    for path in [path for path in new if path.startswith(prefix)]:  # As `schema` spells it.
                        new[path if prefix + path in view.leaves else path[len(prefix) :]] = new.pop(path)
                    for key, values in metadata:  # As in `return {**steps, ...}`.
                        if new.get(joined := "/".join(key)) is values[number]:
                            del new[joined]
                    for path, values in carried.items():
                        if not any(overlap(path, other) for other in new):
                            new[path] = values[start:stop]
                    steps = self._add(new, stop - start)
                except ValueError as error:
                    where = describe(view, int(rows[at]), PLAIN)
                    raise SchemaError(f"map_steps, for the episode in {where}: {error}.") from None
                if isinstance(view, Episodes):
                    steps = view.kept.array[view.starts[rows[at]] + steps]
                (kept := self.kept[self.count : self.count + len(steps)])[:] = steps
                found[:, at] = len(kept), _core.crc32c(kept)
                self.count += len(kept)
        return found

    def _add(self, new: dict[str, Any], length: int) -> Positions:
        """Check and store what the function returned for an episode. Return the steps that it keeps."""
        arrays, layout, keep = {}, {}, None
        for path, value in new.items():
            # NumPy's own text types would cut off trailing zero bytes.
            if (array := np.asarray(value)).dtype.kind in "SU":
                array = np.array(value, object)
            if path == _KEEP and not array.ndim:
                array = array.repeat(length)
            if array.shape[:1] != (length,):
                raise ValueError(
                    f"{path!r} has shape {array.shape}. Give a value for each of {length} steps. To drop "
                    f"some, pad it, and return a {_KEEP} that is false there"
                )
            if path == _KEEP:
                if array.dtype != bool or array.ndim > 1:
                    raise ValueError(
                        f"{path} needs one bool for each step, not {array.dtype} of shape {array.shape}"
                    )
                keep = array
            else:
                arrays[path], layout[path] = array, (array.dtype, array.shape[1:])
        steps = np.arange(length) if keep is None else keep.nonzero()[0]
        if not self.count:  # An episode that is dropped may return anything, so a later one decides.
            self._begin(layout)
        elif len(steps) and layout != self._layout:
            now, before = (
                ", ".join(
                    f"{path!r} of {dtype}{list(shape)}"
                    for path, (dtype, shape) in one.items() - other.items()
                )
                or "nothing"
                for one, other in [(layout, self._layout), (self._layout, layout)]
            )
            raise ValueError(f"it returned {now}, where earlier episodes have {before}. Make them alike")
        for path, array in arrays.items() if len(steps) else ():
            kept = array.take(steps, axis=0)
            self._arrays[path][self.count : self.count + len(steps)] = (
                self._numbered(path, kept) if kept.dtype == object else kept
            )
        return steps

    def _begin(self, layout: dict[str, tuple[Any, tuple[int, ...]]]) -> None:
        self._layout, self._arrays = layout, {}
        for path, (dtype, shape) in layout.items():
            if "/__" in f"/{path}" or any(path != other and overlap(path, other) for other in layout):
                raise ValueError(
                    f"{path!r} has a name that starts with __, or overlaps another feature. Rename it"
                )
            if dtype.kind not in "biufcO":
                raise ValueError(f"{path!r} holds {dtype}. Return text, or numbers of NumPy's own types")
            self._arrays[path] = np.empty((self._total, *shape), np.uint32 if dtype.kind == "O" else dtype)

    def _numbered(self, path: str, texts: NDArray[Any]) -> NDArray[Any]:
        items = texts.reshape(-1).tolist()
        if not all(issubclass(kind, (bytes, str)) for kind in set(map(type, items))):
            raise ValueError(f"{path!r} holds objects. Return text, or numbers of one shape for each step")
        numbers = {
            text: self._texts.setdefault(text.encode() if isinstance(text, str) else text, len(self._texts))
            for text in dict.fromkeys(items)
        }
        return np.array(list(map(numbers.get, items))).reshape(texts.shape)

    def results(self, schema: Any) -> tuple[Schema, dict[str, Computed]]:
        """Return the new schema, in which a result replaces all that it overlaps, and the results by key."""
        step, texts, computed = schema[self._name].feature, binary(self._texts), {}
        shared = Shared(texts.values), Shared(texts.offsets)
        for path, (dtype, shape) in self._layout.items():
            is_text = dtype.kind == "O"
            step = with_feature(
                step, path.split("/"), Feature("Tensor", "string" if is_text else dtype.name, shape)
            )
            values = Shared(self._arrays[path][: self.count])
            computed[f"{self._name}/{path}"] = Computed(values, shared if is_text else ())
        return {**schema, self._name: replace(schema[self._name], feature=step, length=None)}, computed


def transformed(
    sources: list[Any], owners: Positions, rows: Positions, schema: Schema, fn: Any, reads: list[str]
) -> tuple[View, BatchDecoder, str | None]:
    """Transform the `rows` of their `owners`. If steps are dropped, the last result says which."""
    name = require_steps(schema)
    places = [np.flatnonzero(owners == number) for number in range(len(sources))]
    lengths = [
        view.column(Query(name, "lengths"), rows[at]) for view, at in zip(sources, places, strict=True)
    ]
    transform = Transform(fn, reads, name, every := np.concatenate(lengths))
    parts, checks, order = [], np.zeros(len(rows), "<u4"), np.full(len(rows), -1)
    for view, at, sizes in zip(sources, places, lengths, strict=True):
        first = transform.count
        counts, checks[at] = transform.run(view.holding(), rows[at], sizes)
        left = at[counts > 0]
        order[left] = order.max() + 1 + np.arange(len(left))
        source, own = (
            (view.source, view.rows[rows[left]]) if isinstance(view, Episodes) else (view, rows[left])
        )
        parts.append((source, own, first + offsets_of(counts[counts > 0])))
    changed, computed = transform.results(schema)
    kept, decoder = Shared(transform.kept[: transform.count]), BatchDecoder(changed)
    views = [Episodes(*part, kept, computed, decoder) for part in parts]
    is_whole = transform.count == every.sum() and every.all()
    which = None if is_whole else hashlib.blake2b(checks.tobytes(), digest_size=8).hexdigest()
    return Picked(views[0] if len(views) == 1 else Concatenated(views), order[order >= 0]), decoder, which
