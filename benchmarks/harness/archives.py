"""The seeded tar datasets, written by `tarfile` in the layout that WebDataset reads."""

import contextlib
import functools
import gzip
import io
import tarfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness.cache import cached
from benchmarks.harness.datasets import key, shard_positions
from benchmarks.harness.indexes import warm_index
from benchmarks.harness.suite import Context
from tfd import TarRandomAccess

_VERSION = 1  # raise it when a generator changes: cached data is found by name
VALUE_BYTES = 8192

Sample = dict[str, bytes]

# Per thousand letters of English.
_LETTERS = "etaoinshrdlcumwfgypbvkjxqz"
_LETTER_COUNTS = (
    127, 91, 82, 75, 70, 67, 63, 61, 60, 43, 40, 28,
    28, 24, 24, 22, 20, 20, 19, 15, 10, 8, 2, 2, 1, 1,
)  # fmt: skip
_WORDS, _PHRASES = 30_000, 60_000


@dataclass(frozen=True)
class Archives:
    """A tar dataset. Indexes go in `folder`, beside the archives' own folder."""

    name: str
    folder: Path
    count: int
    shard_count: int
    suffix: str
    generate: Callable[[range], Iterator[Sample]]

    @property
    def paths(self) -> list[Path]:
        return [self.folder / "shards" / f"part-{i:05d}{self.suffix}" for i in range(self.shard_count)]

    @property
    def files(self) -> list[str]:
        return [str(path) for path in self.paths]

    def positions(self, shard: int) -> range:
        return shard_positions(self.count, self.shard_count, shard)

    def samples(self) -> Iterator[Sample]:
        """The samples in order, generated anew."""
        for shard in range(self.shard_count):
            yield from self.generate(self.positions(shard))

    def tfd_index(self) -> Path:
        return warm_index(
            self.folder, ".tar_index", lambda path: TarRandomAccess(self.files, index_file=path)
        )


def photos(context: Context, count: int = 50_000, shards: int = 4, suffix: str = ".tar") -> Archives:
    """Plain or gzipped tars. A sample is 8 KB of random bytes in `jpg` and a class number in `cls`."""
    name = "photos" if suffix == ".tar" else "photos-gzip"
    return dataset(context, name, context.scaled(count), shards, suffix, _photo_samples)


def texts(context: Context, count: int = 20_000, shards: int = 1) -> Archives:
    """Gzipped tars. A sample is 8 KB of made-up prose in `txt`, which compresses about as English does."""
    return dataset(context, "texts", context.scaled(count), shards, ".tar.gz", text_samples)


def dataset(
    context: Context,
    name: str,
    count: int,
    shards: int,
    suffix: str,
    generate: Callable[[range], Iterator[Sample]],
) -> Archives:
    data = Archives(
        name, context.data / f"{name}-{count}x{shards}-v{_VERSION}", count, shards, suffix, generate
    )

    def write(folder: Path) -> None:
        folder.mkdir()
        for shard, path in enumerate(data.paths):
            _write_tar(folder / path.name, data.positions(shard), generate)

    cached(data.folder / "shards", write)
    return data


def _write_tar(path: Path, positions: range, generate: Callable[[range], Iterator[Sample]]) -> None:
    with contextlib.ExitStack() as stack:
        file: Any = stack.enter_context(open(path, "wb", buffering=1 << 20))
        if path.suffix == ".gz":
            file = stack.enter_context(gzip.GzipFile("", "wb", 6, file, mtime=0))
        archive = stack.enter_context(tarfile.open(fileobj=file, mode="w", format=tarfile.USTAR_FORMAT))
        for position, sample in zip(positions, generate(positions), strict=True):
            for field, value in sample.items():
                member = tarfile.TarInfo(f"{key(position)}.{field}")
                member.size = len(value)
                archive.addfile(member, io.BytesIO(value))


def _photo_samples(positions: range) -> Iterator[Sample]:
    rng = np.random.default_rng([3, positions.start])
    for label in rng.integers(1000, size=len(positions)).tolist():
        yield {"jpg": rng.bytes(VALUE_BYTES), "cls": b"%d" % label}


def text_samples(positions: range) -> Iterator[Sample]:
    rng = np.random.default_rng([4, positions.start])
    phrases, shares = _phrases(), _zipf_shares(_PHRASES, 0.9)
    for _ in positions:
        text = b""
        while len(text) < VALUE_BYTES:
            text += b"".join(phrases[np.searchsorted(shares, rng.random(800))])
        yield {"txt": text[:VALUE_BYTES]}


@functools.cache
def _phrases() -> np.ndarray:
    """Runs of one to three words. Words follow Zipf's law, and the common ones are short."""
    rng = np.random.default_rng(5)
    lengths = rng.poisson(0.8 * np.log(np.arange(_WORDS) + 3)) + 1
    letters = np.frombuffer(_LETTERS.encode(), np.uint8)
    weights = np.array(_LETTER_COUNTS) / sum(_LETTER_COUNTS)
    words = [
        run.tobytes() for run in np.split(rng.choice(letters, lengths.sum(), p=weights), lengths.cumsum())
    ]
    picks = np.searchsorted(_zipf_shares(_WORDS, 1.1), rng.random((_PHRASES, 3))).tolist()
    sizes = rng.integers(1, 4, _PHRASES).tolist()
    ends = rng.choice([b" ", b", ", b". ", b".\n"], _PHRASES, p=[0.8, 0.1, 0.08, 0.02]).tolist()
    rows = zip(picks, sizes, ends, strict=True)
    return np.array([b" ".join(words[i] for i in pick[:size]) + end for pick, size, end in rows], object)


def _zipf_shares(count: int, exponent: float) -> np.ndarray:
    """The cumulative share of each rank."""
    totals = np.cumsum(np.arange(1, count + 1) ** -exponent)
    return totals / float(totals[-1])
