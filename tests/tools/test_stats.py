"""`tfd.stats` and `tfd stats`, against figures computed from the values that were written."""

import io
import json
import tarfile

import numpy as np
import pytest
from PIL import Image

import tfd
from tests.support import tfds_metadata as meta
from tfd import _stats
from tfd._features.encoding import encode_example
from tfd._stats import summaries
from tfd.cli import main


@pytest.fixture(params=[7, 1000])
def batches(request, monkeypatch):
    monkeypatch.setattr(_stats, "_BATCH_SAMPLES", request.param)


def written(folder, records, name="a"):
    with tfd.TFRecordWriter(path := str(folder / f"{name}.tfrecord")) as writer:
        for record in records:
            writer.write(
                record if isinstance(record, bytes) else tfd.dict_to_example(record).SerializeToString()
            )
    return path


def test_figures_equal_numpy(tmp_path, batches):
    rng = np.random.default_rng(0)
    rows = [rng.normal(1000, 1, rng.integers(1, 5)).astype(np.float32) for _ in range(60)]
    records = [{"key": f"k{i * 7 % 60}", "x": row, "label": i // 25} for i, row in enumerate(rows)]
    records[41]["rare"] = "é"
    found, values = tfd.stats(written(tmp_path, records)), np.concatenate(rows).astype(float)
    x, label, rare = (found["features"][name] for name in ("x", "label", "rare"))
    assert (found["records"], found["sorted_by"], found["duplicate_records"]) == (60, ["label"], 0)
    assert (x["min"], x["max"], x["approximate"]) == (values.min(), values.max(), [])
    assert (x["mean"], x["std"]) == pytest.approx((values.mean(), values.std()), rel=1e-10)
    assert x["quantiles"]["0.25"] == np.quantile(values, 0.25, method="inverted_cdf")
    assert x["histogram"]["counts"] == np.histogram(values, x["histogram"]["edges"])[0].tolist()
    assert x["lengths"]["mean"] == pytest.approx(len(values) / 60)
    assert [(each["value"], each["count"]) for each in label["common"]] == [(0, 25), (1, 25), (2, 10)]
    assert (rare["type"], rare["present"], rare["missing"], rare["bytes"]["max"]) == ("text", 1, 59, 2)


def test_estimates_are_named_and_close(tmp_path, monkeypatch):
    monkeypatch.setattr(summaries, "_MOST_DISTINCT", 512)
    monkeypatch.setattr(summaries, "_POINTS", 128)
    monkeypatch.setattr(_stats, "_BATCH_SAMPLES", 5)
    values = np.random.default_rng(0).integers(0, 100_000, (100, 200))
    values[:, :4] = 7
    x = tfd.stats(written(tmp_path, [{"x": row} for row in values]))["features"]["x"]
    assert (x["approximate"], x["distinct"]) == (["common", "histogram", "quantiles"], None)
    assert x["common"][0] == {"value": 7, "count": (values == 7).sum()}
    assert sum(x["histogram"]["counts"]) == values.size
    for share, value in x["quantiles"].items():
        assert (values <= value).mean() == pytest.approx(float(share), abs=0.02)


def test_duplicates(tmp_path, batches):
    records = [{"key": f"k{i}", "x": [i, 0.5], "y": [1, 2]} for i in range(20)]
    records += [dict(reversed(records[0].items())), records[1] | {"key": "new"}, records[2] | {"y": [2, 1]}]
    records += [{"key": "mixed", "x": "text"}]
    found = tfd.stats(written(tmp_path, records))
    assert [found[f"duplicate_{name}"] for name in ("keys", "records", "contents")] == [2, 1, 2]
    empty = {"x": np.array([], np.int64)}
    found = tfd.stats(
        written(tmp_path, [{"x": 1}, {"x": 1}, {"y": 1}, {}, {"x": 0}, {"x": 0.0}, empty], "keyless")
    )
    assert (found["duplicate_keys"], found["duplicate_records"]) == (None, 1)


def test_bad_input_gives_valid_json(tmp_path, batches, capfd):
    records = [{"m": 1, "f": [np.inf, -np.inf, np.nan, 2.0], "t": "ok", "n": np.nan, "big": 2**63 - 1}] * 8
    records += [{"m": 2.5, "t": b"\xff", "big": -(2**63)}, {"m": "three", "\x1b[2J": 1}]
    assert main(["stats", path := written(tmp_path, records), "--json"]) == 0
    found = json.loads(capfd.readouterr().out, parse_constant=pytest.fail)
    assert found == tfd.stats(path)
    m, f, t, n, big = (found["features"][name] for name in ("m", "f", "t", "n", "big"))
    assert (m["type"], m["present"], m["max"]) == ("float32 and int64 and text", 10, 2.5)
    assert (f["nan"], f["inf"], f["min"], f["max"], n["nan"], n["mean"]) == (8, 16, 2, 2, 8, None)
    assert (t["type"], t["common"][1]["value"]) == ("bytes", {"base64": "/w=="})
    assert (big["min"], big["max"]) == (-(2**63), 2**63 - 1)
    assert main(["stats", path]) == 0
    assert "nan 8, inf 16" in (text := capfd.readouterr().out) and "\x1b" not in text


@pytest.mark.slow
def test_5000_features(tmp_path):
    features = tfd.stats(written(tmp_path, [{f"f{i}": i} for i in range(5000)]))["features"]
    assert {name: (f["present"], f["max"]) for name, f in features.items()} == {
        f"f{i}": (1, i) for i in range(5000)
    }


def test_views_and_samples(tmp_path, batches):
    ds = tfd.Dataset(written(tmp_path, [{"key": f"k{i}", "x": i} for i in range(50)]))
    assert (tfd.stats(ds[:0])["records"], tfd.stats(ds[:0])["features"]) == (0, {})
    assert tfd.stats(ds[::-1])["features"]["x"]["sorted"] == "descending"
    twice = tfd.stats(tfd.concat([ds, ds[:10]]))
    assert (twice["duplicate_keys"], twice["duplicate_records"], twice["sorted_by"]) == (10, 10, [])
    mixed = tfd.mix([ds[:3], ds[3:]], [1, 1], length=30)
    assert tfd.stats(mixed)["duplicate_keys"] == 30 - len({str(sample["key"]) for sample in mixed})
    mapped = tfd.stats(ds.map(lambda s: {"a": {"b": s["x"] * 2}, "c": [True, None]}))["features"]
    assert (list(mapped), mapped["a/b"]["max"], mapped["c"]["type"]) == (["a/b", "c"], 98, "bool")
    assert list(tfd.stats(tfd.Dataset(ds.files, ["x"]))["features"]) == ["x"]
    drawn = tfd.stats(ds, sample=20)
    assert (drawn["records"], drawn["sampled_from"], drawn["features"]["x"]["distinct"]) == (20, 50, 20)
    assert drawn == tfd.stats(ds, sample=20) != tfd.stats(ds, sample=20, seed=1)
    assert tfd.stats(ds, sample=50) == tfd.stats(ds)


def test_feature_lists(tmp_path, batches):
    record = tfd.train.SequenceExample()
    for step in [1, 2], [3]:
        record.feature_lists.feature_list["s"].feature.add().int64_list.value.extend(step)
    s = tfd.stats(written(tmp_path, [record.SerializeToString(), {"x": 1}] * 5))["features"]["s"]
    assert (s["present"], s["mean"], s["lengths"]["min"]) == (5, 2, 3)


def test_other_records_are_named(tmp_path):
    with pytest.raises(tfd.SchemaError, match=r"a\.tfrecord, record 1 .* not an Example"):
        tfd.stats(written(tmp_path, [{"x": 1}, b"\xff\xff"]))


def test_tar_members(tmp_path, batches):
    with tarfile.open(path := tmp_path / "a.tar", "w") as archive:
        for i, kind in enumerate(["jpeg", "png", "webp"] * 4):
            Image.new("RGB", (30 + i, 20)).save(image := io.BytesIO(), kind)
            meta = json.dumps({"a": {"b": i / 2}, "tags": ["x"] * i, "no": None}).encode() if i else b"{"
            for field, content in {"img": image.getvalue(), "json": meta, "cls": b"%d" % i}.items():
                (member := tarfile.TarInfo(f"{i}.{field}")).size = len(content)
                archive.addfile(member, io.BytesIO(content))
    features = tfd.stats(path)["features"]
    width, height = features["img=width"], features["img=height"]
    assert (width["present"], width["min"], width["max"], height["max"]) == (12, 30, 41, 20)
    assert (features["json:a.b"]["max"], features["json:tags"]["lengths"]["max"]) == (5.5, 11)
    assert (features["json:(not JSON)"]["present"], features["cls"]["sorted"]) == (1, "ascending")


def test_tfds_is_decoded_by_its_schema(tmp_path, capfd):
    features = meta.group(a=meta.group(x=meta.tensor("float64", 2, encoding="bytes")))
    records = [{"a/x": np.array([n, np.nan]).tobytes()} for n in range(3)]
    folder = meta.prepare(tmp_path, features, {"test": [records[:1]], "train": [records]})
    x = tfd.stats(folder)["features"]["a/x"]
    assert (x["type"], x["nan"], x["max"]) == ("float64", 3, 2)
    assert main(["stats", str(folder), "--split", "test", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["records"] == 1


@pytest.mark.parametrize("start", [1_700_000_000 * 10**9, -(2**63)])
def test_the_spread_of_large_integers(tmp_path, batches, start):
    found = tfd.stats(written(tmp_path, [{"n": start + n} for n in range(100)]))["features"]["n"]
    assert (found["std"], found["mean"]) == pytest.approx((np.arange(100).std(), start + 49.5))


@pytest.mark.parametrize("odd", [{}, {"other": 1.5}])  # Two types for one name take the slower path.
@pytest.mark.parametrize("values", [(1, 2), (b"a", b"b")])
def test_step_boundaries_tell_records_apart(tmp_path, batches, values, odd):
    a, b = values
    lists = [[[a], [b]], [[a, b]], [[a, b], []], [[], [a, b]], [], [[]]]
    records = [encode_example({"other": 1}, {"x": steps}) for steps in lists]
    ds = tfd.Dataset(written(tmp_path, [*records, {"x": [a, b], "other": 1}, *records, odd | {"y": 0}]))
    for view, repeats in (ds, 6), (ds.map(dict), 6), (tfd.concat([ds[:4], ds[:4].map(dict), ds[:4]]), 8):
        found = tfd.stats(view)
        assert found["duplicate_records"] == repeats
        assert set(found["features"]) <= {"x", "y", "other"}


def test_shapes_and_sparse_indices_tell_samples_apart():
    values = [np.zeros((2, 3)), np.zeros((3, 2)), [[1], [2]], [[1, 2]]]
    values += [tfd.Sparse([[at]], [7], [2]) for at in (0, 1)]
    ds = tfd.concat([[{"x": value} for value in values * 2]])
    assert tfd.stats(ds)["duplicate_records"] == 6
