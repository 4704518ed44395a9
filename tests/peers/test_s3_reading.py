"""Readers against an S3 server."""

import re
import time
import urllib.parse

import pytest

import tfd
from tests.support import offsets, remote, services, write_keyed
from tests.support.remote import KEYS, framed, noise, shard
from tests.support.s3 import (
    KEY,
    SECRET,
    serving,
)
from tests.support.tls import certificate
from tfd._inputs.resolve import resolve
from tfd._storage.locate import locate
from tfd._storage.remote import links, retry
from tfd._storage.window import FileStream, Window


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


def test_a_listing_may_leave_out_the_quotes_of_an_etag(bucket):
    def unquoting(environ, start_response, app=bucket._app):
        body = b"".join(app(environ, start_response))
        return [
            re.sub(
                rb"<ETag>(\"|&.*?;)(\w+)\1</ETag>",
                lambda m: f"<ETag>{m[2].decode()}</ETag>".encode().ljust(len(m[0])),
                body,
            )
        ]

    bucket.put("d/a.tar", remote.archive())
    bucket._app, fs = unquoting, own(bucket)
    assert fs.ls(bucket.url("d"), detail=True)[0]["ETag"].isalnum()
    assert tfd.Dataset(bucket.url("d"))[7]["__key__"] == KEYS[7]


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
    with Window(FileStream(locate(bucket.put("a", bytes(200_000))).open())) as window:
        window.read_at(0, 9)
        bucket.put("a", b"x" * 200_000)
        with pytest.raises(tfd.StaleIndexError):
            window.read_at(100_000, 9)


def test_a_published_index_spares_the_data(bucket, tmp_path):
    tfd.Dataset(path := write_keyed(tmp_path / "a.tfrecord", KEYS)).close()
    bucket.put("a.index", (tmp_path / "a.index").read_bytes())
    url = bucket.put("a.tfrecord", path.read_bytes())
    assert len(tfd.Dataset(url, build="never", check_fresh=False)) == len(KEYS)
    assert not [r for r in bucket.requests if r[:2] == ("GET", "a.tfrecord")]


def signed(request):
    return "X-Amz-Signature" in request.query


def read(location, offset=0):
    with location.open() as file:
        return file.read_at(offset, 3)


@pytest.mark.parametrize("key", ["a", "a b+c%20é#[1].tfrecord"])
def test_one_signed_url_serves_until_it_expires(bucket, monkeypatch, key):
    location = locate(bucket.put(key, b"abcdef"))
    made, address = [], links.S3Links.address
    monkeypatch.setattr(links.S3Links, "address", lambda *call: made.append(1) or address(*call))
    assert [read(location, n) for n in range(3)] == [b"abc", b"bcd", b"cde"]
    assert len(made) == 1
    later = time.time() + 3100
    monkeypatch.setattr(time, "time", lambda: later)
    assert (read(location), len(made)) == (b"abc", 2)
    refusals = [(400, "<Code>ExpiredToken</Code>")]
    bucket.refuse = lambda request: refusals.pop() if refusals else None
    assert (read(location), len(made)) == (b"abc", 3)
    assert all(map(signed, bucket.requests))


def test_signatures_are_those_that_botocore_computes_for_the_request(bucket):
    from botocore.auth import S3SigV4QueryAuth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    assert (
        read(locate(bucket.put("a b+c", b"abc"), options={**bucket.options, "requester_pays": True}))
        == b"abc"
    )
    (request,) = bucket.requests
    assert request.headers["x-amz-request-payer"] == "requester"
    query, _, signature = request.query.rpartition("&X-Amz-Signature=")
    fields = dict(urllib.parse.parse_qsl(query))
    headers = {name: request.headers[name] for name in fields["X-Amz-SignedHeaders"].split(";")}
    again = AWSRequest("GET", f"{bucket.endpoint}/{bucket.name}/a%20b%2Bc?{query}", headers)
    again.context["timestamp"] = fields["X-Amz-Date"]
    auth = S3SigV4QueryAuth(Credentials(KEY, SECRET), "s3", fields["X-Amz-Credential"].split("/")[2])
    assert auth.signature(auth.string_to_sign(again, auth.canonical_request(again)), again) == signature


def test_an_anonymous_read_carries_no_credentials(bucket):
    from moto.s3.models import get_canned_acl

    url = bucket.put("a", b"abc")
    bucket.backend.get_object(bucket.name, "a").set_acl(get_canned_acl("public-read"))
    assert read(locate(url, options={"anon": True, "endpoint_url": bucket.endpoint})) == b"abc"
    assert [(r.query, r.headers.get("authorization"), r.headers["user-agent"]) for r in bucket.requests] == [
        ("", None, "tfd")
    ]


def test_the_region_is_learned_once(bucket):
    wrong = 400, "<Code>AuthorizationQueryParametersError</Code><Region>eu-north-1</Region>"
    bucket.refuse = lambda request: None if "eu-north-1" in request.query else wrong
    first = locate(bucket.put("a", b"abc"))
    assert (read(first), read(first.with_path(bucket.put("b", b"def")))) == (b"abc", b"def")
    assert [signed(request) for request in bucket.requests] == [True] * 3


@pytest.mark.parametrize("midway", [False, True])
def test_s3fs_reads_where_signed_urls_are_refused(bucket, midway):
    records = noise(8, 600_000)
    url = bucket.put("a.tfrecord", framed(records))
    bucket.refuse = lambda r: (403, None) if signed(r) and r.start >= midway * 2_000_000 else None
    assert list(tfd.read_records(url)) == records
    dataset = tfd.Dataset(url)
    bucket.requests.clear()
    assert dataset.raw(7) == records[7]
    assert not any(map(signed, bucket.requests))


def test_s3fs_reads_with_options_that_a_url_cannot_carry(bucket):
    options = {**bucket.options, "s3_additional_kwargs": {"ExpectedBucketOwner": "123456789012"}}
    assert read(locate(bucket.put("a", b"abc"), options=options)) == b"abc"
    assert {r.headers.get("x-amz-expected-bucket-owner") for r in bucket.requests} == {"123456789012"}


@pytest.mark.parametrize("trust", ["option", "environment", "anybody", None])
def test_tls(bucket, tmp_path, monkeypatch, trust):
    context, authority = certificate(tmp_path)
    monkeypatch.delenv("AWS_CA_BUNDLE", raising=False)
    if trust == "environment":
        monkeypatch.setenv("AWS_CA_BUNDLE", authority)
    verify = {"option": authority, "anybody": False}.get(trust)
    with serving(context) as secure:
        options = {**secure.options, "client_kwargs": {"verify": verify}}
        location = locate(secure.put("a.tfrecord", framed(noise())), options=options)
        if trust is None:
            with pytest.raises(OSError, match="CERTIFICATE_VERIFY_FAILED"):
                read(location)
            assert not secure.requests
        else:
            secure.drops = [200_000]
            assert list(tfd.read_records(location.text, storage_options=options)) == noise()
            assert all(signed(r) for r in secure.requests if r[:2] == ("GET", "a.tfrecord"))


@pytest.mark.parametrize("suffix", ["tfrecord", "tar"])
def test_refresh(bucket, suffix):
    is_tar = suffix == "tar"
    open_reader, make = (tfd.TarRandomAccess, remote.archive) if is_tar else (tfd.TFRecordRandomAccess, shard)
    bucket.put(f"d/0.{suffix}", make(["a"]))
    reader = open_reader(bucket.url("d"), fs=own(bucket))
    assert not reader.refresh()
    bucket.put(f"d/1.{suffix}", make(["b"]))
    bucket.requests.clear()
    assert reader.refresh() and list(reader) == ["a", "b"]
    assert not [request for request in bucket.requests if request.path.endswith(f"d/0.{suffix}")]
    bucket.put(f"d/0.{suffix}", make(["c"]))
    assert reader.refresh() and list(reader) == ["c", "b"] and reader["c"]


def test_a_tfds_name_with_its_version_needs_no_listing(bucket, tmp_path):
    remote.robot_at(tmp_path / "robot")
    for path in (tmp_path / "robot").iterdir():
        bucket.put(f"data/d/1.0.0/{path.name}", path.read_bytes())
    present = set(bucket.keys())
    bucket.refuse = lambda request: None if request.path in present else (403, None)
    assert len(list(tfd.read_tfds("d:1.0.0", data_dir=bucket.url("data")))) == 7
    with pytest.raises(PermissionError, match="403"):
        tfd.read_tfds("d", data_dir=bucket.url("data"))
    bucket.refuse = lambda request: None if request.path else (403, None)
    with pytest.raises(tfd.InputError, match="nor a dataset prepared under"):
        tfd.read_tfds("d:2.0.0", data_dir=bucket.url("data"))


def test_a_folder_of_tars(bucket):
    services.check_listed_tars(bucket)


def epoch(dataset):
    return sorted(key for batch in tfd.Loader(dataset, 2) for key in batch["__key__"])


def test_a_subclass_is_read_directly_unless_it_replaces_a_method(bucket):
    class Lab(pytest.importorskip("s3fs").S3FileSystem):
        def __init__(self, server):
            super().__init__(key=KEY, secret=SECRET, endpoint_url=server)

    class Upper(Lab):
        async def _cat_file(self, *arguments, **options):
            return (await super()._cat_file(*arguments, **options)).upper()

    dataset = tfd.Dataset(bucket.put("a.tar", remote.archive()), fs=Lab(bucket.endpoint))
    bucket.requests.clear()
    assert epoch(dataset) == KEYS
    assert bucket.requests and all(map(signed, bucket.requests))
    assert read(locate(bucket.put("a", b"abc"), fs=Upper(bucket.endpoint))) == b"ABC"


@pytest.mark.parametrize("cache", ["simplecache", "filecache"])
def test_a_shard_that_fsspec_has_cached_costs_no_request(bucket, tmp_path, cache):
    url = f"{cache}::" + bucket.put("a.tar", remote.archive())
    dataset = tfd.Dataset(url, storage_options={cache: {"cache_storage": str(tmp_path)}})
    assert epoch(dataset) == KEYS
    bucket.requests.clear()
    assert epoch(dataset) == [sample["__key__"] for sample in dataset] == KEYS
    assert not bucket.requests


@pytest.mark.parametrize(
    ("endpoint", "host"),
    [
        ("http://127.0.0.1:80", "127.0.0.1"),
        ("https://LocalHost:443", "localhost"),
        ("http://127.0.0.1:443", "127.0.0.1:443"),
    ],
)
def test_a_link_names_the_host_as_it_was_signed(bucket, endpoint, host):
    from botocore.auth import _host_from_url

    location = locate(bucket.url("a"), options={**bucket.options, "endpoint_url": endpoint})
    url = links.links_for(location.store.fs).make(location, 0).url  # Signing makes no request.
    assert urllib.parse.urlsplit(url).netloc == _host_from_url(endpoint) == host


def test_s3_express_is_signed_with_a_session(bucket, loopback_only):
    name = "fast--use1-az4--x-s3"
    bucket.backend.create_bucket(name, "us-east-1")
    bucket.name, app = name, bucket._app
    session = (
        b"<CreateSessionResult><Credentials><SessionToken>open</SessionToken><AccessKeyId>A</AccessKeyId>"
        b"<SecretAccessKey>B</SecretAccessKey><Expiration>2999-01-01T00:00:00Z</Expiration></Credentials>"
        b"</CreateSessionResult>"
    )

    def with_sessions(environ, start_response):
        if environ["QUERY_STRING"] != "session":
            return app(environ, start_response)
        start_response("200 OK", [])
        return [session]

    bucket._app = with_sessions
    location = locate(bucket.put("a", b"abcdef"), options=bucket.options)
    assert (read(location), read(location, 3)) == (b"abc", b"def")
    first, *reads = bucket.requests
    assert (first.query, len(reads)) == ("session", 2)
    assert all("X-Amz-S3session-Token=open" in r.query and "%2Fs3express%2F" in r.query for r in reads)
