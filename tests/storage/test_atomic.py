import errno
import os
import stat
import textwrap
from pathlib import Path

import pytest

from tests.support import run_python
from tfd._storage.atomic import AtomicFile


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "data"
    path.write_bytes(b"old")
    return path


def run(code, path):
    script = "import os, sys\nfrom tfd._storage.atomic import AtomicFile\npath = sys.argv[1]\n"
    run_python(script + textwrap.dedent(code), path)


def folder(path):
    return {entry.name: entry.read_bytes() for entry in path.parent.iterdir()}


@pytest.mark.parametrize("sync", [False, True])
def test_content_appears_at_commit(path, sync):
    with AtomicFile(path, sync=sync) as out:
        out.file.write(b"new")
        out.file.seek(0)
        assert out.file.read() == b"new"
        assert path.read_bytes() == b"old"
        assert Path(out.temp_path).match(f"{path.parent}/.data.*.tfd-tmp")
    out.commit()
    out.discard()
    assert folder(path) == {"data": b"new"}


def test_sync_covers_the_file_then_its_folder(path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, path.read_bytes())))
    with AtomicFile(path, sync=True) as out:
        out.file.write(b"new")
    assert synced == [(path.stat().st_ino, b"old"), (path.parent.stat().st_ino, b"new")]


def test_exception_keeps_the_old_file(path):
    with pytest.raises(KeyError), AtomicFile(path) as out:
        out.file.write(b"new")
        raise KeyError
    assert folder(path) == {"data": b"old"}


def test_dropped_object_leaves_nothing(path):
    out = AtomicFile(path)
    out.file.write(b"new")
    del out
    assert folder(path) == {"data": b"old"}


def test_caller_may_close_the_file(path):
    with AtomicFile(path, sync=True) as out, out.file as file:
        file.write(b"new")
    assert folder(path) == {"data": b"new"}


def test_new_file_follows_umask_and_replaced_file_keeps_its_mode(path):
    path.chmod(0o600)
    new = path.with_name("new")
    previous = os.umask(0o002)
    try:
        AtomicFile(path).commit()
        AtomicFile(new).commit()
    finally:
        os.umask(previous)
    assert stat.S_IMODE(new.stat().st_mode) == 0o664
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.mark.parametrize("name", ["x" * 255, "語" * 85])
def test_longest_name(tmp_path, name):
    AtomicFile(tmp_path / name).commit()
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize("target", ["data", "not-there-yet"])
def test_symlink_is_written_through(path, target):
    link = path.with_name("link")
    link.symlink_to(target)
    with AtomicFile(link) as out:
        out.file.write(b"new")
    assert link.is_symlink()
    assert path.with_name(target).read_bytes() == b"new"


def test_change_of_directory_does_not_move_the_file(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    with AtomicFile("data") as out:
        out.file.write(b"new")
        monkeypatch.chdir(path.parent.parent)
    assert folder(path) == {"data": b"new"}


@pytest.mark.parametrize(
    ("name", "code"),
    [("no/data", errno.ENOENT), ("no/", errno.ENOENT), (".", errno.EISDIR), ("pipe", errno.EINVAL)],
)
def test_unusable_destination_is_named_at_once(tmp_path, name, code):
    os.mkfifo(tmp_path / "pipe")
    path = f"{tmp_path}/{name}"
    with pytest.raises(OSError) as caught:
        AtomicFile(path)
    assert (caught.value.errno, caught.value.filename) == (code, path)
    assert os.listdir(tmp_path) == ["pipe"]


def test_failed_rename_is_named_and_cleaned_up(tmp_path):
    out = AtomicFile(tmp_path / "data")
    (tmp_path / "data").mkdir()
    with pytest.raises(IsADirectoryError) as caught:
        out.commit()
    assert caught.value.filename == str(tmp_path / "data")
    assert os.listdir(tmp_path) == ["data"]


def test_failed_write_is_never_committed(path):
    code = """
        import pytest, resource
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        out = AtomicFile(path)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        with pytest.raises(OSError) as caught:
            out.file.write(bytes(1_000_000))
        assert caught.value.filename == path
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        with pytest.raises(OSError):
            out.commit()
    """
    run(code, path)
    assert folder(path) == {"data": b"old"}


@pytest.mark.parametrize("action", ["out.commit()", "out.discard()", "del out", "pass"])
def test_forked_child_leaves_the_file_alone(path, action):
    code = f"""
        out = AtomicFile(path)
        out.file.write(b"new")
        if os.fork() == 0:
            {action}
            sys.exit()
        assert os.wait()[1] == 0
        assert open(path, "rb").read() == b"old"
        assert os.path.getsize(out.temp_path) == 0
        out.commit()
    """
    run(code, path)
    assert folder(path) == {"data": b"new"}
