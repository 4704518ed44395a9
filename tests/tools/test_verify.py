"""`tfd.verify` and `tfd verify`."""

import gzip
import json
import os
import shutil

import pytest

import tfd
from tests.support import cut, example, flip, frame, keyed, offsets, write_keyed, write_records, write_shards
from tests.support.tar import END, hardlink, members, store, symlink, write_tar, write_tars

KEYS = [f"k{i:04d}" for i in range(3000)]  # More than the head and tail by which an index knows a file.
STARTS = offsets(map(keyed, KEYS))
NAMES = [f"{key}.{field}" for key in "abcdef" for field in ("jpg", "cls")]  # 1024 bytes each.


def places(report):
    return [(problem.offset, problem.keys) for problem in report.problems]


def indexed(path):
    with (tfd.TarRandomAccess if ".tar" in path.name else tfd.TFRecordRandomAccess)(path) as reader:
        return str(reader.index_file)


def overwrite(path, offset, data):
    """A change that keeps the file's size and time."""
    before = path.stat()
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def path(tmp_path):
    return write_keyed(tmp_path / "d.tfrecord", KEYS)


@pytest.fixture(params=["d.tfrecord", "d.tfrecord.gz", "d.tar", "d.tar.gz"])
def any_file(request, tmp_path):
    """Six records or samples."""
    tar = ".tar" in request.param
    data = members(*NAMES) + END if tar else b"".join(frame(keyed(key)) for key in "abcdef")
    return store(tmp_path / request.param, data)


def test_sound_data_passes_and_nothing_is_written(any_file, cache_dir):
    report = tfd.verify(any_file)
    assert report and (report.files, report.records, report.bytes) == (1, 6, any_file.stat().st_size)
    assert not report.index_files and not os.listdir(cache_dir)
    assert os.listdir(any_file.parent) == [any_file.name]


def test_a_copy_agrees_with_its_index(any_file, tmp_path_factory):
    index = indexed(any_file)
    copy = tmp_path_factory.mktemp("other") / "copy"
    shutil.copytree(any_file.parent, copy, copy_function=shutil.copy)
    report = tfd.verify(copy)
    assert report.ok and report.index_files == [str(copy / os.path.basename(index))]


@pytest.mark.parametrize("with_index", [False, True])
def test_every_damaged_record_is_reported(path, with_index):
    if with_index:
        indexed(path)
    for record, within in [(0, 2), (700, 9), (1500, 20), (2000, -1)]:
        flip(path, STARTS[record] + within % len(frame(keyed(KEYS[0]))))
    cut(path, 5)
    report = tfd.verify(path)
    assert not report and report.records == len(KEYS) - 5
    assert places(report) == [(STARTS[i], (KEYS[i],) * with_index) for i in (0, 700, 1500, 2000, 2999)]
    assert {problem.path for problem in report.problems} == {str(path)}
    assert "truncated" in report.problems[-1].message


def test_a_hole_names_all_its_keys(path):
    indexed(path)
    overwrite(path, STARTS[1000], bytes(STARTS[1010] - STARTS[1000]))
    (problem,) = tfd.verify(path).problems
    assert (problem.keys, problem.key) == (tuple(KEYS[1000:1010]), KEYS[1000])
    assert "and 7 more" in str(problem)


@pytest.mark.parametrize("workers", [1, 4])
def test_problems_come_in_the_order_of_the_files(tmp_path, workers):
    paths, _ = write_shards(tmp_path, 9)
    tfd.Dataset(tmp_path).close()
    for shard in (1, 4, 8):
        flip(paths[shard], 20)
    found = [(problem.path, problem.key) for problem in tfd.verify(tmp_path, workers=workers).problems]
    assert found == [(str(paths[shard]), f"k{shard:03d}-0000") for shard in (1, 4, 8)]


def test_a_sound_record_replaced_in_the_middle(path):
    indexed(path)
    overwrite(path, STARTS[1500], frame(keyed("other")))
    assert "other" not in tfd.TFRecordRandomAccess(path)  # Opening cannot tell.
    report = tfd.verify(path)
    assert places(report) == [(STARTS[1500], ("k1500",))]
    assert "prebuild --force" in report.problems[0].message
    tfd.TFRecordRandomAccess(path).rebuild_index()
    assert tfd.verify(path)


@pytest.mark.parametrize("count, keys", [(2998, KEYS[2998:]), (0, KEYS), (3001, ["new"])])
def test_a_file_cut_or_grown_between_records(path, count, keys):
    indexed(path)
    write_keyed(path, [*KEYS, "new"][:count])
    assert places(tfd.verify(path)) == [(STARTS[min(count, 3000)], tuple(keys))]


def test_an_index_that_skipped_damage_does_not_hide_it(path):
    flip(path, STARTS[5] + 20)
    with pytest.warns(tfd.DataWarning):
        tfd.Dataset(path, on_corrupt="skip")
    assert places(tfd.verify(path)) == [(STARTS[5], ())]


@pytest.mark.parametrize("harm", [lambda index: flip(index, 200), lambda index: cut(index, 100)])
def test_a_damaged_index_is_reported_and_left_alone(any_file, harm):
    index = indexed(any_file)
    harm(index)
    for _ in range(2):
        report = tfd.verify(any_file)
        assert [problem.path for problem in report.problems] == [index] and report.records == 6


def test_another_key_and_another_place(tmp_path):
    path = write_records(tmp_path / "d.tfrecord", [example(id=name) for name in "abc"])
    index = tmp_path / "elsewhere.idx"
    tfd.TFRecordRandomAccess(path, "id", index).close()
    flip(path, -6)
    assert tfd.verify(path, key="id", index_file=index).problems[0].keys == ("c",)
    with pytest.raises(tfd.InputError, match="another key"):
        tfd.verify(path, key="name", index_file=index)
    with pytest.raises(tfd.InputError, match="absent"):
        tfd.verify(path, index_file=tmp_path / "absent")


def test_records_need_not_be_examples_nor_all_have_a_key(tmp_path):
    assert tfd.verify(write_records(tmp_path / "a.tfrecord", [b"\xff", b""])).records == 2
    report = tfd.verify(write_records(tmp_path / "b.tfrecord", [keyed("a"), b"\xff", example(key=1.5)]))
    assert report.ok and report.records == 3


@pytest.mark.parametrize("any_file", ["d.tfrecord.gz", "d.tar.gz"], indirect=True)
@pytest.mark.parametrize("with_index", [False, True])
@pytest.mark.parametrize(
    "harm",
    [
        lambda path: flip(path, -6),
        lambda path: flip(path, -1),
        lambda path: cut(path, 3),
        lambda path: path.write_bytes(path.read_bytes() + b"junk"),
    ],
    ids=["crc", "length", "cut", "junk"],
)
def test_a_bad_gzip_trailer(any_file, harm, with_index):
    if with_index:
        indexed(any_file)
    harm(any_file)
    assert [problem.path for problem in tfd.verify(any_file).problems] == [str(any_file)]


def test_offsets_in_a_compressed_file_count_inflated_bytes(path):
    flip(path, STARTS[2000] + 20)
    path.write_bytes(gzip.compress(path.read_bytes()))
    assert places(tfd.verify(path)) == [(STARTS[2000], ())]


@pytest.mark.parametrize("with_index", [False, True])
def test_every_damaged_tar_header_is_reported(tmp_path, with_index):
    path = write_tar(tmp_path / "d.tar", *NAMES)
    if with_index:
        indexed(path)
    for member in (0, 5, 11):
        flip(path, member * 1024 + 101)
    expected = [(0, ("a",) * with_index), (5 * 1024, ("c",) * with_index), (11 * 1024, ("f",) * with_index)]
    assert places(tfd.verify(path)) == expected


def test_a_renamed_tar_member_is_found_beside_damage_too(tmp_path):
    path = write_tar(tmp_path / "d.tar", *NAMES)
    indexed(path)
    overwrite(path, 8 * 1024, members("x.jpg"))
    assert places(tfd.verify(path)) == [(8 * 1024, ("e",))]
    flip(path, 101)
    assert places(tfd.verify(path)) == [(0, ("a",)), (8 * 1024, ("e",))]


def test_a_tar_cut_between_members(tmp_path):
    path = write_tar(tmp_path / "d.tar", *NAMES)
    index = indexed(path)
    os.truncate(path, 10 * 1024)
    with pytest.warns(tfd.DataWarning, match="truncated"):
        assert places(tfd.verify(path)) == [(10 * 1024, ("f",))]
        os.unlink(index)
        assert tfd.verify(path).records == 5


def test_damage_to_a_linked_member_names_the_links_too(tmp_path):
    links = hardlink("b.jpg", "a.jpg") + symlink("c.jpg", "a.jpg")
    path = store(tmp_path / "d.tar", members("z.jpg", "a.jpg") + links + END)
    indexed(path)
    assert tfd.verify(path).ok
    flip(path, 1024 + 101)
    assert places(tfd.verify(path)) == [(1024, ("a", "b", "c"))]


def test_a_folder_of_both_formats(tmp_path):
    records, tars = write_shards(tmp_path)[0], write_tars(tmp_path)[0]
    indexes = {tfd.TFRecordRandomAccess(records).index_file, tfd.TarRandomAccess(tars).index_file}
    report = tfd.verify(tmp_path)
    assert report.ok and (report.files, report.records) == (6, 24)
    assert set(report.index_files) == set(map(str, indexes))
    flip(records[0], 0)
    flip(tars[2], 0)
    assert {problem.path for problem in tfd.verify(tmp_path).problems} == {str(records[0]), str(tars[2])}


def test_an_index_file_serves_its_own_format_in_a_mixed_folder(tmp_path):
    records, _ = write_shards(tmp_path / "d")[0], write_tars(tmp_path / "d")
    tfd.Dataset(records, index_file=tmp_path / "i").close()
    report = tfd.verify(tmp_path / "d", index_file=tmp_path / "i")
    assert report.ok and report.index_files == [str(tmp_path / "i")]


def test_a_file_of_noise_does_not_stop_the_others(tmp_path):
    paths, _ = write_shards(tmp_path)
    paths[0].write_bytes(b"<html>Not found</html>" * 50)
    report = tfd.verify(tmp_path)
    assert report.records == 8 and [problem.path for problem in report.problems] == [str(paths[0])]


def test_the_command(run, path):
    assert run("verify", path).lines == ["OK: 3,000 intact records in 1 file; no index to compare."]
    indexed(path)
    flip(path, STARTS[7] + 20)
    status, out, err = run("verify", path, "-w", 2)
    assert status == 1 and "tfd repair" in err
    assert f"{path}, offset {STARTS[7]}: " in out.decode() and b"key 'k0007'" in out
    status, out, _ = run("verify", path, "--json")
    facts = json.loads(out)
    assert (status, facts["ok"], facts["records"]) == (1, False, 2999)
    assert [(p["path"], p["offset"], p["key"]) for p in facts["problems"]] == [
        (str(path), STARTS[7], "k0007")
    ]


def test_the_command_on_mixed_missing_and_stale_files(run, tmp_path):
    paths = [write_keyed(tmp_path / "a.tfrecord", ["\x1b[2J"]), write_tar(tmp_path / "b.tar", *NAMES)]
    assert run("verify", tmp_path).lines == run("verify", *paths).lines
    assert (run("verify", "absent").status, run("verify").status) == (1, 2)
    indexed(paths[0])
    write_keyed(paths[0], "b")
    status, out, err = run("verify", tmp_path)
    assert status == 1 and b"\\x1b" in out and b"\x1b" not in out and "repair" not in err


def test_a_file_of_zeros_is_what_its_name_says(tmp_path):
    wiped, empty = (store(tmp_path / name, bytes(10240)) for name in ("d.tfrecord", "d.tar"))
    assert places(tfd.verify(wiped)) == [(0, ())] and tfd.verify(empty)
    with pytest.raises(tfd.CorruptDataError):
        tfd.Dataset(wiped)
    assert len(tfd.Dataset(empty)) == 0


@pytest.mark.parametrize(("start", "stop"), [(3, 5), (1, 12)])
def test_zeros_in_place_of_members_give_a_warning(tmp_path, start, stop):
    path = store(tmp_path / "d.tar", members(*NAMES) + END)
    overwrite(path, start * 1024, bytes((stop - start) * 1024))
    with pytest.warns(tfd.DataWarning, match=f"zeros in place of members at offset {start * 1024} "):
        assert tfd.verify(path)


@pytest.mark.parametrize(
    ("name", "numbers", "missing"),
    [
        ("p-{:05}-of-00004.tfrecord", [0, 1, 2, 3], []),
        ("p-{:05}-of-00004.tfrecord", [1, 2, 3, 4], []),
        ("{:05}_of_00003.tfrecord", [0, 1, 2, 3], []),
        ("p-{0:05}-of-00004-{0}a.tfrecord", [0, 1, 2, 3], []),
        ("{0}/p-{0}-of-2.tfrecord", [0, 1], []),
        ("p-{:05}-of-00004.tfrecord", [0, 1, 2], [3]),
        ("p.tfrecord-{:05}-of-00004", [1], [0, 2]),
        ("p-{}-of-12.tfrecord", [1, 2, 3, 4, 5, 6, 7, 8, 10, 11, 12], [9]),
    ],
)
def test_missing_shards_are_told_by_their_numbers(tmp_path, name, numbers, missing):
    paths = [tmp_path / name.format(number) for number in numbers]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        write_keyed(path, "a")
    report = tfd.verify(f"{tmp_path}/**/*")
    assert [problem.path for problem in report.problems] == [str(tmp_path / name.format(n)) for n in missing]
    assert tfd.verify(paths[0]) and tfd.verify(iter(paths[:1]))


def test_a_choice_of_shards_passes_and_each_folder_is_a_set(tmp_path):
    paths = [tmp_path / split / f"p-{i}-of-3.tfrecord" for split in ("test", "train") for i in range(3)]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        write_keyed(path, "a")
    assert tfd.verify(paths[:2])
    paths[4].unlink()
    assert [problem.path for problem in tfd.verify(f"{tmp_path}/*/*").problems] == [str(paths[4])]


@pytest.mark.parametrize(
    ("harm", "said"),
    [
        (os.remove, "val.tfrecord-00000-of-00001: the shard is missing or empty"),
        (lambda path: os.truncate(path, 0), "val.tfrecord-00000-of-00001: the shard is missing or empty"),
        (lambda path: os.truncate(path, path.stat().st_size // 2), "lists 4 records in all, and there are 3"),
    ],
)
def test_the_command_counts_a_tfds_directory(run, tmp_path, harm, said):
    splits = [{"name": name, "shardLengths": ["2"]} for name in ("train", "val")]
    (tmp_path / "dataset_info.json").write_text(json.dumps({"name": "d", "splits": splits}))
    for name in ("train", "val"):
        path = write_keyed(tmp_path / f"d-{name}.tfrecord-00000-of-00001", "ab")
    assert run("verify", tmp_path).status == 0
    harm(path)
    result = run("verify", tmp_path)
    assert result.status == 1 and said in result.data.decode()


def test_an_archive_after_an_empty_one_is_told_by_its_content(tmp_path):
    store(tmp_path / "d", bytes(10240) + members(*NAMES) + END)
    assert len(tfd.Dataset(tmp_path)) == 6


def test_unreadable_tfds_metadata_does_not_stop_the_command(run, path, tmp_path):
    (tmp_path / "dataset_info.json").write_text("{")
    status, out, err = run("verify", tmp_path)
    assert status == 0 and b"3,000 intact" in out and "counts of records are not checked" in err
