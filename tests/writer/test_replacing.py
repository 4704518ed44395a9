"""Data is replaced or deleted only by a writer that finished on purpose, and holds what its user meant."""

import errno
import fcntl
import gc
import gzip
import os
import re
import tempfile

import fsspec
import pytest

import tfd
from tests.support import frame, keyed, write_keyed
from tests.support.convert import tar_bytes, write_tar
from tests.support.servers import Server
from tfd import wds
from tfd._storage.local import local
from tfd._storage.remote.stores import FsspecStore
from tfd._tools.convert.mark import read_mark
from tfd.cli import main

WRITERS = {
    "file": lambda folder: tfd.TFRecordWriter(f"{folder}/a.tfrecord"),
    "gzip": lambda folder: tfd.io.TFRecordWriter(f"{folder}/a.tfrecord.gz", "GZIP"),
    "shards": lambda folder: tfd.ShardedWriter(f"{folder}/a", max_records=2, index=False),
    "tar": lambda folder: wds.TarWriter(f"{folder}/a.tar"),
    "tars": lambda folder: wds.ShardWriter(f"{folder}/a-%d.tar.gz", maxcount=2),
}
every_writer = pytest.mark.parametrize("start", WRITERS.values(), ids=WRITERS)


@pytest.fixture(params=["", "memory:/"], ids=["local", "remote"])
def folder(request, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "data").mkdir()
    return f"{request.param}{tmp_path}/data"


def fill(writer, keys):
    for key in keys:
        writer.write({"__key__": key, "txt": key * 3})
    return writer


def files(folder, hidden=False):
    fs, path = fsspec.url_to_fs(folder)
    names = [name for name in fs.find(path) if ("/." in name[len(path) :]) == hidden]
    return {name[len(path) + 1 :]: fs.cat(name) for name in names}


def keys_in(contents):
    data = b"".join(gzip.decompress(part) if part[:2] == b"\x1f\x8b" else part for part in contents)
    return "".join(re.findall(r"([A-Z])\1\1", data.decode("latin-1")))


def kept(message):
    """Return the keys in the file or folder that a message names."""
    fs, path = fsspec.url_to_fs(re.search(r"kept in (\S+)[,.](?: |$)", message)[1])
    return keys_in(map(fs.cat, fs.find(path)))


@every_writer
@pytest.mark.parametrize("keys", ["X", "XYZ", "RSTUVWXYZ"])
def test_a_finished_run_replaces_all_of_the_older_one(folder, start, keys):
    fill(start(folder), "ABCDE").close()
    fill(start(folder), keys).close()
    assert keys_in(files(folder).values()) == keys and not files(folder, hidden=True)


@every_writer
def test_an_exception_leaves_the_older_run(folder, start):
    fill(start(folder), "ABCDE").close()
    before = files(folder)
    with pytest.raises(KeyError), start(folder) as writer:
        fill(writer, "XYZ")
        raise KeyError
    assert files(folder) == before and not files(folder, hidden=True)


@every_writer
def test_an_unclosed_writer_replaces_nothing_and_says_where_its_data_is(folder, start, capsys):
    fill(start(folder), "ABCDE").close()
    before = files(folder)
    fill(start(folder), "XYZ")
    gc.collect()
    (line,) = capsys.readouterr().err.splitlines()
    assert files(folder) == before and kept(line) == "XYZ"


@pytest.mark.parametrize(
    "start", [WRITERS["tars"], lambda folder: tfd.TFRecordWriter(f"{folder}/a-00000-of-00001.tfrecord")]
)
def test_an_unclosed_writer_publishes_no_part_of_a_numbered_set(folder, start, capsys):
    fill(start(folder), "X")
    gc.collect()
    assert not files(folder) and kept(capsys.readouterr().err) == "X"


def test_an_unclosed_upload_and_an_unclosed_command_replace_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    fill(wds.TarWriter(f"pipe:cat > /dev/null && touch '{tmp_path}/published'"), "X")
    assert "cancelled" in capsys.readouterr().err and not os.listdir(tmp_path)
    fsspec.filesystem("memory").pipe(f"{tmp_path}/a", b"old")
    wds.gopen(f"memory:/{tmp_path}/a", "wb").write(b"XXX")
    gc.collect()
    assert files(f"memory:/{tmp_path}") == {"a": b"old"} and kept(capsys.readouterr().err) == "X"


@every_writer
def test_no_records_never_replace_some(folder, start):
    start(folder).close()
    start(folder).close()
    fill(start(folder), "ABC").close()
    before = files(folder)
    with pytest.raises(tfd.InputError, match="got no records.*delete it first.$"):
        start(folder).close()
    assert files(folder) == before and not files(folder, hidden=True)


@every_writer
@pytest.mark.parametrize("older", ["", "ABCDE"])
def test_the_second_of_two_open_writers_fails_and_keeps_its_data(folder, start, older):
    if older:
        fill(start(folder), older).close()
    first, second = fill(start(folder), "UV"), fill(start(folder), "XY")
    first.close()
    with pytest.raises(tfd.InputError, match="another writer.*own name or prefix") as caught:
        second.close()
    assert keys_in(files(folder).values()) == "UV" and kept(str(caught.value)) == "XY"


@every_writer
def test_two_open_writers_may_write_the_same_bytes(folder, start):
    for writer in [fill(start(folder), "XY") for _ in range(2)]:
        writer.close()
    assert keys_in(files(folder).values()) == "XY" and not files(folder, hidden=True)


def test_one_writer_at_a_time_publishes_to_a_bucket(tmp_path, monkeypatch):
    folder, move = f"memory:/{tmp_path}", FsspecStore.move
    fsspec.filesystem("memory").pipe(f"{tmp_path}/.a.publishing.tfd-tmp", b"")  # As a kill leaves it.
    first, second = (fill(WRITERS["shards"](folder), keys) for keys in ("UVW", "X"))

    def meanwhile(store, source, target):
        if target.name.startswith("a-00000-of-00002"):
            with pytest.raises(tfd.InputError, match="another writer"):
                second.close()
        move(store, source, target)

    monkeypatch.setattr(FsspecStore, "move", meanwhile)
    first.close()
    assert (keys_in(files(folder).values()), keys_in(files(folder, hidden=True).values())) == ("UVW", "X")


def test_a_web_server_keeps_an_older_run_that_cannot_be_replaced_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with Server(writable=True) as server:
        pattern, fs = server.url("a-%d.tar.gz"), fsspec.filesystem("http")
        for keys in ("ABC", "XYZ"):
            fill(wds.ShardWriter(pattern, 2, fs=fs), keys).close()
        with pytest.raises(tfd.InputError, match="a-1.tar.gz is from an earlier") as caught:
            fill(wds.ShardWriter(pattern, 2, fs=fs), "Q").close()
        assert (keys_in(server.files.values()), kept(str(caught.value))) == ("XYZ", "Q")
        fill(WRITERS["shards"](server.url("e")), "A").close()
        with pytest.raises(tfd.InputError, match="got no records"):
            WRITERS["shards"](server.url("e")).close()


def test_post_gets_the_shards_of_a_second_run_once_they_are_in_place(tmp_path):
    posted = []
    for keys in ("ABC", "XY"):
        with wds.ShardWriter(
            tmp_path / "%d.tar", 1, post=lambda n: posted.append(tfd.Dataset(n)[0])
        ) as writer:
            fill(writer, keys)
    assert [sample["__key__"] for sample in posted] == list("ABCXY")


@pytest.mark.parametrize("root", ["", "memory:/"])
def test_a_start_does_not_mix_a_run_with_a_longer_one(tmp_path, root):
    def writer(start, keys):
        return fill(wds.ShardWriter(f"{root}{tmp_path}/%d.tar", 1, start_shard=start), keys)

    def stored():
        shards = wds.WebDataset(f"{root}{tmp_path}/{{0..3}}.tar", shardshuffle=False)
        return "".join(sample["__key__"] for sample in shards)

    for runs in ([(0, "AB"), (2, "CD"), (0, "EF"), (2, "GH"), (0, "IJ")], [(None, "ABCD")]):
        for start, keys in runs:
            writer(start, keys).close()
    for start, keys in ((0, "XY"), (1, "X"), (0, "X")):
        with pytest.raises(tfd.InputError, match="[12].tar follows this run's last shard.* is kept in"):
            writer(start, keys).close()
    assert stored() == "ABCD"
    for each in [writer(0, "WX"), writer(2, "YZ")]:
        each.close()
    assert stored() == "WXYZ"


def test_writers_that_share_a_pattern_replace_only_their_own_shards(tmp_path):
    def run(start, keys):
        fill(wds.ShardWriter(tmp_path / "%d.tar", 1, start_shard=start), keys).close()

    for start, keys in ((0, "AB"), (2, "CD"), (5, "E"), (0, "XY")):
        run(start, keys)
    with pytest.raises(tfd.InputError, match="5.tar is from another run"):
        run(4, "QR")
    with pytest.raises(tfd.InputError, match="0.tar is from another run"):
        wds.ShardWriter(tmp_path / "%d.tar", opener=lambda name: open(name, "wb"))  # noqa: SIM115
    assert keys_in(files(str(tmp_path)).values()) == "XYCDQE"


@pytest.mark.parametrize("refusal", [None, errno.ENOTSUP])
def test_sync_uses_the_full_sync_of_macos(tmp_path, monkeypatch, refusal):
    calls = []

    def full_sync(descriptor, command):
        calls.append(command)
        if refusal:
            raise OSError(refusal, "refused")

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", full_sync)
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append("fsync"))
    write_tar(tmp_path / "a.tar", {"a.txt": b"a"})
    for step in (
        lambda: tfd.TFRecordWriter(tmp_path / "b", sync=True).close(),
        lambda: tfd.TFRecordWriter(tmp_path / "c", sync=True, atomic=False).close(),
        lambda: tfd.ShardedWriter(tmp_path / "d", sync=True, index=False).close(),
        lambda: tfd.convert(tmp_path / "a.tar", delete=True),
    ):
        calls.clear()
        step()
        assert calls and calls == ([51, "fsync"] if refusal else [51]) * calls.count(51)


@pytest.mark.parametrize("is_tfds", [True, False])
def test_convert_does_not_merge_splits_and_delete_them(tmp_path, is_tfds, capsys):
    (folder := tmp_path / "in").mkdir()
    name = "d-{}.tfrecord-00000-of-00001" if is_tfds else "{}-00000-of-00001.tfrecord"
    shards = [str(write_keyed(folder / name.format(split), [split])) for split in ("train", "test")]
    commands = [[str(folder), "--shards", "2"], [str(folder), "--shards", "2", "--shuffle", "--delete"]]
    commands.append([*shards, "--shuffle", "--delete"])
    if is_tfds:
        (folder / "dataset_info.json").write_text("{}")
        commands += [[shards[0], "--shuffle", "--delete"], [str(folder), "--compression", "gzip", "--delete"]]
    before = files(str(tmp_path))
    for command in commands:
        assert main(["convert", *command, "-o", str(tmp_path / "out")]) != 0
        assert ("TFDS directory" if is_tfds else "held-out") in capsys.readouterr().err
    assert files(str(tmp_path)) == before
    assert main(["convert", *shards, "--shuffle", "-o", str(tmp_path / "out")]) == 0


@pytest.mark.parametrize("size", [0, 1024])
def test_a_cut_download_does_not_replace_its_earlier_output(tmp_path, size):
    members = {"a.txt": b"a", "b.txt": b"b"}
    write_tar(source := tmp_path / "a.tar", members)
    tfd.convert(source)
    if size and read_mark(local(tmp_path / "a.tfrecord")) is None:
        pytest.skip("without extended attributes, the output is kept as a backup instead")
    source.write_bytes(tar_bytes(members)[:size])
    with pytest.raises(tfd.InputError, match="fewer records.*not replaced"):
        tfd.convert(source)
    assert len(list(tfd.read_records(tmp_path / "a.tfrecord"))) == 2


@pytest.mark.parametrize("delete", [False, True])
@pytest.mark.parametrize(("cut", "size"), [(0, 1024), (1, 0), (2, 1024)])
def test_a_cut_archive_among_whole_ones_gets_no_output(tmp_path, cut, size, delete):
    data = tar_bytes({"a.txt": b"a", "b.txt": b"b"})
    for n in range(3):
        (tmp_path / f"{n}.tar").write_bytes(data[:size] if n == cut else data)
    with pytest.raises(tfd.CorruptDataError, match=f"{cut}.tar.*truncated"):
        tfd.convert(tmp_path, delete=delete, workers=1)
    assert {int(path.stem) for path in tmp_path.glob("*.tfrecord")} == {0, 1, 2} - {cut}
    assert (tmp_path / f"{cut}.tar").exists()


def test_a_repair_that_saves_nothing_replaces_nothing(tmp_path):
    (tmp_path / "a.tfrecord").write_bytes(frame(keyed("a"))[:-1])
    good = write_keyed(tmp_path / "b.tfrecord", ["b"])
    with pytest.raises(tfd.InputError, match="Nothing.*intact.*not replaced"):
        tfd.repair(tmp_path / "a.tfrecord", good, overwrite=True)
    assert list(tfd.read_records(good)) == [keyed("b")]
