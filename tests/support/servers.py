"""A real HTTP server on loopback that keeps its files in memory and misbehaves on request."""

import contextlib
import re
import selectors
import socket
import threading
import time
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

QUIRKS = ("200 with a range", "200 for a bare part", "200 for all", "416 past the end", "capped", "hangs up")
QUIRKS += ("capital letters", "early hints")
FAULTS = ("dropped", "cut", "delayed", "refused", "garbled")


class Request(NamedTuple):
    method: str
    path: str  # Without the leading slash or the query.
    query: str
    headers: dict  # Names are in lower case.

    @property
    def start(self):
        """The first byte that was asked for."""
        found = re.match(r"bytes=(\d+)", self.headers.get("range", ""))
        return int(found[1]) if found else 0


class Server:
    """Use it in a `with` block. Every switch is an attribute, and may be changed while it runs.

    files     {path: bytes}
    latency   seconds to wait before each answer
    statuses  codes to answer the next requests with, one each; or (code, headers)
    redirects {path: URL}
    drops     offsets in a file; each ends the first response that passes it, at that byte
    stalls    offsets likewise; the response goes silent there until the client hangs up
    fault     a function that is called for each request, and returns None or one of FAULTS
    ranges    whether Range is honoured
    lengths   whether Content-Length is sent; if not, bodies are chunked
    quirk     a way to be wrong about ranges or lengths: one of QUIRKS
    etags     whether ETag is sent, and If-Match and If-None-Match are honoured
    writable  whether PUT and DELETE are allowed
    requests  the log; `sent` counts the bytes of bodies, `connections` all so far, and `stalled` those now

    It speaks TLS if given a context. As a proxy it serves its own files, and tunnels to 127.0.0.1.
    """

    def __init__(
        self,
        files=(),
        *,
        latency=0,
        statuses=(),
        drops=(),
        ranges=True,
        lengths=True,
        etags=True,
        writable=False,
        tls=None,
    ):
        self.files, self.statuses, self.drops = dict(files), list(statuses), list(drops)
        self.latency, self.ranges, self.lengths = latency, ranges, lengths
        self.etags, self.writable = etags, writable
        self.requests, self.sent, self.quirk = [], 0, None
        self.redirects, self.stalls, self.connections, self.stalled, self.tls = {}, [], 0, 0, tls
        self.lock, self.fault = threading.Lock(), lambda: None
        self._listener = _Listener(("127.0.0.1", 0), _Handler)
        self._listener.owner = self
        self.port = self._listener.server_address[1]
        self._thread = threading.Thread(target=self._listener.serve_forever, args=(0.01,), daemon=True)

    def url(self, path=""):
        return f"{'https' if self.tls else 'http'}://127.0.0.1:{self.port}/{path}"

    def add(self, path, data):
        """Serve `data`, and return its URL."""
        self.files[path] = bytes(data)
        return self.url(path)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown()
        self._listener.server_close()
        self._thread.join()


class _Listener(ThreadingHTTPServer):
    request_queue_size = 1024

    def finish_request(self, request, address):
        with self.owner.lock:
            self.owner.connections += 1
        if self.owner.tls is None:
            return super().finish_request(request, address)
        with contextlib.suppress(OSError), self.owner.tls.wrap_socket(request, server_side=True) as secure:
            return super().finish_request(secure, address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        try:
            super().handle()
        except ConnectionError:  # Clients may hang up at any time.
            self.close_connection = True

    def serve(self):
        server, parts = self.server.owner, urllib.parse.urlsplit(self.path)
        path = urllib.parse.unquote(parts.path[1:])
        headers = {name.lower(): value for name, value in self.headers.items()}
        with server.lock:
            server.requests.append(Request(self.command, path, parts.query, headers))
            status = server.statuses.pop(0) if server.statuses else None
            self.fault = server.fault()
        body = self.request_body()
        time.sleep(server.latency + 0.6 * (self.fault == "delayed"))
        if server.quirk == "early hints":
            self.answer(103, {"Link": "</style.css>; rel=preload", "ETag": '"other"'})
        if self.fault in ("dropped", "garbled"):
            self.wfile.write(b"\0 nonsense\r\n\r\n" * (self.fault == "garbled"))
            self.close_connection = True
        elif self.fault == "refused":
            self.answer(503)
        elif isinstance(status, tuple):
            self.answer(status[0], {"Content-Length": 0, **status[1]})
        elif status or body is None:
            self.answer(status or 400)
        elif path in server.redirects:
            self.answer(302, {"Content-Length": 0, "Location": server.redirects[path]})
        elif self.command in ("PUT", "DELETE") and not server.writable:
            self.answer(405)
        elif self.command == "PUT":
            server.files[path] = body
            self.answer(201)
        elif path not in server.files:
            self.answer(404)
        elif self.command == "DELETE":
            del server.files[path]
            self.answer(200)
        else:
            self.send_file(server, server.files[path])

    do_GET = do_HEAD = do_PUT = do_DELETE = serve

    def do_CONNECT(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.server.owner.requests.append(Request("CONNECT", self.path, "", headers))
        self.close_connection = True
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as far:
            self.answer(200, {})
            other = {far: self.connection, self.connection: far}
            with selectors.DefaultSelector() as ends:  # `select` fails on descriptors from 1,024 up.
                for end in other:
                    ends.register(end, selectors.EVENT_READ)
                while data := (ready := ends.select()[0][0].fileobj).recv(1 << 16):
                    other[ready].sendall(data)

    def request_body(self):
        """None if the client did not finish it."""
        if self.headers.get("Transfer-Encoding") != "chunked":
            size = int(self.headers.get("Content-Length", 0))
            return body if len(body := self.rfile.read(size)) == size else None
        chunks = []
        while line := self.rfile.readline().strip():
            chunks.append(self.rfile.read(int(line, 16) + 2)[:-2])
            if not int(line, 16):
                return b"".join(chunks)
        return None

    def answer(self, status, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": 0} if headers is None else headers).items():
            self.send_header(name, str(value))
        self.end_headers()

    def send_file(self, server, data):
        headers, status, start, stop = {}, 200, 0, len(data)
        if server.etags:
            headers["ETag"] = etag = f'"{len(data):x}-{hash(data) & 0xFFFFFFFFFFFF:x}"'
            if self.headers.get("If-Match", etag) != etag:
                return self.answer(412)
            if self.headers.get("If-None-Match") == etag:
                return self.answer(304, headers)
        if server.ranges:
            headers["Accept-Ranges"] = "bytes"
            if wanted := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", "")):
                start = int(wanted[1]) if wanted[1] else max(0, stop - int(wanted[2]))
                stop = min(stop, int(wanted[2]) + 1) if wanted[1] and wanted[2] else stop
                if start >= stop or (server.quirk == "416 past the end" and int(wanted[2] or 0) >= stop):
                    return self.answer(416, {"Content-Range": f"bytes */{len(data)}", "Content-Length": 0})
                stop = min(stop, start + 3000) if server.quirk == "capped" else stop
                status, headers["Content-Range"] = 206, f"bytes {start}-{stop - 1}/{len(data)}"
        if (server.quirk or "").startswith("200"):
            status = 200
        if server.quirk == "capital letters" and status == 206:
            headers["Content-Range"] = headers["Content-Range"].title()
        if server.quirk == "200 for a bare part":
            headers.pop("Content-Range", None)
        if server.quirk == "200 for all":
            start, stop, headers["Content-Range"] = 0, len(data), f"bytes 0-{len(data) - 1}/{len(data)}"
        chunked = not server.lengths and server.quirk != "hangs up"
        if server.quirk == "hangs up":
            self.close_connection = True
        else:
            headers.update({"Transfer-Encoding": "chunked"} if chunked else {"Content-Length": stop - start})
        self.answer(status, headers)
        if self.command == "HEAD":
            return None
        with server.lock:
            drop = next((at for at in server.drops + server.stalls if start <= at < stop), None)
            stalls = drop in server.stalls
            if drop is not None:
                (server.stalls if stalls else server.drops).remove(drop)
                server.stalled += stalls
                stop, self.close_connection = drop, True
        if self.fault == "cut" and drop is None:
            drop = stop = (start + stop) // 2
            self.close_connection = True
        try:
            for at in range(start, stop, 1 << 18):
                piece = data[at : min(stop, at + (1 << 18))]
                with server.lock:
                    server.sent += len(piece)
                self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece) if chunked else piece)
            if stalls:
                with contextlib.suppress(OSError):
                    self.connection.recv(1)
        finally:  # The client may hang up before the stall.
            with server.lock:
                server.stalled -= stalls
        if chunked and drop is None:
            self.wfile.write(b"0\r\n\r\n")
        return None
