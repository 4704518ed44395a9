"""Indexes on mounts that lack something: renaming, rewriting or mapping a file."""

import errno
import json
import os
import time

import pytest

import tfd
from tests.support import assert_holds, write_shards
from tfd import TFRecordRandomAccess, _core
from tfd._index import derived


def refusal(code):
    return OSError(code, os.strerror(code))


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """A folder that is not on a local disk."""
    folder = tmp_path / "mount"
    folder.mkdir()
    monkeypatch.setenv("TFD_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(derived, "is_local_disk", lambda path: not path.startswith(str(folder)))
    return folder


def is_in(folder, descriptor):
    return any(os.path.samestat(os.fstat(descriptor), path.stat()) for path in folder.iterdir())


def refuse_renames(folder, monkeypatch):
    real = os.replace

    def replace(source, target):
        if str(target).startswith(str(folder)):
            raise refusal(errno.ENOSYS)
        real(source, target)

    monkeypatch.setattr(os, "replace", replace)


def refuse_rewrites(folder, monkeypatch):
    real = os.pwrite

    def pwrite(descriptor, data, offset):
        if is_in(folder, descriptor) and offset != os.fstat(descriptor).st_size:
            raise refusal(errno.EINVAL)
        return real(descriptor, data, offset)

    monkeypatch.setattr(os, "pwrite", pwrite)


@pytest.mark.parametrize("restrict", [refuse_renames, refuse_rewrites])
def test_the_index_goes_to_the_cache_and_nothing_stays_on_the_mount(mount, monkeypatch, restrict):
    paths, keys = write_shards(mount)
    restrict(mount, monkeypatch)
    reader = TFRecordRandomAccess(mount)
    assert_holds(reader, keys)
    assert reader.index_file.startswith(os.environ["TFD_CACHE_DIR"])
    assert sorted(mount.iterdir()) == paths
    with pytest.raises(OSError, match=r"cannot rewrite or rename.*--index-file"):
        tfd.prebuild(mount)


def test_a_lock_that_was_left_on_such_a_mount_is_not_waited_for(mount, monkeypatch):
    _, keys = write_shards(mount)
    index_file = TFRecordRandomAccess(mount).index_file
    os.remove(index_file)
    with open(index_file + ".lock", "w") as lock:
        json.dump({"host": "elsewhere", "pid": 1, "heartbeat": time.time()}, lock)
    refuse_renames(mount, monkeypatch)
    monkeypatch.setattr(time, "sleep", lambda seconds: pytest.fail("It waited."))
    assert_holds(TFRecordRandomAccess(mount), keys)


def test_a_mount_that_refuses_to_map_still_holds_the_index(mount, monkeypatch):
    _, keys = write_shards(mount)
    real, refused = _core.IndexMap, []

    def index_map(descriptor, *arguments):
        if is_in(mount, descriptor):
            refused.append(descriptor)
            raise refusal(errno.ENODEV)
        return real(descriptor, *arguments)

    monkeypatch.setattr(_core, "IndexMap", index_map)
    for build in ("auto", "never"):
        refused.clear()
        reader = TFRecordRandomAccess(mount, build=build)
        assert_holds(reader, keys)
        assert refused
        assert os.path.dirname(reader.index_file) == str(mount)
