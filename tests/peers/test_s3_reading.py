"""Readers against an S3 server."""

import pytest

import tfd
from tests.support import offsets, remote, write_keyed
from tests.support.remote import KEYS, framed, noise, shard
from tests.support.s3 import (
    KEY,
    SECRET,
)
from tfd._inputs.resolve import resolve
from tfd._storage.locate import locate
from tfd._storage.remote import retry


@pytest.fixture
def bucket(s3, monkeypatch):
    monkeypatch.setattr(retry, "FIRST_PAUSE", 0.001)
    return s3


def own(bucket):
    return pytest.importorskip("s3fs").S3FileSystem(**bucket.options)


def test_readers(bucket, tmp_path):
    options = {"storage_options": {**bucket.options, "key": "AKIAOTHER"}}
    remote.check_tfrecord_readers(bucket.put, "", **options)
    remote.check_tar_readers(bucket.put, ".gz", **options)
    remote.check_tfds(bucket.put, tmp_path / "robot", **options)
    assert all(
        "AKIAOTHER" in request.headers.get("authorization", request.query) for request in bucket.requests
    )


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_the_users_file_system_with_bare_paths(bucket):
    def put(name, data):
        return bucket.put(name, data).removeprefix("s3://")

    remote.check_tfrecord_readers(put, ".gz", fs=own(bucket))
    remote.check_tar_readers(put, "", fs=own(bucket))
    remote.check_fork(put, fs=own(bucket))


def test_requests_are_few_and_concurrent_and_resume(bucket):
    records = noise(12, 600_000)
    dataset = tfd.Dataset(bucket.put("a.tfrecord", framed(records)))
    bucket.requests.clear()
    assert dataset.raw(3) == records[3]
    assert len(bucket.requests) == 1
    bucket.latency, bucket.requests, bucket.most_at_once = 0.3, [], 0
    dataset.get_batch([0, 1, 2, 5, 7, 9])
    assert len(bucket.requests) == bucket.most_at_once == 4
    bucket.latency, bucket.drops = 0, [drop := offsets(records)[4] + 590_000]
    assert dataset.raw(4) == records[4]
    assert offsets(records)[4] < bucket.requests[-1].start <= drop


def test_listings_are_paged_and_never_old(bucket):
    for number in range(1003):
        bucket.put(f"d/{number:04d}.tfrecord", b"")
    for name in ("d/", "d/_SUCCESS", "d/below/x.tfrecord", "d2/x.tfrecord"):
        bucket.put(name, b"")
    fs = own(bucket)
    assert len(resolve(bucket.url("d"), fs=fs).paths) == 1003
    bucket.put("d/new.tfrecord", shard())
    assert len(list(tfd.read_records(bucket.url("d/new.tfrecord"), fs=fs))) == len(KEYS)
    assert len(resolve(bucket.url("d/*.tfrecord"), fs=fs).paths) == 1004
    assert len(bucket.requests) < 20


def test_empty_objects_and_ranges(bucket):
    assert list(tfd.read_records(bucket.put("e.tfrecord", b""))) == []
    assert len(tfd.Dataset(bucket.url("e.tfrecord"))) == 0
    with locate(bucket.put("a", b"abcdef")).open() as file:
        assert [file.read_at(*r) for r in [(2, 0), (4, 9), (6, 1), (9, 1)]] == [b"", b"ef", b"", b""]


def test_a_bucket_that_cannot_be_listed(bucket):
    bucket.put("s-0.tfrecord", shard(KEYS[:9]))
    bucket.put("s-1.tfrecord", shard(KEYS[9:]))
    bucket.denied = r"^(?!\w+ s-\d\.tfrecord\?)"
    assert len(tfd.Dataset(bucket.url("s-{0..1}.tfrecord"))) == len(KEYS)
    with pytest.raises(PermissionError, match="403"):
        tfd.Dataset(bucket.url("*.tfrecord"))


def test_failures_are_told_apart_without_credentials(bucket, caplog):
    caplog.set_level("DEBUG", logger="tfd")
    dataset = tfd.Dataset(bucket.put("a.tfrecord", shard()), storage_options=bucket.options)
    shown = repr(dataset)
    for status, kind, tries in [
        (403, PermissionError, 3),  # The signed URL, a new one, and s3fs itself.
        (404, FileNotFoundError, 1),
        (500, ConnectionError, 6),
    ]:
        bucket.statuses, bucket.requests = [status] * 99, []
        with pytest.raises(kind, match=r"a\.tfrecord") as caught:
            dataset.raw(1)
        assert len(bucket.requests) == tries
        shown += remote.told(caught.value)
    assert SECRET not in shown + caplog.text
    assert KEY not in shown + caplog.text
    bucket.statuses = []
    for missing in (bucket.url("b.tfrecord"), "s3://no-such-bucket/a.tfrecord"):
        with pytest.raises(FileNotFoundError, match="404"):
            tfd.Dataset(missing)


def test_changed_object(bucket):
    remote.check_changed(bucket.put)
    with locate(bucket.put("a", bytes(200_000))).open() as file:
        file.read_into(memoryview(bytearray(9)), 0)
        bucket.put("a", b"x" * 200_000)
        with pytest.raises(tfd.StaleIndexError):
            file.read_into(memoryview(bytearray(9)), 100_000)


def test_a_published_index_spares_the_data(bucket, tmp_path):
    tfd.Dataset(path := write_keyed(tmp_path / "a.tfrecord", KEYS)).close()
    bucket.put("a.index", (tmp_path / "a.index").read_bytes())
    url = bucket.put("a.tfrecord", path.read_bytes())
    assert len(tfd.Dataset(url, build="never", check_fresh=False)) == len(KEYS)
    assert not [r for r in bucket.requests if r[:2] == ("GET", "a.tfrecord")]
