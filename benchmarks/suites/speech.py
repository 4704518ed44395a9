"""From FLAC and MP3 files to padded batches, against Lhotse and the decoder alone."""

import io
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tfd
from benchmarks.harness import peers
from benchmarks.harness.cache import cached
from benchmarks.harness.rows import Row
from benchmarks.harness.suite import Context, Suite, check_same
from benchmarks.harness.timing import alternate

suite = Suite(["numpy", "soundfile", "lhotse", "torch"])

_RATE, _BATCH_SIZE = 16_000, 16


@suite.measure
def padded_batches(context: Context) -> Iterator[Row]:
    """Seconds of audio for each CPU second. All sides decode the files of Lhotse's shards, in order."""
    peers.load("lhotse").set_current_audio_backend("LibsndfileBackend")
    for kind in ("flac", "mp3"):
        count = context.scaled(256, at_least=_BATCH_SIZE)
        shar = cached(context.data / f"speech-{kind}-{count}/shar", partial(_write_shar, kind, count))
        rates = _rates(context, shar, kind)
        label = f"{kind.upper()} to padded batches, seconds of audio for each CPU second"
        yield Row(label, "", rates["tfd"], "Lhotse, Shar", rates["Lhotse"], min_ratio=1.4)
        yield Row(label, "", rates["tfd"], "soundfile alone, from memory", rates["bare"], min_ratio=0.85)


def _rates(context: Context, shar: Path, kind: str) -> dict[str, float]:
    soundfile, lhotse = peers.load("soundfile"), peers.load("lhotse")
    collate = peers.load("lhotse.dataset.collation").collate_audio
    peers.load("torch").set_num_threads(1)  # Its other threads would add CPU time by spinning.
    ds = tfd.Dataset(sorted(map(str, shar.glob("*.tar"))), [kind], index_file=shar.parent / "tfd.index")
    files = [sample[kind] for sample in ds]
    decoded = ds.decode_audio({kind: tfd.audio.Decode(_RATE)})

    def ours() -> Iterator[Any]:
        with tfd.Loader(decoded, _BATCH_SIZE, shuffle=False) as loader:
            yield from ((batch[kind].to_padded(), batch[kind].lengths) for batch in loader)

    def theirs() -> Iterator[Any]:
        cuts = iter(lhotse.CutSet.from_shar(in_dir=shar))
        while batch := list(itertools.islice(cuts, _BATCH_SIZE)):
            yield collate(lhotse.CutSet.from_cuts(batch))

    def bare() -> Iterator[Any]:
        for file in files:
            samples = soundfile.read(io.BytesIO(file), dtype="float32")[0]
            yield samples, [len(samples)]

    for (mine, _), (other, _) in zip(ours(), theirs(), strict=True):
        check_same("a batch", True, np.allclose(mine, np.asarray(other), atol=1e-6))

    def turn(side: Callable[[], Iterable[Any]]) -> float:
        start = time.process_time()
        samples = sum(int(np.asarray(lengths).sum()) for _, lengths in side())
        return samples / _RATE / (time.process_time() - start)

    sides = {"tfd": ours, "Lhotse": theirs, "bare": bare}
    return alternate({name: partial(turn, side) for name, side in sides.items()}, context.rounds(7))


def _utterance(number: int) -> bytes:
    """A WAV file of 1 to 30 s, log-normally: a gliding voice with syllables, over faint noise."""
    rng, file = np.random.default_rng([11, number]), io.BytesIO()
    at = np.arange(int(np.clip(rng.lognormal(2, 0.6), 1, 30) * _RATE)) / _RATE
    phase = 2 * np.pi * rng.uniform(90, 220) * (at + 0.02 * np.sin(5 * at))
    voice = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 9)) * np.sin(11 * at) ** 2
    peers.load("soundfile").write(file, 0.2 * voice + rng.normal(0, 0.004, len(at)), _RATE, format="WAV")
    return file.getvalue()


def _write_shar(kind: str, count: int, folder: Path) -> None:
    folder.mkdir()
    lhotse, writer = peers.load("lhotse"), peers.load("lhotse.shar").SharWriter
    with writer(folder, {"recording": kind}, shard_size=count // 2) as shar:
        for number in range(count):
            shar.write(lhotse.Recording.from_bytes(_utterance(number), str(number)).to_cut())
