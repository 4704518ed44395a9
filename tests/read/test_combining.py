"""random_map, concat, join and mix."""

import collections
import pickle

import numpy as np
import pytest

import tfd
from tests.support import example, write_records
from tests.support.columns import plain, row, row_columns, row_spec, write_samples
from tests.support.orders import (
    alone,  # noqa: F401
    damage,
    flat,
    order,
    restored,
    rows,
    saved,
)


@pytest.fixture
def a(tmp_path):
    return rows(tmp_path, range(12), "a")


@pytest.fixture
def b(tmp_path):
    return rows(tmp_path, range(100, 105), "b")


def captions(folder, numbers):
    path = write_records(folder / "captions.tfrecord", [example(key=f"k{n}", text=f"t{n}") for n in numbers])
    return tfd.Dataset(path, {"text": tfd.FixedLenFeature([], "string")})


def noisy(sample, rng):
    return {**sample, "noise": rng.integers(2**62)}


def noise(batches):
    return {int(n): int(x) for batch in batches for n, x in zip(batch["n"], batch["noise"], strict=True)}


def ns(ds):
    return [int(sample["n"]) for sample in ds]


# Every view


@pytest.fixture(params=["concat", "join", "mix", "random_map", "nested"])
def view(request, a, b, tmp_path):
    texts = captions(tmp_path, range(110, -1, -1))
    return {
        "concat": lambda: tfd.concat([a, a[:0], b]),
        "join": lambda: tfd.join(a, texts),
        "mix": lambda: tfd.mix([a, b], [1, 2], length=30, resample=False),
        "random_map": lambda: a.random_map(noisy, objects="tokens"),
        "nested": lambda: tfd.join(
            tfd.mix([tfd.concat([b, a])[2:], b], length=25, resample=False), texts
        ).random_map(noisy, objects="tokens"),
    }[request.param]()


def test_samples_batches_and_keys_agree(view):
    samples = plain(list(view))
    assert len(samples) == len(view) and plain(view[-1]) == samples[-1]
    for position, sample in enumerate(samples):
        assert sample == plain(view[position]) and sample.items() >= row(sample["n"]).items()
        assert view.key(position) == f"k{sample['n']}"
    for positions in ([3], [0, 0, 1], order(len(view)).tolist()):
        chosen = [samples[position] for position in positions]
        assert plain(view.__getitems__(positions)) == chosen
        assert plain(view.get_batch(positions)) == {name: [s[name] for s in chosen] for name in samples[0]}
    assert not any(plain(view.get_batch([])).values()) and view.__getitems__([]) == []
    with pytest.raises(IndexError):
        view[len(view)]


def test_views_pickle_and_close(view):
    samples = plain(list(view))
    view.close()
    assert plain(list(pickle.loads(pickle.dumps(view)))) == plain(list(view)) == samples


@pytest.mark.parametrize("block_size", [None, 2])
def test_views_shuffle_shard_and_resume(view, block_size):
    options = {"seed": 4, "block_size": block_size, "remainder": "keep"}
    expected = np.array(ns(view))[order(len(view), seed=4, block_size=block_size)].tolist()
    loaders = [tfd.Loader(view, 3, rank=rank, world_size=2, **options) for rank in (0, 1)]
    seen = flat(loaders[0], 1) + flat(loaders[1], 1)
    again = tfd.Loader(pickle.loads(pickle.dumps(view)), 4, **options)
    assert seen + flat(restored(again, saved(loaders[0]))) == expected


@pytest.mark.filterwarnings("ignore::tfd.DataWarning")
def test_views_skip_damage_under_a_loader(view, tmp_path):
    expected = [n for n in ns(view) if n != 7]
    assert len(expected) < len(view)
    damage(tmp_path, 12, [7], "a")
    loader = tfd.Loader(view, 4, shuffle=False, remainder="pad", on_corrupt="skip")
    assert [n for batch in loader for n in batch["n"][batch["__mask__"]]] == expected


# random_map


def test_randomness_depends_on_seed_epoch_and_position_only(a):
    ds = a.random_map(noisy, objects="tokens")
    loader = tfd.Loader(ds, 4)
    first, second = noise(loader), noise(loader)
    assert first == noise([ds.get_batch(range(12))]) == noise(tfd.Loader(ds, 3, shuffle=False, threads=0))
    assert first == noise([ds[::-1].get_batch(range(12))])
    others = [
        noise(tfd.Loader(ds, 4, seed=1)),
        noise(tfd.Loader(a.random_map(noisy, seed=1, objects="tokens"), 4)),
    ]
    others.append(noise(tfd.Loader(ds.random_map(noisy, objects="tokens"), 4)))
    assert len({x for each in (first, second, *others) for x in each.values()}) == 60
    ds.set_epoch(1)
    assert [sample["noise"] for sample in ds] == [second[n] for n in range(12)]


def test_augmentation_resumes_exactly(a):
    ds = a.random_map(noisy, objects="tokens")
    whole, first = tfd.Loader(ds, 4), tfd.Loader(ds, 4)
    whole.set_epoch(3)
    first.set_epoch(3)
    seen = noise([next(iter(first))])
    for rank in (0, 1):
        seen |= noise(restored(tfd.Loader(ds, 2, rank=rank, world_size=2), saved(first)))
    assert seen == noise(whole)


@pytest.mark.parametrize("given", ["view", "parent", "length"])
def test_a_samplers_positions_carry_the_epoch(a, given):
    ds = a.random_map(noisy, objects="tokens")
    sampler = tfd.Sampler({"view": ds, "parent": a, "length": 12}[given], 4, seed=5)
    loader = tfd.Loader(ds, 4, seed=5)
    for _ in range(2):
        assert noise(ds.get_batch(pickle.loads(pickle.dumps(batch))) for batch in sampler) == noise(loader)


def test_each_pass_of_a_mix_is_augmented_afresh(a, b):
    mixed = tfd.mix([a, b.random_map(noisy, objects="tokens")], [0, 1], length=40, resample=False)
    drawn = [sample["noise"] for sample in mixed]
    assert len(set(drawn)) == 40
    assert [mixed[i]["noise"] for i in range(40)] == mixed.get_batch(range(40))["noise"].tolist() == drawn


# concat


def test_concat_by_position_and_key(a, b):
    ds = tfd.concat(iter([b, a]))
    assert ns(ds) == [*range(100, 105), *range(12)]
    assert ds.raw(5) == a.raw(0) and ds.positions(["k0", "k104"]).tolist() == [5, 4]
    with pytest.raises(KeyError, match="k50"):
        ds.positions(["k50"])
    with pytest.raises(KeyError, match="k0"):
        ds[:5].positions(["k0"])


def test_a_key_in_several_parts(a):
    twice = tfd.concat([a, a])
    assert twice.positions(["k3"]).tolist() == [15]
    assert twice[:12].positions(["k3"]).tolist() == [3]


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize(
    "features",
    [
        None,
        ["n", "key"],
        row_spec(),
        {"tokens": tfd.FixedLenSequenceFeature([], "int64", allow_missing=True, default_value=-1)},
        {"words": tfd.FixedLenSequenceFeature([], "string", allow_missing=True)},
        {"point": tfd.FixedLenSequenceFeature([2], "float32", allow_missing=True)},
        {
            "tokens": tfd.RaggedFeature("int64", row_splits_dtype="int32"),
            "words": tfd.RaggedFeature("string"),
        },
    ],
)
def test_a_batch_across_parts_is_as_from_one_file(tmp_path, features, copy):
    parts = [[0], [1, 2], [3, 4, 5, 6]]
    ds = tfd.concat(rows(tmp_path, part, f"p{part[0]}", features=features, copy=copy) for part in parts)
    whole = rows(tmp_path, range(7), features=features, copy=copy)
    for positions in ([0, 1], [6, 0, 3, 1, 3], [4, 0]):
        got, expected = ds.get_batch(positions), whole.get_batch(positions)
        assert plain(got) == plain(expected)
        for name, column in expected.items():
            assert (type(got[name]), got[name].dtype) == (type(column), column.dtype)
            assert not isinstance(column, tfd.Ragged) or got[name].offsets.dtype == column.offsets.dtype


def test_tars_with_different_fields(tmp_path):
    samples = [{"__key__": "x", "jpg": b"1"}, {"__key__": "y", "png": b"2"}]
    ds = tfd.concat(tfd.Dataset(write_samples(tmp_path / f"{s['__key__']}.tar", [s])) for s in samples)
    assert list(ds) == samples
    assert plain(ds.get_batch([1, 0])) == {"__key__": ["y", "x"], "jpg": [None, b"1"], "png": [b"2", None]}


def test_mapped_and_unmapped_parts(a, b):
    ds = tfd.concat([a, b.map(dict, objects="tokens")])
    assert plain(ds.get_batch([13, 1, 2, 14])) == row_columns([101, 1, 2, 102])
    assert type(ds.get_batch([1, 2])["tokens"]) is type(ds.get_batch([13, 14])["tokens"])
    pairs = tfd.concat([part.map(lambda s: (s["n"], s["tokens"]), objects=[1]) for part in (a, b)])
    assert plain(pairs.get_batch([13, 2])) == [[101, 2], [[101], [2, 3]]]


@pytest.mark.parametrize("value", [1.5, b"text"])
def test_parts_that_disagree_on_a_type(tmp_path, value):
    paths = [
        write_records(tmp_path / f"{i}.tfrecord", [example(x=x)]) for i, x in enumerate([2**60 + 1, value])
    ]
    with pytest.raises(tfd.SchemaError, match="disagree on 'x'"):
        tfd.concat(map(tfd.Dataset, paths)).get_batch([0, 1])


def test_parts_that_disagree_on_the_features(a, tmp_path):
    with pytest.raises(tfd.SchemaError, match="disagree on 'n'"):
        tfd.concat([a, captions(tmp_path, [1])]).get_batch([0, 12])


@pytest.mark.parametrize("combine", [tfd.concat, tfd.mix])
def test_a_list_of_datasets_is_needed(a, combine):
    with pytest.raises(tfd.InputError, match="at least one"):
        combine([])
    for wrong in (a, [a, "b.tfrecord"]):
        with pytest.raises(TypeError, match=r"tfd\.Dataset"):
            combine(wrong)


# join


def test_images_in_a_tar_get_new_captions(tmp_path):
    samples = [{"__key__": f"k{n}", "jpg": b"j%d" % n, "text": b"old"} for n in range(3)]
    ds = tfd.join(tfd.Dataset(write_samples(tmp_path / "i.tar", samples)), captions(tmp_path, [9, 2, 0, 1]))
    assert list(ds) == [sample | {"text": b"t%d" % n} for n, sample in enumerate(samples)]
    assert plain(ds.get_batch(ds.positions(["k2", "k0"]))["text"]) == [b"t2", b"t0"]
    with pytest.raises(tfd.SchemaError, match="two records"):
        ds.raw(0)


def test_a_key_without_a_match(a, tmp_path):
    texts = captions(tmp_path, range(0, 12, 2))
    with pytest.raises(tfd.SchemaError, match=r"'k1'.*on_missing"):
        tfd.join(a, texts)
    with pytest.warns(tfd.DataWarning, match=r"6 samples.*'k1'"):
        ds = tfd.join(a, texts, on_missing="skip")
    assert [(s["n"], s["text"]) for s in ds] == [(n, b"t%d" % n) for n in range(0, 12, 2)]
    assert len(tfd.join(a[:0], texts)) == 0


def test_a_join_leaves_damage_to_the_reader(a, tmp_path):
    damage(tmp_path, 12, [7], "a")
    ds = tfd.join(a, captions(tmp_path, range(12)))
    assert ds[6]["text"] == b"t6"
    with pytest.raises(tfd.CorruptDataError):
        ds[7]


def test_a_join_needs_keys_and_dicts(a, tmp_path):
    with pytest.raises(tfd.SchemaError, match="key=None"):
        tfd.join(a, rows(tmp_path, range(12), key=None))
    with pytest.raises(tfd.SchemaError, match="map after the join"):
        tfd.join(a.map(len), a)[0]


# mix


def test_each_source_runs_through_fresh_permutations(a, b):
    drawn = np.array(ns(tfd.mix([a, b], weights=[3, 1], length=240)))
    assert ((drawn < 100).reshape(-1, 4).sum(axis=1) == 3).all()
    for passes, source in ((drawn[drawn < 100].reshape(15, 12), a), (drawn[drawn >= 100].reshape(12, 5), b)):
        assert (np.sort(passes) == ns(source)).all()
        assert len(np.unique(passes, axis=0)) >= 10


def test_mix_defaults_seeds_and_zero_weights(a, b):
    assert collections.Counter(n < 100 for n in ns(tfd.mix([a, b]))) == {True: 9, False: 8}
    assert ns(tfd.mix([a, b], seed=1)) == ns(tfd.mix([a, b], np.ones(2) / 2, seed=1)) != ns(tfd.mix([a, b]))
    assert sorted(ns(tfd.mix([a[:0], b, a], [0, 1, 0], length=5))) == ns(b)
    assert list(tfd.mix([a, b], length=0)) == []
    with pytest.raises(tfd.InputError, match="dataset is '"):
        tfd.Sampler(tfd.mix([a, b], seed=1), 2).load_state_dict(saved(tfd.Sampler(tfd.mix([a, b]), 2)))


def test_a_very_long_mix(a, b):
    batch = next(iter(tfd.Loader(tfd.mix([a, b], [0.9, 0.1], length=10**15), 4000)))
    assert (batch["n"] >= 100).mean() == pytest.approx(0.1, abs=0.02)


@pytest.mark.parametrize("weights", [[1], [1, -1], [0, 0], [1, float("nan")], [1, float("inf")]])
def test_bad_weights(a, b, weights):
    with pytest.raises(tfd.InputError, match="weight"):
        tfd.mix([a, b], weights)


def test_a_mix_refuses_an_empty_source_and_lookups(a):
    with pytest.raises(tfd.InputError, match="Dataset 1 of the mix is empty"):
        tfd.mix([a, a[:0]])
    with pytest.raises(tfd.SchemaError, match="Look keys up"):
        tfd.mix([a]).positions(["k1"])


@pytest.mark.parametrize("packed", [False, True])
def test_integers_of_different_widths_get_one_type_in_every_batch(tmp_path, packed):
    narrow = write_records(tmp_path / "a.tfrecord", [example(x=np.array([1, 65535], "<u2").tobytes())])
    wide = write_records(tmp_path / "b.tfrecord", [example(x=[-1, 2**40])])
    specs = (narrow, tfd.RawFeature([None], "uint16")), (wide, tfd.VarLenFeature("int64"))
    parts = [tfd.Dataset(path, {"x": spec}) for path, spec in specs]
    ds = tfd.concat([tfd.pack(part, "x", 2) for part in parts] if packed else parts)
    assert [row.tolist() for row in ds.get_batch([1, 0])["x"]] == [[-1, 2**40], [1, 65535]]
    assert ds.get_batch([0])["x"].dtype == ds.get_batch([1])["x"].dtype == np.int64
