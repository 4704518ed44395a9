"""Writers, conversion and the command against an S3 server."""

import json
import os
import subprocess
import sys

import pytest

import tfd
from tests.support.s3 import (
    KEY,
    SECRET,
)
from tfd import wds
from tfd._storage.locate import locate
from tfd.cli import main


@pytest.fixture
def bucket(s3, tmp_path, monkeypatch):
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    monkeypatch.setenv("TFD_CACHE_DIR", str(tmp_path / "cache"))
    yield s3
    assert os.listdir(tmp_path / "cwd") == []


def shards(bucket, records):
    with tfd.ShardedWriter(bucket.url("d/t"), max_records=1, storage_options=bucket.options) as writer:
        for n in range(records):
            writer.write({"key": f"k:{n}", "label": n})
    return writer.paths


def test_shards_replace_an_older_set_or_leave_it_whole(bucket, tmp_path, monkeypatch):
    shards(bucket, 3)
    before = {key: bucket.get(key) for key in bucket.keys()}  # noqa: SIM118
    bucket.denied = "PUT d/t-00001-of-00002"
    with pytest.raises(PermissionError, match="is kept in"):
        shards(bucket, 2)
    kept = [key for key in bucket.keys() if key.startswith("d/.")]  # noqa: SIM118
    assert len(kept) == 2
    for key in kept:
        bucket.delete(key)
    assert {key: bucket.get(key) for key in bucket.keys()} == before  # noqa: SIM118
    bucket.denied = None
    assert shards(bucket, 2) == [bucket.url(f"d/t-0000{n}-of-00002.tfrecord") for n in range(2)]
    assert len(bucket.keys()) == 3
    monkeypatch.setenv("TFD_CACHE_DIR", str(tmp_path / "another machine"))
    assert len(tfd.Dataset(bucket.url("d"), build="never", storage_options=bucket.options)) == 2


def test_convert_then_look_up(bucket, capsys):
    def run(*words):
        status = main([*words, "--storage-options", json.dumps(bucket.options)])
        text = "".join(capsys.readouterr())
        assert SECRET not in text and KEY not in text
        return status, text

    with wds.ShardWriter(bucket.url("in/%d.tar.gz"), maxcount=1, storage_options=bucket.options) as writer:
        for key in ("a:1", "b:2"):
            writer.write({"__key__": key, "txt": key})
    convert = ("convert", bucket.url("in"), "-o", bucket.url("out"))
    bucket.denied = "PUT"
    status, text = run(*convert, "--delete")
    assert status == 1 and "--storage-options" in text and len(bucket.keys()) == 2
    bucket.denied = None
    assert "Done: 2/2 converted.\n" in run(*convert)[1]
    assert "2 already finished" in run(*convert)[1]
    assert run(*convert, "--delete")[0] == 0 and not any("in/" in key for key in bucket.keys())  # noqa: SIM118
    assert "records=2" in run("prebuild", bucket.url("out/"))[1]
    assert run("get", bucket.url("out:b:2:txt"), "--raw") == (0, "b:2")


def test_writers_left_open_upload_at_exit(bucket):
    code = f"import tfd; w = tfd.ShardedWriter({bucket.url('t')!r}, index=False); w.write(b'x')"
    code += f"; v = tfd.TFRecordWriter({bucket.url('v')!r})"
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=os.path.dirname(tfd.__path__[0]),
        capture_output=True,
        text=True,
        timeout=60,
        check=False,
    )
    hidden, published = bucket.keys()
    assert published == "v" and hidden.startswith(".t.") and os.path.dirname(hidden) in done.stderr


def test_a_failed_part_is_repeated_alone(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr("s3fs.core.calculate_chunksize", lambda size, chunksize: 5 << 20)
    (tmp_path / "a").write_bytes(data := os.urandom(11 << 20))
    failures = [(500, None)]
    bucket.refuse = lambda request: failures.pop() if failures and "partNumber=2" in request.query else None
    location = locate(bucket.url("a"))
    location.store.put(str(tmp_path / "a"), location)
    assert bucket.get("a") == data
    parts = [request.query.partition("partNumber=")[2][:1] for request in bucket.requests]
    assert sorted(filter(None, parts)) == ["1", "2", "2", "3"]
