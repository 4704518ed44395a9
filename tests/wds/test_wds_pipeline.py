"""Stages, pipelines and mixes."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import tfd
import tfd.wds as wds
from tests.support.wds import all_keys, keys, write_shards


def rows(count=5):
    return wds.FluidWrapper([{"__key__": str(i), "a": i, "b": -i} for i in range(count)])


def numbers(count):
    return wds.DataPipeline(range(count))


def test_import_brings_no_heavy_package():
    code = "import sys, tfd.wds; assert not {'torch', 'yaml', 'PIL', 'fsspec'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_pipeline_reruns_and_pickles(tmp_path):
    base = wds.WebDataset(write_shards(tmp_path))
    ds = base.shuffle(5, seed=1).decode().rename(y="cls").to_tuple("x;y txt").map_tuple(abs).batched(10)
    first, again, copied = (
        [(labels.tolist(), texts) for labels, texts in each]
        for each in (ds, ds, pickle.loads(pickle.dumps(ds)))
    )
    assert first == again == copied
    assert sorted(label for labels, _ in first for label in labels) == list(range(24))
    assert first[2][1] == ["text"] * 4
    assert keys(base) == all_keys()


def test_decoder_on_an_indexed_dataset(tmp_path):
    ds = tfd.Dataset(write_shards(tmp_path)).map(wds.Decoder("rgb8"))
    assert sorted(label for batch in tfd.Loader(ds, 4) for label in batch["cls"]) == list(range(24))


def test_a_decoded_indexed_dataset_is_shuffled_and_resumes(tmp_path):
    ds = tfd.Dataset(write_shards(tmp_path)).map(wds.Decoder("rgb8"))
    whole = [batch["cls"].tolist() for batch in tfd.Loader(ds, 4)]
    assert whole != np.arange(24).reshape(6, 4).tolist()
    stopped, resumed = tfd.Loader(ds, 4), tfd.Loader(ds, 4)
    batches = iter(stopped)
    next(batches)
    resumed.load_state_dict(stopped.state_dict())
    assert [batch["cls"].tolist() for batch in resumed] == whole[1:]


def test_free_stages_and_plain_functions_pickle(tmp_path):
    ds = wds.DataPipeline(
        wds.SimpleShardList(write_shards(tmp_path)),
        wds.tarfile_to_samples(),
        wds.decode(),
        wds.select(bool),
        wds.map(dict),
        wds.map_dict(txt=len),
        wds.slice(3),
        wds.to_tuple("cls", "txt"),
        wds.batched(2),
        wds.unbatched(),
        wds.listed(2),
    ).compose(enumerate)
    assert list(pickle.loads(pickle.dumps(ds))) == [(0, [(0, 4), (1, 4)]), (1, [(2, 4)])]


@pytest.mark.parametrize(
    "make",
    [
        lambda: wds.RandomMix([numbers(9), "abcdef"], seed=1),
        lambda: wds.RoundRobin([numbers(9), "abcdef"]),
        lambda: wds.ResampledShards("{0..9}", 5, deterministic=True),
        lambda: wds.shardspec({"datasets": [{"shards": "{0..9}", "choose": 5}]}),
    ],
)
def test_mixes_and_shard_lists_pickle(make):
    assert list(pickle.loads(pickle.dumps(make()))) == list(make()) != []


def test_shuffles():
    assert list(numbers(10).shuffle(4, initial=2, seed=0)) == [1, 2, 0, 4, 7, 8, 6, 3, 9, 5]
    assert list(numbers(10).shuffle(0)) == list(range(10))
    for ds in (numbers(50).shuffle(20), numbers(50).detshuffle(20)):
        first, second = list(ds), list(ds)
        assert first != second and sorted(first) == sorted(second) == list(range(50))
    ds.set_epoch(1)
    assert list(ds) == second
    laps = list(ds.repeat(2))
    assert laps[:50] != laps[50:]


def test_field_stages():
    assert next(iter(rows().rename(c="x;a;b"))) == {"__key__": "0", "c": 0}
    assert list(rows(2).rename(a="b", b="a", keep=False))[1] == {"a": -1, "b": 1}
    assert list(rows(2).map(lambda row: {"z": 1} if row["a"] else None)) == [{"z": 1, "__key__": "1"}]
    assert list(rows(2).map_dict(a=str).to_tuple("a", "c", missing_is_error=False))[1] == ("1", None)
    assert list(rows().select(lambda row: row["a"] % 2 == 0).slice(1, None).to_tuple("b")) == [(-2,), (-4,)]
    assert list(rows(1).associate({"0": {"c": 7}}).to_tuple("c")) == [(7,)]
    assert (list(numbers(3).rsample(0)), list(numbers(3).rsample(1))) == ([], [0, 1, 2])


@pytest.mark.parametrize("stage", [wds.to_tuple("c;d"), wds.rename(x="c;d"), wds.map_dict(c=str)])
def test_a_missing_field_names_the_sample(stage):
    with pytest.raises(ValueError, match=r"Sample '0'.*no field 'c.*'a', 'b'"):
        list(rows().compose(stage))


def test_handlers_cover_their_own_stage():
    def run(handler):
        return list(numbers(3).map(lambda n: 1 // (n - 1), handler=handler))

    assert (run(wds.ignore_and_continue), run(wds.ignore_and_stop)) == ([-1, 1], [-1])
    for handler, result in ((wds.warn_and_continue, [-1, 1]), (wds.warn_and_stop, [-1])):
        with pytest.warns(UserWarning, match="ZeroDivisionError"):
            assert run(handler) == result
    with pytest.raises(ZeroDivisionError):
        list(numbers(3).map(lambda n: 1 // n).map(str, handler=wds.ignore_and_continue))


def test_batches():
    assert [batch["a"].tolist() for batch in rows().batched(2, partial=False)] == [[0, 1], [2, 3]]
    assert list(rows().batched(2).unbatched()) == list(rows().listed(2).unlisted()) == list(rows())
    with pytest.raises(tfd.SchemaError, match="cannot be stacked"):
        list(numbers(2).map(lambda n: (np.zeros(n),)).batched(2))
    with pytest.raises(tfd.SchemaError, match=r"only one has \['b'\]"):
        list(wds.DataPipeline([{"a": 1}, {"a": 1, "b": 2}], wds.batched(2)))


def test_repeats_and_lengths():
    assert list(numbers(2).repeat(2)) == [0, 1, 0, 1]
    assert list(numbers(3).with_epoch(3).listed(2)) == [[0, 1], [2], [0, 1]]
    assert list(numbers(0).repeat()) == []
    assert len(numbers(2).with_length(9).map(str)) == 9
    with pytest.raises(TypeError, match="with_length"):
        len(numbers(2))


def test_repeats_and_lengths_as_functions():
    assert list(wds.with_epoch([0, 1], 5)) == list(wds.repeatedly([0, 1], nbatches=5)) == [0, 1, 0, 1, 0]
    assert list(wds.repeatedly([0, 1], 2)) == [0, 1, 0, 1]
    sized = wds.with_length([0, 1], 9)
    assert (len(sized), list(sized)) == (9, [0, 1])


def test_mixes():
    assert list(wds.RoundRobin([range(1), "abc"])) == [0, "a"]
    assert list(wds.RoundRobin([range(1), "abc"], longest=True)) == [0, "a", "b", "c"]
    drawn = list(wds.RandomMix(["a" * 3000, "b" * 3000], [3, 1], seed=0))
    assert drawn.count("a") == 3000 and 850 < drawn.count("b") < 1150
    assert sorted(wds.RandomMix(["ab", "c", "z"], [1, 9, 0], longest=True)) == ["a", "b", "c"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: wds.DataPipeline("a.tar"),
        lambda: wds.DataPipeline(range(2), 3),
        lambda: wds.batched(0),
        lambda: wds.map("jpg"),
        lambda: wds.RandomMix(["a", "b"], [1]),
        lambda: wds.WebLoader(numbers(2), shuffle=True),
    ],
)
def test_wrong_arguments_fail_at_once(make):
    with pytest.raises(tfd.InputError):
        make()
