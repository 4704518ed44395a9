"""A frozen index of a plain and a gzipped tar still opens, and reads without a new scan."""

import shutil

import pytest

import tfd
from tests.support import ROOT
from tests.support.tar import by_key, by_position, content, expanded, sample

LONG_KEY = "d/" + "n" * 120
PLAIN = [
    sample("ant", "jpg", "seg.png"),
    sample(LONG_KEY, "txt"),
    {"__key__": "link", "jpg": content("ant.jpg")},
    {"__key__": "holes", "bin": expanded(5000, [(1024, b"r" * 512)])},
]
# Inflated, these span several seek points.
GZIPPED = [sample(f"text{number}", "txt", size=300_000) for number in range(3)]


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(ROOT / "tests/data/tar-index-v1", tmp_path / "data")


def test_version_1_by_position(folder, io):
    assert by_position(folder, build="never", io=io) == PLAIN + GZIPPED
    for position in reversed(range(len(GZIPPED))):
        with tfd.Dataset(folder, build="never", io=io) as dataset:
            assert dataset[len(PLAIN) + position] == GZIPPED[position]


def test_version_1_by_key(folder, io):
    with pytest.warns(tfd.DataWarning, match="first_dot"):
        found = by_key(folder, build="never", io=io)
    assert found == [sample("ant", "jpg"), PLAIN[1], sample("ant.seg", "png"), *PLAIN[2:], *GZIPPED]
