"""Which remote failures are worth another try, and what the user is told of the others."""

from __future__ import annotations

import errno
import logging
import random
from collections.abc import Callable
from typing import TypeVar

from tfd._storage.store import Location
from tfd._util.cancel import sleep
from tfd.errors import Error, StaleIndexError

ATTEMPTS = 6
FIRST_PAUSE = 0.1  # Seconds, doubled at each try.

_S3_CODES = {"RequestTimeout": 408, "IncompleteBody": 408, "ExpiredToken": 403, "InvalidToken": 403}

_T = TypeVar("_T")
_log = logging.getLogger("tfd")
_jitter = random.SystemRandom()  # Leaves the user's own random numbers alone.


class HttpStatus(Exception):
    def __init__(self, status: int) -> None:
        super().__init__(f"HTTP {status}")
        self.status = status


def changed(url: Location) -> StaleIndexError:
    return StaleIndexError(f"{url} has changed while it was being read. Open it again.")


def status_of(error: BaseException) -> object:
    """The HTTP status behind an error of aiohttp, gcsfs or s3fs, if there is one."""
    response = getattr(error.__cause__ or error, "response", None)
    if isinstance(response, dict):
        # S3 says 400 of some failures that are not the request's fault.
        code = response.get("Error", {}).get("Code")
        return _S3_CODES.get(code) or response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return getattr(error, "status", None) or getattr(error, "code", None)


def _final(url: Location, error: Exception, detail: str) -> Exception | None:
    """The error to raise now, or None if trying again may help."""
    status, name = status_of(error), type(error).__name__
    if isinstance(error, FileNotFoundError) or status in (404, 410):
        return FileNotFoundError(errno.ENOENT, "Not found (404). Check the URL", str(url))
    if (
        isinstance(error, PermissionError)
        or status in (401, 403)
        or "Credential" in name
        or "Forbidden" in detail
    ):
        advice = "Check the credentials, for example in storage_options"
        code = status if status == 401 else 403
        return PermissionError(errno.EACCES, f"Access denied ({code}; {detail}). {advice}", str(url))
    if name == "FileExpired" or status == 412:
        return changed(url)
    if isinstance(error, IsADirectoryError):
        return IsADirectoryError(errno.EISDIR, "Is a folder", str(url))
    refused = isinstance(status, int) and 300 <= status < 500 and status not in (408, 429)
    if refused or isinstance(error, (ValueError, TypeError, NotImplementedError)) or "Certificate" in name:
        return OSError(errno.EIO, f"The request was refused ({detail})", str(url))
    return None


def retrying(url: Location, request: Callable[[], _T], progress: Callable[[], int] = int) -> _T:
    """Call `request` until it works. Tries are counted afresh whenever `progress` has risen."""
    failures, reached = 0, progress()
    while True:
        try:
            return request()
        except (Error, ImportError, MemoryError):
            raise
        except Exception as error:
            detail = url.store.scrub(f"{type(error).__name__}: {error}", url)
            final = _final(url, error, detail)
        # Raised out here, so that the library's own exception, which may quote a credential, is not attached.
        failures, reached = 1 if progress() > reached else failures + 1, progress()
        if final is None and failures >= ATTEMPTS:
            final = ConnectionError(errno.EIO, f"Gave up after {ATTEMPTS} tries ({detail})", str(url))
        if final is not None:
            raise final
        _log.info("trying %s again (%s)", url, detail)
        sleep(FIRST_PAUSE * 2 ** (failures - 1) * _jitter.uniform(0.5, 1))
