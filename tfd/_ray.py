"""Indexes, converts and summarizes files on a Ray cluster."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import logging
import os
import socket
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from tfd._index.scanning import scan_shard
from tfd._storage.store import TEMP_SUFFIX, Location
from tfd._tools.convert.archive import Job, convert_archive
from tfd._tools.convert.transaction import Converted
from tfd._util.imports import require_extra
from tfd._util.progress import Progress
from tfd._util.resources import Closing
from tfd._version import __version__
from tfd.errors import Error, InputError

if TYPE_CHECKING:
    from tfd._index.config import IndexConfig
    from tfd._index.layout import Part

_RETRIES = 3
_MAX_IN_FLIGHT = 512
_POLL_SECONDS = 0.2
_CONNECT_SECONDS = 10


def _attempt(version: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Run a task. An expected error is returned, so that it keeps its type and gains no traceback."""
    try:
        if version != __version__:
            raise Error(
                f"The Ray node {socket.gethostname()} has tfd {__version__}. Install {version} there."
            )
        return function(*arguments)
    except FileNotFoundError as error:
        where = f"on the Ray node {socket.gethostname()}. Every node needs the data at the same path"
        return FileNotFoundError(error.errno, f"{error.strerror or error} {where}", error.filename)
    except (Error, OSError, ImportError, MemoryError) as error:
        return error


def _scan(config: IndexConfig) -> Part:
    with Progress("indexing", None) as progress:
        return scan_shard(config, config.paths[0], progress)


@contextlib.contextmanager
def _marker_beside(output: Location) -> Iterator[str | None]:
    """Make a file by which a node can tell that it shares the output's folder. A URL needs none."""
    if output.local_path is None:
        yield None
        return
    os.makedirs(folder := os.path.dirname(output.text), exist_ok=True)
    with tempfile.NamedTemporaryFile(prefix=".", suffix=TEMP_SUFFIX, dir=folder) as marker:
        yield marker.name


def _convert(job: Job, marker: str | None) -> Converted:
    # Or the output would stay on the node's own disk, and --delete would remove the only lasting copy.
    if marker and not os.path.exists(marker):
        raise InputError(
            f"The Ray node {socket.gethostname()} does not share {os.path.dirname(job.output.text)} with "
            "this machine. Choose an output directory that every node has at the same path."
        )
    return convert_archive(job)


def _require_listener(address: str) -> None:
    """Raise if nothing listens at the address. Ray itself would keep trying for many minutes."""
    try:
        parts = urlsplit(address if "://" in address else "//" + address)
        if parts.port is not None:
            socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Ray cluster answers at {address}: {error}. Give the address that `ray start --head` printed."
        ) from None


class Cluster(Closing):
    """Indexes and converts on Ray, with at most `limit` tasks begun whose results are not yet taken.

    With no address it does as `ray.init()` does: it joins the cluster in $RAY_ADDRESS or on this machine, or
    else starts one of its own. A connection that the process already has is used, and left open.
    """

    def __init__(self, address: str | None = None, limit: int | None = None) -> None:
        self._ray = ray = require_extra("ray", "ray[data]", "--ray")
        self._ours = not ray.is_initialized()
        if self._ours:
            address = address or os.environ.get("RAY_ADDRESS") or None
            if address:
                _require_listener(address)
            os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
            try:
                ray.init(address, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
            except (ConnectionError, RuntimeError, ValueError) as error:
                raise Error(f"Ray did not start or connect: {error}") from None
        # Twice the CPUs keeps them busy, and shows an autoscaler that there is more to do.
        cpus = int(ray.cluster_resources().get("CPU", 0))
        self.limit = limit or min(2 * max(1, cpus), _MAX_IN_FLIGHT)
        self._task = ray.remote(num_cpus=1, max_retries=_RETRIES)(_attempt)

    def _result(self, task: Any, path: Location | str) -> Any:
        try:
            result = self._ray.get(task)
        except self._ray.exceptions.RayError as error:
            raise Error(f"Ray could not finish {path}: {error}") from None
        if isinstance(result, Exception):
            raise result
        return result

    def scan(
        self, config: IndexConfig, paths: list[Location], progress: Progress
    ) -> Iterator[tuple[Location, Part]]:
        """Index files as a `Scanner` does, with a task for each."""
        waiting, running = iter(paths), dict[Any, Location]()
        try:
            while True:
                for path in itertools.islice(waiting, self.limit - len(running)):
                    alone = dataclasses.replace(config, paths=(path,))
                    running[self._task.remote(__version__, _scan, alone)] = path
                if not running:
                    return
                task = self._ray.wait(list(running))[0][0]
                path = running.pop(task)
                part = self._result(task, path)
                progress.add(part.shard.size)
                yield path, part
        finally:
            self._cancel(list(running))

    def map(self, function: Callable[..., Any], calls: Iterable[tuple[Any, ...]]) -> Iterator[Any]:
        """Yield the result for each tuple of arguments, in order."""
        tasks = (self._task.remote(__version__, function, *arguments) for arguments in calls)
        running = list(itertools.islice(tasks, self.limit))
        try:
            while running:
                yield self._result(running[0], "a task")
                running = [*running[1:], *itertools.islice(tasks, 1)]
        finally:
            self._cancel(running)

    def convert(self, job: Job, progress: Callable[[int], None]) -> Converted:
        """Convert one archive on a node. Up to `limit` threads may call this at once."""
        with _marker_beside(job.output) as marker:
            task = self._task.remote(__version__, _convert, job, marker)
            try:
                while not self._ray.wait([task], timeout=_POLL_SECONDS)[0]:
                    progress(0)  # Raises once the run is cancelled.
            except BaseException:
                self._cancel([task])
                raise
        result: Converted = self._result(task, job.source)
        return result

    def _cancel(self, tasks: list[Any]) -> None:
        if tasks and self._ray.is_initialized():
            for task in tasks:
                self._ray.cancel(task)
            self._ray.wait(tasks, num_returns=len(tasks), timeout=2, fetch_local=False)  # Time to tidy up.

    def close(self) -> None:
        if self._ours:
            self._ours = False
            self._ray.shutdown()
