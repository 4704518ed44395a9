"""A column's companion file: writes it, and maps it."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd._features import exact
from tfd._features.ragged import Ragged, offsets_of, unchecked_ragged
from tfd._index.container import Container, ContainerWriter
from tfd._index.stamps import PARTS
from tfd._read.columns.reading import UNKNOWN, Layout, Query, Rows
from tfd._read.table import Table
from tfd.errors import SchemaError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Positions = NDArray[np.int64]

VERSION = 1


class StoredColumn:
    """An open column. `width` is how many values each sample has, if all that have the feature agree."""

    def __init__(self, file: Container) -> None:
        self.file = file
        meta = json.loads(file.array("meta", "u1").tobytes())
        self.length: int = meta["length"]
        self.width: int | None = meta["width"]
        dtype, shape = meta.get("layout", UNKNOWN)
        self.layout: Layout = dtype, tuple(shape)
        self.absent: Positions = file.array("absent", "<i8")
        self.offsets: Positions = file.array("offsets", "<i8")  # Empty if they follow from the width.
        self.values: Any = file.array("values", "u1" if meta["dtype"] == "bytes" else meta["dtype"])
        if meta["dtype"] == "bytes":
            self.values = unchecked_ragged(self.values, file.array("ends", "<i8"))

    def rows(self, chosen: Positions | slice) -> Rows:
        layouts = frozenset([self.layout])
        if not len(self.offsets):
            starts = np.arange(*chosen.indices(self.length)) if isinstance(chosen, slice) else chosen
            width = self.width or 0
            taken = (starts[:, None] * width + np.arange(width)).reshape(-1)
            offsets = np.arange(len(starts) + 1) * width
            return Rows(unchecked_ragged(self.values[taken], offsets), self.absent, layouts)
        absent = np.zeros(self.length, bool)
        absent[self.absent] = True
        return Rows(
            unchecked_ragged(self.values, self.offsets)[chosen], np.flatnonzero(absent[chosen]), layouts
        )

    def blanks(self, positions: Positions) -> Rows | None:
        """From a column of lengths: zeros in place of the values, if all have one dtype and shape of item."""
        (dtype, shape), (lengths, absent, _) = self.layout, self.rows(positions)
        if self.layout == UNKNOWN or len(absent):
            return None
        offsets = offsets_of(lengths.values // max(1, math.prod(shape)))
        return Rows(unchecked_ragged(np.zeros((offsets[-1], *shape), dtype), offsets), absent)


def _promoted(chunks: list[Rows], name: str) -> list[Rows]:
    """Give all the numbers one dtype: JSON has 1 for 1.0. Beside text, NaN is an absent value."""
    if any(isinstance(rows.ragged.values, Ragged) for rows in chunks):
        for number, (ragged, *_) in enumerate(chunks):
            if isinstance(ragged.values, np.ndarray) and len(ragged.values) and np.isnan(ragged.values).all():
                empty = unchecked_ragged(ragged.values[:0], ragged.offsets & 0)
                chunks[number] = Rows(empty, np.arange(len(ragged)))
    numbers = [
        ragged for ragged, *_ in chunks if isinstance(ragged.values, np.ndarray) and len(ragged.values)
    ]
    for ragged, values in zip(numbers, exact.promoted([r.values for r in numbers], name), strict=True):
        ragged.values = values
    return chunks


def write_column(
    out: ContainerWriter, chunks: Iterable[Rows], table: Table, query: Query, parts: NDArray[Any]
) -> None:
    name, layouts = query.name, set[Layout]()
    chunks = _promoted(list(chunks), name) if query.is_json else chunks
    counts: list[NDArray[Any]] = []
    sizes: list[NDArray[Any]] = []
    absent: list[Positions] = []
    widths: set[int] = set()
    dtypes: set[str] = set()

    def values() -> Iterator[NDArray[Any]]:
        start = 0
        for ragged, lacking, own in chunks:
            layouts.update(own)
            flat, lengths = ragged.values, ragged.lengths
            if len(flat):
                dtypes.add("bytes" if isinstance(flat, Ragged) else flat.dtype.str)
            if len(dtypes) > 1:
                where = table.describe(start + int((lengths > 0).argmax()))
                raise SchemaError(
                    f"{where}: {name!r} has another type than before, and a column has one type."
                )
            if len(present := np.delete(lengths, lacking)):
                widths.update([int(present.min()), int(present.max())])
            counts.append(lengths.astype(np.min_scalar_type(max(widths, default=0))))
            absent.append(lacking + start)
            start += len(lengths)
            if isinstance(flat, Ragged):
                sizes.append(flat.lengths)
            yield flat.values if isinstance(flat, Ragged) else flat

    out.add("values", values())
    out.add("absent", absent)
    out.add("ends", _running(sizes))
    width = min(widths) if len(widths) == 1 else None
    out.add("offsets", _running(counts) if width is None or any(map(len, absent)) else [])
    meta = {"length": len(table), "width": width, "dtype": min(dtypes, default="<i8")}
    layout = {"layout": min(layouts)} if query.measure == "lengths" and len(layouts) == 1 else {}
    out.add("meta", [json.dumps(meta | layout).encode()])
    out.add(PARTS, [parts])


def _running(chunks: list[NDArray[Any]]) -> Iterator[Positions]:
    """Yield the offsets of rows of these lengths, in parts."""
    yield (offsets := np.zeros(1, np.int64))
    for lengths in filter(len, chunks):
        yield (offsets := offsets_of(lengths)[1:] + offsets[-1])
