"""Tells the user what an index knows to be odd about its data: repeated and missing keys, and tar quirks."""

from __future__ import annotations

import numpy as np

from tfd import _core
from tfd._formats.tar.notes import NOTE, REPLACED, TAR_NOTES
from tfd._read.table import Table, recovering
from tfd._read.tables import RecordTable, TarTable
from tfd._util.messages import warn
from tfd.errors import SchemaError

_DUPLICATE_ADVICE = 'Make the keys unique, or let the last win with on_duplicate="last".'


@recovering
def report_tar_notes(table: TarTable, on_duplicate: str = "warn") -> None:
    """One warning for each topic, however many files have it."""
    notes = table.index.array("notes", NOTE)
    mine = (notes["rule"] == table.prefix.rstrip("/").encode()) & (notes["topic"] != b"zeros")
    for topic, text in TAR_NOTES.items() if mine.any() else ():
        found = np.flatnonzero(mine & (notes["topic"] == topic.encode()))
        if len(found) and (topic, on_duplicate) != ("replaced", "last"):
            path = table.request.paths[np.searchsorted(table.index.starts("notes"), found[0], "right") - 1]
            if topic in ("empty", "unterminated") and any(
                loss.path == path.text for loss in table.index.damage(table.request.texts)
            ):
                continue  # Skipping it has given a warning.
            name = notes["name"][found[0]].decode(errors="replace")
            facts = {"path": path, "name": name, "count": notes["count"][found].sum()}
            if topic == "replaced" and on_duplicate == "error":
                raise SchemaError(f"{REPLACED.format(**facts)} {_DUPLICATE_ADVICE}")
            warn(text.format(**facts))


@recovering
def first_without_key(table: RecordTable) -> int:
    """Return the position of the first row that has no key. There must be one."""
    rows = table.index.array(table.prefix + "rows", _core.ROW)
    step = 1 << 16
    for start in range(0, len(rows), step):
        block = rows[max(0, start - 1) : start + step]
        same = (block["key_end"][1:] == block["key_end"][:-1]) & (block["file"][1:] == block["file"][:-1])
        lacking = block["key_end"] == 0
        lacking[1:] |= same
        if lacking.any():
            return max(0, start - 1) + int(lacking.argmax())
    raise _core.IndexFault("the index's counts disagree with its rows")


@recovering
def missing_key_error(table: RecordTable, position: int, advice: str) -> SchemaError:
    try:
        features = _core.example_features(table.reader.raw_at(position))
        has = f"Its features are: {', '.join(sorted(features)) or 'none'}"
    except _core.MalformedMessage:
        has = "It is not an Example"
    return SchemaError(
        f"{table.describe(position)} has no value for the key feature {table.request.key!r}. {has}. {advice}"
    )


@recovering
def report_repeats(table: Table, on_duplicate: str) -> None:
    count = table.counts["keyed"] - table.counts["distinct"]
    if not count:
        return
    repeats = table.index.array(table.prefix + "repeats", "u1")
    byte = int((repeats != 0).argmax())
    bits = int(repeats[byte])
    position = 8 * byte + (bits & -bits).bit_length() - 1
    fact = (
        f"The key {table.key(position)!r} is repeated at {table.describe(position)}; "
        f"{count} duplicate key{'s' if count > 1 else ''} in all"
    )
    if on_duplicate == "error":
        raise SchemaError(f"{fact}. {_DUPLICATE_ADVICE}")
    warn(f"{fact}. The last record of a key wins; tfd.Dataset reads them all by position.")


def array_error(table: Table, key: object, name: str, error: ValueError) -> SchemaError:
    where = table.describe(table.reader.find(key))
    return SchemaError(f"{where}: {name!r} is no such array: {error}. Read its bytes with get_feature.")
