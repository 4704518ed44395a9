"""The view that decodes images."""

from __future__ import annotations

import copy
import hashlib
import struct
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tfd._features.collate import collate
from tfd._features.ragged import Ragged, object_array, offsets_of, unchecked_ragged
from tfd._order.shuffles import derive
from tfd._read.views.combining import Union
from tfd._read.views.failures import blame, describe
from tfd._read.views.joining import Joined
from tfd._read.views.mapping import Mapped
from tfd._read.views.node import EpochSeed, Node, Wrapper, walk
from tfd._read.views.selection import Selection
from tfd._util.cancel import check_cancelled
from tfd._util.messages import add_note
from tfd.errors import Error, InputError, SchemaError
from tfd.image._fields import Shape, images_in, names_in, path_of, replaced, value_at
from tfd.image._ops import DRAWS, Decode, RandomResizedCrop
from tfd.image._render import check_libraries, render

if TYPE_CHECKING:
    from tfd._read.views.node import Positions

Rows = Iterable[Sequence[Any]]  # For each sample, its values under a field's names.

_LIST_SPEC = 'give the spec VarLenFeature("string")'
_WORDS = struct.Struct(f"<{DRAWS}I")


def draws_for(key: int, position: int) -> list[float]:
    """Return a sample's random numbers, in [0, 1). They are a stored format: never change them."""
    words = hashlib.shake_128(struct.pack("<QQ", key, position)).digest(_WORDS.size)
    return [word / 2**32 for word in _WORDS.unpack(words)]


class _Field(NamedTuple):
    names: list[str]  # The first that a sample has is decoded, under the first name.
    op: Decode
    is_list: (
        bool  # By its spec, its schema or `ragged`. Without one, a record's single value is in a list too.
    )


class Decoded(Wrapper):
    """The parent's samples, with pixels in place of some fields' image files."""

    def __init__(self, parent: Node, ops: Mapping[str, Decode], seed: int) -> None:
        pairs = ops.items() if isinstance(ops, Mapping) else ()
        if not pairs or not all(isinstance(name, str) and isinstance(op, Decode) for name, op in pairs):
            raise InputError(f'decode_images takes a dict such as {{"jpg": tfd.image.Decode()}}, not {ops!r}')
        check_libraries()
        self.fields = [
            _Field(name.split(";"), op, _is_list(parent, name.partition(";")[0])) for name, op in pairs
        ]
        super().__init__(_undecoded(parent, {name for field in self.fields for name in field.names}, {}))
        is_random = any(isinstance(op, RandomResizedCrop) for op in ops.values())
        self.seed, self._is_random = seed, is_random
        self.traits = self.traits._replace(
            random_layers=parent.random_layers() + is_random,
            paddings={name: value for name, value in parent.paddings().items() if name not in ops},
        )

    def random_stream(self) -> Hashable:
        return ("crop", self.identity(), self.random_layers(), self.seed) if self._is_random else None

    def samples(self, positions: Positions, epoch_seed: EpochSeed) -> Iterable[Any]:
        pairs = zip(self.parent.samples(positions, epoch_seed), positions.tolist(), strict=True)
        return (self._decode_sample(*pair, epoch_seed.take([row])) for row, pair in enumerate(pairs))

    def batch(self, positions: Positions, epoch_seed: EpochSeed) -> Any:
        places = positions.tolist()
        if not _collates(self.parent):
            return self._decode_fields(self.parent.batch(positions, epoch_seed), places, epoch_seed, _rows_of)
        pairs = zip(self.parent.samples(positions, epoch_seed), places, strict=True)
        columns = collate([self._boxed(sample, at) for sample, at in pairs], self.declared())
        return self._decode_fields(columns, places, epoch_seed, _unboxed)

    def _decode_sample(self, sample: Any, position: int, epoch_seed: EpochSeed) -> Any:
        for field in self.fields:
            rows = [self._values(field, sample, position)]
            sample = _with(sample, field, self._decode_column(field, rows, None, [position], epoch_seed)[0])
        return sample

    def _boxed(self, sample: Any, position: int) -> Any:
        """Hide the images from `collate`: their sizes and their alternative names may differ in a batch."""
        for field in self.fields:
            sample = _with(sample, field, object_array([self._values(field, sample, position)]))
        return sample

    def _decode_fields(
        self, batch: Any, positions: list[int], epoch_seed: EpochSeed, rows_of: Callable[[list[Any]], Rows]
    ) -> Any:
        for field in self.fields:
            if positions or any(path_of(batch, name) for name in field.names):
                columns = self._values(field, batch, positions[0] if positions else 0)
                column = self._decode_column(field, rows_of(columns), columns[0], positions, epoch_seed)
                batch = _with(batch, field, column)
        return batch

    def _values(self, field: _Field, tree: Any, position: int) -> list[Any]:
        """Return what a sample or a batch has under each of the field's names."""
        values = [value_at(tree, path) for name in field.names if (path := path_of(tree, name))]
        if not values:
            raise self._failure(field, position, _absence(tree))
        if any(isinstance(value, Mapping) for value in values):
            raise self._failure(field, position, "it is a group of fields; name one of them")
        return values

    def _decode_column(
        self, field: _Field, values: Rows, stored: Any, positions: list[int], epoch_seed: EpochSeed
    ) -> Any:
        """Decode the first value that each row has, into a column of the same form as `stored`."""
        seed, epoch, _ = epoch_seed
        key = derive("decode_images", self.random_layers(), self.seed, seed, epoch, field.names[0])
        keys = [derive(key, draw) if draw else key for draw in epoch_seed.each_draw(len(positions))]
        rows = [self._images(field, *pair) for pair in zip(values, positions, strict=True)]
        shape = rows[0][1] if rows else getattr(stored, "shape", ())[1:] if field.is_list else ()
        # The rows of one image's pixels may be ragged too.
        is_ragged = field.is_list and isinstance(stored, Ragged) and bool(shape or not rows)
        for (_, own), position in zip(rows, positions, strict=True):
            if len(own) != 1 if is_ragged else own != shape:
                why = f"its images are in a list of shape {own}, which does not fit the rest of the batch"
                if self.is_mapped():
                    why += "; if the lists differ in length, name the field in `ragged` of the map"
                raise self._failure(field, position, why)
        counts, size = [len(images) for images, _ in rows], field.op.size
        offsets = offsets_of(counts)
        out = np.empty(sum(counts), object) if size is None else np.empty((sum(counts), *size, 3), np.uint8)
        for (images, _), position, own_key, start in zip(
            rows, positions, keys, offsets[:-1].tolist(), strict=True
        ):
            self._render(field, images, position, own_key, out[start : start + len(images)])
        return unchecked_ragged(out, offsets) if is_ragged else out.reshape(len(rows), *shape, *out.shape[1:])

    def _images(self, field: _Field, values: Sequence[Any], position: int) -> tuple[list[Any], Shape]:
        for value in values:
            if value is None:
                continue
            try:
                images, shape = images_in(value)
            except ValueError as error:
                raise self._failure(field, position, str(error)) from None
            if field.is_list or (self.is_mapped() and shape not in ((0,), (1,))):
                return images, shape
            if len(images) == 1:
                return images, ()
            if images:
                why = f"it holds {len(images)} values; for lists, {_LIST_SPEC}"
                raise self._failure(field, position, why)
        why = 'the sample has no such field; name alternatives as "jpg;png"'
        if any(value is not None for value in values):
            how = "name the field in `ragged` of the map" if self.is_mapped() else _LIST_SPEC
            why = f"it holds no image; to allow empty lists, {how}"
        raise self._failure(field, position, why)

    def _render(self, field: _Field, images: list[Any], position: int, key: int, out: Any) -> None:
        """Decode one sample's images, all with the same random numbers."""
        op = field.op
        draws = draws_for(key, position) if isinstance(op, RandomResizedCrop) else []
        for number, image in enumerate(images):
            check_cancelled()
            try:
                if op.size is None:
                    out[number] = render(image, op, draws, None)
                elif number and _same_file(image, images[number - 1]):  # A window repeats an episode's edge.
                    out[number] = out[number - 1]
                else:
                    render(image, op, draws, out[number])
            except (Error, MemoryError):
                raise
            except Exception as error:  # Pillow's readers raise many kinds.
                raise self._failure(field, position, str(error) or type(error).__name__) from error

    def _failure(self, field: _Field, position: int, why: str) -> SchemaError:
        error = SchemaError(
            f"Cannot decode {';'.join(field.names)!r} in {describe(self, position)}: {why.rstrip('.')}."
        )
        blame(error, self, position)
        # A note, so that the warning of a Loader that does skip leaves it out.
        add_note(error, 'To train past a few such samples, pass on_error="skip" to the Loader.')
        return error


def _with(tree: Any, field: _Field, value: Any) -> Any:
    """Return a copy with the value under the field's first name, and without its other names."""
    tree = {name: item for name, item in tree.items() if name not in field.names[1:]}
    return replaced(tree, path_of(tree, field.names[0]) or (field.names[0],), value)


def _rows_of(columns: list[Any]) -> Rows:
    return zip(*columns, strict=True)


def _unboxed(columns: list[Any]) -> Rows:
    return [box[0] for box in columns[0]]


def _collates(node: Node) -> bool:
    """Return whether a node makes its batches by collating its samples."""
    while isinstance(node, Selection):
        node = node.parent
    return isinstance(node, (Mapped, Union)) and node.is_mapped()


def _is_list(node: Node, name: str) -> bool:
    is_ragged = "ragged" in map(node.declared().get, (name, name.rpartition("/")[2]))
    return is_ragged or any(each.holds_list(name) for each in walk(node, joined=True))


def _same_file(first: Any, second: Any) -> bool:
    return isinstance(first, bytes) and isinstance(second, bytes) and first == second


def _absence(tree: Any) -> str:
    if not isinstance(tree, Mapping):
        return "the sample is not a dict; decode before the map, or return a dict from it"
    return f"there is no such field, only {', '.join(map(str, names_in(tree)))}"


def _undecoded(node: Node, names: set[str], done: dict[Node, Node]) -> Node:
    """Return a copy whose leaves give these fields as files. A user's function still gets its pixels."""
    if not isinstance(node, (Selection, Union, Joined, Decoded)):
        return node.undecoded(names)
    if node not in done:
        done[node] = view = copy.copy(node)
        view.children = [_undecoded(child, names, done) for child in node.children]
        if not isinstance(view, Union):
            view.parent = view.children[0]
        if isinstance(view, Joined):
            view.other = _undecoded(view.other, names, done)
    return done[node]
