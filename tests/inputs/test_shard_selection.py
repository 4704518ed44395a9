"""Which files of a folder or glob are shards, and what is said about the others."""

import errno
import gzip
import lzma
import os
import random
import shlex
import tracemalloc
import uuid
import warnings
from functools import partial

import fsspec
import pytest

import tfd
from tests.support import frame, keyed, run_python, write_keyed
from tests.support.tar import END, members
from tests.support.tfds_metadata import group, prepare, tensor
from tfd._inputs.resolve import resolve
from tfd.cli import main

NOISE = b"\x89LZO\0\r\n\x1a\n" + bytes(range(200))


def shard(keys):
    return b"".join(frame(keyed(key)) for key in keys)


@pytest.fixture(params=["local", "remote"])
def folder(request, tmp_path):
    """`folder({name: content})` stores the files, and gives the path or URL of their folder."""
    root = str(tmp_path / "d") if request.param == "local" else f"memory://{uuid.uuid4().hex}"

    def put(files):
        for name, content in files.items():
            with fsspec.open(f"{root}/{name}", "wb") as file:
                file.write(content)
        return root

    return put


def opened(inputs, **options):
    """The keys of a Dataset as one string, and its one warning if it gave any."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        dataset = tfd.Dataset(inputs, **options)
    said = [str(warning.message) for warning in caught if warning.category is tfd.DataWarning]
    assert len(said) <= 1
    return "".join(dataset.key(i) for i in range(len(dataset))), "".join(said)


def refused(inputs, match):
    """The error of every reader and of resharding, which all must say how to read the files anyway."""
    readers = [tfd.Dataset, tfd.TFRecordRandomAccess, tfd.read_records, tfd.infer_features, tfd.prebuild]
    readers.append(partial(tfd.read_tfrecords, features={"key": tfd.FixedLenFeature((), "string")}))
    readers.append(partial(tfd.convert, output_dir="memory://never", shards=2, delete=True))
    for read in readers:
        if read is not tfd.prebuild or "splits" not in match:  # It indexes each split of a directory.
            with pytest.raises(tfd.InputError, match=f"{match}.*list them"):
                read(inputs)


LEFTOVERS = [".spec", ".bak", "~", ".orig", "_.gstmp", "._COPYING_", ".6eF5b5da", ".filepart", ".tempstate12"]


@pytest.mark.parametrize("name", ["x.tfrecord", "part-00000"])
@pytest.mark.parametrize("glob", ["", "/*", "/**"])
def test_companions_and_copies_are_left_out_silently(folder, name, glob):
    root = folder({name: shard("ab")} | {name + suffix: shard("z") for suffix in LEFTOVERS})
    assert opened(root + glob) == ("ab", "")


def test_a_backup_is_read_when_it_is_asked_for(folder):
    root = folder({"x.tfrecord": shard("a"), "x.tfrecord.bak": shard("z")})
    assert opened(f"{root}/*.bak") == opened(f"{root}/x.tfrecord.bak") == ("z", "")


def test_clean_folders_give_no_warning(folder):
    files = {f"t.tfrecord-0000{i}-of-00002": shard(key) for i, key in enumerate("ab")}
    others = ["t.tfrecord.stats", "t.tfrecord-00000-of-00002.sig", "00000.parquet", "a.json.bak", "img/0.jpg"]
    root = folder(files | dict.fromkeys(others, NOISE))
    assert opened(root) == opened(f"{root}/*") == opened(f"{root}/**/*") == ("ab", "")


@pytest.mark.parametrize("hidden", ["_temporary", "beam-temp-out-1f", ".cache"])
def test_unfinished_output_is_read_only_when_it_is_spelled_out(folder, hidden):
    root = folder({"out/part-0.tfrecord": shard("a"), f"out/{hidden}/0/part-0.tfrecord": shard("z")})
    assert opened(f"{root}/**/*") == ("a", "")
    assert opened(f"{root}/*/{hidden}/*/*") == ("z", "")


@pytest.mark.parametrize(
    ("good", "name", "content"),
    [
        ("part-0.tfrecord", "part-1.tfrecord.gpg", NOISE),
        ("a.tfrecord", "b.tfrecord.6EdA91b2", shard("z")),
        ("a.tfrecord", "b.tfrecord.6eda91b2", shard("z")),
        ("a.tfrecord", "b.tfrecord.12345678", shard("z")),
        ("a.tfrecord", "b.tfrecord.gstmp", shard("z")),
        ("a.tfrecord", "b.tfrecord_.gstmp", shard("z")),
        ("a.tfrecord", "b.tfrecord2837465123", shard("z")),
        ("part-00000", "part-00001.6eda91b2", shard("z")),
        ("a.tfrecord", "b.tfrecord.part", shard("z")),
        ("a.tfrecord", "train.old", shard("z")),
    ],
)
def test_what_looks_like_data_and_is_not_read_is_named(folder, good, name, content):
    root = folder({good: shard("a"), name: content})
    for inputs in (root, f"{root}/*"):
        keys, said = opened(inputs)
        assert keys == "a" and name in said


@pytest.mark.parametrize(
    "names",
    [
        "a.tfrecord x.tfrecord.00000001",
        "a.tfrecord x.tfrecord.20240131",
        "a.tfrecord x.tfrecord.12345678 x.tfrecord.12345679",
        "x.tfrecord.12345678 y.tfrecord.87654321",
    ],
)
def test_shards_numbered_with_eight_digits_are_read(folder, names):
    files = {name: shard(key) for name, key in zip(names.split(), "abc", strict=False)}
    assert opened(folder(files)) == ("abc"[: len(files)], "")


def test_the_error_for_no_shards_names_what_was_left_out(folder):
    with pytest.raises(tfd.InputError, match=r"No TFRecord.*a\.tfrecord\.gpg"):
        tfd.Dataset(folder({"a.tfrecord.gpg": NOISE}))


@pytest.mark.parametrize("name", ["part-{}.tfrecord", "part-0000{}"])
def test_a_shard_in_an_unread_compression_is_refused(folder, name):
    refused(folder({name.format(0): shard("a"), name.format(1) + ".lzo": NOISE}), r"1\S*lzo. Decompress")


def test_shards_may_be_named_by_their_hashes(folder):
    assert opened(folder({"t.tfrecord.0badf00d": shard("a"), "t.tfrecord.1badf00d": shard("b")})) == (
        "ab",
        "",
    )


@pytest.mark.parametrize(
    "names",
    [
        "a.tfrecord|a.tfrecord.gz",
        "a.tfrecord.gz|a.tfrecord.xz",
        "a.tfrecord-0-of-1|a.tfrecord.gz-0-of-1",
        "a-0-of-1.gz|a-0-of-1.tfrecord",
        "a.tfrecord|a.tfrecord.1",
        "a (1).tfrecord|a.tfrecord",
    ],
)
def test_a_shard_beside_its_copy_is_refused(folder, names):
    names = names.split("|")
    root = folder(
        {
            n: (gzip.compress if ".gz" in n else lzma.compress if ".xz" in n else bytes)(shard("a"))
            for n in names
        }
    )
    refused(root, "repeats the records")
    assert opened([f"{root}/{name}" for name in names], on_duplicate="last") == ("aa", "")


def test_an_archive_beside_its_compressed_copy_is_refused(folder):
    data = members("a.txt") + END
    root = folder({"a.tar": data, "a.tgz": gzip.compress(data)})
    for read in (tfd.Dataset, tfd.TarRandomAccess):
        with pytest.raises(tfd.InputError, match=r"a\.tgz repeats"):
            read(root)
    assert opened(f"{root}/*.tgz") == ("a", "")


def test_a_folder_that_was_converted_in_place_is_refused(tmp_path):
    (tmp_path / "a.tfrecord.gz").write_bytes(gzip.compress(shard("ab")))
    tfd.convert(tmp_path)
    refused(tmp_path, "repeats the records")


def test_other_records_under_a_name_like_a_copys_are_read(folder):
    assert opened(folder({"a.tfrecord": shard("a"), "a.tfrecord.1": shard("b")})) == ("ab", "")


def test_a_file_counts_once_through_links(tmp_path):
    real = write_keyed(tmp_path / "v2" / "a.tfrecord", "ab")
    (tmp_path / "latest").symlink_to("v2")
    (tmp_path / "v2" / "up").symlink_to("..")
    (tmp_path / "v2" / "0.tfrecord").symlink_to("a.tfrecord")
    for inputs in (f"{tmp_path}/**", f"{tmp_path}/*/*", f"{tmp_path}/*", [tmp_path / "latest", real.parent]):
        assert list(map(str, resolve(inputs).paths)) == [str(real)]
        assert opened(inputs) == ("ab", "")


def test_equal_numbered_shards_may_link_to_one_file(tmp_path):
    blob = write_keyed(tmp_path / "blobs" / "0f3a", "a")
    for number in range(2):
        (tmp_path / f"t-{number}-of-2.tfrecord").symlink_to(blob)
    assert len(resolve(tmp_path).paths) == 2


def test_a_linked_folder_that_recursion_skips_is_named(tmp_path):
    write_keyed(tmp_path / "d" / "a.tfrecord", "a")
    (tmp_path / "d" / "more").symlink_to(write_keyed(tmp_path / "e" / "b.tfrecord", "b").parent)
    with pytest.warns(tfd.DataWarning, match="d/more are not read"):
        resolve(tmp_path / "d", recursive=True)


def test_missing_numbered_shards_are_refused_unless_files_were_chosen(folder):
    names = [f"t-0000{i}-of-00004.tfrecord" for i in (0, 1, 3)]
    root = folder(dict(zip(names, map(shard, "abd"), strict=True)))
    for inputs in (root, f"{root}/t-*", f"{root}/t-0000[12]*"):
        refused(inputs, "missing.*t-00002-of-00004.tfrecord")
    assert opened([f"{root}/{name}" for name in names]) == ("abd", "")
    assert opened(f"{root}/{names[0]}") == ("a", "")
    assert opened(f"{root}/t-0000[01]*") == opened(f"{root}/t-0000{{0,1}}*") == ("ab", "")
    with warnings.catch_warnings():
        warnings.simplefilter("error", tfd.DataWarning)
        assert len(tfd.verify(root).problems) == 1


def test_a_set_may_be_spread_over_folders(folder):
    root = folder({f"{i}/t-{i}-of-2.tfrecord": shard(key) for i, key in enumerate("ab")})
    assert opened([f"{root}/0", f"{root}/1"]) == ("ab", "")


def test_a_glob_may_ask_for_the_end_of_a_gap(folder):
    root = folder({"t-0-of-4.gz": gzip.compress(shard("a"))})
    refused(f"{root}/t-[03]*", r"missing: \S*t-3-of-4.gz\.")


@pytest.mark.parametrize(
    "names", ["t-0-of-2.tfrecord t-1-of-2.tfrecord.gz", "w3-0-of-2 w7-1-of-2", "t-1-of-2 t-2-of-2"]
)
def test_whole_sets_with_uneven_names_open(folder, names):
    files = {
        n: (gzip.compress if ".gz" in n else bytes)(shard(k))
        for n, k in zip(names.split(), "ab", strict=True)
    }
    assert opened(folder(files)) == ("ab", "")


def test_two_runs_in_one_folder_are_refused(folder):
    root = folder({"t-0-of-1": shard("a"), "t-0-of-2": shard("b"), "t-1-of-2": shard("c")})
    refused(root, "sets of different sizes")
    assert opened([f"{root}/*-of-1", f"{root}/*-of-2"]) == ("abc", "")


def test_commands_refuse_a_bad_set_and_info_reports_it(tmp_path, capsys):
    for number in (0, 2):
        write_keyed(tmp_path / f"t-{number}-of-3.tfrecord", str(number))
    for command in ("cat", "list", "keys", "prebuild", "show"):
        assert main([command, str(tmp_path)]) == 1
        assert "t-1-of-3.tfrecord" in capsys.readouterr().err
    assert main(["get", f"{tmp_path}:0:key"]) == 1
    assert "error: Shards are missing" in capsys.readouterr().err
    assert main(["info", str(tmp_path)]) == 0
    out, err = capsys.readouterr()
    assert "Records:     2" in out and "warning: Shards are missing" in err


def test_the_advised_command_builds_the_index_of_a_subset(tmp_path):
    paths = [write_keyed(tmp_path / f"t-{number}-of-9.tfrecord", str(number)) for number in range(6)]
    with pytest.raises(tfd.StaleIndexError) as caught:
        tfd.Dataset(paths, build="never")
    assert main(shlex.split(str(caught.value).rpartition("with: tfd ")[2])) == 0
    assert len(tfd.Dataset(paths, build="never")) == 6


def test_converting_archives_one_by_one_takes_a_part_of_a_set(tmp_path):
    (tmp_path / "t-1-of-2.tar").write_bytes(members("a.txt") + END)
    with pytest.warns(tfd.DataWarning, match="missing"):
        assert [result.records for result in tfd.convert(tmp_path)] == [1]


@pytest.mark.parametrize("glob", ["**/*", "*/*.tfrecord", "*"])
def test_an_unreadable_subfolder_is_named(tmp_path, monkeypatch, glob):
    write_keyed(tmp_path / "open" / "a.tfrecord", "a")
    write_keyed(tmp_path / "shut" / "b.tfrecord", "b")
    scandir = os.scandir

    def denying(path):  # No mode keeps root out.
        if str(path).rstrip("/").endswith("shut"):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", denying)
    keys, said = opened(f"{tmp_path}/{glob}")
    assert keys == "a" and said.count("shut") == 1 and "Permission denied" in said


@pytest.mark.parametrize("splits", [("train", "val"), ("de-extra", "en-extra")])
def test_the_splits_of_a_tfds_directory_are_refused(folder, splits):
    files = {
        f"d-{split}.tfrecord-00000-of-00001": shard(key) for split, key in zip(splits, "ab", strict=True)
    }
    root = folder(files | {"dataset_info.json": b"{}"})
    for inputs in (root, f"{root}/*.tfrecord*"):
        refused(inputs, "splits " + ", ".join(splits))
    assert opened(f"{root}/*-{splits[1]}.tfrecord*") == ("b", "")
    assert opened(f"{root}/*-{{{','.join(splits)}}}.tfrecord*") == ("ab", "")


def test_a_shells_glob_of_a_tfds_directory_is_refused(tmp_path, monkeypatch, capsys):
    prepare(tmp_path, group(x=tensor("int64")), {"train": [[{"x": 1}]], "val": [[{"x": 3}]]})
    monkeypatch.chdir(tmp_path)
    names = sorted(os.listdir())
    assert main(["convert", *names, "--shards", "2", "--delete", "-o", "out"]) == 1
    assert "splits train, val" in capsys.readouterr().err and sorted(os.listdir()) == names


def test_numbered_sets_for_training_and_testing_are_refused(folder):
    root = folder({"a/de-0-of-1": shard("a"), "a/en-0-of-1": shard("b")})
    assert opened(f"{root}/a") == ("ab", "")
    folder({"b/train-0-of-1": shard("a"), "b/validation-0-of-1": shard("b")})
    for reader in (tfd.Dataset, tfd.read_records):
        with pytest.raises(tfd.InputError, match="validation-0-of-1 a held-out shard.*list them"):
            reader(f"{root}/b")


def test_info_names_the_missing_shards_of_a_tfds_directory(tmp_path):
    prepare(tmp_path, group(x=tensor("int64")), {"train": [[{"x": 1}], [{"x": 2}]], "val": [[{"x": 3}]]})

    def complaint():
        return run_python("import sys, tfd.cli; sys.exit(tfd.cli.main())", "info", tmp_path).stderr

    assert not complaint()
    for path in tmp_path.glob("*.tfrecord*"):
        path.unlink()
    assert "toy-train.tfrecord-00000-of-00002 is missing, and so are 2 more" in complaint()


ARCHIVE = members(*(f"{i}.txt" for i in range(12))) + END
WHOLES = {
    "v.tar": ARCHIVE,
    "v.tar.gz": gzip.compress(members("0.bin") + random.Random(0).randbytes(9000)),
    "v.tfrecord": shard(map(str, range(300))),
}


def cut_up(whole, suffix, size):
    data = WHOLES[whole]
    counts = [f"a{letter}" for letter in "abcdefghijklmnop"]
    starts = range(0, len(data), size)
    return {whole + suffix.format(i, counts[i]): data[at : at + size] for i, at in enumerate(starts)}


@pytest.mark.parametrize("suffix", [".part{1}", ".{1}", ".part-{0:02}", ".{0:03}"])
@pytest.mark.parametrize("whole", WHOLES)
def test_the_error_for_a_part_of_a_split_file_says_to_join_the_parts(folder, whole, suffix):
    parts = cut_up(whole, suffix, 4000)
    root = folder(parts)
    paths = [f"{root}/{name}" for name in parts]
    for inputs in (root, f"{root}/v.*", paths, paths[0], paths[1]):
        with pytest.raises(tfd.CorruptDataError, match="join the parts with `cat`"):
            opened(inputs)


@pytest.mark.parametrize("name", ["v.tar", "v.tar.gz", "part-00001", "v.tar-00000-of-00001"])
def test_other_cut_files_get_no_such_hint(folder, name):
    with pytest.raises(tfd.CorruptDataError) as caught:
        opened(f"{folder({name: ARCHIVE[:4000]})}/{name}")
    assert "parts" not in str(caught.value)


def test_parts_that_end_between_members(folder):
    root = folder(cut_up("v.tar", ".{0:03}", 4096))
    with pytest.raises(tfd.CorruptDataError, match="lacks the end-of-archive blocks.*join the parts"):
        opened(root)
    keys, said = opened(f"{root}/v.tar.001")
    assert keys == "4567" and "may be truncated" in said


def test_parts_are_not_read_beside_the_joined_file(folder):
    root = folder(cut_up("v.tar", ".part{1}", 4000) | {"v.tar": ARCHIVE})
    with pytest.raises(tfd.InputError, match="partaa repeats the records of .*v.tar. Remove the copies"):
        opened(root)
    assert opened(f"{root}/*.tar") == ("01234567891011", "")


@pytest.mark.parametrize("suffixes", [(".000", ".001"), (".part1", ".part2"), (".aa", ".ab")])
def test_complete_shards_may_be_named_like_parts(folder, suffixes):
    files = {f"t/v.tar{s}": members(f"{k}.txt") + END for s, k in zip(suffixes, "ab", strict=True)}
    root = folder(files | {f"r/v.tfrecord{s}": shard(k) for s, k in zip(suffixes, "ab", strict=True)})
    assert opened(f"{root}/t") == opened(f"{root}/r") == ("ab", "")


@pytest.mark.parametrize("pattern", ["s-{0000000..9999998}.tar", "s@9999999.tar", "{0..2999}/{0..2999}.tar"])
@pytest.mark.parametrize("check_fresh", [True, False])
def test_a_huge_range_fails_without_being_expanded(folder, pattern, check_fresh):
    root = folder({"other": b""})
    tracemalloc.start()
    try:
        with pytest.raises(tfd.InputError, match="does not exist"):
            resolve(f"{root}/{pattern}", check_content=check_fresh)
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("glob", ["dt=*", "dt=*/", "*"])
def test_a_glob_of_folders_gives_their_shards(folder, glob):
    files = {"dt=1/part-0.tfrecord": shard("a"), "dt=2/part-00000": shard("b")}
    root = folder(files | {"_SUCCESS": b"", "dt=3/_SUCCESS": b""})
    assert opened(f"{root}/{glob}") == ("ab", "")


def test_folders_that_a_glob_matches_beside_shards_are_named(folder):
    root = folder({"a.tfrecord": shard("a"), "more/b.tfrecord": shard("b")})
    keys, said = opened(f"{root}/*")
    assert keys == "a" and "more are not read" in said
    assert opened(f"{root}/**/*") == ("ab", "")
