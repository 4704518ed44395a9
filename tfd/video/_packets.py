"""Finds the packets that a clip needs, and reads as little else as the container allows."""

from __future__ import annotations

import bisect
import io
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from tfd._read.tables.member import Member
from tfd._util.containers import box, parts
from tfd._util.media import all_packets, open_media
from tfd.video._clips import Clip

_ROUNDING = 1e-3  # Matroska's times are in milliseconds.
_REORDERED = 4  # About so many packets after a frame's are read, to be sure that none is shown before it.
_MOST_BOXES = 16
_KEYFRAME, _DISCARDED = 1, 2
_TRUNCATED = "the video is truncated"


class Run(NamedTuple):
    """Packets from a keyframe on, and the frames to keep: by time stamp or, if `counted`, by number."""

    packets: list[Any]
    wanted: list[int]
    counted: bool = False


def read_runs(file: Any, clip: Clip, draw: float, seeks: bool) -> tuple[Any, list[Run]]:
    """Return a video's codec, and what it must decode for a clip."""
    source = file if isinstance(file, Member) else io.BytesIO(file)
    if seeks and _fetch_index(source):
        # The index says all that is needed, so FFmpeg need not try some packets out.
        with open_media(source, "Decoding video", probesize="32", codec_whitelist="none") as container:
            stream = video_stream(container)
            if stream.frames and (runs := _from_index(source, container, stream, clip, draw)):
                return stream.codec_context, runs
    _fetch(source, 0, source.seek(0, io.SEEK_END))
    with open_media(source, "Decoding video") as container:
        stream = video_stream(container)
        return stream.codec_context, _from_all(container, stream, clip, draw, seeks)


def video_stream(container: Any) -> Any:
    """Return the first video stream that is not a cover picture."""
    for stream in container.streams.video:
        if not stream.disposition & type(stream.disposition).attached_pic:
            if stream.codec_context is None:
                raise ValueError("PyAV has no decoder for its codec")
            return stream
    raise ValueError("it has no video stream")


def _fetch(source: Any, start: int, stop: int) -> None:
    if isinstance(source, Member):
        source.fetch(start, stop)


def _fetch_index(source: Any) -> bool:
    """Fetch an MP4's index, or return False if the file has none."""
    for head, start, end in itertools.islice(parts(source, box), _MOST_BOXES):
        if head[4:8] == b"moov" and end <= source.seek(0, io.SEEK_END):
            _fetch(source, start, end + 64)
            return True
    return False


def _on_screen(stamps: list[int], first: int, clip: Clip, tick: float) -> list[int]:
    """Return the stamp of the frame that is shown at each time of a clip with `fps`."""
    times = (first + (step / (clip.fps or 1) + _ROUNDING) / tick for step in range(clip.frames))
    return [stamps[bisect.bisect_right(stamps, time) - 1] for time in times]


def _from_index(source: Any, container: Any, stream: Any, clip: Clip, draw: float) -> list[Run] | None:
    """Seek by an MP4's index, which is in the order of decoding. None if it cannot be relied on."""
    entries = [(entry.pos, entry.size, entry.timestamp, entry.flags) for entry in stream.index_entries]
    places, sizes, stamps, flags = np.array(entries, np.int64).reshape(-1, 4).T
    if (places + sizes > source.seek(0, io.SEEK_END)).any():
        raise ValueError(_TRUNCATED)
    shown, keys = np.flatnonzero(flags & _DISCARDED == 0), np.flatnonzero(flags & _KEYFRAME)
    is_in_order = (np.diff(places) > 0).all() and (np.diff(stamps) > 0).all()
    if not (is_in_order and len(shown) and flags[0] & _KEYFRAME):
        return None
    for other in container.streams:
        if other is not stream:
            other.discard = type(other.discard).all
    tick, ends = float(stream.time_base), np.append(stamps[keys[1:]], 1 << 60)
    span = ((clip.frames - 1) / clip.fps + _ROUNDING) / tick if clip.fps else 0

    def run(key: int, numbers: list[int]) -> Run | None:
        start, last = int(keys[key]), int(np.searchsorted(stamps, stamps[shown[numbers[-1]]] + span))
        last = min(last + _REORDERED, len(places) - 1)
        _fetch(source, int(places[start]), int(places[last] + sizes[last]))
        # FFmpeg seeks by the time of showing, which is later. Landing early costs only bytes.
        container.seek(int(ends[key]) - 1, stream=stream)
        ranks = [number - int(np.searchsorted(shown, start)) for number in numbers]
        packets: list[Any] = []
        seen: list[int] = []
        for packet in container.demux(stream):
            if packet.pos is not None and packet.pos < places[start] and not packets:
                continue
            if packet.pos != places[at := start + len(packets)] or packet.pts is None:
                return None
            packets.append(packet)
            if not packet.is_discard:
                bisect.insort(seen, packet.pts)
            # No frame is shown before it is decoded, so none of the later packets comes before this time.
            horizon = stamps[at + 1] if at + 1 < len(stamps) else math.inf
            if len(seen) > ranks[-1] and horizon > seen[ranks[-1]] + span:
                wanted = (
                    _on_screen(seen, seen[ranks[0]], clip, tick) if clip.fps else [seen[n] for n in ranks]
                )
                if wanted[0] < packets[0].pts:  # Shown before this keyframe, it needs the one before.
                    return run(key - 1, numbers) if key else None
                return Run(packets, wanted)
            if horizon == math.inf:
                break
        return None

    groups: list[tuple[int, list[int]]] = []
    for number in clip._choose(stamps[shown] * tick, draw):
        key = int(np.searchsorted(keys, shown[number], "right")) - 1
        if not groups or keys[key] > shown[groups[-1][1][-1]] + 2 * _REORDERED:
            groups.append((key, []))
        groups[-1][1].append(number)
    runs = [found for group in groups if (found := run(*group))]
    return runs if len(runs) == len(groups) else None


def _from_all(container: Any, stream: Any, clip: Clip, draw: float, seeks: bool) -> list[Run]:
    """Read every packet, for a container without an index of all its frames."""
    packets: list[Any] = []
    tick = float(stream.time_base)
    for packet in all_packets(container):
        if packet.size and packet.stream is stream and (packets or packet.is_keyframe):
            packets.append(packet)
    last_entry = stream.index_entries[-1:] if "mp4" in container.format.name else ()  # In fragments.
    is_short = any(last.pos + last.size > container.size for last in last_entry)
    if is_short or not packets or packets[-1].is_corrupt:
        raise ValueError(_TRUNCATED if packets else "its video stream has no frames")
    stamps = [packet.pts for packet in packets if not packet.is_discard]
    # AVI files and bare streams do not say when a frame is shown.
    if counted := None in stamps or len(set(stamps)) < len(stamps) or container.format.name == "avi":
        stamps, tick = list(range(len(stamps))), 1 / float(stream.guessed_rate or 25)
    else:
        stamps = sorted(stamp for stamp in stamps if stamp >= packets[0].pts)
    if not stamps:
        raise ValueError("its video stream shows no frames")
    wanted = [stamps[number] for number in clip._choose(np.array(stamps) * tick, draw)]
    wanted = _on_screen(stamps, wanted[0], clip, tick) if clip.fps else wanted
    if counted or not seeks:
        return [Run(packets, wanted, counted)]
    keys = [number for number, packet in enumerate(packets) if packet.is_keyframe]
    groups: dict[int, list[int]] = {}
    for stamp in wanted:
        key = bisect.bisect_right(keys, stamp, key=lambda number: packets[number].pts) - 1
        groups.setdefault(keys[key], []).append(stamp)
    return [Run(packets[start:], own) for start, own in groups.items()]
