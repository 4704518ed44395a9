"""Reads the length, rate and size of an audio, image or video file, as its decoder will find them."""

from __future__ import annotations

import io
import re
from collections.abc import Collection, Iterator
from typing import Any

from tfd._util.cancel import check_cancelled
from tfd._util.imports import require_extra
from tfd._util.media import open_media

HEADERS = {
    "duration": float, "sample_rate": int, "channels": int,
    "width": int, "height": int, "frames": int, "fps": float,
}  # fmt: skip

_PURPOSE = "Reading this header"
_ORIENTATION_TAG = 0x0112
_Found = Iterator[tuple[str, float]]


def read_headers(file: Any, wanted: Collection[str]) -> dict[str, float]:
    """Return those of the headers that a file has. A damaged one has none. The content tells its kind."""
    found: dict[str, float] = {}
    start = file.read(8)
    is_container = start[4:] == b"ftyp" or start[:4] == b"\x1aE\xdf\xa3"  # MP4 or Matroska.
    sound, size = {"duration", "sample_rate", "channels"}, {"width", "height"}
    readers = [(_image, size), (_sound, set() if is_container else sound)]
    # These fail separately, so that a value does not depend on what else is wanted.
    readers += [(_media, size), (_media, {"duration"}), (_media, HEADERS.keys() - size - {"duration"})]
    for reader, known in readers:
        if start and (missing := known.intersection(wanted) - found.keys()):
            file.seek(0)
            try:
                found.update(pair for pair in reader(file, missing) if pair[0] in missing)
            except (ImportError, MemoryError):
                raise
            except EOFError:
                return {}
            except Exception:  # Codecs raise many kinds.
                check_cancelled()
    return found


def _image(file: Any, wanted: set[str]) -> _Found:
    image = require_extra("PIL.Image", "pillow", _PURPOSE).open(file)
    # Pillow turns a TIFF upright, which `decode_images` does only on request.
    is_turned = image.format == "TIFF" and image.tag_v2.get(_ORIENTATION_TAG) in (5, 6, 7, 8)
    if image.format != "MPEG":
        yield from zip(("width", "height"), image.size[:: -1 if is_turned else 1], strict=True)


def _sound(file: Any, wanted: set[str]) -> _Found:
    is_counted = _mp3_states_length(file)
    with require_extra("soundfile", "soundfile", _PURPOSE).SoundFile(file) as sound:
        yield from (("sample_rate", sound.samplerate), ("channels", sound.channels))
        if sound.frames < 2**62 and (is_counted or sound.format != "MP3"):  # Otherwise it is a guess.
            if sound.format == "FLAC" and sound.frames:
                try:
                    sound.seek(sound.frames - 1)
                except RuntimeError:
                    raise EOFError from None
            yield "duration", sound.frames / sound.samplerate


def _mp3_states_length(file: Any) -> bool:
    """Return whether the first frame has a Xing header with a count. EOFError if the file is shorter."""
    tag = file.read(10)
    start = 10 + sum(byte << 7 * n for n, byte in enumerate(tag[:5:-1])) if tag[:3] == b"ID3" else 0
    file.seek(start)
    found = re.match(rb"\xff.{12,37}?(?:Xing|Info)\0\0\0(.)....(....)", file.read(64), re.DOTALL)
    if found and found[1][0] & 3 == 3 and int.from_bytes(found[2], "big") > file.seek(0, io.SEEK_END):
        raise EOFError
    file.seek(0)
    return bool(found and found[1][0] & 1)


def _media(file: Any, wanted: set[str]) -> _Found:
    with open_media(file, _PURPOSE) as container:
        videos = [s for s in container.streams.video if not s.disposition & s.disposition.attached_pic]
        audio, video = (next(iter(streams), None) for streams in (container.streams.audio, videos))
        # An MP4 that is not in fragments has all its packets in its index. Others are counted.
        indexed = [s for s in (audio, video) if s and s.frames and container.format.name.startswith("mov")]
        if any(last.pos + last.size > container.size for s in indexed for last in s.index_entries[-1:]):
            raise EOFError
        if audio:
            yield from (("sample_rate", audio.rate), ("channels", audio.channels))
        if video and (fps := float(video.average_rate or video.guessed_rate)):
            yield "fps", fps
        if video and wanted & {"width", "height"}:
            frame = next(container.decode(video))  # Only a frame tells the rotation.
            size = (frame.height, frame.width) if frame.rotation % 180 == 90 else (frame.width, frame.height)
            yield from zip(("width", "height"), size, strict=True)
        if video and ("frames" in wanted or ("duration" in wanted and not audio)):
            frames = (
                sum(not e.is_discard for e in video.index_entries)
                if video in indexed
                else _count(file, video)
            )
            yield from (("frames", frames), *([] if audio else [("duration", frames / fps)]))
        if audio and "duration" in wanted:
            seconds = (
                audio.duration * audio.time_base if audio in indexed else _count(file, audio) / audio.rate
            )
            yield "duration", float(seconds)


def _count(file: Any, stream: Any) -> int:
    """Count a stream's frames or samples by reading the whole file. Its container may read no more."""
    with open_media(file, _PURPOSE) as container:
        if stream.type == "audio":
            return sum(frame.samples for frame in container.decode(container.streams[stream.index]))
        return sum(
            bool(p.size) and not p.is_discard for p in container.demux(container.streams[stream.index])
        )
