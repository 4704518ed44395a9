"""Credentials that expire, and token servers that fail, with each service's own library."""

import datetime
import os
import pickle

import pytest

import tfd
from tests.support import keyed
from tests.support.clouds import Azure, Gcs, Tokens
from tests.support.remote import KEYS, replace_pauses, shard
from tests.support.tls import certificate
from tfd._storage.locate import locate
from tfd._storage.remote import retry


@pytest.fixture
def tokens(monkeypatch, loopback_only, tmp_path):
    """A token server. No library finds other credentials."""
    monkeypatch.setattr(retry, "FIRST_PAUSE", 0.001)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in list(os.environ):
        if name.startswith(("AZURE_", "GOOGLE_", "CLOUDSDK_")):
            monkeypatch.delenv(name)
    with Tokens() as server:
        yield server


def recover_after(monkeypatch, tries, repair):
    """Call `repair` during one of tfd's pauses."""
    pauses = []

    def sleep(seconds):
        pauses.append(seconds)
        if len(pauses) == tries:
            repair()

    replace_pauses(monkeypatch, sleep)
    return pauses


def outage(tokens, monkeypatch, status):
    """Fail every request for a token, whatever tries the library adds, until tfd has paused twice."""
    tokens.token, tokens.failures = "second", [status] * 999
    return recover_after(monkeypatch, 2, tokens.failures.clear)


def in_a_new_process(dataset):
    """Return a copy that has to log in again."""
    for kind in ("s3", "gs"):
        pytest.importorskip("fsspec").get_filesystem_class(kind).clear_instance_cache()
    return pickle.loads(pickle.dumps(dataset))


@pytest.fixture
def gcs(tokens, monkeypatch):
    pytest.importorskip("gcsfs")
    from google.auth import _exponential_backoff
    from google.auth.compute_engine import _metadata

    monkeypatch.setattr(_exponential_backoff, "_DEFAULT_INITIAL_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(_exponential_backoff.ExponentialBackoff, "_calculate_jitter", lambda self: 0)
    monkeypatch.setattr(_metadata, "_GCE_METADATA_HOST", tokens.endpoint.removeprefix("http://"))
    monkeypatch.setenv("GCE_METADATA_IP", tokens.endpoint.removeprefix("http://"))
    monkeypatch.setenv("GCE_METADATA_MTLS_MODE", "none")
    with Gcs() as service:
        service.refuse = lambda r: None if r.headers["Authorization"] == f"Bearer {tokens.token}" else 401
        yield service


def google_login(kind, tokens):
    from google.auth import compute_engine
    from google.oauth2.credentials import Credentials

    if kind == "machine":
        return compute_engine.Credentials()
    return Credentials(None, "dummy", token_uri=tokens.endpoint, client_id="dummy", client_secret="dummy")


@pytest.mark.parametrize(
    ("kind", "status"), [("user", 503), ("user", 502), ("machine", 503), ("machine", 404)]
)
def test_gcs_waits_for_its_token_server(gcs, tokens, monkeypatch, kind, status):
    login = google_login(kind, tokens)
    dataset = tfd.Dataset(gcs.put("a.tfrecord", shard()), storage_options={**gcs.options, "token": login})
    login.expiry -= datetime.timedelta(hours=1)
    pauses = outage(tokens, monkeypatch, status)
    assert (dataset.raw(3), len(pauses)) == (keyed(KEYS[3]), 2)
    assert gcs.requests[-1].headers["User-Agent"] == "tfd"


def test_an_outage_that_lasts_is_no_refusal_and_a_wrong_login_is(gcs, tokens):
    url = gcs.put("a.tfrecord", shard())
    for status, kind, text in [
        (503, ConnectionError, "could not be renewed"),
        (400, PermissionError, "denied"),
    ]:
        tokens.failures = [status] * 999
        location = locate(url, options={**gcs.options, "token": google_login("user", tokens)})
        with pytest.raises(kind, match=text), location.open() as file:
            file.read_at(0, 3)


@pytest.fixture
def bucket(s3, tokens, monkeypatch, tmp_path):
    """A bucket that takes only the token server's present key."""
    from botocore.utils import ContainerMetadataFetcher

    monkeypatch.setattr(ContainerMetadataFetcher, "SLEEP_TIME", 0)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", tokens.endpoint)
    expired = 400, "<Code>ExpiredToken</Code>"
    s3.refuse = lambda r: None if tokens.token in r.headers.get("authorization", r.query) else expired
    return s3


@pytest.mark.parametrize("worker", [False, True])
@pytest.mark.parametrize("kind", ["container", "machine"])
def test_s3_waits_for_its_token_server(bucket, tokens, monkeypatch, kind, worker):
    if kind == "container":
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", tokens.endpoint)
    else:
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")  # Its address is that of `tokens`.
    tokens.lifetime = 300  # So near their end, botocore renews credentials for each use.
    dataset = tfd.Dataset(bucket.put("a.tfrecord", shard()))
    pauses = outage(tokens, monkeypatch, 503)
    dataset = in_a_new_process(dataset) if worker else dataset
    assert (dataset.raw(3), len(pauses)) == (keyed(KEYS[3]), 2)
    assert dataset.raw(4) == keyed(KEYS[4])
    assert "X-Amz-Signature" in bucket.requests[-1].query


@pytest.mark.parametrize("own", [False, True])
def test_s3_takes_up_a_credentials_file_that_was_rewritten(bucket, tokens, monkeypatch, tmp_path, own):
    def log_in():
        text = f"[default]\naws_access_key_id={tokens.token}\naws_secret_access_key=dummy\n"
        (tmp_path / "credentials").write_text(text)

    log_in()
    url, fs = bucket.put("a.tfrecord", shard()), pytest.importorskip("s3fs").S3FileSystem() if own else None
    dataset = tfd.Dataset(url, fs=fs)
    bucket.put("b-0.tfrecord", shard())
    bucket.put("b-1.tfrecord", shard())
    records = iter(tfd.read_records(bucket.url("b-{0..1}.tfrecord"), fs=fs))
    next(records)
    tokens.token = "second"
    recover_after(monkeypatch, 2, log_in)
    assert dataset.raw(3) == keyed(KEYS[3])
    assert len(list(records)) == 2 * len(KEYS) - 1
    assert dataset.raw(4) == keyed(KEYS[4])
    assert "X-Amz-Signature" in bucket.requests[-1].query
    tokens.token = "third"
    with pytest.raises(ConnectionError, match="could not be renewed"):
        dataset.raw(5)
    with pytest.raises(OSError, match="was refused"):  # These have never worked, so there is no waiting.
        tfd.Dataset(url)


@pytest.mark.parametrize("status", [503, 404, 400])
def test_azure_waits_for_its_token_server(tokens, monkeypatch, tmp_path, status):
    adlfs = pytest.importorskip("adlfs")
    from azure.identity.aio import ManagedIdentityCredential

    context, authority = certificate(tmp_path)
    monkeypatch.setenv("IDENTITY_ENDPOINT", tokens.endpoint)
    monkeypatch.setenv("IDENTITY_HEADER", "dummy")
    client = adlfs.spec.AIOBlobServiceClient
    trusting = lambda **options: client(**options, connection_verify=authority, retry_total=0)  # noqa: E731
    monkeypatch.setattr(adlfs.spec, "AIOBlobServiceClient", trusting)
    tokens.lifetime = -1  # So that each request needs a new one.
    with Azure(context) as azure:
        azure.refuse = lambda r: None if r.headers["Authorization"] == f"Bearer {tokens.token}" else 401
        options = {
            "account_name": "tests",
            "account_host": azure.endpoint.removeprefix("https://") + "/tests",
        }
        options["credential"] = ManagedIdentityCredential(retry_total=0)
        dataset = tfd.Dataset(azure.put("a.tfrecord", shard()), storage_options=options)
        pauses = outage(tokens, monkeypatch, status)
        assert (dataset.raw(3), len(pauses)) == (keyed(KEYS[3]), 2)


def test_a_gcs_worker_does_not_stay_anonymous_after_an_outage(gcs, tokens, monkeypatch):
    from gcsfs.credentials import GoogleCredentials

    def on_a_machine(self):  # In place of the search for other credentials. The metadata server is `tokens`.
        self.on_google = True
        self._connect_cloud()

    monkeypatch.setattr(GoogleCredentials, "_connect_google_default", on_a_machine)
    options = {**gcs.options, "token": None}
    dataset = tfd.Dataset(gcs.put("a.tfrecord", shard()), storage_options=options)
    tokens.token, tokens.failures = "second", [503] * 999
    pauses = recover_after(monkeypatch, 8, tokens.failures.clear)  # Longer than a wrong address is tried.
    monkeypatch.setenv("TFD_RETRY_SECONDS", "20")
    monkeypatch.setattr(retry, "_reached", set())
    assert in_a_new_process(dataset).raw(3) == keyed(KEYS[3])
    assert len(pauses) >= 8
