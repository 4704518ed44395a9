"""read_tfrecords: its inputs, shards, order, threads and Arrow output."""

import os
import pickle
import platform
import random
import signal
import sys
import threading
import time

import fsspec
import numpy as np
import pyarrow as pa
import pytest

import tfd
from tests.support import cut, example, flip, frame, offsets, run_python, start_python, write_records
from tests.support.columns import COMPRESS, plain, row_columns, row_record, row_spec, write_file, write_rows
from tests.support.servers import Server
from tfd._features.nested import Nested, Uniform

N = {"n": tfd.FixedLenFeature([], "int64")}
THREADS = [(None, 1), (1, None), (1, 0), (2, 1), (5, 8), (-1, -1)]


def scan(inputs, features=N, **options):
    return tfd.read_tfrecords(inputs, features=features, **options)


def batches(source):
    return [columns["n"].tolist() for columns in source]


def numbers(source):
    return [n for batch in batches(source) for n in batch]


def by_shard(source):
    return [numbers(source.read_shard(shard)) for shard in source.list_shards()]


def write_parts(folder, counts, suffixes=("",)):
    starts = np.cumsum([0, *counts]).tolist()
    names = [f"{i:02d}.tfrecord{suffixes[i % len(suffixes)]}" for i in range(len(counts))]
    return [write_rows(folder / name, range(starts[i], starts[i + 1])) for i, name in enumerate(names)]


# Inputs and columns


def test_batches_span_files_and_name_them(tmp_path, cache_dir, monkeypatch):
    paths = write_parts(tmp_path, [3, 0, 1, 6], list(COMPRESS))
    monkeypatch.chdir(tmp_path)
    source = scan(".", row_spec(), batch_size=4)
    origins = [str(paths[i]) for i in [0] * 3 + [2] + [3] * 6]
    wanted = [{**row_columns(range(10)[at : at + 4]), "file_path": origins[at : at + 4]} for at in (0, 4, 8)]
    assert plain(list(source)) == plain(list(source)) == wanted
    assert list(next(iter(source))) == [*row_spec(), "file_path"]
    assert (sorted(tmp_path.iterdir()), list(cache_dir.iterdir())) == (paths, [])
    assert not source.skipped


def test_file_path_column(tmp_path):
    (path,) = write_parts(tmp_path, [1])
    for name, wanted in [(None, {}), ("n", {}), ("origin", {"origin": [str(path)]})]:
        assert plain(list(scan(path, file_path_column=name))) == [{"n": [0], **wanted}]


def test_directories(tmp_path):
    names = ["a.tfrecord", "b.tfrecords.gz", "c.tfrec.zlib", "d.TFRECORD-00000-of-00001", "e-00000-of-00001"]
    for n, name in enumerate([*names, "sub/deep/f.tfrecord"]):
        write_rows(tmp_path / name, [n])
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "info.json").write_text("{}")
    assert numbers(scan(tmp_path)) == [0, 1, 2, 3, 4]
    assert numbers(scan(tmp_path, recursive=True)) == [0, 1, 2, 3, 4, 5]
    assert numbers(scan([tmp_path / names[2], f"{tmp_path}/[ab].*", tmp_path / names[2]])) == [2, 0, 1]
    with pytest.raises((tfd.InputError, FileNotFoundError), match="absent"):
        list(scan(tmp_path / "absent.tfrecord"))


@pytest.mark.parametrize("compressed", COMPRESS)
@pytest.mark.parametrize("suffix", [".tfrecord", ".tfrecords", ".tfrec"])
def test_a_file_with_a_data_suffix_is_read_or_refused(tmp_path, suffix, compressed):
    write_rows(tmp_path / "a.tfrecord", [0])
    path = write_rows(tmp_path / f"b{suffix}{compressed}", [1])
    assert numbers(scan(tmp_path)) == [0, 1]
    write_file(path, b"<html>This page was not found.</html>")
    with pytest.raises(tfd.Error, match=path.name):
        list(scan(tmp_path))


def test_a_local_file_system_object(tmp_path):
    write_parts(tmp_path, [2, 1])
    assert numbers(scan(str(tmp_path), fs=fsspec.filesystem("file"))) == [0, 1, 2]
    assert numbers(scan(tmp_path, storage_options={})) == [0, 1, 2]


@pytest.mark.parametrize(("suffix", "compression"), [("", None), (".gz", "gzip"), (".zlib", "zlib")])
def test_compression(tmp_path, suffix, compression):
    path = write_rows(tmp_path / f"a{suffix}", range(3)).rename(tmp_path / "a.tfrecord")
    assert numbers(scan(path)) == numbers(scan(path, compression=compression)) == [0, 1, 2]
    for wrong in {None, "gzip", "zlib"} - {compression}:
        with pytest.raises(tfd.Error, match="a.tfrecord"):
            list(scan(path, compression=wrong))


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"target_shard_bytes": 0},
        {"compression": "zip"},
        {"on_corrupt": "ignore"},
        {"num_parallel_calls": -2},
        {"prefetch": -2},
        {"features": {}},
    ],
    ids=str,
)
def test_bad_arguments(tmp_path, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        scan(write_parts(tmp_path, [1]), **options)


def test_no_records(tmp_path):
    source = scan(write_parts(tmp_path, [0, 0, 0], list(COMPRESS)))
    assert list(source) == []
    assert source.to_arrow().read_all().column_names == ["n", "file_path"]


# Shards


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({}, [[0, 1, 2, 3, 4]]),
        ({"target_shard_bytes": 200}, [[0, 1], [2], [3], [4]]),
        ({"target_shard_bytes": 199}, [[0], [1], [2], [3], [4]]),
        ({"num_shards": 4}, [[0, 1, 2], [3], [4]]),
        ({"num_shards": 2}, [[0, 1, 2], [3, 4]]),
        ({"num_shards": 1, "target_shard_bytes": 1}, [[0, 1, 2, 3, 4]]),
        ({"num_shards": 0, "target_shard_bytes": 200}, [[0, 1], [2], [3], [4]]),
        ({"num_shards": 50}, [[0], [1], [2], [3], [4]]),
    ],
    ids=str,
)
def test_planning_by_whole_files(tmp_path, options, wanted):
    for n, size in enumerate([100, 100, 100, 1000, 100]):
        fits = (r for pad in range(size - 60, size) if len(r := example(n=n, pad=bytes(pad))) == size - 16)
        write_records(tmp_path / f"{n}.tfrecord", [next(fits)])
    source = scan(tmp_path, **options)
    assert by_shard(source) == batches(source) == wanted


def test_fewer_files_than_shards_is_logged(tmp_path, caplog):
    paths = write_parts(tmp_path, [50, 50])
    scan(paths, num_shards=2)
    scan(paths, num_shards=3, split_files=True)
    assert not caplog.messages
    scan(paths, num_shards=3)
    (message,) = caplog.messages
    assert "3 shards" in message and "2 files" in message and "split_files=True" in message


def test_shards_and_scans_pickle(tmp_path):
    source = scan(write_parts(tmp_path, [3, 2]), target_shard_bytes=1, batch_size=2)
    assert batches(source) == [[0, 1], [2], [3, 4]]
    copy, shards = pickle.loads(pickle.dumps((source, source.list_shards())))
    assert [batches(copy.read_shard(shard)) for shard in shards[::-1]] == [[[3, 4]], [[0, 1], [2]]]


def test_results_hold_plain_paths_without_credentials(tmp_path):
    (path,) = write_parts(tmp_path, [3])
    with Server({"a.tfrecord": path.read_bytes()[:-1]}) as server:
        source = scan(server.url("a.tfrecord?signature=sesame").replace("//", "//me:sesame@"), batch_size=2)
        batch, table = next(iter(source)), source.to_arrow().read_next_batch()
        with pytest.raises(tfd.CorruptDataError) as caught:
            list(source)
    (shown,) = source.list_shards()[0].paths
    paths = [shown, caught.value.path, *batch["file_path"], *table["file_path"].to_pylist()]
    assert {(type(path), path) for path in paths} == {(str, shown)}
    np.savez(tmp_path / "batch.npz", **batch)
    assert np.load(tmp_path / "batch.npz", allow_pickle=True)["file_path"].tolist() == [shown] * 2
    for stored in pickle.dumps((batch, table, caught.value)), (tmp_path / "batch.npz").read_bytes():
        assert b"a.tfrecord" in stored and b"sesame" not in stored and b"tfd._storage.store" not in stored


@pytest.mark.parametrize("options", [{"num_shards": 7}, {"target_shard_bytes": 5000}], ids=str)
def test_split_files(tmp_path, options):
    paths = write_parts(tmp_path, [3, 300, 0, 40])
    source = scan(paths[::-1], split_files=True, batch_size=16, **options)
    shards = by_shard(source)
    assert numbers(source) == [n for s in shards for n in s] == [*range(303, 343), *range(3, 303), 0, 1, 2]
    assert batches(source) == [shard[at : at + 16] for shard in shards for at in range(0, len(shard), 16)]
    sizes = [offsets(map(row_record, shard))[-1] for shard in shards]
    assert max(sizes) <= options.get("target_shard_bytes", sum(sizes) / 7) + len(frame(row_record(299)))
    assert 6 <= len(shards) <= 8
    assert len(shards) == options.get("num_shards", len(shards))


def test_split_files_beside_compressed_ones(tmp_path):
    source = scan(write_parts(tmp_path, [100] * 3, list(COMPRESS)), split_files=True, target_shard_bytes=1000)
    assert [n for shard in by_shard(source) for n in shard] == list(range(300))


# Order, size and damage


@pytest.mark.parametrize(("threads", "prefetch"), THREADS)
def test_the_order_is_the_same_for_any_threads(tmp_path, threads, prefetch):
    rng = random.Random(0)
    counts = [rng.choice([0, 1, 7, 90]) for _ in range(14)]
    write_parts(tmp_path, counts, list(COMPRESS))
    for size in (1, 7, 64):
        options = {"batch_size": size, "target_shard_bytes": 4000}
        shards = by_shard(scan(tmp_path, **options))
        assert [n for shard in shards for n in shard] == list(range(sum(counts)))
        found = batches(scan(tmp_path, num_parallel_calls=threads, prefetch=prefetch, **options))
        assert found == [shard[at : at + size] for shard in shards for at in range(0, len(shard), size)]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Files of several read blocks, with one record larger than a block."""
    rng, folder = random.Random(0), tmp_path_factory.mktemp("large")
    blobs = [rng.randbytes(8) * rng.choice([0, 1, 30, 3000]) for _ in range(900)]
    blobs[400] = b"0123456789" * 500_000
    data = b"".join(frame(example(n=n, blob=blob)) for n, blob in enumerate(blobs))
    return {suffix: write_file(folder / f"a.tfrecord{suffix}", data) for suffix in ("", ".gz")}, blobs


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize(("suffix", "size"), [("", 7), ("", 5000), (".gz", 64)])
def test_large_files(large, suffix, size, copy):
    paths, blobs = large
    spec = {**N, "blob": tfd.FixedLenFeature([], "string")}
    kept = list(scan(paths[suffix], spec, batch_size=size, copy=copy, num_parallel_calls=3))
    assert batches(kept) == [list(range(900)[at : at + size]) for at in range(0, 900, size)]
    values = [value for columns in kept for value in columns["blob"]]
    assert [n for n in range(900) if bytes(values[n]) != blobs[n]] == []
    assert {type(value) for value in values} == {bytes if copy else memoryview}
    assert copy or all(value.readonly for value in values)


@pytest.mark.parametrize(("threads", "prefetch"), [(1, None), (4, 4)])
@pytest.mark.parametrize("harm", ["payload", "length", "cut"])
def test_damage(tmp_path, harm, threads, prefetch):
    paths = write_parts(tmp_path, [30, 5])
    lost = 29 if harm == "cut" else 21
    start = offsets(map(row_record, range(30)))[lost]
    cut(paths[0], 3) if harm == "cut" else flip(paths[0], start + (20 if harm == "payload" else 1))
    options = {"batch_size": 8, "num_parallel_calls": threads, "prefetch": prefetch}
    seen = []
    with pytest.raises(tfd.CorruptDataError) as caught:
        seen.extend(n for columns in scan(paths, **options) for n in columns["n"])
    assert (seen, caught.value.path, caught.value.offset) == (list(range(lost)), str(paths[0]), start)

    source, kept = scan(paths, on_corrupt="skip", **options), [n for n in range(35) if n != lost]
    with pytest.warns(tfd.DataWarning, match="00.tfrecord"):
        assert batches(source) == [kept[at : at + 8] for at in range(0, 34, 8)]
    assert source.skipped.records == 1


def test_verify_false_ignores_a_wrong_checksum(tmp_path):
    (path,) = write_parts(tmp_path, [5])
    flip(path, -1)
    assert numbers(scan(path, verify=False)) == [0, 1, 2, 3, 4]


# Threads


def new_threads(before):
    deadline = time.monotonic() + 3
    while (extra := set(threading.enumerate()) - before) and time.monotonic() < deadline:
        time.sleep(0.005)
    return extra


@pytest.mark.parametrize("way", ["break", "raise", "shard", "arrow", "end", "misfit"])
def test_leaving_a_loop_stops_the_threads(tmp_path, way):
    paths = write_parts(tmp_path, [100] * 3)
    if way == "misfit":
        write_records(paths[1], [b""])
    before = set(threading.enumerate())
    source = scan(paths, batch_size=2, num_parallel_calls=3, prefetch=4)
    if way in ("raise", "misfit"):
        with pytest.raises((KeyboardInterrupt, tfd.SchemaError)):
            for _ in source:
                if way == "raise":
                    raise KeyboardInterrupt
    elif way == "end":
        assert len(numbers(source)) == 300
    else:
        start = {
            "break": iter,
            "arrow": lambda s: s.to_arrow(),
            "shard": lambda s: s.read_shard(s.list_shards()[0]),
        }
        for _ in start[way](source):
            assert set(threading.enumerate()) - before
            break
    assert not new_threads(before)


def write_links(folder, count):
    """Names for one file of one record, which is large enough to go to a thread alone."""
    paths = [folder / f"{number:03d}.tfrecord" for number in range(count)]
    write_records(paths[0], [example(n=0, blob=bytes(2 << 20))])
    for path in paths[1:]:
        os.link(paths[0], path)
    return paths


@pytest.mark.parametrize(("threads", "prefetch", "ahead"), [(1, 0, 0), (1, 1, 3), (1, 4, 6), (3, 4, 8)])
def test_threads_and_prefetch_set_how_far_a_scan_reads_ahead(tmp_path, threads, prefetch, ahead):
    paths, before = write_links(tmp_path, 12), set(threading.enumerate())
    source = iter(scan(paths, batch_size=1, num_parallel_calls=threads, prefetch=prefetch))
    next(source)
    assert bool(set(threading.enumerate()) - before) == bool(ahead)
    for path in paths:
        path.unlink()
    seen = []
    with pytest.raises(FileNotFoundError):
        seen.extend(source)
    assert len(seen) == ahead


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("way", ["copy", "views", "arrow"])
def test_memory_stays_flat_on_a_scan_ten_times_as_long(tmp_path, way):
    code = r"""
        import pathlib, re, sys, tfd
        way, *paths = sys.argv[1:]
        spec = {"blob": tfd.FixedLenFeature([], "string")}
        for part in (paths[:20], paths):
            scan = tfd.read_tfrecords(
                part, features=spec, batch_size=1, num_parallel_calls=2, copy=way == "copy"
            )
            assert sum(1 for _ in (scan.to_arrow() if way == "arrow" else scan)) == len(part)
            print(re.search(r"VmHWM:\s*(\d+) kB", pathlib.Path("/proc/self/status").read_text())[1])
    """
    short, long = map(int, run_python(code, way, *write_links(tmp_path, 200)).stdout.split())
    assert long - short < 40_000  # The longer scan reads 370,000 kB more.


def test_ctrl_c_and_exit_with_an_open_loop(tmp_path):
    write_parts(tmp_path, [200] * 2)
    code = """
        import signal, sys, threading, time, tfd
        # Python drops an interrupt in a weak reference's callback, and its own thread code is not safe.
        unsafe = ["threading", "weakref", "_weakrefset"]
        if sys.version_info >= (3, 14):  # There, one at any `with lock` can leave the lock held.
            unsafe += ["concurrent.futures._base", "tfd._util.threads"]
        def interrupt(number, frame):
            if frame.f_globals["__name__"] not in unsafe or frame.f_code.co_name == "wait":
                raise KeyboardInterrupt
            signal.setitimer(signal.ITIMER_REAL, 0.001)
        signal.signal(signal.SIGINT, interrupt)
        signal.signal(signal.SIGALRM, interrupt)
        spec = {"n": tfd.FixedLenFeature([], "int64")}
        scan = tfd.read_tfrecords(sys.argv[1], features=spec, batch_size=2, num_parallel_calls=3, prefetch=4)
        try:
            print("reading", flush=True)
            while True:
                for columns in scan:
                    pass
        except KeyboardInterrupt:
            pass
        deadline = time.monotonic() + 3
        while threading.active_count() > 1 and time.monotonic() < deadline:
            time.sleep(0.005)
        print(threading.active_count())
        unfinished = iter(scan)
        next(unfinished)
    """
    with start_python(code, tmp_path) as process:
        try:
            assert process.stdout.readline() == "reading\n"
            time.sleep(0.1)
            process.send_signal(signal.SIGINT)
            assert (*process.communicate(timeout=20), process.returncode) == ("1\n", "", 0)
        finally:
            process.kill()


# Arrow


@pytest.mark.parametrize("copy", [True, False])
def test_arrow_has_one_schema(tmp_path, copy):
    (path,) = write_parts(tmp_path, [9])
    source = scan(path, row_spec(), batch_size=1, copy=copy)
    reader = source.to_arrow()
    assert isinstance(reader, pa.RecordBatchReader)
    types = [pa.binary(), pa.int64(), pa.list_(pa.float32(), 2), pa.list_(pa.int64()), pa.list_(pa.binary())]
    assert (reader.schema.names, reader.schema.types) == ([*row_spec(), "file_path"], [*types, pa.string()])
    parts = list(reader)
    for part in parts:
        part.validate(full=True)
    assert [part.schema for part in parts] == [reader.schema] * 9
    wanted = {**row_columns(range(9)), "file_path": [str(path)] * 9}
    assert pa.Table.from_batches(parts).to_pydict() == pa.table(source).to_pydict() == wanted


def test_arrow_shapes(tmp_path):
    records = [example(v=[1, 2, 3, 4], rows=[1, 3], s=[b"a", b"b"]), example(s=[b"", b"d"])]
    records.append(example(v=[5, 6], rows=[0, 2], s=[b"e", b"f"]))
    ragged = tfd.RaggedFeature
    spec = {
        "v": tfd.FixedLenSequenceFeature([2], "int64", allow_missing=True),
        "s": tfd.FixedLenFeature([2, 1], "string"),
        "nested": ragged("int64", "v", [ragged.RowLengths("rows")]),
        "pairs": ragged("int64", "v", [ragged.UniformRowLength(2)]),
        "default": tfd.FixedLenFeature([], "string", "é"),
    }
    path = write_records(tmp_path / "a.tfrecord", records)
    table = scan(path, spec, batch_size=2, file_path_column=None).to_arrow().read_all()
    table.validate(full=True)
    assert table.schema.field("v").type == pa.list_(pa.list_(pa.int64(), 2))
    assert table.to_pydict() == {
        "v": [[[1, 2], [3, 4]], [], [[5, 6]]],
        "s": [[[b"a"], [b"b"]], [[b""], [b"d"]], [[b"e"], [b"f"]]],
        "nested": [[[1], [2, 3, 4]], [], [[], [5, 6]]],
        "pairs": [[[1, 2], [3, 4]], [], [[5, 6]]],
        "default": ["é".encode()] * 3,
    }


def test_arrow_does_not_copy_numbers(tmp_path):
    path = write_records(tmp_path / "a.tfrecord", [example(n=1, v=[0.5] * 500, w=[1] * 500)] * 200)
    spec = {**N, "v": tfd.FixedLenFeature([500], "float32"), "w": tfd.VarLenFeature("int64")}
    before = pa.total_allocated_bytes()
    table = scan(path, spec, file_path_column=None).to_arrow().read_all()
    assert table.nbytes > 1_200_000
    assert pa.total_allocated_bytes() - before < 10_000


def test_an_arrow_array_is_the_memory_of_its_column():
    values = np.arange(6)
    array = Nested(values, [Uniform(3, 2), np.array([0, 1, 3])]).arrow(pa)
    assert array.to_pylist() == [[[0, 1]], [[2, 3], [4, 5]]]
    assert array.buffers()[-1].address == values.ctypes.data


def test_arrow_passes_errors_on(tmp_path):
    with pytest.raises(tfd.SchemaError, match="a.tfrecord"):
        scan(write_records(tmp_path / "a.tfrecord", [b""])).to_arrow().read_all()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is told to keep memory")
def test_a_scan_in_a_new_process_reuses_its_batches_memory(tmp_path):
    code = """
        import resource, sys, tfd
        spec = {"image": tfd.FixedLenFeature([], "string")}
        scan = tfd.read_tfrecords(sys.argv[1], features=spec, batch_size=64, num_parallel_calls=1, prefetch=0)
        for _ in range(3):
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            assert sum(len(batch["image"]) for batch in scan) == 640
        print((resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before) * resource.getpagesize())
    """
    path = write_records(tmp_path / "a.tfrecord", [example(image=bytes(110_000))] * 640)
    assert int(run_python(code, path).stdout) < path.stat().st_size / 10
