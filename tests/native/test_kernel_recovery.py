"""The kernel's readers hand their faults to `recover`, and repeat the call on the reader that it returns."""

import struct

import numpy as np
import pytest

from tests import support
from tests.support import tar as tar_support
from tfd import _core

FIRST = np.zeros(1, np.int64)
PAYLOAD = support.example(text="value")
HEADER = tar_support.header("a.text", 5)


@pytest.fixture
def make_reader(tmp_path):
    """Makes a reader of one row, with the key "a". `damage` is None, "index", "shard" or "missing"."""

    def make(format, damage=None, recover=None):
        file = 7 if damage == "index" else 0
        if format == "tar":
            data, row = HEADER + tar_support.padded(b"value"), (0, 1, 0, file, 2)
        else:
            data, row = support.frame(PAYLOAD), (0, len(PAYLOAD), support.masked_crc(PAYLOAD), file, 2)
        shard, index = tmp_path / f"shard-{damage}", tmp_path / f"index-{damage}"
        if damage != "missing":
            shard.write_bytes(bytes(len(data)) if damage == "shard" else data)
        sections = [
            np.array([row], _core.ROW).tobytes(),
            b"a\0",
            struct.pack("<Q", 0),
            struct.pack("<QQ", (_core.hash_key(b"a") << 40) % 2**64 + 1, 0),
            struct.pack("<QQ", 0, 1),
            np.array([(0, 5, 5, 512, _core.crc32c(HEADER), 0, 4, 0, 0)], _core.MEMBER).tobytes(),
            b"text\0",
        ]
        index.write_bytes(b"".join(section.ljust(64, b"\0") for section in sections))
        rows, keys, starts, slots, partitions, members, fields = (
            (64 * number, len(section)) for number, section in enumerate(sections)
        )
        with index.open("rb") as opened:
            mapped = _core.IndexMap(opened.fileno(), 64 * len(sections))
        table = _core.KeyTable(mapped, rows, keys, starts, slots, partitions)
        shards = _core.Shards([bytes(shard)], False, 1)
        if format == "tar":
            return _core.Samples(table, shards, members, starts, fields, starts, recover)
        return _core.Records(table, shards, True, recover)

    return make


@pytest.mark.parametrize(
    "format, call, expected",
    [
        ("tfrecord", lambda reader: reader.find("a"), 0),
        ("tfrecord", lambda reader: reader.raw_at(0), PAYLOAD),
        ("tfrecord", lambda reader: reader.raw("a"), PAYLOAD),
        ("tfrecord", lambda reader: reader.feature("a", "text"), b"value"),
        ("tfrecord", lambda reader: reader.feature_list("a", "text"), [b"value"]),
        ("tfrecord", lambda reader: reader.gather(FIRST).size, len(PAYLOAD)),
        ("tfrecord", lambda reader: reader.gather(["a"]).size, len(PAYLOAD)),
        ("tfrecord", lambda reader: reader.array("a", "text").tolist(), [b"value"]),
        ("tfrecord", lambda reader: reader.sample_at(0, None, True)["text"], [b"value"]),
        ("tfrecord", lambda reader: reader.extents(FIRST, FIRST).tolist(), [(0, 0, 0, len(PAYLOAD) + 16)]),
        ("tar", lambda reader: reader.find("a"), 0),
        ("tar", lambda reader: reader.sample_at(0), {"__key__": "a", "text": b"value"}),
        ("tar", lambda reader: reader.sample("a"), {"text": b"value"}),
        ("tar", lambda reader: reader.feature("a", "text"), b"value"),
        ("tar", lambda reader: list(reader.gather(FIRST, None, True)[4]), [b"value"]),
        ("tar", lambda reader: len(reader.extents(FIRST, FIRST)), 1),
        ("tar", lambda reader: list(reader.places(0)), ["text"]),
    ],
)
def test_a_call_is_repeated_on_the_reader_that_recover_returns(make_reader, format, call, expected):
    faults = []

    def recover(fault):
        faults.append(type(fault))
        return make_reader(format, "index" if len(faults) < 2 else None, recover)

    assert call(make_reader(format, "index", recover)) == expected
    assert faults == [_core.IndexFault] * 2


@pytest.mark.parametrize("format", ["tfrecord", "tar"])
@pytest.mark.parametrize(
    "damage, fault", [("index", _core.IndexFault), ("shard", _core.ReadFault), ("missing", FileNotFoundError)]
)
def test_the_fault_is_raised_as_it_is_or_replaced_without_a_trace(make_reader, format, damage, fault):
    def recover(caught):
        raise RuntimeError(type(caught))

    with pytest.raises(fault):
        make_reader(format, damage).feature("a", "text")
    with pytest.raises(RuntimeError) as raised:
        make_reader(format, damage, recover).feature("a", "text")
    assert raised.value.args == (fault,)
    assert raised.value.__context__ is None


def test_a_callers_mistake_does_not_reach_recover(make_reader):
    with pytest.raises(IndexError):
        make_reader("tfrecord", recover=pytest.fail).raw_at(1)
