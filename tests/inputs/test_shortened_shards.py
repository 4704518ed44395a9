"""Shards whose bytes are all valid, and that are known to have lost records."""

import gzip
import json
import uuid
import warnings
from functools import partial

import fsspec
import pytest

import tfd
from tests.support import frame, keyed
from tests.support.tar import END, members
from tfd import wds
from tfd.cli import main
from tfd.wds.tariterators import tar_file_expander, url_opener

pytestmark = pytest.mark.filterwarnings("error::tfd.DataWarning")

KEY = {"key": tfd.FixedLenFeature((), "string")}
RECORD_READERS = [
    tfd.Dataset,
    partial(tfd.Dataset, key=None),
    tfd.TFRecordRandomAccess,
    tfd.read_records,
    partial(tfd.read_tfrecords, features=KEY, batch_size=1),
]


@pytest.fixture(params=["local", "remote"])
def root(request, tmp_path):
    return str(tmp_path / "d") if request.param == "local" else f"memory://{uuid.uuid4().hex}"


def put(path, content):
    with fsspec.open(path, "wb") as file:
        file.write(content)
    return path


def records(keys):
    return b"".join(frame(keyed(key)) for key in keys)


def indexed(root):
    paths = [put(f"{root}/t-{i}-of-3.tfrecord", records(keys)) for i, keys in enumerate(["ab", "cd", "ef"])]
    assert len(tfd.Dataset(root)) == 6
    return paths


def assert_refused(root):
    for read in RECORD_READERS:
        with pytest.raises(
            tfd.CorruptDataError, match=r't-1-of-3.tfrecord: the file is empty.*on_corrupt="skip"'
        ):
            list(read(root))


def test_an_emptied_shard_is_refused_until_it_is_restored(root, capsys):
    paths = indexed(root)
    put(paths[1], b"")
    assert_refused(root)
    for inputs in (paths, paths[1:], paths[1]):
        with pytest.raises(tfd.CorruptDataError, match="had records"):
            tfd.Dataset(inputs)
    assert main(["prebuild", root]) == main(["cat", root]) == main(["verify", root]) == 1
    assert len(tfd.Dataset(paths[::2])) == 4
    put(paths[1], records("cd"))
    assert len(tfd.Dataset(root)) == 6


def test_skipping_and_info_do_not_make_an_emptied_shard_acceptable(root, capsys):
    put(indexed(root)[1], b"")
    for _ in range(2):
        assert main(["info", root]) == 0
        out, err = capsys.readouterr()
        assert "Records:     4" in out and "had records" in err
    for read in RECORD_READERS:
        with pytest.warns(tfd.DataWarning, match="t-1-of-3.tfrecord has lost"):
            reader = read(root, on_corrupt="skip")
            assert len(list(reader)) == 4 and reader.skipped
    assert_refused(root)
    assert not tfd.verify(root)
    assert main(["prebuild", root, "--force"]) == 0
    assert [len(list(read(root))) for read in RECORD_READERS] == [4] * len(RECORD_READERS)


def test_a_tfds_split_must_have_the_records_that_its_metadata_lists(root):
    info = {"name": "d", "splits": [{"name": "train", "shardLengths": ["2", "2"]}]}
    put(f"{root}/dataset_info.json", json.dumps(info).encode())
    paths = [
        put(f"{root}/d-train.tfrecord-0000{n}-of-00002", records(keys)) for n, keys in enumerate(["ab", "c"])
    ]
    with pytest.raises(tfd.CorruptDataError, match="00001-of-00002: it has 1 of the 2 records"):
        tfd.Dataset(root)
    assert len(tfd.Dataset(root, on_corrupt="skip")) == 3 and len(tfd.Dataset(paths[1])) == 1
    put(paths[1], records("cd"))
    assert len(tfd.Dataset(root)) == 4


def test_a_new_set_may_have_an_empty_shard(root):
    for path, keys in zip(indexed(root), ["x", "y", ""], strict=True):
        put(path, records(keys))
    for _ in range(2):
        assert [len(list(read(root))) for read in RECORD_READERS] == [2] * len(RECORD_READERS)


def test_refresh_keeps_the_old_version_when_a_shard_is_emptied(root):
    paths = indexed(root)
    reader = tfd.TFRecordRandomAccess(root)
    put(paths[1], b"")
    with pytest.raises(tfd.CorruptDataError, match="had records"):
        reader.refresh()
    assert len(reader) == 6


def archives(root, ends, compress=bytes):
    return [
        put(f"{root}/s-{i}.tar", compress(members(f"{i}a.txt", f"{i}b.txt") + end))
        for i, end in enumerate(ends)
    ]


def streamed(paths, **options):
    return list(wds.WebDataset(paths, shardshuffle=False, **options))


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("cut", [0, 2])
def test_an_archive_cut_between_members_is_refused_beside_whole_ones(root, cut, compress, capsys):
    paths = archives(root, [b"" if i == cut else END for i in range(3)], compress)
    message = f"s-{cut}.tar.*truncated: it lacks the end-of-archive blocks"
    for read in (tfd.Dataset, tfd.Dataset, tfd.TarRandomAccess, tfd.prebuild):
        with pytest.raises(tfd.CorruptDataError, match=message):
            read(root)
    with pytest.warns(tfd.DataWarning, match=message) as warned:
        assert len(tfd.Dataset(root, on_corrupt="skip")) == 6
    assert len(warned) == 1
    assert [main([command, root]) for command in ("info", "cat", "keys", "verify")] == [0, 1, 1, 1]
    assert main(["cat", root, "--on-corrupt", "skip"]) == 0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A stream cannot tell before it has seen a whole archive.
        assert [problem.path for problem in tfd.verify(root).problems] == [paths[cut]]
        assert len(streamed(paths, handler=wds.ignore_and_continue)) == 6
        stages = tar_file_expander(url_opener({"url": path} for path in paths))
        for read in (partial(streamed, paths), partial(list, stages)):
            with pytest.raises(tfd.CorruptDataError, match=message):
                read()


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("cut", range(3))
def test_a_rank_that_reads_only_a_cut_archive_refuses_it(root, cut, compress, monkeypatch):
    paths = archives(root, [b"" if i == cut else END for i in range(3)], compress)
    monkeypatch.setenv("WORLD_SIZE", "3")
    monkeypatch.setenv("RANK", str(cut))
    stages = tar_file_expander(url_opener([{"url": paths[cut]}]))
    for read in (partial(streamed, paths, nodesplitter=wds.split_by_node), partial(list, stages)):
        with pytest.raises(tfd.CorruptDataError, match=f"s-{cut}.tar.*truncated: it lacks"):
            read()


def test_a_stream_does_not_judge_an_archive_by_another_set(root):
    paths = archives(root, [b"", b""])
    put(f"{root}/other-1.tar", members("a.txt") + END)
    with pytest.warns(tfd.DataWarning, match="may be truncated"):
        assert len(streamed(paths[:1])) == 2


def test_an_archive_of_no_bytes_is_refused_beside_whole_ones(root):
    put(archives(root, [END, END])[1], b"")
    with pytest.raises(tfd.CorruptDataError, match="s-1.tar: the file is empty"):
        tfd.Dataset(root)


def test_a_writer_may_add_no_end_blocks_at_all(root):
    archives(f"{root}/a", [b"", b""])
    archives(f"{root}/b", [END])
    with pytest.warns(tfd.DataWarning, match="may be truncated"):
        assert len(tfd.Dataset([f"{root}/a", f"{root}/b"])) == 6


def test_resharding_does_not_hide_a_loss(root, tmp_path):
    put(indexed(f"{root}/a")[1], b"")
    archives(f"{root}/b", [b"", END])
    for folder, message in (("a", "had records"), ("b", "end-of-archive")):
        with pytest.raises(tfd.CorruptDataError, match=f"{message}.*leave it out"):
            tfd.convert(f"{root}/{folder}", tmp_path / "out", shards=2)
    assert not list(tmp_path.glob("out/*"))
