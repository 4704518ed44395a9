"""One function for each parser. It takes any bytes, and raises only if the parser is at fault.

Native code gets its input in a heap buffer of exactly the right size, where a sanitizer sees a read one
byte past the end. Checksums are mended, or the fuzzer would never get behind them.
"""

import atexit
import contextlib
import ctypes
import functools
import io
import mmap
import os
import struct
import tempfile
from types import SimpleNamespace

import numpy as np
from google.protobuf.message import DecodeError

import tfd
from fuzz.buffers import ROOM, exact
from fuzz.media import audio, headers, jpeg, memory_file, png, video
from tfd import _core
from tfd._compression import hadoop as hadoop_format
from tfd._features.arrays import from_npy
from tfd._features.ragged import offsets_of
from tfd._formats.tar.listing import KEY_RULES
from tfd._formats.tar.walk import list_archive, read_members
from tfd._formats.tfrecord import read_chunks
from tfd._index.container import ForeignFile
from tfd._index.layout import SAMPLE_SECTIONS, Index
from tfd._storage.window import Stream, Window
from tfd.pb2 import SequenceExample
from tfd.wds import tenbin as ten_format

_PROCESS = ctypes.CDLL(None)


class _Dribble(Stream):
    """Gives a few bytes at a time, so that buffers end everywhere."""

    def __init__(self, data, step):
        self.path, self._data, self._step = "input", data, step

    def read_into(self, buffer):
        part = self._data[self.consumed : self.consumed + min(len(buffer), self._step)]
        buffer[: len(part)] = part
        self.consumed += len(part)
        return len(part)


class _SmallWindow(Window):
    """A sanitizer takes longer over each buffer of a megabyte than the parsers over all their work."""

    def __init__(self, data, step):
        super().__init__(_Dribble(data, step))

    def need(self, size, ahead=0):
        return super().need(min(size, ROOM), 0) and size <= ROOM


@functools.cache
def _scratch():
    """It has no name, since libFuzzer exits without cleaning up."""
    file = tempfile.TemporaryFile(dir="/dev/shm" if os.path.isdir("/dev/shm") else None)  # noqa: SIM115
    atexit.register(file.close)
    return file


def _file_of(data):
    file = _scratch()
    file.truncate(len(data))
    os.pwrite(file.fileno(), data, 0)
    return file


def _mend_frames(data):
    """A checksum of zero is replaced by the right one."""
    data, at = bytearray(data), 0
    while at + 12 <= len(data):
        length, stated = struct.unpack_from("<QI", data, at)
        struct.pack_into("<I", data, at + 8, stated or _core.masked_crc32c(data[at : at + 8]))
        end = at + 12 + length
        if end + 4 <= len(data) and not any(data[end : end + 4]):
            struct.pack_into("<I", data, end, _core.masked_crc32c(data[at + 12 : end]))
        at = end + 4
    return bytes(data)


def framing(data):
    data = _mend_frames(data)
    held = exact(data)
    spans, stop, _, _ = _core.split_frames(held)
    _core.find_frame(held)
    _core.find_frame_end(held, True)
    _core.index_frames(held, spans, 0, b"key")
    frames = _core.FrameBuffer()
    for record in _core.copy_spans(held, spans):
        frames.add(record)
    assert frames.take() == data[:stop]
    skipped = len(data) % 2 * (len(data) % 17)
    got, found = _core.read_frames(_file_of(data).fileno(), skipped, exact(data[skipped:]).data, True)
    assert got == len(data[skipped:])
    if stop and not skipped:
        assert (found[0], found[2]) == (0, stop)
    if found:
        again, size, _, _ = _core.split_frames(data[skipped + found[0] :])
        assert (again.tolist(), size) == (found[1].tolist(), found[2])
    damage = []
    chunks = list(read_chunks(_SmallWindow(data, len(data) % 61 + 1), damage.append))
    assert sum(len(chunk.data) for chunk in chunks) + sum(place.size for place in damage) == len(data)


_CONTEXT = {
    "a": tfd.FixedLenFeature([2], "int64", [1, 2]),
    "b": tfd.VarLenFeature("float32"),
    "key": tfd.FixedLenFeature([], "string", b""),
    "c": tfd.RaggedFeature("string", partitions=[tfd.RaggedFeature.RowLengths("a")]),
}
_LISTS = {
    "a": tfd.FixedLenSequenceFeature([], "int64", allow_missing=True),
    "b": tfd.RaggedFeature("float32", partitions=[tfd.RaggedFeature.RowSplits("a")]),
}
_COLUMNS = [
    (b"key", False, "bytes", 1, True, (b"",), True),
    (b"a", False, "int64", -1, False, None, True),
    (b"b", False, "float", -1, False, None, True),
    (b"c", False, "bytes", -1, False, None, True),
]
_KERNEL = _core.Parser(_COLUMNS)
_PREPARED = _core.Prepared(_KERNEL, ("key", "a", "b", "c"), ((), None, None, None), tfd.Ragged)


def _as_protobuf_sees(feature):
    kind = feature.WhichOneof("kind")
    return kind and kind.removesuffix("_list"), list(getattr(feature, kind).value) if kind else []


def _last_row(records):
    parsed = _KERNEL.parse([_core.Batch([exact(record) for record in records])])[0]
    if parsed.failure:
        return None if parsed.failure[1] < len(records) - 1 else parsed.failure[0]
    for column in range(len(_COLUMNS)):
        missing = parsed.take_missing(column)
        assert missing is None or len(missing) == len(records)
    columns = [parsed.take(column, "bytes")[:2] for column in range(len(_COLUMNS))]
    return repr([values[-1 if ends is None else ends[-2] :].tolist() for values, ends in columns])


def _check_remembered_shapes(data):
    """After two equal records, one that differs in a byte must parse as it does alone."""
    choice = _core.crc32c(data)
    changed = bytearray(data)
    changed[choice % len(data)] ^= 1 << (choice >> 29)
    for model, record in ((data, changed), (changed, data)):
        assert _last_row([model, model, record]) in (None, _last_row([record]))


def _quick_samples(data):
    """The kernel's direct paths to a sample, through an index of this one record."""
    frames = _core.FrameBuffer()
    frames.add(data)
    row = np.array([(0, len(data), _core.masked_crc32c(data), 0, 0)], _core.ROW)
    table = _core.KeyTable(
        _core.IndexMap(_file_of(row.tobytes() + bytes(8)).fileno(), 32), (0, 24), (0, 0), (24, 8)
    )
    records = _core.Records(table, _core.Shards([None], False, 1, _Shard(bytes(frames.take()))), True)
    _PREPARED.columns(_core.Batch([exact(data)] * 2), False)
    _PREPARED.sample_of(exact(data), False)
    several = _core.gather_several([SimpleNamespace(reader=records)] * 2, np.arange(2), np.zeros(2, np.int64))
    assert several is None or several.payloads(True).tolist() == [data, data]
    return [records.sample_at(0, spec, True) for spec in (None, _PREPARED)]


def example(data):
    held = exact(data)
    whole, _ = _quick_samples(data)
    if data:
        _check_remembered_shapes(data)
    for context, lists in [*(({n: s}, None) for n, s in _CONTEXT.items()), (None, _LISTS)]:
        with contextlib.suppress(tfd.SchemaError):
            tfd.parse_sequence_example([held, held], context, lists)
    for lists in (False, True):
        with contextlib.suppress(_core.MalformedMessage):
            _core.survey(_core.Batch([held]), lists)
    for name, kind in ((b"a", "int64"), (b"b", "float"), (b"c", "bytes")):
        with contextlib.suppress(ValueError):
            _core.locate_frames(data, name, kind, np.arange(3))
    try:
        ours = _core.example_features(held), _core.example_feature_lists(held)
    except _core.MalformedMessage:
        ours = None
    try:
        message = SequenceExample.FromString(data)
    except DecodeError:
        return
    features = {name: _as_protobuf_sees(feature) for name, feature in message.context.feature.items()}
    steps = message.feature_lists.feature_list
    lists = {name: [_as_protobuf_sees(step) for step in steps[name].feature] for name in steps}
    # Compared as text, since NaN is not equal to itself.
    assert ours is not None
    for name, values in (whole or {}).items():
        assert repr(values if isinstance(values, list) else values.tolist()) == repr(features[name][1])
    assert repr([sorted(part.items()) for part in ours]) == repr(
        [sorted(features.items()), sorted(lists.items())]
    )


def pieces(data):
    """However a feature's values are divided, the pieces lie end to end in the record, with their CRCs."""
    for name, kind in ((b"a", "int64"), (b"b", "float"), (b"c", "bytes")):
        count = len(data) % 5
        with contextlib.suppress(_core.MalformedMessage, KeyError):
            count = len(_core.example_features(data)[name.decode()][1])
        bounds = np.r_[: count : len(data) % 7 + 1, count]
        try:
            found = _core.locate_frames(data, name, kind, bounds)
        except ValueError:
            continue
        assert len(found) == len(bounds) - 1
        assert np.array_equal((found["offset"] + found["size"])[:-1], found["offset"][1:])
        for offset, size, crc in found.tolist():
            assert offset + size <= len(data) and _core.crc32c(data[offset : offset + size]) == crc


def ranges(data):
    """The bytes are a file, and also pairs of an offset and a size to read from it."""
    pairs = np.frombuffer(data, np.uint8, len(data) // 2 * 2).reshape(-1, 2)
    extents = np.zeros(len(pairs), _core.EXTENT)
    extents["offset"], extents["size"] = pairs.T
    index = _core.IndexMap(_file_of(bytes(32)).fileno(), 32)
    table, spans = _core.KeyTable(index, (0, 24), (0, 0), (24, 8)), [(0, 0), (24, 8)] * 2
    samples = _core.Samples(table, _core.Shards([None], False, 1, _Shard(data)), *spans)
    joined, whole = samples.read_extents(extents)
    parts = [data[offset : offset + size] for offset, size in pairs.tolist()]
    is_whole = [len(part) == size for part, size in zip(parts, pairs[:, 1], strict=True)]
    assert whole == [*is_whole, False].index(False)
    assert joined.tobytes().startswith(b"".join(parts[:whole]))


def _mend_headers(data):
    """A header whose checksum field starts with "!" gets the right one."""
    data = bytearray(data)
    for at in range(0, len(data) - 511, 512):
        if data[at + 148] == ord("!"):
            data[at + 148 : at + 156] = b" " * 8
            data[at + 148 : at + 155] = b"%06o\0" % sum(data[at : at + 512])
    return bytes(data)


def tar(data):
    data = _mend_headers(data)
    members, text, *_ = _core.TarScanner().scan(exact(data), 0)
    for first_dot in (False, True):
        _core.group_members(exact(members.tobytes()), text, first_dot, np.zeros(len(members), np.uint8))
    for header, _, stored, header_size, *_ in members.tolist():
        with contextlib.suppress(ValueError):
            _core.expand_sparse(exact(data[header : header + header_size + stored]), ROOM)
    damage, step = [], len(data) % 701 + 300
    listing = list_archive(_SmallWindow(data, step), damage.append)
    for rule in KEY_RULES:
        assert all(fields for _, fields in listing.samples(rule))
    if listing.members["size"].max(initial=0) <= ROOM:
        assert len(list(read_members(_SmallWindow(data, step), damage.append))) <= len(listing.members)


class _Shard:
    """Stands for every data file of the fuzzed index."""

    def __init__(self, data=bytes(range(256)) * 16):
        self.data = data

    def read(self, file, offset, size, counter=None):
        return self.data[offset : offset + size]

    def read_many(self, extents, counter):
        return _core.Prefetched(extents[:0], np.zeros(0, np.int64), np.zeros(0, np.int64))


@contextlib.contextmanager
def _poisoned_end(container):
    """AddressSanitizer does not watch mappings, so it is told where this one's content ends."""
    if not hasattr(_PROCESS, "__asan_poison_memory_region"):
        yield
        return
    end = ctypes.c_void_p(np.frombuffer(container.map, np.uint8).ctypes.data + container.size)
    rest = ctypes.c_size_t(-container.size % mmap.PAGESIZE)
    _PROCESS["__asan_poison_memory_region"](end, rest)
    try:
        yield
    finally:
        _PROCESS["__asan_unpoison_memory_region"](end, rest)


def _use_index(index, prefix):
    table, shards = index.key_table(prefix), _core.Shards([None] * len(index.shards), False, 1, _Shard())
    samples = _core.Samples(table, shards, *(index.span(prefix + name) for name in SAMPLE_SECTIONS))
    records, positions = _core.Records(table, shards, True), np.arange(2)
    frames = _core.Frames(index.map, index.span(prefix + "slots"), 1)
    for use in (
        lambda: [table.find(key) for key in [*table.distinct_keys(0, 100), "absent"]],
        lambda: table.keys(positions),
        lambda: table.find_all(["ant", "absent"] * 10),
        lambda: samples.sample_at(0, {"txt": [b"txt"]}),
        lambda: records.feature("ant", "key"),
        lambda: records.gather(positions),
        lambda: _core.gather_several([SimpleNamespace(reader=records)], positions & 0, positions),
        lambda: frames.read(records, positions, positions, 0, None, True),
        lambda: samples.places(1),
        lambda: samples.sample_at(0),
        lambda: samples.gather(positions, None, False),
        lambda: samples.extents(positions, positions, [[b"txt"]]),
        lambda: samples.read_extents(samples.extents(positions, positions, [[b"png"]])),
        lambda: frames.read(records, positions, positions, 0, "int64", True),
        lambda: index.part(0),
    ):
        with contextlib.suppress(
            _core.IndexFault, _core.ReadFault, _core.NotAnExample, IndexError, MemoryError
        ):
            use()


def index(data):
    """`data` is an index's body."""
    body = bytearray(data.ljust(64, b"\0"))
    struct.pack_into("<Q", body, 24, len(body))
    file = _file_of(body + _core.block_checksums(body).tobytes() + b"TFDINDEX")
    with contextlib.suppress(_core.IndexFault, ForeignFile):
        opened = Index(f"/dev/fd/{file.fileno()}")
        with _poisoned_end(opened):
            for prefix in {"", "first_dot/"} & {name[:-4] for name in opened.sections}:
                _use_index(opened, prefix)


def ten(data):
    try:
        arrays = ten_format.decode_buffer(exact(data).data)
    except ValueError:
        return
    again = ten_format.decode_buffer(ten_format.encode_buffer(arrays))
    assert [(a.dtype, a.shape, a.tobytes()) for a in arrays] == [
        (a.dtype, a.shape, a.tobytes()) for a in again
    ]


def tensor(data):
    try:
        array = tfd.io.parse_tensor(data)
    except (tfd.SchemaError, ImportError, MemoryError):  # The sanitizer allows less memory than tfd does.
        return
    if np.size(array) <= ROOM:
        serialized = tfd.io.serialize_tensor(array)
        assert tfd.io.serialize_tensor(tfd.io.parse_tensor(serialized)) == serialized


def stored_array(data):
    """Whatever the kernel takes for a tensor, the protobuf library reads as the same array."""
    for shape in ([], [-1], [2, -1], [-1, 2], [2, 2]):
        unit = 2 * abs(int(np.prod(shape)))
        batch, sizes = _core.Batch([exact(data)]), np.array(shape, np.int64)
        if raw := _core.join_arrays(batch, 0, sizes, unit):
            assert raw[0].tobytes() == data and raw[1][1] * unit == len(data)
        if joined := _core.join_arrays(batch, 19, sizes, unit):
            array = tfd.io.parse_tensor(data, "float16")
            assert array.shape == tuple(joined[1][1] if size < 0 else size for size in shape)
            assert array.tobytes() == joined[0].tobytes()


def npy(data):
    try:
        array = from_npy(data)
    except ValueError:
        return
    assert np.load(io.BytesIO(data)).tobytes() == array.tobytes()


def hadoop(data):
    for name in ("snappy", "lz4"):
        decoder, rest, out = (
            hadoop_format.start(name, memoryview(data), True),
            memoryview(data),
            bytearray(99),
        )
        for _ in range(ROOM // len(out)):
            used, made = decoder.decode(rest[:61], memoryview(out), -1)
            assert 0 <= used <= min(61, len(rest)) and made <= len(out)
            rest = rest[used:]
            if decoder.ended or decoder.error or not used + made:
                break


def packing(data):
    """The bytes are a row's length and the documents' sizes. They are also read as a damaged plan."""
    length, sizes = sum(data[:1]) + 1, np.frombuffer(data, np.uint8)[1:].astype(np.int64)
    offsets, documents = offsets_of(sizes), np.arange(len(sizes))
    tokens = np.arange(1, offsets[-1] + 1, dtype=np.int32)
    segments, ends = _core.pack_whole(documents, sizes, length, 3 * length)

    def fill(segments):
        owners = segments["document"].copy()
        return _core.fill_rows(segments, np.append(0, ends), length, tokens, offsets, owners, bytes(4), b"")

    rows = fill(segments)[0].view(np.int32)
    assert np.array_equal(np.sort(rows[rows > 0]), tokens)
    segments.view(np.uint8)[:: len(data) % 13 + 3] ^= length & 0xFF
    with contextlib.suppress(ValueError):
        fill(segments)


TARGETS = {
    target.__name__: target
    for target in (
        framing, example, tar, index, ten, tensor, stored_array, npy, jpeg, png, hadoop, packing,
        pieces, ranges, memory_file, audio, video, headers,
    )
}  # fmt: skip
