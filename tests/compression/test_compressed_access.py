"""Compressed shards by key and by position."""

import gc
import gzip
import lzma
import os
import pickle
import random
import shutil
import struct
import warnings
import weakref
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest

import tfd
from tests.support import example, flip, records_sha256, run_python, sample_names
from tests.support.compression import COMPRESS, framed, texts
from tests.support.convert import tar_bytes
from tfd._compression import ranges
from tfd._compression.stream import InflatedStream
from tfd._index.layout import Index
from tfd.errors import DataWarning
from tfd.pb2 import Example

RECORDS = texts(1000)
DATA = framed(RECORDS)


def pieces(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


def xz_blocks(data, size):
    """One stream of many blocks, as `xz -T` writes, put together from streams of one block."""

    def number(value):
        return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + number(value >> 7)

    def crc(part):
        return struct.pack("<I", zlib.crc32(part))

    blocks, index = b"", b"\0" + number(len(pieces(data, size)))
    for piece in pieces(data, size):
        stream = lzma.compress(piece, preset=0)
        start = len(stream) - 12 - 4 * (struct.unpack("<I", stream[-8:-4])[0] + 1)
        blocks += stream[12:start]
        index += stream[start + 2 : -16].rstrip(b"\0")
    index += bytes(-len(index) % 4)
    footer = struct.pack("<I", len(index) // 4) + stream[6:8]
    return stream[:12] + blocks + index + crc(index) + crc(footer) + footer + b"YZ"


def members(name, size):
    return lambda data: bytes(4).join(map(COMPRESS[name], [b"", *pieces(data, size), b""]))


SEEKABLE = {
    "gzip": COMPRESS["gzip"],
    "gzip, stored blocks": lambda data: gzip.compress(data, 0),
    "gzip, large members": members("gzip", 700_000),
    "gzip, small members": members("gzip", 5000),
    "zlib": COMPRESS["zlib"],
    "bzip2": COMPRESS["bzip2"],
    "bzip2, streams": members("bzip2", 450_000),
    "xz, blocks": lambda data: xz_blocks(data[:900_000], 100_000) + xz_blocks(data[900_000:], 200_000),
    "xz, streams": members("xz", 200_000),
    "zstd, frames": members("zstd", 200_000),
}


@pytest.fixture
def inflated(monkeypatch):
    """A list that gets the size of each piece that is decoded."""
    sizes, read_into = [], InflatedStream.read_into

    def counting(self, buffer):
        sizes.append(read_into(self, buffer))
        return sizes[-1]

    monkeypatch.setattr(InflatedStream, "read_into", counting)
    return sizes


@pytest.fixture
def shard(tmp_path):
    (tmp_path / "a.tfrecord").write_bytes(COMPRESS["gzip"](DATA))
    return tmp_path / "a.tfrecord"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("layout", SEEKABLE)
def test_cost_does_not_depend_on_position(tmp_path, inflated, layout):
    path = tmp_path / "a.tfrecord"
    path.write_bytes(SEEKABLE[layout](DATA))
    dataset = tfd.Dataset(path)
    for position in [999, 0, *random.Random(0).sample(range(1000), 25)]:
        ranges._idle.cursors.clear()
        inflated.clear()
        assert dataset.raw(position) == RECORDS[position]
        assert 0 < sum(inflated) < 500_000
    ranges._idle.cursors.clear()
    inflated.clear()
    assert [dataset.raw(i) for i in range(1000)] == RECORDS
    assert sum(inflated) == len(DATA)
    assert [dataset.raw(i) for i in range(999, 700, -1)] == RECORDS[:700:-1]


def test_seek_data_is_under_a_tenth(shard):
    tfd.Dataset(shard)
    index = Index(str(shard.with_suffix(".index")))
    assert index.shards[["inflated", "compression"]].tolist() == [(len(DATA), b"gzip")]
    assert 0 < sum(index.span(name)[1] for name in ("points", "windows", "checks")) < len(DATA) / 10


@pytest.mark.parametrize("name", COMPRESS)
def test_a_record_of_many_spans(tmp_path, name):
    records = [b"", b"".join(RECORDS[:450]), bytes(3 << 20), b"last"]
    (tmp_path / "a.tfrecord").write_bytes(COMPRESS[name](framed(records)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DataWarning)
        dataset = tfd.Dataset(tmp_path)
        assert [dataset.raw(i) for i in (3, 1, 0, 2)] == [records[i] for i in (3, 1, 0, 2)]


@pytest.mark.parametrize("name", ["xz", "zstd"])
def test_one_hint_where_there_is_no_seeking(tmp_path, name):
    for stem in "ab":
        (tmp_path / f"{stem}.tfrecord").write_bytes(COMPRESS[name](DATA))
    dataset = tfd.Dataset(tmp_path)
    with pytest.warns(DataWarning, match="Convert") as caught:
        assert [dataset.raw(i) for i in (900, 3, 1900)] == [RECORDS[i] for i in (900, 3, 900)]
    assert len(caught) == 1


@pytest.mark.parametrize("name", COMPRESS)
def test_tar_in_several_members(tmp_path, name):
    files = {f"{i}.{ext}": RECORDS[2 * i + (ext == "b")] for i in range(100) for ext in "ab"}
    (tmp_path / "a.tar").write_bytes(members(name, 70_001)(tar_bytes(files)))
    reader = tfd.TarRandomAccess(tmp_path / "a.tar")
    assert len(reader) == len(tfd.Dataset(tmp_path)) == 100
    for i in reversed(range(100)):
        assert reader[str(i)] == {ext: files[f"{i}.{ext}"] for ext in "ab"}


def test_a_tar_damaged_after_indexing_gives_no_wrong_bytes(tmp_path):
    path = tmp_path / "a.tar.gz"
    path.write_bytes(gzip.compress(tar_bytes({f"{i}.txt": data for i, data in enumerate(RECORDS)}), 0))
    reader = tfd.TarRandomAccess(path)
    flip(path, path.read_bytes().index(RECORDS[500][:20]))
    refused = []
    for i, data in enumerate(RECORDS):
        try:
            assert reader.get_feature(str(i), "txt") == data
        except tfd.CorruptDataError:
            refused.append(i)
    assert 500 in refused and len(refused) < 200


def test_skipping_leaves_out_tar_members_under_a_failed_checksum(tmp_path):
    sound, damaged = (
        gzip.compress(tar_bytes({f"{i}.txt": RECORDS[i] for i in n}), 0) for n in ([0, 1], [2, 3])
    )
    path = tmp_path / "a.tar.gz"
    path.write_bytes(sound + damaged)
    flip(path, len(sound) + damaged.index(RECORDS[2]))
    with pytest.raises(tfd.CorruptDataError):
        tfd.Dataset(path)
    with pytest.warns(DataWarning, match="gzip data is damaged"):
        assert [sample["txt"] for sample in tfd.Dataset(path, on_corrupt="skip")] == RECORDS[:2]


@pytest.mark.parametrize("layout", ["gzip", "bzip2", "xz, streams", "zstd, frames"])
def test_a_cut_shard(tmp_path, layout):
    data = SEEKABLE[layout](DATA)
    (tmp_path / "a.tfrecord").write_bytes(data[: len(data) // 3])
    with pytest.raises(tfd.CorruptDataError, match="truncated"):
        tfd.Dataset(tmp_path)
    with pytest.warns(DataWarning):
        dataset = tfd.Dataset(tmp_path, on_corrupt="skip")
    assert len(dataset) > 200
    assert [dataset.raw(i) for i in range(len(dataset))] == RECORDS[: len(dataset)]


@pytest.mark.parametrize("change", [lambda data: data[:5000], lambda data: gzip.compress(DATA[::-1], 1)])
def test_a_changed_shard_is_stale(shard, change):
    dataset = tfd.Dataset(shard)
    shard.write_bytes(change(shard.read_bytes()))
    with pytest.raises(tfd.StaleIndexError):
        dataset.raw(800)


def test_damaged_seek_data_is_rebuilt(shard):
    tfd.Dataset(shard).close()
    path = shard.with_suffix(".index")
    offset, size = Index(str(path)).span("windows")
    flip(path, offset + size - 10_000)
    assert tfd.Dataset(shard).raw(999) == RECORDS[999]
    assert Index(str(path)).is_valid()


def test_seek_points_move_and_are_reused(tmp_path, log):
    old, new = tmp_path / "old", tmp_path / "new"
    old.mkdir()
    (old / "a.tfrecord").write_bytes(DATA)
    (old / "b.tfrecord").write_bytes(COMPRESS["gzip"](DATA))
    (old / "d.tfrecord").write_bytes(COMPRESS["zlib"](framed(RECORDS[::-1])))
    tfd.Dataset(old, index_file=old / "all.index").close()
    shutil.move(old, new)
    (new / "c.tfrecord").write_bytes(COMPRESS["gzip"](DATA))
    log("scanning")
    dataset = pickle.loads(pickle.dumps(tfd.Dataset(new, index_file=new / "all.index")))
    assert len(log("scanning")) == 1
    assert [dataset.raw(i) for i in range(0, 4000, 37)] == (RECORDS * 3 + RECORDS[::-1])[::37]


def test_threads(shard):
    dataset, positions = tfd.Dataset(shard), random.Random(1).choices(range(1000), k=400)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(dataset.raw, positions)) == [RECORDS[i] for i in positions]


def test_forks_while_threads_read(shard):
    code = """if True:
        import itertools, os, sys, threading, tfd
        records, dataset = list(tfd.read_records(sys.argv[1])), tfd.Dataset(sys.argv[1])
        done = threading.Event()
        def read():
            for i in itertools.takewhile(lambda _: not done.is_set(), itertools.count(0, 97)):
                dataset.raw(i % 1000)
        threads = [threading.Thread(target=read) for _ in range(2)]
        [thread.start() for thread in threads]
        failed = 0
        for _ in range(10):
            if not (pid := os.fork()):
                os._exit(any(dataset.raw(i) != records[i] for i in range(0, 1000, 97)))
            failed |= os.waitpid(pid, 0)[1]
        done.set()
        sys.exit(bool(failed))
    """
    assert run_python(code, shard).returncode == 0


def test_many_shards_hold_little_and_close_frees_it(tmp_path):
    for i in range(100):
        (tmp_path / f"{i:03}.tfrecord").write_bytes(gzip.compress(framed([example(key=str(i))])))
    gc.collect()
    ranges._idle.cursors.clear()
    before = len(os.listdir("/dev/fd"))
    reader = tfd.TFRecordRandomAccess(tmp_path)
    assert all(reader.get_feature(i, "key") == b"%d" % i for i in range(100))
    assert len(os.listdir("/dev/fd")) <= before
    cursors = [weakref.ref(cursor) for cursor in ranges._idle.cursors.values()]
    assert 0 < len(cursors) <= 32
    gc.disable()
    try:
        reader.close()
        assert not any(cursor() for cursor in cursors)
    finally:
        gc.enable()


def test_many_shards_hold_little_after_fork(tmp_path):
    for i in range(100):
        (tmp_path / f"{i:03}.tfrecord").write_bytes(gzip.compress(framed([example(key=str(i))])))
    code = """
        import os, sys, tfd
        from tfd._compression import ranges

        reader = tfd.TFRecordRandomAccess(sys.argv[1])
        before = len(os.listdir("/dev/fd"))
        for generation in range(3):
            assert all(reader.get_feature(i, "key") == b"%d" % i for i in range(100))
            assert 0 < len(ranges._idle.cursors) <= 32 and len(os.listdir("/dev/fd")) <= before
            if child := os.fork():
                sys.exit(os.waitpid(child, 0)[1] != 0)
    """
    run_python(code, tmp_path)


@pytest.mark.parametrize("name", ["gzip", "zlib"])
def test_gzip_and_zlib_need_no_extra(tmp_path, name):
    (tmp_path / "a.tfrecord").write_bytes(COMPRESS[name](DATA))
    code = """
        import sys
        sys.modules.update(isal=None, zstandard=None)
        import tfd

        records, dataset = list(tfd.read_records(sys.argv[1])), tfd.Dataset(sys.argv[1])
        assert all(dataset.raw(i) == records[i] for i in range(999, 0, -97))
    """
    run_python(code, tmp_path)


def packed(entry):
    return entry["kind"] == "tfrecord" and entry["compression"] is not None


@pytest.mark.parametrize("name", sample_names(packed))
def test_samples(samples, expected, tmp_path, name):
    records = list(tfd.read_records(samples / name))
    assert (len(records), records_sha256(records)) == (expected[name]["records"], expected[name]["sha256"])
    dataset = tfd.Dataset(samples / name, index_file=tmp_path / "index")
    assert [dataset.raw(i) for i in reversed(range(len(dataset)))] == records[::-1]
    if key_name := expected[name]["unique_key_feature"]:
        reader = tfd.TFRecordRandomAccess(samples / name, key_name, tmp_path / "keyed")
        for record in records:
            feature = Example.FromString(record).features.feature[key_name]
            assert reader.get_raw(getattr(feature, feature.WhichOneof("kind")).value[0]) == record


def test_an_open_dataset_is_silent_at_exit(tmp_path):
    """If modules are kept alive, as TensorFlow keeps them, Python clears their globals at exit."""
    (tmp_path / "a.tfrecord.gz").write_bytes(gzip.compress(framed([b"abc"])))
    code = """
import sys, tfd
dataset = tfd.Dataset(sys.argv[1])
print(dataset.raw(0))
sys.kept = list(sys.modules.values())
"""
    result = run_python(code, tmp_path / "a.tfrecord.gz")
    assert (result.stdout, result.stderr) == ("b'abc'\n", "")
