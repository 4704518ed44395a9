"""The view that decodes the files in some fields, and the interface of the decoders that it runs."""

from __future__ import annotations

import hashlib
import itertools
import math
import struct
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from tfd._features.collate import Field, Parts, Schema
from tfd._features.columns import by_name, in_shape, with_column
from tfd._features.ragged import Ragged, offsets_of, unchecked_ragged
from tfd._order.shuffles import derive
from tfd._read.tables.member import Member
from tfd._read.views.tracing import attach_sample, describe
from tfd._read.views.view import Context, Part, View
from tfd._util.cancel import check_cancelled
from tfd._util.messages import add_note
from tfd._util.threads import ordered_map
from tfd.errors import Error, InputError, SchemaError

if TYPE_CHECKING:
    from tfd._read.views.view import Positions

Shape = tuple[int, ...]
# A file's bytes, its header, and its sample's random numbers: one list, which the sample's files share.
# If the field follows another, the third is the note on its file there.
Probed = tuple[Any, Any, Any]

_NO_FIELD = "there is no such field"
_OVERLAPPED = 32  # So many samples of a batch wait for their ranges of remote files at once.
_LIST_SPEC = 'give the spec VarLenFeature("string")'


class Decoder(Protocol):
    """Decodes one kind of file. It is shared by threads, and pickled for workers.

    A file is bytes, or an array that has been decoded already. A bad one may raise any exception.
    If it has the attribute `reads_in_part`, a file may also be a `Member`. `probe` is then given the sample's
    random numbers too, and does all the reading. With the attribute `plans`, `probe` is also given them, and
    sees all of a batch's files before the first is decoded.
    """

    method: str  # The method of Dataset. The random numbers depend on it.
    noun: str  # What a file holds, for messages.
    ndim: int  # The axes of one decoded file. An array with more is a list of files.
    random_count: int  # How many random numbers it needs for each sample.

    def probe(self, file: Any) -> Any:
        """Return a file's header, or refuse the file, without decoding it."""

    def decode(self, files: Iterable[Probed], count: int) -> Any:
        """Return an array, a Ragged or `Outputs`, with a row for each of the `count` files.

        Finish each file before taking the next: an exception is reported for the last one taken.
        """


class Outputs(NamedTuple):
    """What a decoder returns if that is more than one column."""

    columns: list[Any]
    is_tuple: bool = False  # If not, each list has one column, which is given by itself.
    others: Mapping[str, list[Any]] = {}  # New fields.
    notes: Sequence[Any] = ()  # One for each file, for the fields that follow this one.


class Link(NamedTuple):
    """How a field depends on the others of its view, and on being there."""

    draws: str | None = None  # The field whose random numbers it takes, if not its own.
    follows: str | None = None  # An earlier field, whose `Outputs` its `decode` gets as a third argument.
    optional: bool = False  # An absent value is an empty file.
    like: str | None = None  # An earlier field. If that has a list, an absent value is as many empty files.


def random_numbers(key: int, position: int, count: int) -> list[float]:
    """Return a sample's random numbers, in [0, 1). They are a stored format: never change them."""
    words = hashlib.shake_128(struct.pack("<QQ", key, position)).digest(4 * count)
    return [word * 2.0**-32 for word in struct.unpack(f"<{count}I", words)]


class _Field(NamedTuple):
    names: list[str]  # The first that a sample has is decoded, under the first name.
    decoder: Decoder
    is_list: bool  # By its spec or schema, or `ragged`.
    is_ragged: bool  # By the `ragged` of a map.
    link: Link


class Decoded(View):
    """The parent's samples, with arrays in place of some fields' files."""

    def __init__(
        self, parent: View, decoders: Mapping[str, Decoder], seed: int, links: Mapping[str, Link] = {}
    ) -> None:
        known = parent.description
        self.fields = [
            _field(known.schema, n.split(";"), d, links.get(n, Link())) for n, d in decoders.items()
        ]
        self._encoded = frozenset(name for field in self.fields for name in field.names)
        # Any field that a map has made of these may be a window of steps, and so may one that is never there.
        self._has_windows = "__step__" in known.schema and any(f.is_list for f in known.schema.values())
        # A user's function must get bytes.
        in_part = [f for f in self.fields if hasattr(f.decoder, "reads_in_part") and not known.is_mapped]
        self._in_part = frozenset(name for field in in_part for name in field.names)
        is_remote = in_part and any(not p.store.is_mounted for t in known.tables for p in t.config.paths)
        self._threads = _OVERLAPPED if is_remote else 0
        random = frozenset(decoder.method for decoder in decoders.values() if decoder.random_count)
        self.seed, layers = seed, known.random_layers + bool(random)
        self.random_stream = (random, known.identity, layers, seed) if random else None
        schema = {n: f._replace(padding=None) if n in decoders else f for n, f in known.schema.items()}
        decoded = known.decoded | {field.names[0] for field in self.fields}
        description = known.changed(schema=schema, random_layers=layers, decoded=decoded)
        super().__init__(parent.length, description, [parent])

    def parts(self, positions: Positions, context: Context) -> list[Part]:
        return super().parts(positions, context._replace(in_part=context.in_part | self._in_part))

    def read(self, positions: Positions, context: Context) -> Any:
        inner = context._replace(
            encoded=context.encoded | self._encoded, in_part=context.in_part | self._in_part
        )
        given = self.children[0].read(positions, inner)
        if not context.as_samples:
            return self._decode(given, positions.tolist(), context)
        rows = enumerate(zip(given, positions.tolist(), strict=True))
        jobs = ((sample, [position], context.take([row])) for row, (sample, position) in rows)
        return self._overlapped(self._decode, jobs, len(positions))

    def _overlapped(self, function: Any, jobs: Iterable[Any], count: int) -> Iterator[Any]:
        return ordered_map(lambda job: function(*job), jobs, self._threads * (count > 1), self._threads)

    def _decode(self, given: Any, positions: list[int], context: Context) -> Any:
        """Decode each field of a batch, or of one sample if the context is `as_samples`."""
        done: dict[str | None, tuple[Outputs, list[int], list[Shape]]] = {}
        named = by_name(given) if isinstance(given, Mapping) else {}
        files = {n: [named[n]] if context.as_samples else named[n] for n in self._encoded & named.keys()}
        for field in self.fields:
            named = by_name(given) if isinstance(given, Mapping) else {}
            columns = [[named[n]] if context.as_samples else named[n] for n in field.names if n in named]
            if not columns:
                why = _why_absent(given, field.names)
                if field.link.optional and why.startswith(_NO_FIELD):
                    columns = [[None] * len(positions)]
                elif positions:
                    raise self._error(field, positions[0], context, why)
            if columns and (not field.link.follows or field.link.follows in done):
                decoded = self._columns(field, columns, positions, context, done, files)
                if taken := (named.keys() & decoded) - {field.names[0]}:
                    raise InputError(
                        f"The samples have a field {taken.pop()!r}; give the new one another name."
                    )
                for name, column in (dict.fromkeys(named.keys() & field.names[1:]) | decoded).items():
                    given = with_column(given, name, column)
        return given

    def _columns(
        self,
        field: _Field,
        columns: list[Any],
        positions: list[int],
        context: Context,
        done: dict[Any, Any],
        undecoded: dict[str, Any],
    ) -> dict[str, Any]:
        """Decode the first value that each row has in `columns`, into the form of the first column.

        `done` has the outputs of earlier fields and their rows' offsets and shapes, and gets this one's.
        """
        leader, starts, _ = done.get(field.link.follows, (None, [], []))
        blanks = done[field.link.like][2] if field.link.like in done else None
        decoder, position = field.decoder, 0  # The sample being worked on, which an error names.
        rows: list[list[Any]] = []
        shapes: list[Shape] = []
        seeds = self.description.random_layers, self.seed, context.seed, context.epoch
        key = derive(decoder.method, *seeds, field.link.draws or field.names[0])

        def probed() -> Iterator[Probed]:
            nonlocal position
            count = decoder.random_count
            # In one go, which is faster than between files, whose decoding empties the CPU's caches.
            drawn = [
                random_numbers(derive(key, draw) if draw else key, at, count) if count else []
                for at, draw in zip(positions, context.each_draw(len(rows)), strict=True)
            ]
            jobs = ((file, numbers) for files, numbers in zip(rows, drawn, strict=True) for file in files)
            ahead = hasattr(decoder, "reads_in_part") and self._overlapped(decoder.probe, jobs, len(rows))
            if hasattr(decoder, "plans"):
                probe: Any = decoder.probe
                planned: deque[tuple[int, Probed]] = deque()
                for files, position, numbers in zip(rows, positions, drawn, strict=True):
                    for file in files:
                        planned.append((position, (file, probe(file, numbers), numbers)))
                while planned:  # A header that has been used may hold pixels, so none is kept.
                    check_cancelled()
                    position, job = planned.popleft()
                    yield job
                return
            for row, (files, position) in enumerate(zip(rows, positions, strict=True)):  # noqa: B007
                extras = leader.notes[starts[row] : starts[row + 1]] if leader else [drawn[row]]
                if files and len(extras) not in (1, len(files)):
                    raise ValueError(
                        f"it has {len(files)} files, and {field.link.follows!r} has {len(extras)}"
                    )
                for file, extra in zip(files, itertools.cycle(extras)):
                    check_cancelled()
                    yield file, next(ahead) if ahead else decoder.probe(file), extra

        is_ragged = field.is_list and not context.as_samples
        is_ragged &= field.is_ragged or isinstance(columns[0], Ragged)
        is_window = field.link.optional and self._may_be_window(field)
        try:
            for position, *values in zip(positions, *columns, strict=True):  # noqa: B007
                blank = blanks[len(rows)] if blanks else None
                if blank is None and is_window and all(value is None for value in values):
                    blank = _window_beside(field, undecoded, len(rows))
                files, shape = self._files(field, values, blank)
                rows.append(files)
                shapes.append(shape)
                is_ragged &= bool(shapes[0])  # If not, what is ragged is the rows of one decoded file.
                if len(shape) != 1 if is_ragged else shape != shapes[0]:
                    raise ValueError(self._why_uneven(decoder, shape))
            offsets = offsets_of([len(files) for files in rows])
            result = decoder.decode(probed(), int(offsets[-1]), *([leader] if leader else []))
        except (Error, MemoryError):
            raise
        except Exception as error:  # Codecs raise many kinds.
            if any(isinstance(file, Member) and file.failure is error for files in rows for file in files):
                raise
            raise self._error(field, position, context, str(error) or type(error).__name__) from error
        outputs = result if isinstance(result, Outputs) else Outputs([result])
        shape = shapes[0] if rows else getattr(columns[0], "shape", ())[1:] if field.is_list else ()
        if field.link.optional and not rows and not len(shape):  # A mix compares empty batches.
            beside = [getattr(column, "shape", ())[1:] for column in _group_of(field, undecoded)]
            shape = blanks[0] if blanks else beside[0] if beside and is_window else ()
        done[field.names[0]] = outputs, offsets.tolist(), shapes or [shape]

        def formed(parts: list[Any]) -> Any:
            parts = [
                unchecked_ragged(p, offsets) if is_ragged else in_shape(p, (len(rows), *shape)) for p in parts
            ]
            whole = Parts(part[0] for part in parts) if context.as_samples else tuple(parts)
            return whole if outputs.is_tuple else whole[0]

        return {
            name: formed(parts) for name, parts in {field.names[0]: outputs.columns, **outputs.others}.items()
        }

    def _may_be_window(self, field: _Field) -> bool:
        known = self.description
        is_single = field.names[0] in known.schema and not (known.is_mapped or field.is_list)
        return self._has_windows and not (is_single or field.is_ragged)

    def _files(self, field: _Field, values: list[Any], blank: Shape | None) -> tuple[list[Any], Shape]:
        """Return the files in the first of a sample's values that has some, and the shape of their list."""
        why = 'the sample has no such field; separate the names of alternatives with ";"'
        for value in values:
            if type(value) is bytes:
                return [value], ()
            if value is None:
                continue
            files, shape = _flatten(value, field.decoder.ndim)
            is_window = self._has_windows and shape == (1,)
            if field.is_list or is_window or (self.description.is_mapped and shape not in ((0,), (1,))):
                return files, shape
            if len(files) == 1:
                return files, ()
            if files:
                raise ValueError(f"it holds {len(files)} values; for lists, {_LIST_SPEC}")
            how = "name the field in `ragged` of the map" if self.description.is_mapped else _LIST_SPEC
            why = f"it holds no {field.decoder.noun}; to allow empty lists, {how}"
        if field.link.optional:
            if blank is None and field.is_list and not field.is_ragged:
                raise ValueError(
                    "it is absent; to give its list a length, put it after a neighbour in a tuple"
                )
            shape = ((0,) if field.is_ragged else ()) if blank is None else blank
            return [b""] * math.prod(shape), shape
        raise ValueError(why)

    def _why_uneven(self, decoder: Decoder, shape: Shape) -> str:
        why = f"its {decoder.noun}s are in a list of shape {shape}, which does not fit the rest of the batch"
        advice = "; if the lists differ in length, name the field in `ragged` of the map"
        return why + advice if self.description.is_mapped else why

    def _error(self, field: _Field, position: int, context: Context, why: str) -> SchemaError:
        sample = describe(self, position, context)
        error = SchemaError(f"Cannot decode {';'.join(field.names)!r} in {sample}: {why.rstrip('.')}.")
        attach_sample(error, self, position, context)
        # A note, so that the warning of a Loader that does skip leaves it out.
        add_note(error, 'To train past a few such samples, pass on_error="skip" to the Loader.')
        return error


def _field(schema: Schema, names: list[str], decoder: Decoder, link: Link) -> _Field:
    whole, last = (schema.get(name, Field()) for name in (names[0], names[0].rpartition("/")[2]))
    is_ragged = "ragged" in (whole.collated, last.collated)
    return _Field(names, decoder, is_ragged or whole.is_list, is_ragged, link)


def _group_of(field: _Field, columns: dict[str, Any]) -> list[Any]:
    group = field.names[0].rpartition("/")[0]
    return [column for name, column in columns.items() if name.rpartition("/")[0] == group]


def _window_beside(field: _Field, columns: dict[str, Any], row: int) -> Shape:
    """Return the shape of an absent field's window of steps: that of the other files in its group."""
    values = [column[row] for column in _group_of(field, columns)]
    shapes = {_flatten(value, field.decoder.ndim)[1] for value in values if value is not None}
    if len(shapes) != 1:
        raise ValueError(
            "it is absent, and its group does not tell how many frames it has; put it after a neighbour "
            'in a tuple, or have a map return b"" for each frame'
        )
    return shapes.pop()


def _flatten(value: Any, ndim: int) -> tuple[list[Any], Shape]:
    """Return the files in a value, and the shape of the lists that they are in."""
    if isinstance(value, (bytes, bytearray, memoryview, Member)):
        return [value], ()
    if not isinstance(value, (list, tuple, np.ndarray, Ragged)):
        raise ValueError(f"it holds {type(value).__name__}, not the bytes of a file")
    if isinstance(value, np.ndarray) and value.dtype != object and value.shape != (0,):
        return [value[index] for index in np.ndindex(value.shape[:-ndim])], value.shape[:-ndim]
    parts = [_flatten(item, ndim) for item in value]
    shapes = {shape for _, shape in parts} or {()}
    if len(shapes) > 1:
        raise ValueError("it holds lists of different lengths")
    return [file for files, _ in parts for file in files], (len(parts), *shapes.pop())


def _why_absent(given: Any, names: list[str]) -> str:
    if not isinstance(given, Mapping):
        return "the sample is not a dict; decode before the map, or return a dict from it"
    if any(other.startswith(f"{name}/") for other in by_name(given) for name in names):
        return "it is a group of fields; name one of them"
    return f"{_NO_FIELD}, only {', '.join(by_name(given))}"
