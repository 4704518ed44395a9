"""Reads the length, rate and size of an audio, image or video file, as its decoder will find them."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from tfd._util.cancel import check_cancelled
from tfd._util.images import ORIENTATION_TAG
from tfd._util.imports import require_extra
from tfd._util.media import all_packets, open_media, pyav
from tfd._util.recording import measure

HEADERS = {
    "duration": float, "sample_rate": int, "channels": int,
    "width": int, "height": int, "frames": int, "fps": float, "upright_width": int, "upright_height": int,
}  # fmt: skip

_PURPOSE = "Reading this header"
_SIZES = "width", "height", "upright_width", "upright_height"
_Found = Iterator[tuple[str, float]]


def read_headers(file: Any, wanted: Collection[str]) -> dict[str, float]:
    """Return those of the headers that a file has. A damaged one has none. The content tells its kind."""
    found: dict[str, float] = {}
    start = file.read(8)
    is_container = start[4:] == b"ftyp" or start[:4] == b"\x1aE\xdf\xa3"  # MP4 or Matroska.
    sound, size = {"duration", "sample_rate", "channels"}, set(_SIZES)
    # These fail separately, so that a value does not depend on what else is wanted.
    media = [(_media, size), (_media, {"duration"}), (_media, HEADERS.keys() - size - {"duration"})]
    readers = [*media, (_sound, {"duration"})] if is_container else [(_sound, sound), *media]
    for reader, known in [(_image, size), *readers]:
        if start and (missing := known.intersection(wanted) - found.keys()):
            file.seek(0)
            try:
                found.update(pair for pair in reader(file, missing) if pair[0] in missing)
            except (ImportError, MemoryError):
                raise
            except Exception:  # Codecs raise many kinds.
                check_cancelled()
    return found


def _image(file: Any, wanted: set[str]) -> _Found:
    image = require_extra("PIL.Image", "pillow", _PURPOSE).open(file)
    # From version 11, Pillow gives a TIFF's upright size. Its tags have the stored one.
    size = (image.tag_v2[256], image.tag_v2[257]) if image.format == "TIFF" else image.size
    is_turned = False
    if wanted - {"width", "height"}:  # To find a PNG's EXIF, Pillow may decode it.
        with suppress(Exception):  # As in decoding, a damaged EXIF block turns nothing.
            is_turned = image.getexif().get(ORIENTATION_TAG) in (5, 6, 7, 8)
    other = size[::-1] if is_turned else size
    if image.format != "MPEG":
        yield from zip(_SIZES, size + other, strict=True)


def _sound(file: Any, wanted: set[str]) -> _Found:
    frames, rate, channels = measure(file)
    yield from (("duration", frames / rate), ("sample_rate", rate), ("channels", channels))


def _media(file: Any, wanted: set[str]) -> _Found:
    with open_media(file, _PURPOSE) as container:
        videos = [s for s in container.streams.video if not s.disposition & s.disposition.attached_pic]
        audio, video = (next(iter(streams), None) for streams in (container.streams.audio, videos))
        kind, sound = container.format.name.partition(",")[0], audio.codec_context if audio else None
        # An MP4 that is not in fragments has all its packets in its index.
        indexes = {s: s.index_entries for s in (audio, video) if s and s.frames and kind == "mov"}
        if any(index[-1].pos + index[-1].size > container.size for index in indexes.values()):
            raise ValueError("the file is truncated")
        if sound and kind in ("mov", "matroska"):
            yield from (("sample_rate", sound.rate), ("channels", sound.channels))
        if audio and sound and audio in indexes:
            last = next(entry for entry in reversed(indexes[audio]) if not entry.is_discard)
            padded = (last.timestamp - audio.start_time) * audio.time_base + sound.frame_size / sound.rate
            # A later FFmpeg, as in PyAV 19, drops the padding of AAC's last frame.
            is_padded = sound.name == "aac" and pyav(_PURPOSE).library_versions["libavformat"] < (63,)
            yield "duration", padded if is_padded else float(audio.duration * audio.time_base)
        if not video:
            return
        yield "fps", (fps := float(video.average_rate or video.guessed_rate))
        if wanted.intersection(_SIZES):
            frame = next(container.decode(video))  # Only a frame tells the rotation.
            size = (frame.height, frame.width) if frame.rotation % 180 == 90 else (frame.width, frame.height)
            yield from zip(_SIZES, size * 2, strict=True)
        elif "frames" in wanted or ("duration" in wanted and not audio):
            frames = sum(not e.is_discard for e in indexes[video]) if video in indexes else _count(video)
            yield from (("frames", frames), ("duration", frames / fps))


def _count(video: Any) -> int:
    """Count a stream's frames by reading all of its container's packets."""
    return sum(p.stream is video and p.size > 0 and not p.is_discard for p in all_packets(video.container))
