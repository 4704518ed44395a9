"""Google Cloud Storage, through gcsfs and an emulator."""

import gzip
import json
import time

import pytest

import tfd
from tests.support import remote, services
from tests.support.clouds import Gcs
from tests.support.remote import framed, noise, shard
from tfd._storage.locate import locate

pytest.importorskip("gcsfs")


@pytest.fixture
def gcs(loopback_only):
    with Gcs() as service:
        yield service


def test_tfrecord_readers(gcs):
    remote.check_tfrecord_readers(gcs.put, "", storage_options=gcs.options)


def test_tar_readers(gcs):
    remote.check_tar_readers(gcs.put, "", storage_options=gcs.options)


def test_listings_are_current(gcs):
    services.check_listings(gcs)
    services.check_listed_tars(gcs)


def test_a_forked_child_reads_on(gcs):
    remote.check_fork(gcs.put, storage_options=gcs.options)


def test_a_set_replaces_an_older_one(gcs):
    services.check_writing(gcs)


def test_of_two_jobs_only_one_takes_a_name(gcs, tmp_path, monkeypatch):
    services.check_one_of_two_publishes(gcs, tmp_path, monkeypatch)


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize("name", ["d/a.tfrecord", "d/*.tfrecord", "d/s-{0..1}.tfrecord"])
def test_a_refusal_is_a_permission_error(gcs, status, name):
    gcs.refuse = lambda request: status
    with pytest.raises(PermissionError, match="Access denied"):
        tfd.Dataset(gcs.url(name), storage_options=gcs.options)


def test_a_replaced_object_is_stale(gcs):
    remote.check_changed(gcs.put, storage_options=gcs.options)


@pytest.mark.parametrize("name", ["a.tfrecord", "a.tfrecord.gz"])
def test_an_object_with_gzip_content_encoding_is_read(gcs, name):
    records = noise()
    url = gcs.put(name, gzip.compress(framed(records)), encoding="gzip")
    assert list(tfd.read_records(url, storage_options=gcs.options)) == records
    assert tfd.Dataset(url, storage_options=gcs.options).raw(33) == records[33]


def test_new_metadata_is_no_new_version(gcs):
    records = noise()
    url = gcs.put("a.tfrecord", framed(records))
    location, dataset = locate(url, options=gcs.options), tfd.Dataset(url, storage_options=gcs.options)
    before = location.stat()
    gcs.blobs["a.tfrecord"].metageneration += 1
    time.sleep(0.5)  # For a file's details gcsfs races two requests, and does not wait for the loser.
    gcs.requests.clear()
    assert dataset.raw(33) == records[33]
    assert len(gcs.requests) == 1
    assert location.stat() == before


@pytest.mark.parametrize("status", [400, 403])
def test_refused_labels_count_as_absent(gcs, status):
    module = "tensorflow_datasets.core.features"
    label = {"pythonClassName": f"{module}.ClassLabel", "classLabel": {"numClasses": "2"}}
    features = {"pythonClassName": f"{module}.FeaturesDict", "featuresDict": {"features": {"label": label}}}
    info = {"name": "d", "version": "1.0.0", "splits": [{"name": "train", "shardLengths": ["40"]}]}
    gcs.put("d/features.json", json.dumps(features).encode())
    gcs.put("d/dataset_info.json", json.dumps(info).encode())
    gcs.put("d/d-train.tfrecord-00000-of-00001", shard())
    gcs.refuse = lambda request: status if "labels" in f"{request.path}{request.query}" else None
    assert len(tfd.TFDSDataset(gcs.url("d"), storage_options=gcs.options)) == 40
    assert any("labels" in request.path for request in gcs.requests)


def test_a_range_is_one_direct_request_with_the_token_and_the_payer(gcs):
    from google.oauth2.credentials import Credentials

    options = {**gcs.options, "token": Credentials("sesame"), "requester_pays": "payer"}
    location = locate(gcs.put("d/a b", b"abcdef"), options=options)
    with location.open() as file:
        assert file.read_at(2, 3) == b"cde"
    (request,) = gcs.requests
    assert (request.headers["User-Agent"], request.headers["Authorization"]) == ("tfd", "Bearer sesame")
    assert request.query["userProject"] == "payer"
    assert file.version_read == location.stat().version


def test_a_slow_answer_is_waited_for(gcs):
    gcs.refuse = lambda request: time.sleep(0.2)
    with locate(gcs.put("a", b"abc"), options=gcs.options).open() as file:
        assert file.read_at(0, 3) == b"abc"
