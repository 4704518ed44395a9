"""Running a function in another process, and what a process costs in memory."""

import compileall
import multiprocessing
import os
import resource
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from benchmarks import ROOT
from benchmarks.harness.suite import Unavailable

T = TypeVar("T")


def compile_tfd() -> None:
    """Before a process's start is timed: leave the package as pip does, and has done for the peers."""
    compileall.compile_dir(ROOT / "tfd", quiet=1)


def in_fresh_process(function: Callable[..., T], *arguments: Any) -> T:
    """Call a module-level function in a new interpreter, and return or raise as it does."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, _restore_start_method) as pool:
        return pool.submit(function, *arguments).result()


def _restore_start_method() -> None:
    # A spawned process spawns its own workers too, which would slow peers that fork by default.
    multiprocessing.set_start_method(None, force=True)


def in_forked_process(function: Callable[[], T]) -> T:
    """Call any function, a closure too, in a fork of this process, as a data loader's worker is made."""
    fork = multiprocessing.get_context("fork")
    receiver, sender = fork.Pipe(duplex=False)
    child = fork.Process(target=lambda: sender.send(function()))
    child.start()
    sender.close()
    try:
        result: T = receiver.recv()
    except EOFError:
        raise RuntimeError("the forked process ended without a result") from None
    finally:
        receiver.close()
        child.join()
    return result


def private_memory(pid: int | None = None) -> int:
    """Bytes that only one process, by default this one, can use: `Private_Dirty` of smaps_rollup.

    Clean pages of mapped files belong to the page cache and are left out. Pages of a mapped file
    that are not yet written back would count, so sync such files first.
    """
    rollup = Path(f"/proc/{pid or 'self'}/smaps_rollup")
    if not rollup.exists():
        raise Unavailable(f"private memory is read from {rollup}, which this system lacks")
    fields = dict(line.split()[:2] for line in rollup.read_text().splitlines()[1:])
    return int(fields["Private_Dirty:"]) * 1024


def peak_memory() -> int:
    """The most that this process has had resident, mapped files included, plus that of its largest child.

    Its own `ru_maxrss` would not do: that starts from the peak of the process that started it.
    """
    return (_status("VmHWM") + resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss) * 1024


def anonymous_memory() -> int:
    """Resident bytes that no file backs: the heap, stacks and buffers, shared ones too."""
    return _status("RssAnon", "RssShmem") * 1024


def cpu_seconds() -> float:
    """The CPU time of this process, and of its children that have ended."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def other_threads() -> int:
    """This process's threads, native ones too, except the one that asks."""
    return _status("Threads") - 1


@contextmanager
def sampling(measure: Callable[[], int]) -> Iterator[list[int]]:
    """Give a list that gets the result of `measure` every 10 ms while the block runs."""
    samples, done = [measure()], threading.Event()

    def sample() -> None:
        while not done.wait(0.01):
            samples.append(measure())

    threading.Thread(target=sample, daemon=True).start()
    try:
        yield samples
    finally:
        done.set()


def _status(*fields: str) -> int:
    status = Path("/proc/self/status")
    if not status.exists():
        raise Unavailable(f"memory and threads are read from {status}, which this system lacks")
    lines = status.read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.partition(":")[0] in fields)


@contextmanager
def silenced() -> Iterator[None]:
    """Discard standard output, that of child processes too."""
    sys.stdout.flush()
    saved = os.dup(1)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
