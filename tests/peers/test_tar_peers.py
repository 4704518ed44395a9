"""The tar readers side by side with tfd-utils and webdataset."""

import inspect
import random
import sys
from pathlib import Path

import pytest

import tfd
from tests.support import TFD_UTILS, sample_names
from tests.support.tar import END, by_position, content, long_name, member, record, store, write_tar

pytestmark = pytest.mark.filterwarnings("ignore::tfd.DataWarning")

TARS = sample_names(lambda entry: entry["kind"] == "tar")


@pytest.fixture(scope="module")
def Theirs():
    sys.path.append(str(TFD_UTILS))
    try:
        return pytest.importorskip("tfd_utils.tar_random_access").TarRandomAccess
    finally:
        sys.path.remove(str(TFD_UTILS))


def webdataset_samples(paths):
    webdataset = pytest.importorskip("webdataset")
    samples = webdataset.WebDataset(list(map(str, paths)), shardshuffle=False, empty_check=False)
    return [{name: s[name] for name in s if name not in ("__url__", "__local_path__")} for s in samples]


def random_names(rng, shard, count=60):
    """The members of `count` samples, each sample's together."""
    names = []
    for number in range(count):
        folder = rng.choice(["", "", "./", "d/", "./d.x/e/", "é/", "n" * 120 + "/", "__meta__/", "/top/"])
        fields = rng.sample(["jpg", "JSON", "seg.png", "txt.gz", "0", "Left.Depth.npy"], rng.randint(1, 4))
        names += [f"{folder}S{shard}-{number}.{field}" for field in fields]
        names += rng.choice([[], [], [f"{folder}README{number}"], [f".hidden{number}"]])
    return names


def write_names(path, names):
    blocks = (long_name(name) * (len(name) > 90) + member(name[:90], content(name)) for name in names)
    return store(path, b"".join(blocks) + END)


def test_signatures(Theirs):
    from tfd.tar_random_access import TarRandomAccess

    for name, method in inspect.getmembers(Theirs, inspect.isfunction):
        if not name.startswith("_") or name == "__init__":
            theirs = [(p.name, p.default) for p in inspect.signature(method).parameters.values()]
            ours = [
                (p.name, p.default)
                for p in inspect.signature(getattr(TarRandomAccess, name)).parameters.values()
            ]
            assert ours[1 : len(theirs)] == theirs[1:]


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
def test_same_answers_as_tfd_utils(Theirs, tmp_path, io, suffix):
    rng, paths = random.Random(0), []
    for shard in "cab":
        names = random_names(rng, shard) + random_names(rng, "repeated", 10) + [f"d//{shard}/./x.jpg", "end."]
        paths.append(write_names(tmp_path / f"{shard}{suffix}", rng.sample(names, len(names))))
    theirs = Theirs(paths, tmp_path / "theirs", use_multiprocessing=False)
    ours = tfd.TarRandomAccess(paths, tmp_path / "ours", io=io)
    assert ours.tar_files == theirs.tar_files
    assert ours.get_keys() == theirs.get_keys()
    assert dict(ours.index) == theirs.index
    assert ours.get_stats() == {**theirs.get_stats(), "index_file": str(tmp_path / "ours")}
    for key in [*theirs.get_keys(), "absent"]:
        assert ours.get_record(key) == theirs.get_record(key)
        for field in ["jpg", "JSON", "json", "png", "seg.png", "gz", "absent"]:
            assert ours.get_feature(key, field) == theirs.get_feature(key, field)
            assert ours.get_feature_list(key, field) == theirs.get_feature_list(key, field)


@pytest.mark.parametrize("names", [["a.tar"], ["a.b.tar"], ["a.tar.gz"], ["z.tar", "sub/a.tar.gz"]])
def test_same_index_name(Theirs, tmp_path, names):
    paths = [write_tar(tmp_path / name, "a.txt") for name in names]
    assert tfd.TarRandomAccess(paths).index_file == Theirs(paths).index_file


def test_the_index_name_of_a_shard_without_a_suffix_differs_by_an_underscore(Theirs, tmp_path):
    path = write_tar(tmp_path / "a", "a.txt")
    assert Path(tfd.TarRandomAccess(path).index_file).name == "_" + Path(Theirs(path).index_file).name


def test_their_index_is_left_working(Theirs, tmp_path):
    path = write_tar(tmp_path / "a.tar", "a.txt")
    assert len(Theirs(path)) == 1
    before = Path(Theirs(path).index_file).read_bytes()
    assert tfd.TarRandomAccess(path)["a"] == Theirs(path)["a"] == record("a", "txt")
    assert Path(Theirs(path).index_file).read_bytes() == before


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
def test_same_samples_as_webdataset(tmp_path, suffix):
    rng = random.Random(1)
    paths = [write_names(tmp_path / f"{shard}{suffix}", random_names(rng, shard)) for shard in "cab"]
    assert by_position(paths) == webdataset_samples(paths)


@pytest.mark.parametrize("name", TARS)
def test_other_producers_files(Theirs, samples, tmp_path, name):
    path, links = samples / name, ["hard"] if name == "tar/go__hardlink.tar" else []  # both peers drop links
    found = by_position(path, index_file=tmp_path / "ours")
    assert [one for one in found if one["__key__"] not in links] == webdataset_samples([path])
    ours, theirs = tfd.TarRandomAccess(path, tmp_path / "ours"), Theirs(path, tmp_path / "theirs")
    assert ours.get_keys() == theirs.get_keys() + links
    if "sparse" not in name:  # tfd-utils does not fill the holes
        assert all(ours[key] == theirs[key] for key in theirs.get_keys())


@pytest.mark.parametrize("count", [1, 2])
def test_use_multiprocessing_reads_as_in_tfd_utils(Theirs, tmp_path, count):
    paths = [write_names(tmp_path / f"{n}.tar", [f"{n}.jpg"]) for n in range(count)]
    assert tfd.TarRandomAccess(paths).use_multiprocessing is Theirs(paths).use_multiprocessing
