"""The decoder of videos: decodes the packets of each clip, and crops its frames as images."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfd._features.ragged import object_array
from tfd._read.tables.member import Member
from tfd._read.views.decoding import Decoder, Link, Outputs, Probed
from tfd._util.cancel import check_cancelled
from tfd._util.media import open_media, pyav
from tfd.errors import InputError
from tfd.image._decoder import ImageDecoder
from tfd.image._pillow import pillow, turned
from tfd.video._clips import Clip
from tfd.video._packets import Run, read_runs, video_stream

Pixels = NDArray[np.uint8]


class _Missing(ValueError):
    pass


def video_decoders(clips: Mapping[str, Clip]) -> tuple[dict[str, Decoder], dict[str, Link]]:
    """Check the clips and the libraries, and return a decoder for each field."""
    pairs = clips.items() if isinstance(clips, Mapping) else ()
    if not pairs or not all(isinstance(name, str) and isinstance(clip, Clip) for name, clip in pairs):
        raise InputError(
            f'decode_video takes a dict such as {{"mp4": tfd.video.RandomClip(16)}}, not {clips!r}'
        )
    pyav("Decoding video")
    if any(clip.op.size for _, clip in pairs):
        pillow()
    links = {name: Link(optional=clip.op.missing == "zeros") for name, clip in pairs}
    return {name: VideoDecoder(clip) for name, clip in pairs}, links


class VideoDecoder:
    """A header is a codec with the packets that the clip needs, or the clip's frames."""

    method, noun, ndim = "decode_video", "video", 4
    reads_in_part = True

    def __init__(self, clip: Clip) -> None:
        self.clip, self._images = clip, ImageDecoder(clip.op)
        self.random_count = clip._random_count + clip.op._random_count

    def probe(self, file: Any, numbers: Sequence[float] = (), seeks: bool = True) -> Any:
        draw = numbers[0] if numbers else 0.0
        if isinstance(file, np.ndarray):
            if self.clip.fps or not len(file):
                raise ValueError("it holds an array, which has no frames or no frame rate")
            return file[self.clip._choose(np.arange(len(file)), draw)]
        if self.clip.op.missing == "zeros" and not (file.size if isinstance(file, Member) else len(file)):
            return [b""] * self.clip.frames
        try:
            return read_runs(file, self.clip, draw, seeks)
        except MemoryError as error:  # FFmpeg's answer to an absurd length.
            raise ValueError("the video is damaged, or too large for memory") from error
        finally:
            if isinstance(file, Member) and file.failure:
                raise file.failure

    def decode(self, files: Iterable[Probed], count: int) -> Outputs:
        length, images = self.clip.frames, self._images

        def frames() -> Iterator[Probed]:
            for file, header, numbers in files:
                own = numbers[self.clip._random_count :]
                for frame in self._pixels(file, header, numbers) if isinstance(header, tuple) else header:
                    yield frame, images.probe(frame, own), own

        (flat,), _, boxes, _ = images.decode(frames(), count * length)
        clips = flat.reshape(count, length, *flat.shape[1:])
        if flat.dtype == object:
            clips = object_array([np.stack(list(clip)) for clip in clips])
        return Outputs([clips], others={name: [rows[::length].copy()] for name, (rows,) in boxes.items()})

    def _pixels(self, file: Any, header: Any, numbers: Sequence[float]) -> Iterator[Pixels]:
        done = 0
        try:
            for done, pixels in enumerate(_upright(self._frames(*header)), 1):  # noqa: B007
                yield pixels
        except _Missing:  # With intra refresh, what is called a keyframe gives no picture by itself.
            yield from _upright(itertools.islice(self._frames(*self.probe(file, numbers, False)), done, None))

    def _frames(self, codec: Any, runs: list[Run]) -> Iterator[Any]:
        codec.thread_count, codec.options = 1, {"max_pixels": str(self.clip.op.max_pixels)}
        if codec.width * codec.height > (limit := self.clip.op.max_pixels):
            raise ValueError(f"it declares {codec.width}×{codec.height} pixels, and max_pixels is {limit}")
        for run in runs:
            waiting = run.wanted[::-1]
            for number, frame in enumerate(_decoded(codec, run)):
                if frame.is_corrupt:  # Even if it is not wanted, since others are predicted from it.
                    raise ValueError("a frame of the video is damaged")
                while waiting and waiting[-1] == (number if run.counted else frame.pts):
                    waiting.pop()
                    yield frame
                if run.counted and not waiting:
                    break
            if waiting:
                raise _Missing("a frame of the video is damaged or missing")
            codec.flush_buffers()


def _decoded(codec: Any, run: Run) -> Iterator[Any]:
    # In other codecs, what is called a non-reference frame may be used by a higher temporal layer.
    skips, wanted = codec.name == "h264" and not run.counted, set(run.wanted)
    left = set(wanted)
    for packet in run.packets:
        check_cancelled()
        if skips:
            codec.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
        yield from codec.decode(packet)
        left.discard(None if run.counted or packet.is_discard else packet.pts)
        if not left:
            break
    yield from codec.decode(None)


def whole_video(data: bytes) -> tuple[Pixels, float, bool]:
    """Return all of a video's frames, their rate, and whether it has audio."""
    with open_media(data, "Decoding video") as container:
        stream = video_stream(container)
        fps, has_audio = float(stream.average_rate or stream.guessed_rate), bool(container.streams.audio)
    decoder = VideoDecoder(Clip(1))
    return np.stack(list(decoder._pixels(data, decoder.probe(data), ()))), fps, has_audio


def _upright(frames: Iterable[Any]) -> Iterator[Pixels]:
    """Yield frames in RGB at the first one's size, turned and mirrored as a player shows them."""
    converter = pyav("Decoding video").video.reformatter.VideoReformatter()
    options: dict[str, Any] = {}
    for frame in frames:
        if not options:
            options = {"width": frame.width, "height": frame.height, "format": "rgb24", "threads": 1}
            matrix = frame.side_data.get("DISPLAYMATRIX")
            a, b, _, c, d = (
                (1, 0, 0, 0, 1) if matrix is None else np.frombuffer(matrix, np.int32)[:5].tolist()
            )
            swap, down, across = (True, b, c) if abs(b) > abs(a) else (False, d, a)
            turn = swap, -1 if down < 0 else 1, -1 if across < 0 else 1
        yield turned(converter.reformat(frame, **options).to_ndarray(), turn)
