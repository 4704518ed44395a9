"""What right answers alone do not show: how files are read, on how many threads, and under what lock."""

import json
import os
import shlex
import shutil
import threading
import time
from pathlib import Path

import pytest

import tfd
from tests.support import (
    ROOT,
    assert_holds,
    example,
    keyed,
    run_python,
    write_keyed,
    write_records,
    write_shards,
)
from tests.support.tar import write_tar
from tfd import TFRecordRandomAccess, _core
from tfd._index import container, lock, scanning
from tfd._read import table as source
from tfd._util import machine as mounts
from tfd.cli import main

needs_proc = pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")


@pytest.fixture
def mount(monkeypatch):
    """`mount(kind)` makes every path seem to lie on a file system of that type."""

    def mount(kind):
        monkeypatch.setattr(mounts, "_mounts", lambda: [("/", kind)])
        monkeypatch.setattr(mounts, "_local_devices", {})

    mount("ext4")
    return mount


def held(paths):
    """How many of the files are mapped, and how many are open."""
    maps = Path("/proc/self/maps").read_text()
    opened = {os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")}
    return sum(str(path) in maps for path in paths), sum(str(path) in opened for path in paths)


def same_hash(start):
    """A key of 16 bytes whose second word cancels what its first did to the hash's state."""
    product = ((0x243F6A8885A308D3 + 16) ^ int.from_bytes(start, "little")) * 0x9E3779B97F4A7C15
    return start + ((product >> 64) ^ (product & (2**64 - 1)) ^ 1).to_bytes(8, "little")


def test_keys_of_one_hash_are_told_apart(tmp_path, io):
    *keys, absent = (same_hash(b"key %04d" % n) for n in range(4))
    assert len({_core.hash_key(key) for key in [*keys, absent]}) == 1
    path = write_keyed(tmp_path / "a.tfrecord", keys)
    reader = TFRecordRandomAccess(path, io=io, on_duplicate="error")
    assert [reader.get_raw(key) for key in keys] == list(map(keyed, keys))
    assert list(reader.get_batch(keys, {"key": tfd.FixedLenFeature((), bytes)})["key"]) == keys
    assert tfd.Dataset(path, io=io).positions(keys).tolist() == [0, 1, 2]
    assert absent not in reader and reader.get_raw(absent) is None


def test_a_section_from_a_later_release_is_passed_over(tmp_path, monkeypatch):
    _, keys = write_shards(tmp_path)
    finish = container.ContainerWriter.finish
    with monkeypatch.context() as patch:
        patch.setattr(
            container.ContainerWriter, "finish", lambda self: self.add("later", [b"table"]) or finish(self)
        )
        index_file = TFRecordRandomAccess(tmp_path).index_file
    assert_holds(TFRecordRandomAccess(tmp_path, build="never"), keys)
    assert "later" in container.Container(index_file).sections


@needs_proc
@pytest.mark.parametrize("case", ["local", "nfs4", "fuse.gcsfuse", "many", "large", "little memory"])
def test_auto_maps_only_what_is_local_few_and_fits(tmp_path, monkeypatch, mount, case):
    paths, keys = write_shards(tmp_path)
    TFRecordRandomAccess(tmp_path).close()
    size = sum(map(os.path.getsize, paths))
    if case == "many":
        monkeypatch.setattr(source, "_MAPPED_SHARDS", 2)
    elif case == "large":
        monkeypatch.setattr(source, "_MAPPED_BYTES", size - 1)
    elif case == "little memory":
        monkeypatch.setattr(source, "memory_bytes", lambda: size)
    elif case != "local":
        mount(case)
    for io, mapped in [("auto", case == "local"), ("mmap", True), ("pread", False)]:
        with TFRecordRandomAccess(tmp_path, io=io) as reader:
            assert_holds(reader, keys)
            assert held(paths) == ((3, 0) if mapped else (0, 3)), io


@needs_proc
def test_file_pool_size_bounds_the_descriptors(tmp_path):
    paths, keys = write_shards(tmp_path, 6)
    with TFRecordRandomAccess(tmp_path, file_pool_size=2, io="pread") as reader:
        assert_holds(reader, keys)
        assert held(paths) == (0, 2)


@needs_proc
@pytest.mark.parametrize("kind", ["ext4", "nfs4"])
def test_use_pread_opens_every_file_before_the_first_read(tmp_path, mount, kind):
    paths, keys = write_shards(tmp_path, 6)
    TFRecordRandomAccess(tmp_path).close()
    mount(kind)
    with TFRecordRandomAccess(tmp_path, file_pool_size=2, use_pread=True, eager_open_workers=3) as reader:
        assert held(paths) == (0, 6)
        assert_holds(reader, keys)
        assert held(paths) == (0, 6)


@pytest.mark.parametrize(
    "options, threads", [({"max_workers": 3}, 3), ({"max_workers": 3, "use_multiprocessing": False}, 1)]
)
def test_the_build_runs_on_as_many_threads_as_asked(tmp_path, monkeypatch, options, threads):
    _, keys = write_shards(tmp_path, 6)
    together, seen, scan = threading.Barrier(threads, timeout=30), set(), scanning.scan_shard

    def scan_together(*arguments):
        seen.add(threading.get_ident())
        together.wait()
        return scan(*arguments)

    monkeypatch.setattr(scanning, "scan_shard", scan_together)
    assert_holds(TFRecordRandomAccess(tmp_path, **options), keys)
    assert len(seen) == threads


@pytest.mark.parametrize("kind, cpus, workers", [("ext4", 4, 4), ("nfs4", 4, 32), ("nfs4", 24, 48)])
def test_the_default_workers_of_prebuild(tmp_path, monkeypatch, capsys, mount, kind, cpus, workers):
    write_shards(tmp_path)
    mount(kind)
    monkeypatch.setattr(scanning, "cpu_count", lambda: cpus)
    assert main(["prebuild", f"{tmp_path}/*.tfrecord"]) == 0
    assert f"Using {workers} worker threads" in capsys.readouterr().out


def test_the_times_of_the_lock():
    assert (lock.HEARTBEAT_SECONDS, lock.STALE_SECONDS) == (30, 300)


def test_a_lock_that_a_rival_overwrites_is_not_held(tmp_path, monkeypatch, mount):
    """Where O_EXCL lets two processes in, the one whose text stays in the file builds."""
    mount("nfs4")
    path, found = tmp_path / "a.index.lock", []

    def rival(_):
        found.append(json.loads(path.read_text())["token"])
        if len(found) == 1:
            path.write_text(
                json.dumps({"host": "other", "pid": 1, "token": "theirs", "heartbeat": time.time()})
            )
        else:
            path.unlink()

    monkeypatch.setattr(time, "sleep", rival)
    with lock.try_lock(str(tmp_path / "a.index")) as mine:
        assert not mine
    assert found[1:] == ["theirs"]


def test_after_prebuild_no_reader_scans(tmp_path, log):
    records, tars = tmp_path / "records", tmp_path / "tars"
    write_shards(records)
    tars.mkdir()
    write_tar(tars / "a.tar", "a.jpg", "b.jpg")
    assert main(["prebuild", str(records)]) == main(["prebuild", str(tars)]) == 0
    assert len(log("scanning")) == 4
    assert len(TFRecordRandomAccess(records)) == len(tfd.Dataset(records)) == 12
    for rule in [{}, {"key_rule": "first_dot"}, {"key_rule": "last_dot"}]:
        assert len(tfd.TarRandomAccess(tars, **rule)) == len(tfd.Dataset(tars, **rule)) == 2
    assert log("scanning") == []


@pytest.mark.parametrize("shards", [1, 6])
@pytest.mark.parametrize("own_options", [False, True])
def test_the_command_that_build_never_prints_builds_that_index(tmp_path, shards, own_options):
    paths = [
        write_records(tmp_path / f"it's {n}.tfrecord", [example(key=n, id=n)]) for n in range(shards + 1)
    ]
    options = {"key_feature_name": "id", "index_file": tmp_path / "my index"} if own_options else {}
    with pytest.raises(tfd.StaleIndexError) as caught:
        TFRecordRandomAccess(paths[:shards], build="never", **options)
    assert main(shlex.split(str(caught.value).partition("Build it with: tfd ")[2])) == 0
    assert len(TFRecordRandomAccess(paths[:shards], build="never", **options)) == shards


def test_the_errors_share_one_base():
    errors = [tfd.CorruptDataError, tfd.StaleIndexError, tfd.SchemaError, tfd.InputError]
    assert all(issubclass(error, tfd.Error) for error in errors)
    assert [error for error in errors if issubclass(error, ValueError)] == [tfd.SchemaError, tfd.InputError]


def test_a_missing_extension_fails_at_import(tmp_path):
    shutil.copytree(ROOT / "tfd", tmp_path / "tfd", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    code = """
        import sys
        # An editable install's finder would supply the checkout's extension.
        sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder)]
        import tfd
    """
    error = run_python(code, cwd=tmp_path, check=False).stderr.splitlines()[-1]
    assert error.startswith(("ImportError", "ModuleNotFoundError")) and "_core" in error


def test_an_interrupted_command_is_silent(tmp_path, monkeypatch, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(scanning, "scan_shard", interrupt)
    assert main(["keys", str(write_keyed(tmp_path / "a.tfrecord", "a"))]) == 130
    assert capsys.readouterr() == ("", "")


def test_prebuild_does_not_settle_for_the_cache(tmp_path, monkeypatch, capsys, cache_dir):
    write_shards(tmp_path)
    real_open = os.open

    def read_only(name, flags, *rest, **more):
        if flags & os.O_CREAT and str(name).startswith(str(tmp_path)):
            raise PermissionError(13, "Permission denied", name)
        return real_open(name, flags, *rest, **more)

    monkeypatch.setattr(os, "open", read_only)
    assert main(["prebuild", str(tmp_path)]) == 1
    assert "--index-file" in capsys.readouterr().err
    assert list(cache_dir.iterdir()) == []


@pytest.mark.parametrize("command", ["prebuild", "show"])
@pytest.mark.parametrize("option", ["--key=id", "--on-corrupt=skip"])
def test_options_that_a_tfds_directory_refuses(tmp_path, capsys, command, option):
    folder = shutil.copytree(ROOT / "tests/data/steps-index-v1", tmp_path / "toy")
    assert main([command, str(folder), option]) == 2
    assert "do not apply to a TFDS directory" in capsys.readouterr().err


def test_eager_open_workers_open_files_together_off_a_local_disk(tmp_path, monkeypatch):
    paths = [write_records(tmp_path / f"{n}.tfrecord", [example(key=n)]) for n in range(5)]
    asked, real = [], source.ordered_map
    monkeypatch.setattr(source, "is_local_disk", lambda path: False)
    monkeypatch.setattr(source, "ordered_map", lambda *args: asked.append(args[2]) or real(*args))
    for workers in (3, 64):
        assert (
            TFRecordRandomAccess(paths, use_pread=True, eager_open_workers=workers).get_feature(4, "key") == 4
        )
    assert asked == [3, 5]
