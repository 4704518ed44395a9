"""File systems that tfd knows only by fsspec's common interface, with the failures that gcsfs raises."""

import contextlib
import io
import pickle
import random
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

import tfd
from tests.support import remote
from tests.support.remote import KEYS, SPEC, framed, keys_of, noise, shard
from tests.support.servers import Server
from tfd._storage.locate import locate
from tfd._storage.remote import retry

fsspec = pytest.importorskip("fsspec")

DATA = random.Random(0).randbytes(1 << 20)


class HttpError(Exception):
    """As `gcsfs.retry.HttpError`."""

    def __init__(self, code, message=""):
        super().__init__(f"{message}, {code}")
        self.code = code


class Bucket(fsspec.AbstractFileSystem):
    """Holds one object. `fault(start, end)` is called for each request, and may raise."""

    protocol, cachable = ("mock", "gs"), False

    def __init__(self, data, fault=lambda start, end: None):
        super().__init__()
        self.data, self.fault, self.generation, self.asked, self.served = data, fault, 1, [], []

    def info(self, path, **options):
        if not path.endswith("a.tfrecord"):
            raise FileNotFoundError(path)
        return {"name": path, "type": "file", "size": len(self.data), "generation": self.generation}

    def cat_file(self, path, start=None, end=None, **options):
        self.asked.append((start, end))
        self.fault(start, end)
        if start >= len(self.data):
            raise HttpError(416, "The requested range cannot be satisfied.")
        self.served.append((start, end))
        return self.data[start:end]

    def read(self, offset, size):
        with locate("b/a.tfrecord", fs=self).open() as file:
            return file.read_at(offset, size)


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    monkeypatch.setattr(retry, "sleep", (taken := []).append)
    return taken


def drops_after(limit):
    def fault(start, end):
        if end - start > limit:
            raise ConnectionResetError

    return fault


def test_a_clean_read_is_one_request_and_an_empty_one_none():
    fs = Bucket(DATA)
    assert (fs.read(5, 0), fs.read(5, 900_000)) == (b"", DATA[5:900_005])
    assert fs.asked == [(5, 900_005)]
    assert (fs.read(len(DATA) - 2, 9), fs.read(len(DATA), 9)) == (DATA[-2:], b"")


def test_a_new_try_keeps_the_pieces_that_arrived():
    def every_other(start, end):
        if len(fs.asked) % 2:
            raise ConnectionResetError

    fs = Bucket(DATA, every_other)
    assert fs.read(7, 1_000_000) == DATA[7:1_000_007]
    assert len(fs.served) > retry.ATTEMPTS
    assert [start for start, _ in fs.served] == [7] + [end for _, end in fs.served[:-1]]


@pytest.mark.parametrize("size", [len(DATA), 2 * len(DATA)])
def test_pieces_stop_at_the_end_of_the_file(size):
    assert Bucket(DATA, drops_after(100_000)).read(0, size) == DATA


def test_records_come_over_a_link_that_carries_no_whole_one():
    records = noise(3, 300_000)
    fs = Bucket(framed(records), drops_after(100_000))
    assert list(tfd.read_records("b/a.tfrecord", fs=fs, on_corrupt="skip")) == records


def test_pieces_of_two_versions_are_not_joined():
    def fault(start, end):
        drops_after(300_000)(start, end)
        if start:
            fs.data, fs.generation = DATA[::-1], 2

    fs = Bucket(DATA, fault)
    with pytest.raises(tfd.StaleIndexError, match="has changed"):
        fs.read(0, len(DATA))


def test_blocks_of_two_versions_are_not_joined(monkeypatch):
    monkeypatch.setattr("tfd._storage.remote.objects._BLOCK_BYTES", 50_000)
    fs = Bucket(framed(noise()))
    records = tfd.read_records("b/a.tfrecord", fs=fs)
    assert next(records) == noise()[0]
    fs.generation = 2
    with pytest.raises(tfd.StaleIndexError, match="has changed"):
        list(records)


@pytest.mark.parametrize(
    ("error", "kind", "tries"),
    [
        (FileNotFoundError("b/a.tfrecord"), FileNotFoundError, 1),
        (OSError("Forbidden: b/a.tfrecord\nno storage.objects.get access"), PermissionError, 1),
        (HttpError(401, "Anonymous caller"), PermissionError, 1),
        (ValueError("Bucket is requester pays."), OSError, 1),
        (HttpError(429), ConnectionError, 6),
        (HttpError(503), ConnectionError, 6),
        (HttpError(503, "Forbidden City/a.tfrecord is unavailable"), ConnectionError, 6),
    ],
)
def test_failures_are_told_apart_and_pauses_grow(pauses, error, kind, tries):
    def fault(start, end):
        raise error

    fs = Bucket(DATA, fault)
    with pytest.raises(OSError, match=r"a\.tfrecord") as caught:
        fs.read(0, len(DATA))
    assert (type(caught.value), len(fs.asked), len(pauses)) == (kind, tries, tries - 1)
    assert all(0.5 <= pause / (retry.FIRST_PAUSE * 2**n) <= 1 for n, pause in enumerate(pauses))


def pack(path, members):
    """Write a zip or tar archive, by its suffix."""
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in members.items():
                archive.writestr(name, data)
    else:
        with tarfile.open(path, "w") as archive:
            for name, data in members.items():
                member = tarfile.TarInfo(name)
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))


@pytest.mark.parametrize("kind", ["zip", "tar"])
@pytest.mark.parametrize("name", ["d/s-{0..1}.tfrec", "d/*.tfrec", "d", "**/*.tfrec"])
def test_members_of_an_archive_are_read(tmp_path, monkeypatch, kind, name):
    monkeypatch.chdir(tmp_path)
    pack(tmp_path / f"k.{kind}", {"d/s-0.tfrec": shard(KEYS[:25]), "d/s-1.tfrec": shard(KEYS[25:])})
    url = f"{kind}://{name}::k.{kind}"
    dataset = pickle.loads(pickle.dumps(tfd.Dataset(url, SPEC)))
    assert keys_of([dataset.get_batch(range(0, 40, 2))]) == KEYS[::2]
    assert keys_of(tfd.read_tfrecords(url, features=SPEC)) == KEYS


@pytest.mark.parametrize("name", ["a.tfrec", "*.tfrec", ""])
def test_a_replaced_archive_is_indexed_again(tmp_path, name):
    for keys in (KEYS, KEYS[::-1]):
        pack(tmp_path / "k.tar", {"a.tfrec": shard(keys)})
        assert tfd.TFRecordRandomAccess(f"tar://{name}::{tmp_path}/k.tar").get_keys() == keys


def test_an_archive_on_a_server_keeps_its_signature_out_of_names(tmp_path):
    pack(tmp_path / "k.zip", {"a.tfrec": shard()})
    with Server() as server:
        server.add("k.zip", (tmp_path / "k.zip").read_bytes())
        url = f"zip://a.tfrec::{server.url('k.zip')}?sig=hunter2"
        assert len(tfd.Dataset(url)) == len(KEYS)
        assert locate(url).text == f"zip::{server.url('k.zip')}!/a.tfrec"


def test_a_missing_archive_or_member_is_named(tmp_path):
    pack(tmp_path / "k.zip", {"a.tfrec": shard()})
    for member, archive, missing in [("a.tfrec", "x.zip", "x.zip"), ("b.tfrec", "k.zip", "b.tfrec")]:
        with pytest.raises(FileNotFoundError, match=missing):
            tfd.Dataset(f"zip://{member}::{tmp_path / archive}")


@pytest.mark.parametrize("host", ["", "localhost"])
@pytest.mark.parametrize("folder", ["a b", "a%20b"])
@pytest.mark.parametrize("name", ["s-0.tfrecord", "*.tfrecord"])
def test_a_file_url_may_have_a_host_and_escapes(tmp_path, host, folder, name):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "s-0.tfrecord").write_bytes(shard())
    assert len(tfd.Dataset(f"file://{host}{tmp_path}/a%20b/{name}")) == len(KEYS)


@pytest.mark.parametrize("name", ["d/", "d/*.tfrecord"])
def test_a_page_may_link_to_files_with_a_leading_dot(name):
    links = ["./", "../", "./a.tfrecord", "./b.tfrecord", "b.tfrecord", "./.c.tfrecord"]
    with Server() as server:
        server.add("d/", "".join(f'<a href="{link}">x</a>' for link in links).encode())
        server.add("d/a.tfrecord", shard(KEYS[:25]))
        server.add("d/b.tfrecord", shard(KEYS[25:]))
        assert keys_of(tfd.read_tfrecords(server.url(name), features=SPEC)) == KEYS


@pytest.mark.parametrize("status", [400, 403, 404, 503])
def test_only_a_refusal_makes_an_optional_file_absent(monkeypatch, status):
    def fault(start, end):
        raise HttpError(status)

    monkeypatch.setenv("TFD_RETRY_SECONDS", "0")
    location = locate("b/a.tfrecord", fs=Bucket(DATA, fault))
    found = None
    outcome = pytest.raises(ConnectionError) if status == 503 else contextlib.nullcontext()
    with outcome, location.optional(), location.open() as file:
        found = file.read_at(0, 5)
    assert found is None


def test_threads_do_not_read_what_a_cache_is_still_downloading(tmp_path):
    records = noise(64, 100_000)
    with Server() as server:
        server.add("a.tfrecord", framed(records))
        options = {"simplecache": {"cache_storage": str(tmp_path)}}
        location = locate(f"simplecache::{server.url('a.tfrecord')}", options=options)
        with ThreadPoolExecutor(16) as pool:
            tails = list(pool.map(lambda _: location.open().read_at(6_000_000, 9), range(16)))
    assert tails == [framed(records)[6_000_000:][:9]] * 16


@pytest.mark.parametrize("start", ["memory://", "simplecache::memory://", "dir::memory://"])
def test_a_folder_of_tars_whose_listing_spells_versions_differently(start, tmp_path):
    memory = fsspec.filesystem("memory")
    for number in range(2):
        memory.pipe(f"/{tmp_path.name}/d/{number}.tar", remote.archive(KEYS[20 * number :][:20]))
    if start.startswith("dir"):
        dataset = tfd.Dataset("d", fs=fsspec.filesystem("dir", path=f"/{tmp_path.name}", fs=memory))
    else:
        dataset = tfd.Dataset(f"{start}{tmp_path.name}/d")
    assert [sample["__key__"] for sample in dataset] == KEYS
    memory.rm(f"/{tmp_path.name}", recursive=True)
