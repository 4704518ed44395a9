"""The share of CPU time that holds the GIL. One over it bounds the cores that threads can keep busy."""

import ctypes
import functools
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable

from benchmarks.harness.suite import Unavailable

# The profiling timer interrupts whichever thread is running. Python's own handlers run later, on another.
_HANDLER = b"""
int PyGILState_Check(void);
_Atomic long ticks[2];
void on_tick(int signal) { ticks[PyGILState_Check()]++; }
"""
_TICK_SECONDS = 0.001


@functools.cache
def _library() -> ctypes.PyDLL:
    if not shutil.which("cc"):
        raise Unavailable("this system lacks a C compiler")
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/handler.so"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", path, "-x", "c", "-"], input=_HANDLER, check=True)
        return ctypes.PyDLL(path)


def gil_share(take: Callable[[], int], seconds: float) -> tuple[float, float]:
    """Call `take`, which returns a count of items, for so much CPU time.

    Returns the GIL's share of that time, and the CPU seconds for an item. Neither needs a quiet machine.
    """
    ticks = (ctypes.c_long * 2).in_dll(_library(), "ticks")
    ticks[0] = ticks[1] = items = 0
    ctypes.CDLL(None).signal(signal.SIGPROF, _library().on_tick)
    began = time.process_time()
    signal.setitimer(signal.ITIMER_PROF, _TICK_SECONDS, _TICK_SECONDS)
    try:
        while not items or not sum(ticks) or time.process_time() < began + seconds:
            items += take()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return ticks[1] / sum(ticks), (time.process_time() - began) / items
