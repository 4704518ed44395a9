"""Calls that could mean two things, values that could depend on their batch, and samples that could leak."""

import dataclasses
import json
import pickle

import numpy as np
import pytest

import tfd
from tests.support import example, write_records
from tests.support import tar as tars
from tests.support.columns import plain
from tests.support.old_defaults import npy
from tests.support.orders import alone, restored  # noqa: F401

INT = tfd.FixedLenFeature([], "int64")
BIG = 2**53 + 1


@pytest.fixture
def make(tmp_path):
    """Makes a dataset of some dicts, which get keys unless they have them."""

    def make(samples, features=None, **options):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.tfrecord"
        records = [example({"key": f"k{n}"} | sample) for n, sample in enumerate(samples)]
        return tfd.Dataset(write_records(path, records), features, **options)

    return make


@pytest.fixture
def ds(make):
    return make(
        [{"n": n, "keep": int(n % 3 == 0), "lang": ["de", "fr", "é"][n % 3]} for n in range(30)], {"n": INT}
    )


def ns(view):
    return [int(sample["n"]) for sample in view]


def test_a_mapped_view_gives_no_record(ds):
    for view in (ds.map(dict), ds.map(dict)[1:], tfd.concat([ds.random_map(lambda s, rng: s), ds])):
        with pytest.raises(tfd.SchemaError, match="before your function"):
            view.raw(0)


# Filters


def test_stored_booleans_are_not_positions(ds):
    keep = ds.column("keep")
    for wrong in (keep, ~keep, 1 - keep, keep.tolist(), keep * 0, keep.astype("u1"), keep[:, None]):
        with pytest.raises(tfd.InputError, match="astype"):
            ds.select(wrong)
    assert ns(ds.select(keep.astype(bool))) == list(range(0, 30, 3))
    assert ns(ds[:2].select([1, 0])) == ns(ds.select([1, 0])) == [1, 0]


@pytest.mark.parametrize("source", ["stored", "joined", "json", "ragged", "pickled"])
@pytest.mark.parametrize("spell", [str, str.encode])
def test_text_equals_str_and_bytes(ds, make, source, spell):
    langs = ["de", "fr", "é"] * 10
    column = {
        "stored": lambda: ds.column("lang"),
        "joined": lambda: tfd.join(ds, {"key": ds.column("key"), "l": langs}).column("l"),
        "json": lambda: make([{"j": json.dumps({"l": each})} for each in langs]).column("j", item="l"),
        "ragged": lambda: make([{"l": langs[:7]}, {"l": langs[7:]}]).column("l").values,
        "pickled": lambda: pickle.loads(pickle.dumps(ds.column("lang"))),
    }[source]()
    assert (column != spell("de")).tolist() == [each != "de" for each in langs]
    assert [each == spell("é") for each in column] == [each == "é" for each in langs]
    assert np.isin(column, [spell("é"), spell("de")]).sum() == 20
    assert sum(each in {spell("fr")} for each in column) == 10
    assert len(np.unique(column)) == 3 and column[0] != 0
    assert len(list(tfd.Loader(ds, 5, buckets=column))) == 6


def test_a_column_of_text_can_be_written_and_looked_up(ds, tmp_path):
    with tfd.TFRecordWriter(tmp_path / "copy.tfrecord") as writer:
        writer.write_batch({"key": ds.column("key"), "lang": ds.column("lang")})
        writer.write({"key": "last", "lang": ds.column("lang")[2]})
    copy = tfd.Dataset(tmp_path / "copy.tfrecord")
    assert copy.positions(ds.column("key")).tolist() == list(range(30)) and copy[30]["lang"] == ["é".encode()]


def test_a_default_never_stands_for_every_sample(make):
    scored = make([{"json": json.dumps({"punsafe": 0.5, "more": {"a": 1}})}] * 3)
    with pytest.raises(tfd.SchemaError, match=r"'json'\['p_unsafe'\].*items include: more, punsafe"):
        scored.column("json", item="p_unsafe", default=0)
    with pytest.raises(tfd.SchemaError, match="items include: a"):
        scored.column("json", item=["more", "b"], default=0)
    with pytest.raises(tfd.SchemaError, match="features include: json, key"):
        scored.lengths("jsn", default=0)
    both = tfd.concat([make([{"json": "{}"}]), scored])
    assert both.column("json", item="punsafe", default=0).tolist() == [0, 0.5, 0.5, 0.5]


def test_nan_among_text_is_an_absent_value(make, tmp_path):
    lines = ['{"caption": NaN}', '{"caption": "a"}', '{"caption": NaN}']
    paths = [write_records(tmp_path / f"{n}.rec", [example(json=line)]) for n, line in enumerate(lines)]
    for view in (make([{"json": line} for line in lines]), tfd.Dataset(paths)):
        assert view.column("json", item="caption", default="").tolist() == ["", "a", ""]


# Joins


def test_a_join_refuses_repeated_keys(make):
    images, first, second = (make([{name: n} for n in range(3)], {name: INT}) for name in "ncc")
    twice = [{"key": f"k{n % 3}", "c": n} for n in range(6)]
    for captions in (tfd.concat([first, second]), make(twice), make(twice).map(dict)):
        with pytest.raises(tfd.SchemaError, match="more than once.*on_duplicate"):
            tfd.join(images, captions)
    accepted = make(twice, {"c": INT}, on_duplicate="last")
    for joined in (
        tfd.join(images, make(twice, {"c": INT}), on_duplicate="last"),
        tfd.join(images, accepted),
        tfd.join(images, make(twice, {"c": INT})[3:]),
    ):
        assert joined.column("c").tolist() == [3, 4, 5]


@pytest.mark.parametrize("as_dataset", [False, True])
def test_a_join_on_a_feature(make, as_dataset):
    posts = make([{"key": n, "n": n, "user": 7 * n} for n in (1, 2, 3)], {"n": INT})
    users = {"user": list(range(20)), "age": list(range(100, 120))}
    if as_dataset:
        users = make([{"user": n, "age": 100 + n} for n in range(20)], {"age": INT}, key="user")
    with pytest.raises(tfd.SchemaError, match="The key '21'"):
        tfd.join(posts, users, on="user")
    with pytest.warns(tfd.DataWarning, match="'21'"):
        joined = pickle.loads(pickle.dumps(tfd.join(posts, users, on="user", on_missing="skip")))
    assert joined.column("age").tolist() == joined.get_batch([0, 1])["age"].tolist() == [107, 114]
    assert joined[1]["age"] == 114 and joined.key(1) == "2"
    with pytest.raises(tfd.InputError, match="apply the map"):
        tfd.join(posts.map(dict), users, on="user")


def test_on_names_the_keys_if_there_is_no_such_feature(make):
    posts = make([{"key": n} for n in (1, 2)])
    assert tfd.join(posts, {"id": [2, 1], "v": [20, 10]}, on="id").column("v").tolist() == [10, 20]


@pytest.mark.parametrize("on_missing", ["raise", "keep"])
@pytest.mark.parametrize("own", [{"n": INT, "label": INT}, {"n": INT}, None])
def test_a_feature_that_only_some_joined_records_have(make, own, on_missing):
    a = make([{"n": n, "label": n} for n in range(6)], own)
    joined = tfd.join(a, make([{"label": 100 + n} if n % 2 else {} for n in range(6)]), on_missing=on_missing)
    expected = [[100 + n] if n % 2 else [] if own == {"n": INT} else [n] for n in range(6)]
    assert [np.ravel(sample.get("label", [])).tolist() for sample in joined] == expected
    types = set()
    for positions in ([0], [1], [0, 2], [0, 1], [3, 2, 1]):
        types.add(type(column := joined.get_batch(positions)["label"]))
        assert [np.ravel(row).tolist() for row in column] == [expected[at] for at in positions]
    assert len(types) == 1
    if own != {"n": INT}:
        assert joined.column("label").tolist() == [n for (n,) in expected]


def test_records_that_match_nothing_give_a_join_no_columns(make):
    other = make([{"s": 1.0}, {"s": 2.0}, {"key": "zz", "other": 1}])
    joined = tfd.join(make([{"x": n} for n in range(4)]), other, on_missing="keep")
    assert [sorted(each) for each in (joined[0], joined[3], joined.get_batch([3]))] == [["key", "s", "x"]] * 3


# Types


def test_combined_datasets_of_two_widths_give_one_type(make):
    narrow, wide = (make([{"a": [1.0] * w}] * 4, {"a": tfd.FixedLenFeature([w], "float32")}) for w in (7, 14))
    for view in (tfd.concat([narrow, wide]), tfd.mix([narrow, wide], source_column="s")):
        for positions in ([0], [7], [0, 7], []):
            assert type(view.get_batch(positions)["a"]) is tfd.Ragged
        assert sorted(view.get_batch(range(8))["a"].lengths) == [7] * 4 + [14] * 4
    grid = make([{"a": [1.0] * 14}], {"a": tfd.FixedLenFeature([2, 7], "float32")})
    assert [tfd.concat([grid, wide]).get_batch(at)["a"].shape for at in ([0], [1], [0, 1])] == [
        (1,),
        (1,),
        (2,),
    ]
    with pytest.raises(tfd.SchemaError, match=r"\(7,\) and \(14,\).*ragged=\['a'\].*objects=\['a'\]"):
        tfd.concat([narrow.map(dict), wide]).get_batch([0, 7])
    kept = tfd.concat([narrow, wide]).map(dict, objects="a")
    assert kept.get_batch([0, 1])["a"].dtype == kept.get_batch([0, 7])["a"].dtype == object


def test_no_integer_is_rounded(make):
    ids = make([{"json": json.dumps({"id": BIG}), "id": BIG}, {"json": "{}", "id": 1}], {"id": INT})
    assert ids.column("json", item="id", default=-1).tolist() == [BIG, -1]
    floats = make([{"id": 0.5}], {"id": tfd.FixedLenFeature([], "float32")})
    for ask in (
        lambda: ids.column("json", item="id", default=float("nan")),
        lambda: make([{"json": json.dumps({"id": n})} for n in (BIG, 0.5)]).column("json", item="id"),
        lambda: tfd.concat([ids, floats]).column("id"),
        lambda: tfd.join(ids, {"key": ["k1"], "id": [0.5]}, on_missing="keep").get_batch([0, 1]),
        lambda: tfd.join(ids, {"key": ["k1"], "id": [0.5]}, on_missing="keep").column("id"),
        lambda: tfd.join(ids, {"key": ["k0", "k1"], "v": [BIG, 0.5]}),
        lambda: tfd.concat([[BIG, 0.5]]).get_batch([0, 1]),
        lambda: tfd.concat([[2**63 + 1, -1]]).get_batch([0, 1]),
        lambda: tfd.concat([[np.array([BIG]), np.array([0.5])]]).get_batch([0, 1]),
        lambda: tfd.concat([[{"v": [BIG, 0.5]}]]).map(dict, ragged="v").get_batch([0]),
    ):
        with pytest.raises(tfd.Error, match="would round"):
            ask()
    with pytest.raises(ValueError, match="cannot hold"):
        tfd.Ragged([1, 2], [0, 2, 2]).to_padded(value=0.5)
    assert tfd.concat([[3, 0.5]]).get_batch([0, 1]).tolist() == [3, 0.5]


# Held-out samples


@pytest.mark.parametrize("name", ["{}.tfrecord", "{}-000.tfrecord", "{}/part-00000-of-00001.tfrecord"])
def test_training_and_held_out_files_do_not_open_together(tmp_path, name):
    paths = [
        write_records(tmp_path / "d" / name.format(part), [example(key=part)]) for part in ("train", "val")
    ]
    for reader in (tfd.Dataset, lambda glob: tfd.read_tfrecords(glob, features={"n": INT}), tfd.read_records):
        with pytest.raises(tfd.InputError, match="is a training shard.*list them"):
            reader(tmp_path / "d/**/*")
    with pytest.raises(tfd.InputError, match="is a training shard"):
        tfd.convert(paths, tmp_path / "out", shards=1, delete=True)
    assert len(tfd.Dataset(paths)) == len(tfd.TFRecordRandomAccess(tmp_path / "d/**/*")) == 2


def test_a_part_splits_in_the_shares_that_were_asked_for(make):
    ds = make([{"n": n, "user": n // 2} for n in range(4000)], {"n": INT})
    for on in (None, "user"):
        train = ds.split({"train": 0.8, "val": 0.2}, on=on)["train"]
        for view in (train, tfd.concat([train[::2], train[1::2]]), tfd.join(train, ds)):
            parts = view.split({"train": 0.75, "val": 0.25}, on=on)
            assert 0.22 < len(parts["val"]) / len(train) < 0.28
            assert sorted(ns(parts["train"]) + ns(parts["val"])) == ns(train)
        assert 0.45 < len(parts["val"].split({"a": 0.5, "b": 0.5}, on=on)["a"]) / len(parts["val"]) < 0.55
    train = ds.split({"train": 0.8, "val": 0.2})["train"]
    saved = make([{"key": f"k{n}"} for n in ns(train)])
    with pytest.raises(tfd.InputError, match="and not 75.0%|and not 25.0%"):
        saved.split({"train": 0.75, "val": 0.25})
    assert 0.22 < len(saved.split({"train": 0.75, "val": 0.25}, seed=1)["val"]) / len(saved) < 0.28


@pytest.mark.parametrize("options", [{}, {"resample": False}, {"length": 60}, {"length": 10**10}])
def test_a_part_of_a_mix_that_shares_samples_with_the_rest_is_refused(ds, options):
    mixed = tfd.mix([ds[:25], ds[25:]], source_column="source", **options)
    for view in (mixed, mixed.map(dict), tfd.concat([mixed, ds])):
        for take in (lambda v: v[:24], lambda v: v[24:], lambda v: v.select([3, 4, 5])):
            with pytest.raises(tfd.InputError, match="before you mix"):
                take(view)
    assert len(mixed[:]) == len(mixed[::-1]) == len(mixed)
    if len(mixed) < 100:
        assert set(ns(mixed.select(mixed.column("source") == 1))) == set(range(25, 30))
        assert ns(tfd.concat([mixed, ds])[len(mixed) :]) == ns(ds)


def test_a_mix_that_repeats_can_be_filtered_and_split_by_its_samples(ds):
    mixed = tfd.mix([ds[:25], ds[25:]], length=60)
    assert set(ns(mixed.select(mixed.column("n") % 2 == 0))) == set(range(0, 30, 2))
    assert set.isdisjoint(*(set(ns(part)) for part in mixed.split({"a": 0.5, "b": 0.5}).values()))
    with pytest.raises(tfd.SchemaError, match="^A resampled mix.*before you mix"):
        tfd.mix([ds[:25], ds[25:]]).split({"a": 0.5, "b": 0.5})


def test_a_state_for_other_weights_says_so(ds):
    state = tfd.Loader(tfd.mix([ds[:25], ds[25:]], [1, 1]), 4).state_dict()
    with pytest.raises(tfd.InputError, match="Check the weights"):
        restored(tfd.Loader(tfd.mix([ds[:25], ds[25:]], [2, 1]), 4), state)


# Copies


def noisy(sample, rng):
    return {"n": sample["n"], "noise": rng.integers(2**62)}


COPIES = {
    "concat": lambda ds, aug: tfd.concat([aug] * 8),
    "made again": lambda ds, aug: tfd.concat([aug, ds.random_map(noisy)]),
    "select": lambda ds, aug: aug.select([*range(30), 0, 0, 5]),
    "oversampled": lambda ds, aug: tfd.concat([aug, aug.select([3, 4]), aug[4:6].map(dict)]),
    "overlapping": lambda ds, aug: tfd.concat([aug[:20], aug[20:], aug[10:25]]),
    "nested": lambda ds, aug: tfd.concat([twice := tfd.concat([aug, aug]), twice[30:], twice, aug]),
    "joined": lambda ds, aug: tfd.concat([tfd.join(ds, aug)] * 2),
}


@pytest.mark.parametrize("copies", COPIES)
def test_each_copy_has_its_own_random_numbers(ds, copies):
    aug = ds.random_map(noisy)
    view = pickle.loads(pickle.dumps(COPIES[copies](ds, aug)))
    noise = [sample["noise"] for sample in view]
    assert len(set(noise)) == len(view) and noise[:30] == [sample["noise"] for sample in aug]
    assert (
        noise
        == view.get_batch(range(len(view)))["noise"].tolist()
        == [view[i]["noise"] for i in range(len(view))]
    )
    drawn = np.concatenate([b["noise"] for b in tfd.Loader(view, 2, weights=np.ones(len(view)), epochs=2)])
    assert len(set(drawn)) == len(drawn)


def test_copies_in_a_mix_differ_and_other_seeds_are_left_alone(ds):
    aug, other = ds.random_map(noisy), ds.random_map(noisy, seed=1)
    assert len({sample["noise"] for sample in tfd.mix([aug, aug], length=120)}) == 120
    assert list(tfd.concat([ds.map(dict), aug, other]))[30:] == [*aug, *other]


# Packing


def test_eos_must_name_its_features(make):
    docs = make([{"input_ids": [5, 6], "labels": [5, 6]}])
    with pytest.raises(tfd.InputError, match="eos={'input_ids': 2, 'labels': 2}"):
        tfd.pack(docs, ["input_ids", "labels"], 4, eos=2)


def frames(n):
    return np.arange(100 * n, 100 * n + 3 * (1 + n % 5)).reshape(-1, 3)


@pytest.mark.parametrize("mode", ["fit", "split"])
@pytest.mark.parametrize("stored", ["tar", "spec", "raw", "table"])
def test_frames_are_packed_whole(make, tmp_path, stored, mode):
    options, name = {}, "codes"
    if stored == "tar":
        data = b"".join(tars.member(f"k{n}.npy", npy(frames(n))) for n in range(20)) + tars.END
        docs, name = tfd.Dataset(tars.store(tmp_path / "a.tar", data)), "npy"
    elif stored == "spec":
        spec = {name: tfd.FixedLenSequenceFeature([3], "int64", allow_missing=True)}
        docs = make([{name: frames(n).ravel().tolist()} for n in range(20)], spec)
    elif stored == "raw":
        docs, options = (
            make([{name: frames(n).tobytes()} for n in range(20)]),
            {"dtype": "int64", "shape": [3]},
        )
    else:
        column = tfd.Ragged(
            np.concatenate([frames(n) for n in range(20)]), np.cumsum([0, *[1, 2, 3, 4, 5] * 4])
        )
        docs = tfd.join(make([{}] * 20), {"key": [f"k{n}" for n in range(20)], name: column})
    rows = tfd.pack(docs, name, 4, mode=mode, eos=-1, **options)
    batch = rows.get_batch(range(len(rows)))
    assert batch[name].shape == (len(rows), 4, 3) and batch["positions"].shape == (len(rows), 4)
    expected = [frame for n in range(20) for frame in [*frames(n).tolist(), [-1] * 3]]
    assert sorted(batch[name][batch["segment_ids"] > 0].tolist()) == sorted(expected)


def test_arrays_whose_first_axis_is_not_time(make):
    with pytest.raises(tfd.SchemaError, match="time first"):
        tfd.pack(make([{"a.npy": npy(frames(n).T)} for n in range(5)]), "a.npy", 4)
    rows = tfd.pack(make([{"a.npy": npy(np.arange(n)[None])} for n in (3, 3, 2)]), "a.npy", 8, seed=None)
    assert rows[0]["a.npy"].tolist() == [0, 1, 2, 0, 1, 2, 0, 1]


@pytest.mark.parametrize(
    "text, advice", [("[7, 8, 9]", {"dtype": "json"}), ('{"ids": [7, 8, 9]}', {"item": "ids"})]
)
@pytest.mark.parametrize("in_tar", [False, True])
def test_tokens_in_json(make, tmp_path, text, advice, in_tar):
    archive = b"".join(tars.member(f"{n}.json", text.encode()) for n in range(2)) + tars.END
    docs = tfd.Dataset(tars.store(tmp_path / "a.tar", archive)) if in_tar else make([{"json": text}] * 2)
    for wrong in ({}, {"dtype": "uint16"}):
        with pytest.raises(tfd.SchemaError, match=f"holds JSON.*{min(advice)}=.*{min(advice.values())}"):
            tfd.pack(docs, "json", 6, **wrong)
    assert tfd.pack(docs, "json", 6, **advice)[0]["json"].tolist() == [7, 8, 9] * 2


# Substitutes and masks


def failing(sample):
    if sample % 5 == 0:
        raise ValueError("bad")
    return sample


@pytest.mark.filterwarnings("ignore::tfd.DataWarning")
@pytest.mark.parametrize("order", [{}, {"shuffle": False}, {"shuffle": "stream"}, {"workers": 1}])
def test_substitutes_are_distinct_and_from_outside_the_batch(order):
    ds = tfd.concat([range(1000)]).map(failing)
    with tfd.Loader(ds, 250, on_error="skip", **order) as loader:
        batches = list(loader)
    assert all(len(set(batch)) == 250 and (batch % 5).all() for batch, _ in batches)
    assert sorted(n for batch, mask in batches for n in batch[mask]) == [n for n in range(1000) if n % 5]


@pytest.mark.filterwarnings("ignore::tfd.DataWarning")
@pytest.mark.parametrize("weights", [None, np.arange(210) % 2])
def test_substitutes_keep_to_their_bucket_and_the_weights(weights):
    options = {"buckets": np.arange(210) % 7, "weights": weights}
    loader = tfd.Loader(tfd.concat([range(210)]).map(failing), 1, on_error="skip", **options)
    for ((n,), _), (position,) in zip(loader, tfd.Sampler(210, 1, **options), strict=True):
        assert n % 5 and n % 7 == position % 7 and (weights is None or n % 2)


@pytest.mark.filterwarnings("ignore::tfd.DataWarning")
def test_a_bucket_without_a_good_sample_is_all_masked():
    loader = tfd.Loader(tfd.concat([range(50)]).map(failing), 5, on_error="skip", buckets=np.arange(50) % 5)
    assert sum(mask.sum() for _, mask in loader) == 40


@dataclasses.dataclass
class Pair:
    n: object
    real: object


@pytest.mark.parametrize(
    "transform, split",
    [
        (lambda b: (b["n"], b["n"]), lambda n, _, mask: n[mask]),
        (lambda b: (b["n"], b["__mask__"]), lambda n, mask: n[mask]),
        (lambda b: (b["__mask__"], b["n"]), lambda mask, n: n[mask]),
        (lambda b: (b["n"][::2], b["__mask__"][::2]), None),
        (lambda b: b["n"], lambda n, mask: n[mask]),
        (lambda b: b["n"][b["__mask__"]], lambda n, mask: n[mask]),
        (lambda b: (Pair(b["n"], b["__mask__"]),), lambda pair: pair.n[pair.real]),
    ],
)
def test_a_transform_keeps_the_mask(ds, transform, split):
    batches = list(tfd.Loader(ds, 8, shuffle=False, remainder="pad", transform=transform))
    expected, split = (range(30), split) if split else (range(0, 30, 2), lambda n, mask: n[mask])
    assert [n for batch in batches for n in split(*batch)] == list(expected)


@pytest.mark.parametrize(
    "transform",
    [
        lambda b: {"n": b["n"][:3]},
        lambda b: (b["n"][:3],),
        lambda b: (b["n"], b["n"] >= 0),
        lambda b: (b["n"], b["n"] % 2 == 1),
        lambda b: {"n": np.sort(b["n"])},
    ],
)
def test_a_transform_that_would_lose_the_mask_is_refused(ds, transform):
    with pytest.raises(tfd.InputError, match="__mask__"):
        plain(list(tfd.Loader(ds, 8, remainder="pad", transform=transform)))
