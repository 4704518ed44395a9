"""The README's chart: the headline ratios, drawn from the saved results."""

import math
from collections.abc import Iterator
from pathlib import Path
from xml.sax.saxutils import escape

from benchmarks.harness import results
from benchmarks.harness.rows import Row, quantity

# What the chart calls it -> the suite and the measure. The bar is the measure's first figure with a
# target, against the peer that does best on it.
HEADLINES = {
    "Lookup by key, small record": ("lookup", "feature-small"),
    "Lookup by key, 110 KB image": ("lookup", "feature-image"),
    "Lookup by key, tar": ("tar", "tar-feature"),
    "Lookup by key, .tar.gz": ("tar", "gzip-feature"),
    "Building the index": ("lookup", "build"),
    "Opening a dataset": ("lookup", "open-index"),
    "Parsed batches in order": ("batches", "scan-small"),
    "Shuffled batches": ("training", "loader-small"),
    "Shuffled batches of images": ("training", "loader-image"),
    "WebDataset samples": ("webdataset", "stream"),
    "TFDS text in batches": ("tfds", "tfds-flat"),
    "Shuffled RLDS steps": ("tfds", "tfds-steps"),
}

_WIDTH, _LEFT, _DECADE, _TOP, _LINE = 860, 210, 130, 44, 26


def headlines(folder: Path = results.FOLDER) -> Iterator[tuple[str, Row]]:
    for title, (suite, measure) in HEADLINES.items():
        path = folder / f"{suite}.json"
        result = results.load(path).get(measure) if path.exists() else None
        if result is not None:
            rows = [row for row in result.rows if row.min_ratio is not None]
            rivals = [row for row in rows if (row.label, row.unit) == (rows[0].label, rows[0].unit)]
            yield title, min(rivals, key=lambda row: row.ratio or 1)


def _text(x: float, y: float, text: str, more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{more}>{escape(text)}</text>'


def draw(rows: list[tuple[str, Row]]) -> str:
    """An SVG of bars on a logarithmic scale that starts at 1×."""
    bottom = _TOP + _LINE * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{bottom + 28}" '
        'font-family="sans-serif" font-size="13" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        _text(12, 24, "How many times faster tfd is than its peer (log scale)", ' font-weight="bold"'),
    ]
    for decade in range(4):
        x = _LEFT + _DECADE * decade
        parts.append(f'<path d="M{x} {_TOP - 6}V{bottom}" stroke="#ddd"/>')
        parts.append(_text(x, bottom + 17, f"{10**decade:,}×", ' text-anchor="middle" fill="#666"'))
    for line, (title, row) in enumerate(rows):
        y, ratio = _TOP + _LINE * line, row.ratio or 1
        width = max(1.0, _DECADE * math.log10(ratio))
        peer = row.peer.replace("`", "").partition(",")[0]
        label = f"{ratio:,.{int(ratio < 20)}f}× {peer} ({quantity(row.ours, row.unit)})"
        parts.append(_text(_LEFT - 8, y + 14, title, ' text-anchor="end"'))
        parts.append(f'<rect x="{_LEFT}" y="{y}" width="{width:.0f}" height="18" fill="#2b6cb0"/>')
        parts.append(_text(_LEFT + width + 6, y + 14, label))
    return "\n".join([*parts, "</svg>\n"])
