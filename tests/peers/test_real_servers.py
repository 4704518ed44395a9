"""Reading and writing against S3 servers that others wrote, where they are installed."""

import contextlib
import json
import re
import shutil
import socket
import subprocess
import time
import uuid
from pathlib import Path

import pytest

import tfd
from tests.support import remote, services
from tests.support.remote import framed, noise
from tests.support.s3 import KEY, SECRET
from tfd._storage.locate import locate

s3fs = pytest.importorskip("s3fs")

pytestmark = pytest.mark.slow


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


def seaweedfs(folder):
    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    user = {"name": "tests", "credentials": credentials, "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = free_ports(len(names))
    return ports[0], [
        *[
            "weed",
            "server",
            "-s3",
            f"-s3.config={folder}/s3.json",
            f"-dir={folder}",
            "-master.telemetry=false",
        ],
        *[
            "-s3.port.iceberg=0",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-volume.max=1000",
            "-master.volumeSizeLimitMB=64",
        ],
        *[f"-{name}={port}" for name, port in zip(names, ports, strict=True)],
    ]


def rclone(folder):
    (port,) = free_ports(1)
    (folder / "buckets").mkdir()
    options = [f"--addr=127.0.0.1:{port}", f"--auth-key={KEY},{SECRET}", "--config=/dev/null"]
    return port, ["rclone", "serve", "s3", f"{folder}/buckets", f"--cache-dir={folder}/cache", *options]


@pytest.fixture(scope="module", params=[seaweedfs, rclone])
def options(request, tmp_path_factory):
    """The `storage_options` of a running server."""
    folder = tmp_path_factory.mktemp("server")
    port, command = request.param(folder)
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    log = folder / "log"
    with (
        log.open("w") as output,
        subprocess.Popen(command, cwd=folder, stdout=output, stderr=output) as server,
    ):
        try:
            deadline = time.monotonic() + 90
            while True:
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield {"key": KEY, "secret": SECRET, "endpoint_url": f"http://127.0.0.1:{port}"}
        finally:
            server.kill()
            for number in re.findall(r"\.port\S*=(\d+)", " ".join(command)):
                for path in Path("/tmp").glob(f"seaweedfs-*-{number}.sock"):  # It leaves one for each port.
                    path.unlink()


class Bucket:
    def __init__(self, options):
        self.options, self.name = options, uuid.uuid4().hex
        self.fs = s3fs.S3FileSystem(**options, use_listings_cache=False)
        self.fs.call_s3("create_bucket", Bucket=self.name)

    def url(self, key=""):
        return f"s3://{self.name}/{key}"

    def put(self, key, data):
        self.fs.pipe_file(self.url(key), data)
        return self.url(key)

    def get(self, key):
        return self.fs.cat_file(self.url(key))


@pytest.fixture
def bucket(options, caplog):
    caplog.set_level("INFO", logger="tfd")
    yield Bucket(options)
    assert not [record for record in caplog.get_records("call") if "through fsspec" in record.getMessage()]


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("check", [remote.check_tfrecord_readers, remote.check_tar_readers])
def test_readers(bucket, check, suffix):
    check(bucket.put, suffix, storage_options=bucket.options)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("check", [remote.check_fork, remote.check_changed])
def test_forks_and_changes(bucket, check):
    check(bucket.put, storage_options=bucket.options)


@pytest.mark.parametrize("check", [services.check_listings, services.check_writing])
def test_listing_and_writing(bucket, check):
    check(bucket)


def test_tfds(bucket, tmp_path):
    remote.check_tfds(bucket.put, tmp_path / "robot", storage_options=bucket.options)


def test_a_listed_tar_is_not_taken_for_changed(bucket):
    bucket.put("d/a.tar", remote.archive(size=5000))
    dataset = tfd.Dataset(bucket.url("d"), storage_options=bucket.options)
    assert [sample["__key__"] for sample in dataset] == remote.KEYS


@pytest.mark.filterwarnings("ignore:In each epoch this shuffle")
def test_an_epoch_of_many_requests(bucket):
    records = noise(600, 20_000)
    dataset = tfd.Dataset(
        bucket.put("a.tfrecord", framed(records)), remote.SPEC, storage_options=bucket.options
    )
    loader = tfd.Loader(dataset[::2], 100, buffer_bytes=0)
    assert sorted(remote.keys_of(loader)) == [f"k{n:03d}" for n in range(0, 600, 2)]
    assert list(tfd.read_records(bucket.url("a.tfrecord"), storage_options=bucket.options)) == records


@pytest.mark.parametrize("key", ["a", "a b+c%20é#[1]=&~.tfrecord"])
def test_signatures_are_checked_and_right(bucket, key):
    url = bucket.put(key, b"abcdef")
    with locate(url, options=bucket.options).open() as file:
        assert [file.read_at(*part) for part in [(1, 3), (4, 9), (6, 1)]] == [b"bcd", b"ef", b""]
    with pytest.raises(PermissionError):
        locate(url, options={**bucket.options, "secret": "wrong"}).stat()
