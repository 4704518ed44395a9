"""`tfd.diff` and `tfd diff`."""

import collections
import io
import json
import random
import shutil
import tarfile

import numpy as np
import pytest

import tfd
from tests.support import example, field, flip, write_records
from tests.support.rlds import robot_at
from tfd.cli import main


@pytest.fixture
def write(tmp_path):
    def write(name, records):
        (tmp_path / name).mkdir()
        payloads = [each if isinstance(each, bytes) else example(each) for each in records]
        return str(write_records(tmp_path / name / "a.tfrecord", payloads))

    return write


def rows(*pairs):
    return [{"key": key.encode(), "txt": text.encode()} for key, text in pairs]


def counts(found):
    return found.added, found.removed, found.changed, found.same


@pytest.mark.parametrize("seed", range(12))
def test_counts_are_those_of_a_model_with_repeated_keys(write, seed):
    rng = random.Random(seed)
    a, b = (
        [(f"k{rng.randrange(12)}", str(rng.randrange(3 + seed))) for _ in range(n)] for n in (15, 9 + seed)
    )
    x, y = collections.Counter(a), collections.Counter(b)
    left, right = (collections.Counter(key for key, _ in rest.elements()) for rest in (x - y, y - x))
    expected = tuple(each.total() for each in (right - left, left - right, left & right, x & y))
    old, new = tfd.Dataset(write("a", rows(*a))), tfd.Dataset(write("b", rows(*b)))
    assert counts(tfd.diff(old, new)) == expected
    assert counts(tfd.diff(old[::-1], tfd.concat([new[4:], new[:4]]))) == expected
    assert counts(tfd.diff(old.map(dict), new)) == expected
    held = [at for at, (_, text) in enumerate(b) if text in {text for _, text in a}]
    assert tfd.diff(old, new, "content").positions["same"].tolist() == held


@pytest.mark.parametrize("by", ["key", "content"])
def test_the_order_of_features_is_no_change_and_unknown_fields_are(write, by):
    record = {"key": b"k", "x": [float("nan")], "y": [1]}
    a = write("a", [record])
    assert not tfd.diff(a, write("b", [dict(reversed(record.items()))]), by)
    assert tfd.diff(a, write("c", [example(record) + field(9, b"more")]), by)


def test_unchanged_records_are_read_only_by_content(write):
    a, b = write("a", rows(("k", "1"), ("l", "2"))), write("b", rows(("k", "1"), ("l", "3")))
    old, new = tfd.Dataset(a), tfd.Dataset(b)
    flip(b, 20)
    assert counts(tfd.diff(old, new)) == (0, 0, 1, 1)
    with pytest.raises(tfd.CorruptDataError):
        tfd.diff(old, new, "content")


def test_records_without_keys_and_an_empty_side(write):
    a, b = write("a", [b"\xff1", b"\x08\x01"]), write("b", [b"\x08\x02", b"\xff1"])
    assert counts(tfd.diff(a, b, "content")) == (1, 1, 0, 1)
    keyed = tfd.Dataset(write("c", rows(("k", "1"))))
    for bad in a, write("d", [*rows(("k", "1")), {"txt": b"2"}]):
        with pytest.raises(tfd.SchemaError, match='by="content"'):
            tfd.diff(keyed, bad)
    for by in "key", "content":
        assert counts(tfd.diff(keyed[:0], keyed, by)) == (1, 0, 0, 0)
        assert counts(tfd.diff(keyed, keyed[:0], by)) == (0, 1, 0, 0)


def test_chosen_features(write):
    a = write("a", [{"key": b"k", "txt": b"1", "n": [1]}, {"key": b"l", "n": [1]}])
    b = write("b", [{"key": b"m", "n": [1]}, {"key": b"k", "txt": b"1", "n": [2]}])
    assert tfd.diff(a, b, "content", features=["txt"]).positions["same"].tolist() == [1]
    assert counts(tfd.diff(a, b, features=["txt"])) == (1, 1, 0, 1)
    assert not tfd.diff(tfd.Dataset(a, ["txt"])[:1], tfd.Dataset(b, ["txt"])[1:])
    with pytest.raises(tfd.SchemaError, match="'text'"):
        tfd.diff(a, b, "content", features=["text"])


def test_the_command_on_tar_and_tfrecord(write, tmp_path, capsys):
    with tarfile.open(tar := str(tmp_path / "a.tar"), "w") as archive:
        for name in "klm":
            info = tarfile.TarInfo(f"{name}.txt")
            info.size = 1
            archive.addfile(info, io.BytesIO(b"1"))
    b = write("b", rows(("k", "1"), ("l", "2"), ("n", "1")))
    assert main(["diff", tar, b]) == 1
    assert capsys.readouterr().out == (
        "added: 1\n  n\nremoved: 1\n  m\nchanged: 1\n  l: txt\nsame: 1\nfeatures that differ:\n  txt: 1\n"
    )
    assert main(["diff", tar, b, "--by", "content", "--json"]) == 1
    assert [each["key"] for each in json.loads(capsys.readouterr().out)["examples"]["same"]] == ["k", "n"]
    assert main(["diff", tar, tar]) == 0
    assert main(["diff", tar, str(tmp_path / "absent")]) == 2
    assert main(["diff", tar, write("c", [b"\xff"])]) == 2
    assert "--by content" in capsys.readouterr().err


def test_a_key_that_only_one_side_knows_is_no_content(write):
    a, b = write("a", [{"id": [1], "x": [5]}, {"id": [2]}]), write("b", [{"id": [3]}, {"id": [4], "x": [5]}])
    assert counts(tfd.diff(tfd.Dataset(a, key="id"), b, "content")) == (0, 0, 0, 2)


@pytest.mark.parametrize("name", ["para_crawl/1.2.0", "bridge_dataset/1.0.0"])
def test_tfds(samples, tmp_path, name):
    ds = tfd.TFDSDataset(folder := shutil.copytree(samples / "tfds" / name, tmp_path / name))
    assert tfd.diff(ds[:1], ds, "content").positions["same"].tolist() == [0]
    assert tfd.diff(ds[:1].map(dict), ds[:2], "content").positions["same"].tolist() == [0]
    assert main(["diff", str(folder), str(folder), "--by", "content", "--split", "train"]) == 0
    assert main(["diff", str(folder), str(folder), "--split", "train"]) == 2


def test_remote(write):
    memory = pytest.importorskip("fsspec").filesystem("memory")
    memory.put(write("b", rows(("l", "3"), ("k", "1"))), "/diff/a.tfrecord")
    try:
        assert counts(tfd.diff(write("a", rows(("k", "1"), ("l", "2"))), "memory://diff/")) == (0, 0, 1, 1)
    finally:
        memory.rm("/diff", recursive=True)


def test_views_compare_their_samples(write):
    a = tfd.Dataset(write("a", rows(("k", "1"), ("l", "2"))))
    assert not tfd.diff(a, tfd.Dataset(a.files, {"txt": tfd.FixedLenFeature([], "string")}))
    more = tfd.Dataset(write("b", [{"key": b"l", "n": [1]}, {"key": b"k", "n": [2]}]))
    assert tfd.diff(a, tfd.join(a, more)).features == {"n": 2}


@pytest.mark.parametrize(
    "form",
    [
        np.int32,
        np.uint16,
        np.float16,
        np.float64,
        lambda x: x > 0,
        lambda x: x.reshape(2, 2),
        np.ndarray.tolist,
    ],
)
def test_a_view_equals_its_saved_copy(write, tmp_path, form):
    ds = tfd.Dataset(write("a", [{"key": b"a", "x": [0, 1, 2, 300]}, {"key": b"b", "x": [1, 1, 2, 44]}]))
    view = ds.map(lambda sample: {**sample, "x": form(sample["x"])})
    saved = view.write(tmp_path / "b/part")
    assert tfd.diff(view, saved).same == tfd.diff(view, saved, by="content").same == 2


def test_a_spec_hides_no_leak(write):
    path = write("a", [{"x": [1, 2, 3, 4], "words": b"a", "other": [1]}])
    spec = {"x": tfd.FixedLenFeature([2, 2], "int64"), "words": tfd.FixedLenFeature([], "string")}
    assert tfd.diff(path, tfd.Dataset(path, spec), by="content", features=list(spec)).same == 1


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (1, 257),
        (-1, 255),
        (-1, np.uint64(2**64 - 1)),
        (2**62, 2**62 + 1),
        (0.1, np.float32(0.1)),
        (1, 1.0),
        ([2**63, 1], [2**63 + 1, 1]),
    ],
)
def test_numbers_that_a_cast_would_confuse_differ(write, old, new):
    ds = tfd.Dataset(write("a", rows(("a", "one"))))
    assert tfd.diff(ds.map(lambda _: {"x": old}), ds.map(lambda _: {"x": new})).changed == 1


def test_tar_leaks_are_found_under_other_keys_in_chosen_fields(tmp_path):
    for name in "ab":
        with tfd.wds.TarWriter(str(tmp_path / f"{name}.tar")) as writer:
            writer.write({"__key__": name, "txt": "same", "cls": name.encode()})
    sides = (tfd.Dataset(tmp_path / f"{name}.tar", ["txt"]) for name in "ab")
    assert tfd.diff(*sides, by="content").same == 1


def test_text_with_a_shape_matches_its_record(tmp_path):
    with tfd.TFRecordWriter(path := tmp_path / "a.tfrecord") as writer:
        writer.write({"s": ["a", "b", "c", "d"]})
    shaped = tfd.Dataset(path, {"s": tfd.FixedLenFeature([2, 2], "string")})
    assert tfd.diff(shaped, path, by="content").same == 1


def test_transformed_episodes_match_the_directory_that_they_were_saved_to(tmp_path):
    kept = tfd.TFDSDataset(robot_at(tmp_path / "old")).map_steps(
        lambda s: {"action": -s["action"]}, reads=["action"]
    )
    kept.write(tmp_path / "new")
    found = tfd.diff(kept, tmp_path / "new", by="content")
    assert found.same == len(kept) and not found


@pytest.mark.parametrize(("values", "dtype"), [(range(6), "int64"), ("abcdef", "string")])
def test_a_feature_list_s_steps_count(tmp_path, values, dtype):
    stored, specified = [], []
    for step in [], [2], [3]:
        with tfd.TFRecordWriter(path := tmp_path / f"{sum(step)}.tfrecord") as writer:
            writer.write({"key": "k"}, feature_lists={"s": np.reshape(list(values), [-1, *step]).tolist()})
        stored.append(tfd.Dataset(path).map(dict))
        specified.append(tfd.Dataset(path, {"s": tfd.FixedLenSequenceFeature(step, dtype)}))
    for sides in stored, specified:
        same = [[tfd.diff(a, b, by="content", features=["s"]).same for b in stored] for a in sides]
        assert same == np.eye(3).tolist()
