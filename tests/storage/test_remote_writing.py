"""Writers and subcommands with URLs: a web server on loopback, and fsspec's memory file system."""

import json
import os
import tempfile
from pathlib import Path

import pytest

import tfd
from tests.support.servers import Server
from tfd import wds
from tfd._storage.remote.stores import FsspecStore
from tfd.cli import main

fsspec = pytest.importorskip("fsspec")
pytest.importorskip("aiohttp")

SECRET = "hunter2hunter2"
PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)


@pytest.fixture(autouse=True)
def nothing_left_on_disk(tmp_path, monkeypatch):
    for name in ("cwd", "spool"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "spool"))
    monkeypatch.setenv("TFD_CACHE_DIR", str(tmp_path / "cache"))
    yield
    assert os.listdir(tmp_path / "cwd") == os.listdir(tmp_path / "spool") == []


@pytest.fixture
def server():
    with Server(writable=True) as server:
        yield server


@pytest.fixture
def memory():
    fs = fsspec.filesystem("memory")
    yield fs
    if fs.exists("/out"):
        fs.rm("/out", recursive=True)


def fill(writer, count=3):
    with writer:
        for n in range(count):
            writer.write({"key": f"k:{n}", "label": n, "image": PNG})
    return writer


def tar(target, text="a", **options):
    with wds.TarWriter(target, **options) as writer:
        writer.write({"__key__": "s", "txt": text})


def test_an_object_appears_only_when_complete(server, tmp_path):
    url = server.add("a.tfrecord.gz", b"old") + "?sig=" + SECRET
    with pytest.raises(KeyError), tfd.TFRecordWriter(url) as writer:
        writer.write(os.urandom(1 << 20))
        writer.flush()
        raise KeyError
    assert {request.method for request in server.requests} == {"GET"} and SECRET not in repr(writer)
    with tfd.TFRecordWriter(url, storage_options={"headers": {"Authorization": "t"}}) as writer:
        server.statuses = [403, 503]  # The look at the older object, and the upload.
        fill(writer)
    fill(tfd.TFRecordWriter(tmp_path / "a.tfrecord.gz"))
    assert server.files["a.tfrecord.gz"] == (tmp_path / "a.tfrecord.gz").read_bytes()
    assert server.requests[-1].headers["authorization"] == "t"


def test_a_refused_upload_is_an_error_without_the_credential(server, tmp_path):
    server.statuses = [403] * 3
    with pytest.raises(PermissionError, match=r"a\.tfrecord") as caught:
        fill(tfd.TFRecordWriter(server.url("a.tfrecord?sig=" + SECRET)))
    assert SECRET not in str(caught.value) and not server.files
    (kept,) = (tmp_path / "spool").iterdir()
    assert str(kept) in str(caught.value) and len(list(tfd.read_records(kept))) == 3
    kept.unlink()


def test_outputs_that_cannot_work_are_refused():
    with pytest.raises(tfd.InputError, match="lost a slash"):
        tfd.ShardedWriter(Path("memory://out/train"))
    with pytest.raises(tfd.InputError, match="in place"):
        tfd.TFRecordWriter("memory://out/a", atomic=False)


def test_shards_are_published_with_their_index(server):
    writer = fill(tfd.ShardedWriter(server.url("d/t"), max_records=2))
    assert len(server.files) == 3 and sum(name.endswith(".index") for name in server.files) == 1
    assert tfd.TFRecordRandomAccess(writer.paths, build="never").get_feature("k:2", "label") == 2


def test_shards_replace_an_older_set_or_leave_it_whole(memory, monkeypatch):
    fill(tfd.ShardedWriter("/out/t", max_records=1, fs=memory))
    before, move = memory.cat(memory.find("/out")), FsspecStore.move

    def failing(store, source, target):
        if target.name.endswith("00001-of-00002.tfrecord"):
            raise OSError("no more")
        move(store, source, target)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="no more"):
        patch.setattr(FsspecStore, "move", failing)
        fill(tfd.ShardedWriter("memory://out/t", max_records=2))
    kept = memory.glob("/out/.t.*.tfd-tmp/*")
    assert len(kept) == 2  # The new shards, which the error points to.
    memory.rm(kept)
    assert memory.cat(memory.find("/out")) == before and len(before) == 4
    fill(tfd.ShardedWriter("memory://out/t", max_records=2))
    assert len(memory.find("/out")) == 3 and len(tfd.Dataset("memory://out", build="never")) == 3


def test_tar_shards(memory):
    with pytest.raises(KeyError), wds.ShardWriter("/out/%d.tar.gz", maxcount=1, fs=memory) as writer:
        for key in "ab":
            writer.write({"__key__": key, "txt": key})
        raise KeyError
    assert memory.find("/out") == ["/out/0.tar.gz"]
    assert tfd.Dataset("memory://out")[0]["txt"] == b"a"


def test_writing_converting_verifying_and_repairing_take_a_file_system(memory):
    fill(tfd.TFRecordWriter("/out/a.tfrecord", fs=memory))
    tar("/out/t.tar", fs=memory)
    tfd.convert("/out/t.tar", "/out/converted", fs=memory)
    assert tfd.Dataset("/out/converted", fs=memory)[0]["txt"] == [b"a"]
    assert tfd.verify("/out/a.tfrecord", fs=memory).ok
    memory.pipe("/out/a.tfrecord", memory.cat("/out/a.tfrecord")[:-3])
    assert not tfd.verify("/out/a.tfrecord", fs=memory).ok
    tfd.repair("/out/a.tfrecord", "/out/b.tfrecord", fs=memory)
    assert len(list(tfd.read_records("/out/b.tfrecord", fs=memory))) == 2


def test_convert_skips_deletes_and_guards_an_only_copy(server):
    url, options = server.url("a.tar"), {"headers": {"Authorization": "t"}}
    tar(url, storage_options=options)
    assert not tfd.convert(url, storage_options=options)[0].skipped
    assert tfd.convert(url, storage_options=options)[0].skipped
    assert tfd.convert(url, delete=True, storage_options=options)[0].deleted and "a.tar" not in server.files
    assert all(request.headers["authorization"] == "t" for request in server.requests)
    tar(url, "other", storage_options=options)
    with pytest.raises(tfd.InputError, match="only copy"):
        tfd.convert(url)
    assert tfd.Dataset(server.url("a.tfrecord"))[0]["txt"] == [b"a"]


def test_an_archive_is_kept_if_its_output_reads_back_wrong(memory, tmp_path, monkeypatch):
    tar(tmp_path / "a.tar")
    monkeypatch.setattr(FsspecStore, "_upload", lambda store, path, url: memory.pipe(store.inner(url), b""))
    with pytest.raises(tfd.Error, match="does not read back"):
        tfd.convert(tmp_path / "a.tar", "memory://out", delete=True)
    assert (tmp_path / "a.tar").exists()


def test_one_servers_credentials_do_not_go_to_another(server):
    options = {"headers": {"Authorization": SECRET}}
    tar(server.url("a.tar"), storage_options=options)
    with Server(writable=True) as other:
        tfd.convert(server.url("a.tar"), other.url("out"), storage_options=options)
    assert "out/a.tfrecord" in other.files
    assert not any("authorization" in request.headers for request in other.requests)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("list {}", "label"),
        ("cat {}", '"k:2"'),
        ("keys {}", "k:1\n"),
        ("info {} --json", '"records": 3'),
        ("prebuild {}", "records=3"),
        ("get {}:k:2:label --raw", "2\n"),
        ("extract {} k:1 -o {out}", "/out/k"),
        ("show {} -o -", "k:2"),
        ("verify {}", "OK"),
        ("repair {} -o {out}/b.tfrecord", "Saved 3"),
        ("convert {tar} -o {out}", "Wrote 1"),
    ],
)
def test_subcommands(server, capsys, line, expected):
    fill(tfd.TFRecordWriter(server.url("a.tfrecord")))
    tar(server.url("a.tar"), storage_options={"headers": {}})
    server.requests.clear()
    url, archive = (server.url(f"{name}?sig={SECRET}") for name in ("a.tfrecord", "a.tar"))
    words = line.format(url, tar=archive, out=server.url("out")).split()
    assert main([*words, "--storage-options", json.dumps({"headers": {"X-Token": SECRET}})]) == 0
    out, err = capsys.readouterr()
    assert expected in out and SECRET not in out + err
    assert {request.headers["x-token"] for request in server.requests} == {SECRET}


def test_get_tells_a_urls_colons_from_a_keys(server, capsys):
    fill(tfd.TFRecordWriter(server.url("a.tfrecord")))
    url = server.url("a.tfrecord").replace("//", f"//me:{SECRET}@")
    assert main(["get", f"{url}:k:2:label", "--raw"]) == 0
    assert main(["get", url]) == 2
    assert main(["list", "nosuch://me:" + SECRET + "@x/a"]) == 1
    out, err = capsys.readouterr()
    assert out == "2\n" and SECRET not in err


@pytest.mark.parametrize("word", ['--storage-options={"key": "%s"', '--storage_options={"key":"%s"}'])
def test_wrong_usage_repeats_no_credential(capsys, word):
    with pytest.raises(SystemExit, match="2"):
        main(["list", "a", word % SECRET])
    assert SECRET not in capsys.readouterr().err
