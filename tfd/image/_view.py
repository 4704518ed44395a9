"""The view that decodes images."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tfd._features.collate import Field
from tfd._features.ragged import Ragged, offsets_of, unchecked_ragged
from tfd._order.shuffles import derive
from tfd._read.views.tracing import attach_sample, describe
from tfd._read.views.view import Context, View
from tfd._util.cancel import check_cancelled
from tfd._util.messages import add_note
from tfd.errors import Error, InputError, SchemaError
from tfd.image._fields import Shape, images_in, names_in, path_of, replaced, value_at
from tfd.image._ops import DRAWS, Decode, RandomResizedCrop
from tfd.image._render import check_libraries, render

if TYPE_CHECKING:
    from tfd._read.views.view import Positions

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
    is_list: bool  # By its spec or schema, or `ragged`.
    is_ragged: bool  # By the `ragged` of a map.


class Decoded(View):
    """The parent's samples, with pixels in place of some fields' image files."""

    def __init__(self, parent: View, ops: Mapping[str, Decode], seed: int) -> None:
        pairs = ops.items() if isinstance(ops, Mapping) else ()
        if not pairs or not all(isinstance(name, str) and isinstance(op, Decode) for name, op in pairs):
            raise InputError(f'decode_images takes a dict such as {{"jpg": tfd.image.Decode()}}, not {ops!r}')
        check_libraries()
        known = parent.description
        self.fields = [_field(known.schema, name.split(";"), op) for name, op in pairs]
        self._encoded = frozenset(name for field in self.fields for name in field.names)
        is_random = any(isinstance(op, RandomResizedCrop) for op in ops.values())
        self.seed, layers = seed, known.random_layers + is_random
        self.random_stream = ("crop", known.identity, layers, seed) if is_random else None
        schema = {n: field._replace(padding=None) if n in ops else field for n, field in known.schema.items()}
        super().__init__(parent.length, known.changed(schema=schema, random_layers=layers), [parent])

    def read(self, positions: Positions, context: Context) -> Any:
        given = self.children[0].read(positions, context._replace(encoded=context.encoded | self._encoded))
        places = positions.tolist()
        if context.as_samples:
            rows = enumerate(zip(given, places, strict=True))
            return (self._decode_sample(sample, at, context.take([row])) for row, (sample, at) in rows)
        for field in self.fields:
            if places or any(path_of(given, name) for name in field.names):
                columns = self._values(field, given, places[0] if places else 0, context)
                column = self._decode_column(field, zip(*columns, strict=True), columns[0], places, context)
                given = _with(given, field, column)
        return given

    def _decode_sample(self, sample: Any, position: int, context: Context) -> Any:
        for field in self.fields:
            rows = [self._values(field, sample, position, context)]
            sample = _with(sample, field, self._decode_column(field, rows, None, [position], context)[0])
        return sample

    def _values(self, field: _Field, tree: Any, position: int, context: Context) -> list[Any]:
        """Return what a sample or a batch has under each of the field's names."""
        values = [value_at(tree, path) for name in field.names if (path := path_of(tree, name))]
        if not values:
            raise self._failure(field, position, context, _absence(tree))
        if any(isinstance(value, Mapping) for value in values):
            raise self._failure(field, position, context, "it is a group of fields; name one of them")
        return values

    def _decode_column(
        self, field: _Field, values: Rows, stored: Any, positions: list[int], context: Context
    ) -> Any:
        """Decode the first value that each row has, into a column of the same form as `stored`."""
        seed, epoch = context[:2]
        key = derive("decode_images", self.description.random_layers, self.seed, seed, epoch, field.names[0])
        keys = [derive(key, draw) if draw else key for draw in context.each_draw(len(positions))]
        rows = [self._images(field, *pair, context) for pair in zip(values, positions, strict=True)]
        shape = rows[0][1] if rows else getattr(stored, "shape", ())[1:] if field.is_list else ()
        # The rows of one image's pixels may be ragged too.
        is_ragged = (
            field.is_list
            and (isinstance(stored, Ragged) or (field.is_ragged and stored is not None))
            and bool(shape or not rows)
        )
        for (_, own), position in zip(rows, positions, strict=True):
            if len(own) != 1 if is_ragged else own != shape:
                why = f"its images are in a list of shape {own}, which does not fit the rest of the batch"
                if self.description.is_mapped:
                    why += "; if the lists differ in length, name the field in `ragged` of the map"
                raise self._failure(field, position, context, why)
        counts, size = [len(images) for images, _ in rows], field.op.size
        offsets = offsets_of(counts)
        out = np.empty(sum(counts), object) if size is None else np.empty((sum(counts), *size, 3), np.uint8)
        for (images, _), position, own_key, start in zip(
            rows, positions, keys, offsets[:-1].tolist(), strict=True
        ):
            self._render(field, images, position, own_key, out[start : start + len(images)], context)
        return unchecked_ragged(out, offsets) if is_ragged else out.reshape(len(rows), *shape, *out.shape[1:])

    def _images(
        self, field: _Field, values: Sequence[Any], position: int, context: Context
    ) -> tuple[list[Any], Shape]:
        for value in values:
            if value is None:
                continue
            try:
                images, shape = images_in(value)
            except ValueError as error:
                raise self._failure(field, position, context, str(error)) from None
            if field.is_list or (self.description.is_mapped and shape not in ((0,), (1,))):
                return images, shape
            if len(images) == 1:
                return images, ()
            if images:
                why = f"it holds {len(images)} values; for lists, {_LIST_SPEC}"
                raise self._failure(field, position, context, why)
        why = 'the sample has no such field; name alternatives as "jpg;png"'
        if any(value is not None for value in values):
            how = "name the field in `ragged` of the map" if self.description.is_mapped else _LIST_SPEC
            why = f"it holds no image; to allow empty lists, {how}"
        raise self._failure(field, position, context, why)

    def _render(
        self, field: _Field, images: list[Any], position: int, key: int, out: Any, context: Context
    ) -> None:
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
                raise self._failure(field, position, context, str(error) or type(error).__name__) from error

    def _failure(self, field: _Field, position: int, context: Context, why: str) -> SchemaError:
        error = SchemaError(
            f"Cannot decode {';'.join(field.names)!r} in {describe(self, position, context)}: "
            f"{why.rstrip('.')}."
        )
        attach_sample(error, self, position, context)
        # A note, so that the warning of a Loader that does skip leaves it out.
        add_note(error, 'To train past a few such samples, pass on_error="skip" to the Loader.')
        return error


def _with(tree: Any, field: _Field, value: Any) -> Any:
    """Return a copy with the value under the field's first name, and without its other names."""
    tree = {name: item for name, item in tree.items() if name not in field.names[1:]}
    return replaced(tree, path_of(tree, field.names[0]) or (field.names[0],), value)


def _field(schema: Mapping[str, Field], names: list[str], op: Decode) -> _Field:
    is_ragged = any(
        schema.get(n, Field()).collated == "ragged" for n in (names[0], names[0].rpartition("/")[2])
    )
    return _Field(names, op, is_ragged or schema.get(names[0], Field()).is_list, is_ragged)


def _same_file(first: Any, second: Any) -> bool:
    return isinstance(first, bytes) and isinstance(second, bytes) and first == second


def _absence(tree: Any) -> str:
    if not isinstance(tree, Mapping):
        return "the sample is not a dict; decode before the map, or return a dict from it"
    return f"there is no such field, only {', '.join(map(str, names_in(tree)))}"
