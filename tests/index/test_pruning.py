"""After `prebuild --prune`, nothing that tfd stored holds records that are gone."""

import gzip
import os
import uuid

import fsspec
import pytest

import tfd
from tests.support.tar import END, members

SECRET = "a text to forget"


@pytest.fixture(params=["local", "remote"])
def root(request, tmp_path, monkeypatch):
    monkeypatch.setenv("TFD_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "d").mkdir()
    return str(tmp_path / "d") if request.param == "local" else f"memory://{uuid.uuid4().hex}"


def write(path, texts):
    with tfd.TFRecordWriter(path) as writer:
        for text in texts:
            writer.write({"key": text, "text": text})
    return path


def holders(root):
    """The files beside the data and in the cache that have the text."""
    files = fsspec.open_files(f"{root}/**") + fsspec.open_files(os.environ["TFD_CACHE_DIR"] + "/**")
    return [file.path for file in files if SECRET.encode() in file.fs.cat_file(file.path)]


@pytest.mark.parametrize("change", ["rewritten", "removed", "resharded"])
@pytest.mark.parametrize("columns", [[], ["text"]])
def test_records_that_are_gone_leave_no_trace(root, change, columns):
    fs = fsspec.url_to_fs(root)[0]
    paths = [write(f"{root}/s-{i}.tfrecord", texts) for i, texts in enumerate([["a"], ["b", SECRET], ["c"]])]
    for inputs in (root, paths[1], paths[1:]):
        tfd.prebuild(inputs, columns=["text"])
    tfd.prebuild(root, key="text")
    assert len(holders(root)) >= 8
    if change == "rewritten":
        write(paths[1], ["b"])
    else:
        fs.rm(paths[1:2] if change == "removed" else paths)
    if change == "resharded":
        write(f"{root}/all.tfrecord", "abc")
    (result,) = tfd.prebuild(root, prune=True, columns=columns)
    assert holders(root) == [] and result.pruned
    dataset = tfd.Dataset(root, build="never" if columns else "auto")
    assert len(dataset.column("text")) == len(dataset) == 2 + (change != "removed")
    assert tfd.prebuild(root, prune=True)[0].pruned == ()


def test_a_text_overwritten_in_the_middle_of_a_shard_goes(tmp_path):
    texts = ["a" * 40_000, SECRET, "c" * 40_000]
    for number, middle in enumerate([SECRET, "x" * len(SECRET)]):
        with tfd.TFRecordWriter(tmp_path / "s.tfrecord") as writer:
            for text in (texts[0], middle, texts[2]):
                writer.write({"text": text})
        os.utime(tmp_path / "s.tfrecord", (number, number))
        tfd.prebuild(tmp_path, prune=True, columns=[] if number else ["text"])
    assert not any(SECRET.encode() in path.read_bytes() for path in tmp_path.iterdir() if path.is_file())


def test_a_column_whose_index_was_deleted_goes(tmp_path):
    dataset = tfd.Dataset(write(tmp_path / "a.tfrecord", [SECRET]))
    dataset.column("text")
    os.unlink(dataset.index_file)
    os.unlink(tmp_path / "a.tfrecord")
    write(tmp_path / "b.tfrecord", "b")
    tfd.prebuild(tmp_path, prune=True)
    assert sorted(path.name for path in tmp_path.glob("?.*")) == ["b.index", "b.tfrecord"]


def test_columns_of_data_that_is_still_there_stay(tmp_path):
    folder = tmp_path / "d"
    folder.mkdir()
    (folder / "t.tar.gz").write_bytes(gzip.compress(members("a.txt") + END))
    tfd.Dataset(folder / "t.tar.gz").column("txt")
    tfd.Dataset(write(tmp_path / "far.tfrecord", "f"), index_file=folder / "mine.idx").column("text")
    tfd.Dataset(write(folder / "val.tfrecord", "v")).column("text")
    for number in range(3):
        write(folder / f"train-{number}.tfrecord", str(number))
        if number == 1:
            tfd.Dataset(f"{folder}/train*").column("text")
    assert tfd.prebuild(f"{folder}/train*", prune=True)[0].pruned == ()
    assert len(list(folder.glob("*.column-*"))) == 4
