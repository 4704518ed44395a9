"""Resampled and packed mixes, and split."""

import collections
import pickle
import random

import numpy as np
import pytest

import tfd
import tfd.wds
from tests.support import example, write_records
from tests.support.orders import rows
from tests.support.servers import Server


def epoch_of(ds, epoch, name="n"):
    ds.set_epoch(epoch)
    return ds.get_batch(np.arange(len(ds)))[name].tolist()


def corpus(folder, name, count, size=8):
    sizes = np.random.default_rng(count).integers(1, size, count)
    path = write_records(folder / f"{name}.tfrecord", [example(tokens=[n] * s) for n, s in enumerate(sizes)])
    return tfd.Dataset(path, {"tokens": tfd.VarLenFeature("int64")})


@pytest.mark.parametrize("seed", range(12))
def test_a_source_is_used_up_before_it_repeats(seed):
    rng = random.Random(seed)
    size = rng.choice([1, 7, 2003, 5000])
    count = rng.randrange(size // 9 + 1, 2 * size + 1)
    mixed = tfd.mix([[{"n": n} for n in range(size)]], length=count, seed=seed, resample=True)
    drawn = [n for epoch in range(2 * size // count + 1) for n in epoch_of(mixed, epoch)]
    assert sorted(drawn[:size]) == sorted(drawn[size : 2 * size]) == list(range(size))


def test_a_mix_in_a_mix_is_used_up_too(tmp_path):
    inner = tfd.mix([rows(tmp_path, range(40), "a")], length=10, resample=True)
    outer = tfd.mix([inner], length=4, resample=True)
    assert sorted(n for epoch in range(10) for n in epoch_of(outer, epoch)) == list(range(40))


@pytest.mark.parametrize("length", [100, 1000, 30_000])
def test_a_short_mix_covers_sorted_data_evenly(length):
    classes = np.arange(100_000) // 10_000
    counts = np.bincount(tfd.mix([classes], length=length, resample=True).get_batch(np.arange(length)))
    assert len(counts) == 10 and abs(counts / length - 0.1).max() <= 0.021


def test_loaders_pass_the_epoch_on_and_resume(tmp_path):
    sources = [rows(tmp_path, range(30), "a"), rows(tmp_path, range(100, 104), "b")]
    noisy = [ds.random_map(lambda sample, rng: {"n": sample["n"], "x": rng.random()}) for ds in sources]
    mixed = tfd.mix(noisy, length=20, resample=True, source_column="source")
    batches = list(tfd.Loader(mixed, 5, epochs=3))
    n, x, source = (np.concatenate([batch[name] for batch in batches]) for name in ("n", "x", "source"))
    assert sorted(n[source == 0]) == list(range(30)) and (n[source == 1] >= 100).all()
    assert len(set(x)) == 60
    first, second = (
        tfd.Loader(mixed, 5, epochs=3),
        tfd.Loader(mixed, 5, epochs=3, workers=1, start_method="fork"),
    )
    for _ in zip(range(6), first, strict=False):
        pass
    second.load_state_dict(first.state_dict())
    with second:
        assert [value for batch in second for value in batch["x"]] == x[30:].tolist()


def test_the_source_column_and_what_has_no_meaning(tmp_path):
    sources = [rows(tmp_path, range(6), "a"), rows(tmp_path, range(100, 106), "b")]
    plain = tfd.mix(sources, source_column="source")
    assert repr(plain).split()[-1] == repr(tfd.mix(sources)).split()[-1]  # Their identities.
    resampled = pickle.loads(pickle.dumps(tfd.mix(sources, resample=True, source_column="source")))
    for ds in plain, resampled:
        expected = [n // 100 for n in epoch_of(ds, 1)]
        assert epoch_of(ds, 1, "source") == ds.column("source").tolist() == expected
        assert [sample["source"] for sample in ds] == expected and ds[3]["source"] == expected[3]
    for ask in (lambda: resampled.key(0), lambda: resampled.raw(0), lambda: resampled.column("n")):
        with pytest.raises(tfd.SchemaError, match="other samples in each epoch"):
            ask()
    with pytest.raises(tfd.InputError, match="another name"):
        tfd.mix(sources, source_column="n")[0]


def test_by_default_every_sample_gets_its_turn():
    loader = tfd.Loader(tfd.mix([range(900), range(900, 1000)]), 100, epochs=2)
    assert set(np.concatenate(list(loader)).tolist()) == set(range(1000))
    fixed = tfd.Loader(tfd.mix([range(900), range(900, 1000)], resample=False), 100, epochs=2)
    assert len(set(np.concatenate(list(fixed)).tolist())) == 600
    whole = [range(5), range(5, 8)], [5, 6], 11
    assert list(tfd.mix(*whole)) == list(tfd.mix(*whole, resample=False))
    with pytest.raises(tfd.InputError, match="Dataset 1 would never be read"):
        tfd.mix([range(5), range(5)], [1000, 1])
    assert len(tfd.mix([range(5), range(5)], [1, 0])) == 10


def test_packed_rows_of_two_lengths_are_refused(tmp_path):
    ds = corpus(tmp_path, "a", 20)
    with pytest.raises(tfd.InputError, match="of 8 and of 16 tokens"):
        tfd.mix([tfd.pack(ds, "tokens", 8), tfd.pack(ds, "tokens", 16)[1:].map(dict)])


def test_a_stream_over_packed_rows_has_long_runs(tmp_path):
    ds = corpus(tmp_path, "a", 20, 8000)
    mixed = tfd.mix([tfd.pack(ds, "tokens", 1 << 15)]).map(dict)
    for kind in tfd.Sampler, tfd.Loader:
        assert kind(mixed, 1, shuffle="stream").state_dict()["run_length"] == 256


def test_the_planner_reads_the_samples_of_each_epoch(tmp_path):
    path = write_records(tmp_path / "a.tfrecord", [example(n=n, pad=bytes(200)) for n in range(2000)])
    with Server() as server:
        server.add("a.tfrecord", path.read_bytes())
        ds = tfd.Dataset(server.url("a.tfrecord"), {"n": tfd.FixedLenFeature([], "int64")})
        loader = tfd.Loader(tfd.mix([ds], length=500, resample=True), 50, shuffle="stream", epochs=4)
        assert sorted(n for batch in loader for n in batch["n"]) == list(range(2000))
        assert loader.stats()["requests"] <= 12


def test_golden_orders(tmp_path):
    mixed = tfd.mix([range(5000), range(9000, 9007)], [3, 1], length=2000, seed=5, resample=True)
    mixed.set_epoch(3)
    assert mixed.get_batch([0, 1, 2, 3, 4, 700, 701, 1500, 1999]).tolist() == [
        4881,
        4882,
        9001,
        4883,
        4884,
        2188,
        2189,
        93,
        3172,
    ]
    assert len(mixed) == 2000 and repr(mixed).endswith("; 7b55130b0663dd88>")
    packed = tfd.mix([tfd.pack(corpus(tmp_path, name, 400), "tokens", 8) for name in "ab"], [3, 1], 2000)
    firsts = packed.get_batch([0, 1, 2, 3, 4, 700, 701, 1999])["tokens"][:, 0]
    assert firsts.tolist() == [129, 155, 238, 148, 159, 95, 116, 18]


# split


def keys_of(parts):
    return {name: [part.key(at) for at in range(len(part))] for name, part in parts.items()}


def test_a_key_stays_in_its_part(tmp_path):
    fractions = {"train": 0.7, "val": 0.2, "test": 0.1, "none": 0}
    small, large = rows(tmp_path, range(300), "a"), rows(tmp_path, range(2999, -1, -1), "b")
    few, many = keys_of(small.split(fractions)), keys_of(large.split(dict(reversed(fractions.items()))))
    assert list(few) == list(fractions) and sum(map(len, many.values())) == 3000
    for name, share in fractions.items():
        assert set(few[name]) <= set(many[name]) and abs(len(many[name]) / 3000 - share) < 0.03
    twice = keys_of(tfd.concat([small, small]).split(fractions))
    assert collections.Counter(twice["val"]) == collections.Counter(2 * few["val"])
    assert len(set(keys_of(large.split(fractions, seed=1))["test"]) & set(many["test"])) < 60
    assert few["test"][:6] == ["k1", "k18", "k22", "k37", "k47", "k54"]


def test_split_refuses_and_warns(tmp_path):
    ds = rows(tmp_path, range(50), "a")
    for wrong in ({}, [0.5, 0.5], {"a": 0.5}, {"a": 1.5, "b": -0.5}, {"a": float("nan")}):
        with pytest.raises(tfd.InputError, match="add up to 1"):
            ds.split(wrong)
    with pytest.warns(tfd.DataWarning, match="larger fraction"):
        ds.split({"a": 0.9999, "b": 0.0001})
    with pytest.raises(tfd.SchemaError, match="split needs a key"):
        corpus(tmp_path, "b", 3).split({"a": 1})


def test_split_on_a_feature(tmp_path):
    payloads = [example(key=str(n), id=n, user=n % 9, score=0.5, pair=[n, n]) for n in range(90)]
    ds, halves = tfd.Dataset(write_records(tmp_path / "a.tfrecord", payloads)), {"a": 0.5, "b": 0.5}
    for name in "key", "id":
        assert keys_of(ds.split(halves, on=name)) == keys_of(ds.split(halves))
    a, b = (set(part.column("user").tolist()) for part in ds.split(halves, on="user").values())
    assert a and b and sorted([*a, *b]) == list(range(9))
    for name in "score", "pair", "absent":
        with pytest.raises(tfd.SchemaError, match=name):
            ds.split(halves, on=name)


@pytest.mark.parametrize("shuffle", [True, "stream"])
@pytest.mark.parametrize("option", ["buckets", "weights"])
def test_values_by_position_must_hold_in_every_epoch(tmp_path, option, shuffle):
    parts = [rows(tmp_path, range(50), "a"), rows(tmp_path, range(100, 150), "b")]
    mix = tfd.mix(parts, [3, 1], source_column="source")
    for view in mix, mix.map(dict, ragged="tokens"), tfd.concat([mix, mix]):
        with pytest.raises(tfd.InputError, match=f"{option} cannot go by position.*resample=False"):
            tfd.Loader(view, 4, shuffle=shuffle, **{option: np.array(epoch_of(view, 0)) % 2})
    batches = list(tfd.Loader(mix, 4, shuffle=shuffle, epochs=3, **{option: mix.column("source")}))
    kinds = {tuple(np.unique(batch["n"] // 100)) for batch in batches}
    assert kinds == ({(0,), (1,)} if option == "buckets" else {(1,)})


@pytest.mark.parametrize("weights", [{0: 0.7, 1: 0.3}, {0.7, 0.3}])
def test_weights_must_be_in_the_order_of_the_datasets(tmp_path, weights):
    parts = [rows(tmp_path, range(5), name) for name in "ab"]
    with pytest.raises(TypeError, match="list of weights"):
        tfd.mix(parts, weights)
    with pytest.raises(tfd.InputError, match="needs a list"):
        tfd.wds.RandomMix(parts, weights)
