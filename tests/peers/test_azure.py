"""Azure Blob Storage, through adlfs and an emulator."""

import pytest

import tfd
from tests.support import remote, services
from tests.support.clouds import Azure
from tests.support.remote import KEYS, shard
from tfd._core import IoCounter
from tfd._storage.locate import locate
from tfd._storage.remote import retry

pytest.importorskip("adlfs")


@pytest.fixture
def azure(monkeypatch, loopback_only):
    monkeypatch.setattr(retry, "FIRST_PAUSE", 0.001)
    with Azure() as service:
        yield service


def test_tfrecord_readers(azure):
    remote.check_tfrecord_readers(azure.put, "", storage_options=azure.options)


def test_tar_readers(azure):
    remote.check_tar_readers(azure.put, "", storage_options=azure.options)


def test_listings_are_current(azure):
    services.check_listings(azure)
    services.check_listed_tars(azure)


def test_a_forked_child_reads_on(azure):
    remote.check_fork(azure.put, storage_options=azure.options)


def test_a_set_replaces_an_older_one(azure):
    services.check_writing(azure)


def test_of_two_jobs_only_one_takes_a_name(azure, tmp_path, monkeypatch):
    services.check_one_of_two_publishes(azure, tmp_path, monkeypatch)


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize("name", ["d/a.tfrecord", "d/*.tfrecord", "d/s-{0..1}.tfrecord"])
def test_a_refusal_is_a_permission_error(azure, status, name):
    azure.refuse = lambda request: status
    with pytest.raises(PermissionError, match="Access denied"):
        tfd.Dataset(azure.url(name), storage_options=azure.options)


def test_a_replaced_blob_is_stale(azure):
    remote.check_changed(azure.put, storage_options=azure.options)


def test_a_pending_copy_is_waited_for(azure):
    azure.copy_polls = 3
    services.check_writing(azure)


def test_a_failed_copy_keeps_its_source_and_publishes_nothing(azure):
    azure.copy_polls, azure.copy_fails = 1, True
    with pytest.raises(OSError, match="ended as failed"):
        services.write_set(azure, KEYS[:8])
    assert all(".tfd-tmp/" in name for name in azure.blobs)
    assert sorted(map(azure.get, azure.blobs)) == sorted([shard(KEYS[:4]), shard(KEYS[4:8])])


def test_reads_are_counted_and_stop_at_the_end(azure):
    with locate(azure.put("a", b"0123456789"), options=azure.options).open(counter := IoCounter()) as file:
        assert (file.read_at(7, 9), file.read_at(10, 9)) == (b"789", b"")
    assert (counter.requests, counter.bytes) == (2, 3)


@pytest.mark.parametrize("status", [400, 403])
def test_a_refused_index_counts_as_absent(azure, status):
    url = azure.put("a.tfrecord", shard())
    azure.refuse = lambda request: status if "index" in request.path else None
    assert len(tfd.Dataset(url, storage_options=azure.options)) == len(KEYS)
    assert any("index" in request.path for request in azure.requests)
