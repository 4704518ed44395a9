"""Plain TFRecord files from other producers, against what TensorFlow reads from them."""

import pytest

import tfd
from tests.support import records_sha256, sample_names, unframe
from tfd import _core
from tfd.pb2 import Example


def plain(entry):
    return entry["kind"] == "tfrecord" and entry["compression"] is None


@pytest.mark.parametrize("name", sample_names(plain))
def test_in_order(samples, expected, name):
    records = list(tfd.read_records(samples / name))
    assert (len(records), records_sha256(records)) == (expected[name]["records"], expected[name]["sha256"])


@pytest.mark.parametrize("name", sample_names(plain))
def test_by_position(samples, expected, tmp_path, io, name):
    dataset = tfd.Dataset(samples / name, index_file=tmp_path / "index", io=io)
    backwards = [dataset.raw(i) for i in reversed(range(expected[name]["records"]))]
    assert (len(dataset), records_sha256(backwards[::-1])) == (len(backwards), expected[name]["sha256"])


@pytest.mark.parametrize("name", sample_names(lambda entry: plain(entry) and entry["unique_key_feature"]))
def test_by_key(samples, expected, tmp_path, io, name):
    key_name = expected[name]["unique_key_feature"]
    reader = tfd.TFRecordRandomAccess(samples / name, key_name, tmp_path / "index", io=io)
    assert len(reader) == expected[name]["records"]
    for record in unframe((samples / name).read_bytes()):
        features = Example.FromString(record).features.feature
        values = {
            n: list(getattr(f, f.WhichOneof("kind") or "bytes_list").value) for n, f in features.items()
        }
        key = values[key_name][0]
        assert reader.get_raw(key) == record
        assert {n: reader.get_feature_list(key, n) or [] for n in values} == values


@pytest.mark.parametrize("name", sample_names(lambda entry: plain(entry) and entry["payload"] != "other"))
def test_feature_kinds(samples, expected, name):
    kinds, list_kinds = {}, {}
    for record in tfd.read_records(samples / name):
        for feature, (kind, _) in _core.example_features(record).items():
            kinds[feature] = kind or kinds.get(feature)
        for feature, steps in _core.example_feature_lists(record).items():
            list_kinds[feature] = next((kind for kind, _ in steps if kind), list_kinds.get(feature))
    assert (kinds, list_kinds) == (expected[name]["features"], expected[name].get("feature_lists", {}))


@pytest.mark.parametrize("name", sample_names(lambda entry: plain(entry) and entry["payload"] == "other"))
def test_other_payloads_have_no_keys(samples, tmp_path, name):
    with pytest.raises(tfd.SchemaError):
        tfd.TFRecordRandomAccess(samples / name, index_file=tmp_path / "index")
