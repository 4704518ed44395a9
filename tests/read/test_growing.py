"""Datasets that gain, lose and replace shards while they are read."""

import json
import multiprocessing
import os
import pickle
import threading
import warnings

import pytest

import tfd
from tests.support import example, flip, write_records
from tests.support.servers import Server
from tests.support.tar import member, store


def write_tfrecord(path, values):
    return write_records(f"{path}.tfrecord", [example(key=key, txt=value) for key, value in values.items()])


def write_tar(path, values):
    data = b"".join(member(f"{key}.txt", value) for key, value in values.items())
    return store(path.with_suffix(".tar"), data + bytes(1024))


@pytest.fixture(params=["tfrecord", "tar"])
def kind(request):
    is_tar = request.param == "tar"
    return (tfd.TarRandomAccess, write_tar) if is_tar else (tfd.TFRecordRandomAccess, write_tfrecord)


def content(reader):
    return {key: reader.get_feature(key, "txt") for key in reader}


@pytest.mark.parametrize("inputs", ["data", "data/s*"])
def test_refresh_follows_the_inputs(kind, tmp_path, monkeypatch, inputs):
    open_reader, write = kind
    first = write(tmp_path / "data/s0", {"a": b"1"})
    monkeypatch.chdir(tmp_path)
    reader = open_reader(iter([inputs]))
    monkeypatch.chdir("/")
    assert reader.refresh() is False
    write(tmp_path / "data/s1", {"b": b"2"})
    assert "b" not in reader
    assert (reader.refresh(), content(reader), reader.refresh()) == (True, {"a": b"1", "b": b"2"}, False)
    write(tmp_path / "data/s1", {"b": b"3", "c": b"4"})
    first.unlink()
    assert (reader.refresh(), content(reader)) == (True, {"b": b"3", "c": b"4"})
    write(tmp_path / "data/s2", {"d": b"5"})
    reader.rebuild_index()
    assert list(reader) == ["b", "c", "d"]


def test_refresh_scans_no_old_shard(tmp_path):
    old = write_tfrecord(tmp_path / "s0", {"a": bytes(200_000)})
    reader, times = tfd.TFRecordRandomAccess(tmp_path), old.stat()
    flip(old, 100_000)  # A scan would find this.
    os.utime(old, ns=(times.st_atime_ns, times.st_mtime_ns))
    write_tfrecord(tmp_path / "s1", {"b": b"2"})
    assert reader.refresh() and list(reader) == ["a", "b"]
    with pytest.raises(tfd.CorruptDataError):
        reader.rebuild_index()


def test_a_failed_refresh_keeps_the_old_version(kind, tmp_path):
    open_reader, write = kind
    write(tmp_path / "s0", {"a": b"1"})
    strict, passive = open_reader(tmp_path, on_duplicate="error"), open_reader(tmp_path, build="never")
    write(tmp_path / "s1", {"a": b"2"})
    with pytest.raises(tfd.StaleIndexError, match="tfd prebuild"):
        passive.refresh()
    with pytest.raises(tfd.SchemaError, match="repeated"):
        strict.refresh()
    assert content(strict) == content(passive) == {"a": b"1"}


def test_threads_read_whole_versions_during_refreshes(kind, tmp_path):
    open_reader, write = kind
    keys = [f"k{number}" for number in range(30)]

    def publish(version):
        # Each version has its keys at other positions, and sorts last.
        write(tmp_path / f"s{version:02d}", {key: b"%s %d" % (key.encode(), version) for key in keys})
        keys.append(keys.pop(0))

    publish(0)
    reader, asked, seen, done = open_reader(tmp_path, on_duplicate="last"), keys[:8], set(), threading.Event()

    def read():
        try:
            while not done.is_set():
                column = reader.get_batch(asked, {"txt": tfd.FixedLenFeature([], "string")})["txt"]
                names, versions = zip(*(value.decode().split() for value in column), strict=True)
                seen.add(list(names) == asked and len(set(versions)) == 1)
                done.wait(0.0001)
        except Exception as error:
            seen.add(error)

    threads = [threading.Thread(target=read) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        for version in range(1, 12):
            publish(version)
            assert reader.refresh()
            assert reader.get_feature("k0", "txt") == b"k0 %d" % version
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert seen == {True}


def worker(reader, pipe):
    pipe.send("ready")
    pipe.recv()
    pipe.send((content(reader), reader.refresh(), content(reader)))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_keeps_its_version_until_it_refreshes(tmp_path, method):
    for number in range(2):
        write_tfrecord(tmp_path / f"s{number}", {"ab"[number]: b"1"})
    reader, context = tfd.TFRecordRandomAccess(tmp_path), multiprocessing.get_context(method)
    before, (ours, theirs) = content(reader), context.Pipe()
    late = pickle.dumps(reader)
    process = context.Process(target=worker, args=(reader, theirs), daemon=True)
    process.start()
    theirs.close()
    ours.recv()
    write_tfrecord(tmp_path / "s2", {"c": b"2"})
    assert reader.refresh()
    ours.send("go")
    assert ours.recv() == (before, True, before | {"c": b"2"})
    process.join()
    assert content(pickle.loads(late)) == before


def test_sort_false_lets_the_last_listed_file_win(kind, tmp_path, log):
    open_reader, write = kind
    paths = [write(tmp_path / f"s{n}", {"a": b"%d" % n, f"only{n}": b""}) for n in range(3)]
    listed = [paths[0], paths[2], paths[1]]
    usual = open_reader(listed, on_duplicate="last")
    reader = open_reader(listed, on_duplicate="last", sort=False, build="never")
    assert (usual.get_feature("a", "txt"), reader.get_feature("a", "txt")) == (b"2", b"1")
    assert list(reader) == ["a", "only0", "only2", "only1"]
    assert content(pickle.loads(pickle.dumps(reader))) == content(reader)
    assert not reader.refresh()
    log("building")
    for sort in (True, False):  # Neither index has displaced the other.
        open_reader(listed, on_duplicate="last", sort=sort)
    assert not log("building")


def test_unique_keeps_the_winners(kind, tmp_path):
    write = kind[1]
    old, new = write(tmp_path / "s0", {"a": b"1", "b": b"1"}), write(tmp_path / "s1", {"c": b"2", "a": b"2"})

    def kept(ds):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            view = ds.unique()
            keys = [view.key(position) for position in range(len(view))]
            assert view.positions(keys).tolist() == list(range(len(view)))
        return " ".join(
            key + b"".join(s["txt"] if isinstance(s["txt"], list) else [s["txt"]]).decode()
            for key, s in zip(keys, view, strict=True)
        )

    assert kept(tfd.Dataset(tmp_path)) == "b1 c2 a2"
    assert kept(tfd.Dataset([new, old])) == "c2 a1 b1"
    assert kept(tfd.Dataset(tmp_path)[:3]) == "a1 b1 c2"
    assert kept(tfd.concat([tfd.Dataset(new), tfd.Dataset(old)])) == "c2 a1 b1"
    assert kept(tfd.Dataset(old).select([0, 1, 0])) == "b1 a1"
    assert kept(tfd.Dataset(old)) == "a1 b1"


def test_a_run_resumes_on_the_files_that_it_began_with(kind, tmp_path):
    write = kind[1]
    paths = [write(tmp_path / f"s{n}", {f"k{n}{i}": b"" for i in range(6)}) for n in (1, 3)]
    ds = tfd.Dataset(paths[::-1])
    sampler = tfd.Sampler(ds, 2, shuffle=True)
    batches = iter(sampler)
    next(batches)
    saved = json.loads(json.dumps({"files": ds.files, "state": sampler.state_dict()}))
    write(tmp_path / "s2", {"new": b""})
    with pytest.raises(tfd.InputError, match="`ds.files`"):
        tfd.Sampler(tfd.Dataset(tmp_path), 2, shuffle=True).load_state_dict(saved["state"])
    again = tfd.Dataset(saved["files"])
    resumed = tfd.Sampler(again, 2, shuffle=True)
    resumed.load_state_dict(saved["state"])
    assert [again.key(i) for batch in resumed for i in batch] == [
        ds.key(i) for batch in batches for i in batch
    ]


def around(value):
    """A shard's content, with this value beyond the ends that an open checks."""
    return {"a": bytes(40_000), "b": value, "c": bytes(40_000)}


@pytest.mark.parametrize("grows", [False, True])
def test_refresh_sees_a_shard_that_changed_only_in_its_middle(kind, tmp_path, grows):
    open_reader, write = kind
    path = write(tmp_path / "data/s0", around(b"old"))
    os.utime(path, (1, 1))
    reader, closed = open_reader(path.parent), open_reader(path.parent)
    assert reader.get_feature("b", "txt") == b"old"
    closed.close()
    readers = [reader, closed, pickle.loads(pickle.dumps(reader))]
    os.replace(write(tmp_path / "s0", around(b"new")), path)
    if grows:
        write(tmp_path / "data/s1", {"d": b""})
    for each in readers:
        assert (each.refresh(), each.get_feature("b", "txt"), each.refresh()) == (True, b"new", False)


def test_refresh_over_http(kind, tmp_path):
    open_reader, write = kind
    path = write(tmp_path / "s0", around(b"old"))
    with Server() as server:
        reader = open_reader(server.add(path.name, path.read_bytes()))
        assert (reader.get_feature("b", "txt"), reader.refresh()) == (b"old", False)
        server.add(path.name, write(tmp_path / "s0", around(b"new")).read_bytes())
        assert (reader.refresh(), reader.get_feature("b", "txt")) == (True, b"new")


def test_a_half_written_shard_is_taken_once_it_is_whole(kind, tmp_path):
    open_reader, write = kind
    write(tmp_path / "s0", {"z": b"1"})
    reader, path = open_reader(tmp_path), write(tmp_path / "s1", around(b"2"))
    os.truncate(path, 60_000)
    with pytest.raises(tfd.CorruptDataError, match="truncated"):
        reader.refresh()
    assert content(reader) == {"z": b"1"}
    write(tmp_path / "s1", around(b"2"))
    assert reader.refresh() and list(reader) == ["z", "a", "b", "c"]


@pytest.mark.parametrize("folder", ["run[1]", "run{1,2}"])
@pytest.mark.parametrize("inputs", ["d", "d/*", "d/s{0..0}.tfrecord"])
def test_the_first_working_directory_is_no_pattern(tmp_path, monkeypatch, folder, inputs):
    write_tfrecord(tmp_path / folder / "d/s0", {"ours": b""})
    write_tfrecord(tmp_path / "run1/d/s0", {"theirs": b""})
    monkeypatch.chdir(tmp_path / folder)
    reader = tfd.TFRecordRandomAccess(inputs)
    monkeypatch.chdir("/")
    assert not reader.refresh() and list(reader) == ["ours"]
