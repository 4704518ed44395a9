"""The page of `tfd stats -o`: a card with a histogram for each feature."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from tfd._page import document, note, text

_STYLE = """
main { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(22rem, 100%), 1fr)); gap: 0 1rem; }
th { width: 4.5rem; }
figure { margin: .8rem; }
.bars { display: flex; align-items: end; gap: 2px; height: 6rem; border-bottom: 1px solid #888; }
.bars div { flex: 1; max-width: 4rem; margin: 0 auto; background: #4a86c8; }
.axis { display: flex; justify-content: space-between; font-size: .8rem; }
"""


def report(title: str, facts: list[str], cards: Iterable[str]) -> bytes:
    return document(title, facts, f"<main>{''.join(cards)}</main>", _STYLE)


def card(name: str, entry: Mapping[str, Any], rows: Mapping[str, str]) -> str:
    table = "".join(f"<tr><th>{label}</th><td>{text(words, 1000)}</td></tr>" for label, words in rows.items())
    return f"<section><h2>{text(name)}</h2>{_histogram(entry)}<table>{table}</table></section>\n"


def _histogram(entry: Mapping[str, Any]) -> str:
    of, edges, counts = (entry["histogram"][part] for part in ("of", "edges", "counts"))
    if isinstance(edges[0], int):  # The last edge is past the last bin's integers.
        lows, highs = [f"{edge:,}" for edge in edges[:-1]], [f"{edge - 1:,}" for edge in edges[1:]]
    else:
        lows, highs = [f"{edge:.6g}" for edge in edges[:-1]], [f"{edge:.6g}" for edge in edges[1:]]
    bars = "".join(  # A rare value still gets a bar that can be seen.
        f'<div style="height: {count and max(2, 100 * count // max(counts))}%" '
        f'title="{low if low == high else f"{low} to {high}"}: {count:,}"></div>'
        for low, high, count in zip(lows, highs, counts, strict=True)
    )
    what = of if of == "values" else "sizes in bytes" if entry.get("bytes") else "values in a record"
    caption = f"{'approximate ' * ('histogram' in entry['approximate'])}{what}; tallest bar {max(counts):,}"
    axis = f'<div class="axis"><span>{lows[0]}</span>{note(caption)}<span>{highs[-1]}</span></div>'
    return f'<figure><div class="bars">{bars}</div>{axis}</figure>'
