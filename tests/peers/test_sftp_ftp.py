"""SFTP and FTP, through fsspec's clients and real servers."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import tfd
from tests.support import keyed, remote, services
from tests.support.remote import KEYS, framed, noise, shard
from tfd._storage.locate import locate
from tfd._storage.remote import retry

fsspec = pytest.importorskip("fsspec")
pytest.importorskip("paramiko")
pytest.importorskip("pyftpdlib")

from tests.support.ftp import Ftp, Sftp  # noqa: E402


@pytest.fixture(params=[Sftp, Ftp])
def server(request, tmp_path, loopback_only):
    (tmp_path / "served").mkdir()
    with request.param(tmp_path / "served") as server:
        yield server
    fsspec.get_filesystem_class(server.protocol).clear_instance_cache()


def test_tfrecord_readers(server):
    remote.check_tfrecord_readers(server.put, "", storage_options=server.options)


def test_tar_readers(server):
    remote.check_tar_readers(server.put, "", storage_options=server.options)


def test_listings_are_current(server):
    services.check_listings(server)


def test_a_forked_child_reads_on(server):
    remote.check_fork(server.put, storage_options=server.options)


def test_a_set_replaces_an_older_one(server):
    services.check_writing(server)


def test_of_two_jobs_only_one_takes_a_name(server, tmp_path, monkeypatch):
    services.check_one_of_two_publishes(server, tmp_path, monkeypatch)


def test_readers_on_many_threads_share_one_connection(server):
    records = noise(16)
    url = server.put("a.tfrecord", framed(records))
    datasets = [tfd.Dataset(url, storage_options=server.options) for _ in range(2)]
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(lambda number: datasets[number % 2].raw(number), range(16))) == records


def test_a_lost_connection_is_made_again(server):
    dataset = tfd.Dataset(server.put("a.tfrecord", shard()), storage_options=server.options)
    server.drop_connections()
    assert dataset.raw(3) == keyed(KEYS[3])


def test_a_child_does_not_use_the_connection_of_a_given_file_system(server):
    url = server.put("a.tfrecord", shard())
    fs = fsspec.core.url_to_fs(url, **server.options)[0]
    if (pid := os.fork()) == 0:
        status = 1
        try:
            if locate(url, fs).store.fs is not fs and len(tfd.Dataset(url, fs=fs)) == len(KEYS):
                status = 0
        finally:
            os._exit(status)
    assert os.waitpid(pid, 0)[1] == 0


def test_a_wrong_password_is_a_permission_error(server):
    with pytest.raises(PermissionError, match="Access denied.*a.tfrecord"):
        tfd.Dataset(server.url("a.tfrecord"), storage_options={**server.options, "password": "wrong"})


def test_a_refusal_is_not_retried(server, monkeypatch):
    monkeypatch.setattr(retry, "sleep", lambda seconds: pytest.fail("retried"))
    folder = locate(server.put("d/a", b"a").removesuffix("/a"), options=server.options)
    with pytest.raises(OSError, match="refused|denied"):
        folder.store.remove_folder(folder)


def test_a_cache_in_front_of_the_server_is_read(server, tmp_path):
    url = "simplecache::" + server.put("a.tfrecord", shard())
    options = {"simplecache": {"cache_storage": str(tmp_path / "copies")}, server.protocol: server.options}
    assert tfd.Dataset(url, storage_options=options).raw(3) == keyed(KEYS[3])
