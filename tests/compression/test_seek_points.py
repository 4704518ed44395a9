"""Resuming deflate at seek points, with ISA-L and without."""

import random
import zlib

import pytest

import tfd
from tests.support.compression import framed
from tfd._compression import deflate, points, ranges
from tfd._index.layout import Index
from tfd.errors import DataWarning


@pytest.fixture(params=["isal", "zlib"], autouse=True)
def library(request, monkeypatch):
    if request.param == "zlib":
        monkeypatch.setattr(deflate, "_isal", lambda: None)
    elif "damage" not in request.node.name:  # A second try with zlib would hide a fault.
        monkeypatch.delattr(deflate, "_Resumed")
    monkeypatch.setattr(ranges, "_CACHE_WEIGHT", 0)


def mixed(count):
    """Stretches that deflate stores as they are, among others that it codes."""
    rng = random.Random(0)
    words = [rng.randbytes(3).hex().encode() for _ in range(200)]
    return [
        rng.randbytes(20_000) if number % 100 > 70 else b" ".join(rng.choices(words, k=3000))
        for number in range(count)
    ]


def test_every_bit_offset_and_both_kinds_of_window(tmp_path):
    records, path, packer = mixed(400), tmp_path / "a.tfrecord", zlib.compressobj(1, wbits=31, memLevel=5)
    path.write_bytes(packer.compress(framed(records)) + packer.flush())
    dataset = tfd.Dataset(path)
    index = Index(str(tmp_path / "a.index"))
    found = index.piece("points", 0)
    assert set(found["bit"] % 8) == set(range(8))
    assert set(found["inside"]) == {points.MEMBER, points.INSIDE, points.PACKED}
    assert len(index.piece("windows", 0)) < len(framed(records)) / 11
    assert [dataset.raw(number) for number in range(len(records))] == records


def test_records_just_before_damage(tmp_path):
    records, path, packer = mixed(40), tmp_path / "a.tfrecord", zlib.compressobj(1, wbits=31)
    path.write_bytes(packer.compress(framed(records)) + packer.flush(zlib.Z_SYNC_FLUSH) + b"\xff" * 50)
    with pytest.warns(DataWarning):
        dataset = tfd.Dataset(path, on_corrupt="skip")
    assert [dataset.raw(number) for number in range(len(dataset))] == records
