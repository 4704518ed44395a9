"""Archives that read as other samples than their maker meant, and what is said of them."""

import gzip
import json
import random
import re
import warnings

import pytest

import tfd
from tests.support.tar import END, member, members, sample
from tfd import wds
from tfd._formats.tar.archive import Archive
from tfd._storage.local import local
from tfd.cli import main

pytestmark = pytest.mark.filterwarnings("error::tfd.DataWarning")


def store(folder, data):
    (folder / "a.tar").write_bytes(data)
    return str(folder / "a.tar")


def one_warning(match, call):
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", tfd.DataWarning)
        result = call()
    assert [match in str(each.message) for each in warned if each.category is tfd.DataWarning] == [True]
    return result


def streamed(path):
    return list(wds.WebDataset(path, shardshuffle=False))


@pytest.mark.parametrize("names", ["0.a 0.b 1.a", "0.a 1.a 2.a 0.b"])
def test_skipping_drops_a_sample_that_the_file_ends_in(tmp_path, names):
    path = store(tmp_path, members(*names.split()))
    dataset = one_warning("truncated inside a sample", lambda: tfd.Dataset(path, on_corrupt="skip"))
    assert list(dataset) == [sample("0", "a", "b")] and dataset.skipped
    damage = []
    assert [key for key, _ in Archive(local(path), "last_dot", damage.append).samples()] == ["0"]
    assert len(damage) == 1
    assert tfd.repair(path, tmp_path / "b.tar").records == 1


def test_skipping_keeps_a_last_sample_that_looks_whole(tmp_path):
    path = store(tmp_path, members("0.a", "0.b", "1.a", "1.b"))
    assert len(one_warning("end-of-archive", lambda: tfd.Dataset(path, on_corrupt="skip"))) == 2


@pytest.mark.parametrize("reader", [tfd.Dataset, tfd.TarRandomAccess])
def test_an_archive_of_no_bytes_is_a_warning(tmp_path, reader):
    assert len(one_warning("a.tar is empty", lambda: reader(store(tmp_path, b"")))) == 0
    assert len(reader(store(tmp_path, END))) == 0


@pytest.mark.parametrize(("keys", "joined"), [("22.05 22.06", 1), ("j.doe j.roe k.poe", 2)])
def test_samples_that_the_first_dot_joins(tmp_path, keys, joined):
    path = store(tmp_path, members(*(f"{key}.{x}" for key in keys.split() for x in ("png", "json"))) + END)
    assert len(one_warning('key_rule="last_dot"', lambda: tfd.Dataset(path))) == joined
    assert len(tfd.Dataset(path, key_rule="last_dot")) == len(keys.split())


@pytest.mark.parametrize(
    "names",
    [
        "a.jpg a.seg.png b.jpg b.depth.png",
        "a.left.png a.left.json a.right.png a.right.json",
        "a.0.png a.0.json a.1.png a.1.json b.0.png b.0.json",
        "a.cls a.0.png a.0.json a.1.png a.1.json",
        "a.0.png a.1.png b.5.png b.6.png",
        "a.nii.gz b.nii.gz c.json.gz",
        "a.left.png a.left.json b.left.png b.left.json",
        "a.JPG b.JPG",
    ],
)
def test_fields_with_dots_are_no_warning(tmp_path, names):
    dataset = tfd.Dataset(store(tmp_path, members(*names.split()) + END))
    assert len(dataset) == len({name[0] for name in names.split()})


@pytest.mark.parametrize("fields", [["flac", "json"], ["flac"]])
@pytest.mark.parametrize("keys", ["x_sp0.9", "x_sp0.9 y_sp0.9", "x x_sp0.9 x_sp1.1", "1700.25 1701.5"])
def test_a_number_in_a_key_that_the_first_dot_cuts(tmp_path, keys, fields):
    path = store(tmp_path, members(*(f"{key}.{x}" for key in keys.split() for x in fields)) + END)
    one_warning('key_rule="last_dot"', lambda: tfd.Dataset(path))
    assert all("flac" in each for each in tfd.Dataset(path, key_rule="last_dot"))


def test_words_in_keys_that_the_first_dot_cuts(tmp_path):
    path = store(tmp_path, members("j.doe.png", "j.doe.json", "k.poe.png", "k.poe.json") + END)
    one_warning('key_rule="last_dot"', lambda: tfd.Dataset(path))


def test_info_gives_both_counts_where_the_key_rules_differ(tmp_path, capsys):
    path = store(tmp_path, members("k.0.jpg", "k.1.jpg", "k.json") + END)
    assert main(["info", path]) == 0
    assert re.search(r"3 records by last_dot.*\n +1 by first_dot", capsys.readouterr().out)
    assert main(["info", path, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["records_by_key_rule"] == {"last_dot": 3, "first_dot": 1}
    assert main(["info", store(tmp_path, members("k.jpg", "k.json") + END)]) == 0
    assert "first_dot" not in capsys.readouterr().out


def test_more_zeros_than_pad_an_archive_are_a_warning(tmp_path):
    assert len(tfd.Dataset(store(tmp_path, members("0.a") + END + members("1.a") + END))) == 2
    path = store(tmp_path, members("0.a") + bytes(1 << 16))
    assert len(one_warning("zeros at offset 1024", lambda: tfd.Dataset(path))) == 1


@pytest.mark.parametrize("count", [2, 1500])
def test_a_stream_warns_of_members_that_are_not_adjacent(tmp_path, count):
    path = store(tmp_path, members(*(f"{key}.{field}" for field in "ab" for key in range(count))) + END)
    assert len(one_warning("--sort=name", lambda: streamed([path, path]))) == 4 * count


@pytest.mark.parametrize("joint", [members("0.a"), END + members("0.b")], ids=["repeat", "next archive"])
def test_a_stream_does_not_warn_of_a_key_that_is_only_repeated(tmp_path, joint):
    assert len(streamed(store(tmp_path, members("0.a", "1.a") + joint + END))) == 3


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("folder", ["", "long/" * 17])
def test_a_cut_member_is_named(tmp_path, compress, folder):
    noise = random.Random(0).randbytes(600_000)
    data = compress(member("first.bin", noise) + member(folder + "second.bin", noise))
    path = store(tmp_path, data[:-5000])
    for read in (tfd.Dataset, streamed):
        with pytest.raises(tfd.CorruptDataError, match="inside the member '[^']*second.bin'"):
            read(path)


def write_shards(pattern, count, **options):
    with wds.ShardWriter(pattern, maxcount=1, **options) as writer:
        for key in range(count):
            writer.write({"__key__": str(key), "txt": "x"})
    writer.close()
    return writer.total


def test_writers_that_share_a_pattern_do_not_warn(tmp_path):
    write_shards(tmp_path / "s-%d.tar", 2, start_shard=2)
    write_shards(tmp_path / "s-%d.tar", 2)
    assert len(list(tmp_path.iterdir())) == 4


def test_skipping_does_not_reuse_an_index_that_kept_a_cut_sample(tmp_path):
    path = store(tmp_path, members("0.a", "0.b", "1.a"))
    assert len(one_warning("end-of-archive", lambda: tfd.Dataset(path))) == 2
    assert len(one_warning("inside a sample", lambda: tfd.Dataset(path, on_corrupt="skip"))) == 1
