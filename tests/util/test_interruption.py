"""Leaving an iteration early, Ctrl-C, and forking in the middle of one."""

import signal
import threading
import time

import pytest

import tfd
from tests.support import example, remote, run_python, start_python, write_keyed, write_records
from tests.support.servers import Server
from tests.support.tar import write_tars
from tfd._util.cancel import sleep
from tfd._util.threads import Executor, ordered_map

FORK = """
    import os, signal, sys, tfd
    from tfd import wds

    kind, path = sys.argv[1:]
    spec = {"key": tfd.FixedLenFeature([], "bytes")}
    items = iter({
        "scan": lambda: tfd.read_tfrecords(path, features=spec, batch_size=1),
        "records": lambda: tfd.read_records(path),
        "wds": lambda: wds.WebDataset(path),
    }[kind]())
    next(items)
    if os.fork() == 0:
        signal.alarm(20)
        try:
            print(1 + sum(1 for _ in items), flush=True)
        except tfd.Error as error:
            print("refused" if "forked" in str(error) else error, flush=True)
        del items
        sys.exit(0)
    assert os.wait()[1] == 0
    print(1 + sum(1 for _ in items))
"""


@pytest.mark.parametrize("source", ["scan", "records", "wds", "wds pipe", "records http", "wds http"])
def test_after_a_fork_the_child_goes_on_or_raises_and_the_parent_is_unharmed(tmp_path, source):
    kind, _, via = source.partition(" ")
    if kind == "wds":
        path = write_tars(tmp_path, 1, 100, size=150_000)[0][0]
    else:
        path = write_records(tmp_path / "a.tfrecord", [example(key="k", x=bytes(300_000))] * 100)
    with Server() as server:
        url = {"": path, "pipe": f"pipe:cat {path}", "http": server.add(path.name, path.read_bytes())}[via]
        child, parent = run_python(FORK, kind, url).stdout.splitlines()
    assert child in ("100", "refused")
    assert parent == "100"


def test_break_stops_a_slow_function(tmp_path):
    calls = []

    def slow(sample):
        calls.append(time.sleep(0.1 if len(calls) >= 50 else 0))
        return sample

    dataset = tfd.Dataset(write_keyed(tmp_path / "a.tfrecord", map(str, range(500)))).map(slow)
    before, batches = set(threading.enumerate()), iter(tfd.Loader(dataset, 50, threads=1))
    next(batches)
    batches.close()
    assert 50 <= len(calls) < 75
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize("wait", ["function", "server"])
def test_ctrl_c_ends_a_loader_that_waits(tmp_path, wait):
    code = """
        import signal, sys, time, tfd
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        dataset = tfd.Dataset(sys.argv[1])
        def wait(sample):
            print("waiting", flush=True)
            time.sleep(600)
        if sys.argv[2] == "server":
            print("open", flush=True)
            time.sleep(1)
        list(tfd.Loader(dataset.map(wait) if sys.argv[2] == "function" else dataset, 4))
    """
    with Server() as server:
        url = server.add("a.tfrecord", remote.shard())
        child = start_python(code, url, wait)
        child.stdout.readline()
        if wait == "server":
            server.latency, server.requests = 600, []
            while not server.requests and child.poll() is None:
                time.sleep(0.01)
        child.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in child.communicate(timeout=10)[1]


def test_cancelling_reaches_nested_tasks():
    started, ended = threading.Event(), threading.Event()

    def inner(_):
        started.set()
        try:
            sleep(600)
        finally:
            ended.set()

    outer = ordered_map(lambda n: n and list(ordered_map(inner, [0], 1)), [0, 1], 2)
    assert next(outer) == 0
    assert started.wait(10)
    outer.close()
    assert ended.wait(10)


def test_callers_of_one_executor_share_its_limit():
    shared = Executor(3)

    def names(_):
        return set(ordered_map(lambda _: time.sleep(0.005) or threading.current_thread(), range(20), shared))

    assert len(set().union(*ordered_map(names, range(4), 4))) == 3
