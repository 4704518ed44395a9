"""Ranged requests and reading in order, against a web server that misbehaves."""

import base64
import contextlib
import email.utils
import gc
import os
import random
import signal
import socket
import ssl
import sys
import threading
import time

import pytest

import tfd
from tests.support import frame, start_python
from tests.support.remote import framed, noise
from tests.support.servers import Server
from tests.support.tls import certificate
from tfd._core import IoCounter
from tfd._storage import prefetch
from tfd._storage.locate import locate
from tfd._storage.remote import http, links, retry
from tfd._storage.store import IO_EXECUTOR
from tfd._storage.window import FileStream, Window
from tfd._util.cancel import Cancelled
from tfd._util.loop import run_on_loop
from tfd._util.threads import TaskGroup, ordered_map

pytest.importorskip("fsspec")
aiohttp = pytest.importorskip("aiohttp")

DATA = random.Random(0).randbytes(3 << 20)
BLOCK = 1 << 16


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_PAUSE", 0.001)
    monkeypatch.setattr(http, "BLOCK_BYTES", BLOCK)
    with Server({"a": DATA}) as running:
        yield running


@pytest.fixture
def pauses(monkeypatch):
    """Pauses are noted, and pass on the retry loop's clock alone."""
    taken = []

    class Clock:
        time = staticmethod(time.time)
        monotonic = staticmethod(lambda: sum(taken))

    async def sleep(seconds):
        taken.append(seconds)

    monkeypatch.setattr(retry, "sleep_on_loop", sleep)
    monkeypatch.setattr(retry, "time", Clock)
    monkeypatch.setattr(retry, "FIRST_PAUSE", 0.1)
    monkeypatch.delenv("TFD_RETRY_SECONDS")
    return taken


def read(location, offset=5, size=20_000, counter=None):
    buffer = bytearray(size)
    with location.open(counter) as file:
        return bytes(buffer[: file.read_range(memoryview(buffer), offset)])


def stream(location, start=0, stop=None):
    return Window(FileStream(location.open(), start, stop), start)


def read_on(window, stop=None):
    parts = []
    while (stop is None or window.offset < stop) and window.need(1, 50_000):
        parts.append(bytes(window.data[:50_000]))
        window.advance(len(parts[-1]))
    return b"".join(parts)


def eventually(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize("lengths", [True, False])
def test_ranges_share_a_connection_and_are_counted(server, lengths):
    location, server.lengths, server.statuses, server.drops = locate(server.url("a")), lengths, [503], [9000]
    counter = IoCounter()
    starts = 5, 7, len(DATA) - 2, len(DATA)
    found = [read(location, at, counter=counter) for at in starts]
    assert found == [DATA[5:20_005], DATA[7:20_007], DATA[-2:], b""]
    assert [request.start for request in server.requests[:4]] == [5, 5, 9000, 7]
    assert (counter.requests, counter.bytes) == (6, 40_002)
    assert server.connections == 2


def test_many_threads_read_their_own_ranges(server):
    location, starts = locate(server.url("a")), range(0, len(DATA), 6000)
    server.drops, server.statuses = list(range(1, len(DATA), 200_000)), [503, None, 429] * 3
    assert b"".join(ordered_map(lambda start: read(location, start, 6000), starts, 128)) == DATA


def test_a_straggler_is_repeated_from_its_byte_on_a_new_connection(server, pauses):
    location = locate(server.url("a"))
    for _ in range(5):
        read(location)
    server.stalls = [12_345]
    assert read(location) == DATA[5:20_005]
    assert (server.requests[-1].start, server.connections, pauses) == (12_345, 2, [])
    eventually(lambda: not server.stalled)


def test_a_server_that_has_become_slow_is_waited_for(server):
    location = locate(server.url("a"))
    for _ in range(5):
        read(location)
    server.latency = 0.7
    assert read(location) == DATA[5:20_005]


def test_silence_ends_at_the_users_timeout(server):
    server.stalls = [5] * 6
    with pytest.raises(ConnectionError, match=r"silent for 0\.05 s"):
        read(locate(server.url("a"), options={"timeout": aiohttp.ClientTimeout(sock_read=0.05)}))


@pytest.mark.parametrize("secure", [False, True])
def test_cancelling_hangs_up(tmp_path, secure):
    with Server({"a": DATA}, tls=certificate(tmp_path)[0] if secure else None) as server:
        server.stalls, group = [9000], TaskGroup(1)
        future = group.submit(read, locate(server.url("a"), options={"ssl": False}))
        eventually(lambda: server.stalled)
        group.close()
        assert isinstance(future.exception(0), Cancelled)
        eventually(lambda: not server.stalled)


def test_cut_headers_are_no_empty_file():
    def answer():
        for text in (b"HTTP/1.1 200 OK\r\nServer: x\r\n", *[b"HTTP/1.1 200 OK\r\n\r\nabc"] * 4):
            with listener.accept()[0] as client:
                client.recv(4096)
                client.sendall(text)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer, daemon=True).start()
        assert read(locate(f"http://127.0.0.1:{listener.getsockname()[1]}/a"), 0) == b"abc"


def test_silence_after_an_interim_response_is_noticed():
    def answer():
        for text in (
            b"HTTP/1.1 103 Early Hints\r\n\r\n",
            b"HTTP/1.1 206 OK\r\nContent-Range: bytes 0-2/3\r\n\r\nabc",
        ):
            with listener.accept()[0] as client:
                client.recv(4096)
                client.sendall(text)
                client.recv(1)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer, daemon=True).start()
        location = locate(f"http://127.0.0.1:{listener.getsockname()[1]}/a", options={"timeout": 0.05})
        with location.open() as file:
            assert (file.size, file.head) == (3, b"abc")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse a connection to a full queue")
def test_dead_addresses_are_passed_over(server, monkeypatch):
    with contextlib.ExitStack() as stack:
        addresses = [(f"127.0.0.{n}", server.port) for n in (2, 3, 4, 5, 1)]
        for address in addresses[:4]:  # With its queue full, a socket answers nothing.
            stack.enter_context(socket.create_server(address, backlog=0))
            stack.enter_context(socket.create_connection(address))
        found = [(socket.AF_INET, socket.SOCK_STREAM, 6, "", address) for address in addresses]
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
        counter = IoCounter()
        assert read(locate(f"http://localhost:{server.port}/a"), counter=counter) == DATA[5:20_005]
        assert counter.requests == 1  # So none of them was waited for until it counted as a straggler.


def test_a_handshake_can_be_cancelled():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        group = TaskGroup(1)
        future = group.submit(read, locate(f"https://127.0.0.1:{listener.getsockname()[1]}/a"))
        with listener.accept()[0]:
            group.close()
            assert isinstance(future.exception(0), Cancelled)


def test_retry_after_is_obeyed(server, pauses):
    date = email.utils.formatdate(time.time() + 31, usegmt=True)
    server.statuses = [(429, {"Retry-After": 10}), (503, {"Retry-After": date}), (503, {"Retry-After": "?"})]
    assert read(locate(server.url("a"))) == DATA[5:20_005]
    assert 10 <= pauses[0] < 11 and 20 < pauses[1] < 32 and pauses[2] < 1
    server.statuses = [(429, {"Retry-After": 3600})]
    with pytest.raises(ConnectionError, match=r"3600 s.*TFD_RETRY_SECONDS"):
        read(locate(server.url("a")))


@pytest.mark.parametrize(("setting", "seconds"), [("", 120), ("600", 600)])
def test_retries_last_the_stated_time(server, pauses, monkeypatch, setting, seconds):
    monkeypatch.setenv("TFD_RETRY_SECONDS", setting)
    server.statuses = [503] * 999
    with pytest.raises(ConnectionError, match="TFD_RETRY_SECONDS"):
        read(locate(server.url("a")))
    assert seconds <= sum(pauses) <= seconds + retry.LONGEST_PAUSE


@pytest.mark.parametrize("setting", ["soon", "-1", "nan"])
def test_a_bad_retry_time_is_refused(server, monkeypatch, setting):
    monkeypatch.setenv("TFD_RETRY_SECONDS", setting)
    server.statuses = [503]
    with pytest.raises(tfd.InputError, match="TFD_RETRY_SECONDS"):
        read(locate(server.url("a")))


def test_a_server_that_never_answered_is_given_up_soon(pauses, monkeypatch):
    monkeypatch.setattr(retry, "_reached", set())
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionError, match="Check the address"):
            read(locate(f"http://127.0.0.1:{deaf.getsockname()[1]}/a"))
    assert len(pauses) == retry.ATTEMPTS - 1


def test_a_redirect_is_remembered_until_it_expires_and_takes_no_credentials_away(server):
    options = {"headers": {"Authorization": "sesame", "X-Token": "sesame"}, "cookies": {"id": "sesame"}}
    with Server({"b": DATA}) as other:
        server.redirects = {"first": "/second", "second": other.url("b?signature=1%2F")}
        location = locate(server.url("first"), options=options)
        assert [read(location) for _ in range(3)] == [DATA[5:20_005]] * 3
        assert [(r.headers["x-token"], r.headers["cookie"]) for r in server.requests] == [
            ("sesame", "id=sesame")
        ] * 2
        server.redirects["second"], other.statuses = other.url("b?signature=2"), [403]
        assert read(location) == DATA[5:20_005]
        assert [request.query for request in other.requests] == ["signature=1%2F"] * 4 + ["signature=2"]
        assert "sesame" not in repr(other.requests)


@pytest.mark.parametrize("in_session", [False, True])
def test_a_redirected_listing_or_upload_takes_no_credentials_away(server, tmp_path, in_session):
    options = {"headers": {"X-Token": "sesame"}, "cookies": {"id": "sesame"}}
    (tmp_path / "b").write_bytes(b"abc")
    with Server({"d/": b'<a href="a">a</a>'}, writable=True) as other:
        server.redirects = {"first/": "/d/", "d/": other.url("d/")}
        folder = locate(server.url("first/"), options={"client_kwargs": options} if in_session else options)
        folder.store.list(folder)
        server.statuses = [(307, {"Location": other.url("b")})]
        folder.store.put(str(tmp_path / "b"), folder.child("b"))
        assert [request.headers["x-token"] for request in server.requests] == ["sesame"] * 3
        assert other.files["b"] == b"abc" and "sesame" not in repr(other.requests)


def test_the_first_url_is_asked_again_when_its_target_fails(server):
    with Server({"b": DATA}) as other:
        location, server.redirects = locate(server.url("first")), {"first": other.url("b")}
        read(location)
        server.redirects, other.statuses = {"first": "/a"}, [503] * 99
        assert read(location) == DATA[5:20_005]
        assert len(other.requests) == 2


def test_a_cookie_follows_its_redirect(server):
    server.statuses = [(302, {"Location": "/a", "Set-Cookie": "id=7; Path=/"})]
    assert read(locate(server.url("login"))) == DATA[5:20_005]
    assert server.requests[-1].headers["cookie"] == "id=7"


@pytest.mark.parametrize("target", ["/a", "file:///a"])
def test_a_redirect_that_leads_nowhere_is_refused(server, target):
    server.redirects = {"a": target}
    with pytest.raises(OSError, match=r"refused.*redirects"):
        read(locate(server.url("a")))


def test_options_reach_the_server(server):
    basic = "Basic " + base64.b64encode(b"me:p@ss").decode()
    read(locate(server.url("a").replace("//", "//me:p%40ss@")))
    read(
        locate(
            server.url("a?x=1"), options={"params": {"y": "2"}, "client_kwargs": {"headers": {"X-A": "b"}}}
        )
    )
    first, second = server.requests
    assert (first.headers["authorization"], second.query, second.headers["x-a"]) == (basic, "x=1&y=2", "b")
    with pytest.raises(OSError, match="line break"):
        read(locate(server.url("a"), options={"headers": {"X-A": "b\r\nX-B: c"}}))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_basic_auth(server):
    read(locate(server.url("a"), options={"client_kwargs": {"auth": aiohttp.BasicAuth("me", "pw")}}))
    assert server.requests[0].headers["authorization"] == "Basic bWU6cHc="


def test_the_users_own_session_is_used(server):
    async def get_client(**options):
        return aiohttp.ClientSession(headers={"X-Session": "mine"}, **options)

    location, server.statuses = locate(server.url("a"), options={"get_client": get_client}), [503, 503]
    with stream(location) as file:
        assert read_on(file) == DATA
    assert location.with_path(server.add("empty", b"")).stat().size == 0
    server.statuses = [403, 403]
    with pytest.raises(PermissionError):
        location.stat()
    server.statuses, server.lengths, server.ranges = [], False, False
    with pytest.raises(tfd.InputError, match="does not give its size"):
        location.stat()
    assert {request.headers.get("x-session") for request in server.requests} == {"mine"}


def test_proxies(server, monkeypatch, tmp_path):
    context, authority = certificate(tmp_path)
    with Server({"a": b"by proxy"}, writable=True) as proxy, Server({"a": DATA}, tls=context) as secure:
        for name in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(name, proxy.url().replace("//", "//me:pw@"))
        monkeypatch.setenv("no_proxy", "example.invalid")
        location = locate(server.url("a"))
        assert read(location, 0) == b"by proxy"
        location.remove()
        options = {"ssl": ssl.create_default_context(cafile=authority)}
        assert read(locate(secure.url("a"), options=options)) == DATA[5:20_005]
        assert [(r.method, r.headers["proxy-authorization"]) for r in proxy.requests] == [
            (method, "Basic bWU6cHc=") for method in ("GET", "DELETE", "CONNECT")
        ]
        assert "proxy-authorization" not in secure.requests[0].headers
        monkeypatch.setenv("no_proxy", "example.invalid,127.0.0.1")
        assert read(locate(server.url("a"))) == DATA[5:20_005]


def test_all_proxy_serves_a_scheme_that_has_no_proxy(server, monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY", "no_proxy", "NO_PROXY", "all_proxy"):
        monkeypatch.delenv(name, raising=False)
    with Server({"a": b"by proxy"}) as proxy:
        monkeypatch.setenv("ALL_PROXY", proxy.url().replace("//", "//me:pw@"))
        assert [read(locate(server.url("a")), 0) for _ in range(2)] == [b"by proxy"] * 2
        assert [r.headers["proxy-authorization"] for r in proxy.requests] == ["Basic bWU6cHc="] * 2
        monkeypatch.setenv("ALL_PROXY", proxy.url().replace("http", "socks5"))
        assert read(locate(server.url("a"))) == DATA[5:20_005]


def test_an_unknown_certificate_is_refused_at_once(tmp_path):
    with Server({"a": DATA}, tls=certificate(tmp_path)[0]) as server:
        with pytest.raises(OSError, match=r"refused.*CERTIFICATE_VERIFY_FAILED"):
            read(locate(server.url("a")))
        assert (server.connections, server.requests) == (1, [])


def test_an_upload_has_a_length_and_its_url_as_given(server, tmp_path):
    server.writable, query = True, "Credential=a%2Fb%3D&Signature=%7E%2B"
    (tmp_path / "b").write_bytes(DATA)
    location = locate(server.url(f"b?{query}"))
    location.store.put(str(tmp_path / "b"), location)
    (request,) = server.requests
    assert (request.query, request.headers["content-length"]) == (query, str(len(DATA)))
    assert server.files["b"] == DATA


def test_a_stalled_upload_is_given_up(server, tmp_path, monkeypatch):
    monkeypatch.setattr(links, "TIMEOUT_SECONDS", 0.02)
    server.writable, server.latency, location = True, 2, locate(server.url("b"))
    (tmp_path / "b").write_bytes(b"abc")
    with pytest.raises(ConnectionError, match="silent"):
        location.store.put(str(tmp_path / "b"), location)


def test_reading_in_order_starts_small_and_then_overlaps(server):
    with stream(locate(server.url("a"))) as file:
        start = read_on(file, stop=20_000)
        assert server.sent < 2 * BLOCK
        server.stalls = [len(DATA) - 3 * BLOCK * n for n in (1, 2, 3)]
        middle = read_on(file, 1 << 20)
        eventually(lambda: not server.stalls)
        assert start + middle + read_on(file) == DATA
    assert server.sent == len(DATA)


def test_reads_that_jump_give_the_right_bytes(server):
    rng, offset = random.Random(1), 0
    with stream(locate(server.url("a"))) as window:
        for _ in range(150):
            size = rng.choice([1, 512, 200_000])
            assert window.read_at(offset, size) == DATA[offset : offset + size]
            offset = (offset + size + rng.choice([0] * 9 + [-900, 70_000, 900_000])) % len(DATA)


def test_a_slice_that_is_kept_is_never_overwritten(server):
    starts = range(0, len(DATA), 300_000)
    with stream(locate(server.url("a"))) as window:
        kept = [window.read_at(start, 1000) for start in starts]
        assert read_on(window) == DATA[starts[-1] :]
    assert kept == [DATA[start : start + 1000] for start in starts]


def test_a_server_may_stop_honouring_ranges(server):
    with stream(locate(server.url("a"))) as window:
        start, server.ranges = read_on(window, stop=100_000), False
        assert start + read_on(window) == DATA


def test_nothing_is_read_past_a_streams_stop(server):
    with stream(locate(server.url("a")), 5000, 900_000) as window:
        assert read_on(window) == DATA[5000:900_000]
    assert server.sent == 895_000 + 1024


def test_all_files_share_one_limit_on_memory(server, monkeypatch):
    monkeypatch.setattr(prefetch, "PROCESS_BYTES", 12 * BLOCK)
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(stream(locate(server.url("a")))) for _ in range(6)]
        taken = [read_on(file, stop=500_000) for file in files]
        assert server.sent - sum(map(len, taken)) <= (12 + len(files)) * BLOCK
        assert [start + read_on(file) for file, start in zip(files, taken, strict=True)] == [DATA] * 6


def test_readers_may_take_every_thread_of_the_executor(server):
    def whole(location):
        everyone.wait(30)
        with stream(location) as file:
            return read_on(file, stop=600_000)[:600_000] == DATA[:600_000]

    everyone = threading.Barrier(IO_EXECUTOR.limit)
    assert all(ordered_map(whole, [locate(server.url("a"))] * IO_EXECUTOR.limit, IO_EXECUTOR))


def test_a_file_outlives_the_task_that_began_to_read_it(server):
    with stream(locate(server.url("a"))) as file:
        server.stalls = [2_000_000]
        (start,) = ordered_map(lambda file: read_on(file, stop=500_000), [file], 1)
        assert start + read_on(file) == DATA


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("ranges", [True, False])
def test_both_processes_read_on_after_a_fork(server, ranges):
    server.ranges = ranges
    with stream(locate(server.url("a"))) as file:
        start = read_on(file, stop=500_000)
        if (pid := os.fork()) == 0:
            try:
                os._exit(start + read_on(file) != DATA)
            finally:
                os._exit(2)
        assert os.waitpid(pid, 0)[1] == 0
        assert start + read_on(file) == DATA


@pytest.mark.slow
def test_a_child_that_exits_leaves_its_parents_connections_alone(server):
    code = """
import gc, os, sys, time, warnings
from tfd import wds
warnings.filterwarnings("ignore", ".*fork")
file = wds.gopen(sys.argv[1])
size = len(file.read(1 << 20))
if not os.fork():
    del file
    gc.collect()
    sys.exit()
assert os.wait()[1] == 0
print(size + len(file.read()))
"""
    server.ranges = False
    child = start_python(code, server.add("b", 20 * DATA))
    assert child.communicate(timeout=60) == (f"{20 * len(DATA)}\n", "")
    assert len(server.requests) == 1


@pytest.mark.slow
@pytest.mark.parametrize("call", ["list(tfd.Loader(ds, 4))", "ds.get_batch([0, 9])", "ds[5]", "list(scan)"])
def test_ctrl_c_ends_a_process_that_waits(server, call):
    code = f"""
import signal, sys, tfd
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
ds, scan = tfd.Dataset(sys.argv[1]), tfd.read_records(sys.argv[1])
print(flush=True)
input()
{call}
"""
    child = start_python(code, server.add("a.tfrecord", framed(noise())))
    child.stdout.readline()
    server.latency, server.requests = 60, []
    print(file=child.stdin, flush=True)
    eventually(lambda: server.requests)
    child.send_signal(signal.SIGINT)
    sent = time.monotonic()
    errors = child.communicate(timeout=4)[1]
    assert time.monotonic() - sent < 1
    assert errors.endswith("KeyboardInterrupt\n") and errors.count("Traceback") == 1


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", ["stream", True])
def test_break_does_not_wait_for_a_silent_server(server, shuffle):
    dataset = tfd.Dataset(server.add("a.tfrecord", framed(noise(4000, 4000))))
    server.stalls = list(range(4 << 20, 16 << 20, 1 << 20))
    for _ in tfd.Loader(dataset, 4, shuffle=shuffle):
        eventually(lambda: server.stalled)
        left = time.monotonic()
        break
    assert time.monotonic() - left < 1
    eventually(lambda: not server.stalled)


@pytest.mark.slow
def test_a_writer_that_is_collected_on_the_event_loop_keeps_its_data(server):
    async def drop():
        writers.clear()
        gc.collect()

    server.writable, writers = True, [tfd.TFRecordWriter(server.url("b.tfrecord"))]
    writers[0].write(b"abc")
    run_on_loop(drop)
    eventually(lambda: "b.tfrecord" in server.files)
    assert server.files["b.tfrecord"] == frame(b"abc")


def test_blocks_of_two_versions_are_not_joined(server):
    with stream(locate(server.url("a"))) as file:
        read_on(file, stop=100_000)
        server.add("a", DATA[::-1])
        with pytest.raises(tfd.StaleIndexError):
            read_on(file)


def test_the_next_files_start_early_and_fail_in_their_turn(server):
    urls = [server.add(f"{name}.tfrecord", frame(name.encode() * 8984)) for name in "bcde"]
    with tfd.read_records(urls) as records:
        server.requests, server.sent = [], 0
        del server.files["e.tfrecord"]
        for name in "bcd":
            assert next(records) == name.encode() * 8984
            if name == "b":
                eventually(lambda: server.sent == 2 * 9000)
                assert {request.path for request in server.requests} == {"b.tfrecord", "c.tfrecord"}
            else:
                eventually(lambda: server.sent == 3 * 9000)
        with pytest.raises(FileNotFoundError):
            next(records)
