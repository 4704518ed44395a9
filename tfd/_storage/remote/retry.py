"""Which remote failures are worth another try, and what the user is told of the others.

A file system may add tries of its own to each of ours: gcsfs makes 6.
"""

from __future__ import annotations

import errno
import logging
import math
import os
import random
import re
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from tfd._storage.store import Location
from tfd._storage.urls import server_of
from tfd._util.cancel import sleep
from tfd._util.imports import import_late
from tfd._util.loop import sleep_on_loop
from tfd.errors import Error, InputError, StaleIndexError

ATTEMPTS = 6  # At least, however short the time for retries is.
FIRST_PAUSE = 0.1  # Seconds, doubled at each try.
LONGEST_PAUSE = 10.0
RETRY_SECONDS = 120.0  # Unless $TFD_RETRY_SECONDS is set.

_S3_CODES = {"RequestTimeout": 408, "IncompleteBody": 408, "ExpiredToken": 403, "InvalidToken": 403}

_T = TypeVar("_T")
_log = logging.getLogger("tfd")
_jitter = random.SystemRandom()  # Leaves the user's own random numbers alone.
_reached: set[str] = set()  # The servers that have answered this process.


class HttpStatus(Exception):
    """A response that is not the one asked for. `body` is the start of its text."""

    def __init__(self, status: int, headers: Any, body: bytes = b"") -> None:
        found = re.search(rb"<Code>(\w{1,60})</Code>", body)
        code = found[1].decode() if found else ""
        super().__init__(f"HTTP {status} {code}".strip())
        self.status, self.headers, self.body = _S3_CODES.get(code, status), headers, body
        self.is_temporary = _is_temporary(self.status)


def _is_temporary(status: int) -> bool:
    return status in (408, 429) or not (300 <= status < 500 or status == 501)


def is_untrusted(error: BaseException) -> bool:
    """Return whether an error, of the ssl module or of aiohttp, is about the server's certificate."""
    return isinstance(error, import_late("ssl").CertificateError)


def changed(url: Location) -> StaleIndexError:
    return StaleIndexError(f"{url} has changed while it was being read. Open it again.")


def status_of(error: BaseException) -> object:
    """Return the HTTP status behind an error of any of the client libraries, if there is one."""
    response = getattr(error.__cause__ or error, "response", None)
    if isinstance(response, dict):
        # S3 says 400 of some failures that are not the request's fault.
        code = response.get("Error", {}).get("Code")
        return _S3_CODES.get(code) or response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    status = getattr(error, "status", None) or getattr(error, "status_code", None)
    return status or getattr(response, "status_code", None) or getattr(error, "code", None)


def _retry_after(error: BaseException) -> float:
    """Return the seconds that the server has asked us to wait, or 0."""
    response = getattr(error.__cause__ or error, "response", None)
    if isinstance(response, dict):
        headers = response.get("ResponseMetadata", {}).get("HTTPHeaders")
    else:
        headers = getattr(error, "headers", None) or getattr(response, "headers", None)
    if not headers or not (told := headers.get("retry-after", "").strip()):
        return 0
    if re.fullmatch(r"[0-9]+(\.[0-9]*)?", told):
        return float(told)
    dates = import_late("email.utils")
    return max(0.0, dates.mktime_tz(date) - time.time()) if (date := dates.parsedate_tz(told)) else 0


def _quota_wait(error: BaseException) -> int:
    """Return the seconds until the server renews a quota that is used up, as the Hub does in 300, or 0."""
    headers = getattr(error, "headers", None) or getattr(getattr(error, "response", None), "headers", {})
    found = re.search(r";\s*r=0\s*;\s*t=([0-9]{1,3})\b", headers.get("ratelimit", ""))
    return int(found[1]) if found and status_of(error) == 429 else 0


def _retry_seconds() -> float:
    text = os.environ.get("TFD_RETRY_SECONDS") or RETRY_SECONDS
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise InputError(f"TFD_RETRY_SECONDS must be a number of seconds, 0 or more, not {text!r}.")
    return seconds


def _pause(failures: int) -> float:
    return min(FIRST_PAUSE * 2.0 ** min(failures - 1, 30), LONGEST_PAUSE) * _jitter.uniform(0.5, 1)


def repeat_failed_parts(fs: Any) -> None:
    """Have s3fs repeat a part of a multipart upload that fails. Otherwise the whole upload starts again."""

    def pause(attempts: int, response: Any, **_: Any) -> float | None:
        status = 503 if response is None else response[0].status_code
        return _pause(attempts) if status >= 300 and _is_temporary(status) and attempts < ATTEMPTS else None

    fs.connect().meta.events.register("needs-retry.s3.UploadPart", pause, unique_id="tfd-repeat-parts")


def _final(url: Location, error: Exception, detail: str) -> Exception | None:
    """Return the error to raise now, or None if trying again may help."""
    status, name = status_of(error), type(error).__name__
    if isinstance(error, FileNotFoundError) or status in (404, 410):
        return FileNotFoundError(errno.ENOENT, "Not found (404). Check the URL", str(url))
    if isinstance(error, PermissionError) or status in (401, 403) or "Credential" in name:
        advice = "Check the credentials, for example in storage_options"
        code = status if status == 401 else 403
        return PermissionError(errno.EACCES, f"Access denied ({code}; {detail}). {advice}", str(url))
    if name == "FileExpired" or status == 412:
        return changed(url)
    if isinstance(error, IsADirectoryError):
        return IsADirectoryError(errno.EISDIR, "Is a folder", str(url))
    refused = isinstance(status, int) and not _is_temporary(status)
    if refused or isinstance(error, (ValueError, TypeError, NotImplementedError)) or "Certificate" in name:
        return OSError(errno.EIO, f"The request was refused ({detail})", str(url))
    return None


class _Tries:
    """The tries of one request. A `with` block notes a try's failure, and `pause` decides on the next."""

    def __init__(self, url: Location, progress: Callable[[], int]) -> None:
        self._url, self._server, self._progress = url, server_of(url.text), progress
        self._failures, self._reached, self._since = 0, progress(), 0.0

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> bool:
        if error is None:
            self._url.store.note_success()
        if error is None or isinstance(status_of(error), int):
            _reached.add(self._server)
        if not isinstance(error, Exception) or isinstance(error, (Error, ImportError, MemoryError)):
            return False
        self._detail = self._url.store.scrub(f"{type(error).__name__}: {error}", self._url.path)
        self._final, self._told = _final(self._url, error, self._detail), _retry_after(error)
        self._quota = _quota_wait(error)
        error.__traceback__ = None  # aiohttp keeps its errors, which would keep the caller's buffer.
        return True

    def pause(self) -> float:
        """Return the seconds to wait, or raise. The library's error may quote a credential, and is gone."""
        if self._final is not None:
            raise vars(self).pop("_final")
        url, detail, told = self._url, self._detail, max(self._told, self._quota)
        failures = self._failures = 1 if self._progress() > self._reached else self._failures + 1
        self._reached, self._since = self._progress(), time.monotonic() if failures == 1 else self._since
        spent, limit = time.monotonic() - self._since, _retry_seconds()
        if told > self._quota and spent + told > limit:
            why = f"The server asks for a wait of {told:.0f} s ({detail}). TFD_RETRY_SECONDS allows {limit:g}"
            raise ConnectionError(errno.EIO, why, str(url))
        # A server that has never answered is more likely a wrong address than an outage.
        is_known = self._server in _reached or url.store.was_let_in
        if failures >= ATTEMPTS and (spent >= limit or not is_known):
            advice = "TFD_RETRY_SECONDS sets how long to try" if is_known else "Check the address"
            why = f"Gave up after {failures} tries in {spent:.0f} s ({detail}). {advice}"
            raise ConnectionError(errno.EIO, why, str(url))
        _log.info("trying %s again (%s)", url, detail)
        return told + _pause(1) if told else _pause(failures)


def retrying(url: Location, request: Callable[[], _T], progress: Callable[[], int] = int) -> _T:
    """Call `request` until it works or the time for retries is over. That restarts when `progress` rises."""
    tries = _Tries(url, progress)
    while True:
        with tries:
            return request()
        sleep(tries.pause())


async def retrying_async(
    url: Location, request: Callable[[], Awaitable[_T]], progress: Callable[[], int] = int
) -> _T:
    tries = _Tries(url, progress)
    while True:
        with tries:
            return await request()
        await sleep_on_loop(tries.pause())
