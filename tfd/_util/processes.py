"""Worker processes that answer calls from threads, with the data passed through shared memory.

That memory is a file without a name, so the system frees it however the processes end.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import mmap
import multiprocessing
import os
import pickle
import queue
import signal
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from multiprocessing.connection import Connection, wait
from multiprocessing.context import BaseContext
from typing import Any

import numpy as np

from tfd._util.cancel import POLL_SECONDS, check_cancelled
from tfd._util.fork import reset_after_fork
from tfd._util.machine import nameless_file
from tfd._util.threads import TaskGroup
from tfd.errors import Error

CALLS_PER_WORKER = 2  # So that a worker has its next call at hand.

_MOST_AT_ONCE = 1 << 30  # The system cuts a longer read or write short.
_ORPHAN_SECONDS = 2.0  # How long a worker may take to clean up once its parent is dead.

_START_ADVICE = (
    'A worker that is not forked imports your script, so put its work under `if __name__ == "__main__":`, '
    "and define your functions at the top level of a file."
)


class _Main(functools.partial[None]):
    """What a new process runs. Its pickle goes through a file, not the pipe that multiprocessing would use.

    A write to that pipe would wait until the child has imported the script, and for ever if it dies there.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        self.file = Connection(nameless_file())  # It must stay open until the process has started.
        self.file.send(functools.partial(self.func, *self.args))
        os.lseek(self.file.fileno(), 0, os.SEEK_SET)
        return Connection.recv, (self.file,)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_ORPHAN_SECONDS)
    os._exit(1)


def _run(target: Callable[..., None], *arguments: Any) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A fork inherits the parent's handler.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    target(*arguments)


class WorkerContext(BaseContext):
    """A multiprocessing context whose processes start side by side, and end when their parent dies.

    `start` is a start method, another context, or None for the default at the time of starting.
    """

    def __init__(self, start: str | BaseContext | None) -> None:
        self._start = multiprocessing.get_context(start) if isinstance(start, str) else start

    def get_context(self, method: str | None = None) -> Any:
        return (self._start or multiprocessing).get_context(method)

    def get_start_method(self, allow_none: bool = False) -> Any:
        return self.get_context().get_start_method()

    def Process(self, target: Callable[..., None], args: tuple[Any, ...], **options: Any) -> Any:
        return self.get_context().Process(target=_Main(_run, target, *args), **options)


class _WorkerTraceback(Exception):
    """Shows where in a worker an exception came from."""


def _exception(kind: str, pickled: bytes | None, text: str) -> BaseException:
    error: BaseException = Error(f"A worker raised {kind}, which cannot be pickled.")
    with contextlib.suppress(Exception):
        error = pickle.loads(pickled or b"")
    error.__cause__ = _WorkerTraceback(f"\n{text}")
    return error


def _tensor(data: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    return importlib.import_module("torch").from_numpy(data).view(dtype).reshape(shape)


class _Pickler(pickle.Pickler):
    """Keeps tensors out of the pickle, as protocol 5 does arrays, and takes views and any exception."""

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if isinstance(value, memoryview):
            return memoryview, (value.tobytes(),)
        if isinstance(value, BaseException):
            pickled = None
            with contextlib.suppress(Exception):
                pickled = pickle.dumps(value)
            return _exception, (type(value).__name__, pickled, "".join(traceback.format_exception(value)))
        if torch and type(value) is torch.Tensor and value.is_cpu and not value.requires_grad:
            with contextlib.suppress(RuntimeError):  # A sparse or empty one has no plain bytes.
                if value.numel():
                    data = value.contiguous().view(-1).view(torch.uint8).numpy()
                    return _tensor, (data, value.dtype, tuple(value.shape))
        return NotImplemented


class _Channel:
    """Carries one object at a time, either way. Only where its parts lie goes through the pipe.

    Before the parts there may be bytes that both sides use in place.
    """

    def __init__(self, pipe: Connection, memory: Connection) -> None:
        self.pipe, self.memory = pipe, memory  # A Connection can take any descriptor to a new process.
        self.unanswered = False
        self.shared = 0
        self._mapped: mmap.mmap | bytearray = bytearray()

    def share(self, size: int) -> memoryview:
        """Return the first bytes of the memory. They last until the worker answers."""
        if size > len(self._mapped):
            # Writing reports a lack of space, where touching a hole in the mapping would kill the process.
            if (end := os.fstat(self.memory.fileno()).st_size) < size:
                self._copy(os.pwritev, [memoryview(bytes(size - end))], end)
            self._mapped = mmap.mmap(self.memory.fileno(), 0)
        self.shared = size
        return memoryview(self._mapped)[:size]

    def send(self, value: Any, start: int = 0) -> None:
        file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
        _Pickler(file, 5, buffer_callback=buffers.append).dump(value)
        parts = [file.getbuffer(), *(buffer.raw() for buffer in buffers)]
        self._copy(os.pwritev, parts, start)
        self.pipe.send([start, *map(len, parts)])

    def receive(self, layout: list[int]) -> Any:
        parts = [np.empty(size, np.uint8).data for size in layout[1:]]
        self._copy(os.preadv, parts, layout[0])
        return pickle.loads(parts[0], buffers=parts[1:])

    def _copy(self, transfer: Callable[[int, Any, int], int], parts: list[memoryview], offset: int) -> None:
        for part in parts:
            while part:
                if not (count := transfer(self.memory.fileno(), [part[:_MOST_AT_ONCE]], offset)):
                    raise EOFError
                part, offset = part[count:], offset + count


def _serve(
    function: Callable[..., Any], prepare: Callable[[int], object], number: int, channels: list[_Channel]
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to act on.
    prepared = False
    with contextlib.suppress(EOFError, ConnectionError):
        while ready := wait([channel.pipe for channel in channels]):
            for channel in (each for each in channels if each.pipe in ready):
                argument, reports = channel.receive(layout := channel.pipe.recv())
                try:
                    if not prepared:
                        prepare(number)
                        prepared = True
                    extra = channel.pipe.send if reports else channel.share(layout[0])
                    channel.send((function(argument, extra), None))
                except Exception as error:
                    channel.send((None, error))


def _stop(owner: int, processes: list[Any], grace: float) -> None:
    for process in processes if owner == os.getpid() else ():
        if grace:
            process.terminate()
            process.join(grace)
        process.kill()
        process.join()


class WorkerPool:
    """Runs `function` in `count` processes, each of which first calls `prepare` with its number.

    They end when the pool is closed or collected, or when this process dies. With `grace`, closing sends
    SIGTERM, and kills only after so many seconds.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        prepare: Callable[[int], object],
        count: int,
        start: str | None,
        grace: float = 0,
    ) -> None:
        self._context = WorkerContext(start)
        self._pid, self._polling = os.getpid(), threading.Lock()
        self._processes: list[Any] = []
        self._idle: queue.SimpleQueue[tuple[Any, _Channel]] = queue.SimpleQueue()
        self.close = weakref.finalize(self, _stop, self._pid, self._processes, grace)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            channels = [self._start(on_failure, function, prepare, number) for number in range(count)]
            on_failure.pop_all()
        for turn in zip(*channels, strict=True):
            for pair in zip(self._processes, turn, strict=True):
                self._idle.put(pair)

    def _start(self, on_failure: contextlib.ExitStack, *arguments: Any) -> list[_Channel]:
        ours, theirs = [], []
        for _ in range(CALLS_PER_WORKER):
            (pipe, other), memory = self._context.Pipe(), Connection(nameless_file())
            # Closing our end stops a worker: one that Ctrl-C has kept out of the list, or whose parent died.
            reset_after_fork(on_failure.enter_context(pipe), Connection.close)
            ours.append(_Channel(pipe, memory))
            theirs.append(_Channel(other, memory))
        process = self._context.Process(_serve, (*arguments, theirs), name="tfd worker", daemon=True)
        try:
            process.start()
        except (EOFError, ConnectionError) as error:  # The fork server has died.
            raise Error(f"A worker process could not start. {_START_ADVICE}") from error
        finally:
            for channel in theirs:
                channel.pipe.close()
        self._processes.append(process)
        return ours

    def is_usable(self) -> bool:
        """Return whether the workers are this process's own, and all alive."""
        return self._pid == os.getpid() and all(self._exit_code(each) is None for each in self._processes)

    def _exit_code(self, process: Any, seconds: float = 0.0) -> int | None:
        with self._polling:  # Two threads that ask at once can both get it wrong.
            process.join(seconds)
            code: int | None = process.exitcode
            return code

    def call(self, argument: Any, on_progress: Callable[[int], None]) -> Any:
        """Return `function(argument, report)` from a worker. `report` passes numbers on to `on_progress`."""
        with contextlib.ExitStack() as stack:
            return self._result(*self._send(stack, lambda _: argument, True), on_progress)

    def submit(
        self,
        prepare: Callable[[Callable[[int], memoryview]], Any],
        group: TaskGroup,
        then: Callable[[Any], Any],
    ) -> Future[Any]:
        """Start `function(argument, memory)` in a worker. A thread of `group` applies `then` to its result.

        `prepare` returns the argument. It is given a function that allocates the shared `memory`.
        """
        with contextlib.ExitStack() as stack:
            process, channel = self._send(stack, prepare, False)
            check_cancelled()
            future = group.submit(lambda: then(self._result(process, channel, None)))
            release = stack.pop_all().close
        future.add_done_callback(lambda _: release())
        return future

    def _send(
        self, stack: contextlib.ExitStack, prepare: Callable[..., Any], reports: bool
    ) -> tuple[Any, _Channel]:
        """Send a call through an idle channel, which is taken until `stack` closes."""
        while True:
            check_cancelled()
            with contextlib.suppress(queue.Empty):
                process, channel = self._idle.get(timeout=POLL_SECONDS)
                break
        stack.callback(self._idle.put, (process, channel))
        with self._explaining(process):
            if channel.unanswered:  # Its caller was cancelled.
                self._answer(process, channel, None)
        argument = prepare(channel.share)
        with self._explaining(process):
            channel.send((argument, reports), channel.shared)
        channel.unanswered = True
        return process, channel

    def _result(self, process: Any, channel: _Channel, on_progress: Callable[[int], None] | None) -> Any:
        with self._explaining(process):
            result, error = self._answer(process, channel, on_progress)
        if error is not None:
            raise error
        return result

    @contextlib.contextmanager
    def _explaining(self, process: Any) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError):
            code = self._exit_code(process, 1.0) or 0
            end = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            advice = "If memory ran out, use fewer workers or smaller batches."
            if code == 1 and self._context.get_start_method() != "fork":  # It raised before it could serve.
                advice = _START_ADVICE
            raise Error(
                f"The worker process {process.pid} {end}. {advice} To debug your functions, use no workers."
            ) from None

    def _answer(self, process: Any, channel: _Channel, on_progress: Callable[[int], None] | None) -> Any:
        while True:
            if not channel.pipe.poll(POLL_SECONDS):
                check_cancelled()
                if self._exit_code(process) is not None:  # Its own children may be holding the pipe open.
                    raise EOFError
            elif isinstance(message := channel.pipe.recv(), list):
                channel.unanswered = False
                return channel.receive(message)
            elif on_progress is not None:
                on_progress(message)
