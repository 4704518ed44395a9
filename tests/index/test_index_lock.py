"""Of many processes that start together, one builds."""

import glob
import json
import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import tfd
from tests.support import assert_holds, cut, start_python, write_keyed, write_shards
from tfd import TFRecordRandomAccess
from tfd._index import lock
from tfd._storage.store import temp_name

OPEN = """
    import logging, sys, time, tfd, tfd._index.lock
    folder, pause = sys.argv[1], float(sys.argv[2])
    tfd._index.lock.HEARTBEAT_SECONDS = 0.05

    class Slow(logging.Handler):
        def emit(self, record):
            if record.getMessage().startswith("scanning "):
                print("scanning", flush=True)
                time.sleep(pause)

    logging.getLogger("tfd").addHandler(Slow())
    logging.getLogger("tfd").setLevel("DEBUG")
    opener = tfd.TFRecordRandomAccess
    print("ready", flush=True)
    sys.stdin.readline()
    reader = opener(folder)
    print("read", sum(reader.get_feature(key, "key") == key.encode() for key in reader))
"""


@pytest.fixture
def start():
    """Starts processes that open a folder at the same moment and pause in each shard's scan."""
    started = []

    def start(count, folder, pause):
        processes = [start_python(OPEN, folder, pause) for _ in range(count)]
        started.extend(processes)
        for process in processes:
            assert process.stdout.readline() == "ready\n", process.stderr.read()
        for process in processes:
            process.stdin.write("\n")
            process.stdin.flush()
        return processes

    yield start
    for process in started:
        with process:
            process.kill()


def finish(processes):
    lines = []
    for process in processes:
        out, err = process.communicate(timeout=30)
        assert process.returncode == 0, err
        lines += out.splitlines()
    return sorted(lines)


def open_in_thread(path):
    """A thread that opens `path`, and the list its reader lands in. A hang then fails only one test."""
    readers = []
    thread = threading.Thread(target=lambda: readers.append(TFRecordRandomAccess(path)), daemon=True)
    thread.start()
    return thread, readers


def write_lock(path, host, pid, age):
    path.write_text(json.dumps({"host": host, "pid": pid, "token": "theirs", "heartbeat": time.time() - age}))


def dead_pid():
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as process:
        return process.pid


def test_one_of_many_processes_builds(tmp_path, start):
    paths, _ = write_shards(tmp_path)
    assert finish(start(5, tmp_path, 0.05)) == ["read 12"] * 5 + ["scanning"] * 3
    assert len(os.listdir(tmp_path)) == len(paths) + 1


def test_one_of_many_threads_builds(tmp_path, log):
    _, keys = write_shards(tmp_path, 3, 500)
    with ThreadPoolExecutor(8) as pool:
        readers = list(pool.map(TFRecordRandomAccess, [tmp_path] * 8))
    assert len(log("building")) == 1
    for reader in readers:
        assert_holds(reader, keys)


@pytest.mark.parametrize("reaped", [True, False], ids=["reaped", "zombie"])
def test_the_others_finish_when_the_builder_is_killed(tmp_path, start, reaped):
    if not reaped and sys.platform != "linux":
        pytest.skip("a zombie is told from a live process through /proc")
    _, keys = write_shards(tmp_path)
    (builder,) = start(1, tmp_path, 600)
    assert builder.stdout.readline() == "scanning\n"
    others = start(3 if reaped else 1, tmp_path, 0)
    time.sleep(0.2)
    assert all(process.poll() is None for process in others)
    builder.kill()
    if reaped:
        builder.wait()
    assert finish(others).count("read 12") == len(others)
    assert_holds(TFRecordRandomAccess(tmp_path, build="never"), keys)
    assert not list(tmp_path.glob("*.lock"))


def test_the_heartbeat_is_in_the_content(tmp_path, start):
    (builder,) = start(1, write_keyed(tmp_path / "a.tfrecord", "x"), 600)
    assert builder.stdout.readline() == "scanning\n"
    beats, deadline = set(), time.monotonic() + 10
    while len(beats) < 3 and time.monotonic() < deadline:
        text = (tmp_path / "a.index.lock").read_text()
        if text:
            content = json.loads(text)
            assert (content["host"], content["pid"]) == (socket.gethostname(), builder.pid)
            beats.add(content["heartbeat"])
        time.sleep(0.01)
    assert len(beats) == 3


@pytest.mark.parametrize("owner", ["dead here", "silent elsewhere"])
def test_an_abandoned_lock_is_replaced(tmp_path, owner):
    path = write_keyed(tmp_path / "a.tfrecord", "x")
    if owner == "dead here":
        write_lock(tmp_path / "a.index.lock", socket.gethostname(), dead_pid(), 0)
    else:
        write_lock(tmp_path / "a.index.lock", "elsewhere", os.getpid(), lock.STALE_SECONDS + 1)
    thread, readers = open_in_thread(path)
    thread.join(10)
    assert_holds(readers[0], "x")
    assert sorted(os.listdir(tmp_path)) == ["a.index", "a.tfrecord"]


@pytest.mark.parametrize(("module", "call"), [(os, "unlink"), (glob, "glob")])
def test_clearing_an_abandoned_lock_spares_the_next_builders_file(tmp_path, monkeypatch, module, call):
    """The next builder starts just after this waiter removes the lock, or just before it lists the folder."""
    lock_file, original = tmp_path / "a.index.lock", getattr(module, call)
    dead, live = (tmp_path / temp_name("a.index") for _ in range(2))
    write_lock(lock_file, socket.gethostname(), dead_pid(), 0)
    dead.touch()

    def overtaken(path):
        if not live.exists() and (call == "glob" or path == str(lock_file)):
            os.remove(lock_file)
            live.touch()
        return original(path)

    monkeypatch.setattr(module, call, overtaken)
    with lock.try_lock(str(tmp_path / "a.index")) as mine:
        assert not mine
    assert live.exists() and (call == "glob" or not dead.exists())


@pytest.mark.parametrize("content", [b"", b'{"pid": "x", "heartbeat": null}'])
def test_an_unreadable_lock_does_not_block_for_ever(tmp_path, monkeypatch, content):
    monkeypatch.setattr(lock, "STALE_SECONDS", 0.1)
    (tmp_path / "a.index.lock").write_bytes(content)
    thread, readers = open_in_thread(write_keyed(tmp_path / "a.tfrecord", "x"))
    thread.join(20)
    assert_holds(readers[0], "x")


def test_a_live_lock_of_another_host_is_respected_whatever_its_mtime(tmp_path):
    lock_file = tmp_path / "a.index.lock"
    write_lock(lock_file, "elsewhere", dead_pid(), 0)
    os.utime(lock_file, (0, 0))
    thread, readers = open_in_thread(write_keyed(tmp_path / "a.tfrecord", "x"))
    thread.join(0.4)
    assert thread.is_alive()
    assert json.loads(lock_file.read_text())["token"] == "theirs"
    lock_file.unlink()
    thread.join(10)
    assert_holds(readers[0], "x")


def test_a_lock_is_read_back_after_writing(tmp_path, monkeypatch):
    """On a network file system a rival's O_EXCL may succeed too, and its write may show late."""
    lock_file = tmp_path / "a.index.lock"
    moves = iter([lambda: write_lock(lock_file, "elsewhere", 1, 0), lock_file.unlink])
    monkeypatch.setattr(lock, "is_local_disk", lambda path: False)
    monkeypatch.setattr(time, "sleep", lambda seconds: next(moves)())
    with lock.try_lock(str(tmp_path / "a.index")) as mine:
        assert not mine and next(moves, None) is None


def test_a_fresh_index_needs_no_lock(tmp_path):
    path = write_keyed(tmp_path / "a.tfrecord", "x")
    TFRecordRandomAccess(path)
    write_lock(tmp_path / "a.index.lock", "elsewhere", 1, 0)
    thread, readers = open_in_thread(path)
    thread.join(10)
    assert_holds(readers[0], "x")


def test_a_lone_builder_never_sleeps(tmp_path, monkeypatch):
    _, keys = write_shards(tmp_path)
    sleeps = []
    monkeypatch.setattr(time, "sleep", sleeps.append)
    assert_holds(TFRecordRandomAccess(tmp_path), keys)
    assert sleeps == []


def test_a_failed_build_leaves_nothing_behind(tmp_path):
    paths, _ = write_shards(tmp_path)
    cut(paths[1], 3)
    with pytest.raises(tfd.CorruptDataError):
        TFRecordRandomAccess(tmp_path)
    assert sorted(tmp_path.iterdir()) == paths
