"""The view that decodes images."""

from __future__ import annotations

import copy
import hashlib
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tfd._features.ragged import Ragged, offsets_of, unchecked_ragged
from tfd._order.shuffles import derive
from tfd._read.views.combining import Joined, Union
from tfd._read.views.failures import blame, describe
from tfd._read.views.node import EpochSeed, Node, Wrapper
from tfd._read.views.selection import Selection
from tfd._util.cancel import check_cancelled
from tfd.errors import Error, InputError, SchemaError
from tfd.image._fields import Shape, images_in, names_in, path_of, replaced, value_at
from tfd.image._ops import DRAWS, Decode, RandomResizedCrop
from tfd.image._render import check_libraries, render

if TYPE_CHECKING:
    from tfd._read.views.node import Positions

_WORDS = struct.Struct(f"<{DRAWS}I")


def draws_for(key: int, position: int) -> list[float]:
    """Return a sample's random numbers, in [0, 1). They are a stored format: never change them."""
    words = hashlib.shake_128(struct.pack("<QQ", key, position)).digest(_WORDS.size)
    return [word / 2**32 for word in _WORDS.unpack(words)]


class _Field(NamedTuple):
    names: list[str]  # The first that a sample has is decoded, under the first name.
    op: Decode
    is_list: bool  # By its spec or schema. Without one, a record's single value is in a list too.


class Decoded(Wrapper):
    """The parent's samples, with pixels in place of some fields' image files."""

    def __init__(self, parent: Node, ops: Mapping[str, Decode], seed: int) -> None:
        pairs = ops.items() if isinstance(ops, Mapping) else ()
        if not pairs or not all(isinstance(name, str) and isinstance(op, Decode) for name, op in pairs):
            raise InputError(f'decode_images takes a dict such as {{"jpg": tfd.image.Decode()}}, not {ops!r}')
        check_libraries()
        leaves = _leaves(parent)
        self.fields = [
            _Field(name.split(";"), op, any(leaf.holds_list(name.partition(";")[0]) for leaf in leaves))
            for name, op in pairs
        ]
        super().__init__(_undecoded(parent, {name for field in self.fields for name in field.names}, {}))
        is_random = any(isinstance(op, RandomResizedCrop) for op in ops.values())
        self.seed = seed
        self.traits = self.traits._replace(
            random_layers=parent.random_layers() + is_random,
            paddings={name: value for name, value in parent.paddings().items() if name not in ops},
        )

    def samples(self, positions: Positions, epoch_seed: EpochSeed) -> Iterable[Any]:
        pairs = zip(self.parent.samples(positions, epoch_seed), positions.tolist(), strict=True)
        return (self._decode_fields(sample, [at], epoch_seed, is_batch=False) for sample, at in pairs)

    def batch(self, positions: Positions, epoch_seed: EpochSeed) -> Any:
        columns = self.parent.batch(positions, epoch_seed)
        return self._decode_fields(columns, positions.tolist(), epoch_seed, is_batch=True)

    def _decode_fields(self, tree: Any, positions: list[int], epoch_seed: EpochSeed, is_batch: bool) -> Any:
        for field in self.fields:
            paths = [path for name in field.names if (path := path_of(tree, name))]
            if not paths:
                if not positions:
                    continue
                raise self._failure(field, positions[0], _absence(tree))
            columns = [value_at(tree, path) if is_batch else [value_at(tree, path)] for path in paths]
            key = derive("decode_images", self.random_layers(), self.seed, *epoch_seed, field.names[0])
            column = self._decode_column(field, columns, positions, key)
            if len(field.names) > 1:
                tree = {name: value for name, value in tree.items() if name not in field.names[1:]}
            path = path_of(tree, field.names[0]) or (field.names[0],)
            tree = replaced(tree, path, column if is_batch else column[0])
        return tree

    def _decode_column(self, field: _Field, columns: list[Any], positions: list[int], key: int) -> Any:
        """Decode each row from the first of the columns that has a value there."""
        if any(isinstance(column, Mapping) for column in columns):
            raise self._failure(field, positions[0], "it is a group of fields; name one of them")
        rows = [
            self._images(field, *pair) for pair in zip(zip(*columns, strict=True), positions, strict=True)
        ]
        is_ragged = field.is_list and isinstance(columns[0], Ragged)
        shape = rows[0][1] if rows else getattr(columns[0], "shape", ())[1:] if field.is_list else ()
        for (_, own), position in zip(rows, positions, strict=True):
            if len(own) != 1 if is_ragged else own != shape:
                why = f"its images are in a list of shape {own}, which does not fit the rest of the batch"
                raise self._failure(field, position, why)
        counts, size = [len(images) for images, _ in rows], field.op.size
        offsets = offsets_of(counts)
        out = np.empty(sum(counts), object) if size is None else np.empty((sum(counts), *size, 3), np.uint8)
        for (images, _), position, start in zip(rows, positions, offsets.tolist(), strict=False):
            self._render(field, images, position, key, out[start : start + len(images)])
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
                why = f'it holds {len(images)} values; for lists, give the spec VarLenFeature("string")'
                raise self._failure(field, position, why)
        raise self._failure(field, position, 'the sample has no such field; name alternatives as "jpg;png"')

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
            f"Cannot decode {';'.join(field.names)!r} in {describe(self, position)}: {why.rstrip('.')}. "
            'To train past such samples, pass on_error="skip" to the Loader.'
        )
        blame(error, self, position)
        return error


def _same_file(first: Any, second: Any) -> bool:
    return isinstance(first, bytes) and isinstance(second, bytes) and first == second


def _absence(tree: Any) -> str:
    if not isinstance(tree, Mapping):
        return "the sample is not a dict; decode before the map, or return a dict from it"
    return f"there is no such field, only {', '.join(map(str, names_in(tree)))}"


def _leaves(node: Node) -> list[Node]:
    waiting, seen = [node], {node}
    while waiting:
        node = waiting.pop()
        sources = {*node.children, *([node.other] if isinstance(node, Joined) else [])}
        waiting += sources - seen
        seen |= sources
    return [node for node in seen if not node.children]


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
