"""Readers against a web server, and against fsspec's file system in memory."""

import contextlib
import gzip
import os
import time
from pathlib import Path

import pytest

import tfd
from tests.support import assert_holds, flip, keyed, offsets, remote, start_python
from tests.support.remote import KEYS, framed, noise, shard
from tests.support.servers import QUIRKS, Server
from tfd import wds
from tfd._storage.locate import locate
from tfd._storage.remote import http, retry
from tfd._storage.window import FileStream, Window

fsspec = pytest.importorskip("fsspec")
pytest.importorskip("aiohttp")


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_PAUSE", 0.001)
    with Server() as running:
        yield running


def index_of(folder, data):
    (folder / "a.tfrecord").write_bytes(data)
    with tfd.TFRecordRandomAccess(folder / "a.tfrecord") as reader:
        reader.rebuild_index()
        return Path(reader.index_file).read_bytes()


def downloads(server):
    """A download goes on from the first KiB, which is also read to learn the size."""
    return sum(r.path == "a.index" and r.start == 1024 for r in server.requests)


@pytest.mark.parametrize("check", [remote.check_tfrecord_readers, remote.check_tar_readers])
@pytest.mark.parametrize(
    ("suffix", "lacking"), [("", None), (".gz", None), ("", "ranges"), (".gz", "lengths"), ("", "etags")]
)
def test_readers(server, check, suffix, lacking):
    if lacking:
        setattr(server, lacking, False)
    check(server.add, suffix, storage_options={"headers": {"X-Token": "sesame"}})
    assert {request.headers.get("x-token") for request in server.requests} == {"sesame"}


def sized(count):
    """Records of 128 bytes in the file, so that a cut at any round size leaves a valid one."""
    return [b"%0112d" % number for number in range(count)]


@pytest.mark.parametrize("lengths", [True, False])
@pytest.mark.parametrize("quirk", QUIRKS)
def test_a_server_that_mishandles_ranges_gives_every_record(server, quirk, lengths):
    server.quirk, server.lengths = quirk, lengths
    for count in (0, 3, 8, 100):
        assert list(tfd.read_records(server.add(f"{count}.tfrecord", framed(sized(count))))) == sized(count)
    url = server.add("a.tar", remote.archive(size=500))
    samples = list(wds.WebDataset(url))
    assert [sample["__key__"] for sample in samples] == KEYS
    if lengths or quirk not in ("200 for a bare part", "200 for all"):
        dataset = tfd.Dataset(url)
        assert [dataset[n]["jpg"] for n in (0, 20, -1)] == [samples[n]["jpg"] for n in (0, 20, -1)]
    else:
        with pytest.raises(tfd.InputError, match="does not give its size"):
            tfd.Dataset(url)


@pytest.mark.parametrize("quirk", QUIRKS)
def test_such_a_server_gives_every_record_or_an_error_through_fsspec(server, quirk):
    server.quirk, server.ranges = quirk, quirk != "hangs up"
    url = server.add("a.tfrecord", framed(sized(100)))
    for name, options in [(url, {"allow_redirects": True}), (f"simplecache::{url}", None)]:
        try:
            assert list(tfd.read_records(name, storage_options=options)) == sized(100)
        except (tfd.InputError, tfd.StaleIndexError):
            assert quirk in ("capped", "hangs up")


def test_a_response_without_a_length_is_not_taken_to_end_where_it_is_cut(server):
    server.quirk, server.ranges, server.drops = "hangs up", False, [128 * n for n in (9000, 5000, 4000, 6000)]
    assert list(tfd.read_records(server.add("a.tfrecord", framed(sized(10_000))))) == sized(10_000)
    assert not server.drops


def test_a_folder_whose_listing_fails_is_not_left_out(tmp_path, monkeypatch):
    fs, failures = fsspec.filesystem("memory"), []
    fs.pipe({f"{tmp_path}/{name}/x.tfrecord": shard(KEYS[:2]) for name in ("a", "b", "b/c")})
    ls = type(fs).ls

    def failing(fs, path, **options):
        if path.rstrip("/").endswith("/b") and failures:
            raise failures.pop()
        return ls(fs, path, **options)

    def keys(name):
        return remote.keys_of(
            tfd.read_tfrecords(f"{tmp_path}{name}", features=remote.SPEC, fs=fs, recursive=True)
        )

    monkeypatch.setattr(retry, "FIRST_PAUSE", 0.001)
    monkeypatch.setattr(type(fs), "ls", failing)
    for name, count in [("", 6), ("/**/x.tfrecord", 6), ("/*/x.tfrecord", 4)]:
        failures.append(ConnectionResetError())
        assert len(keys(name)) == count and not failures
        failures.append(PermissionError())
        with pytest.raises(PermissionError):
            keys(name)
    failures.append(PermissionError())
    assert len(keys("/[a]/*.tfrecord")) == 2
    fs.rm(fs.find(str(tmp_path)))


def test_tfds(server, tmp_path):
    remote.check_tfds(server.add, tmp_path / "robot")


def test_any_file_system_with_bare_paths(tmp_path):
    fs = fsspec.filesystem("memory")

    def put(name, data):
        fs.pipe(f"{tmp_path}/{name}", data)
        return f"{tmp_path}/{name}"

    remote.check_tfrecord_readers(put, "", fs=fs)
    remote.check_tar_readers(put, ".gz", fs=fs)
    remote.check_tfds(put, tmp_path / "local", fs=fs)
    remote.check_changed(put, fs=fs)
    fs.rm(str(tmp_path), recursive=True)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_fork(server):
    remote.check_fork(server.add)


def test_changed_object(server):
    remote.check_changed(server.add)


@pytest.mark.parametrize("name", ["a.tfrecord", "a.tar"])
def test_requests_are_few_and_concurrent(server, name):
    data = remote.archive(size=10_000) if name == "a.tar" else framed(noise())
    dataset = tfd.Dataset(server.add(name, data))
    dataset[0]
    for read, count in [(lambda: dataset[7], 1), (lambda: dataset.get_batch([9, 3, 4, 5, 8, 4]), 2)]:
        server.requests.clear()
        read()
        assert len(server.requests) == count
    server.latency, server.sent, started = 0.2, 0, time.monotonic()
    dataset.get_batch(range(0, 40, 2))
    assert time.monotonic() - started < 20 * server.latency / 2
    assert server.sent <= 1.2 * 20 * 10_000


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_dropped_stream_resumes_at_its_byte(server, pack):
    url = server.add("a.tfrecord", pack(framed(noise())))
    server.drops = [200_000]
    assert list(tfd.read_records(url, on_corrupt="skip")) == noise()
    assert 200_000 in [request.start for request in server.requests]


def test_a_dropped_record_resumes_at_its_byte(server):
    dataset = tfd.Dataset(server.add("a.tfrecord", framed(noise())))
    server.drops = [drop := offsets(noise())[20] + 5000]
    assert dataset.raw(20) == noise()[20]
    assert server.requests[-1].start == drop


def test_a_record_deep_in_a_file_without_ranges_is_a_clear_error(server, monkeypatch):
    dataset = tfd.Dataset(server.add("a.tfrecord", framed(noise())))
    server.ranges = False
    monkeypatch.setattr(http, "_RANGELESS_BYTES", 100_000)
    assert dataset.raw(5) == noise()[5]
    with pytest.raises(tfd.InputError, match="ignores Range"):
        dataset.raw(30)


@pytest.mark.parametrize("cached", [False, True])
def test_a_webdataset_takes_storage_options_and_resumes(server, tmp_path, cached):
    url, options = server.add("a.tar", remote.archive(size=10_000)), {"headers": {"X-Token": "sesame"}}
    server.drops = [200_000]
    dataset = wds.WebDataset(url, cache_dir=tmp_path if cached else None, storage_options=options)
    assert [sample["__key__"] for sample in dataset] == KEYS
    assert 200_000 in [request.start for request in server.requests]
    assert {request.headers.get("x-token") for request in server.requests} == {"sesame"}


def test_many_open_streams(server):
    url = locate(server.add("a.tfrecord", bytes(1 << 20)))
    with contextlib.ExitStack() as stack:
        for _ in range(101):
            assert stack.enter_context(Window(FileStream(url.open()))).read_at(2000, 1) == bytes(1)


@pytest.mark.parametrize(
    ("status", "kind", "tries"),
    [(403, PermissionError, 1), (404, FileNotFoundError, 1), (400, OSError, 1), (503, ConnectionError, 6)],
)
def test_failures_are_told_apart_without_credentials(server, caplog, cache_dir, status, kind, tries):
    caplog.set_level("DEBUG", logger="tfd")
    url = server.add("a.tfrecord", shard()).replace("//", "//me:sesame1@") + "?signature=sesame2"
    reader = tfd.TFRecordRandomAccess(url, storage_options={"headers": {"X-Token": "sesame3"}})
    server.statuses = [503, 429]
    assert reader.get_raw("k001") == keyed("k001")
    server.statuses, server.requests = [status] * 99, []
    with pytest.raises(kind, match=rf"{status}.*a\.tfrecord") as caught:
        reader.get_raw("k002")
    assert [request.query for request in server.requests] == ["signature=sesame2"] * tries
    shown = [remote.told(caught.value), caplog.text, reader, reader.get_stats(), reader.index["k001"]]
    stored = [(path, path.read_bytes()) for path in cache_dir.rglob("*") if path.is_file()]
    assert stored
    assert "sesame" not in repr([shown, stored])


def test_a_warning_and_a_command_show_no_credentials(server):
    url = server.add("a.tfrecord", shard()[:-3]) + "?signature=sesame"
    with pytest.raises(tfd.StaleIndexError, match="tfd prebuild") as caught:
        tfd.Dataset(url, build="never")
    with pytest.warns(tfd.DataWarning) as warned:
        dataset = tfd.Dataset(url, on_corrupt="skip")
    scan = tfd.read_tfrecords(url, features=remote.SPEC)
    assert "sesame" not in repr(
        [caught.value, [w.message for w in warned], dataset, scan, scan.list_shards()]
    )


def test_processes_fetch_a_published_index_once(server, tmp_path):
    url = server.add("a.tfrecord", shard())
    server.add("a.index", index_of(tmp_path, shard()))
    server.latency = 0.05
    code = "import sys, tfd; print(len(tfd.Dataset(sys.argv[1], build='never')))"
    children = [start_python(code, url) for _ in range(2)]
    assert [child.communicate(timeout=60) for child in children] == [("40\n", "")] * 2
    assert len(tfd.Dataset(url, build="never")) == 40
    assert downloads(server) == 1


@pytest.mark.parametrize("fault", ["stale", "foreign", "empty", "cut", "flipped", "other files"])
def test_a_bad_published_index_is_replaced_in_the_cache(server, tmp_path, fault):
    url, index = server.add("a.tfrecord", shard()), index_of(tmp_path, shard())
    if fault == "other files":
        os.rename(tmp_path / "a.tfrecord", tmp_path / "b.tfrecord")
        index = Path(tfd.TFRecordRandomAccess(tmp_path / "b.tfrecord").index_file).read_bytes()
    faults = {
        "stale": index_of(tmp_path, shard(KEYS[:9])),
        "foreign": b"0 17\n17 20\n",
        "empty": b"",
        "cut": index[:-100],
        "flipped": index.replace(b"k020", b"x020"),
    }
    server.add("a.index", faults.get(fault, index))
    assert_holds(tfd.TFRecordRandomAccess(url), KEYS)
    server.requests.clear()
    assert_holds(tfd.TFRecordRandomAccess(url, build="never"), KEYS)
    assert downloads(server) == 0


def test_a_damaged_copy_is_fetched_again(server, tmp_path):
    url, index = server.add("a.tfrecord", shard()), index_of(tmp_path, shard())
    server.add("a.index", index)
    with tfd.TFRecordRandomAccess(url, build="never") as reader:
        copy = reader.index_file
    flip(copy, index.index(b"k020"))
    assert_holds(tfd.TFRecordRandomAccess(url, build="never"), KEYS)


def test_a_newer_published_index_wins(server, tmp_path):
    records = noise()
    for key in ("k020", "x020"):  # The size, the head and the tail stay the same.
        records[20] = records[20].replace(b"k020", key.encode())
        url = server.add("a.tfrecord", framed(records))
        server.add("a.index", index_of(tmp_path, framed(records)))
        assert tfd.TFRecordRandomAccess(url, build="never").get_raw(key) == records[20]
