"""Turns the files of an fsspec file system into plain HTTP requests, with its credentials and options.

A request through fsspec costs several times the CPU, hides the version that it read, and loses what had
arrived when a connection drops.
"""

from __future__ import annotations

import base64
import functools
import math
import os
import re
import threading
import time
import urllib.parse
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from tfd._storage.remote.retry import HttpStatus
from tfd._storage.store import Location
from tfd._util.imports import import_late, require_extra
from tfd._util.threads import Executor
from tfd.errors import Error

if TYPE_CHECKING:
    from ssl import SSLContext

TIMEOUT_SECONDS = 120.0  # The default limit on one silence.

_MAX_LINKS = 1 << 15
_LOCKS = 64  # Files share them, since making a link may take a request.
_URL_SIGNS = "%/:=&?~+!$,;'@()*[]"
_PUBLIC_HEADERS = ("user-agent", "accept", "accept-encoding")  # Any other may hold a credential.
_S3_OPTIONS = (
    "session",
    "anon",
    "key",
    "secret",
    "token",
    "endpoint_url",
    "use_ssl",
    "version_aware",
    "cache_regions",
)
_BODY_HEADERS = ("range", "content-length", "content-type")


class NeedsFsspec(Error):
    """A plain request cannot read this file, but the file system itself may."""


class Link(NamedTuple):
    """Where one file is read from."""

    url: str
    headers: Mapping[str, str]  # By lower-case name.
    server: str
    request: Mapping[str, Any]  # The arguments for aiohttp.
    expires: float  # By `time.time`, which unlike the monotonic clock goes on while a machine sleeps.
    is_redirect: bool


@functools.cache
def _tls_context(verify: bool | str) -> SSLContext:
    """Return a context that trusts the system's authorities, or those in a file or folder."""
    trusted = {"capath" if os.path.isdir(verify) else "cafile": verify} if isinstance(verify, str) else {}
    context: SSLContext = import_late("ssl").create_default_context(**trusted)
    return context


def proxy_for(url: str) -> str | None:
    """Return the proxy that the environment chooses for a URL. aiohttp cannot use a SOCKS proxy."""
    parts, request = urllib.parse.urlsplit(url), import_late("urllib.request")
    proxies = request.getproxies()
    proxy: str | None = proxies.get(parts.scheme)
    if not proxy and not proxies.get("all", "").lower().startswith("socks"):
        proxy = proxies.get("all")
    if not proxy or request.proxy_bypass(parts.netloc.rpartition("@")[2]):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _basic_auth(url: str) -> str | None:
    """Return the value of an Authorization header for a URL's user and password, if it has them."""
    parts = urllib.parse.urlsplit(url)
    pair = urllib.parse.unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
    return None if parts.username is None else f"Basic {base64.b64encode(pair).decode()}"


def _silence_limit(timeout: Any) -> float:
    """Return the seconds of silence that a timeout allows: None, a number or aiohttp's ClientTimeout."""
    if timeout is None or isinstance(timeout, (int, float)):
        return timeout or TIMEOUT_SECONDS
    return timeout.sock_read or timeout.total or math.inf


def _is_same_server(old_url: str, new_url: str) -> bool:
    old, new = urllib.parse.urlsplit(old_url), urllib.parse.urlsplit(new_url)
    return (old.hostname, old.port) == (new.hostname, new.port) and new.scheme in (old.scheme, "https")


@functools.cache
def redirect_guard() -> Any:
    """Return a trace for aiohttp, which would otherwise send the user's own headers to any server."""

    async def on_redirect(session: Any, context: Any, sent: Any) -> None:
        target = urllib.parse.urljoin(str(sent.url), sent.response.headers.get("Location", ""))
        if not _is_same_server(str(sent.url), target):
            for name in {name.lower() for name in sent.headers} - {*_PUBLIC_HEADERS, *_BODY_HEADERS}:
                del sent.headers[name]

    trace = require_extra("aiohttp", "fsspec aiohttp", "Reading from a web server").TraceConfig()
    trace.on_request_redirect.append(on_redirect)
    return trace


class Links:
    """The links to a file system's files. Each is made once, and kept until it expires or fails."""

    usable = False  # If not, the file system does the reading.
    lifetime = math.inf  # Of a link, in seconds.
    version_header = "etag"
    is_redirect = False  # `address` has followed one.
    gives_info = True  # A response gives the same version as a listing does.
    has_fallback = True  # Where a link is refused, the file system may still be allowed in.
    executor = Executor(1)  # Runs `make`. Signing holds the GIL, so more threads would gain nothing.

    def __init__(self, fs: Any) -> None:
        self.fs = fs
        self.timeout = TIMEOUT_SECONDS
        self.tls: SSLContext | bool | str = True  # A context, False, or the argument of `_tls_context`.
        self.proxy: str | None = None
        self._links: dict[str, Link] = {}
        self._outage = 0.0, ""  # When a token server last failed, and how.
        self._locks = [threading.Lock() for _ in range(_LOCKS)]

    def address(self, path: str) -> tuple[str, Mapping[str, str]]:
        """Return the URL of a file, and the headers that go with it."""
        raise NotImplementedError

    def learn_from(self, refusal: HttpStatus, link: Link) -> bool:
        """Return whether a refusal has told how to make a better link."""
        return False

    def cached(self, location: Location) -> Link | None:
        link = self._links.get(location.path)
        return link if link is not None and time.time() < link.expires else None

    def make(self, location: Location, asked: float) -> Link:
        """Return a file's link. This may wait for a token server, so never call it on an event loop."""
        store: Any = location.store
        # Many requests start on a file at once, and one signature does for all.
        with self._locks[hash(location.path) % _LOCKS]:
            if (link := self.cached(location)) is None:
                if asked < self._outage[0]:  # Or each waiting request would wait out a failure in its turn.
                    raise ConnectionError(self._outage[1])
                try:
                    with store.logged_in() as self.fs:
                        url, headers = self.address(location.path)
                except ConnectionError as error:
                    self._outage = time.monotonic(), str(error)
                    raise
                link = self._add(location, url, headers, time.time() + self.lifetime, self.is_redirect)
            return link

    def forget(self, location: Location) -> None:
        self._links.pop(location.path, None)

    def forget_redirect(self, location: Location) -> None:
        if (link := self.cached(location)) is not None and link.is_redirect:
            self.forget(location)

    def redirect(self, location: Location, link: Link, target: str, cookies: list[str]) -> Link:
        """Follow a redirect, and remember it. Credentials go only to the server that they were meant for."""
        url = urllib.parse.urljoin(link.url, target)
        headers = dict(link.headers)
        if cookies:
            pairs = [headers.get("cookie"), *(cookie.partition(";")[0] for cookie in cookies)]
            headers["cookie"] = "; ".join(filter(None, pairs))
        if not _is_same_server(link.url, url):
            headers = {name: value for name, value in headers.items() if name in _PUBLIC_HEADERS}
        return self._add(location, url, headers, link.expires, moved=True)

    def _add(self, file: Location, url: str, given: Mapping[str, str], expires: float, moved: bool) -> Link:
        parts = urllib.parse.urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("the URL, or one that it redirects to, names no web server")
        proxy = self.proxy or proxy_for(url)
        if proxy and not proxy.startswith(("http://", "https://")):
            raise NeedsFsspec if self.has_fallback else ValueError("the proxy is no HTTP proxy")
        request: dict[str, Any] = {"proxy": proxy}
        if parts.scheme == "https":
            request["ssl"] = _tls_context(tls) if (tls := self.tls) is True or isinstance(tls, str) else tls

        headers = {"user-agent": "tfd", "accept": "*/*", "accept-encoding": "identity"}
        headers.update((name.lower(), value) for name, value in given.items() if name.lower() != "range")
        if auth := _basic_auth(url):
            headers["authorization"] = auth
        host = parts.netloc.rpartition("@")[2]
        host = host if host.isascii() else host.encode("idna").decode()
        sent = {"host": host, **headers}
        if proxy and parts.scheme == "http" and (auth := _basic_auth(proxy)):
            sent["proxy-authorization"] = auth  # aiohttp may send it only with a connection's first request.
        if re.search(r"[\r\n]", "".join(f"{name}{value}" for name, value in sent.items())):
            raise ValueError("a header holds a line break")
        # What is encoded already stays as it is, since a signature may cover it.
        target = urllib.parse.quote((parts.path or "/") + (parts.query and f"?{parts.query}"), _URL_SIGNS)
        request["url"] = import_late("yarl").URL(f"{parts.scheme}://{host}{target}", encoded=True)
        request["headers"] = {name.title(): str(value) for name, value in sent.items()}
        if len(self._links) >= _MAX_LINKS:
            self._links.clear()
        link = self._links[file.path] = Link(url, headers, host, request, expires, moved)
        return link


class WebLinks(Links):
    """A web server's URLs as they are, with the options that were meant for aiohttp."""

    has_fallback = False

    def __init__(self, fs: Any) -> None:
        super().__init__(fs)
        options = {name: value for name, value in (fs.client_kwargs | fs.kwargs).items() if value is not None}
        if options.get("trace_configs") == [redirect_guard()]:
            del options["trace_configs"]
        self._headers: dict[str, str] = {}
        cookies: dict[str, str] = {}
        for given in (fs.client_kwargs, fs.kwargs):  # The session's, then those of each request.
            self._headers.update(given.get("headers") or {})
            cookies.update(given.get("cookies") or {})
        if jar := import_late("http.cookies").SimpleCookie(cookies):
            self._headers["cookie"] = jar.output([], "", ";")[1:]
        if "auth" in options:
            self._headers["authorization"] = options.pop("auth").encode()
        self._query = urllib.parse.urlencode(params, True) if (params := options.pop("params", "")) else ""
        self.proxy = str(options.pop("proxy", "")) or None
        self.tls = options.pop("ssl", options.pop("verify_ssl", True))
        self.timeout = _silence_limit(options.pop("timeout", None))
        # To aiohttp, `trust_env` also means the passwords in .netrc.
        has_netrc = options.pop("trust_env", False) and os.path.exists(
            os.environ.get("NETRC") or os.path.expanduser("~/.netrc")
        )
        self.usable = (
            options.keys() <= {"headers", "cookies"}
            and not has_netrc
            and isinstance(self.tls, (bool, import_late("ssl").SSLContext))
            and fs.get_client is import_late("fsspec.implementations.http").get_client
        )

    def address(self, path: str) -> tuple[str, Mapping[str, str]]:
        return path + (self._query and ("&" if "?" in path else "?") + self._query), self._headers


class S3Links(Links):
    """URLs that s3fs signs."""

    lifetime = 3000

    def __init__(self, fs: Any) -> None:
        super().__init__(fs)
        self._region: str | None = None
        self._signers: dict[tuple[Any, ...], Any] = {}
        self.timeout = _silence_limit(fs.config_kwargs.get("read_timeout"))
        special = {"proxies", "proxies_config", "client_cert", "connector_args", "http_session_cls"}
        special |= {"SSECustomerKey", "ExpectedBucketOwner"}
        self.usable = special.isdisjoint([*fs.config_kwargs, *fs.s3_additional_kwargs])

    def _make_signer(self, fs: Any, is_express: bool) -> Any:
        """Copy the file system. Left to itself, botocore signs URLs in a way that newer buckets refuse."""
        verify = fs.client_kwargs.get("verify")
        if verify is None:
            verify = fs.session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE", True)
        self.tls = verify if isinstance(verify, bool) else os.fspath(verify)
        return import_late("s3fs").S3FileSystem(
            **{name: getattr(fs, name) for name in _S3_OPTIONS},
            config_kwargs=({} if is_express else {"signature_version": "s3v4"}) | fs.config_kwargs,
            client_kwargs=fs.client_kwargs | ({"region_name": self._region} if self._region else {}),
            skip_instance_cache=True,
        )

    def address(self, path: str) -> tuple[str, Mapping[str, str]]:
        fs = self.fs
        fs.connect()
        is_express = fs.split_path(path)[0].endswith(("--x-s3", "--xa-s3"))  # It has signatures of its own.
        if (key := (fs.session, self._region, is_express)) not in self._signers:
            self._signers = {key: self._make_signer(fs, is_express)}
        signer = self._signers[key]
        pays = "RequestPayer" in self.fs.req_kw | self.fs.s3_additional_kwargs
        url = signer.url(path, expires=self.lifetime + 600, **({"RequestPayer": "requester"} if pays else {}))
        # The signature is for the host in lower case and without the default port.
        parts = urllib.parse.urlsplit(url)
        host = parts.netloc.lower().removesuffix(":443" if parts.scheme == "https" else ":80")
        return parts._replace(netloc=host).geturl(), {"x-amz-request-payer": "requester"} if pays else {}

    def learn_from(self, refusal: HttpStatus, link: Link) -> bool:
        """A signature holds for one region, and S3 names the right one when it refuses another."""
        named = re.search(rb"<Region>([\w-]+)</Region>", refusal.body)
        region = named[1].decode() if named else refusal.headers.get("x-amz-bucket-region")
        if not region or f"%2F{region}%2F" in link.url:
            return False
        if region != self._region:
            self._region = region
            self._links.clear()
        return True


class GcsLinks(Links):
    """The download URLs of gcsfs with its access token. Most credentials have no key to sign a URL with."""

    lifetime = 60  # gcsfs renews a token some minutes before it ends.
    version_header = "x-goog-generation"
    gives_info = False

    def __init__(self, fs: Any) -> None:
        super().__init__(fs)
        self.timeout = _silence_limit(fs.requests_timeout)
        has_certificate = os.environ.get("GOOGLE_API_USE_CLIENT_CERTIFICATE", "").lower() == "true"
        self.usable = fs.session_kwargs.keys() <= {"trust_env"} and not has_certificate

    def address(self, path: str) -> tuple[str, Mapping[str, str]]:
        url, payer = self.fs.url(path), self.fs.requester_pays
        if payer:
            url += "&userProject=" + urllib.parse.quote(payer if isinstance(payer, str) else self.fs.project)
        # Otherwise an object with `Content-Encoding: gzip` comes inflated, whole and without a size.
        headers = {"accept-encoding": "gzip"}
        self.fs.credentials.apply(headers)
        return url, headers


class HubLinks(Links):
    """The signed URLs that the Hugging Face Hub redirects to."""

    usable, gives_info, is_redirect = True, False, True
    executor = Executor(_LOCKS)  # Each link takes a request.

    def address(self, path: str) -> tuple[str, Mapping[str, str]]:
        url = target = self.fs.url(path)
        # Asked for a range, the Hub may sign for only that range.
        if not path.removeprefix("hf://").startswith("buckets/"):
            target = import_late("huggingface_hub").get_hf_file_metadata(url, token=self.fs.token).location
        headers = import_late("huggingface_hub.utils").build_hf_headers(token=self.fs.token)
        return target, headers if _is_same_server(url, target) else {}


# By the module of the file system's class.
_KINDS: dict[str, type[Links]] = {
    "fsspec.implementations.http": WebLinks,
    "s3fs.core": S3Links,
    "gcsfs.core": GcsLinks,
    "gcsfs.extended_gcsfs": GcsLinks,
    "huggingface_hub.hf_file_system": HubLinks,
}


def links_for(fs: Any) -> Links:
    """Return the links to a file system's files. Unless they are `usable`, it must do the reading itself."""
    added: set[str] = set()
    for each in type(fs).__mro__:
        if kind := _KINDS.get(each.__module__):
            # A subclass that replaces a method may read in its own way.
            if not any(callable(getattr(each, name, None)) for name in added - {"__init__"}):
                return kind(fs)
            break
        added |= vars(each).keys()
    return Links(fs)
