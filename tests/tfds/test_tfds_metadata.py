"""Missing, impossible and differently spelled metadata of prepared directories."""

import re

import pytest

import tfd
from tests.support.tfds_metadata import edit, group, node, plain, prepare, tensor
from tfd.cli import main

READERS = [tfd.read_tfds, tfd.TFDSDataset]


@pytest.fixture
def toy(tmp_path):
    splits = {"train": [[{"x": [n], "y": [-n]} for n in range(10)]], "test": [[{"x": [7], "y": [8]}]]}
    return prepare(tmp_path / "toy", group(x=tensor("int64"), y=tensor("int64")), splits)


def edit_train(toy, **fields):
    edit(toy / "dataset_info.json", lambda info: info["splits"][0].update(fields))


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize("split", ["train", "all", "test+train"])
@pytest.mark.parametrize("lengths", [None, []])
def test_a_split_without_shard_lengths(toy, read, split, lengths):
    edit_train(toy, shardLengths=lengths)
    with pytest.raises(tfd.InputError, match="no shardLengths for the split 'train'"):
        read(toy, split=split)
    assert len(list(read(toy, split="test"))) == 1


@pytest.mark.parametrize("read", READERS)
def test_no_splits(toy, read):
    edit(toy / "dataset_info.json", lambda info: info.pop("splits"))
    with pytest.raises(tfd.InputError, match="lists no splits"):
        read(toy, split="all")


@pytest.mark.parametrize("read", READERS)
def test_a_count_that_the_shard_cannot_hold(toy, read):
    edit_train(toy, shardLengths=[str(10**12)])
    with pytest.raises(tfd.CorruptDataError, match=f"00000-of-00001 has .* says {10**12}"):
        read(toy)


@pytest.mark.parametrize("command", ["info", "show", "prebuild"])
@pytest.mark.parametrize("lengths", [None, [str(10**12)]])
def test_commands_refuse_unusable_counts(toy, tmp_path, capsys, command, lengths):
    edit_train(toy, shardLengths=lengths)
    output = ["-o", str(tmp_path / "page.html")] if command == "show" else []
    assert main([command, str(toy), *output]) == 1
    assert "shardLengths" in capsys.readouterr().err


@pytest.mark.parametrize("lengths", ["10", [10.5], [True], ["1e30"], ["1e999999999"], [float("inf")], [None]])
def test_shard_lengths_that_are_no_counts(toy, lengths):
    edit_train(toy, shardLengths=lengths)
    with pytest.raises(tfd.InputError, match=r"dataset_info\.json cannot be read"):
        tfd.read_tfds(toy)


@pytest.mark.parametrize("length", [10, 10.0, "10", "1e1", "1.0E+1"])
def test_spellings_of_a_count(toy, length):
    edit_train(toy, shardLengths=[length], numBytes=None, numShards=None, filepathTemplate=None)
    assert len(tfd.TFDSDataset(toy)) == tfd.read_tfds(toy).num_examples == 10


def test_snake_case_names(toy):
    keys = {"tuple": {"items": [{"featureKey": "y", "dict": None}, {"featureKey": "x", "tuple": None}]}}
    edit(toy / "dataset_info.json", lambda info: info.update(supervisedKeys=keys))
    edit_train(toy, filepathTemplate="{SPLIT}.{SHARD_INDEX}")
    (toy / "toy-train.tfrecord-00000-of-00001").rename(toy / "train.00000")
    for path in toy.glob("*.json"):
        path.write_text(
            re.sub(r'"\w+":', lambda name: re.sub("([A-Z])", r"_\1", name[0]).lower(), path.read_text())
        )
    assert "shard_lengths" in (toy / "dataset_info.json").read_text()
    (batch,) = tfd.read_tfds(toy, split="train[:3]", as_supervised=True)
    assert plain(batch) == {"input": [0, -1, -2], "target": [0, 1, 2]}
    assert plain(tfd.TFDSDataset(toy)[9]) == {"x": 9, "y": -9}
    edit(toy / "dataset_info.json", lambda info: info.update(file_format="array_record"))
    with pytest.raises(tfd.InputError, match="array_record format"):
        tfd.read_tfds(toy)


def test_nulls_and_exponents_in_features(tmp_path):
    features = group(
        x=node("tensor_feature.Tensor", "tensor", dtype="int64", shape={"dimensions": None}, encoding=None),
        y=tensor("int64", "2e0"),
        z=node("features_dict.FeaturesDict", "featuresDict", features=None),
    )
    folder = prepare(tmp_path, features, {"train": [[{"x": [1], "y": [2, 3]}]]})
    assert plain(tfd.TFDSDataset(folder)[0]) == {"x": 1, "y": [2, 3], "z": {}}
