"""Small videos, and their frames as a full decode gives them."""

import io
from fractions import Fraction

import av
import numpy as np


def video(
    count=40,
    *,
    seed=0,
    size=(32, 48),
    kind="mp4",
    codec="h264",
    muxer=None,
    coder=None,
    stamps=None,
    rotation=0,
    hflip=False,
    audio=False,
    noise=0,
):
    """Frames at 20 fps, or at `stamps` milliseconds, with a keyframe every 10 and B-frames between."""
    rng, out = np.random.default_rng(seed), io.BytesIO()
    scene = rng.integers(0, 256, (size[0] // 4, size[1] // 4 + count, 3)).repeat(4, 0).repeat(4, 1)
    muxer = dict(muxer or {})
    index_first = muxer.pop("index_first", False)
    if index_first:  # FFmpeg would reopen the file by its name to move the index.
        muxer["moov_size"] = str(2000 + 24 * count)
    with av.open(out, "w", format=kind, options=muxer) as container:
        plain = (
            {"x264-params": "keyint=10:min-keyint=10:scenecut=0:bframes=3:b-adapt=0"}
            if codec == "h264"
            else {"g": "10"}
        )
        stream = container.add_stream(codec, 20, options=plain | (coder or {}))
        context = stream.codec_context
        context.height, context.width = size
        context.pix_fmt, context.thread_count = "yuv420p", 1
        if stamps is not None:
            context.time_base = Fraction(1, 1000)
        if rotation or hflip:
            stream.set_display_rotation(rotation, hflip=hflip)
        sound = container.add_stream("aac", 8000, layout="mono") if audio else None
        for number in range(count):
            pixels = scene[:, number : number + size[1]] + rng.integers(0, noise + 1, (*size, 3))
            frame = av.VideoFrame.from_ndarray(pixels.astype(np.uint8), format="rgb24")
            frame.pts = number if stamps is None else int(stamps[number])
            frame.time_base = Fraction(1, 20 if stamps is None else 1000)
            container.mux(stream.encode(frame))
            if sound:
                wave = np.sin(np.arange(400 * number, 400 * number + 400, dtype=np.float32)[None] / 5) / 2
                chunk = av.AudioFrame.from_ndarray(wave, "fltp", "mono")
                chunk.sample_rate, chunk.pts = 8000, 400 * number
                container.mux(sound.encode(chunk))
        for each in container.streams:
            container.mux(each.encode())
    return out.getvalue()


def played(file):
    """Return all frames, as they are stored, and their times."""
    with av.open(io.BytesIO(file)) as container:
        frames = list(container.decode(video=0))
        return np.stack([frame.to_ndarray(format="rgb24") for frame in frames]), [f.time for f in frames]
