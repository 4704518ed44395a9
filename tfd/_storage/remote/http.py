"""A file that is read by ranged HTTP requests, from a web server or object storage."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import os
import re
import time
from typing import TYPE_CHECKING, cast

from tfd._storage.remote.client import SilenceLimit, Straggler, client
from tfd._storage.remote.links import Link, Links, NeedsFsspec
from tfd._storage.remote.objects import ObjectFile, quoted, version_of
from tfd._storage.remote.retry import HttpStatus, changed, is_untrusted, retrying_async
from tfd._storage.store import IO_EXECUTOR, File, FileInfo, Location
from tfd._util.loop import run_on_loop, run_on_thread
from tfd._util.threads import Executor
from tfd.errors import InputError

if TYPE_CHECKING:
    from aiohttp import ClientResponse

    from tfd._storage.remote.stores import FsspecStore

BLOCK_BYTES = 2 << 20

_BLOCKS = 64  # In flight for one file.
_HEAD_BYTES = 1024
_SKIP_BYTES = 1 << 20  # Reading past this much beats a new request.
_RANGELESS_BYTES = 64 << 20  # How deep a single read goes into a file whose server ignores ranges.
_ERROR_BYTES = 4096  # How much is read of a body that is not the file's.
_MAX_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)
_CONTENT_RANGE = re.compile(r"\s*bytes[ =]+(?:(\d+)-(\d+)|\*)/(\d+|\*)\s*", re.IGNORECASE)

_log = logging.getLogger("tfd")
_FSSPEC = Executor(IO_EXECUTOR.limit)  # Not a shared one, whose threads may all be waiting for these calls.


class _Response:
    """One response. `offset` is the position in the file of its next byte, and `end` that of its end.

    It `is_ambiguous` if a server that mishandles ranges would answer so too, and the file would seem shorter.
    """

    straggler = math.inf  # The seconds of silence after which to repeat the request.

    def __init__(self, body: ClientResponse, version_header: str, start: int, stop: int | None) -> None:
        self._body, self._chunk = body, memoryview(b"")
        self._loop, self._pid = asyncio.get_running_loop(), os.getpid()
        self.status, headers, length = body.status, body.headers, body.content_length
        asks_range = start > 0 or stop is not None
        ranged = _CONTENT_RANGE.fullmatch(headers.get("content-range", ""))
        self.total = int(ranged[3]) if ranged and ranged[3] != "*" else None
        version = headers.get(version_header)
        version = quoted(version) if version_header == "etag" else version
        self.version = version_of(version or headers.get("last-modified")) or None
        self.offset, self.end, self.is_ambiguous, self.is_file = 0, None, False, True
        self.is_chunked = "chunked" in headers.get("transfer-encoding", "").lower()
        if self.status == 200 and ranged and ranged[1]:
            size = int(ranged[2]) + 1 - int(ranged[1])
            if size != self.total and length in (None, size):  # As `rclone serve s3` sends a range.
                self.status = 206
        self.ends_by_hanging_up = self.status == 200 and length is None and not self.is_chunked
        if self.status == 200:
            self.total = self.end = length
            self.is_ambiguous = asks_range and (stop is None or (length or 0) <= stop - start)
        elif self.status == 206 and ranged and ranged[1] and int(ranged[1]) <= start <= int(ranged[2]):
            self.offset, self.end = int(ranged[1]), int(ranged[2]) + 1
            if length not in (None, self.end - self.offset):
                raise ConnectionError("the response's length is not that of its range")
        elif self.status == 416 and asks_range:
            self.offset = self.end = start
            self.version, self.is_ambiguous = None, start < (self.total or 1)
        else:
            self.is_file = False

    async def rest(self, file: File) -> bytes:
        """Read a body that is not the file's, so that the connection can be used again."""
        text = b""
        with contextlib.suppress(Exception):  # The status is the answer.
            while len(text) < _ERROR_BYTES and (chunk := await self._body.content.readany()):
                text += chunk
        file.count(0, len(text))
        return text

    async def fill(self, buffer: memoryview, start: int, file: File) -> None:
        """Fill `buffer` with the bytes from `start`, unless the response ends first. See `offset`."""
        content, stop = self._body.content, start + len(buffer)
        while self.offset < stop and self.offset != self.end:
            if not self._chunk and content.at_eof():
                if self.end is not None:
                    raise ConnectionResetError("the response ended early")
                self.end = self.offset
            elif not self._chunk:
                self._chunk = memoryview((await content.readchunk())[0])
                file.count(0, len(self._chunk))
            at = self.offset - start
            size = min(len(self._chunk), -at if at < 0 else min(stop, self.end or stop) - self.offset)
            if at >= 0:
                buffer[at : at + size] = self._chunk[:size]
            self._chunk, self.offset = self._chunk[size:], self.offset + size
        if self.offset == self.end and self.is_chunked:
            await self.rest(file)

    def reaches(self, offset: int) -> bool:
        """Return whether to read on to `offset`, rather than make a new request."""
        if self._pid != os.getpid():
            return False
        if self.status == 200:
            return offset >= self.offset
        return self.end is not None and self.offset <= offset < min(self.end, self.offset + _SKIP_BYTES)

    def close(self) -> None:
        """Hang up, from any thread. A response that has arrived whole has given its connection back."""
        if self._body.connection is not None and self._pid == os.getpid():
            self._loop.call_soon_threadsafe(self._body.close)

    __del__ = close


class HttpFile(ObjectFile):
    """Opening asks the server nothing. `read_range` is one request, and `read_into` reads on in one response.

    All reads of one open file are of one version of it. Where a link is refused, fsspec reads instead.
    """

    def __init__(self, store: FsspecStore, location: Location, links: Links) -> None:
        super().__init__(store, location)
        self._links = links
        self._seen: tuple[int | None, int | None] | None = None  # The size and version in the first response.
        self._has_ranges = True
        self._hung_up_at = -1  # The furthest that a response without a length has reached.
        self._stream: list[_Response] = []  # Where ranges are of no use, the one response that is read on.

    async def fetch_size(self) -> None:
        """HEAD would do, but a signed URL does not allow it."""
        if self._links.gives_info:
            self._links.forget_redirect(self._location)  # It may lead to another file by now.
            head = memoryview(bytearray(_HEAD_BYTES))
            with contextlib.suppress(NeedsFsspec):
                self.head = bytes(head[: await self._read(head, 0, self._stream, bounded=True)])
                assert self._seen is not None
                self._info = FileInfo(cast(int, self._seen[0]), self._seen[1] or 0)  # A size may be None.
            if self._has_ranges:
                self.close()
        self._info = self._info or await run_on_thread(self._stat, executor=_FSSPEC)

    def _probe(self) -> FileInfo:
        if self._info is None:
            run_on_loop(self.fetch_size)
        return cast(FileInfo, self._info)

    async def _get(self, link: Link, start: int, stop: int | None, repeats: int) -> _Response:
        """Make one request. Each repeat of a straggler waits longer, in case the whole server is slower."""
        wanted = {"Range": f"bytes={start}-{'' if stop is None else stop - 1}"} if start or stop else {}
        self.count(1, 0)
        straggler = client().straggler_seconds(link) * 4**repeats
        with SilenceLimit(self._links.timeout, straggler):
            body = await client().get(link, wanted, repeats > 0)
            response = _Response(body, self._links.version_header, start, stop)
            if not response.is_file:
                raise HttpStatus(response.status, body.headers, await response.rest(self))
        if response.status != 200:  # Without ranges, a repeat would have to start from the first byte.
            response.straggler = straggler
        return response

    async def _request(self, start: int, stop: int | None, repeats: int) -> _Response:
        """Make a request. Follow redirects, and replace a link that has expired."""
        links, location = self._links, self._location
        link, learned = links.cached(location), False
        # A refusal may mean only that a link is old. Credentials can end before it does.
        may_be_old = link is not None and (link.is_redirect or link.expires < math.inf)
        for _ in range(_MAX_REDIRECTS):
            link = link or await run_on_thread(
                links.make, location, time.monotonic(), executor=links.executor
            )
            try:
                return await self._get(link, start, stop, repeats)
            except HttpStatus as answer:
                if answer.status in _REDIRECTS and (target := answer.headers.get("location")):
                    link = links.redirect(location, link, target, answer.headers.getall("set-cookie", []))
                    continue
                if answer.is_temporary:
                    raise
                links.forget(location)
                if not learned and links.learn_from(answer, link):
                    learned = True
                elif not may_be_old:
                    if links.has_fallback and answer.status not in (404, 410):
                        raise NeedsFsspec from None
                    raise
                link, may_be_old = None, False
            except OSError as error:
                if links.has_fallback and is_untrusted(error):  # The file system may know other authorities.
                    raise NeedsFsspec from None
                raise
        links.forget(location)
        raise ValueError("too many redirects")

    async def _open(self, start: int, stop: int | None, repeats: int) -> _Response:
        response = await self._request(start, stop, repeats)
        if response.is_ambiguous:
            response.close()
            response = await self._request(0, None, repeats)
        found = response.total, response.version
        known = self._seen = self._seen or found
        self.version_read = response.version or self.version_read
        self._has_ranges = response.status != 200
        if known != found and any(
            None not in (old, new) and old != new for old, new in zip(known, found, strict=True)
        ):
            response.close()
            raise changed(self._location)
        if stop is not None and start - response.offset > _RANGELESS_BYTES:
            response.close()
            raise InputError(
                f"The server of {self.path} ignores Range requests, so the file can only be read in order. "
                "Download it, or serve it from one that honours them."
            )
        return response

    async def _read(self, buffer: memoryview, offset: int, held: list[_Response], bounded: bool) -> int:
        """Fill `buffer` from the response in `held`, or from new ones, resuming at the byte reached."""
        at, stop = offset, offset + len(buffer)

        async def read_on(repeats: int) -> bool:
            nonlocal at
            if held and not held[0].reaches(at):
                held.pop().close()
            if not held:
                held.append(await self._open(at, stop if bounded else None, repeats))
            response, start = held[0], at
            try:
                with SilenceLimit(self._links.timeout, response.straggler, lambda: response.offset):
                    await response.fill(buffer[at - offset :], at, self)
            finally:
                at = max(at, response.offset)
            if at == start and response.ends_by_hanging_up and response.offset != self._hung_up_at:
                self._hung_up_at = max(response.offset, self._hung_up_at)  # A second one must confirm it.
                raise ConnectionResetError("the response has no length, and may have ended early")
            return at not in (start, response.total)

        async def request() -> None:
            repeats = 0
            async with client().turns:
                while at < stop:
                    try:
                        if not await read_on(repeats):
                            return
                    except BaseException as error:
                        if held:
                            held.pop().close()
                        if isinstance(error, Straggler):
                            repeats += 1
                            continue
                        if isinstance(error, Exception):  # The first URL may lead to a server that works.
                            self._links.forget_redirect(self._location)
                        raise

        await retrying_async(self._location, request, lambda: at)
        return at - offset

    def _read_through_fsspec(self, buffer: memoryview, offset: int) -> int:
        got = super().read_range(buffer, offset)
        if self._links.usable:
            self._links.usable = False
            _log.info("reading %s through fsspec, since a direct request was refused", self.path)
        found = self._stat()
        self.version_read = found.version
        if self._info not in (None, found):
            raise changed(self._location)
        return got

    def read_range(self, buffer: memoryview, offset: int) -> int:
        return run_on_loop(self.fetch_range, buffer, offset)

    async def fetch_range(self, buffer: memoryview, offset: int) -> int:
        if self._links.usable:
            with contextlib.suppress(NeedsFsspec):
                return await self._read(buffer, offset, [], bounded=True)  # Dropping the response closes it.
        return await run_on_thread(self._read_through_fsspec, buffer, offset, executor=_FSSPEC)

    def blocks(self) -> tuple[int, int] | None:
        return (BLOCK_BYTES, _BLOCKS) if self.size is not None and self._has_ranges else None

    async def fetch_block(self, buffer: memoryview, offset: int) -> int:
        if not self._has_ranges:  # A server may stop honouring them in the middle of a file.
            return 0
        if await self.fetch_range(buffer, offset) < len(buffer):
            raise changed(self._location)
        return len(buffer)

    def read_into(self, buffer: memoryview, offset: int) -> int:
        return run_on_loop(self._read, buffer, offset, self._stream, False)

    def close(self) -> None:
        while self._stream:
            self._stream.pop().close()
