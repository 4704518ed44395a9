"""The HTML page of `tfd show` and notebooks: a heading, the schema and sample cards, all of bounded size.

All of a dataset's text passes through `text`, which escapes it.
"""

from __future__ import annotations

import base64
import codecs
import html
import io
import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfd._features.columns import by_name
from tfd._features.ragged import Ragged
from tfd._util.images import image_format
from tfd._util.imports import import_if_installed, install_command
from tfd._util.messages import counted, escape, warn
from tfd._version import __version__
from tfd.image._pillow import pillow

SIDE = 192  # Of a thumbnail, in pixels.
_PAGE_BYTES = 16 << 20
_FIELDS = 200
# The browser itself then refuses scripts and requests, whatever the page holds.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = f"""
:root {{ color-scheme: light dark; }}
body {{ font: 15px/1.45 system-ui, sans-serif; max-width: 76rem; margin: 2rem auto; padding: 0 1rem;
  overflow-wrap: anywhere; }}
h1 {{ font-size: 1.5rem; margin: 0; }}
h2 {{ font-size: 1rem; margin: 0; padding: .5rem .8rem; background: #8882; }}
section {{ border: 1px solid #8885; border-radius: 6px; margin: 1rem 0; }}
table {{ width: 100%; border-collapse: collapse; table-layout: fixed; }}
th, td {{ text-align: left; vertical-align: top; padding: .35rem .8rem; border-top: 1px solid #8883; }}
th {{ width: min(20rem, 34vw); font-weight: 500; }}
ul {{ display: flex; flex-wrap: wrap; gap: .5rem 1rem; list-style: none; margin: 0; padding: 0; }}
img {{ display: block; width: {SIDE}px; max-width: 100%; max-height: {SIDE}px; object-fit: contain;
  object-position: left; }}
code {{ font-size: .85rem; }}
.text {{ white-space: pre-wrap; max-height: 14rem; overflow: auto; }}
.note {{ font-size: .8rem; opacity: .7; }}
"""

_TEXT_BYTES = 2000
_NUMBERS = 24
_ITEMS = (8, 3)  # of a list, and of a list inside one

_MOST_PIXELS = 50_000_000
_MOST_UNSHRUNK_BYTES = 256 << 10


class Field(NamedTuple):
    name: str
    type: str
    value: Any  # as `cell` takes it
    class_names: Sequence[str] = ()


class Sample(NamedTuple):
    key: str | None
    fields: list[Field]


class PageContents(NamedTuple):
    title: str
    facts: list[str]
    samples: Iterator[Sample]


def _card(heading: str, rows: list[str], total: int) -> str:
    if total > len(rows):
        rows = [*rows, _row("…", note(f"{total - len(rows):,} more features"))]
    return f"<section><h2>{heading}</h2><table>\n{''.join(rows)}</table></section>\n"


def _row(name: str, content: str) -> str:
    return f"<tr><th>{text(name)}</th><td>{content}</td></tr>\n"


def _sample(position: int, sample: Sample, bytes_left: int) -> str:
    rows = []
    for field in sample.fields[:_FIELDS]:
        rows.append(_row(field.name, cell(field.value, field.class_names)))
        bytes_left -= len(rows[-1].encode())
        if bytes_left <= 0:
            break
    rows.sort(key=lambda row: "<img " not in row)  # Pictures first.
    key = "" if sample.key is None else f" · <bdi>{text(sample.key)}</bdi>"
    return _card(f"#{position}{key}", rows, len(sample.fields))


def _schema(seen: Counter[tuple[str, str]], samples: int) -> str:
    rows = []
    for (name, kind), count in itertools.islice(seen.items(), _FIELDS):
        share = note(f"in {count} of {samples}") if count < samples else ""
        rows.append(_row(name, f"<code>{text(kind)}</code>{share}"))
    return _card("Schema", rows, len(seen)) if seen else ""


def render(contents: PageContents, limit: int, on_full: Callable[[str], None] = warn) -> bytes:
    """Render the page of the first `limit` samples, or of as many as fit."""
    cards: list[str] = []
    seen: Counter[tuple[str, str]] = Counter()
    bytes_left = _PAGE_BYTES
    for position, sample in enumerate(itertools.islice(contents.samples, limit)):
        cards.append(_sample(position, sample, bytes_left))
        seen.update((field.name, field.type) for field in sample.fields)
        bytes_left -= len(cards[-1].encode())
        if bytes_left <= 0:
            break
    shown = f"{counted(len(cards), 'sample')} shown"
    if bytes_left <= 0:
        shown += f"; the page is full at {_PAGE_BYTES >> 20} MiB"
        on_full(shown)
    return document(contents.title, [*contents.facts, shown], _schema(seen, len(cards)) + "".join(cards))


def in_notebook(contents: PageContents, limit: int) -> str:
    """Render the page in a frame, which keeps its styles and the notebook's apart."""
    page = html.escape(render(contents, limit).decode())
    style = "width: 100%; height: 32rem; border: 0; resize: vertical; background: Canvas"
    return f'<iframe sandbox title="samples" style="{style}" srcdoc="{page}"></iframe>'


def fields_of(sample: Any, class_names: Mapping[str, Sequence[str]]) -> list[Field]:
    """Return the fields of a Dataset's sample."""
    return [
        Field(name, _type_name(value), value, class_names.get(name, ()))
        for name, value in by_name(sample if isinstance(sample, Mapping) else {"value": sample}).items()
    ]


def _type_name(value: Any) -> str:
    item = value[0] if isinstance(value, list) and value else value
    return str(getattr(item, "dtype", type(item).__name__))


def document(title: str, facts: Sequence[str], body: str, style: str = "") -> bytes:
    """Make a whole page. `title` and `facts` are text, and `body` is HTML."""
    return f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="generator" content="tfd {__version__}">
<title>{text(title)}</title><style>{_STYLE}{style}</style></head>
<body><h1>{text(title)}</h1><p>{" · ".join(map(text, facts))}</p>
{body}</body></html>
""".encode()


def text(value: str, limit: int = 200, keep: str = "") -> str:
    """Shorten and escape text for an element or a quoted attribute."""
    return html.escape(escape(value[:limit], keep)) + ("…" if len(value) > limit else "")


def note(words: str) -> str:
    return f'<div class="note">{text(words)}</div>'


def cell(value: Any, names: Sequence[str] = (), depth: int = 0) -> str:
    """Render bytes, a number, an array, or lists and dicts of these. `names` are a label's classes."""
    if isinstance(value, str):
        value = value.encode(errors="backslashreplace")
    if isinstance(value, (bytes, memoryview)):
        return _bytes(bytes(value))
    if hasattr(value, "__array__") or isinstance(value, (int, float)):
        value = np.asarray(value)
        is_pixels = value.dtype == np.uint8 and value.ndim > 2 and value.shape[-1] in (1, 3) and value.size
        if is_pixels and import_if_installed("PIL"):
            if value.ndim > 3:
                return cell(list(value), names, depth)
            image = pillow().fromarray(value[..., 0] if value.shape[-1] == 1 else value)
            return _picture(Thumbnail(f"shape {value.shape}", *_shrunk(image)))
        if value.dtype.kind in "biufcV":
            return _numbers(value, names)
        value = value.tolist()
    if not isinstance(value, (list, tuple, Mapping, Ragged)):
        return cell(value) if isinstance(value, (str, bytes)) else f"<code>{text(repr(value))}</code>"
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


def _picture(small: Thumbnail) -> str:
    source = f"data:image/{small.format};base64,{base64.b64encode(small.data).decode()}"
    return f'<img src="{source}" alt="image">' * bool(small.data) + note(small.caption)


def _bytes(data: bytes) -> str:
    if small := thumbnail(data):
        return _picture(small)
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


class Thumbnail(NamedTuple):
    caption: str
    format: str = ""
    data: bytes = b""  # empty if the image cannot be shown; the caption says why


def thumbnail(data: bytes) -> Thumbnail | None:
    """Shrink an image. Return None if `data` is not an image."""
    if (kind := image_format(data)) is None:
        return None
    caption = f"{kind.upper()}, {len(data):,} bytes"
    try:
        library = pillow()
    except ImportError:
        if len(data) > _MOST_UNSHRUNK_BYTES or kind == "tiff":
            return Thumbnail(f"{caption}; to see it, run: {install_command('pillow')}")
        return Thumbnail(caption, kind, data)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            image = library.open(io.BytesIO(data), formats=[kind.upper()])
            caption = f"{image.width}×{image.height} {caption}"
            image.draft(None, (SIDE, SIDE))
            if image.width * image.height > _MOST_PIXELS:
                return Thumbnail(f"{caption}; too large to show")
            return Thumbnail(caption, *_shrunk(image))
    except library.DecompressionBombError:
        return Thumbnail(f"{caption}; too large to show")
    except Exception:  # Pillow's decoders raise many types.
        return Thumbnail(f"{caption}; cannot be decoded")


def _shrunk(image: Any) -> tuple[str, bytes]:
    if image.mode.startswith(("I", "F")):  # Depth maps: converting would clip them to white.
        levels = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
        image = pillow().fromarray(((levels - levels.min()) * (255 / (np.ptp(levels) or 1))).astype(np.uint8))
    clear = image.has_transparency_data
    image = image.convert("RGBA" if clear else "RGB")
    image.thumbnail((SIDE, SIDE))
    image.info.clear()  # Colour profiles and comments can be of any size.
    kind = "png" if clear or max(image.size) <= 64 else "jpeg"
    image.save(output := io.BytesIO(), kind, quality=85)
    return kind, output.getvalue()
