"""An S3 upload that may not replace anything, on moto's server."""

import contextlib
import time

import pytest

import tfd
from tests.support import services
from tfd._storage.locate import locate


def test_of_two_jobs_only_one_takes_a_name(s3, tmp_path, monkeypatch):
    services.check_one_of_two_publishes(s3, tmp_path, monkeypatch)


def test_a_name_is_free_though_asking_for_it_is_denied(s3, tmp_path):
    (tmp_path / "source").write_bytes(b"ours")
    target = locate(s3.url("a"), options=s3.options)
    s3.denied = "^(GET|HEAD)"
    target.store.put(str(tmp_path / "source"), target, replace=False)
    with pytest.raises(FileExistsError):
        target.store.put(str(tmp_path / "source"), target, replace=False)
    assert s3.get("a") == b"ours"


def test_a_conflict_is_tried_again(s3, tmp_path):
    (tmp_path / "source").write_bytes(b"ours")
    target = locate(s3.url("a"), options=s3.options)
    conflicts = [(409, "<Code>ConditionalRequestConflict</Code>")] * 2
    s3.refuse = lambda request: conflicts.pop() if conflicts and request.method == "PUT" else None
    target.store.put(str(tmp_path / "source"), target, replace=False)
    assert (s3.get("a"), conflicts) == (b"ours", [])


@pytest.mark.parametrize("stored", [b"ours", b"mine", b"ours too"])
def test_an_upload_whose_answer_was_lost_is_recognized(s3, tmp_path, stored):
    def store_and_fail(request):
        if request.method == "PUT" and not s3.keys():
            s3.put("a", stored)
            return 500, None

    (tmp_path / "source").write_bytes(b"ours")
    target, s3.refuse = locate(s3.url("a"), options=s3.options), store_and_fail
    with contextlib.nullcontext() if stored == b"ours" else pytest.raises(FileExistsError):
        target.store.put(str(tmp_path / "source"), target, replace=False)
    assert s3.get("a") == stored


def test_a_server_that_takes_no_conditions_gets_a_plain_upload(s3, tmp_path):
    (tmp_path / "source").write_bytes(b"ours")
    target = locate(s3.url("a"), options=s3.options)
    s3.statuses = [None, 501]
    target.store.put(str(tmp_path / "source"), target, replace=False)
    assert s3.get("a") == b"ours"
    assert ["if-none-match" in each.headers for each in s3.requests if each.method == "PUT"] == [True, False]


@pytest.mark.parametrize(("latency", "left"), [(0, 0), (4, 2)])
def test_ctrl_c_removes_staged_shards_only_while_the_server_answers(s3, latency, left):
    with pytest.raises(KeyboardInterrupt), tfd.ShardedWriter(s3.url("d/train"), max_records=10) as writer:
        for number in range(25):
            writer.write({"n": number})
        s3.latency, interrupted = latency, time.monotonic()
        raise KeyboardInterrupt
    assert time.monotonic() - interrupted < 3
    s3.latency = 0
    assert len(s3.keys()) == left
