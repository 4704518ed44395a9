"""The parts that users build their own pipelines from."""

import io
import os
import pickle
import random
import sys
import tarfile
import warnings

import pytest

import tfd
from tests.support.tar import member
from tests.support.wds import all_keys, keys, write_shards
from tfd import wds
from tfd.wds.cache import FileCache, url_to_cache_name
from tfd.wds.gopen import Pipe, gopen_ais, gopen_curl
from tfd.wds.tariterators import group_by_keys, tar_file_expander, tar_file_iterator, url_opener


def outcome(read, path):
    errors = []
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        found = list(read([{"url": str(path)}], lambda error: errors.append(str(error)) or True))
    return [{**sample, "__local_path__": None} for sample in found], errors, len(warned)


def in_three_stages(shards, handler):
    return group_by_keys(tar_file_expander(url_opener(shards), handler))


@pytest.mark.parametrize("seed", range(4))
def test_damage_costs_the_same_samples_as_in_one_stage(tmp_path, seed):
    rng, path = random.Random(seed), tmp_path / "0.tar"
    sizes = [0, 1, 512, 700] + [400_000] * (seed == 0)
    names = [f"{'é__'[:seed]}{key}.{field}" for key in range(9) for field in "xyZ"]
    whole = b"".join(member(name, b"a" * rng.choice(sizes)) for name in ["__meta__/a.x", *names]) + bytes(
        1024
    )
    for _ in range(40):
        data, at = (
            bytearray(whole),
            rng.choice([rng.randrange(len(whole)), rng.randrange(0, len(whole), 512)]),
        )
        data[at] ^= 1
        path.write_bytes(rng.choice([whole, data, whole[:at]]))
        assert outcome(in_three_stages, path) == outcome(wds.tarfile_samples, path)


def test_members_of_links_folders_and_streams(tmp_path):
    with tarfile.open(tmp_path / "0.tar", "w") as archive:
        for name, kind in ("d", tarfile.DIRTYPE), ("d/a.X", tarfile.REGTYPE), ("README", tarfile.LNKTYPE):
            info = tarfile.TarInfo(name)
            info.type, info.linkname, info.size = kind, "d/a.X", kind == tarfile.REGTYPE
            archive.addfile(info, io.BytesIO(b"1"))
    with open(tmp_path / "0.tar", "rb") as file:
        assert list(tar_file_iterator(file)) == [
            {"fname": name, "data": b"1"} for name in ("d/a.X", "README")
        ]
    stream = io.BytesIO((tmp_path / "0.tar").read_bytes())
    found = tar_file_iterator(stream, "R", rename_files=str.lower)
    assert list(found) == [{"fname": "d/a.x", "data": b"1"}]


@pytest.mark.parametrize("size", [100, 700, 1100])
def test_errors_are_of_both_kinds(tmp_path, size):
    ds = wds.WebDataset(write_shards(tmp_path, 2))
    with pytest.raises(KeyError, match="^Sample '0-0'") as missing:
        list(ds.map_dict(png=int))
    os.truncate(tmp_path / "0.tar", size)
    with pytest.raises(tarfile.ReadError) as cut:
        list(ds)
    assert isinstance(missing.value, tfd.SchemaError) and isinstance(cut.value, tfd.CorruptDataError)
    assert pickle.loads(pickle.dumps(cut.value)).path == cut.value.path


def test_a_count_of_0_repeats_nothing():
    assert [list(wds.repeatedly([[[1]]], **{n: 0})) for n in ("nepochs", "nbatches", "nsamples")] == [[]] * 3


def test_setting_the_epoch_of_resampled_shards():
    shards = wds.ResampledShards("{0..99}", 9, deterministic=True)
    first, second = list(shards), list(shards)
    shards.epoch = 0
    assert list(shards) == second != first and shards.epoch == 1


def test_the_memory_cache_is_apart_for_each_worker_and_safe_from_later_stages(tmp_path):
    ds = wds.WebDataset(write_shards(tmp_path)).mcached().map_dict(txt=bytes.decode)
    loader = wds.WebLoader(ds, None, num_workers=2, tensors=False)
    first = list(loader)
    (tmp_path / "0.tar").unlink()
    assert list(loader) == first and sorted(keys(first)) == all_keys()


def test_the_file_cache(tmp_path):
    write_shards(tmp_path, 1)
    cache, url = FileCache(tmp_path / "cache"), f"pipe:cat {tmp_path}/0.tar"
    first = list(group_by_keys(tar_file_expander(cache([url]))))
    (tmp_path / "0.tar").write_text("an error page")
    assert keys(first) == all_keys(1) and first[0]["__local_path__"] == cache.get_file(url)
    with pytest.raises(tfd.InputError, match="validator refused"):
        cache.get_file(url + " ")
    wds.LRUCleanup(tmp_path / "cache", 0).cleanup()
    assert not os.path.exists(first[0]["__local_path__"])


@pytest.mark.parametrize(("mode", "left"), [("keep", ["0.tar._done_", "1.tar._done_"]), ("unlink", [])])
def test_a_folder_of_shards_is_used_up(tmp_path, mode, left):
    write_shards(tmp_path, 2)
    (tmp_path / "1.tar").rename(tmp_path / "1.tar._99999999_")  # A process that has ended claimed it.
    shards = wds.shardlists.DirectoryShardList(tmp_path, poll=None, mode=mode)
    assert sorted(keys(wds.tarfile_samples(shards))) == all_keys(2)
    assert sorted(os.listdir(tmp_path)) == left


def test_enforce_security(monkeypatch):
    monkeypatch.setattr(wds.utils, "enforce_security", True)
    with pytest.raises(tfd.InputError, match="enforce_security"):
        wds.gopen("pipe:true")


def test_cleanup_deletes_only_downloads(tmp_path):
    write_shards(tmp_path, 2)
    wds.LRUCleanup(tmp_path, 0).cleanup()
    paths = sorted(FileCache(tmp_path).get_file(f"pipe:cat {tmp_path}/{n}.tar") for n in range(2))
    wds.LRUCleanup(tmp_path, os.path.getsize(paths[1]), keyfn=str).cleanup()
    assert set(map(str, tmp_path.glob("[!.]*"))) == {paths[1], f"{tmp_path}/0.tar", f"{tmp_path}/1.tar"}


def test_cache_names_differ_where_urls_differ_only_in_secrets():
    names = {url_to_cache_name(f"pipe:get {'a' * size} --token=secret{n}") for n in "12" for size in (1, 400)}
    assert len(names) == 4 and all("secret" not in name and len(name) < 200 for name in names)


def test_a_folder_of_shards_loses_none(tmp_path):
    (tmp_path / "a.tar").write_text("old")
    shards = iter(wds.shardlists.DirectoryShardList(tmp_path, poll=None, mode="keep"))
    next(shards)
    (tmp_path / "a.tar").write_text("new")
    shards.close()
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a.tar": "new", "a-1.tar": "old"}


@pytest.mark.parametrize("folder", ["", "d/"])
def test_macos_members_split_no_sample(tmp_path, folder):
    names = [f"{folder}{start}{key}.{field}" for key in "012" for field in "xy" for start in ("._", "")]
    whole = b"".join(member(name, b"a") for name in names) + bytes(1024)
    for size in range(600, len(whole) + 1024, 1024):
        (tmp_path / "0.tar").write_bytes(whole[:size])
        found = outcome(in_three_stages, tmp_path / "0.tar")[0]
        assert all({"x", "y"} <= sample.keys() for sample in found)
    assert keys(found) == [folder + key for key in "012"]


def test_a_command_that_fails_after_a_whole_archive(tmp_path):
    write_shards(tmp_path, 1)
    [error] = outcome(in_three_stages, f"pipe:cat {tmp_path}/0.tar; false --token=secret")[1]
    assert "secret" not in error


def test_openers_run_a_shell_only_when_asked():
    with Pipe(["echo", "$0; a"], mode="rb") as quoted, Pipe("echo a; echo b", mode="r", shell=True) as run:
        assert (quoted.read(), run.read()) == (b"$0; a\n", b"a\nb\n")
    for opener in gopen_curl, gopen_ais:
        with pytest.raises(tfd.InputError, match="not a remote URL"):
            opener("pipe:true")


def test_an_own_opener_can_call_the_default_one(monkeypatch):
    with wds.gopen("memory://own-opener", "wb") as file:
        file.write(b"1")
    monkeypatch.setitem(wds.gopen_schemes, "memory", gopen_curl)
    with wds.gopen("memory://own-opener") as file:
        assert file.read() == b"1"


def test_the_pytorch_names_without_pytorch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.utils.data", None)
    assert wds.pytorch.__getattr__.__wrapped__("IterableDataset").__module__ == "tfd.wds.pytorch"
