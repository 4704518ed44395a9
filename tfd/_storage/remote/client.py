"""The HTTP client: aiohttp, on the event loop that fsspec's file systems use too.

libcurl takes a fifth less CPU, and over TLS two fifths less. But s3fs, gcsfs and adlfs bring aiohttp anyway,
and users' options for web servers, such as an `SSLContext`, are made for it. Both keep hundreds of requests
in flight on one thread.

Import this module with `import_late`, since aiohttp is optional and slow to load.
"""

from __future__ import annotations

import asyncio
import collections
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any

import aiohttp

from tfd._storage.remote.pacing import Pacer
from tfd._storage.store import most_requests
from tfd._util.cancel import check_cancelled

if TYPE_CHECKING:
    from tfd._storage.remote.links import Link

_IDLE_SECONDS = 15.0  # S3 closes an idle connection after about 20.
_HEADER_BYTES = 64 << 10  # The most in one line. aiohttp's 8 KiB is too little for some signed URLs.
_TICK_SECONDS = 0.025
_READ_BYTES = 1 << 20  # From a socket at once. With asyncio's 256 KiB, a run of images takes two turns.

# A request is a straggler once it has been silent for this many times the server's usual wait.
_STRAGGLER_FACTOR = 4
_STRAGGLER_MIN_SECONDS = 0.4
_STRAGGLER_FIRST_SECONDS = 5.0  # Until the server has answered a few requests.


class Straggler(TimeoutError):
    """A request was silent for far longer than recent ones, and is best repeated at once."""


class SilenceLimit:
    """Interrupts a coroutine's block once `progress` has stood still for the shorter of these times.

    aiohttp's own timeouts miss a stalled upload, and silence after an interim response. They also go by the
    clock. This counts the client's ticks, so that a busy or suspended process does not blame the server.
    """

    def __init__(self, timeout: float, straggler: float = math.inf, progress: Callable[[], int] = int):
        self._seconds, self._is_straggler = min(timeout, straggler), straggler < timeout
        self._progress, self._reached, self._silent = progress, progress(), -_TICK_SECONDS

    def __enter__(self) -> None:
        self._task: Any = asyncio.current_task()
        self._limits = client().watch(self)

    def tick(self) -> None:
        before, self._reached = self._reached, self._progress()
        self._silent = self._silent + _TICK_SECONDS if self._reached == before else 0
        if self._silent >= self._seconds:
            self._limits.remove(self)
            self._task.cancel()

    def __exit__(self, kind: object, *_: object) -> None:
        self._limits.discard(self)
        if kind is asyncio.CancelledError and self._silent >= self._seconds:
            check_cancelled()
            getattr(self._task, "uncancel", int)()  # From Python 3.11 on, a task remembers its cancellation.
            error = Straggler if self._is_straggler else TimeoutError
            raise error(f"the server was silent for {self._seconds:.3g} s") from None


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
        self._limits: set[SilenceLimit] = set()
        self._is_ticking, self._pacer = False, Pacer(asyncio.get_running_loop())

    def watch(self, limit: SilenceLimit) -> set[SilenceLimit]:
        """Tick a limit until it leaves the set. A timer for each would add a tenth to a request's cost."""
        self._limits.add(limit)
        if not self._is_ticking:
            self._is_ticking = True
            asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)
        return self._limits

    def _tick(self) -> None:
        self._is_ticking = bool(self._limits)
        if self._is_ticking:
            asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)
        for limit in list(self._limits) if self._pacer.has_caught_up() else ():
            limit.tick()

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
        transport: Any = response.connection and response.connection.transport
        if hasattr(transport, "max_size"):
            transport.max_size = _READ_BYTES
        return response


def client() -> Client:
    """Return the running loop's client. A forked child has a new loop, and never touches its parent's."""
    attributes = vars(asyncio.get_running_loop())
    found: Client = attributes.get("_tfd_client") or attributes.setdefault("_tfd_client", Client())
    return found
