"""Keep-alive HTTP connections whose waits can be cancelled, shared by the whole process."""

from __future__ import annotations

import base64
import collections
import contextlib
import errno
import functools
import io
import os
import select
import socket
import struct
import threading
import time
import urllib.parse
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from tfd._storage.remote.retry import HttpStatus
from tfd._util.cancel import POLL_SECONDS, check_cancelled
from tfd._util.fork import reset_after_fork
from tfd._util.imports import import_late

if TYPE_CHECKING:
    from http.client import HTTPResponse
    from ssl import SSLContext

Count = Callable[[int, int], None]  # As `File.count`.

TIMEOUT_SECONDS = 120.0  # The default limit on one silence.
CONNECT_SECONDS = 30.0

_IDLE_SECONDS = 15.0  # S3 closes an idle connection after about 20.
_BUFFER_BYTES = 4096  # For the headers. A body goes straight into the caller's buffer.

# A request is a straggler once it has been silent for this many times the server's usual wait.
_STRAGGLER_FACTOR = 4
_STRAGGLER_MIN_SECONDS = 0.4
_STRAGGLER_FIRST_SECONDS = 5.0  # Until the server has answered a few requests.


class Straggler(TimeoutError):
    """A request was silent for far longer than recent ones, and is best repeated at once."""


class Route(NamedTuple):
    """How to reach a server. Requests with equal routes share connections."""

    host: str
    port: int
    tls: SSLContext | None
    proxy: str | None


@functools.cache
def tls_context(verify: bool | str = True) -> SSLContext:
    """Return a context that trusts the system's authorities, those in a file or folder, or anybody."""
    ssl = import_late("ssl")
    trusted = {"capath" if os.path.isdir(verify) else "cafile": verify} if isinstance(verify, str) else {}
    context: SSLContext = ssl.create_default_context(**trusted)
    if not verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def proxy_for(url: str) -> str | None:
    """Return the proxy that `http_proxy`, `https_proxy` and `no_proxy` choose for a URL."""
    parts, request = urllib.parse.urlsplit(url), import_late("urllib.request")
    proxy: str | None = request.getproxies().get(parts.scheme)
    if not proxy or request.proxy_bypass(parts.netloc.rpartition("@")[2]):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def basic_auth(url: str) -> str | None:
    """Return the value of an Authorization header for a URL's user and password, if it has them."""
    parts = urllib.parse.urlsplit(url)
    if parts.username is None:
        return None
    pair = urllib.parse.unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
    return f"Basic {base64.b64encode(pair).decode()}"


class _Server:
    """The idle connections of one route, oldest first, and how long its latest answers took to begin."""

    def __init__(self) -> None:
        self.idle: collections.deque[Connection] = collections.deque()
        self.waits: collections.deque[float] = collections.deque(maxlen=64)

    def straggler_seconds(self) -> float:
        waits = sorted(self.waits.copy())
        if len(waits) < 4:
            return _STRAGGLER_FIRST_SECONDS
        return max(_STRAGGLER_MIN_SECONDS, _STRAGGLER_FACTOR * waits[len(waits) * 9 // 10])


class _Reader(io.RawIOBase):
    """What `http.client` reads one response from. Closing it leaves the connection open."""

    def __init__(self, connection: Connection) -> None:
        self.readinto = connection.receive  # type: ignore[method-assign,assignment]

    def readable(self) -> bool:
        return True

    def makefile(self, mode: str) -> io.BufferedReader:
        return _Buffered(self, _BUFFER_BYTES)


class _Buffered(io.BufferedReader):
    def flush(self) -> None:
        """A dropped response flushes its file, and would report an error if that had been collected first."""


class Connection:
    """One socket. It waits in short steps, and between them checks for cancellation and for silence."""

    def __init__(self, server: _Server) -> None:
        self.server, self.pid = server, os.getpid()
        self.idle_since = 0.0
        self.timeout = TIMEOUT_SECONDS
        self.timeout_scale: float | None = 1  # Scales the limit for stragglers. None is no such limit.
        self.failure: OSError | None = None
        self._socket: socket.socket | None = None
        self._wait_all = 0
        self._ended = False
        self._parser = import_late("http.client").HTTPResponse

    def __del__(self) -> None:
        if self._socket is not None:
            self._socket.close()

    def _check_silence(self, steps: int, timeout: float) -> None:
        """Steps are counted, not timed, so that a busy or suspended process does not blame the server."""
        check_cancelled()
        silence = steps * POLL_SECONDS
        if silence >= timeout:
            raise TimeoutError(f"the server was silent for {timeout:g} s")
        if self.timeout_scale and silence >= self.timeout_scale * self.server.straggler_seconds():
            raise Straggler(f"the server was silent for {silence:.1f} s")

    def _dial(self, host: str, port: int) -> socket.socket:
        """`socket.create_connection`, but one that can be cancelled."""
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        while True:
            family, kind, protocol, _, address = addresses.pop(0)
            try:
                self._socket = sock = socket.socket(family, kind, protocol)
                sock.setblocking(False)
                if (code := sock.connect_ex(address)) == errno.EINPROGRESS:
                    poll, steps = select.poll(), 0
                    poll.register(sock, select.POLLOUT)
                    while not poll.poll(1000 * POLL_SECONDS):
                        steps += 1
                        self._check_silence(steps, min(self.timeout, CONNECT_SECONDS))
                    code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
                if code:
                    raise OSError(code, os.strerror(code))
                return sock
            except OSError:
                self.close()
                if not addresses:
                    raise

    def connect(self, route: Route) -> None:
        proxy = urllib.parse.urlsplit(route.proxy or "")
        sock = self._dial(proxy.hostname, proxy.port or 80) if proxy.hostname else self._dial(*route[:2])
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if route.tls is None:
            # With the timeout in the kernel, a whole body takes one system call and one release of the GIL.
            sock.setblocking(True)
            step = struct.pack("ll", 0, int(POLL_SECONDS * 1e6))
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, step)
            self._wait_all = socket.MSG_WAITALL
            return
        sock.settimeout(POLL_SECONDS)
        if route.proxy:
            self._tunnel(route, basic_auth(route.proxy))
        self._socket = tls = route.tls.wrap_socket(
            sock, server_hostname=route.host, do_handshake_on_connect=False
        )
        steps = 0
        while True:
            with contextlib.suppress(TimeoutError):
                return tls.do_handshake()
            steps += 1
            self._check_silence(steps, min(self.timeout, CONNECT_SECONDS))

    def _tunnel(self, route: Route, auth: str | None) -> None:
        target = f"[{route.host}]:{route.port}" if ":" in route.host else f"{route.host}:{route.port}"
        login = f"Proxy-Authorization: {auth}\r\n" if auth else ""
        with self.exchange(f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{login}\r\n".encode()) as answer:
            if answer.status != 200:
                raise HttpStatus(answer.status, answer.headers)

    def exchange(self, request: bytes) -> HTTPResponse:
        """Send a request, and read the status and headers of its response."""
        assert self._socket is not None
        self._socket.sendall(request)
        response: HTTPResponse = self._parser(_Reader(self))
        try:
            response.begin()
        finally:
            if self.failure is not None:
                raise self.failure
            if self._ended:  # `http.client` would take cut headers for whole ones, and the body for empty.
                raise ConnectionResetError("the server hung up before it had answered")
        return response

    def receive(self, buffer: memoryview) -> int:
        """Read from the socket. A failure ends the data and is left in `failure`.

        If it were raised, the buffered reader above would not tell how much had arrived before it.
        """
        assert self._socket is not None
        check_cancelled()
        # The buffered reader asks for more than its own size only if that much of a body is wanted.
        flags, steps = self._wait_all if len(buffer) > _BUFFER_BYTES else 0, 0
        try:
            while self.failure is None:
                try:
                    got = self._socket.recv_into(buffer, 0, flags)
                    self._ended = not got
                    return got
                except (BlockingIOError, TimeoutError) as error:
                    if error.errno == errno.ETIMEDOUT:  # The kernel has given the connection up.
                        raise
                steps += 1
                self._check_silence(steps, self.timeout)
        except OSError as error:
            self.failure = error
        return 0

    def release(self) -> None:
        """Keep the connection for another request. Its response must have been read to the end."""
        self.idle_since = time.monotonic()
        self.server.idle.append(self)

    def close(self) -> None:
        self.failure = None  # Its traceback refers to this connection, and to the caller's buffer.
        sock, self._socket = self._socket, None
        if sock is not None:
            if self.pid == os.getpid():  # A forked child's copy of the socket would keep it open.
                with contextlib.suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)
            sock.close()


class _Pool:
    def __init__(self) -> None:
        self._reset()
        reset_after_fork(self, _Pool._reset)

    def _reset(self) -> None:
        self._servers: dict[Route, _Server] = {}
        self._sweeping = threading.Lock()

    def _close_old(self) -> None:
        """Close the connections, to any server, that have been idle for too long to be of use."""
        with self._sweeping:
            for server in self._servers.copy().values():
                with contextlib.suppress(IndexError):  # Other threads take connections meanwhile.
                    while time.monotonic() - server.idle[0].idle_since > _IDLE_SECONDS:
                        server.idle.popleft().close()

    def send(
        self, route: Route, request: bytes, timeout: float, timeout_scale: float, count: Count
    ) -> tuple[Connection, HTTPResponse]:
        """Send a GET request. The caller reads the body, and then releases or closes the connection.

        A `timeout_scale` above 1 marks the repeat of a straggler, which gets a new connection.
        """
        server = self._servers.get(route) or self._servers.setdefault(route, _Server())
        reuse = timeout_scale == 1
        while True:
            try:
                connection = server.idle.pop() if reuse else Connection(server)
            except IndexError:
                connection, reuse = Connection(server), False
            connection.timeout, connection.timeout_scale = timeout, timeout_scale
            try:
                if not reuse:
                    self._close_old()
                    connection.connect(route)
                elif time.monotonic() - connection.idle_since > _IDLE_SECONDS:
                    connection.close()
                    continue
                count(1, 0)
                started = time.monotonic()
                response = connection.exchange(request)
                server.waits.append(time.monotonic() - started)
                return connection, response
            except BaseException as error:
                connection.close()
                # A server may close an idle connection at any time, which is no failure.
                if not reuse or not isinstance(error, OSError) or isinstance(error, TimeoutError):
                    raise
                reuse = False


POOL = _Pool()
