"""Reads the samples of an audio file: with soundfile, or with PyAV where that would fail or lose some."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfd._util.cancel import check_cancelled
from tfd._util.fork import FORK_BARRIER
from tfd._util.imports import require_extra
from tfd._util.media import open_media

Samples = NDArray[np.float32]

MAX_SAMPLES = 500_000_000
PURPOSE = "Decoding audio"
_UNKNOWN_SIZE = 0x7F000000  # A program that writes to a pipe declares about 2 or 4 GiB.
_UNKNOWN_FRAMES = 1 << 62
# libsndfile shortens a cut file without an error, and says so only in its log.
_CUT = re.compile(r"(?:data|riff|SSND|Data Size) *: (\d+) \(should be (\d+)|end-of-stream bit.\s+Ogg ?: Junk")
_XING = re.compile(rb"(?s)\xff.{12,37}?(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})")
_PLAIN = b"RIFF", b"riff", b"fLaC", b"FORM", b".snd"
# FFmpeg estimates the duration of other formats.
_EXACT = {"ape", "asf", "caf", "flac", "matroska", "mov", "nistsphere", "tta", "wav", "wv"}


class Recording:
    """An open file, which can be read once. `frames` is the number of samples in each channel."""

    def __init__(self, data: bytes, max_samples: int = MAX_SAMPLES) -> None:
        self._file = file = _open_soundfile(data)
        if file is None:
            self._samples, self.rate = _decode_with_pyav(data, max_samples)
            self.frames, self.channels = self._samples.shape
            return
        self.frames, self.channels, self.rate = file.frames, file.channels, file.samplerate
        with self.closed_on_error():
            check_size(self.frames * self.channels, max_samples)
            if _is_cut(file):
                raise ValueError("the file is truncated")

    @contextmanager
    def closed_on_error(self) -> Iterator[None]:
        """Close the file, which the traceback of a skipped sample would otherwise keep open."""
        try:
            yield
        except ValueError:
            if self._file is not None:
                self._file.close()
            raise

    def read(self, start: int, stop: int) -> Samples:
        """Return [time, channels], and close the file."""
        if self._file is None:
            return self._samples[start:stop]
        with self._file as file:
            first = 0 if start and file.format != "FLAC" and file.subtype[:3] not in ("PCM", "FLO") else start
            try:
                if first:  # A lossy codec gives other samples after a seek.
                    file.seek(first)
                file.seekable = lambda: False  # Or soundfile seeks after the read, which takes time.
                samples: Samples = file.read(stop - first, "float32", always_2d=True)
            except RuntimeError as error:
                raise ValueError("the file is truncated or damaged") from error
        if len(samples) < stop - first:
            raise ValueError(f"the file is truncated: it declares {self.frames / self.rate:.2f} s")
        return samples[start - first :]


def check_size(samples: float, limit: int) -> None:
    if samples > limit:
        raise ValueError(f"it declares at least {samples:.0f} samples, and max_samples is {limit}")


def measure(file: Any) -> tuple[int, int, int]:
    """Return a file object's frames, rate and channels: from its two ends if they tell, or by decoding it."""
    file.seek(start := _tag_size(file.read(10)))
    head, size = file.read(64), file.seek(0, io.SEEK_END)
    if xing := _XING.match(head):
        is_told = 0 <= size - start - int.from_bytes(xing[1], "big") <= 128
    elif head[:4] == b"OggS":  # The last page ends the stream that the first began.
        file.seek(max(0, size - 16384))
        is_told = file.read().rpartition(b"OggS\0\4")[2][8:12] == head[14:18]
    else:
        is_told = head[:4] in _PLAIN
    soundfile = require_extra("soundfile", "soundfile", PURPOSE)
    file.seek(0)
    if is_told:
        with suppress(soundfile.LibsndfileError), FORK_BARRIER, soundfile.SoundFile(file) as sound:
            if 0 < sound.frames < _UNKNOWN_FRAMES and not _is_cut(sound):
                if sound.format == "FLAC":
                    sound.seek(sound.frames - 1)  # That fails if it is cut.
                return sound.frames, sound.samplerate, sound.channels
    file.seek(0)
    recording = Recording(file.read())
    return len(recording.read(0, recording.frames)), recording.rate, recording.channels


def _is_cut(file: Any) -> bool:
    cut = _CUT.search(file.extra_info)
    return bool(cut and (not cut[1] or int(cut[2]) + 1 < int(cut[1]) < _UNKNOWN_SIZE))


def _tag_size(data: bytes) -> int:
    return 10 + sum(byte << 7 * n for n, byte in enumerate(data[9:5:-1])) if data[:3] == b"ID3" else 0


def _suits_soundfile(data: bytes) -> bool:
    start = _tag_size(data)
    # libsndfile stops after the first of several joined streams, and at a guess if an MP3 has no length.
    if xing := _XING.match(data, start):
        return len(data) - start <= int.from_bytes(xing[1], "big") + 128  # The size of an ID3v1 tag.
    if data[:4] == b"OggS":
        return data.find(b"OggS\0\2", 1) < 0
    return data[start : start + 4] in _PLAIN


def _open_soundfile(data: bytes) -> Any:
    if not _suits_soundfile(data):
        return None
    soundfile = require_extra("soundfile", "soundfile", PURPOSE)
    source: Any = io.BytesIO(data)
    if hasattr(os, "memfd_create"):  # A file object would take the GIL for each read: twice for an MP3 frame.
        with open(os.memfd_create("audio"), "wb") as memory:
            memory.write(data)
            memory.seek(0)
            source = os.dup(memory.fileno())  # libsndfile closes it, also if it fails.
    try:
        with FORK_BARRIER:  # soundfile holds a lock of its own.
            file = soundfile.SoundFile(source)
    except soundfile.LibsndfileError:
        return None
    return file if 0 < file.frames < _UNKNOWN_FRAMES else None


def _decode_with_pyav(data: bytes, max_samples: int) -> tuple[Samples, int]:
    av = require_extra("av", "av", PURPOSE)
    with open_media(data, PURPOSE) as container:
        if not container.streams.audio:
            raise ValueError("the file has no audio stream")
        stream, to_float = container.streams.audio[0], av.AudioResampler("flt")
        parts, forms, size = [], set(), 0
        try:
            for packet in container.demux(stream):
                check_cancelled()
                for frame in packet.decode():
                    forms.add((frame.sample_rate, len(frame.layout.channels)))
                    if len(forms) > 1:
                        raise ValueError("its sample rate or channels change midway")
                    parts += [part.to_ndarray()[0] for part in to_float.resample(frame)]
                    check_size(size := size + parts[-1].size, max_samples)
        except av.FFmpegError as error:
            raise ValueError("the file is truncated or damaged") from error
        if not parts:
            raise ValueError("the file holds no samples, or is truncated")
        (rate, channels), declared = forms.pop(), float((stream.duration or 0) * stream.time_base)
        if not declared and len(container.streams) == 1:
            declared = ((container.duration or 0) - max(container.start_time or 0, 0)) / av.time_base
        # A codec's delay and padding may count toward the duration.
        if container.format.name.partition(",")[0] in _EXACT and size / channels + 4096 < declared * rate:
            raise ValueError(f"the file is truncated: it declares {declared:.2f} s")
    return np.concatenate(parts).reshape(-1, channels), rate
