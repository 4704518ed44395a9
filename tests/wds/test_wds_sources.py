"""Where shards come from: commands, servers and the cache."""

import gc
import gzip
import hashlib
import io
import os
import pickle
import random
import shutil
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tfd
import tfd.wds as wds
from tests.support.servers import Server
from tests.support.tar import END, member, members, store
from tests.support.wds import wait_until
from tfd._storage import commands
from tfd._storage.remote import retry
from tfd._storage.urls import masked
from tfd.wds import _downloads as download_cache
from tfd.wds.gopen import _sample_url

PAYLOADS = [random.Random(n).randbytes(10_000) for n in range(20)]
SHARD = b"".join(member(f"{n}.x", data) for n, data in enumerate(PAYLOADS)) + END
CURL = shutil.which("curl")
needs_curl = pytest.mark.skipif(not CURL, reason="curl is not installed")

# Serves the file `object` beside it. A file `drop` makes it fail once, and `no-ranges` ignore the offset.
STAND_IN = r"""#!/bin/sh
cd "${0%/*}"
echo "${0##*/} $*" >> log
case " $* " in *" cp "* | *" put "* | *" --upload-file "*) exec cat > object ;; esac
[ "$1" = stat ] && exec tail -c 2000 object
start=0
while [ $# -gt 0 ]; do
    case $1 in -r | --continue-at) [ -e no-ranges ] || start=${2%-} ;; esac
    shift
done
[ -e object ] || { echo "no such object" >&2; exit 1; }
if [ -e drop ]; then rm drop; head -c 100000 object; exit 1; fi
exec tail -c +$((start + 1)) object
"""


def payloads(*urls, **options):
    return [sample["x"] for sample in wds.tarfile_samples(urls, **options)]


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_PAUSE", 0.001)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in ("WDS_SECURE", "GOPEN_REWRITE", "USE_AIS_FOR"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def shard(tmp_path):
    return store(tmp_path / "0.tar", SHARD)


@pytest.fixture
def server():
    with Server({"0.tar": SHARD}) as server:
        yield server


@pytest.fixture
def tools(tmp_path, monkeypatch):
    """Stand-ins, on a PATH that leads to none of the real tools."""
    folder = tmp_path / "bin"
    store(folder / "object", SHARD)
    for name in ("gsutil", "ais", "curl"):
        store(folder / name, STAND_IN.encode()).chmod(0o755)
    for name in ("cat", "head", "tail", "rm"):
        (folder / name).symlink_to(shutil.which(name))
    monkeypatch.setenv("PATH", str(folder))
    return folder


def calls(tools):
    return (tools / "log").read_text().splitlines()


# pipe:


def test_a_pipeline(shard):
    assert payloads(f"pipe:cat {shard} | gzip -1") == PAYLOADS
    with wds.gopen(f"pipe:cat {shard}") as stream:
        assert stream.read(5) + stream.read() == SHARD


@pytest.mark.parametrize("size", [0, 3 * 10752, 50_000, len(SHARD)])
def test_a_failing_command_is_an_error_wherever_it_stops(shard, size):
    store(shard, SHARD[:size])
    with pytest.raises(OSError, match="exit status 3: out of quota"):
        payloads(f"pipe:(cat {shard}; echo out of quota >&2; exit 3) | cat")


def test_a_command_that_prints_nothing_is_an_error():
    with pytest.raises(tfd.CorruptDataError, match="empty"):
        payloads("pipe:true")


@pytest.mark.parametrize("leave", ["close", "forget"])
def test_leaving_early_ends_the_command_and_its_children(shard, tmp_path, leave):
    pids = tmp_path / "pids"
    samples = wds.tarfile_samples([f"pipe:sleep 60 & echo $$ $! > {pids}; cat {shard}; wait"])
    next(samples)
    shell, child = map(int, pids.read_text().split())
    assert is_running(child)
    if leave == "close":
        samples.close()
    del samples
    gc.collect()
    with pytest.raises(ChildProcessError):
        os.waitpid(shell, os.WNOHANG)
    assert any(not is_running(child) or time.sleep(0.02) for _ in range(100))


@pytest.mark.parametrize("name", ["pipe:touch ran; cat a.tar", "a::pipe:touch ran", "file:a.tar"])
def test_a_file_is_never_a_command(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    store(tmp_path / name, SHARD)
    for given in (name, Path(name), [name], Path().glob("*"), [{"url": Path(name)}]):
        assert [sample["x"] for sample in wds.WebDataset(given, cache_dir="cache")] == PAYLOADS
    assert payloads(name, Path(name)) == 2 * PAYLOADS
    streams = [shard["stream"] for shard in wds.cache.FileCache("cache")([name, Path(name)])]
    for stream in [*streams, wds.gopen(name), wds.gopen(Path(name))]:
        with stream:
            assert stream.read() == SHARD
    assert os.listdir() == [name]


@pytest.mark.parametrize("name", ["pipe:touch ran", "a::pipe:touch ran", "{pipe,a}:touch ran"])
def test_a_missing_path_is_never_a_command(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    path, errors = Path(name), []
    spec = {"datasets": [{"shards": Path("pipe:touch ran")}]}
    for given in (path, [path], spec):
        options = {"handler": lambda error: errors.append(error) or True, "empty_check": False}
        assert not list(wds.WebDataset(given, allow_pipe=True, **options))
    assert {type(error) for error in errors} == {FileNotFoundError}
    with pytest.raises(FileNotFoundError):
        wds.gopen(path)
    assert not os.listdir()


def test_writing_to_a_command(tmp_path):
    with wds.gopen(f"pipe:gzip > {tmp_path}/out", "wb") as stream:
        stream.write(SHARD)
    assert gzip.decompress((tmp_path / "out").read_bytes()) == SHARD
    for line in ("exit 4", "cat > /dev/null; exit 4"):
        with pytest.raises(OSError, match="exit status 4"), wds.gopen(f"pipe:{line}", "wb") as stream:
            stream.write(SHARD)


# Command-line tools


@pytest.mark.parametrize(
    ("scheme", "program", "resumes"),
    [
        ("gs", "gsutil", True),
        ("ais", "ais", False),
        ("sftp", "curl", True),
        ("ftps", "curl", True),
        ("scp", "curl", False),
    ],
)
def test_a_tool_reads_resumes_and_writes(tools, scheme, program, resumes):
    url = f"{scheme}://127.0.0.1/a b;$(echo c)'.tar"
    (tools / "drop").touch()
    assert payloads(url) == PAYLOADS
    first, second = calls(tools)
    assert first.startswith(program) and url in first
    assert str(100_000 - commands._OVERLAP) in second if resumes else second == first
    with wds.gopen(url, "wb") as stream:
        stream.write(b"new")
    assert (tools / "object").read_bytes() == b"new"


def test_a_tool_that_ignores_the_offset(tools):
    (tools / "drop").touch()
    (tools / "no-ranges").touch()
    with pytest.raises(OSError, match="byte 100000, and went on with different bytes"):
        payloads("sftp://127.0.0.1/0.tar")


def test_a_tool_that_keeps_failing_is_given_up(tools):
    store(tools / "ais", b'#!/bin/sh\ncd "${0%/*}"; echo >> log; head -c 5000 object; echo reset >&2; exit 1')
    with pytest.raises(ConnectionError, match="exit status 1: reset"):
        payloads("ais://bucket/0.tar")
    assert len(calls(tools)) == retry.ATTEMPTS


def test_a_tool_s_failure_is_told_without_the_password(tools):
    (tools / "object").unlink()
    with pytest.raises(OSError, match=r"^sftp://127.0.0.1/0.tar: curl failed .* 1: no such object"):
        payloads("sftp://me:secret@127.0.0.1/0.tar")
    assert len(calls(tools)) == 1


def test_a_missing_tool_is_named(tools):
    (tools / "ais").unlink()
    with pytest.raises(FileNotFoundError, match="needs the program ais"):
        payloads("ais://bucket/0.tar")


def test_redirections(tools, tmp_path, monkeypatch):
    monkeypatch.setenv("USE_AIS_FOR", "memory")
    assert payloads("memory://bucket/0.tar") == PAYLOADS
    assert calls(tools) == ["ais get memory://bucket/0.tar -"]
    store(tmp_path / "a b;c.tar", SHARD)
    monkeypatch.setenv("GOPEN_REWRITE", f"one://={tmp_path}/;two://=pipe:cat {tmp_path}/")
    assert payloads("one://a b;c.tar", "two://a b;c.tar") == 2 * PAYLOADS
    monkeypatch.setitem(wds.gopen_schemes, "mine", lambda url, mode, bufsize: io.BytesIO(SHARD))
    assert payloads("mine:0") == PAYLOADS


def test_a_rewrite_cannot_make_a_command_of_a_url_s_text(tmp_path, monkeypatch):
    monkeypatch.setenv("GOPEN_REWRITE", "one://=")
    with pytest.raises(tfd.InputError, match="into a command"):
        payloads(f"one://pipe:touch {tmp_path}/ran")
    assert not (tmp_path / "ran").exists()


def test_secure_mode(shard, tmp_path, monkeypatch):
    monkeypatch.setenv("WDS_SECURE", "1")
    for refused in (lambda: payloads(f"pipe:touch {tmp_path}/ran"), lambda: wds.gopen(shard)):
        with pytest.raises(tfd.InputError, match="WDS_SECURE"):
            refused()
    assert not (tmp_path / "ran").exists()
    assert payloads(shard) == PAYLOADS
    monkeypatch.setenv("GOPEN_REWRITE", "a=b")
    with pytest.raises(tfd.InputError, match="forbids GOPEN_REWRITE"):
        payloads(shard)


# Servers


@pytest.mark.parametrize("lengths", [True, False])
@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_dropped_connection_is_no_damage(server, compress, ranges, lengths):
    server.ranges, server.lengths, server.drops = ranges, lengths, [100_000]
    assert payloads(server.add("1.tar", compress(SHARD))) == PAYLOADS
    assert not server.drops


def test_a_dropped_connection_resumes_where_it_was(server):
    server.drops = [7_000_000]
    assert payloads(server.add("1.tar", 40 * SHARD)) == 40 * PAYLOADS
    assert not server.drops
    # The HTTP library forgets what it had buffered. Later ranges may be in flight beside the resumed one.
    assert any(4_000_000 < request.start <= 7_000_000 for request in server.requests)
    assert server.sent < 40 * len(SHARD) + 3_000_000


def test_statuses(server):
    server.statuses = [503]
    assert payloads(server.url("0.tar")) == PAYLOADS
    with pytest.raises(FileNotFoundError, match=r"absent\.tar"):
        payloads(server.url("absent.tar"))


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_https_with_storage_options(tmp_path):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context, server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), Server({"0.tar": SHARD})
    context.load_cert_chain(certificate, key)
    server._listener.socket = context.wrap_socket(server._listener.socket, server_side=True)
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusting.load_verify_locations(certificate)
    with server:
        ds = wds.WebDataset(f"https://127.0.0.1:{server.port}/0.tar", storage_options={"ssl": trusting})
        assert [sample["x"] for sample in ds] == PAYLOADS


def test_another_file_system():
    with wds.gopen("memory://wds-sources/0.tar", "wb") as stream:
        stream.write(SHARD)
    assert payloads("memory://wds-sources/0.tar") == PAYLOADS


@pytest.mark.parametrize("cached", [False, True])
def test_shards_on_a_given_file_system(tmp_path, cached):
    fs = pytest.importorskip("fsspec").filesystem("memory")
    fs.pipe({f"/wds-given/{n}.tar": SHARD for n in range(2)})
    ds = wds.WebDataset("/wds-given/{0..1}.tar", fs=fs, cache_dir=tmp_path / "cache" if cached else None)
    assert [(sample["__url__"], sample["x"]) for sample in ds] == [
        (f"/wds-given/{n}.tar", payload) for n in range(2) for payload in PAYLOADS
    ]
    assert len(list(tmp_path.glob("cache/*.tar"))) == 2 * cached


def test_an_upload_that_fails_publishes_nothing_and_hides_credentials(monkeypatch):
    fs = pytest.importorskip("fsspec").filesystem("memory")
    url = "memory://wds-upload/0.tar"
    with pytest.raises(ZeroDivisionError), wds.gopen(url, "wb") as stream:
        stream.write(SHARD)
        raise ZeroDivisionError
    assert not fs.exists(url)

    def refuse(*arguments, **options):
        raise PermissionError("the password hunter22 is wrong")

    monkeypatch.setattr(type(fs), "put_file", refuse)
    with pytest.raises(PermissionError) as caught:
        wds.gopen(url, "wb", storage_options={"password": "hunter22"}).close()
    assert "wds-upload" in str(caught.value) and "hunter22" not in str(caught.value)


@needs_curl
def test_the_real_curl_resumes_or_fails(server, monkeypatch):
    monkeypatch.setattr(sys.modules["tfd.wds.gopen"], "_CURL_SCHEMES", ("http",))
    server.drops = [100_000, 150_000]
    assert payloads(server.url("0.tar")) == PAYLOADS
    assert [r.start for r in server.requests] == [0, 100_000 - commands._OVERLAP, 150_000 - commands._OVERLAP]
    server.drops, server.ranges = [100_000], False
    with pytest.raises(OSError, match="curl failed with exit status 33"):
        payloads(server.url("0.tar"))


@pytest.mark.parametrize("by_curl", [False, pytest.param(True, marks=needs_curl)])
def test_uploading(server, monkeypatch, tmp_path, by_curl):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))  # A refused upload is kept there.
    monkeypatch.setattr(sys.modules["tfd.wds.gopen"], "_CURL_SCHEMES", ("http",) * by_curl)
    with pytest.raises(OSError, match="405"), wds.gopen(server.url("new"), "wb") as stream:
        stream.write(b"refused")
    server.writable = True
    with pytest.raises(ZeroDivisionError), wds.gopen(server.url("half"), "wb") as stream:
        stream.write(SHARD)
        raise ZeroDivisionError
    with wds.gopen(server.url("new"), "wb") as stream:
        stream.write(SHARD)
    assert server.files == {"0.tar": SHARD, "new": SHARD}
    assert server.requests[-1].headers["user-agent"].startswith("curl") == by_curl


# The cache


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "shards"


def kept(cache):
    return sorted(path.name.split("-", 1)[-1] for path in cache.iterdir() if path.is_file())


def test_a_cached_shard_is_fetched_once_and_names_do_not_clash(server, cache):
    urls = [server.add(f"{split}/0.tar", member("a.x", split.encode()) + END) for split in ("train", "val")]
    assert payloads(*urls, cache_dir=cache) == [b"train", b"val"]
    server.requests.clear()
    found = list(wds.tarfile_samples(urls, cache_dir=cache))
    assert [(s["__url__"], Path(s["__local_path__"]).parent) for s in found] == [(u, cache) for u in urls]
    assert [s["x"] for s in found] == [b"train", b"val"]
    assert not server.requests


def test_a_cache_keeps_its_stored_format(cache):
    """The name and the note are those of the first release: the shard is found, and can be evicted."""
    name = hashlib.sha256(b"pipe:false").hexdigest()[:24] + "-pipe_false"
    status = store(cache / name, SHARD).stat()
    note = f"{name}\0{status.st_ino} {status.st_size} {status.st_mtime_ns}"
    store(cache / ".tfd-shards-v1" / hashlib.sha256(name.encode()).hexdigest()[:24], note.encode())
    assert payloads("pipe:false", cache_dir=cache) == PAYLOADS
    assert payloads(f"pipe:cat {cache / name}", cache_dir=cache, cache_size=len(SHARD)) == PAYLOADS
    assert not (cache / name).exists()


@pytest.fixture
def restart(monkeypatch):
    """Forgets what this process has learned of cached shards."""

    def restart():
        monkeypatch.setattr(download_cache, "_compared", set())
        monkeypatch.setattr(download_cache, "_unreachable", set())

    restart()
    return restart


def single(data):
    return member("a.x", data) + END


@pytest.mark.parametrize(("etags", "new"), [(True, b"new"), (False, b"new" * 999)], ids=["ETag", "size"])
def test_a_replaced_shard_is_fetched_again(server, cache, restart, etags, new):
    server.etags, url = etags, server.add("a.tar", single(b"old"))
    assert payloads(url, cache_dir=cache) == [b"old"]
    restart()
    server.requests.clear()
    assert payloads(url, url, cache_dir=cache) == [b"old"] * 2 and len(server.requests) == 1
    restart()
    server.add("a.tar", single(new))
    assert payloads(url, cache_dir=cache) == [new]
    wds.cache.LRUCleanup(cache, 0).cleanup()
    assert kept(cache) == []


def test_a_replaced_shard_is_fetched_again_by_gsutil(tools, cache, restart):
    for data in (b"old", b"old", b"new"):
        restart()
        store(tools / "object", single(data))
        assert payloads("gs://bucket/a.tar", cache_dir=cache) == [data]
    assert calls(tools).count("gsutil cat gs://bucket/a.tar") == 2


def test_a_note_without_a_version_gets_one(server, cache, restart):
    url, server.etags = server.add("a.tar", single(b"old")), False
    payloads(url, cache_dir=cache)
    server.etags = True
    for data in (b"old", b"new"):
        restart()
        assert payloads(server.add("a.tar", single(data)), cache_dir=cache) == [data]


def test_shards_with_one_cache_name_are_not_confused(server, cache):
    urls = [server.add(f"{split}/0.tar", single(split.encode())) for split in ("train", "val")]
    assert payloads(*urls, *urls, **by_last_part(cache)) == [b"train", b"val"] * 2


def test_a_user_s_file_that_differs_from_the_shard_is_refused(server, cache):
    store(cache / "0.tar", single(b"mine"))
    with pytest.raises(tfd.InputError, match="differs from http.*Move it away"):
        payloads(server.url("0.tar"), **by_last_part(cache))
    assert (cache / "0.tar").read_bytes() == single(b"mine")


@pytest.mark.parametrize(("status", "requests"), [(503, retry.ATTEMPTS), (403, 2), (404, 2)])
def test_the_cache_serves_when_the_source_cannot_be_asked(server, cache, restart, status, requests):
    urls = [server.add(f"{n}.tar", SHARD) for n in range(2)]
    payloads(*urls, cache_dir=cache)
    restart()
    server.statuses, server.requests = [status] * 99, []
    with pytest.warns(tfd.DataWarning, match="may be out of date"):
        assert payloads(*urls, *urls, cache_dir=cache) == 4 * PAYLOADS
    assert len(server.requests) == requests


def test_what_is_not_cached(server, shard, cache):
    assert payloads(shard, cache_dir=cache) == PAYLOADS
    assert payloads(server.url("0.tar"), cache_dir=cache, cache_size=0) == PAYLOADS
    assert not cache.exists()
    assert payloads(server.url("0.tar"), cache_dir=cache, cache_size=1000) == PAYLOADS
    assert kept(cache) == []


def test_the_limit_removes_the_shards_used_longest_ago_and_nothing_else(server, cache):
    store(cache / "notes.txt", SHARD)
    for name in "abac":
        payloads(server.add(f"{name}.tar", SHARD), cache_dir=cache, cache_size=2 * len(SHARD))
        time.sleep(0.02)
    assert kept(cache) == ["a.tar", "c.tar", "notes.txt"]


@pytest.mark.parametrize("data", [b"<html>Sign in</html>", b"", SHARD[:50_000], members("a.x")], ids=len)
def test_a_bad_download_is_not_kept(server, cache, data):
    with pytest.raises(tfd.Error, match=r"127.0.0.1:\d+/bad\.tar"):
        payloads(server.add("bad.tar", data), cache_dir=cache)
    assert kept(cache) == []


def test_a_failed_download_is_not_kept(shard, cache):
    with pytest.raises(OSError, match="exit status 1"):
        payloads(f"pipe:cat {shard}; false", cache_dir=cache)
    assert kept(cache) == []


def test_names_of_the_caller_s_choice(server, cache):
    store(cache / "mine" / ".0.tar.0123456789ab.tfd-tmp", b"from a killed process")
    assert payloads(server.url("0.tar"), cache_dir=cache, url_to_name=lambda url: "mine/0.tar") == PAYLOADS
    assert os.listdir(cache / "mine") == ["0.tar"]
    with pytest.raises(tfd.InputError, match="inside cache_dir"):
        payloads(server.url("0.tar"), cache_dir=cache, url_to_name=lambda url: "../0.tar")


def test_webdataset_passes_its_options_on(server, cache):
    ds = wds.WebDataset(
        [server.url("absent.tar"), server.add("a.tar", SHARD), server.add("b.tar", SHARD)],
        handler=wds.ignore_and_continue,
        rename_files=lambda name: name.replace(".x", ".y"),
        select_files=lambda name: name == "3.y",
        cache_dir=cache,
        cache_size=len(SHARD),
        url_to_name=lambda url: url.rpartition("/")[2] + ".kept",
    )
    assert [sample["y"] for sample in ds] == 2 * [PAYLOADS[3]]
    assert kept(cache) == ["b.tar.kept"]


def test_processes_that_evict_each_other_s_shards_read_them_whole(server, cache):
    urls = [server.add(f"{n}.tar", SHARD) for n in range(5)]
    code = (
        "import sys, tfd.wds as w; _, cache, size, *urls = sys.argv\n"
        "found = w.tarfile_samples(4 * urls, cache_dir=cache, cache_size=int(size))\n"
        "sys.stdout.buffer.write(b''.join(sample['x'] for sample in found))"
    )
    argv, root = [sys.executable, "-c", code, cache, str(2 * len(SHARD))], Path(tfd.__file__).parents[1]
    readers = [
        subprocess.Popen([*argv, *urls[n:], *urls[:n]], stdout=subprocess.PIPE, cwd=root) for n in range(3)
    ]
    assert [reader.communicate()[0] == b"".join(20 * PAYLOADS) for reader in readers] == [True] * 3
    assert len(kept(cache)) <= 2


def test_processes_share_one_download(shard, cache, tmp_path):
    url = f"pipe:echo >> {tmp_path}/runs; sleep 0.4; cat {shard}"
    code = (
        "import sys, tfd.wds as w; print(len(list(w.tarfile_samples(sys.argv[1:2], cache_dir=sys.argv[2]))))"
    )
    argv, root = [sys.executable, "-c", code, url, cache], Path(tfd.__file__).parents[1]
    readers = [subprocess.Popen(argv, stdout=subprocess.PIPE, cwd=root) for _ in range(3)]
    assert [reader.communicate()[0] for reader in readers] == [b"20\n"] * 3
    assert (tmp_path / "runs").read_text() == "\n"
    assert len(kept(cache)) == 1


def by_last_part(cache, **options):
    return {"cache_dir": cache, "url_to_name": lambda url: url.rpartition("/")[2], **options}


@pytest.mark.parametrize("how", ["after eviction", "overwritten", "replaced", "after a failed download"])
def test_a_user_s_file_under_a_shard_s_name_is_never_removed(server, cache, how):
    options = by_last_part(cache, cache_size=len(SHARD))
    if how == "after a failed download":
        with pytest.raises(FileNotFoundError):
            payloads(server.url("a.tar"), **options)
    else:
        payloads(server.add("a.tar", SHARD), **options)
    if how == "after eviction":
        payloads(server.add("b.tar", SHARD), **options)
        assert kept(cache) == ["b.tar"]
    if how == "replaced":
        os.replace(shutil.copy2(cache / "a.tar", cache / "copy"), cache / "a.tar")
    else:
        store(cache / "a.tar", b"the user's")
    for name in "cd":
        payloads(server.add(f"{name}.tar", SHARD), **options)
    assert kept(cache) == ["a.tar", "d.tar"]


def test_a_file_that_appears_during_a_download_is_not_replaced(shard, cache):
    url = f"pipe:echo mine > {cache}/0.tar; cat {shard}"
    (sample, *rest) = wds.tarfile_samples([url], **by_last_part(cache))
    assert len(rest) == 19 and "__local_path__" not in sample
    assert (cache / "0.tar").read_text() == "mine\n"


def test_a_download_is_not_written_through_a_link(server, cache, tmp_path):
    cache.mkdir()
    (cache / "0.tar").symlink_to(tmp_path / "elsewhere")
    assert payloads(server.url("0.tar"), **by_last_part(cache)) == PAYLOADS
    assert (cache / "0.tar").is_symlink() and not (tmp_path / "elsewhere").exists()


def test_a_fifo_in_the_cache_is_not_opened(server, cache):
    cache.mkdir()
    os.mkfifo(cache / "0.tar")
    with pytest.raises(tfd.InputError, match="not a regular file"):
        payloads(server.url("0.tar"), **by_last_part(cache))


def test_waiting_for_another_reader_s_download_is_logged(shard, cache, tmp_path, caplog):
    caplog.set_level("INFO", "tfd")
    url = f"pipe:until [ -e {tmp_path}/go ]; do sleep 0.01; done; cat {shard}"
    with ThreadPoolExecutor(2) as pool:
        readers = [pool.submit(payloads, url, cache_dir=cache) for _ in range(2)]
        try:
            wait_until(lambda: "waiting for another reader" in caplog.text)
        finally:
            (tmp_path / "go").touch()
    assert [reader.result() for reader in readers] == 2 * [PAYLOADS]


# Credentials


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("source", ["signed", "command", "stream"])
def test_samples_and_errors_hold_no_credentials(server, tmp_path, cache, source, cached):
    data = member("0.json", b"{") + END
    url = server.add("bad.tar", data) + "?signature=hunter2"
    if source == "command":
        url = f"pipe:cat {store(tmp_path / 'bad.tar', data)}; : --token hunter2"

    def pipeline(size=None):
        shard = {"url": url, "stream": io.BytesIO(data[:size]) if source == "stream" else None}
        return wds.DataPipeline([shard], wds.tarfile_to_samples(cache_dir=cache if cached else None))

    (sample,) = pipeline()
    assert "bad.tar" in sample["__url__"] and b"hunter2" not in pickle.dumps(sample)
    failing = [pipeline().decode(), pipeline().to_tuple("png")]
    for ds in failing + [pipeline(600)] * (source == "stream"):
        with pytest.raises(tfd.Error, match=r"bad\.tar") as caught:
            list(ds)
        assert b"hunter2" not in pickle.dumps(caught.value) + repr(caught.value).encode()


@pytest.mark.parametrize(
    "command",
    [
        "curl -s 'https://host/0.tar?a=1&sig=hunter2'",
        "curl https://me:hunter2@host/0.tar",
        "curl -H 'Authorization: Bearer hunter2' https://host/0.tar",
        "curl -sLH Authorization:'Bearer hunter2' https://host/0.tar",
        'curl https://host/0.tar -H"X-Api-Key: hunter2"',
        "curl -u me:hunter2 https://host/0.tar",
        "curl -b session=hunter2 https://host/0.tar",
        "wget --header='Cookie: hunter2' -O - https://host/0.tar",
        "wget --password=hunter2 -O - https://host/0.tar",
        "AWS_SECRET_ACCESS_KEY=hunter2 aws s3 cp s3://host/0.tar -",
        "sshpass -p hunter2 ssh host cat host/0.tar",
    ],
)
def test_credentials_in_a_command_are_masked(command):
    for text in (masked(f"pipe:{command}"), _sample_url(f"pipe:{command}")):
        assert "hunter2" not in text and "host/0.tar" in text


@pytest.mark.parametrize(
    "url",
    [
        "pipe:curl -s -L https://host/tokens/0.tar || true",
        "pipe:aws s3 cp --no-sign-request s3://bucket/keys/0.tar -",
        "pipe:gsutil -u project cat gs://bucket/0.tar",
        "pipe:aws s3api get-object --bucket b --key 0.tar /dev/stdout",
        "pipe:cat /data/key=1/0.tar",
        "s3://bucket/what?.tar",
        "abfs://container@account/0.tar",
        "/data/a?b::c.tar",
    ],
)
def test_a_url_without_credentials_is_a_sample_s_url(url):
    assert _sample_url(url) == url


@pytest.mark.parametrize(
    "make",
    [
        lambda: wds.DataPipeline("https://host/0.tar?sig=hunter2"),
        lambda: wds.SimpleShardList("https://host/${UNSET}.tar?sig=hunter2"),
        lambda: wds.SimpleShardList("https://host/{0..1.tar?sig=hunter2"),
        lambda: wds.shardspec({"datasets": [{"shards": "https://host/{0..1.tar?sig=hunter2"}]}),
        lambda: wds.shardspec({"datasets": [{"shards": [["https://host/0.tar?sig=hunter2"]]}]}),
        lambda: wds.shardspec({"datasets": [{"shards": "pipe:curl -u me:hunter2 https://host/0.tar"}]}),
    ],
)
def test_errors_about_shard_lists_hold_no_credentials(make):
    with pytest.raises(tfd.InputError, match="https://host/") as caught:
        make()
    assert "hunter2" not in str(caught.value)


def test_the_parts_of_a_split_archive_are_named_as_such(tmp_path):
    whole = b"".join(member(f"{number}.bin", payload) for number, payload in enumerate(PAYLOADS)) + END
    first = store(tmp_path / "v.tar.partaa", whole[:110_000])
    second = store(tmp_path / "v.tar.partab", whole[110_000:])
    for part in first, second:
        with pytest.raises(tfd.CorruptDataError, match="join the parts with `cat`"):
            list(wds.tarfile_samples([part]))
    assert len(list(wds.tarfile_samples([first], handler=wds.ignore_and_continue))) >= 9
