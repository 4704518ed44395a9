"""Compressions by name in every writer, Hadoop's blocks in every reader, and those that are only named."""

import bz2
import contextvars
import random
import struct
import sys
import threading
import zlib

import cramjam
import pyarrow as pa
import pytest

import tfd
from tests.support import example, frame
from tests.support.tar import END, members, sample
from tfd import wds
from tfd._compression.codecs import CODECS
from tfd._formats import TAR, TFRECORD
from tfd._formats.sniff import Kind, open_window, sniff
from tfd._storage.local import local
from tfd._util.cancel import Cancelled, cancellation

RECORDS = [random.Random(i).randbytes(i % 700).hex().encode() for i in range(900)]
FRAMED = b"".join(map(frame, RECORDS))
NAMED = {
    "gzip": ["a.tar.gzip", "a.TGZ"],
    "zlib": ["a.tar.zz", "a.deflate"],
    "bzip2": ["a.tbz", "a.tbz2", "a.tar.bzip2"],
    "xz": ["a.txz"],
    "zstd": ["a.tfrecord.zstd", "a.zst", "a.tzst"],
}


def store(path, data):
    path.write_bytes(data)
    return path


def hadoop(name, data, block=50_000, chunk=50_000):
    """Blocks as Hadoop's BlockCompressorStream writes them, compressed by another library than tfd's."""
    codec, out = pa.Codec({"snappy": "snappy", "lz4": "lz4_raw"}[name]), []
    for start in range(0, len(data), block):
        content = data[start : start + block]
        out.append(struct.pack(">I", len(content)))
        for at in range(0, len(content), chunk):
            packed = codec.compress(content[at : at + chunk], asbytes=True)
            out += [struct.pack(">I", len(packed)), packed]
    return b"".join(out) or bytes(4)


@pytest.fixture(params=["snappy", "lz4"])
def name(request):
    return request.param


@pytest.mark.parametrize(("codec", "file"), [(codec, file) for codec in NAMED for file in NAMED[codec]])
def test_every_writer_compresses_as_named(tmp_path, codec, file):
    path = tmp_path / file
    with tfd.TFRecordWriter(path) as writer:
        writer.write(b"one")
    assert sniff(local(path)) == Kind(TFRECORD, codec)
    with wds.TarWriter(path) as writer:
        writer.write({"__key__": "a", "txt": "one"})
    assert sniff(local(path)) == Kind(TAR, codec)
    tfd.repair(store(tmp_path / "b.tfrecord", FRAMED[:50_000]), path, overwrite=True)
    assert sniff(local(path)) == Kind(TFRECORD, codec)


@pytest.mark.parametrize("spelling", ["BZIP2", "xz", "Zstd"])
def test_a_flush_makes_the_records_so_far_readable(tmp_path, spelling):
    path = tmp_path / "a.tfrecord"
    with tfd.TFRecordWriter(path, compression=spelling, atomic=False) as writer:
        writer.write(b"one")
        writer.flush()
        assert list(tfd.read_records(path)) == [b"one"]
        writer.write(b"two" * 400_000)
    assert list(tfd.read_records(path)) == [b"one", b"two" * 400_000]


def test_upper_case_names_a_compression(tmp_path):
    with wds.TarWriter(tmp_path / "a.tar", compress="GZIP") as writer:
        writer.write({"__key__": "a", "txt": "one"})
    with open_window(local(tmp_path / "a.tar"), TAR, "GZIP") as window:
        assert window.stream.compression == "gzip"
    path = store(tmp_path / "a.tfrecord", zlib.compress(frame(example(n=7))))
    batches = tfd.read_tfrecords(path, features=tfd.infer_features(path), batch_size=1, compression="ZLIB")
    assert [batch["n"].ravel().tolist() for batch in batches] == [[7]]


@pytest.mark.parametrize("suffix", ["snappy", "lz4", "br", "lzo"])
@pytest.mark.parametrize("writer", [tfd.TFRecordWriter, wds.TarWriter])
def test_a_suffix_that_cannot_be_written_is_refused(tmp_path, writer, suffix):
    with pytest.raises(tfd.InputError, match="cannot write"):
        writer(tmp_path / f"a.{suffix}")
    assert not list(tmp_path.iterdir())


def test_a_command_that_compresses_gets_plain_bytes(tmp_path):
    with wds.TarWriter(f"pipe:gzip > {tmp_path}/a.tar.gzip") as writer:
        writer.write({"__key__": "a", "txt": "one"})
    assert sniff(local(tmp_path / "a.tar.gzip")) == Kind(TAR, "gzip")


@pytest.mark.parametrize(("block", "chunk"), [(12, 12), (50_000, 50_000), (300_000, 70_000)])
def test_hadoop_blocks_in_order_and_by_position(tmp_path, name, block, chunk):
    records = RECORDS[:40] if block == 12 else RECORDS
    data = hadoop(name, b"".join(map(frame, records)), block, chunk)
    path = store(tmp_path / f"part-1.tfrecord.{name}", bytes(4) + data + bytes(4))
    assert list(tfd.read_records(path)) == records
    dataset, order = tfd.Dataset(path), random.Random(0).sample(range(len(records)), 40)
    assert [dataset.raw(i) for i in order] == [records[i] for i in order]
    assert tfd.verify(path).records == len(records)


def test_hadoop_blocks_are_told_by_content(tmp_path, name):
    assert list(tfd.read_records(store(tmp_path / "part-00000", hadoop(name, FRAMED)))) == RECORDS
    path = store(tmp_path / "a.tar", hadoop(name, members("0.a", "1.a") + END))
    assert tfd.Dataset(path)[1] == sample("1", "a")


def test_an_empty_hadoop_part(tmp_path, name):
    path = store(tmp_path / f"a.tfrecord.{name}", hadoop(name, b""))
    assert list(tfd.read_records(path)) == [] and len(tfd.Dataset(path)) == 0


def test_hadoop_deflate(tmp_path):
    path = store(tmp_path / "part-1.tfrecord.deflate", zlib.compress(FRAMED))
    assert tfd.Dataset(path).raw(800) == RECORDS[800]


def test_damaged_hadoop_blocks_never_give_wrong_or_fewer_records(tmp_path, name):
    records = RECORDS[:9]
    data = hadoop(name, b"".join(map(frame, records)), 101, 60)
    flipped = [data[:at] + bytes([data[at] ^ 0x55]) + data[at + 1 :] for at in range(len(data))]
    for damaged in flipped + [data[:at] for at in range(5, len(data))]:
        found = []
        try:
            found.extend(tfd.read_records(store(tmp_path / f"a.tfrecord.{name}", damaged)))
        except tfd.Error:
            assert found == records[: len(found)]
        else:
            assert found == records


def test_hadoop_blocks_name_the_package_that_they_need(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cramjam", None)
    with pytest.raises(ImportError, match="pip install 'cramjam>="):
        list(tfd.read_records(store(tmp_path / "a.tfrecord.snappy", hadoop("snappy", FRAMED))))


@pytest.mark.parametrize(
    ("suffix", "compress", "called"),
    [
        (".lz4", cramjam.lz4.compress, "lz4 frame format"),
        ("", cramjam.snappy.compress, "snappy frame format"),
        (".snappy", cramjam.snappy.compress_raw, "not in Hadoop's block format"),
        (".br", cramjam.brotli.compress, "brotli"),
        ("", lambda data: b"\x89LZO\0\r\n\x1a\n" + data, "LZO"),
        (".lzo_deflate", lambda data: struct.pack(">II", len(data), 300) + bytes(range(100)) * 3, "LZO"),
    ],
)
def test_a_compression_that_is_not_read_is_named(tmp_path, suffix, compress, called):
    path = store(tmp_path / f"a.tfrecord{suffix}", bytes(compress(FRAMED[:9000])))
    for read in (tfd.Dataset, lambda p: list(tfd.read_records(p)), lambda p: tfd.repair(p, tmp_path / "b")):
        with pytest.raises(tfd.InputError, match=called) as caught:
            read(path)
        assert "repair" not in str(caught.value)


@pytest.mark.parametrize("compress", [bz2.compress, bytes])
def test_a_long_read_stops_when_its_task_is_cancelled(tmp_path, compress):
    path, token = store(tmp_path / "a", compress(frame(bytes(3 << 20)))), threading.Event()

    def task():
        cancellation.set(token)
        with open_window(local(path), TFRECORD) as window:
            token.set()
            with pytest.raises(Cancelled):
                window.need(3 << 20)
            if compress is not bytes:
                with pytest.raises(Cancelled):
                    window.stream.read_into(memoryview(bytearray(2 << 20)))

    contextvars.copy_context().run(task)


@pytest.mark.parametrize("size", [0, 1, 128 << 10, 300_000])
def test_zstd_is_written_in_small_frames_however_the_bytes_come(size):
    zstandard = pytest.importorskip("zstandard")
    content, files = random.Random(0).randbytes(size), set()
    for step in (5000, 1 << 20):
        compressor = CODECS["zstd"].compressor(6)
        pieces = [compressor.compress(content[at : at + step]) for at in range(0, size, step)]
        files.add(b"".join(pieces) + compressor.flush())
    (rest,), frames = files, []
    while rest:
        decoder = zstandard.ZstdDecompressor().decompressobj()
        frames.append(decoder.decompress(rest))
        rest = decoder.unused_data
    assert frames == [content[at : at + (128 << 10)] for at in range(0, size or 1, 128 << 10)]
