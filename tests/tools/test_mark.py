"""The mark that convert leaves on an output is a stored format."""

import os

import pytest

from tfd._storage.local import local
from tfd._tools.convert import mark

VERSION_1 = b'[[3, 1000000000], "the archive", 7, ["LICENSE"], true]'


def test_a_version_1_mark_is_read(tmp_path):
    output = tmp_path / "a.tfrecord"
    output.write_bytes(b"abc")
    os.utime(output, (1, 1))
    try:
        os.setxattr(output, "user.tfd.converted.1", VERSION_1)
    except (AttributeError, OSError):
        pytest.skip("this file system has no extended attributes")
    assert mark.read_mark(local(output)) == ("the archive", 7, ("LICENSE",), True)
