"""Reads the samples of an audio file: with soundfile, or with PyAV where that would fail or lose some."""

from __future__ import annotations

import io
import re
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfd import _core
from tfd._util.cancel import check_cancelled
from tfd._util.containers import ends_within_page, is_cut, tag_size, without_end_tags
from tfd._util.fork import FORK_BARRIER
from tfd._util.imports import require_extra
from tfd._util.media import open_media, pyav

Samples = NDArray[np.float32]

MAX_SAMPLES = 500_000_000
PURPOSE = "Decoding audio"
_UNKNOWN_SIZE = 0x7F000000  # A program that writes to a pipe declares about 2 or 4 GiB.
_UNKNOWN_FRAMES = 1 << 62
_LOSSLESS = range(1, 8)  # libsndfile's integer and float encodings. Others may differ after a seek.
# libsndfile shortens a cut file without an error, and says so only in its log.
_CUT = re.compile(r"(?:data|riff|SSND|Data Size) *: (\d+) \(should be (\d+)|end-of-stream bit.\s+Ogg ?: Junk")
_XING = re.compile(rb"(?s)\xff.{12,37}?(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})")
_MP3_IN_WAV = 0x010082  # libsndfile guesses its length.
_PLAIN = b"RIFF", b"riff", b"fLaC", b"FORM", b".snd"
# FFmpeg estimates the duration of other formats.
_EXACT = {"ape", "asf", "caf", "flac", "matroska", "mov", "nistsphere", "tta", "wav", "wv"}
_BARE = {"aac", "ac3", "dts", "eac3", "mp3"}  # Frames without a container. Only each frame has a length.


class Recording:
    """An open file, which can be read once. `frames` is the number of samples in each channel."""

    def __init__(self, data: bytes, max_samples: int = MAX_SAMPLES) -> None:
        self._samples: Samples | None = None
        if data.startswith((b"ID3", b"\xff", b"\x0b\x77")):
            data = without_end_tags(data)
        if data[:4] == b"OggS" and ends_within_page(data):
            raise ValueError("the file is truncated")
        if not (_suits_soundfile(data) and self._open(data)):
            self._samples, self.rate = _decode_with_pyav(data, max_samples)
            self.frames, self.channels = self._samples.shape
        check_size(self.frames * self.channels, max_samples)

    def _open(self, data: bytes) -> bool:
        """Open with soundfile's libsndfile, through the C interface, which takes the kernel's callbacks."""
        soundfile = require_extra("soundfile", "soundfile", PURPOSE)
        self._ffi, self._library = ffi, library = soundfile._ffi, soundfile._snd
        callbacks, info = ffi.new("uintptr_t[]", _core.memory_file_callbacks()), ffi.new("SF_INFO*")
        memory = ffi.new("int64_t[]", [int(ffi.cast("intptr_t", ffi.from_buffer(data))), len(data), 0])
        file = library.sf_open_virtual(ffi.cast("SF_VIRTUAL_IO*", callbacks), library.SFM_READ, info, memory)
        if not file:
            return False
        self._file = ffi.gc(file, lambda file, _kept=(data, memory): library.sf_close(file))
        self.frames, self.channels, self.rate = info.frames, info.channels, info.samplerate
        self._seeks_exactly = info.format & 0xFFFF in _LOSSLESS
        log = ffi.new("char[]", 1 << 14)
        library.sf_command(file, library.SFC_GET_LOG_INFO, log, len(log))
        if _is_cut(ffi.string(log).decode("latin-1")):
            raise ValueError("the file is truncated")
        return bool(0 < self.frames < _UNKNOWN_FRAMES and info.format != _MP3_IN_WAV)

    def read(self, start: int, stop: int) -> Samples:
        """Return float32 samples, as [time, channels]."""
        if self._samples is not None:
            return self._samples[start:stop]
        first = start if self._seeks_exactly else 0
        samples = np.empty((stop - first, self.channels), np.float32)
        library, file, out = self._library, self._file, self._ffi.from_buffer("float[]", samples)
        lost = first and library.sf_seek(file, first, 0) != first
        if lost or library.sf_readf_float(file, out, len(samples)) < len(samples) or library.sf_error(file):
            raise ValueError(f"the file is truncated or damaged: it declares {self.frames / self.rate:.2f} s")
        return samples[start - first :]


def check_size(samples: float, limit: int) -> None:
    if samples > limit:
        raise ValueError(f"it declares at least {samples:.0f} samples, and max_samples is {limit}")


def measure(file: Any) -> tuple[int, int, int]:
    """Return a file object's frames, rate and channels: from its two ends if they tell, or by decoding it."""
    file.seek(start := tag_size(file.read(10)))
    head, size = file.read(64), file.seek(0, io.SEEK_END)
    if xing := _XING.match(head):
        is_told = 0 <= size - start - int.from_bytes(xing[1], "big") <= 128
    elif head[:4] == b"OggS":  # The last page ends the stream that the first began.
        file.seek(max(0, size - 16384))
        tail = file.read()
        is_told = tail.rpartition(b"OggS\0\4")[2][8:12] == head[14:18] and not ends_within_page(tail)
    else:
        is_told = head[:4] in _PLAIN
    soundfile = require_extra("soundfile", "soundfile", PURPOSE)
    file.seek(0)
    if is_told:
        with suppress(soundfile.LibsndfileError), FORK_BARRIER, soundfile.SoundFile(file) as sound:
            is_guess = (sound.format, sound.subtype) == ("WAV", "MPEG_LAYER_III")
            if 0 < sound.frames < _UNKNOWN_FRAMES and not is_guess and not _is_cut(sound.extra_info):
                if sound.format == "FLAC":
                    sound.seek(sound.frames - 1)  # That fails if it is cut.
                return sound.frames, sound.samplerate, sound.channels
    file.seek(0)
    recording = Recording(file.read())
    return len(recording.read(0, recording.frames)), recording.rate, recording.channels


def _is_cut(log: str) -> bool:
    cut = _CUT.search(log)
    return bool(cut and (not cut[1] or int(cut[2]) + 1 < int(cut[1]) < _UNKNOWN_SIZE))


def _ends_within_frame(data: bytes, last: Any) -> bool:
    """Return whether bare frames are cut in or after the packet `last`. Decoders would make up the rest."""
    parser = pyav(PURPOSE).CodecContext.create(last.stream.codec_context.name, "r")
    frame, end = bytes(last), last.pos + last.size
    # Followed by copies of itself, a cut frame takes what it lacks from them.
    parsed = parser.parse(frame * (2 + 16384 // len(frame)))
    return not parsed or parsed[0].size > len(frame) or data[end : end + 1] == frame[:1]


def _suits_soundfile(data: bytes) -> bool:
    start = tag_size(data)
    # libsndfile stops after the first of several joined streams, and at a guess if an MP3 has no length.
    if xing := _XING.match(data, start):
        return not data[start + int.from_bytes(xing[1], "big") + 128 :].strip(b"\0")  # After an ID3v1 tag.
    if data[:4] == b"OggS":
        return data.find(b"OggS\0\2", 1) < 0
    if data[:4] == b"caff":  # FFmpeg may drop the end of ALAC.
        return not is_cut(io.BytesIO(data), "caf")
    return data[start : start + 4] in _PLAIN


def _decode_with_pyav(data: bytes, max_samples: int) -> tuple[Samples, int]:
    av = pyav(PURPOSE)
    with open_media(data, PURPOSE) as container:
        if not container.streams.audio:
            raise ValueError("the file has no audio stream")
        stream, to_float = container.streams.audio[0], av.AudioResampler("flt")
        if stream.codec_context is None:  # PyAV 17 would crash.
            raise ValueError("PyAV has no decoder for its codec")
        parts, forms, size, last = [], set(), 0, None
        try:
            for packet in container.demux(stream):
                check_cancelled()
                if container.format.name == "mp3" and packet.size and not any(bytes(packet)):
                    continue  # Padding after the last frame.
                last = packet if packet.size else last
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
        if container.format.name in _BARE and _ends_within_frame(data, last):
            raise ValueError("the file is truncated")
        (rate, channels), declared = forms.pop(), float((stream.duration or 0) * stream.time_base)
        if not declared and len(container.streams) == 1:
            declared = ((container.duration or 0) - max(container.start_time or 0, 0)) / av.time_base
        # A codec's delay and padding may count toward the duration.
        if container.format.name.partition(",")[0] in _EXACT and size / channels + 4096 < declared * rate:
            raise ValueError(f"the file is truncated: it declares {declared:.2f} s")
    return np.concatenate(parts).reshape(-1, channels), rate
