"""Clips of videos from a bucket: the bytes that they cost, and the CPU time against webdataset and decord."""

import io
import itertools
import platform
import random
import sys
import tarfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tfd
from benchmarks.harness import peers
from benchmarks.harness.cache import cached
from benchmarks.harness.rows import Row
from benchmarks.harness.server import serving
from benchmarks.harness.suite import Context, Suite, Unavailable, check_same
from benchmarks.harness.timing import alternate

suite = Suite(["numpy", "av", "decord", "webdataset"])

_FPS, _GROUP, _HEIGHT, _WIDTH = 30, 75, 360, 640  # A keyframe every 2.5 s.
_SECONDS = (10, 30, 60, 120, 240)
_FRAMES, _STRIDE, _SIZE, _BATCH = 16, 4, (224, 224), 5
_LABEL = "16 frames of 360p H.264 videos of 10 to 240 s"


@suite.measure
def clip_bytes(context: Context) -> Iterator[Row]:
    """Bytes sent by the bucket, against the index and the packets from each clip's keyframe to its end."""
    path, clip = _archive(context), _Noting(_FRAMES, stride=_STRIDE, op=tfd.image.Resize(_SIZE))
    with serving(context.data) as server, context.scratch() as scratch:
        ds = tfd.Dataset(server.url(path), index_file=scratch / "index")
        before = server.traffic()
        count = sum(len(batch["mp4"]) for batch in tfd.Loader(ds.decode_video({"mp4": clip}), _BATCH))
        used = server.traffic() - before
    files = {_frame_count(sample["mp4"]): sample["mp4"] for sample in tfd.Dataset(path)}
    needed = sum(_needed(files[length], numbers) for length, numbers in clip.chosen)
    yield Row(f"{_LABEL}, bytes", "B", used.bytes / count, "needed", needed / count, max_factor=1.5)
    yield Row(f"{_LABEL}, bytes", "B", used.bytes / count, "whole files", path.stat().st_size / count)
    yield Row(f"{_LABEL}, requests", "", used.requests / count, detail=True)


@suite.measure
def clips(context: Context) -> Iterator[Row]:
    """Clips for each second of this process's CPU time. Both resize as they decode, on one thread a clip."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise Unavailable("this system lacks a wheel of decord")
    path, decord, webdataset = _archive(context), peers.load("decord"), peers.load("webdataset")
    rng, clip = random.Random(0), tfd.video.RandomClip(_FRAMES, stride=_STRIDE, op=tfd.image.Resize(_SIZE))

    def decode(sample: dict[str, Any]) -> tuple[Any]:
        video = decord.VideoReader(io.BytesIO(sample["mp4"]), height=_SIZE[0], width=_SIZE[1], num_threads=1)
        start = rng.randrange(len(video) - (_FRAMES - 1) * _STRIDE)
        return (video.get_batch(range(start, start + _FRAMES * _STRIDE, _STRIDE)).asnumpy(),)

    def turn(epoch: Any) -> float:
        start, shapes = time.process_time(), [batch.shape for batch in epoch()]
        check_same("a batch's shape", (_BATCH, _FRAMES, *_SIZE, 3), *shapes)
        return _BATCH * len(shapes) / (time.process_time() - start)

    with serving(context.data) as server, context.scratch() as scratch:
        ds = tfd.Dataset(server.url(path), index_file=scratch / "index")
        ours = tfd.Loader(ds.decode_video({"mp4": clip}), _BATCH)
        theirs = webdataset.WebDataset(server.url(path), shardshuffle=False).map(decode).batched(_BATCH)
        sides = {
            "tfd": lambda: (b["mp4"] for b in ours),
            "webdataset and decord": lambda: (b[0] for b in theirs),
        }
        rates = alternate(
            {name: partial(turn, side) for name, side in sides.items()}, context.rounds(5), budget=20
        )
    yield Row(f"{_LABEL}, for each CPU second", "/s", rates.pop("tfd"), *rates.popitem(), min_ratio=2)


class _Noting(tfd.video.RandomClip):
    """Notes each video's length and the frames that are chosen."""

    def __init__(self, frames: int, **options: Any) -> None:
        super().__init__(frames, **options)
        self.chosen: list[tuple[int, list[int]]] = []

    def _choose(self, times: Any, draw: float) -> list[int]:
        self.chosen.append((len(times), numbers := super()._choose(times, draw)))
        return numbers


def _frame_count(file: bytes) -> int:
    with peers.load("av").open(io.BytesIO(file)) as container:
        return int(container.streams.video[0].frames)


def _needed(file: bytes, numbers: list[int]) -> int:
    with peers.load("av").open(io.BytesIO(file)) as container:
        packets = [(packet.pts, packet.size) for packet in container.demux() if packet.size]
    stamps, sizes = np.array(packets).T
    last = stamps.argsort()[numbers].max()
    return int(len(file) - sizes.sum() + sizes[numbers[0] // _GROUP * _GROUP : last + 1].sum())


def _archive(context: Context) -> Path:
    lengths, copies = (_SECONDS[:1] * _BATCH, 1) if context.smoke else (_SECONDS, 4)

    def write(path: Path) -> None:
        group = _group()
        with tarfile.open(path, "w") as archive:
            for number, file in enumerate([_looped(group, seconds) for seconds in lengths] * copies):
                info = tarfile.TarInfo(f"{number:03}.mp4")
                info.size = len(file)
                archive.addfile(info, io.BytesIO(file))

    return cached(context.data / f"video-{sum(lengths) * copies}" / "clips.tar", write)


def _group() -> bytes:
    """Encode one group of frames: a grainy scene that pans, at 1 Mbit/s."""
    av, rng, out = peers.load("av"), np.random.default_rng(0), io.BytesIO()
    coarse = peers.load("PIL.Image").fromarray(rng.integers(0, 240, (40, 90, 3), np.uint8))
    scene = np.asarray(coarse.resize((_WIDTH + 3 * _GROUP, _HEIGHT + _GROUP)))
    with av.open(out, "w", format="mp4") as container:
        stream = container.add_stream("h264", _FPS, {"x264-params": f"keyint={_GROUP}:scenecut=0"})
        coder = stream.codec_context
        coder.height, coder.width, coder.bit_rate = _HEIGHT, _WIDTH, 1_000_000
        for at in range(_GROUP):
            pixels = scene[at : at + _HEIGHT, 3 * at : 3 * at + _WIDTH]
            grain = rng.integers(0, 12, (_HEIGHT // 2, _WIDTH // 2, 1), np.uint8).repeat(2, 0).repeat(2, 1)
            container.mux(
                stream.encode(av.VideoFrame.from_ndarray(np.minimum(pixels, 243) + grain, format="rgb24"))
            )
        container.mux(stream.encode())
    return out.getvalue()


def _looped(group: bytes, seconds: int) -> bytes:
    """Repeat the group's packets, which takes no encoding."""
    av, out = peers.load("av"), io.BytesIO()
    with av.open(io.BytesIO(group)) as source, av.open(out, "w", format="mp4") as container:
        stream = container.add_stream_from_template(source.streams.video[0])
        packets = [packet for packet in source.demux() if packet.size]
        for loop, packet in itertools.product(range(seconds * _FPS // _GROUP), packets):
            copy, shift = av.Packet(bytes(packet)), loop * _GROUP * packet.duration
            copy.pts, copy.dts, copy.duration = packet.pts + shift, packet.dts + shift, packet.duration
            copy.time_base, copy.is_keyframe, copy.stream = packet.time_base, packet.is_keyframe, stream
            container.mux(copy)
    return out.getvalue()
