"""An episode's camera frames, kept encoded until they are used."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Iterator
from fractions import Fraction
from typing import TYPE_CHECKING, Any, BinaryIO, overload

import numpy as np

from tfd._features.ragged import object_array
from tfd._storage.atomic import AtomicFile
from tfd._tfds.leaf_decoding import SchemaMismatch, Stored, decode_leaf
from tfd._tfds.schema import Feature
from tfd._util.media import pyav
from tfd.errors import InputError, SchemaError

if TYPE_CHECKING:
    from numpy.typing import NDArray

_ANY_IMAGE = Feature("Image", "uint8", (None, None, 3), "image")


def checked_fps(fps: Any) -> float:
    if isinstance(fps, bool) or not isinstance(fps, numbers.Real) or not 0 < float(fps) < math.inf:
        raise InputError(f"fps must be a positive number, not {fps!r}")
    return float(fps)


class VideoFrameSequence:
    """Frames that are decoded each time they are used. `video[i]` is a uint8 array (height, width, 3).

    A slice is another VideoFrameSequence. Grey frames are repeated into three channels, alpha is dropped,
    and other dtypes are clipped to 0-255, not scaled.

    Args:
        frames: A sequence of image files' bytes, or of arrays.
        fps: Frames in a second. It labels the frames, and never drops or repeats one.

    Raises:
        InputError: `fps` is not a positive number.
        SchemaError: On reading a frame that cannot be decoded as an image.
    """

    def __init__(self, frames: Any, fps: float = 30.0) -> None:
        self._frames, self.fps = frames, checked_fps(fps)
        self._feature, self._where = _ANY_IMAGE, "The video"

    @classmethod
    def _of(cls, frames: Any, fps: float, feature: Feature | None, where: str) -> VideoFrameSequence:
        video = cls(frames, fps)
        video._feature, video._where = feature or _ANY_IMAGE, where
        return video

    def __len__(self) -> int:
        return len(self._frames)

    @property
    def frame_count(self) -> int:
        return len(self)

    @property
    def duration_s(self) -> float:
        return len(self) / self.fps

    @overload
    def __getitem__(self, item: int) -> NDArray[np.uint8]: ...
    @overload
    def __getitem__(self, item: slice) -> VideoFrameSequence: ...

    def __getitem__(self, item: int | slice) -> Any:
        frame = self._frames[item]
        if isinstance(item, slice):
            return self._of(frame, self.fps, self._feature, self._where)
        if isinstance(frame, (bytes, memoryview)):
            try:
                frame = decode_leaf(self._feature, [], [Stored(object_array([frame]), np.arange(2))])[0]
            except SchemaMismatch as mismatch:
                raise SchemaError(f"{self._where}, frame {item}: {mismatch.args[1]}.") from None
        else:
            frame = np.array(frame)
        frame = frame[..., None] if frame.ndim == 2 else frame
        if frame.ndim != 3 or not 1 <= frame.shape[2] <= 4:
            raise SchemaError(f"{self._where}, frame {item}: the shape {frame.shape} is not an image's.")
        if frame.dtype != np.uint8:
            frame = np.clip(np.nan_to_num(frame.astype(np.float64)), 0, 255).astype(np.uint8)
        return np.ascontiguousarray(frame[..., :3] if frame.shape[2] >= 3 else frame[..., [0, 0, 0]])

    def iter_frame_arrays(self) -> Iterator[NDArray[np.uint8]]:
        """Yield the frames in order as arrays, decoding one at a time."""
        return (self[number] for number in range(len(self)))

    __iter__ = iter_frame_arrays

    def iter_frames(self) -> Iterator[Any]:
        """Yield the frames as PyAV `VideoFrame` objects, with timestamps."""
        av, tick = pyav("Writing video"), 1 / self._rate
        for number, pixels in enumerate(self):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = number, tick
            yield frame

    @property
    def _rate(self) -> Fraction:
        return Fraction(self.fps).limit_denominator(10_010)

    def clipped(
        self, from_timestamp_s: float | None = None, to_timestamp_s: float | None = None
    ) -> VideoFrameSequence:
        """Return a view of the frames from floor(from * fps) up to ceil(to * fps).

        Args:
            from_timestamp_s: Where to begin, in seconds from this view's start. By default, at its start.
            to_timestamp_s: Where to end, likewise. By default, at its end.

        Raises:
            InputError: The times are out of order, or outside the video.
        """
        # Rounding keeps 0.1 * 30 from reaching into a fourth frame.
        start = round((from_timestamp_s or 0) * self.fps, 6)
        stop = len(self) if to_timestamp_s is None else round(to_timestamp_s * self.fps, 6)
        if not 0 <= start <= stop <= len(self):
            raise InputError(
                f"Cannot clip from {from_timestamp_s} to {to_timestamp_s} s. "
                f"Give rising times from 0 to {self.duration_s:g}."
            )
        return self[math.floor(start) : math.ceil(stop)]

    def write_mp4(
        self, target: str | os.PathLike[str] | BinaryIO, *, codec: str = "h264", **options: object
    ) -> None:
        """Encode the frames as an MP4, with PyAV.

        Players need an even width and height, so an odd one grows by repeating the last column or row.

        Args:
            target: A seekable binary file, or a path, where the file appears once it is complete.
            codec: The encoder's name in PyAV.
            **options: For the encoder, as in `crf=18`.

        Raises:
            InputError: There are no frames.
            SchemaError: The frames differ in size.
        """
        av = pyav("Writing video")
        if not len(self):
            raise InputError(f"{self._where} has no frames to write.")
        if isinstance(target, (str, os.PathLike)):
            with AtomicFile(target) as out:
                self.write_mp4(out.file, codec=codec, **options)
            return
        height, width, _ = shape = self[0].shape
        padding = (0, height % 2), (0, width % 2), (0, 0)
        with av.open(target, "w", format="mp4") as container:
            stream = container.add_stream(codec, self._rate, {k: str(v) for k, v in options.items()})
            coder = stream.codec_context
            coder.height, coder.width, coder.pix_fmt = height + height % 2, width + width % 2, "yuv420p"
            for number, pixels in enumerate(self):
                if pixels.shape != shape:
                    raise SchemaError(
                        f"{self._where}, frame {number}: its shape is {pixels.shape}, and the first's "
                        f"{shape}. Resize the frames to one size."
                    )
                frame = av.VideoFrame.from_ndarray(np.pad(pixels, padding, "edge"), format="rgb24")
                container.mux(stream.encode(frame))
            container.mux(stream.encode())

    def __repr__(self) -> str:
        return f"<VideoFrameSequence: {len(self)} frames at {self.fps:g} fps>"
