"""Making memory scarce, without root: another process takes it, so that the page cache cannot."""

import contextlib
import mmap
import multiprocessing
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.harness.suite import Unavailable
from tfd._util.machine import memory_bytes

_STEP = 64 << 20


def available_memory() -> int:
    """Bytes that are free, or that the kernel can free by emptying its caches."""
    return _meminfo("MemAvailable")


@contextlib.contextmanager
def leaving_free(size: int) -> Iterator[int]:
    """Hold all the machine's available memory but `size` bytes, and give how much is left."""
    if _meminfo("SwapTotal") or memory_bytes() < os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE * 0.9:
        raise Unavailable("the page cache cannot be limited where there is swap or a cgroup's memory limit")
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    process = spawn.Process(target=_hold, args=(size, theirs), daemon=True)
    process.start()
    theirs.close()
    try:
        yield ours.recv()
        if not process.is_alive():
            raise RuntimeError("the machine ran out of memory, and the process that held it was killed")
    finally:
        ours.close()
        process.kill()
        process.join()


def _hold(size: int, pipe: Any) -> None:
    Path("/proc/self/oom_score_adj").write_text("1000")  # If memory runs out, this process is the one to go.
    held = []
    while available_memory() > size:
        block = mmap.mmap(-1, _STEP, mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # Huge pages only make the filling quicker.
            block.madvise(mmap.MADV_HUGEPAGE)
        block[:: mmap.PAGESIZE] = b"\1" * (_STEP // mmap.PAGESIZE)
        held.append(block)
    pipe.send(available_memory())
    pipe.poll(None)  # Until the other end closes, however its process ends.


def _meminfo(field: str) -> int:
    meminfo = Path("/proc/meminfo")
    if not meminfo.exists():
        raise Unavailable(f"free memory is read from {meminfo}, which this system lacks")
    return int(dict(line.split()[:2] for line in meminfo.read_text().splitlines())[f"{field}:"]) * 1024
