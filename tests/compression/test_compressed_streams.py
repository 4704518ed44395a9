"""Compressed files in order: members, damage, pipes and limits, under each decoder."""

import gzip
import os
import random
import struct
import sys
import threading
import tracemalloc
import zlib

import pytest

import tfd
from tests.support import frame, masked_crc
from tests.support.compression import COMPRESS, framed, texts
from tfd._compression import deflate
from tfd._formats import TFRECORD
from tfd._formats.sniff import Kind, open_window, sniff, window_over
from tfd._storage.local import local
from tfd._storage.store import File


@pytest.fixture(params=[*COMPRESS, "gzip without isal", "zlib without isal"])
def name(request, monkeypatch):
    if "without" in request.param:
        monkeypatch.setattr(deflate, "_isal", lambda: None)
    return request.param.split()[0]


def saved(tmp_path, data):
    (tmp_path / "a.tfrecord").write_bytes(data)
    return tmp_path / "a.tfrecord"


def until_error(path):
    records = []
    with pytest.raises(tfd.CorruptDataError) as caught:
        for record in tfd.read_records(path):
            records.append(record)
    assert caught.value.path == str(path)
    return records, str(caught.value)


class Trickle(File):
    """A pipe that gives a few bytes at a time."""

    path, size = "pipe", None

    def __init__(self, data, seed):
        self.data, self.rng = data, random.Random(seed)

    def read_into(self, buffer, offset):
        piece = self.data[offset : offset + min(len(buffer), self.rng.choice([1, 1, 2, 3, 7, 50]))]
        buffer[: len(piece)] = piece
        return len(piece)

    def close(self):
        pass


def drain(window):
    content = bytearray()
    while window.need(1):
        content += window.data
        window.advance(len(window.data))
    return bytes(content)


def test_told_by_content(tmp_path, name):
    records = texts(700)
    path = saved(tmp_path, COMPRESS[name](framed(records)))
    assert sniff(local(path)) == Kind(TFRECORD, name)
    assert list(tfd.read_records(path)) == records


def test_members_with_padding_and_empty_ones(tmp_path, name):
    records, compress = texts(50), COMPRESS[name]
    data = framed(records)
    members = [b"", data[:5], b"", data[5:30001], data[30001:], b""]
    path = saved(tmp_path, (bytes(4).join(map(compress, members))) + bytes(300_000))
    assert list(tfd.read_records(path)) == records


def test_empty(tmp_path, name):
    path = saved(tmp_path, COMPRESS[name](b""))
    assert sniff(local(path)) == Kind(None, name, empty=True)
    assert list(tfd.read_records(path)) == []


@pytest.mark.parametrize("seed", range(4))
def test_input_split_anywhere(name, seed):
    parts = [framed(texts(3, 300, seed + part)) for part in range(12)]
    window = window_over(Trickle(b"".join(map(COMPRESS[name], parts)), seed), TFRECORD)
    assert (drain(window), window.failure, window.stream.compression) == (b"".join(parts), None, name)


@pytest.mark.parametrize("seed", range(8))
def test_gzip_headers_with_every_field_split_anywhere(seed):
    def member(data):
        header = b"\x1f\x8b\x08\x1e" + bytes(6) + b"\x06\x00BC\x02\x00ab" + b"name\0" + b"comment\0"
        return header + struct.pack("<H", zlib.crc32(header) & 0xFFFF) + gzip.compress(data)[10:]

    parts = [framed(texts(3, 300, part)) for part in range(12)]
    window = window_over(Trickle(b"".join(map(member, parts)), seed), TFRECORD)
    assert (drain(window), window.failure) == (b"".join(parts), None)


def test_skippable_zstd_frames(tmp_path):
    skippable = struct.pack("<II", 0x184D2A50, 4) + b"size"
    data = skippable + COMPRESS["zstd"](frame(b"a")) + skippable + COMPRESS["zstd"](frame(b"b")) + skippable
    assert list(tfd.read_records(saved(tmp_path, data))) == [b"a", b"b"]


def test_every_cut_is_an_error(tmp_path, name):
    records = texts(4, 20)
    data = COMPRESS[name](framed(records))
    for size in range(1, len(data)):
        try:
            got, _ = until_error(saved(tmp_path, data[:size]))
        except tfd.InputError:
            assert size < 10  # Too little of the magic number to tell from text.
        else:
            assert got == records[: len(got)]
    assert got == records


@pytest.mark.parametrize("fault", ["trailer", "junk", "cut"])
def test_records_before_a_bad_end_are_delivered(tmp_path, name, fault):
    records = texts(300)
    data = COMPRESS[name](framed(records))
    data = {
        "trailer": data[:-2] + bytes([data[-2] ^ 1]) + data[-1:],
        "junk": data + b"junk",
        "cut": data[:-1],
    }
    path = saved(tmp_path, data[fault])
    got, message = until_error(path)
    assert got == records
    assert {"trailer": "damaged", "junk": f"not {name} data", "cut": "truncated"}[fault] in message
    with pytest.warns(tfd.errors.DataWarning):
        reader = tfd.read_records(path, on_corrupt="skip")
        assert (list(reader), reader.skipped.records) == (records, 1)


def test_a_cut_inside_a_record_counts_once(tmp_path, name):
    records = texts(300)
    data = COMPRESS[name](framed(records))
    reader = tfd.read_records(saved(tmp_path, data[: len(data) // 2]), on_corrupt="skip")
    with pytest.warns(tfd.errors.DataWarning, match=f"{name} data is truncated"):
        got = list(reader)
    assert len(got) > 50 and got == records[: len(got)] and reader.skipped.records == 1


def test_skip_reports_a_failure(tmp_path, name):
    data = framed(texts(100))
    with open_window(local(saved(tmp_path, COMPRESS[name](data)[:-1])), TFRECORD) as window:
        assert not window.skip(len(data) + 1)
        assert window.failure.offset == window.offset == len(data)


def test_a_named_pipe(tmp_path, name):
    records, path = texts(200), tmp_path / "pipe"
    os.mkfifo(path)
    writer = threading.Thread(target=path.write_bytes, args=[COMPRESS[name](framed(records))])
    writer.start()
    assert list(tfd.read_records(path)) == records
    writer.join()


def test_output_is_bounded(tmp_path, name):
    path = saved(tmp_path, COMPRESS[name](frame(bytes(1 << 16)) * 400))
    tracemalloc.start()
    try:
        assert sum(1 for _ in tfd.read_records(path)) == 400
        assert tracemalloc.get_traced_memory()[1] < 12 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("length", "message"), [(1 << 40, "limit of 4 GiB"), (3 << 30, "truncated")])
def test_a_false_length_allocates_little(tmp_path, length, message):
    header = struct.pack("<Q", length)
    path = saved(tmp_path, gzip.compress(header + struct.pack("<I", masked_crc(header)) + bytes(4 << 20)))
    tracemalloc.start()
    try:
        assert message in until_error(path)[1]
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()


def test_forced_compression(tmp_path):
    path = str(
        saved(tmp_path, gzip.compress(frame(b"a"), mtime=0))
    )  # Some times read as a Hadoop block's size.
    with open_window(local(path), TFRECORD, "gzip") as window:
        assert drain(window) == frame(b"a")
    for wrong in (None, "zlib", "lz4"):
        with pytest.raises(tfd.InputError, match="compress"):
            open_window(local(path), TFRECORD, wrong)


@pytest.mark.parametrize(
    "data", [gzip.compress(b"just some words\n"), b"x^2 is just some words\n"], ids=["gzip", "like zlib"]
)
def test_text_is_refused(tmp_path, data):
    with pytest.raises(tfd.InputError, match="plain text"):
        list(tfd.read_records(saved(tmp_path, data)))


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    path = saved(tmp_path, COMPRESS["zstd"](frame(b"a")))
    monkeypatch.setitem(sys.modules, "zstandard", None)
    with pytest.raises(ImportError, match="pip install 'zstandard>="):
        list(tfd.read_records(path))
