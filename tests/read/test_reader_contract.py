"""What right answers alone do not show: how files are read, on how many threads, and under what lock."""

import json
import logging
import os
import shlex
import shutil
import struct
import threading
import time
from contextlib import suppress
from io import BytesIO
from pathlib import Path

import pytest

import tfd
from tests.support import (
    ROOT,
    assert_holds,
    example,
    keyed,
    run_python,
    write_keyed,
    write_records,
    write_shards,
)
from tests.support.tar import base256, header, member, write_tar
from tfd import TFRecordRandomAccess, _core
from tfd._util import machine as probes
from tfd.cli import main

needs_proc = pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")


@pytest.fixture
def machine(monkeypatch):
    """`machine(...)` has the operating system report this type of file system, memory and count of CPUs."""
    real_open, sysconf = open, os.sysconf

    def forget():
        for value in vars(probes).values():
            getattr(value, "cache_clear", bool)()

    def machine(mount="ext4", memory=1 << 40, cpus=2):
        proc = {"/proc/self/mounts": f"disk / {mount} rw 0 0".encode(), "/proc/self/cgroup": b""}
        sizes = {"SC_PAGE_SIZE": 1, "SC_PHYS_PAGES": memory}

        def open_file(name, *rest, **more):
            return BytesIO(proc[name]) if name in proc else real_open(name, *rest, **more)

        monkeypatch.setattr("builtins.open", open_file)
        monkeypatch.setattr(os, "sysconf", lambda name: sizes.get(name) or sysconf(name))
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(cpus))
        forget()

    yield machine
    forget()


@pytest.fixture
def on_scan(log):
    """`on_scan(function)` has the thread that starts to scan a shard call that function first."""
    logger, functions = logging.getLogger("tfd"), []

    def watch(record):
        for function in functions if record.getMessage().startswith("scanning ") else ():
            function()
        return True

    logger.addFilter(watch)
    yield functions.append
    logger.removeFilter(watch)


def held(paths):
    """How many of the files are mapped, and how many are open."""
    maps = Path("/proc/self/maps").read_text()
    opened = set()
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):  # Another thread has closed it.
            opened.add(os.readlink(link))
    return sum(str(path) in maps for path in paths), sum(str(path) in opened for path in paths)


def same_hash(start):
    """A key of 16 bytes whose second word cancels what its first did to the hash's state."""
    product = ((0x243F6A8885A308D3 + 16) ^ int.from_bytes(start, "little")) * 0x9E3779B97F4A7C15
    return start + ((product >> 64) ^ (product & (2**64 - 1)) ^ 1).to_bytes(8, "little")


def test_keys_of_one_hash_are_told_apart(tmp_path, io):
    *keys, absent = (same_hash(b"key %04d" % n) for n in range(4))
    assert len({_core.hash_key(key) for key in [*keys, absent]}) == 1
    path = write_keyed(tmp_path / "a.tfrecord", keys)
    reader = TFRecordRandomAccess(path, io=io, on_duplicate="error")
    assert [reader.get_raw(key) for key in keys] == list(map(keyed, keys))
    assert list(reader.get_batch(keys, {"key": tfd.FixedLenFeature((), bytes)})["key"]) == keys
    assert tfd.Dataset(path, io=io).positions(keys).tolist() == [0, 1, 2]
    assert absent not in reader and reader.get_raw(absent) is None


def with_section(index, name, data):
    """An index file with one more section, by docs/internals/index-format.md."""
    count, table, size = struct.unpack_from("<IQQ", index, 12)
    entries = index[table:size] + struct.pack("<48sQQ", name, table, len(data))
    sections = index[32:table] + data.ljust(64, b"\0")
    body = index[:12] + struct.pack("<IQQ", count + 1, table + 64, size + 128) + sections + entries
    sums = [_core.crc32c(body[at : at + 4096]) for at in range(0, len(body), 4096)]
    return body + struct.pack(f"<{len(sums)}I", *sums) + b"TFDINDEX"


def test_a_section_from_a_later_release_is_passed_over(tmp_path):
    _, keys = write_shards(tmp_path)
    index = Path(tfd.prebuild(tmp_path)[0].index_file)
    index.write_bytes(later := with_section(index.read_bytes(), b"later", b"table"))
    assert_holds(TFRecordRandomAccess(tmp_path, build="never"), keys)
    assert index.read_bytes() == later


@needs_proc
@pytest.mark.parametrize(
    "case",
    ["local", "nfs4", "fuse.gcsfuse", pytest.param("many", marks=pytest.mark.slow), "large", "little memory"],
)
def test_auto_maps_only_what_is_local_few_and_fits(tmp_path, machine, case):
    paths, keys = write_shards(tmp_path)
    for number in range(4094 if case == "many" else 0):
        (tmp_path / f"t-{number}.tfrecord").touch()
    opener = TFRecordRandomAccess
    if case == "large":
        opener, paths = tfd.TarRandomAccess, [tmp_path / f"{number}.tar" for number in range(3)]
        for path in paths:
            with path.open("wb") as file:  # Mostly a hole.
                file.write(
                    member(f"{path.stem}.txt", b"text") + header(f"{path.stem}.bin", base256(22 << 30))
                )
                file.truncate(file.tell() + (22 << 30) + 1024)
    opener(tmp_path).close()
    size = sum(map(os.path.getsize, paths))
    machine(
        case if case in ("nfs4", "fuse.gcsfuse") else "ext4", size if case == "little memory" else 1 << 40
    )
    for io, mapped in [("auto", case == "local"), ("mmap", True), ("pread", False)]:
        with opener(tmp_path, io=io) as reader:
            if case == "large":
                assert [reader.get_feature(path.stem, "txt") for path in paths] == [b"text"] * 3
            else:
                assert_holds(reader, keys)
            assert held(paths) == ((3, 0) if mapped else (0, 3)), io


@needs_proc
def test_file_pool_size_bounds_the_descriptors(tmp_path):
    paths, keys = write_shards(tmp_path, 6)
    with TFRecordRandomAccess(tmp_path, file_pool_size=2, io="pread") as reader:
        assert_holds(reader, keys)
        assert held(paths) == (0, 2)


@needs_proc
@pytest.mark.parametrize("kind", ["ext4", "nfs4"])
def test_use_pread_opens_every_file_before_the_first_read(tmp_path, machine, kind):
    paths, keys = write_shards(tmp_path, 6)
    TFRecordRandomAccess(tmp_path).close()
    machine(kind)
    with TFRecordRandomAccess(tmp_path, file_pool_size=2, use_pread=True, eager_open_workers=3) as reader:
        assert held(paths) == (0, 6)
        assert_holds(reader, keys)
        assert held(paths) == (0, 6)


@pytest.mark.parametrize(
    "options, threads", [({"max_workers": 3}, 3), ({"max_workers": 3, "use_multiprocessing": False}, 1)]
)
def test_the_build_runs_on_as_many_threads_as_asked(tmp_path, on_scan, options, threads):
    _, keys = write_shards(tmp_path, 6)
    seen = set()
    on_scan(lambda: seen.add(threading.get_ident()))
    on_scan(threading.Barrier(threads, timeout=30).wait)
    assert_holds(TFRecordRandomAccess(tmp_path, **options), keys)
    assert len(seen) == threads


@needs_proc
@pytest.mark.parametrize("kind, cpus, workers", [("ext4", 4, 4), ("nfs4", 4, 32), ("nfs4", 24, 48)])
def test_the_default_workers_of_prebuild(tmp_path, capsys, machine, kind, cpus, workers):
    write_shards(tmp_path)
    machine(kind, cpus=cpus)
    assert main(["prebuild", f"{tmp_path}/*.tfrecord"]) == 0
    assert f"Using {workers} worker threads" in capsys.readouterr().out


def lock_for_another_host(path, age=0):
    path.write_text(
        json.dumps({"host": "other", "pid": 1, "token": "theirs", "heartbeat": time.time() - age})
    )


@pytest.mark.parametrize("age, waits", [(295, True), (301, False)])
def test_a_lock_beats_every_30_seconds_and_is_abandoned_after_300(tmp_path, monkeypatch, age, waits):
    lock, slept, timeouts, wait = tmp_path / "a.index.lock", [], set(), threading.Event.wait
    lock_for_another_host(lock, age)
    # Off a local disk, the builder also sleeps, once the lock is its own.
    monkeypatch.setattr(time, "sleep", lambda _: "theirs" in lock.read_text() and slept.append(lock.unlink()))
    monkeypatch.setattr(
        threading.Event, "wait", lambda self, timeout=None: timeouts.add(timeout) or wait(self, timeout)
    )
    assert len(TFRecordRandomAccess(write_keyed(tmp_path / "a.tfrecord", "a"))) == 1
    assert bool(slept) == waits and 30 in timeouts


@needs_proc
def test_a_lock_that_a_rival_overwrites_is_not_held(tmp_path, monkeypatch, machine, on_scan):
    """Where O_EXCL lets two processes in, the one whose text stays in the file builds."""
    machine("nfs4")
    lock, events = tmp_path / "a.index.lock", []

    def rival(_):
        events.append("theirs" if json.loads(lock.read_text())["token"] == "theirs" else "ours")
        if len(events) == 1:
            lock_for_another_host(lock)
        elif len(events) == 2:
            lock.unlink()

    monkeypatch.setattr(time, "sleep", rival)
    on_scan(lambda: events.append("scan"))
    TFRecordRandomAccess(write_keyed(tmp_path / "a.tfrecord", "a"))
    assert events == ["ours", "theirs", "ours", "scan"]


def test_after_prebuild_no_reader_scans(tmp_path, log):
    records, tars = tmp_path / "records", tmp_path / "tars"
    write_shards(records)
    tars.mkdir()
    write_tar(tars / "a.tar", "a.jpg", "b.jpg")
    assert main(["prebuild", str(records)]) == main(["prebuild", str(tars)]) == 0
    assert len(log("scanning")) == 4
    assert len(TFRecordRandomAccess(records)) == len(tfd.Dataset(records)) == 12
    for rule in [{}, {"key_rule": "first_dot"}, {"key_rule": "last_dot"}]:
        assert len(tfd.TarRandomAccess(tars, **rule)) == len(tfd.Dataset(tars, **rule)) == 2
    assert log("scanning") == []


@pytest.mark.parametrize("shards", [1, 6])
@pytest.mark.parametrize("own_options", [False, True])
def test_the_command_that_build_never_prints_builds_that_index(tmp_path, shards, own_options):
    paths = [
        write_records(tmp_path / f"it's {n}.tfrecord", [example(key=n, id=n)]) for n in range(shards + 1)
    ]
    options = {"key_feature_name": "id", "index_file": tmp_path / "my index"} if own_options else {}
    with pytest.raises(tfd.StaleIndexError) as caught:
        TFRecordRandomAccess(paths[:shards], build="never", **options)
    assert main(shlex.split(str(caught.value).partition("Build it with: tfd ")[2])) == 0
    assert len(TFRecordRandomAccess(paths[:shards], build="never", **options)) == shards


def test_the_errors_share_one_base():
    errors = [tfd.CorruptDataError, tfd.StaleIndexError, tfd.SchemaError, tfd.InputError]
    assert all(issubclass(error, tfd.Error) for error in errors)
    assert [error for error in errors if issubclass(error, ValueError)] == [tfd.SchemaError, tfd.InputError]


def test_a_missing_extension_fails_at_import(tmp_path):
    shutil.copytree(ROOT / "tfd", tmp_path / "tfd", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    code = """
        import sys
        # An editable install's finder would supply the checkout's extension.
        sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder)]
        import tfd
    """
    error = run_python(code, cwd=tmp_path, check=False).stderr.splitlines()[-1]
    assert error.startswith(("ImportError", "ModuleNotFoundError")) and "_core" in error


def test_an_interrupted_command_is_silent(tmp_path, on_scan, capsys):
    def interrupt():
        raise KeyboardInterrupt

    on_scan(interrupt)
    assert main(["keys", str(write_keyed(tmp_path / "a.tfrecord", "a"))]) == 130
    assert capsys.readouterr() == ("", "")


def test_prebuild_does_not_settle_for_the_cache(tmp_path, monkeypatch, capsys, cache_dir):
    write_shards(tmp_path)
    real_open = os.open

    def read_only(name, flags, *rest, **more):
        if flags & os.O_CREAT and str(name).startswith(str(tmp_path)):
            raise PermissionError(13, "Permission denied", name)
        return real_open(name, flags, *rest, **more)

    monkeypatch.setattr(os, "open", read_only)
    assert main(["prebuild", str(tmp_path)]) == 1
    assert "--index-file" in capsys.readouterr().err
    assert list(cache_dir.iterdir()) == []


@pytest.mark.parametrize("command", ["prebuild", "show"])
@pytest.mark.parametrize("option", ["--key=id", "--on-corrupt=skip"])
def test_options_that_a_tfds_directory_refuses(tmp_path, capsys, command, option):
    folder = shutil.copytree(ROOT / "tests/data/steps-index-v1", tmp_path / "toy")
    assert main([command, str(folder), option]) == 2
    assert "do not apply to a TFDS directory" in capsys.readouterr().err


@needs_proc
@pytest.mark.parametrize("workers, threads", [(3, 3), (64, 5)])
def test_eager_open_workers_open_files_together_off_a_local_disk(
    tmp_path, monkeypatch, machine, workers, threads
):
    paths = [write_records(tmp_path / f"{n}.tfrecord", [example(key=n)]) for n in range(5)]
    tfd.prebuild(paths)
    machine("nfs4")
    started, together, run = [], threading.Barrier(threads, timeout=30), threading.Thread.run

    def run_together(thread):
        started.append(thread)
        together.wait()
        run(thread)

    monkeypatch.setattr(threading.Thread, "run", run_together)
    reader = TFRecordRandomAccess(paths, use_pread=True, eager_open_workers=workers, check_fresh=False)
    assert reader.get_feature(4, "key") == 4
    assert len(started) == threads
