"""Putting files into the page cache and taking them out, without root."""

import ctypes
import mmap
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from benchmarks.harness.suite import Unavailable


def warm(paths: Iterable[Path]) -> None:
    """Leave the files in the page cache, and clean, so that no write-back runs during a measure."""
    buffer = bytearray(1 << 20)
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            os.fsync(file.fileno())
            while file.readinto(buffer):
                pass


def evict(paths: Iterable[Path]) -> None:
    """Drop the files from the page cache, and check that it worked. Close whatever maps them first."""
    if not hasattr(os, "posix_fadvise"):
        raise Unavailable("eviction needs posix_fadvise, which this system lacks")
    for path in paths:
        with open(path, "rb") as file:
            for _ in range(5):  # pages that read-ahead is still filling survive a try
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                if _resident_share(file.fileno()) <= 0.01:
                    break
            else:
                raise Unavailable(f"{path} stays in the page cache: it is mapped, or not on a disk")


def _resident_share(descriptor: int) -> float:
    mincore = ctypes.CDLL(None, use_errno=True).mincore
    mincore.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)
    with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as mapping:
        pages = np.zeros(-(-len(mapping) // mmap.PAGESIZE), np.uint8)
        address = np.frombuffer(mapping, np.uint8).ctypes.data
        if mincore(address, len(mapping), pages.ctypes.data):
            raise OSError(ctypes.get_errno(), "mincore failed")
    return float((pages & 1).mean())
