"""The targets for images, audio and video. The codecs are other projects', and are not instrumented."""

import io
import struct
import zlib
from contextlib import suppress
from ctypes import CFUNCTYPE, c_int, c_int64, c_void_p

import av
import numpy as np

from fuzz.buffers import ROOM, exact
from tfd import _core
from tfd._util.probing import HEADERS, read_headers
from tfd._util.recording import Recording, measure
from tfd.image import _jpeg, _pillow
from tfd.video import EvenFrames, RandomClip
from tfd.video._packets import read_runs


def jpeg(data):
    header = _jpeg.read_header(exact(data))
    if header and header.height * header.width <= ROOM:
        pixels = _jpeg.decode_jpeg(*_jpeg.top_of(data, header, 1, 1))
        assert pixels is None or pixels.shape[1:] == (header.width, 3)


def _mend_chunks(data):
    """A checksum of zero is replaced by the right one."""
    data, at = bytearray(data), 8
    while (end := at + 8 + int.from_bytes(data[at : at + 4], "big")) + 4 <= len(data):
        if not any(data[end : end + 4]):
            struct.pack_into(">I", data, end, zlib.crc32(data[at + 4 : end]))
        at = end + 4
    return bytes(data)


def png(data):
    data = _mend_chunks(data)
    header = _pillow.read_png(exact(data))
    if header and header.height * header.width <= ROOM:
        pixels = _pillow.decode_png(header)
        assert pixels is None or pixels.tobytes() == _pillow.open_image(data).tobytes()


def memory_file(data):
    """The bytes are a file, and also the seeks and reads that libsndfile asks of it."""
    size, seek, read, _, tell = _core.memory_file_callbacks()
    size, tell = (CFUNCTYPE(c_int64, c_void_p)(address) for address in (size, tell))
    seek = CFUNCTYPE(c_int64, c_int64, c_int, c_void_p)(seek)
    read = CFUNCTYPE(c_int64, c_void_p, c_int64, c_void_p)(read)
    held, at = exact(data), 0
    state = np.array([held.ctypes.data, len(data), 0], np.int64)
    file = state.ctypes.data
    for whence, offset, count in struct.iter_unpack("<Bqb", data[: len(data) // 10 * 10]):
        goal = (0, at, len(data))[whence % 3] + offset
        goal = goal if 0 <= goal < 1 << 63 else -1
        assert seek(offset, whence % 3, file) == goal
        at, out = at if goal < 0 else goal, np.empty(max(count, 0), np.uint8)
        got = read(out.ctypes.data, count, file)
        assert got >= 0 and out[:got].tobytes() == data[at : at + len(out)]
        at += got
        assert (tell(file), size(file)) == (at, len(data))


def audio(data):
    """If a file decodes, its header tells the same length, rate and channels."""
    try:
        recording = Recording(data, ROOM)
        samples = recording.read(0, recording.frames)
    except ValueError:
        return
    assert samples.shape == (recording.frames, recording.channels)
    assert measure(io.BytesIO(data)) == (recording.frames, recording.rate, recording.channels)


def video(data):
    """The packets of a clip are found for all of its frames, or the file is refused."""
    for clip, seeks in (EvenFrames(3), True), (RandomClip(3, fps=8), True), (RandomClip(3, stride=2), False):
        with suppress(ValueError, MemoryError, av.FFmpegError):
            _, runs = read_runs(data, clip, 0.5, seeks)
            assert sum(len(run.wanted) for run in runs) == 3 and all(run.packets for run in runs)


def headers(data):
    """A header has the same value, whatever else is wanted."""
    with suppress(MemoryError):
        found, one = read_headers(io.BytesIO(data), HEADERS), list(HEADERS)[len(data) % len(HEADERS)]
        assert read_headers(io.BytesIO(data), [one]).get(one) == found.get(one)
