"""The Hugging Face Hub, through huggingface_hub and an emulator."""

import sys

import pytest

import tfd
from tests.support import keyed, remote, services
from tests.support.clouds import Hub, Tokens
from tests.support.remote import KEYS, SPEC, framed, keys_of, noise, shard
from tfd._storage.locate import locate
from tfd._storage.remote import retry

huggingface_hub = pytest.importorskip("huggingface_hub")
constants = pytest.importorskip("huggingface_hub.constants")


@pytest.fixture
def hub(monkeypatch, loopback_only):
    with Hub() as service:
        monkeypatch.setattr(constants, "ENDPOINT", service.endpoint)
        # The template of download URLs was made from the default endpoint at import.
        template = service.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        assert huggingface_hub.hf_hub_url("org/set", "a").startswith(service.endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield service
    huggingface_hub.HfFileSystem.clear_instance_cache()


def test_tfrecord_readers(hub):
    remote.check_tfrecord_readers(hub.put, "", storage_options=hub.options)


def test_a_missing_client_is_named(hub, monkeypatch):
    url = hub.put("a.tfrecord", shard())
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    with pytest.raises(ImportError, match="needs the package aiohttp. Install it with: pip install"):
        tfd.Dataset(url, storage_options=hub.options)


def test_tar_readers(hub):
    remote.check_tar_readers(hub.put, "", storage_options=hub.options)


def test_listings_are_current(hub):
    services.check_listings(hub)
    services.check_listed_tars(hub)


def test_a_forked_child_reads_on(hub):
    remote.check_fork(hub.put, storage_options=hub.options)


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize("name", ["d/a.tfrecord", "d/*.tfrecord", "d/s-{0..1}.tfrecord"])
def test_a_refusal_is_a_permission_error(hub, status, name):
    hub.refuse = lambda request: status
    with pytest.raises(PermissionError, match="Access denied"):
        tfd.Dataset(hub.url(name), storage_options=hub.options)


def test_a_replaced_file_is_stale_once_its_redirect_expires(hub):
    url = hub.put("a.tfrecord", shard())
    dataset = tfd.Dataset(url, storage_options=hub.options)
    hub.put("a.tfrecord", shard(KEYS[::-1]))
    hub.signature = "2"
    with pytest.raises(tfd.StaleIndexError, match="a.tfrecord"):
        dataset.raw(3)
    assert tfd.Dataset(url, storage_options=hub.options).raw(3) == keyed(KEYS[-4])


def test_a_redirect_to_an_old_version_is_forgotten(hub):
    location = locate(hub.put("a", b"a" * 2000), options=hub.options)
    for data in (b"a" * 2000, b"b" * 3000):
        hub.put("a", data)
        with location.open() as file:
            assert file.read_at(0, file.size) == data


def test_a_record_costs_its_own_bytes_and_one_request(hub):
    records = noise(2000, 1000)
    dataset = tfd.Dataset(hub.put("a.tfrecord", framed(records)), storage_options=hub.options)
    assert dataset.raw(0) == records[0]
    hub.requests.clear()
    hub.sent = 0
    assert dataset.raw(700) == records[700]
    assert (len(hub.requests), hub.sent) == (1, len(records[700]) + 16)
    hub.signature = "2"
    assert dataset.raw(900) == records[900]
    assert hub.count("/api/") == 0


@pytest.mark.parametrize(("name", "calls"), [("d", 3), ("d/*.tfrecord", 5), ("d/s-{00..99}.tfrecord", 3)])
def test_many_shards_cost_few_api_calls(hub, name, calls):
    records = noise(100, 1000)
    for number, record in enumerate(records):
        hub.put(f"d/s-{number:02d}.tfrecord", framed([record]))
    dataset = tfd.Dataset(hub.url(name), SPEC, storage_options=hub.options)
    assert len(keys_of([dataset.get_batch(range(100))])) == 100
    assert hub.count("/api/") <= calls


def test_a_file_is_resolved_once_for_all_its_ranges(hub):
    records = noise(40, 100_000)
    dataset = tfd.Dataset(hub.put("a.tfrecord", framed(records)), SPEC, storage_options=hub.options)
    hub.signature = "2"
    hub.requests.clear()
    assert [dataset.raw(n) for n in range(40)] == records
    assert hub.count("/datasets/") == 1
    assert not any(request.headers["Authorization"] for request in hub.requests if "/cdn/" in request.path)


@pytest.mark.parametrize("size", [10, 2000])
@pytest.mark.parametrize(("status", "least", "most"), [(429, 290, 291), (503, 0, 1)])
def test_a_quota_that_is_used_up_is_waited_for(hub, monkeypatch, size, status, least, most):
    monkeypatch.setenv("TFD_RETRY_SECONDS", "120")
    remote.replace_pauses(monkeypatch, (pauses := []).append)
    location, refusals = locate(hub.put("a", b"a" * size), options=hub.options), [status]
    hub.refuse = lambda request: refusals.pop() if refusals and "/resolve/" in request.path else None
    with location.open() as file:
        assert file.read_at(0, 3) == b"aaa"
    assert len(pauses) == 1 and least <= pauses[0] < most


def test_a_token_that_expires_is_exchanged_again_after_an_outage(hub, monkeypatch):
    monkeypatch.setattr(retry, "FIRST_PAUSE", 0.001)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setattr(huggingface_hub.utils._auth, "_OIDC_TOKEN_CACHE", None)
    monkeypatch.setenv("HF_OIDC_RESOURCE", "org/set")
    monkeypatch.setenv("HF_OIDC_ID_TOKEN", "dummy")
    with Tokens() as tokens:
        tokens.lifetime, answer = -1, hub.answer
        hub.answer = lambda r: tokens.answer(r) if r.path == "/oauth/token" else answer(r)
        expired = lambda r: None if r.headers["Authorization"] == f"Bearer {tokens.token}" else 401  # noqa: E731
        hub.refuse = lambda r: tokens.refuse(r) if r.path == "/oauth/token" else expired(r)
        dataset = tfd.Dataset(
            hub.put("a.tfrecord", shard(KEYS[:4])), storage_options={"endpoint": hub.endpoint}
        )
        tokens.token, tokens.failures = "second", [503] * 3
        assert dataset.raw(3) == keyed(KEYS[3])
        assert not tokens.failures
        hub.requests.clear()
        assert (dataset.raw(2), len(hub.requests)) == (keyed(KEYS[2]), 1)
