"""One value as HTML of bounded size. All of a dataset's text passes through `text`."""

from __future__ import annotations

import base64
import codecs
import html
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfd.cli import _console as console
from tfd.cli._page.thumbnails import thumbnail

_TEXT_BYTES = 2000
_NUMBERS = 24
_ITEMS = (8, 3)  # of a list, and of a list inside one


def text(value: str, limit: int = 200, keep: str = "") -> str:
    """Shorten and escape text for an element or a quoted attribute."""
    return html.escape(console.escape(value[:limit], keep)) + ("…" if len(value) > limit else "")


def note(words: str) -> str:
    return f'<div class="note">{text(words)}</div>'


def cell(value: Any, names: Sequence[str] = (), depth: int = 0) -> str:
    """Render bytes, a number, an array, or lists and dicts of these. `names` are a label's classes."""
    if isinstance(value, (bytes, memoryview)):
        return _bytes(bytes(value))
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype != object:
        return _numbers(np.asarray(value), names)
    if not len(value):
        return note("empty")
    if depth == len(_ITEMS):
        return note(f"{len(value):,} values")
    labels = list(value) if isinstance(value, Mapping) else range(len(value))
    if labels == range(1):
        return cell(value[0], names, depth)
    chosen = [labels[i] for i in _spread(len(labels), _ITEMS[depth])]
    cells = {label: cell(value[label], names, depth + 1) for label in chosen}
    summary = f"{len(labels):,} values" + (f", {len(chosen)} shown" if len(chosen) < len(labels) else "")
    if len(chosen) > 1 and isinstance(value[chosen[0]], bytes) and _all_equal(value, labels):
        return cells[chosen[0]] + note(f"the same in all {len(labels):,} values")
    items = "".join(f"<li>{note(f'[{label}]')}{shown}</li>" for label, shown in cells.items())
    return f"<ul>{items}</ul>{note(summary)}"


def _all_equal(value: Any, labels: Sequence[Any]) -> bool:
    first = value[labels[0]]
    return all(isinstance(value[label], bytes) and value[label] == first for label in labels)


def _spread(count: int, most: int) -> Sequence[int]:
    """Pick evenly spaced positions from first to last, so that a long episode is seen whole."""
    return range(count) if count <= most else [i * (count - 1) // (most - 1) for i in range(most)]


def _bytes(data: bytes) -> str:
    if small := thumbnail(data):
        if not small.data:
            return note(small.caption)
        source = f"data:image/{small.format};base64,{base64.b64encode(small.data).decode()}"
        return f'<img src="{source}" alt="image">{note(small.caption)}'
    if not data:
        return note("0 bytes")
    start, whole = data[:_TEXT_BYTES], len(data) <= _TEXT_BYTES
    try:
        words = None if b"\0" in start else codecs.getincrementaldecoder("utf-8")().decode(start, whole)
    except UnicodeDecodeError:
        words = None
    if words is None:
        return f"<code>{data[:16].hex(' ')}{' …' if data[16:] else ''}</code>" + note(f"{len(data):,} bytes")
    shown = text(words, _TEXT_BYTES, keep="\n\t")
    return f'<div class="text" dir="auto">{shown}</div>' + (
        "" if whole else note(f"the start of {len(data):,} bytes")
    )


def _number(value: Any, names: Sequence[str]) -> str:
    if value.dtype.kind in "iu" and 0 <= value < len(names):
        return f"{value} ({text(names[value])})"
    return f"{value:.6g}" if value.dtype.kind == "f" else str(value)


def _numbers(array: Any, names: Sequence[str]) -> str:
    if not array.size:
        return note("empty")
    shown = ", ".join(_number(value, names) for value in array.flat[:_NUMBERS])
    if array.size == 1:
        return f"<code>{shown}</code>"
    facts = f"shape {array.shape}"
    if array.dtype.kind in "iuf":
        finite = array[np.isfinite(array)]
        if finite.size:
            facts += f", from {_number(finite.min(), ())} to {_number(finite.max(), ())}"
        if finite.size < array.size:
            facts += f", {array.size - finite.size:,} not finite"
    return f"<code>{shown}{', …' if array.size > _NUMBERS else ''}</code>{note(facts)}"
