"""The store for web servers."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Mapping
from typing import IO, Any

from tfd._storage.remote import links
from tfd._storage.remote.retry import HttpStatus, retrying
from tfd._storage.remote.stores import FsspecStore
from tfd._storage.store import Location
from tfd._util.imports import import_late
from tfd._util.loop import run_on_loop
from tfd.errors import InputError


def _is_encoded(url: str) -> bool:
    """Return whether a URL must be sent as it is. A signature may cover its spelling."""
    return "%" in url and " " not in url


class HttpStore(FsspecStore):
    """A web server. It lists a folder only if that has a page of links."""

    can_list = False

    def _make_fs(self, options: dict[str, Any]) -> Any:
        options.setdefault("encoded", _is_encoded(self._url))
        session = options["client_kwargs"] = dict(options.get("client_kwargs") or {})
        if (proxy := links.proxy_for(self._url)) and "proxy" not in session:
            options.setdefault("proxy", proxy)
        if options.get("headers") or session.get("headers"):
            session["trace_configs"] = [*(session.get("trace_configs") or ()), links.redirect_guard()]
        if cookies := session.pop("cookies", None):  # aiohttp sends a session's cookies to every server.
            options["cookies"] = dict(cookies) | dict(options.get("cookies") or {})
        return super()._make_fs(options)

    def kind(self, location: Location) -> str | None:
        return "directory" if location.text.endswith("/") else None if location.is_pattern else "file"

    def describe(self, location: Location, fs: Any, path: str) -> Mapping[str, Any]:
        """Ask for a file's first byte, where options leave the reading to fsspec.

        Its `info` reports every failure as a missing file, and lets an unknown size pass.
        """
        response = self._send("GET", location.path, Range="bytes=0-0")
        if response.status == 416 or "Content-Range" not in response.headers:
            response = self._send("GET", location.path)  # That length may be the range's.
        headers = response.headers
        size = headers.get("Content-Range", headers.get("Content-Length", "")).rpartition("/")[2]
        if not size.isdecimal():
            raise InputError(
                f"The server of {location} does not give its size, so these options for aiohttp cannot work. "
                "Download the file, or give only headers, auth, cookies, params, ssl, proxy and timeout."
            )
        version = {"ETag": headers.get("ETag"), "LastModified": headers.get("Last-Modified")}
        return {"type": "file", "size": size, **version}

    def _upload(self, source: str, location: Location) -> None:
        def request() -> None:
            # aiohttp closes the file that it sends, so the progress is read from another descriptor.
            with open(source, "rb") as file, open(os.dup(file.fileno()), "rb") as body:
                self._send("PUT", location.path, body, functools.partial(os.lseek, file.fileno(), 0, 1))

        retrying(location, request)

    def remove(self, location: Location) -> None:
        with contextlib.suppress(FileNotFoundError):  # An earlier try may have removed it.
            retrying(location, lambda: self._send("DELETE", location.path))

    def _send(
        self,
        method: str,
        path: str,
        body: IO[bytes] | None = None,
        sent: Callable[[], int] = int,
        **headers: str,
    ) -> Any:
        """Make a request with all of the user's options, and return the response without its body."""
        fs, client = self.fs, import_late("tfd._storage.remote.client")
        headers = {**(fs.kwargs.get("headers") or {}), "Accept-Encoding": "identity", **headers}
        url = import_late("yarl").URL(path, encoded=_is_encoded(path))
        options = {**fs.kwargs, "headers": headers}
        if "timeout" not in fs.client_kwargs:  # The default is 300 s for all of an upload.
            options.setdefault("timeout", import_late("aiohttp").ClientTimeout())

        async def request() -> Any:
            with client.SilenceLimit(links.TIMEOUT_SECONDS, progress=sent):
                session = await fs.set_session()
                response = await client.response_to(session.request(method, url, data=body, **options))
                async with response:
                    return response

        response = run_on_loop(request)
        if response.status >= 300 and not (response.status == 416 and "Range" in headers):
            raise HttpStatus(response.status, response.headers)
        return response
