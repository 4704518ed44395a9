"""Fixtures for every test, and an environment that keeps peers off the network."""

import os
import socket
from typing import NamedTuple

import pytest

from tests import support
from tests.support.s3 import s3  # noqa: F401 (a fixture)
from tfd.cli import main

# Set at import, before any test module imports a peer.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    GCSFS_NO_TELEMETRY="1",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",  # Otherwise gcsfs asks for each bucket's type, over gRPC.
    RAY_USAGE_STATS_ENABLED="0",
    TFDS_DISABLE_GCS="1",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_IMPLICIT_TOKEN="1",
    HF_HUB_DISABLE_XET="1",
    DO_NOT_TRACK="1",
    TFD_RETRY_SECONDS="0",  # A server that keeps failing gets the least number of tries.
)
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


@pytest.fixture(autouse=True)
def cache_dir(tmp_path_factory, monkeypatch):
    """A private TFD_CACHE_DIR, outside `tmp_path` so that listings of that stay clean."""
    path = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("TFD_CACHE_DIR", str(path))
    return path


@pytest.fixture
def loopback_only(monkeypatch):
    """Fails a test whose client library turns to any host but this one, before it can connect."""
    resolve, others = socket.getaddrinfo, []

    def checked(host, *arguments, **options):
        if host not in ("127.0.0.1", "localhost"):
            others.append(host)
            raise ValueError(f"{host} is not loopback")
        return resolve("127.0.0.1", *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", checked)
    yield
    assert not others


@pytest.fixture(scope="session")
def samples():
    """The folder of files from other producers.

    Root can write there in spite of its mode: pass `index_file=`, or copy the file to `tmp_path`.
    """
    if not (support.SAMPLES / "expected.json").is_file():
        pytest.skip("the sample files are not at ../shared/samples")
    return support.SAMPLES


@pytest.fixture(scope="session")
def expected(samples):
    """What the reference readers give for each sample, by its path relative to `samples`."""
    return support.load_expected()


@pytest.fixture(params=["mmap", "pread"])
def io(request):
    """Each way of reading a shard."""
    return request.param


@pytest.fixture
def log(caplog):
    """`log(verb)` gives the paths of the "scanning" or "building" lines logged since the last call."""
    caplog.set_level("DEBUG", logger="tfd")

    def take(verb):
        paths = support.logged(caplog, verb)
        caplog.clear()
        return paths

    return take


class Result(NamedTuple):
    status: int
    data: bytes
    err: str

    @property
    def lines(self):
        assert self.status == 0, self.err
        return self.data.decode().splitlines()


@pytest.fixture
def run(capsysbinary, monkeypatch, tmp_path):
    """Runs a command line in `tmp_path`."""
    monkeypatch.chdir(tmp_path)

    def run(*argv):
        try:
            status = main([str(word) for word in argv])
        except SystemExit as stop:
            status = stop.code
        out, err = capsysbinary.readouterr()
        return Result(status, out, err.decode())

    return run
