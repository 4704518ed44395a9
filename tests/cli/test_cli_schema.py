"""The schema in `tfd info`."""

import json
import os

import pytest

from tests import support
from tests.support import entry, example, feature, field, write_records
from tests.support.convert import write_tar

NOTE = "             (from the first records; `tfd stats` reads them all)"


def schema(run, *words):
    return json.loads(run("info", *words, "--json").data)["schema"]


def after_index(run, path):
    lines = run("info", path).lines
    return lines[[line.startswith("Index:") for line in lines].index(True) + 1 :]


def test_examples(run):
    rows = [example(key=f"k{n}", vec=[0.5, 1.5], tokens=[7] * n) for n in (1, 3)]
    path = write_records("a.tfrecord", rows)
    assert after_index(run, path) == [
        "Features:    key     string",
        "             tokens  int64[variable]",
        "             vec     float32[2]",
        NOTE,
    ]
    assert schema(run, path) == {
        "features": {
            "key": {"dtype": "string", "shape": []},
            "tokens": {"dtype": "int64", "shape": None},
            "vec": {"dtype": "float32", "shape": [2]},
        },
        "feature_lists": {},
    }


def test_sequence_examples(run):
    steps = field(1, feature([1.0, 2.0])) * 3
    path = write_records("a.tfrecord", [example(id=1) + field(2, entry("xy", steps))])
    assert after_index(run, path) == ["Features:    id  int64", "Lists:       xy  float32[2]", NOTE]
    assert schema(run, path)["feature_lists"] == {"xy": {"dtype": "float32", "shape": [2]}}


@pytest.mark.parametrize("payload", [b"\xff\xfe", b"plain text", b"\x08\x01"])
def test_other_payloads_have_none(run, payload):
    path = write_records("a.tfrecord", [payload])
    what, how = after_index(run, path)
    assert "none: the first record is not an Example" in what and "tfd.Dataset(files, " in how
    assert schema(run, path) is None


def test_a_feature_of_two_types_is_a_warning(run):
    result = run("info", write_records("a.tfrecord", [example(n=1), example(n="one")]), "--json")
    assert (result.status, json.loads(result.data)["schema"]) == (0, None)
    assert "no common schema" in result.err and "'n'" in result.err


def test_damage_is_told_once(run):
    path = write_records("a.tfrecord", [example(key=key) for key in "abc"])
    support.flip(path, os.path.getsize(path) // 2)
    result = run("info", path, "--on-corrupt", "skip")
    assert result.lines[-2:] == ["Features:    key  string", NOTE]
    assert result.err.count("warning") == 1


def test_tar_fields_follow_the_key_rule(run, tmp_path):
    write_tar(tmp_path / "s.tar", {"a.txt": b"1", "a.seg.png": b"2", "b.cls": b"3"})
    assert after_index(run, "s.tar") == ["Fields:      cls, png, txt", NOTE]
    assert schema(run, "s.tar", "--key-rule", "first_dot") == {"fields": ["cls", "seg.png", "txt"]}
