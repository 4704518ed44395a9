"""Runs conversions in forked processes, since with small samples one interpreter is the limit.

Where a fork is not safe, the work stays on the calling thread. Spawning would import the user's script again.
"""

from __future__ import annotations

import contextlib
import gc
import os
import queue
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from tfd._tools.convert.archive import Converted, Job, convert_archive
from tfd._util.resources import Closing
from tfd.errors import Error

if TYPE_CHECKING:
    from multiprocessing.connection import Connection


def _serve(pipe: Connection, inherited: list[Connection]) -> NoReturn:
    """Answer each job with numbers for its progress, then its outcome. A closed pipe abandons the job."""
    try:
        gc.freeze()  # The parent's garbage is not ours to finalize.
        for other in inherited:
            other.close()
        while True:
            job = pipe.recv()
            try:
                pipe.send(convert_archive(job, pipe.send))
            except Exception as error:
                pipe.send(error)
    finally:
        os._exit(0)


class Workers(Closing):
    """A pool of `count` processes, each used by one thread at a time. Make it before any thread starts."""

    def __init__(self, count: int) -> None:
        self._children: dict[int, Connection] = {}
        self._idle: queue.SimpleQueue[Connection] = queue.SimpleQueue()
        if count > 1 and sys.platform == "linux" and threading.active_count() == 1:
            with contextlib.suppress(OSError):  # No more processes are allowed.
                for _ in range(count):
                    self._fork()

    def _fork(self) -> None:
        from multiprocessing.connection import Pipe

        ours, theirs = Pipe()
        with theirs:
            if not (pid := os.fork()):
                _serve(theirs, [ours, *self._children.values()])
        self._children[pid] = ours
        self._idle.put(ours)

    def convert(self, job: Job, progress: Callable[[int], None]) -> Converted:
        try:
            pipe = self._idle.get_nowait()
        except queue.Empty:
            return convert_archive(job, progress)
        try:
            pipe.send(job)
            while isinstance(answer := pipe.recv(), int):
                progress(answer)
        except (EOFError, OSError):
            raise Error(
                f"The process converting {job.source} was killed. If memory ran out, use fewer workers."
            ) from None
        self._idle.put(pipe)
        if isinstance(answer, Converted):
            return answer
        raise answer

    def close(self) -> None:
        for pipe in self._children.values():
            pipe.close()
        while self._children:
            with contextlib.suppress(ChildProcessError):  # SIGCHLD is ignored.
                os.waitpid(self._children.popitem()[0], 0)
