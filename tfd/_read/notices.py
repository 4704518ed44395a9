"""Tells the user what an index knows to be odd about its data: repeated and missing keys, and tar quirks."""

from __future__ import annotations

import numpy as np

from tfd import _core
from tfd._index.layout import NOTE
from tfd._read.table import Table, recovering
from tfd._read.tables import RecordTable, TarTable
from tfd._util.messages import warn
from tfd.errors import SchemaError

_REPLACED = "{path} has a duplicate of the member {name!r} ({count} repeated in all)."
TAR_NOTES = {
    "replaced": _REPLACED + " The last one wins.",
    "empty": "{path} is empty, so its download or its writer may have failed ({count} such in all).",
    "merged": (
        "{path}: splitting names at their first dot joins {name!r} with what look like other samples "
        '({count} such members in all). If the key runs to the last dot, pass key_rule="last_dot".'
    ),
    "dotted": (
        "{path}: splitting names at their first dot makes the end of the key of {name!r} a part of its field "
        '({count} such members in all). If the key runs to the last dot, pass key_rule="last_dot".'
    ),
    "hole": (
        "{path} has a long run of zeros at offset {name} ({count} such in all). Unless its writer pads so, "
        "samples were lost there, as in an unfinished download. Compare the file with its source."
    ),
    "dangling": "{path}: the link {name!r} leads to no file in it, and is left out ({count} in all).",
    "unterminated": "{path} ends after {name!r} without tar's end-of-archive blocks, so it may be truncated.",
    "split": (
        "{path}: splitting names at their last dot makes {name!r} a sample of its own ({count} such in all). "
        'If it belongs with the files that share its first part, pass key_rule="first_dot".'
    ),
}
_DUPLICATE_ADVICE = 'Make the keys unique, or let the last win with on_duplicate="last".'


@recovering
def report_tar_notes(table: TarTable, on_duplicate: str = "warn") -> None:
    """One warning for each topic, however many files have it."""
    notes = table.index.file.array("notes", NOTE)
    mine = notes["rule"] == table.prefix.rstrip("/").encode()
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
                raise SchemaError(f"{_REPLACED.format(**facts)} {_DUPLICATE_ADVICE}")
            warn(text.format(**facts))


@recovering
def first_without_key(table: RecordTable) -> int:
    """Return the position of the first row that has no key. There must be one."""
    rows = table.index.file.array(table.prefix + "rows", _core.ROW)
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
    repeats = table.index.file.array(table.prefix + "repeats", "u1")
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
