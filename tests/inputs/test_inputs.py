"""Which files an input names, and in what order."""

import gzip
import io
import os
import pickle
import zipfile
import zlib

import pytest

import tfd
from tests.support import keyed, varint, write_keyed, write_records, write_shards

READERS = {
    "read_records": lambda inputs: list(tfd.read_records(inputs)),
    "Dataset": lambda inputs: [ds.raw(i) for ds in [tfd.Dataset(inputs)] for i in range(len(ds))],
    "keyed": lambda inputs: [r.get_raw(k) for r in [tfd.TFRecordRandomAccess(inputs)] for k in r],
}


@pytest.fixture(params=READERS)
def read(request):
    return READERS[request.param]


def records(keys):
    return [keyed(key) for key in keys]


class PathLike:
    def __init__(self, path):
        self.path = str(path)

    def __fspath__(self):
        return self.path


@pytest.mark.parametrize("form", [str, PathLike, lambda p: p, lambda p: [p], lambda p: (str(p),)])
def test_one_file(read, tmp_path, form):
    assert read(form(write_keyed(tmp_path / "a.tfrecord", "xy"))) == records("xy")


@pytest.mark.parametrize(
    "pattern",
    ["", "/", "/*", "/s-*.tfrecord", "/s-00?.tfrecord", "/s-00[0-2].tfrecord", "/s-{000..002}.tfrecord"],
)
def test_directory_glob_and_brace_range(read, tmp_path, pattern):
    _, keys = write_shards(tmp_path)
    assert read(f"{tmp_path}{pattern}") == records(keys)
    assert read(f"{tmp_path}{pattern}") == records(keys), "again, with the index beside the data"


def test_relative_input(read, tmp_path, monkeypatch):
    _, keys = write_shards(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert read(".") == read("*.tfrecord") == records(keys)
    assert read("s-000.tfrecord") == records(keys[:4])


def test_brace_range_keeps_the_width_of_its_bounds(tmp_path):
    _, keys = write_shards(tmp_path, 12, 1, "s{}.tfrecord")
    assert list(tfd.read_records(f"{tmp_path}/s{{8..11}}.tfrecord")) == records(keys[8:])


def test_shard_notation(read, tmp_path):
    _, keys = write_shards(tmp_path, name="train-{:05d}-of-00003")
    write_keyed(tmp_path / "train-00000-of-00001", ["other"])
    assert read(f"{tmp_path}/train@3") == records(keys)


@pytest.mark.parametrize("pattern", ["train@3", "train-{00000..00002}-of-00003"])
def test_a_missing_shard_of_a_counted_set_is_an_error(read, tmp_path, pattern):
    paths, _ = write_shards(tmp_path, name="train-{:05d}-of-00003")
    paths[1].unlink()
    with pytest.raises(tfd.InputError, match="train-00001-of-00003"):
        read(f"{tmp_path}/{pattern}")


@pytest.mark.parametrize("name", ["a[1].tfrecord", "a{1..2}.tfrecord", "a@2", "a b é.tfrecord"])
def test_an_existing_file_is_never_a_pattern(read, tmp_path, name):
    write_keyed(tmp_path / "a1.tfrecord", ["decoy"])
    assert read(str(write_keyed(tmp_path / name, "x"))) == records("x")


def test_a_directory_whose_name_looks_like_a_pattern(read, tmp_path):
    _, keys = write_shards(tmp_path / "run[1]")
    assert read(str(tmp_path / "run[1]")) == records(keys)


def test_a_name_that_is_not_utf8(read, tmp_path):
    try:
        write_keyed(tmp_path / os.fsdecode(b"\xff.tfrecord"), "x")
    except OSError:
        pytest.skip("this file system refuses such names")
    assert read(tmp_path) == read(tmp_path) == records("x")


def test_a_list_keeps_its_order_except_by_key(tmp_path):
    a, b, c = (write_keyed(tmp_path / f"{name}.tfrecord", name) for name in "abc")
    inputs = [c, f"{tmp_path}/[ab].tfrecord"]
    assert READERS["read_records"](inputs) == READERS["Dataset"](inputs) == records("cab")
    assert tfd.TFRecordRandomAccess(inputs).tfrecord_files == [str(a), str(b), str(c)]
    assert READERS["Dataset"]([a, c, b]) == records("acb")
    assert READERS["Dataset"]([a, b, c]) == records("abc")


def test_format_is_told_by_content(read, tmp_path):
    assert read(write_keyed(tmp_path / "named.tar", "x")) == records("x")
    assert read(write_keyed(tmp_path / "named.tfrecord.gz", "y")) == records("y")


@pytest.mark.parametrize("pattern", ["", "/*"])
def test_other_files_are_left_out(read, tmp_path, pattern):
    _, keys = write_shards(tmp_path, name="train-{:05d}-of-00003")
    clutter = {
        "_SUCCESS": b"",
        "train-00000-of-00003.crc": b"crc\0\0\0\2\0",
        "._train.tfrecord": b"\0\5\x16\7" + bytes(60),
        ".DS_Store": b"\0\0\0\1Bud1",
        "dataset_info.json": b"{}",
        "README.md": b"# Data\n",
        "LICENSE": b"Use it as you like, at your own risk.\n",
        "old.index": pickle.dumps({}),
        "old.index.lock": b"",
        "old.tar_index": pickle.dumps({}),
        "train.tfrecord.idx": b"0 19\n",
    }
    for name, content in clutter.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "empty folder").mkdir()
    assert read(f"{tmp_path}{pattern}") == records(keys)
    reader = tfd.TFRecordRandomAccess(f"{tmp_path}{pattern}")
    assert len(reader.tfrecord_files) == 3


def test_a_file_still_being_written_is_left_out(read, tmp_path):
    write_keyed(tmp_path / "a.tfrecord", "x")
    with tfd.TFRecordWriter(tmp_path / "b.tfrecord") as writer:
        writer.write(keyed("y"))
        writer.flush()
        assert read(tmp_path) == read(f"{tmp_path}/*") == records("x")


def test_symbolic_links(read, tmp_path):
    (tmp_path / "view").mkdir()
    (tmp_path / "view" / "a.tfrecord").symlink_to(write_keyed(tmp_path / "blobs" / "0f3a", "xy"))
    assert read(tmp_path / "view") == records("xy")


@pytest.mark.parametrize("name", ["absent.tfrecord", "absent-*", "absent@2", "absent{0..1}"])
def test_an_input_that_matches_nothing_is_named(read, tmp_path, name):
    good = write_keyed(tmp_path / "a.tfrecord", "x")
    for inputs in [f"{tmp_path}/{name}", [good, f"{tmp_path}/{name}"]]:
        with pytest.raises(tfd.InputError, match="absent") as caught:
            read(inputs)
        assert isinstance(caught.value, ValueError)


def test_no_data_at_all(read, tmp_path):
    (tmp_path / "_SUCCESS").touch()
    with pytest.raises(tfd.InputError, match=tmp_path.name):
        read(tmp_path)
    with pytest.raises(tfd.InputError):
        read([])


def zipped():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("a.txt", "text")
    return buffer.getvalue()


IMPOSTORS = {
    "LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n",
    "HTML": b"<!DOCTYPE html>\n<html><body>403 Forbidden</body></html>\n",
    "Parquet": b"PAR1\x15\x04" + bytes(range(100)) + b"PAR1",
    "zip": zipped(),
}


@pytest.mark.parametrize("kind", IMPOSTORS)
def test_an_impostor_is_described(read, tmp_path_factory, kind):
    folder = tmp_path_factory.mktemp("data")  # the name of tmp_path would hold `kind`
    write_keyed(folder / "a.tfrecord", "x")
    (folder / "b.tfrecord").write_bytes(IMPOSTORS[kind])
    for inputs in [folder / "b.tfrecord", folder]:
        with pytest.raises(tfd.Error, match=f"(?i){kind}") as caught:
            read(inputs)
        assert "b.tfrecord" in str(caught.value)


@pytest.mark.parametrize("length, magic", [(35_615, b"\x1f\x8b"), (40_056, b"\x78\x9c")])
def test_a_plain_file_that_starts_like_a_compressed_one(read, tmp_path, length, magic):
    payload = keyed("x")
    size = length - len(payload) - 4
    payload += b"\x4a" + varint(size) + bytes(size)
    path = write_records(tmp_path / "a.tfrecord", [payload, keyed("y")])
    assert path.read_bytes().startswith(magic)
    assert read(path) == [payload, keyed("y")]


@pytest.mark.parametrize(
    "empty",
    [
        pytest.param(b"", id="plain"),
        pytest.param(gzip.compress(b""), id="gzip"),
        pytest.param(zlib.compress(b""), id="zlib"),
    ],
)
def test_empty_shards_among_full_ones(read, tmp_path, empty):
    write_keyed(tmp_path / "1.tfrecord", "x")
    write_keyed(tmp_path / "3.tfrecord", "y")
    for name in "024":
        (tmp_path / f"{name}.tfrecord").write_bytes(empty)
    assert read(tmp_path) == records("xy")
    assert read(tmp_path / "0.tfrecord") == []
