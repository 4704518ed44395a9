"""TarRandomAccess, and Dataset on tar archives."""

import os
import warnings
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

import tfd
from tests.support import write_keyed
from tests.support.tar import (
    END,
    by_key,
    by_position,
    content,
    hardlink,
    header,
    member,
    members,
    record,
    sample,
    store,
    symlink,
    write_tar,
    write_tars,
)
from tfd import Dataset, TarRandomAccess

pytestmark = pytest.mark.filterwarnings("error::tfd.DataWarning")


@pytest.fixture(params=[".tar", ".tar.gz"])
def suffix(request):
    return request.param


@pytest.fixture(params=[by_key, by_position])
def read(request):
    return request.param


# By key


def test_lookups(tmp_path, io, suffix):
    paths, keys = write_tars(tmp_path, suffix=suffix)
    with TarRandomAccess(paths[::-1], io=io) as reader:
        assert reader.tar_files == list(map(str, paths))
        assert len(reader) == len(keys)
        assert reader.get_keys() == list(reader) == list(reader.keys()) == keys
        for key in keys:
            assert key in reader and reader.contains_key(key)
            assert reader[key] == reader.get_record(key) == record(key, "jpg", "cls")
            assert list(reader[key]) == ["jpg", "cls"]
            assert reader.get_feature(key, "cls") == content(f"{key}.cls")
            assert reader.get_feature_list(key, "jpg") == [content(f"{key}.jpg")]
        assert type(reader.get_feature(keys[0], "jpg")) is type(reader[keys[0]]["jpg"]) is bytes
        assert reader.get_stats() == {
            "total_records": 12,
            "total_files": 3,
            "records_per_file": {path.name: 4 for path in paths},
            "index_file": reader.index_file,
        }
    assert reader[keys[0]] == record(keys[0], "jpg", "cls")


def test_what_is_absent(tmp_path):
    reader = TarRandomAccess(write_tar(tmp_path / "a.tar", "ab.jpg", "c.png"))
    for key in ["", "a", "ab.jpg", "abc", "AB"]:
        assert key not in reader and key not in reader.index
        assert (
            reader.get_record(key)
            is reader.get_feature(key, "jpg")
            is reader.get_feature_list(key, "jpg")
            is None
        )
        with pytest.raises(KeyError):
            reader[key]
    for field in ["", "png", "jp", "pg", "jpgx", ".jpg", "JPG"]:
        assert reader.get_feature("ab", field) is reader.get_feature_list("ab", field) is None


def test_an_empty_member_is_a_value(tmp_path, io, suffix):
    reader = TarRandomAccess(store(tmp_path / f"a{suffix}", member("a.txt") + END), io=io)
    assert (reader["a"], reader.get_feature_list("a", "txt")) == ({"txt": b""}, [b""])


def test_kinds_of_key(tmp_path):
    reader = TarRandomAccess(write_tar(tmp_path / "a.tar", "7.txt", "caf\udce9.t\udcfft"))
    assert reader[7] == reader["7"] == reader[b"7"] == reader[np.int64(7)] == record("7", "txt")
    assert reader[b"caf\xe9"] == reader[reader.get_keys()[1]] == record("caf\udce9", "t\udcfft")
    assert reader.get_feature("caf\udce9", "t\udcfft") == content("caf\udce9.t\udcfft")


def test_index_entries(tmp_path):
    path = write_tar(tmp_path / "a.tar", "./d/a.jpg", "./d/a.json", size=600)
    assert dict(TarRandomAccess(path).index) == {
        "d/a": {
            "jpg": {"file": str(path), "member_name": "./d/a.jpg", "data_offset": 512, "size": 600},
            "json": {"file": str(path), "member_name": "./d/a.json", "data_offset": 2048, "size": 600},
        }
    }


def test_a_sample_of_many_fields(tmp_path, read):
    fields = [f"f{number}" for number in range(700)]
    path = write_tar(tmp_path / "a.tar", *(f"a.{field}" for field in fields), "b.f0")
    assert read(path) == [sample("a", *fields), sample("b", "f0")]


def test_offsets_and_sizes_beyond_8_gib(tmp_path, io):
    size, path = 2**33 + 512, tmp_path / "a.tar"
    with open(path, "wb") as file:
        file.write(header("big.bin", b"\x80" + size.to_bytes(11, "big")))
        file.seek(size, os.SEEK_CUR)
        file.write(members("after.txt") + END)
    reader = TarRandomAccess(path, io=io)
    assert reader.index["big"]["bin"]["size"] == size
    assert reader["after"] == record("after", "txt")
    path.unlink()


# By position


def test_positions(tmp_path, io, suffix):
    paths, keys = write_tars(tmp_path, suffix=suffix)
    keys = keys[8:] + keys[:8]
    samples = [sample(key, "jpg", "cls") for key in keys]
    dataset = Dataset([paths[2], paths[0], paths[1]], io=io)
    assert [dataset[i] for i in range(-12, 12)] == samples * 2
    assert list(dataset) == samples
    assert dataset[np.int64(5)] == samples[5]
    assert [dataset.key(i) for i in range(len(dataset))] == keys
    found = dataset.positions(keys[::-1])
    assert (found.dtype, found.tolist()) == (np.int64, list(range(12))[::-1])
    view = dataset[10:1:-3]
    assert [view[i] for i in range(len(view))] == samples[10:1:-3]
    assert (view.key(1), view.positions([keys[4]]).tolist()) == (keys[7], [2])
    for position in (12, -13):
        with pytest.raises(IndexError):
            dataset[position]
    with pytest.raises(KeyError, match=keys[0]):
        view.positions([keys[0]])


def test_a_tar_sample_has_no_raw_form(tmp_path):
    path = write_tar(tmp_path / "a.tar", "a.txt")
    with pytest.raises((tfd.Error, TypeError), match="(?i)tar"):
        Dataset(path).raw(0)


def test_a_member_cannot_replace_the_key(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert Dataset(write_tar(tmp_path / "a.tar", "a.txt", "a.__key__"))[0]["__key__"] == "a"


def test_a_folder_of_both_formats(tmp_path):
    write_tar(tmp_path / "a.tar", "a.txt")
    records = write_keyed(tmp_path / "a.tfrecord", "xy")
    assert TarRandomAccess(tmp_path).get_keys() == ["a"]
    assert tfd.TFRecordRandomAccess(tmp_path).get_keys() == ["x", "y"]
    with pytest.raises(tfd.InputError):
        Dataset(tmp_path)
    with pytest.raises(tfd.Error, match="a.tfrecord"):
        TarRandomAccess(records)


def test_the_format_is_told_by_content(tmp_path, suffix, read):
    path = write_tar(tmp_path / f"a{suffix}", "a.txt").rename(tmp_path / "shard-00000")
    assert read(path) == read(tmp_path) == [sample("a", "txt")]


# From names to samples


def test_both_key_rules_come_from_one_scan(tmp_path, suffix, log):
    path = write_tar(tmp_path / f"a{suffix}", "a.jpg", "a.seg.png", "b.jpg", "b.seg.png")
    first = [sample(key, "jpg", "seg.png") for key in "ab"]
    last = [sample("a", "jpg"), sample("a.seg", "png"), sample("b", "jpg"), sample("b.seg", "png")]
    assert by_position(path) == first
    assert log("scanning") == [str(path)]
    with pytest.warns(tfd.DataWarning, match="first_dot") as caught:
        assert by_key(path, build="never") == last
    assert len(caught) == 1
    assert by_key(path, key_rule="first_dot", build="never") == first
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert by_position(path, key_rule="last_dot", build="never") == last
    assert log("scanning") == []
    assert len(list(tmp_path.iterdir())) == 2


def test_dots_that_split_no_sample_give_no_warning(tmp_path):
    path = write_tar(tmp_path / "a.tar", "v1.0/a.jpg", "v1.0/a.txt", "b.x.jpg", "b.x.txt")
    assert by_key(path) == [sample("v1.0/a", "jpg", "txt"), sample("b.x", "jpg", "txt")]


def test_an_unknown_key_rule(tmp_path, read):
    with pytest.raises(tfd.InputError, match="key_rule"):
        read(write_tar(tmp_path / "a.tar", "a.txt"), key_rule="first")


def test_members_that_are_not_adjacent(tmp_path, suffix, read):
    path = write_tar(tmp_path / f"a{suffix}", "0.a", "1.a", "0.b", "1.b")
    assert read(path) == [sample("0", "a", "b"), sample("1", "a", "b")]


def test_an_archive_from_macos(tmp_path, suffix, read):
    names = ["._d", ".DS_Store", "d/._x.jpg", "d/x.jpg", "d/.DS_Store", "d/._x.cls", "d/x.cls", "README"]
    assert read(write_tar(tmp_path / f"a{suffix}", *names)) == [sample("d/x", "jpg", "cls")]


def test_empty_shards_among_full_ones(tmp_path, suffix, read):
    write_tar(tmp_path / f"1{suffix}", "a.txt")
    write_tar(tmp_path / f"5{suffix}", "b.txt")
    for number, data in [(0, b""), (2, END), (3, bytes(10240)), (4, header("d/", type=b"5") + END)]:
        store(tmp_path / f"{number}{suffix}", data)
    (tmp_path / f"6{suffix}").touch()
    with pytest.raises(tfd.CorruptDataError, match="is empty"):
        read(tmp_path)
    with pytest.warns(tfd.DataWarning, match="is empty"):
        assert read(tmp_path, on_corrupt="skip") == [sample("a", "txt"), sample("b", "txt")]
    with pytest.warns(tfd.DataWarning, match="is empty"):
        assert [read(tmp_path / f"{number}{suffix}") for number in (0, 6)] == [[]] * 2
    assert [read(tmp_path / f"{number}{suffix}") for number in (2, 3, 4)] == [[]] * 3


@pytest.mark.parametrize("joined", [False, True])
def test_one_key_in_two_archives(tmp_path, suffix, joined):
    first, second = member("0.jpg", b"1") + member("0.cls", b"c") + END, member("0.jpg", b"2") + END
    for number, data in enumerate([first + second] if joined else [first, second]):
        store(tmp_path / f"{number}{suffix}", data)
    assert by_position(tmp_path) == [
        {"__key__": "0", "jpg": b"1", "cls": b"c"},
        {"__key__": "0", "jpg": b"2"},
    ]
    with pytest.warns(tfd.DataWarning) as caught:
        reader = TarRandomAccess(tmp_path)
    assert (len(caught), len(reader), reader.get_keys(), reader["0"]) == (1, 1, ["0"], {"jpg": b"2"})
    assert reader.get_feature("0", "cls") is None
    assert sum(reader.get_stats()["records_per_file"].values()) == 1
    with pytest.raises(tfd.Error, match="'0'"):
        TarRandomAccess(tmp_path, on_duplicate="error")


def test_one_name_twice_in_an_archive(tmp_path, suffix, read):
    old = member("a.jpg", b"old") + member("b.jpg", b"old")
    path = store(tmp_path / f"a{suffix}", old + members("a.cls", "a.jpg", "b.jpg") + END)
    with pytest.warns(tfd.DataWarning) as caught:
        assert read(path) == [sample("a", "jpg", "cls"), sample("b", "jpg")]
    assert len(caught) == 1
    with pytest.raises(tfd.Error):
        TarRandomAccess(path, on_duplicate="error")


@pytest.mark.parametrize("padding", [0, 512, 8192])
def test_archives_joined_by_cat(tmp_path, suffix, read, padding):
    parts = [members(f"{key}.a", f"{key}.b") + END + bytes(padding) for key in "xyz"]
    path = tmp_path / f"a{suffix}"
    path.write_bytes(b"".join(store(path, part).read_bytes() for part in [END, *parts]))
    assert read(path) == [sample(key, "a", "b") for key in "xyz"]


def test_gzip_members_that_end_anywhere(tmp_path, read):
    data, path = members("x.a", "x.b", "y.a", "y.b") + END, tmp_path / "a.tar.gz"
    cuts = [0, 100, 520, 2048, 2048, 2049, len(data)]
    path.write_bytes(b"".join(store(path, data[a:b]).read_bytes() for a, b in pairwise(cuts)))
    assert read(path) == [sample(key, "a", "b") for key in "xy"]


# Links


def test_links_inside_the_archive_are_fields(tmp_path, suffix, io, read):
    links = {
        "early": symlink("early.jpg", "d/a.jpg"),
        "d/a": members("d/a.jpg"),
        "hard": hardlink("hard.jpg", "d/a.jpg"),
        "dotted": hardlink("dotted.jpg", "./d/a.jpg"),
        "d/beside": symlink("d/beside.jpg", "a.jpg"),
        "e/up": symlink("e/up.jpg", "../d/./a.jpg"),
        "chain": symlink("chain.jpg", "e/up.jpg"),
        "twice": hardlink("twice.jpg", "hard.jpg"),
        "bare": hardlink("blob", "d/a.jpg") + symlink("bare.jpg", "blob"),
    }
    path = store(tmp_path / f"a{suffix}", b"".join(links.values()) + END)
    assert read(path, io=io) == [{"__key__": key, "jpg": content("d/a.jpg")} for key in links]


def test_a_link_through_a_linked_folder(tmp_path, read):
    links = symlink("latest", "v2") + symlink("b.jpg", "latest/a.jpg")
    path = store(tmp_path / "a.tar", header("v2/", type=b"5") + members("v2/a.jpg") + links + END)
    assert read(path) == [sample("v2/a", "jpg"), {"__key__": "b", "jpg": content("v2/a.jpg")}]


def test_links_that_lead_nowhere(tmp_path, read):
    outside = tmp_path / "outside.jpg"
    outside.write_bytes(b"not in the archive")
    targets = ["missing.jpg", "outside.jpg", "../a.cls", "/a.cls", "", "a.s5", "a.s7", "a.s6"]
    links = b"".join(symlink(f"a.s{number}", target) for number, target in enumerate(targets))
    path = store(tmp_path / "a.tar", members("a.cls") + links + hardlink("b.jpg", "missing.jpg") + END)
    with pytest.warns(tfd.DataWarning, match="link") as caught:
        assert read(path) == [sample("a", "cls")]
    assert len(caught) == 1


def test_a_hard_link_keeps_the_content_that_its_target_had(tmp_path, read):
    links = hardlink("hard.txt", "a.txt") + symlink("soft.txt", "a.txt")
    path = store(tmp_path / "a.tar", member("a.txt", b"old") + links + member("a.txt", b"new") + END)
    with pytest.warns(tfd.DataWarning, match="a.txt"):
        assert {s["__key__"]: s["txt"] for s in read(path)} == {"a": b"new", "hard": b"old", "soft": b"new"}


def test_a_link_does_not_reach_into_a_joined_archive(tmp_path, read):
    path = store(tmp_path / "a.tar", members("a.txt") + END + hardlink("b.txt", "a.txt") + END)
    with pytest.warns(tfd.DataWarning, match="link"):
        assert read(path) == [sample("a", "txt")]


# The index


@pytest.mark.parametrize(
    "names, index",
    [
        (["a.tar"], "a.tar_index"),
        (["a.b.tar"], "a.b.tar_index"),
        (["a.tar.gz"], "a.tar.tar_index"),
        (["z.tar", "b.tar"], "b_unified.tar_index"),
    ],
)
def test_index_names(tmp_path, names, index):
    paths = [write_tar(tmp_path / name, f"{name[0]}.txt") for name in names]
    assert TarRandomAccess(paths).index_file == Dataset(tmp_path).index_file == str(tmp_path / index)
    assert sorted(os.listdir(tmp_path)) == sorted([*names, index])


def test_another_file_list_leaves_the_index_alone(tmp_path):
    paths, keys = write_tars(tmp_path)
    index = Path(TarRandomAccess(paths).index_file)
    before = index.read_bytes()
    assert TarRandomAccess([paths[0], paths[2]]).get_keys() == keys[:4] + keys[8:]
    assert index.read_bytes() == before


def test_only_changed_archives_are_scanned_again(tmp_path, suffix, log):
    paths, keys = write_tars(tmp_path, suffix=suffix)
    TarRandomAccess(tmp_path)
    log("scanning")
    os.utime(paths[0])
    write_tar(paths[1], "new.png", "new.cls")
    kept = [sample(key, "jpg", "cls") for key in keys]
    assert by_key(tmp_path) == by_position(tmp_path) == [*kept[:4], sample("new", "png", "cls"), *kept[8:]]
    assert log("scanning") == [str(paths[1])]


def test_rebuild_index(tmp_path):
    path = write_tar(tmp_path / "a.tar", "a.txt")
    reader = TarRandomAccess(path, tmp_path / "chosen")
    write_tar(path, "b.png", "a.txt")
    reader.rebuild_index()
    assert (reader.index_file, reader.get_keys()) == (str(tmp_path / "chosen"), ["b", "a"])
    assert (reader["a"], reader["b"]) == (record("a", "txt"), record("b", "png"))


def test_never_building(tmp_path, suffix, read):
    _, keys = write_tars(tmp_path / "old", suffix=suffix)
    with pytest.raises(tfd.StaleIndexError, match="tfd prebuild"):
        read(tmp_path / "old", build="never")
    read(tmp_path / "old")
    moved = (tmp_path / "old").rename(tmp_path / "new")
    assert read(moved, build="never") == [sample(key, "jpg", "cls") for key in keys]
