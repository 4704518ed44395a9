"""Small emulators of Google Cloud Storage, Azure Blob Storage and the Hugging Face Hub, on loopback."""

import base64
import gzip
import hashlib
import itertools
import json
import re
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.sax.saxutils import escape

DATE = "Mon, 01 Jan 2024 00:00:00 GMT"

_generations = itertools.count(1_700_000_000_000_000)


class Request(NamedTuple):
    method: str
    path: str
    query: dict
    headers: object
    body: bytes


@dataclass
class Blob:
    data: bytes
    generation: int
    metageneration: int = 1
    encoding: str | None = None
    copy_of: bytes | None = None  # What an Azure copy will hold once it has ended.
    polls_left: int = 0


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def serve(self):
        service, url = self.server.service, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, unquote(url.path), dict(parse_qsl(url.query)), self.headers, body)
        with service.lock:
            service.requests.append(request)
            status = service.refuse(request)
            status, headers, data = service.error(status) if status else service.answer(request)
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve


class _Listener(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, address):
        pass  # Clients drop the connections that they no longer need.


class Service:
    """One bucket, container or repository. `put` and `get` bypass the server.

    options   the `storage_options` that reach it
    requests  the log
    sent      how many bytes of files it has sent
    refuse    a function of a request, which returns a status to fail it with, or None
    """

    def __init__(self, tls=None):
        self.blobs, self.requests, self.sent, self.lock = {}, [], 0, threading.RLock()
        self.refuse = lambda request: None
        self._listener = _Listener(("127.0.0.1", 0), _Handler)
        self._listener.service = self
        if tls:
            self._listener.socket = tls.wrap_socket(self._listener.socket, server_side=True)
        self.endpoint = f"http{'s' if tls else ''}://127.0.0.1:{self._listener.server_port}"

    def __enter__(self):
        threading.Thread(target=self._listener.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown()
        self._listener.server_close()

    def url(self, name=""):
        return self.root + name

    def put(self, name, data, **fields):
        """Store `data`, and return its URL."""
        self.blobs[name] = Blob(bytes(data), next(_generations), **fields)
        return self.url(name)

    def get(self, name):
        return self.blobs[name].data

    def below(self, prefix, delimited):
        """Return the names of the files and of the folders that start with `prefix`."""
        names = sorted(name for name in self.blobs if name.startswith(prefix))
        nested = {name for name in names if delimited and "/" in name[len(prefix) :]}
        folders = {name[: name.index("/", len(prefix)) + 1] for name in nested}
        return [name for name in names if name not in nested], sorted(folders)

    def content(self, data, wanted, headers):
        """Answer a request for the range `wanted`, which may be None."""
        status = 200
        if wanted:
            first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", wanted).groups()
            start, stop = int(first), min(int(last or len(data)) + 1, len(data))
            if start >= len(data):
                return self.error(416)
            status, headers = 206, {**headers, "Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"}
            data = data[start:stop]
        self.sent += len(data)
        return status, headers, data


def _json(value, status=200, **headers):
    return status, {"Content-Type": "application/json", **headers}, json.dumps(value).encode()


class Gcs(Service):
    """The JSON API."""

    root = "gs://bucket/"

    @property
    def options(self):
        return {"endpoint_url": self.endpoint, "token": "anon", "project": "tests"}

    def error(self, status):
        return _json({"error": {"code": status, "message": "Refused"}}, status)

    def describe(self, name):
        blob = self.blobs[name]
        groups = [blob.generation >> shift & 127 for shift in range(0, blob.generation.bit_length(), 7)]
        etag = bytes([8, *(group | 128 for group in groups[:-1]), groups[-1], 16, blob.metageneration])
        return {
            "kind": "storage#object",
            "bucket": "bucket",
            "name": name,
            "size": str(len(blob.data)),
            "generation": str(blob.generation),
            "metageneration": str(blob.metageneration),
            "etag": base64.b64encode(etag).decode(),
            "updated": f"2024-01-01T00:00:{blob.metageneration:02d}.000Z",
            **({"contentEncoding": blob.encoding} if blob.encoding else {}),
        }

    def answer(self, request):
        path, query = request.path, request.query
        if path.startswith("/upload/"):
            boundary = request.body.split(b"\n")[0]
            _, about, data, _ = (b"\n" + request.body).split(b"\n" + boundary)
            name = json.loads(about.partition(b"\n\n")[2])["name"]
            if query.get("ifGenerationMatch") == "0" and name in self.blobs:
                return self.error(412)
            self.put(name, data.partition(b"\n\n")[2])
            return _json(self.describe(name))
        if path.rstrip("/").endswith("/b/bucket"):
            return _json({"kind": "storage#bucket", "name": "bucket"})
        if path.rstrip("/").endswith("/b/bucket/o"):
            files, folders = self.below(query.get("prefix", ""), query.get("delimiter"))
            items = list(map(self.describe, files))
            return _json({"kind": "storage#objects", "items": items, "prefixes": folders})
        name, _, target = path.partition("/b/bucket/o/")[2].partition("/rewriteTo/b/bucket/o/")
        if (blob := self.blobs.get(name)) is None:
            return self.error(404)
        if target:
            self.put(target, blob.data)
            return _json({"done": True, "resource": self.describe(target)})
        if request.method == "DELETE":
            del self.blobs[name]
            return 204, {}, b""
        if query.get("alt") != "media":
            return _json(self.describe(name))
        headers = {"x-goog-generation": blob.generation, "ETag": self.describe(name)["etag"]}
        if blob.encoding and "gzip" not in request.headers.get("Accept-Encoding", ""):
            return self.content(gzip.decompress(blob.data), None, headers)  # Transcoding ignores the range.
        if blob.encoding:
            headers["Content-Encoding"] = blob.encoding
        return self.content(blob.data, request.headers["Range"], headers)


class Azure(Service):
    """The Blob service.

    copy_polls  how many requests for a copy's properties find it pending
    copy_fails  whether a pending copy then fails
    """

    root = "az://box/"
    copy_polls, copy_fails = 0, False

    @property
    def options(self):
        key = base64.b64encode(b"dummy-key-for-tests").decode()
        return {"connection_string": f"AccountName=tests;AccountKey={key};BlobEndpoint={self.endpoint}/tests"}

    def error(self, status):
        codes = {401: "NoAuthenticationInformation", 403: "AuthorizationFailure", 404: "BlobNotFound"}
        code = {**codes, 409: "BlobAlreadyExists", 416: "InvalidRange"}.get(status, "InvalidInput")
        body = f"<Error><Code>{code}</Code><Message>Refused</Message></Error>".encode()
        return status, {"x-ms-error-code": code, "Content-Type": "application/xml"}, body

    def listing(self, query):
        files, folders = self.below(query.get("prefix", ""), query.get("delimiter"))
        entries = [f"<BlobPrefix><Name>{escape(name)}</Name></BlobPrefix>" for name in folders]
        entries += [
            f"<Blob><Name>{escape(name)}</Name><Properties><Last-Modified>{DATE}</Last-Modified>"
            f"<Etag>0x{self.blobs[name].generation:X}</Etag><Content-Length>{len(self.get(name))}"
            "</Content-Length><BlobType>BlockBlob</BlobType></Properties></Blob>"
            for name in files
        ]
        body = f'<EnumerationResults ContainerName="box"><Blobs>{"".join(entries)}</Blobs><NextMarker/>'
        return 200, {"Content-Type": "application/xml"}, f"{body}</EnumerationResults>".encode()

    def copy_status(self, blob):
        if blob.copy_of is None:
            return "success"
        blob.polls_left -= 1
        if blob.polls_left >= 0 or self.copy_fails:
            return "pending" if blob.polls_left >= 0 else "failed"
        blob.data, blob.copy_of = blob.copy_of, None
        return "success"

    def write(self, name, request):
        if request.headers["If-None-Match"] == "*" and name in self.blobs:
            return self.error(409)
        if not (source := request.headers["x-ms-copy-source"]):
            self.put(name, request.body)
            return 201, {}, b""
        if (blob := self.blobs.get(unquote(source).partition("/tests/box/")[2])) is None:
            return self.error(404)
        if self.copy_polls:
            self.put(name, b"", copy_of=blob.data, polls_left=self.copy_polls)
        else:
            self.put(name, blob.data)
        return 202, {"x-ms-copy-status": "pending" if self.copy_polls else "success"}, b""

    def answer(self, request):
        name = request.path.partition("/tests/box/")[2]
        if not name:
            return self.listing(request.query) if request.query.get("comp") == "list" else (200, {}, b"")
        if request.method == "PUT":
            return self.write(name, request)
        if (blob := self.blobs.get(name)) is None:
            return self.error(404)
        if request.method == "DELETE":
            del self.blobs[name]
            return 202, {}, b""
        headers = {"ETag": f'"0x{blob.generation:X}"', "Last-Modified": DATE, "x-ms-blob-type": "BlockBlob"}
        if request.method == "HEAD":
            return 200, {**headers, "x-ms-copy-status": self.copy_status(blob)}, blob.data
        return self.content(blob.data, request.headers["x-ms-range"] or request.headers["Range"], headers)


class Hub(Service):
    """A dataset repository. Files of 1,000 bytes and more are in LFS, behind redirects to signed URLs.

    signature  what a signed URL must hold; change it, and those given out have expired
    """

    root = "hf://datasets/org/set/"
    signature = "1"

    def __init__(self):
        super().__init__()
        self.large = {}  # By SHA-256. An old version stays, as it does on the Hub.

    @property
    def options(self):
        return {"endpoint": self.endpoint, "token": "hf_dummy_token_for_tests"}

    def count(self, start):
        """Return how many requests had a path with this start."""
        return sum(request.path.startswith(start) for request in self.requests)

    def error(self, status):
        code = {401: "RepoNotFound", 403: "GatedRepo", 404: "EntryNotFound"}.get(status, "")
        quota = f'"resolvers";r={0 if status == 429 else 9};t=290'
        return _json({"error": "Refused"}, status, RateLimit=quota, **{"X-Error-Code": code})

    def describe(self, name):
        data = self.get(name)
        entry = {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
        if len(data) >= 1000:
            entry["lfs"] = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
            self.large[entry["lfs"]["oid"]] = data
        return entry

    def answer(self, request):
        path, wanted = request.path, request.headers["Range"]
        if path.startswith("/cdn/"):
            if request.query["signature"] != self.signature or request.query.get("range", wanted) != wanted:
                return 403, {}, b""
            return self.content(self.large[path[5:]], wanted, {"ETag": f'"cdn-{path[5:]}"'})
        if path in ("/api/datasets/org/set", "/api/datasets/org/set/revision/main"):
            return _json({"id": "org/set", "sha": "0" * 40})
        if path.startswith(tree := "/api/datasets/org/set/tree/main"):
            prefix = (path.removeprefix(tree) + "/").lstrip("/")
            files, folders = self.below(prefix, request.query.get("recursive", "").lower() != "true")
            folders += {name[: name.rfind("/") + 1] for name in files if "/" in name[len(prefix) :]}
            entries = [{"type": "directory", "path": name[:-1], "oid": "0" * 40} for name in folders]
            entries += map(self.describe, files)
            return _json(entries) if entries or not prefix else self.error(404)
        if (name := path.removeprefix("/datasets/org/set/resolve/main/")) not in self.blobs:
            return self.error(404)
        entry, headers = self.describe(name), {"X-Repo-Commit": "0" * 40}
        if "lfs" not in entry:
            return self.content(self.get(name), wanted, {**headers, "ETag": f'"{entry["oid"]}"'})
        oid = entry["lfs"]["oid"]
        # Another host name, since the client follows only the redirects that stay on the Hub.
        target = f"http://localhost:{self._listener.server_port}/cdn/{oid}?signature={quote(self.signature)}"
        target += f"&range={quote(wanted)}" if wanted else ""  # It is signed for only that range.
        headers |= {"Location": target, "X-Linked-ETag": f'"{oid}"', "X-Linked-Size": entry["size"]}
        return 302, headers, b""


class Tokens(Service):
    """A token server, which answers as those of Google, AWS containers, Azure App Service and the Hub do.

    token     what it gives out
    lifetime  of a token, in seconds
    failures  statuses to answer the next requests with, one each
    """

    token, lifetime = "first", 3600

    def __init__(self):
        super().__init__()
        self.failures = []
        self.refuse = lambda request: self.failures.pop() if self.failures else None

    def error(self, status):
        return _json({"error": "refused"}, status)

    def answer(self, request):
        if request.path.startswith("/latest/") and not request.path.endswith("/role"):  # EC2 asks for a name.
            return 200, {}, b"role"
        end = int(time.time() + self.lifetime)
        aws = {"AccessKeyId": self.token, "SecretAccessKey": "dummy", "Token": "dummy"}
        aws["Expiration"] = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(end))
        oauth = {
            "access_token": self.token,
            "expires_in": self.lifetime,
            "expires_on": end,
            "resource": "blobs",
        }
        return _json({**aws, **oauth, "email": "default", "scopes": []})
