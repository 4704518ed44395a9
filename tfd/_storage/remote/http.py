"""A file that is read by ranged HTTP requests, from a web server or object storage."""

from __future__ import annotations

import contextlib
import os
import re
from typing import TYPE_CHECKING

import numpy as np

from tfd._storage.remote.connections import POOL, Count, Straggler
from tfd._storage.remote.links import Link, Links, NeedsFsspec
from tfd._storage.remote.objects import ObjectFile, version_of
from tfd._storage.remote.retry import HttpStatus, changed, is_untrusted, retrying
from tfd._storage.store import File, Location
from tfd._util.imports import import_late
from tfd.errors import InputError

if TYPE_CHECKING:
    from tfd._storage.remote.stores import FsspecStore

BLOCK_BYTES = 2 << 20

_BLOCKS = 48  # In flight for one file.
_HEAD_BYTES = 1024
_SKIP_BYTES = 1 << 20  # Reading past this much beats a new request.
_RANGELESS_BYTES = 64 << 20  # How deep a single read goes into a file whose server ignores ranges.
_ERROR_BYTES = 4096  # How much is read of a body that is not the file's.
_MAX_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)
_CONTENT_RANGE = re.compile(r"\s*bytes (?:(\d+)-(\d+)|\*)/(\d+|\*)\s*")


class _Response:
    """One response. `offset` is the position in the file of its next byte, and `end` that of its end.

    It `is_ambiguous` if a server that mishandles ranges would answer so too, and the file would seem shorter.
    """

    def __init__(
        self, links: Links, link: Link, start: int, stop: int | None, timeout_scale: float, count: Count
    ) -> None:
        self._count = count
        asks_range = start > 0 or stop is not None
        wanted = b"Range: bytes=%d-%s\r\n" % (start, b"" if stop is None else b"%d" % (stop - 1))
        request = link.request + (wanted if asks_range else b"") + b"\r\n"
        self._connection, self._body = POOL.send(link.route, request, links.timeout, timeout_scale, count)
        self.status, headers, length = self._body.status, self._body.headers, self._body.length
        ranged = _CONTENT_RANGE.fullmatch(headers.get("content-range", ""))
        self.total = int(ranged[3]) if ranged and ranged[3] != "*" else None
        version = headers.get(links.version_header, "").removeprefix("W/") or headers.get("last-modified")
        self.version = version_of(version) or None
        self.offset, self.end, self.is_ambiguous = 0, None, False
        self.ends_by_hanging_up = length is None and not self._body.chunked
        if self.status == 200 and ranged and ranged[1]:
            size = int(ranged[2]) + 1 - int(ranged[1])
            if size != self.total and length in (None, size):  # As `rclone serve s3` sends a range.
                self.status = 206
        if self.status == 200:
            self.total = self.end = length
            self.is_ambiguous = asks_range and (stop is None or (length or 0) <= stop - start)
            self._connection.timeout_scale = None  # A repeat would have to start from the first byte.
        elif self.status == 206 and ranged and ranged[1] and int(ranged[1]) <= start <= int(ranged[2]):
            self.offset, self.end = int(ranged[1]), int(ranged[2]) + 1
            if length not in (None, self.end - self.offset):
                self.close()
                raise ConnectionError("the response's length is not that of its range")
        elif self.status == 416 and asks_range:
            self._finish()
            self.offset = self.end = start
            self.version, self.is_ambiguous = None, start < (self.total or 1)
        else:
            raise HttpStatus(self.status, headers, self._finish())

    def _finish(self) -> bytes:
        """Read what is left of a body after the file's bytes, so that the connection can be used again."""
        text = memoryview(bytearray(_ERROR_BYTES))
        try:
            return bytes(text[: self._receive(text)])
        finally:
            self.close()

    def _receive(self, buffer: memoryview) -> int:
        try:
            got = self._body.readinto(buffer)
        except Exception as error:
            if not isinstance(error, import_late("http.client").IncompleteRead):
                raise
            self._connection.failure = self._connection.failure or ConnectionResetError("a chunk was cut")
            got = len(error.partial)
        self._count(0, got)
        return got

    def read_into(self, buffer: memoryview, offset: int) -> int:
        """Fill some of `buffer` with the file's bytes from `offset`. Returns 0 at the end of the response."""
        while self.offset != self.end:
            skipping = offset - self.offset
            target = np.empty(min(skipping, _SKIP_BYTES), np.uint8).data if skipping else buffer
            target = target if self.end is None else target[: self.end - self.offset]
            got = 0 if self._connection.failure else self._receive(target)
            if not got and (self._connection.failure or self.end is not None):
                raise self._connection.failure or ConnectionResetError("the response ended early")
            if not got:
                self.end = self.offset
            self.offset += got
            if self.offset == self.end and self._body.chunked:
                self._finish()
            if not skipping:
                return got
        return 0

    def reaches(self, offset: int) -> bool:
        """Return whether to read on to `offset`, rather than make a new request."""
        if self._connection.pid != os.getpid():
            return False
        if self.status == 200:
            return offset >= self.offset
        return self.end is not None and self.offset <= offset < min(self.end, self.offset + _SKIP_BYTES)

    def close(self) -> None:
        body, connection = self._body, self._connection
        if body.closed:
            return
        whole = body.length == 0 or (body.chunked and body.isclosed())
        body.close()
        if whole and not body.will_close and connection.failure is None and connection.pid == os.getpid():
            connection.release()
        else:
            connection.close()


class HttpFile(File):
    """Opening asks the server nothing. `read_range` is one request, and `read_into` reads on in one response.

    All reads of one open file are of one version of it.
    """

    def __init__(self, store: FsspecStore, location: Location, links: Links) -> None:
        self.path, self._store, self._location, self._links = location.text, store, location, links
        self._seen: tuple[int | None, int | None] | None = None  # The size and version in the first response.
        self._info: tuple[int | None, int] | None = None
        self._has_ranges = True
        self._hung_up_at = -1  # The furthest that a response without a length has reached.
        self._stream: list[_Response] = []  # Where ranges are of no use, the one response that is read on.

    def _probe(self) -> tuple[int | None, int]:
        """Return the size and version. HEAD would do, but a signed URL does not allow it."""
        if self._info is None and self._links.gives_info:
            self._links.forget_redirect(self._location)  # It may lead to another file by now.
            head = memoryview(bytearray(_HEAD_BYTES))
            with contextlib.suppress(NeedsFsspec):
                self.head = bytes(head[: self._read(head, 0, self._stream, bounded=True)])
                assert self._seen is not None
                self._info = self._seen[0], self._seen[1] or 0
            if self._has_ranges:
                self.close()
        if self._info is None:
            with ObjectFile(self._store, self._location) as file:
                self._info = file.size, file.version
        return self._info

    @property
    def size(self) -> int | None:  # type: ignore[override]
        return self._probe()[0]

    @property
    def version(self) -> int:  # type: ignore[override]
        return self._probe()[1]

    def _request(self, start: int, stop: int | None, timeout_scale: float) -> _Response:
        """Make a request. Follow redirects, and replace a link that has expired."""
        links, location = self._links, self._location
        link = links.cached(location)
        may_be_old, learned = link is not None and link.may_expire, False
        for _ in range(_MAX_REDIRECTS):
            link = link or links.make(location)
            try:
                return _Response(links, link, start, stop, timeout_scale, self.count)
            except HttpStatus as answer:
                if answer.status in _REDIRECTS and (target := answer.headers.get("location")):
                    link = links.redirect(location, link, target, answer.headers.get_all("set-cookie", []))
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
                if isinstance(error, ConnectionRefusedError):
                    links.forget_redirect(location)
                raise
        links.forget(location)
        raise ValueError("too many redirects")

    def _open(self, start: int, stop: int | None, timeout_scale: float) -> _Response:
        response = self._request(start, stop, timeout_scale)
        if response.is_ambiguous:
            response.close()
            response = self._request(0, None, timeout_scale)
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

    def _read(self, buffer: memoryview, offset: int, held: list[_Response], bounded: bool) -> int:
        """Fill `buffer` from the response in `held`, or from new ones, resuming at the byte reached."""
        done = 0

        def request() -> int:
            nonlocal done
            timeout_scale = 1
            while done < len(buffer):
                at = offset + done
                try:
                    if held and not held[0].reaches(at):
                        held.pop().close()
                    if not held:
                        held.append(self._open(at, offset + len(buffer) if bounded else None, timeout_scale))
                    got = held[0].read_into(buffer[done:], at)
                    if not got and held[0].ends_by_hanging_up and held[0].status == 200:
                        self._confirm_end(held[0].offset)
                except BaseException as error:
                    if held:
                        held.pop().close()
                    if not isinstance(error, Straggler):
                        raise
                    timeout_scale *= 4  # The whole server may have become slower.
                    continue
                done += got
                if not got or at + got == held[0].total:
                    break
            return done

        return retrying(self._location, request, lambda: done)

    def _confirm_end(self, end: int) -> None:
        """Accept the end of a response without a length only when a second one ends at the same byte."""
        if end != self._hung_up_at:
            self._hung_up_at = max(end, self._hung_up_at)
            raise ConnectionResetError("the response has no length, and may have ended early")

    def _read_through_fsspec(self, buffer: memoryview, offset: int) -> int:
        with ObjectFile(self._store, self._location) as file:
            file.counter = self.counter
            got = file.read_range(buffer, offset)
            self._links.give_up(self._location)
            self.version_read = file.version
            if self._info not in (None, (file.size, file.version)):
                raise changed(self._location)
        return got

    def read_range(self, buffer: memoryview, offset: int) -> int:
        held: list[_Response] = []
        try:
            if self._links.usable:
                return self._read(buffer, offset, held, bounded=True)
        except NeedsFsspec:
            pass
        finally:
            if held:
                held.pop().close()
        return self._read_through_fsspec(buffer, offset)

    def blocks(self) -> tuple[int, int] | None:
        return (BLOCK_BYTES, _BLOCKS) if self.size is not None and self._has_ranges else None

    def read_block(self, buffer: memoryview, offset: int) -> int:
        if not self._has_ranges:  # A server may stop honouring them in the middle of a file.
            return 0
        if self.read_range(buffer, offset) < len(buffer):
            raise changed(self._location)
        return len(buffer)

    def read_into(self, buffer: memoryview, offset: int) -> int:
        return self._read(buffer, offset, self._stream, bounded=False)

    def close(self) -> None:
        while self._stream:
            self._stream.pop().close()
