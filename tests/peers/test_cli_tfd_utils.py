"""The command prints the lines, and saves the files, that tfd-utils' command does."""

import os

import pytest

from tests import support

pytestmark = pytest.mark.skipif(not support.TFD_UTILS.is_dir(), reason="tfd-utils is not installed")

FEATURES = {
    "key": "k",
    "image": [b"\xff\xd8j", b"\x89PNG\r\n\x1a\np", b"GIF89ag"],
    "text": ["é", "two"],
    "blob": b"\xfe",
    "label": [1, -2],
    "score": [0.1, 3.0],
}


def outcome(package, folder, line):
    support.write_records(folder / "a.tfrecord", [support.example(FEATURES)])
    code = f"import sys; sys.path.append({str(support.TFD_UTILS)!r}); from {package}.cli import main; main()"
    support.run_python(code, "prebuild", "a.tfrecord", cwd=folder)
    lines = support.run_python(code, *line.split(), cwd=folder).stdout.splitlines()
    files = {name: (folder / name).read_bytes() for name in os.listdir(folder) if name.startswith("k_")}
    # tfd-utils prints features in no fixed order, and its progress among them.
    return sorted(line for line in lines if "index" not in line.lower()), files


@pytest.mark.parametrize(
    "line",
    ["list a.tfrecord", "extract a.tfrecord k", *(f"get a.tfrecord:k:{name}" for name in FEATURES)],
)
def test_same_output(tmp_path, line):
    ours = outcome("tfd", tmp_path / "ours", line)
    assert ours[0]
    assert ours == outcome("tfd_utils", tmp_path / "theirs", line)
