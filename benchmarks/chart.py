"""The README's chart: the headline ratios, drawn from the saved results."""

import math
from collections.abc import Iterator
from pathlib import Path
from xml.sax.saxutils import escape

from benchmarks.harness import results
from benchmarks.harness.rows import Row, quantity, rounded

# What the chart calls a job -> its suite, and the measures that time it. The bar is each measure's first
# figure, against the peer that does best on it. A decoder "alone" is a limit, not a peer.
HEADLINES = {
    "One feature by key": ("lookup", "feature-small"),
    "A record by key": ("lookup", "raw-small"),
    "A record by position": ("lookup", "position-small"),
    "A 110 KB image by key": ("lookup", "feature-image"),
    "A tar member by key": ("tar", "tar-feature"),
    "Opening a dataset": ("lookup", "open-index"),
    "Indexing (the peer sleeps 1 s)": ("lookup", "build"),
    "Parsed batches in order": ("batches", "scan-small"),
    "The same from gzip, with isal": ("batches", "scan-gzip"),
    "Shuffled batches": ("training", "loader-small"),
    "From a bucket: small records": ("streaming", "bucket-small"),
    "From a bucket: images": ("streaming", "bucket-image"),
    "From a bucket: tar": ("streaming", "bucket-tar"),
    "JPEGs to random crops": ("images", "crops-native", "crops-pillow"),
    "FLAC to padded batches": ("speech", "padded-batches"),
    "Video clips from a bucket": ("video", "clips"),
    "Packed tokens": ("packing", "pack-rate"),
    "WebDataset samples": ("webdataset", "stream"),
    "TFDS text in batches": ("tfds", "tfds-flat"),
    "Shuffled RLDS steps": ("tfds", "tfds-steps"),
    "A mix of robot datasets": ("robots", "robots-cpu"),
}

_TITLE = "How many times faster tfd is than its nearest rival (log scale; tfd's own figure in parentheses)"
_WIDTH, _LEFT, _DECADE, _TOP, _LINE = 860, 230, 140, 44, 24


def headlines(folder: Path = results.FOLDER) -> Iterator[tuple[str, Row]]:
    for title, (suite, *measures) in HEADLINES.items():
        saved = results.load(folder / f"{suite}.json")
        rivals = []
        for rows in (saved[name].rows for name in measures if name in saved):
            rivals += [row for row in rows if (row.label, row.unit) == (rows[0].label, rows[0].unit)]
        if rivals := [row for row in rivals if row.gain and "alone" not in row.peer]:
            yield title, min(rivals, key=lambda row: row.gain or 1)


def _text(x: float, y: float, text: str, more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{more}>{escape(text)}</text>'


def draw(rows: list[tuple[str, Row]]) -> str:
    """An SVG of bars on a logarithmic scale that starts at 1×."""
    bottom = _TOP + _LINE * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{bottom + 28}" '
        'font-family="sans-serif" font-size="13" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        _text(12, 24, _TITLE, ' font-weight="bold"'),
    ]
    for decade in range(4):
        x = _LEFT + _DECADE * decade
        parts.append(f'<path d="M{x} {_TOP - 6}V{bottom}" stroke="#ddd"/>')
        parts.append(_text(x, bottom + 17, f"{10**decade:,}×", ' text-anchor="middle" fill="#666"'))
    for line, (title, row) in enumerate(rows):
        y, ratio = _TOP + _LINE * line, row.gain or 1
        width = max(1.0, _DECADE * math.log10(ratio))
        peer = row.peer.replace("`", "").partition(",")[0]
        label = f"{rounded(ratio)}× {peer} ({quantity(row.ours, row.unit)})"
        parts.append(_text(_LEFT - 8, y + 14, title, ' text-anchor="end"'))
        parts.append(f'<rect x="{_LEFT}" y="{y}" width="{width:.0f}" height="18" fill="#2b6cb0"/>')
        parts.append(_text(_LEFT + width + 6, y + 14, label))
    return "\n".join([*parts, "</svg>\n"])
