"""Writers on storage that takes their bytes but cannot publish them."""

import errno
import os

import pytest

import tfd
from tests.support import frame, run_python
from tests.support.convert import write_tar
from tfd import wds


def write_shards(bucket, records):
    with tfd.ShardedWriter(bucket.url("d/t"), max_records=1, index=False) as writer:
        for record in records:
            writer.write(record)


@pytest.mark.parametrize(
    ("denied", "older_set_is_whole"),
    [
        ("list-type", True),
        (r"PUT d/\.t.*/old-1-t-00001", True),
        ("PUT d/t-00001-of-00003", True),
        ("DELETE d/t-", True),
        ("PUT d/t-", False),
    ],
    ids=["no listing", "an old shard's copy", "a new shard's copy", "no deleting", "no copy back either"],
)
def test_uploaded_shards_outlive_a_failed_close(s3, denied, older_set_is_whole):
    old, new = [b"old 0", b"old 1"], [b"new 0", b"new 1", b"new 2"]
    write_shards(s3, old)
    s3.denied = denied
    with pytest.raises(PermissionError) as caught:
        write_shards(s3, new)
    s3.denied = None
    keys = s3.keys()
    hidden = [key for key in keys if "/." in key]
    assert s3.url(os.path.dirname(hidden[0])) in str(caught.value)
    assert [s3.get(key) for key in hidden] == list(map(frame, new if older_set_is_whole else new + old))
    assert [s3.get(key) for key in keys if key not in hidden] == list(map(frame, old * older_set_is_whole))


def test_an_upload_at_exit_can_resolve_a_host_name(s3, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.endpoint.replace("127.0.0.1", "localhost"))
    code = "import sys, tfd; w = tfd.ShardedWriter(sys.argv[1], max_records=1); w.write(b'a'); w.write(b'b')"
    code += "; v = tfd.TFRecordWriter(sys.argv[1]); v.write(b'c')"
    stderr, (first, *_, published) = run_python(code, s3.url("t")).stderr, (keys := s3.keys())
    assert s3.url(os.path.dirname(first)) in stderr and published == "t"
    assert [s3.get(key) for key in keys] == [frame(b) for b in (b"a", b"b", b"c")]


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """A folder in which, as on Mountpoint for S3, nothing can be renamed or linked."""

    def unsupported(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    write_tar(tmp_path / "a.tar", {"a.txt": b"a"})
    for name in ("rename", "replace", "link"):
        monkeypatch.setattr(os, name, unsupported)
    (tmp_path / "mount").mkdir()
    return tmp_path / "mount"


@pytest.mark.parametrize(
    "start",
    [
        lambda mount: tfd.TFRecordWriter(mount / "a"),
        lambda mount: tfd.ShardedWriter(mount / "a"),
        lambda mount: wds.TarWriter(mount / "a.tar"),
        lambda mount: wds.ShardWriter(mount / "%d.tar"),
        lambda mount: tfd.convert(mount.parent / "a.tar", mount),
        lambda mount: tfd.repair(mount.parent / "a.tar", mount / "a.tar"),
    ],
)
def test_a_mount_without_rename_is_refused_at_the_start(mount, start):
    with pytest.raises(OSError, match="cannot rename.*URL.*/mount/"):
        start(mount)
    assert os.listdir(mount) == []


def test_writing_in_place_needs_no_rename(mount):
    with tfd.TFRecordWriter(mount / "a", atomic=False) as writer:
        writer.write(b"a")
    assert (mount / "a").read_bytes() == frame(b"a")
