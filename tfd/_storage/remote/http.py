"""A file on a web server, over the session of fsspec's HTTP file system.

That file system's own reads hide the status and the headers, which tell whether the range was honoured and
whether the file is still the same, and they lose what had arrived when a connection drops.
"""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING, Any

from tfd._storage.remote.objects import version_of
from tfd._storage.remote.retry import HttpStatus, changed, retrying
from tfd._storage.store import File, Location
from tfd._util.fork import leave_to_parent
from tfd._util.imports import require_extra
from tfd.errors import InputError

if TYPE_CHECKING:
    from tfd._storage.remote.stores import FsspecStore

_HEAD_BYTES = 1024
_SKIP_BYTES = 1 << 20  # Reading past this much beats a new request.
_RANGELESS_BYTES = 64 << 20  # How deep a single read goes into a file whose server ignores ranges.
_CONNECT_SECONDS = 30
_SILENCE_SECONDS = 120


class _Body:
    """One response. `offset` is the place in the file of its next byte, and `end` that of its end."""

    def __init__(self, store: FsspecStore, url: str, start: int, stop: int | None) -> None:
        self._store, self._url, self._pid = store, url, os.getpid()
        self._response: Any = store.run(self._request, start, stop)
        status, headers = self._response.status, self._response.headers
        ranged = re.fullmatch(r"bytes (?:(\d+)-(\d+)|\*)/(\d+|\*)", headers.get("Content-Range", "").strip())
        self.total = int(ranged[3]) if ranged and ranged[3] != "*" else None
        self.version = headers.get("ETag", "").removeprefix("W/") or headers.get("Last-Modified")
        self.offset, self.end = 0, None
        if status == 200:
            self.total = self.end = self._response.content_length
        elif status == 206 and ranged and ranged[1] and int(ranged[1]) <= start <= int(ranged[2]):
            self.offset, self.end = int(ranged[1]), int(ranged[2]) + 1
        elif status == 416:
            self.offset = self.end = start
            self.total, self.version = self.total if start else 0, None
        else:
            self.close()
            raise HttpStatus(status)

    async def _request(self, start: int, stop: int | None) -> Any:
        fs, aiohttp = self._store.fs, require_extra("aiohttp", "aiohttp", "Reading URLs")
        options = dict(fs.kwargs)
        wanted = {"Range": f"bytes={start}-{'' if stop is None else stop - 1}", "Accept-Encoding": "identity"}
        options["headers"] = {**options.get("headers", {}), **wanted}
        if "timeout" not in fs.client_kwargs:
            timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=_SILENCE_SECONDS)
            options.setdefault("timeout", timeout)
        # A signed URL is already encoded, and must be sent as it is.
        full = self._url
        target = require_extra("yarl", "aiohttp", "Reading URLs").URL(
            full, encoded="%" in full and " " not in full
        )
        return await (await fs.set_session()).get(target, auto_decompress=False, **options)

    async def _take(self, size: int) -> bytes:
        content = self._response.content
        # Once the connection has failed, aiohttp's public calls withhold what had arrived before.
        arrived = getattr(content, "_read_nowait", None) if content.exception() else None
        data: bytes = (arrived and arrived(size)) or await content.read(size)
        return data

    async def _fill(self, buffer: memoryview, offset: int, done: list[int]) -> None:
        while done[0] < len(buffer) and self.offset != self.end:
            skipping = offset + done[0] - self.offset
            data = await self._take(min(skipping, _SKIP_BYTES) or len(buffer) - done[0])
            if not data and self.end is not None:
                raise ConnectionResetError("the response ended early")
            if not data:
                self.end = self.offset
            self.offset += len(data)
            if not skipping:
                buffer[done[0] : done[0] + len(data)] = data
                done[0] += len(data)

    def fill(self, buffer: memoryview, offset: int, done: list[int]) -> None:
        """Go on filling `buffer`, which stands for the file from `offset`. `done` counts, even on failure."""
        self._store.run(self._fill, buffer, offset, done)

    def close(self) -> None:
        if self._pid != os.getpid():
            leave_to_parent(self._response)
        elif not (loop := self._store.fs.loop).is_closed():
            # This keeps the connection if the whole body has come, and closes it otherwise.
            loop.call_soon_threadsafe(self._response.release)


class HttpFile(File):
    """Opening asks the server nothing. `read_at` is one ranged request; `read_into` keeps one running."""

    def __init__(self, store: FsspecStore, location: Location) -> None:
        self.path, self._store, self._location = location.text, store, location
        self._facts: tuple[int | None, str | None] | None = None
        self._head = b""
        self._stream: list[_Body] = []

    def _probe(self) -> tuple[int | None, str | None]:
        # Not HEAD, which a signed URL does not allow.
        if self._facts is None:
            head = memoryview(bytearray(_HEAD_BYTES))
            self._head = bytes(head[: self._read(head, 0, self._stream, bounded=True)])
        assert self._facts is not None
        return self._facts

    @property
    def size(self) -> int | None:  # type: ignore[override]
        return self._probe()[0]

    @property
    def version(self) -> int:  # type: ignore[override]
        return version_of(self._probe()[1])

    def _open(self, start: int, stop: int | None) -> _Body:
        body = _Body(self._store, self._location.path, start, stop)
        known, found = self._facts, (body.total, body.version)
        self._facts, self.version_read = known or found, version_of(body.version) or None
        if known and any(
            None not in (old, new) and old != new for old, new in zip(known, found, strict=True)
        ):
            body.close()
            raise changed(self._location)
        if stop is not None and start - body.offset > _RANGELESS_BYTES:
            body.close()
            raise InputError(
                f"The server of {self.path} ignores Range requests, so the file can only be read in order. "
                "Download it, or serve it from one that honours them."
            )
        return body

    def _read(self, buffer: memoryview, offset: int, held: list[_Body], bounded: bool) -> int:
        """Fill `buffer` from the response in `held`, or from new ones, resuming at the byte reached."""
        done = [0]

        def request() -> int:
            while done[0] < len(buffer):
                at = offset + done[0]
                if held and not self._continues(held[0], at):
                    held.pop().close()
                if not held:
                    held.append(self._open(at, offset + len(buffer) if bounded else None))
                body, before = held[0], done[0]
                try:
                    body.fill(buffer, offset, done)
                except BaseException:
                    held.pop().close()
                    raise
                if done[0] == before or (body.total is not None and body.offset >= body.total):
                    break
            return done[0]

        return retrying(self._location, request, lambda: done[0])

    @staticmethod
    def _continues(body: _Body, offset: int) -> bool:
        if body._pid != os.getpid():
            return False  # The connection is the parent's.
        if body.end is not None and offset >= body.end:
            return body.total in (None, body.end) and body._response.status == 200  # The file has ended.
        return 0 <= offset - body.offset <= _SKIP_BYTES or (
            body._response.status == 200 and offset > body.offset
        )

    def read_at(self, offset: int, size: int) -> bytes:
        held: list[_Body] = []
        buffer = memoryview(bytearray(max(0, size)))
        try:
            return bytes(buffer[: self._read(buffer, offset, held, bounded=True)])
        finally:
            for body in held:
                body.close()

    def read_into(self, buffer: memoryview, offset: int) -> int:
        size = self.size
        if head := self._head[offset : offset + len(buffer)]:
            buffer[: len(head)] = head
            return len(head)
        return (
            0
            if size is not None and offset >= size
            else self._read(buffer, offset, self._stream, bounded=False)
        )

    def close(self) -> None:
        while self._stream:
            self._stream.pop().close()
