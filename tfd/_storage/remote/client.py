"""The HTTP client: aiohttp, on the event loop that fsspec's file systems use too.

libcurl takes a fifth less CPU, and over TLS two fifths less. But s3fs, gcsfs and adlfs bring aiohttp anyway,
and users' options for web servers, such as an `SSLContext`, are made for it. Both keep hundreds of requests
in flight on one thread.

Import this module with `import_late`, since aiohttp is optional and slow to load.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import aiohttp

from tfd._storage.store import most_requests
from tfd._util.cancel import check_cancelled

if TYPE_CHECKING:
    from tfd._storage.remote.links import Link

_IDLE_SECONDS = 15.0  # S3 closes an idle connection after about 20.
_HEADER_BYTES = 64 << 10  # The most in one line. aiohttp's 8 KiB is too little for some signed URLs.
_STEPS = 16

# A request is a straggler once it has been silent for this many times the server's usual wait.
_STRAGGLER_FACTOR = 4
_STRAGGLER_MIN_SECONDS = 0.4
_STRAGGLER_FIRST_SECONDS = 5.0  # Until the server has answered a few requests.


class Straggler(TimeoutError):
    """A request was silent for far longer than recent ones, and is best repeated at once."""


class _Watch:
    def __init__(self, seconds: float, progress: Callable[[], int]) -> None:
        self.task: Any = asyncio.current_task()
        self._later = asyncio.get_running_loop().call_later
        self._interval, self._progress = min(seconds, 1e6) / _STEPS, progress
        self.silent_steps, self._reached = 0, progress()
        self.timer = self._later(self._interval, self._step)

    def _step(self) -> None:
        before, self._reached = self._reached, self._progress()
        self.silent_steps = self.silent_steps + 1 if self._reached == before else 0
        if self.silent_steps == _STEPS:
            self.task.cancel()
        else:
            self.timer = self._later(self._interval, self._step)


@contextlib.contextmanager
def silence_limit(
    timeout: float, straggler: float = math.inf, progress: Callable[[], int] = int
) -> Iterator[None]:
    """Interrupt a coroutine's block once `progress` has stood still for the shorter of these times.

    aiohttp's own timeouts miss a stalled upload, and silence after an interim response. They also go by the
    clock. This counts steps, so that a busy or suspended process does not blame the server.
    """
    watch = _Watch(min(timeout, straggler), progress)
    try:
        yield
    except asyncio.CancelledError:
        check_cancelled()
        if watch.silent_steps < _STEPS:
            raise
        getattr(watch.task, "uncancel", int)()  # From Python 3.11 on, a task remembers its cancellation.
        kind = Straggler if straggler < timeout else TimeoutError
        raise kind(f"the server was silent for {min(timeout, straggler):.3g} s") from None
    finally:
        watch.timer.cancel()


async def response_to(request: Awaitable[aiohttp.ClientResponse]) -> aiohttp.ClientResponse:
    """Wait for a response. aiohttp gives one that it cannot parse the status 400, which is not retried."""
    try:
        return await request
    except (aiohttp.ClientHttpProxyError, aiohttp.TooManyRedirects):
        raise
    except aiohttp.ClientResponseError:
        raise ConnectionError("the response is not valid HTTP") from None


def _session(**options: Any) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, **options),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(),
        auto_decompress=False,
        read_bufsize=1 << 20,
        max_line_size=_HEADER_BYTES,
        max_field_size=_HEADER_BYTES,
    )


class Client:
    """The connections of one process. A request holds one of the `turns` for as long as it reads."""

    def __init__(self) -> None:
        self.turns = asyncio.Semaphore(most_requests())
        self._pooled, self._unpooled = _session(keepalive_timeout=_IDLE_SECONDS), _session(force_close=True)
        # How long each server's latest answers took to begin.
        self._waits: dict[str, collections.deque[float]] = {}

    def straggler_seconds(self, link: Link) -> float:
        if len(waits := sorted(self._waits.get(link.server, ()))) < 4:
            return _STRAGGLER_FIRST_SECONDS
        return max(_STRAGGLER_MIN_SECONDS, _STRAGGLER_FACTOR * waits[len(waits) * 9 // 10])

    async def get(self, link: Link, headers: Mapping[str, str], is_repeat: bool) -> aiohttp.ClientResponse:
        """Ask for a link, and follow no redirect. The repeat of a straggler gets a new connection."""
        started, session = time.monotonic(), self._unpooled if is_repeat else self._pooled
        request = {**link.request, "headers": {**link.request["headers"], **headers}}
        response = await response_to(session.get(**request, allow_redirects=False))
        self._waits.setdefault(link.server, collections.deque(maxlen=64)).append(time.monotonic() - started)
        return response


def client() -> Client:
    """Return the running loop's client. A forked child has a new loop, and never touches its parent's."""
    attributes = vars(asyncio.get_running_loop())
    found: Client = attributes.get("_tfd_client") or attributes.setdefault("_tfd_client", Client())
    return found
