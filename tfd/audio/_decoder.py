"""The operations on audio, and the decoder that applies them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from tfd._features.ragged import offsets_of, unchecked_ragged
from tfd._read.views.decoding import Decoder, Probed
from tfd._util.checks import at_least
from tfd._util.imports import require_extra
from tfd._util.recording import MAX_SAMPLES, PURPOSE, Recording, Samples, check_size
from tfd.errors import InputError

_FILTER_REACH = 256  # How far the resampler looks to each side, in samples at the lower rate.


class Decode:
    """Decodes whole recordings to float32, where full scale is 1. A batch's column is a `Ragged`.

    Args:
        sample_rate: Files at another rate are resampled to this, in Hz.
        channels: With 1, a file's channels are averaged, and a recording has the shape [time]. With more it
            is [time, channels]: a mono file is repeated, and any other must have that many.
        max_samples: A file with more samples in all its channels, before or after resampling, is refused.
    """

    length: int | None = None

    def __init__(self, sample_rate: int, *, channels: int = 1, max_samples: int = MAX_SAMPLES) -> None:
        self.sample_rate = at_least("sample_rate", sample_rate, 1)
        self.channels = at_least("channels", channels, 1)
        self.max_samples = at_least("max_samples", max_samples, 1)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in vars(self).items())})"


class RandomCrop(Decode):
    """Takes a random part of each recording, so a batch is one array. Also takes the options of `Decode`.

    Args:
        seconds: The part's duration. A shorter recording gets zeros at its end.
        sample_rate: As in `Decode`.
    """

    def __init__(self, seconds: float, sample_rate: int, **options: Any) -> None:
        super().__init__(sample_rate, **options)
        if not isinstance(seconds, Real) or not 1 <= seconds * self.sample_rate <= self.max_samples:
            raise InputError(f"seconds must give from 1 to max_samples samples, not {seconds!r}")
        self.length = round(seconds * self.sample_rate)


def audio_decoders(ops: Mapping[str, Decode]) -> dict[str, Decoder]:
    """Check the operations and the libraries, and return a decoder for each field."""
    pairs = ops.items() if isinstance(ops, Mapping) else ()
    if not pairs or not all(isinstance(name, str) and isinstance(op, Decode) for name, op in pairs):
        raise InputError(f'decode_audio takes a dict such as {{"wav": tfd.audio.Decode(16000)}}, not {ops!r}')
    for module in ("soundfile", "soxr", "av"):
        require_extra(module, "soundfile soxr av", PURPOSE)
    return {name: AudioDecoder(op) for name, op in pairs}


class AudioDecoder:
    """Applies an operation. A header is an open `Recording`."""

    method, noun, ndim = "decode_audio", "recording", 1

    def __init__(self, op: Decode) -> None:
        self.op, self.random_count = op, int(op.length is not None)

    def probe(self, file: Any) -> Recording:
        if isinstance(file, np.ndarray):
            raise ValueError(f"it holds {file.dtype} values, whose sample rate is unknown, not an audio file")
        op, recording = self.op, Recording(bytes(file), self.op.max_samples)
        check_size(recording.frames * op.channels * op.sample_rate / recording.rate, op.max_samples)
        if op.channels > 1 and recording.channels not in (1, op.channels):
            raise ValueError(f"it has {recording.channels} channels, not {op.channels}; pass channels=1")
        return recording

    def decode(self, files: Iterable[Probed], count: int) -> Any:
        length, channels = self.op.length, self.op.channels
        parts = (self._samples(recording, numbers) for _, recording, numbers in files)
        tail = (channels,) if channels > 1 else ()
        if length is None:
            rows = [np.broadcast_to(part, (len(part), channels)) for part in parts]
            values = np.concatenate([np.empty((0, channels), np.float32), *rows]).reshape(-1, *tail)
            return unchecked_ragged(values, offsets_of([len(row) for row in rows]))
        out = np.zeros((count, length, channels), np.float32)
        for row, part in enumerate(parts):
            out[row, : len(part)] = part
        return out.reshape(count, length, *tail)

    def _samples(self, recording: Recording, numbers: Sequence[float]) -> Samples:
        """Return [time, channels or 1]. A crop is a slice of what `Decode` gives."""
        rate, target = recording.rate, self.op.sample_rate
        total = (2 * recording.frames * target + rate) // (2 * rate)
        length = min(self.op.length or total, total)
        start = int(numbers[0] * (total - length + 1)) if numbers else 0  # A stored format: never change it.
        reach = 0 if rate == target else _FILTER_REACH * -(-rate // min(rate, target))
        step = rate // math.gcd(rate, target)  # At its multiples, both rates have a sample.
        first = max(0, start * rate // target - reach) // step * step
        samples = recording.read(first, min(recording.frames, (start + length) * rate // target + reach))
        if self.op.channels == 1 < recording.channels:
            samples = (sum(samples.T[1:], samples.T[0]) / recording.channels)[:, None]  # Faster than `mean`.
        if rate != target:
            samples = require_extra("soxr", "soxr", PURPOSE).resample(samples, rate, target)
        return samples[start - first * target // rate :][:length]
