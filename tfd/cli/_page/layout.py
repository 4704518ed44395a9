"""The whole page: a heading, the schema and a card for each sample."""

from __future__ import annotations

import itertools
from collections import Counter

from tfd._version import __version__
from tfd.cli import _console as console
from tfd.cli._page.cells import cell, note, text
from tfd.cli._page.contents import PageContents, Sample
from tfd.cli._page.thumbnails import SIDE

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


def render(contents: PageContents, limit: int) -> bytes:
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
    shown = f"{console.counted(len(cards), 'sample')} shown"
    if bytes_left <= 0:
        shown += f"; the page is full at {_PAGE_BYTES >> 20} MiB"
        console.warn(shown)
    facts = " · ".join(map(text, [*contents.facts, shown]))
    return f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="generator" content="tfd {__version__}">
<title>{text(contents.title)}</title><style>{_STYLE}</style></head>
<body><h1>{text(contents.title)}</h1><p>{facts}</p>
{_schema(seen, len(cards))}{"".join(cards)}</body></html>
""".encode()
