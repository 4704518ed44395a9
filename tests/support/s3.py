"""Moto's S3 server on loopback, with a request log and faults on request."""

import contextlib
import itertools
import logging
import re
import threading
import time

import pytest

from tests.support.servers import Request

KEY, SECRET = "AKIADUMMYKEYFORTESTS", "dummy-secret-for-tests"

_CODES = {403: "AccessDenied", 404: "NoSuchKey", 500: "InternalError", 503: "SlowDown"}
_numbers = itertools.count()


class Bucket:
    """An empty bucket. The switches may be changed at any time, and `put` and `get` bypass them.

    options      the `storage_options` that reach it
    environment  variables that do the same for another process
    requests     the log; paths are keys
    latency      seconds to wait before each answer
    statuses     codes to answer the next requests with, one each
    denied       a regular expression; requests whose "METHOD key?query" it is found in get 403
    refuse       a function of a request, which may return a status and the XML inside <Error>
    drops        offsets in an object; each ends the first response that passes it, at that byte
    """

    def __init__(self, app, endpoint):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.s3.models import s3_backends

        self.name, self.endpoint = f"bucket{next(_numbers)}", endpoint
        self.options = {"key": KEY, "secret": SECRET, "endpoint_url": endpoint}
        self.environment = {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.requests, self.statuses, self.drops, self.latency, self.denied = [], [], [], 0, None
        self.most_at_once = self._at_once = 0
        self.refuse = lambda request: None
        self._app, self._lock = app, threading.Lock()
        self.backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self.backend.create_bucket(self.name, "us-east-1")

    def url(self, key=""):
        return f"s3://{self.name}/{key}"

    def put(self, key, data):
        """Store `data`, and return its URL."""
        self.backend.put_object(self.name, key, bytes(data))
        return self.url(key)

    def get(self, key):
        return self.backend.get_object(self.name, key).value

    def delete(self, key):
        self.backend.delete_object(self.name, key)

    def keys(self):
        return sorted(self.backend.get_bucket(self.name).keys)

    def __call__(self, environ, start_response):
        headers = {k[5:].lower().replace("_", "-"): v for k, v in environ.items() if k.startswith("HTTP_")}
        key = environ["PATH_INFO"].encode("latin-1").decode()[len(self.name) + 2 :]
        request = Request(environ["REQUEST_METHOD"], key, environ["QUERY_STRING"], headers)
        with self._lock:
            self.requests.append(request)
            status = self.statuses.pop(0) if self.statuses else None
            self._at_once += 1
            self.most_at_once = max(self.most_at_once, self._at_once)
        time.sleep(self.latency)
        if self.denied and re.search(self.denied, f"{request.method} {key}?{request.query}"):
            status = 403
        with self._lock:  # Moto is not safe for threads.
            self._at_once -= 1
            status, detail = self.refuse(request) or (status, None)
            if status:
                environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
                start_response(f"{status} Error", [("Content-Type", "application/xml")])
                code = _CODES.get(status, "InvalidRequest")
                detail = detail or f"<Code>{code}</Code><Message>{code}</Message>"
                return [b"" if request.method == "HEAD" else f"<Error>{detail}</Error>".encode()]
            body = b"".join(self._app(environ, start_response))
            if request.method == "GET" and key:
                for drop in self.drops:
                    if request.start <= drop < request.start + len(body):
                        self.drops.remove(drop)
                        return [body[: drop - request.start]]
            return [body]


@contextlib.contextmanager
def serving(tls=None):
    """A server with one bucket. It speaks TLS if given a context."""
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, lambda *call: bucket(*call), threaded=True, ssl_context=tls)
    bucket = Bucket(
        create_backend_app("s3"), f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
    )
    thread = threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True)
    thread.start()
    try:
        yield bucket
    finally:
        server.shutdown()
        server.server_close()
        thread.join()


@pytest.fixture
def s3(monkeypatch):
    """A `Bucket`. Even a client without its options goes to that server, with dummy credentials."""
    pytest.importorskip("moto")
    pytest.importorskip("s3fs")
    with serving() as bucket:
        for name, value in bucket.environment.items():
            monkeypatch.setenv(name, value)
        yield bucket
    # fsspec would hand the next test a client of this server.
    import s3fs

    s3fs.S3FileSystem.clear_instance_cache()
