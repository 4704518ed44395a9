"""An object store on loopback, in a process of its own. It answers late, limits each connection, and counts.

It serves a folder over HTTP, and over enough of S3 to read it: a subfolder is a bucket, addressed by path.
Signatures are not checked. Without TLS, bodies go out by `sendfile`: the server shares the client's CPUs.
"""

import contextlib
import multiprocessing
import os
import re
import socket
import ssl
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from email.utils import formatdate
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote
from xml.sax.saxutils import escape

LATENCY = 0.03  # seconds before each response
BANDWIDTH = 90e6  # bytes a second on each connection

_CHUNK = 1 << 20  # sent at once, at the time when its last byte would have arrived
_RANGE = re.compile(r"bytes=(\d*)-(\d*)")


@dataclass(frozen=True)
class Traffic:
    """Requests answered, and the bytes of their bodies."""

    requests: int
    bytes: int

    def __sub__(self, other: "Traffic") -> "Traffic":
        return Traffic(self.requests - other.requests, self.bytes - other.bytes)


@dataclass(frozen=True)
class Endpoint:
    """How to address the files under `root`. It can be passed to another process."""

    root: Path
    port: int
    authority: Path | None  # The certificate that a client must trust, if the server speaks TLS.

    @property
    def address(self) -> str:
        return f"{'https' if self.authority else 'http'}://127.0.0.1:{self.port}"

    def url(self, path: Path, scheme: str = "http") -> str:
        base = "s3:/" if scheme == "s3" else self.address
        return f"{base}/{path.relative_to(self.root).as_posix()}"

    def storage_options(self, scheme: str) -> dict[str, Any]:
        """The options for fsspec. S3 gets made-up keys, so that clients pay for signing."""
        if scheme != "s3":
            return {}
        client = {"region_name": "us-east-1"} | ({"verify": str(self.authority)} if self.authority else {})
        return {"endpoint_url": self.address, "key": "bench", "secret": "bench", "client_kwargs": client}


@dataclass(frozen=True)
class Server(Endpoint):
    """A running server."""

    counters: Any

    @property
    def endpoint(self) -> Endpoint:
        return Endpoint(self.root, self.port, self.authority)

    def traffic(self) -> Traffic:
        """The totals since the server started."""
        return Traffic(*self.counters)


@contextlib.contextmanager
def serving(
    root: Path, latency: float = LATENCY, bandwidth: float = BANDWIDTH, tls: bool = False
) -> Iterator[Server]:
    """Serve the files under `root` until the block ends."""
    spawn = multiprocessing.get_context("spawn")
    counters = spawn.RawArray("q", 2)
    receiver, sender = spawn.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        keys = _make_keys(Path(folder)) if tls else None
        arguments = root, latency, bandwidth, counters, keys, sender
        process = spawn.Process(target=_listen, args=arguments, daemon=True)
        process.start()
        sender.close()
        try:
            yield Server(root, receiver.recv(), keys and keys / "authority.pem", counters)
        finally:
            process.kill()
            process.join()
            receiver.close()


def _make_keys(folder: Path) -> Path:
    """Make an authority, and have it sign the server's certificate. LitData's client takes no shortcut."""
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    for options in (
        "-subj /CN=authority -keyout authority.key -out authority.pem -addext keyUsage=keyCertSign",
        "-subj /CN=server -keyout server.key -out server.pem -CA authority.pem -CAkey authority.key"
        " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    ):
        subprocess.run(f"{new} {options}".split(), cwd=folder, check=True, capture_output=True)
    return folder


def _listen(
    root: Path, latency: float, bandwidth: float, counters: Any, keys: Path | None, sender: Any
) -> None:
    store = _Store(root, latency, bandwidth, counters)
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    if keys:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(keys / "server.pem", keys / "server.key")
        listener = context.wrap_socket(listener, server_side=True, do_handshake_on_connect=False)
    sender.send(listener.getsockname()[1])
    while True:
        with contextlib.suppress(OSError):  # A client has hung up already.
            threading.Thread(target=store.serve, args=(listener.accept()[0],), daemon=True).start()


@dataclass(frozen=True)
class _Object:
    descriptor: int
    size: int
    etag: str
    headers: str


class _Store:
    """Answers requests. A file stays open from its first request on, so it must not change after that."""

    def __init__(self, root: Path, latency: float, bandwidth: float, counters: Any) -> None:
        self._root, self._latency, self._bandwidth, self._counters = root, latency, bandwidth, counters
        self._objects: dict[str, _Object] = {}
        self._lock = threading.Lock()

    def serve(self, connection: socket.socket) -> None:
        """Answer one connection's requests until it closes."""
        pending = b""
        with connection, contextlib.suppress(ConnectionError, ssl.SSLError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while received := connection.recv(1 << 16):
                *requests, pending = (pending + received).split(b"\r\n\r\n")
                for request in requests:
                    first, *lines = request.decode("latin-1").split("\r\n")
                    method, target, _ = first.split(" ")
                    fields = (line.partition(":") for line in lines)
                    headers = {name.lower(): value.strip() for name, _, value in fields}
                    self._count(requests=1)
                    self._answer(connection, method, target, headers)
                    if method not in ("GET", "HEAD") or headers.get("connection") == "close":
                        return

    def _answer(self, connection: socket.socket, method: str, target: str, headers: dict[str, str]) -> None:
        path, _, query = target.partition("?")
        name = unquote(path).strip("/")

        def reply(status: str, body: str = "", extra: str = "") -> None:
            data = body.encode()
            head = f"HTTP/1.1 {status}\r\n{extra}Content-Length: {len(data)}\r\n\r\n".encode()
            data = b"" if method == "HEAD" else data
            time.sleep(self._latency)
            self._count(size=len(data))
            connection.sendall(head + data)

        if method not in ("GET", "HEAD"):
            return reply("405 Method Not Allowed", _error("MethodNotAllowed"), "Connection: close\r\n")
        if ".." in name.split("/"):
            return reply("403 Forbidden", _error("AccessDenied"))
        if "/" not in name and (self._root / name).is_dir():
            return reply("200 OK", _listing(self._root / name, dict(parse_qsl(query))))
        if (found := self._object(name)) is None:
            return reply("404 Not Found", _error("NoSuchKey"))
        if headers.get("if-match", found.etag).strip('"') != found.etag.strip('"'):
            return reply("412 Precondition Failed", _error("PreconditionFailed"))

        status, start, stop = "200 OK", 0, found.size
        if wanted := _RANGE.fullmatch(headers.get("range", "")):
            if wanted[1]:
                start, stop = int(wanted[1]), min(stop, int(wanted[2] or stop) + 1)
            else:
                start = max(0, stop - int(wanted[2] or 0))
            if start >= stop:
                extra = f"Content-Range: bytes */{found.size}\r\n"
                return reply("416 Range Not Satisfiable", _error("InvalidRange"), extra)
            status = f"206 Partial Content\r\nContent-Range: bytes {start}-{stop - 1}/{found.size}"
        head = f"HTTP/1.1 {status}\r\n{found.headers}Content-Length: {stop - start}\r\n\r\n".encode()
        self._send(connection, head, found.descriptor, start, start if method == "HEAD" else stop)

    def _send(self, connection: socket.socket, head: bytes, descriptor: int, start: int, stop: int) -> None:
        due = time.monotonic() + self._latency
        while head or start < stop:
            end = min(stop, start + _CHUNK)
            now = time.monotonic()
            due = max(now, due + (end - start) / self._bandwidth)  # A client that stalls saves up no credit.
            time.sleep(due - now)
            self._count(size=end - start)
            if head:
                connection.sendall(head)
                head = b""
            if isinstance(connection, ssl.SSLSocket):
                connection.sendall(os.pread(descriptor, end - start, start))
                start = end
            while start < end:
                start += os.sendfile(connection.fileno(), descriptor, start, end - start)

    def _count(self, requests: int = 0, size: int = 0) -> None:
        with self._lock:
            self._counters[0] += requests
            self._counters[1] += size

    def _object(self, name: str) -> _Object | None:
        if name not in self._objects:
            path = self._root / name
            with self._lock:
                if name not in self._objects and path.is_file():
                    stat = path.stat()
                    etag, modified = _etag(stat), formatdate(stat.st_mtime, usegmt=True)
                    headers = f"ETag: {etag}\r\nLast-Modified: {modified}\r\nAccept-Ranges: bytes\r\n"
                    self._objects[name] = _Object(os.open(path, os.O_RDONLY), stat.st_size, etag, headers)
        return self._objects.get(name)


def _etag(stat: os.stat_result) -> str:
    return f'"{stat.st_mtime_ns:016x}{stat.st_size:016x}"'


def _error(code: str) -> str:
    return f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"


def _listing(bucket: Path, query: dict[str, str]) -> str:
    """The answer to ListObjectsV2, always in one page."""
    prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
    entries = {}
    for path in sorted(bucket.rglob("*")):
        key = path.relative_to(bucket).as_posix()
        if not (key.startswith(prefix) and path.is_file()):
            continue
        if delimiter and delimiter in key[len(prefix) :]:
            folder = key[: key.index(delimiter, len(prefix)) + len(delimiter)]
            entries[folder] = f"<CommonPrefixes><Prefix>{escape(folder)}</Prefix></CommonPrefixes>"
        else:
            stat = path.stat()
            modified = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(stat.st_mtime))
            entries[key] = (
                f"<Contents><Key>{escape(key)}</Key><LastModified>{modified}</LastModified>"
                f"<ETag>{_etag(stat)}</ETag><Size>{stat.st_size}</Size></Contents>"
            )
    return (
        '<ListBucketResult xmlns="http://s3.amazonaws.com/doc/2006-03-01/">'
        f"<Name>{escape(bucket.name)}</Name><Prefix>{escape(prefix)}</Prefix><KeyCount>{len(entries)}</KeyCount><IsTruncated>false</IsTruncated>{''.join(entries.values())}</ListBucketResult>"
    )
