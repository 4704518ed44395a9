"""The page of `tfd stats -o`."""

import json
import re

import pytest

import tfd
from tfd.cli import main


@pytest.fixture
def data(tmp_path):
    with tfd.TFRecordWriter(tmp_path / "a.tfrecord") as writer:
        for n in [1, 1, 1, 1, 3, 3]:
            writer.write({"n": n})
    return tmp_path / "a.tfrecord"


def test_bars_have_the_counts(data, capfd):
    page = data.with_name("report.html")
    assert main(["stats", str(data), "-o", str(page), "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["records"] == 6
    bars = re.findall(r'height: (\d+)%" title="(.*?)"', page.read_text())
    assert bars == [("100", "1: 4"), ("0", "2: 0"), ("50", "3: 2")]
    assert main(["stats", str(data), "-o", str(page), "--sample", "2"]) == 0
    assert "drawn from 6" in page.read_text()


def test_the_page_never_replaces_data(data):
    before = data.read_bytes()
    assert main(["stats", str(data), "-o", str(data)]) == 2
    assert data.read_bytes() == before
