"""Reads tar samples through an index."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._features.collate import Field, Schema
from tfd._features.ragged import object_array, offsets_of
from tfd._features.schemaless import Features, feature_names
from tfd._features.specs import FixedLenFeature, Spec, default_values, normalize_specs
from tfd._formats.tar.listing import decode_name
from tfd._formats.tar.notes import NOTE, OPEN_ENDED, REPLACED, TAR_NOTES, warn_of
from tfd._formats.tar.walk import BAD_HEADER
from tfd._formats.tfrecord import MAX_RECORD
from tfd._index.layout import SAMPLE_SECTIONS, Index
from tfd._read.columns.reading import Query, Rows, binary, measured, rows_of
from tfd._read.table import DUPLICATE_ADVICE, TRUNCATED, Table, recovering
from tfd._read.tables.member import Member, encoded
from tfd._storage.damage import Damage
from tfd.errors import Error, InputError, SchemaError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tfd._read.requests import Extents
    from tfd._read.table import Positions, Reads, Recover

KEY_COLUMN = "__key__"


class TarTable(Table):
    reader: _core.Samples
    _SIZES = "members", "size"

    def _reader(
        self, index: Index, keys: _core.KeyTable, shards: _core.Shards, recover: Recover
    ) -> _core.Samples:
        sections = [index.span(self.prefix + name) for name in SAMPLE_SECTIONS]
        return _core.Samples(keys, shards, *sections, recover=recover)

    def _expected(self, index: Index) -> NDArray[np.uint64]:
        """Return each file's size and fingerprint, and its inode and version when the dataset was opened."""
        host = os.uname().nodename
        if self._versions is None or self._versions[0] != host or self.content != index.content:
            infos = [path.info for path in self.config.paths]
            seen = [(info.inode, info.version % 2**64) if info else (0, 0) for info in infos]
            self._versions = host, np.array(seen, np.uint64)
        return np.column_stack([index.shards["size"], index.shards["fingerprint"], self._versions[1]])

    def _explain(self, fault: _core.ReadFault | _core.NotAnExample) -> Error:
        position = fault.args[0]
        file, offset = self.key_table.place(position)[0], 0
        path, where = self.config.texts[file], f"in sample {self.key_table.key(position)!r}"
        for offset, header_size, crc, stored, size in self.reader.places(position).values():
            entry = bytes(self.external.read(file, offset, header_size + stored))
            if len(entry) < header_size + stored:
                return self.config.changed(file, offset, TRUNCATED)
            if _core.crc32c(entry[:header_size]) != crc:
                # A stray change leaves the header's own checksum wrong, but its text in place.
                state = _core.TarScanner().scan(entry[:header_size], 0)[3]
                if state == "cut" or (entry[257:262] != b"ustar" and not self._is_unchanged(file)):
                    break
                return Damage(path, offset, len(entry), f"{BAD_HEADER}, {where}").error()
            if size != stored:
                try:
                    _core.expand_sparse(entry, MAX_RECORD)
                except ValueError as error:
                    return Damage(path, offset, len(entry), f"{error}, {where}").error()
        return self.config.changed(file, offset)

    @recovering
    def report_notes(self, on_duplicate: str) -> None:
        """Give one warning for each topic, however many files have it."""
        notes, paths = self.index.array("notes", NOTE), self.config.texts
        mine = (notes["rule"] == self.prefix.rstrip("/").encode()) & (notes["topic"] != b"zeros")
        for topic in TAR_NOTES if mine.any() else ():
            found = np.flatnonzero(mine & (notes["topic"] == topic.encode()))
            if not len(found) or (topic, on_duplicate) == ("replaced", "last"):
                continue
            path = paths[np.searchsorted(self.index.starts("notes"), found[0], "right") - 1]
            name, count = notes["name"][found[0]].decode(errors="replace"), int(notes["count"][found].sum())
            if (topic, on_duplicate) == ("replaced", "error"):
                raise SchemaError(f"{REPLACED.format(path=path, name=name, count=count)} {DUPLICATE_ADVICE}")
            # Skipping a cut archive has given a warning.
            if topic.encode() not in OPEN_ENDED or all(
                loss.path != path for loss in self.index.damage(paths)
            ):
                warn_of(topic, path, name, count)

    def describe(self, position: int) -> str:
        return f"{self.file_of(position)}, sample {self.key(position)!r}"

    @recovering
    def entry(self, position: int) -> dict[str, Any]:
        file, key = self.key_table.place(position)[0], self.key(position)
        entry = {}
        for field, (header, header_size, _, _, size) in self.reader.places(position).items():
            text = _core.TarScanner().scan(bytes(self.external.read(file, header, header_size)), header)[1]
            name = decode_name(text.partition(b"\0")[0])
            if _core.split_name(name, self.access.key_rule == "first_dot") != (key, field):
                name = f"{key}.{field}"  # A link: the header is its target's.
            entry[field] = {
                "file": self.config.texts[file],
                "member_name": name,
                "data_offset": header + header_size,
                "size": size,
            }
        return entry

    def raw(self, position: int) -> bytes:
        raise InputError("raw() reads TFRecord files. A tar sample is several files: read it with ds[i].")

    def fields(self, position: int) -> list[str]:
        return list(self.reader.places(position))

    def member_place(self, position: int, name: str) -> tuple[int, ...]:
        """Return a member's file, and its item of `places`. LookupError if it is absent or sparse."""
        places = self.reader.places(position)
        place = [places[field] for field in name.split(";") if field in places][0]  # noqa: RUF015
        if place[3] != place[4]:
            raise LookupError(f"{self.describe(position)}: {name!r} is sparse, so it must be read whole.")
        return self.key_table.place(position)[0], *place

    def range_extents(self, name: str, positions: Positions, starts: Positions, sizes: Positions) -> Extents:
        """Return what `read_ranges` reads: for each range, its member's header and then itself."""
        places = np.array([self.member_place(at, name) for at in positions.tolist()], np.int64)
        files, headers, header_sizes, _, stored, _ = places.reshape(-1, 6).T
        if ((starts < 0) | (sizes < 0) | (starts + sizes > stored)).any():
            raise ValueError(f"A range lies outside its member {name!r}.")
        extents = np.zeros((len(positions), 2), _core.EXTENT)
        extents["file"], extents["size"] = files[:, None], np.c_[header_sizes, sizes]
        extents["offset"] = np.c_[headers, headers + header_sizes + starts]
        return extents.reshape(-1)

    @recovering
    def read_ranges(
        self, name: str, positions: Positions, starts: Positions, sizes: Positions, reads: Reads = None
    ) -> list[NDArray[np.uint8]]:
        """Read a range of one member of each sample. As in a whole read, only its header can be checked."""
        extents = self.range_extents(name, positions, starts, sizes)
        data, whole = self.reader.read_extents(extents, reads)
        parts = np.split(data, extents["size"].cumsum(dtype=np.int64))
        for row, at in enumerate(positions.tolist()):
            if row >= whole // 2 or _core.crc32c(parts[2 * row]) != self.member_place(at, name)[3]:
                raise _core.ReadFault(at)
        return parts[1::2]

    def batches(self, features: Features, copy: bool) -> TarBatches:
        return TarBatches(self, features, copy)

    def column_extents(self, query: Query, positions: Positions) -> Extents | None:
        return (
            None
            if query.counts_stored
            else self.reader.extents(positions, positions & 0, [_choices(query.name)])
        )

    def column(self, query: Query, positions: Positions, reads: Reads = None) -> Rows:
        if query.counts_stored:
            return self._member_sizes(_choices(query.name), positions)
        _, _, owners, _, members = self.reader.gather(positions, [_choices(query.name)], False, reads)
        counts = np.bincount(np.arange(len(members)) if owners is None else owners, minlength=len(positions))
        rows = rows_of(binary(members), counts, counts == 0)
        return measured(rows, query, lambda row: self.describe(int(positions[row])))

    @recovering
    def _member_sizes(self, choices: list[bytes], positions: Positions) -> Rows:
        """Take the sizes from the index. The positions are consecutive, and in one file."""
        file = self.key_table.place(int(positions[0]))[0]
        rows, members, text = (
            self.index.piece(self.prefix + name, file) for name in ("rows", "members", "fields")
        )
        rows = rows[positions - self.starts()[file]]
        owners = np.repeat(np.arange(len(rows)), rows["length"])
        shifts = rows["offset"].astype(np.int64) - offsets_of(rows["length"])[:-1]
        members = members[np.arange(len(owners)) + shifts[owners]]
        sizes = np.full(len(rows), -1)
        for name in reversed(choices):
            alike = np.flatnonzero(members["text_size"] == len(name))
            letters = text[members["text"][alike, None] + np.arange(len(name))]
            found = alike[(letters == np.frombuffer(name, np.uint8)).all(axis=1)]
            sizes[owners[found]] = members["size"][found]
        return rows_of(sizes[sizes >= 0], sizes >= 0, sizes < 0)


def _choices(name: str) -> list[bytes]:
    """Return the fields to try in order."""
    return encoded(name).split(b";")


class TarBatches:
    """A name such as "jpg;png" takes the first field that is present, under the first name."""

    def __init__(self, table: TarTable, features: Features, copy: bool) -> None:
        self.table, self.copy = table, copy
        self._defaults: dict[str, bytes] = {}
        for name, spec in normalize_specs(features).items() if isinstance(features, Mapping) else ():
            if not isinstance(spec, FixedLenFeature) or spec.shape or spec.dtype != "string":
                raise SchemaError(
                    f"Feature {name!r}: a tar member is one bytes value, not {spec}. Give a list of names, "
                    "and decode them with ds.map."
                )
            if spec.default_value is not None:
                self._defaults[name] = default_values(spec.default_value, "string", 1)[0]
        self.wanted: list[str] | None = None
        self.choices: list[list[bytes]] | None = None
        self._named: dict[str, list[bytes]] | None = None
        if features is not None:
            names = feature_names(list(features) if isinstance(features, Mapping) else features)
            self.wanted = [name for name in names if name != KEY_COLUMN]
            self.choices = list(map(_choices, self.wanted))
            self._firsts = [name.partition(";")[0] for name in self.wanted]
            self._named = dict(zip(self._firsts, self.choices, strict=True))

    def defaults(self) -> dict[str, Any]:
        return {name.partition(";")[0]: object_array([value]) for name, value in self._defaults.items()}

    def for_column(self, query: Query, spec: Spec | None) -> tuple[Query, Spec | None]:
        """A member's length counts bytes, and not values of its spec."""
        if spec is None or query.measure != "lengths":
            return query, spec
        default = self.defaults().get(query.name.partition(";")[0])
        return query if default is None else query._replace(default=len(default[0])), None

    def sample(self, position: int) -> dict[str, Any]:
        sample = self.table.reader.sample_at(position, self._named) if self.copy else None
        return sample or self.samples(np.array([position], np.int64))[0]

    def _members(
        self, positions: Any, reads: Reads, in_part: frozenset[str]
    ) -> tuple[list[str], list[list[bytes]], dict[tuple[int, int], Member]]:
        """Return the columns, the choices of those that are read whole, and the others' members by cell."""
        fields = {row: self.table.fields(at) for row, at in enumerate(positions.tolist())}
        named = self._named
        if named is None:
            named = {field: [encoded(field)] for own in fields.values() for field in own}
        members = {}
        for column, (name, choices) in enumerate(named.items()):
            for row, own in fields.items() if name in in_part else ():
                if found := [field for choice in choices for field in own if encoded(field) == choice]:
                    members[column, row] = Member(self.table, int(positions[row]), found[0], reads)
        return list(named), [[] if name in in_part else own for name, own in named.items()], members

    def extents_in_part(self, positions: Positions, steps: Positions, in_part: frozenset[str]) -> Extents:
        _, choices, members = self._members(positions, None, in_part)
        heads = [(m.file, steps[row], m.offset, m.header_size + m.head) for (_, row), m in members.items()]
        return np.concatenate(
            [self.table.reader.extents(positions, steps, choices), np.array(heads, _core.EXTENT)]
        )

    def columns(
        self, target: Positions | list[Any], reads: Reads = None, in_part: frozenset[str] = frozenset()
    ) -> dict[str, Any]:
        """Read an array of positions, or a list of keys. The fields `in_part` give unread `Member`s."""
        names, choices, members = self._members(target, reads, in_part) if in_part else ([], self.choices, {})
        keys, found, rows, numbers, values = self.table.reader.gather(target, choices, self.copy, reads)
        names = (names or found or []) if self.wanted is None else self._firsts
        if rows is None:
            columns = [values[number :: len(names)].copy() for number in range(len(names))]
            return {KEY_COLUMN: object_array(keys), **dict(zip(names, columns, strict=True))}
        table = np.empty((len(names), len(keys)), object)
        table[numbers, rows] = values
        for cell, member in members.items():
            table[cell] = member
        if self.wanted is not None:
            absent = np.ones(table.shape, bool)
            absent[numbers, rows] = False
            for row, column in np.argwhere(absent.T).tolist():
                if (column, row) not in members:
                    table[column, row] = self._default(target, row, self.wanted[column])
        return {KEY_COLUMN: object_array(keys), **dict(zip(names, table, strict=True))}

    def paddings(self) -> dict[str, Any]:
        return {}

    def schema(self) -> Schema:
        return dict.fromkeys([*(self.wanted or ()), *(self._named or ())], Field())

    def _default(self, target: Positions | list[Any], row: int, name: str) -> bytes:
        if name in self._defaults:
            return self._defaults[name]
        position = self.table.position_in(target, row)
        place, fields = (self.table.describe(position), self.table.reader.places(position))
        raise SchemaError(
            f"{place}: the field {name!r} is missing. Its fields are: {', '.join(fields)}. "
            'Name alternatives as "jpg;png".'
        )

    def samples(
        self, positions: Positions, reads: Reads = None, in_part: frozenset[str] = frozenset()
    ) -> list[dict[str, Any]]:
        return present_members(self.columns(positions, reads, in_part))


def present_members(columns: dict[str, Any]) -> list[dict[str, Any]]:
    rows = zip(*[column.tolist() for column in columns.values()], strict=True)
    return [{name: item for name, item in zip(columns, row, strict=True) if item is not None} for row in rows]
