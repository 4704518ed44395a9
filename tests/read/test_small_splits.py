"""Splitting a part again, with too few keys for the parts' sizes to show a skew."""

import pytest

import tfd

FIRST, SECOND = {"t": 0.8, "v": 0.2}, {"a": 0.75, "b": 0.25}


@pytest.fixture
def whole(tmp_path):
    with tfd.ShardedWriter(tmp_path / "whole" / "d") as writer:
        for n in range(400):
            writer.write({"key": f"k{n}", "user": n})
    return tfd.Dataset(tmp_path / "whole")


@pytest.mark.parametrize("first, second", [(None, "key"), ("key", None)])
def test_naming_the_key_feature_changes_nothing(whole, first, second):
    expected = whole.split(FIRST)["t"].split(SECOND)["b"]
    found = whole.split(FIRST, on=first)["t"].split(SECOND, on=second)["b"]
    assert found.column("user").tolist() == expected.column("user").tolist() and 60 < len(found) < 100


def test_a_saved_part_is_refused(whole, tmp_path):
    whole.split(FIRST)["t"].write(tmp_path / "saved" / "t")
    saved = tfd.Dataset(tmp_path / "saved")
    with pytest.raises(tfd.InputError, match="earlier split"):
        saved.split(SECOND)
    assert 60 < len(saved.split(SECOND, seed=1)["b"]) < 100
    assert 60 < len(saved.split(SECOND, on="user")["b"]) < 100


@pytest.mark.filterwarnings("ignore:The part")
@pytest.mark.parametrize("size", [0, 1, 2, 10, 400])
def test_ordinary_data_is_not_refused(whole, size):
    for seed in range(100):
        assert sum(map(len, whole[:size].split(SECOND, seed).values())) == size
