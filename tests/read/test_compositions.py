"""Random trees of views, under every order and on every kind of storage, against plain lists.

A model says what a view holds, as the numbers `n` of its samples. Where the view's order is a seeded one, the
model is checked against what the view promises, and then takes the view's order.
"""

import collections
import gzip
import itertools
import pickle
import random

import numpy as np
import pytest

import tfd
from tests.support import example, frame
from tests.support.orders import alone, saved  # noqa: F401
from tests.support.servers import Server

pytestmark = pytest.mark.filterwarnings("ignore::tfd.DataWarning")

SPEC = {"n": tfd.FixedLenFeature([], "int64"), "tokens": tfd.VarLenFeature("int64")}
SIZES = 23, 31, 17


def tokens_of(n):
    return [100 * n + i for i in range(1 + n % 4)]


def shard(numbers):
    return b"".join(frame(example(key=f"k{n}", n=n, tokens=tokens_of(n))) for n in numbers)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Three datasets of two shards each: a local one, one in gzip, and one on a server."""
    folder = tmp_path_factory.mktemp("sources")
    with Server() as server:
        inputs = []
        for kind, size in enumerate(SIZES):
            numbers, paths = range(100 * kind, 100 * kind + size), []
            for part, data in enumerate([shard(numbers[:9]), shard(numbers[9:])]):
                if kind == 2:
                    paths.append(server.add(f"s{part}.tfrecord", data))
                else:
                    paths.append(folder / f"{kind}-{part}.tfrecord{'.gz' * kind}")
                    paths[-1].write_bytes(gzip.compress(data) if kind else data)
            inputs.append((paths, list(numbers)))
        yield inputs


def held(ds):
    return [int(sample["n"]) for sample in ds]


def same(sample):
    return sample


def noisy(sample, rng):
    return {**sample, "noise": rng.integers(2**62)}


def quiet(sample):
    return {"n": sample["n"], "tokens": sample["tokens"], "noise": sample.get("noise", -1)}


def sliced(rng, ds, model, others):
    cut = (
        slice(rng.randrange(len(model) // 2 + 1), None)
        if rng.random() < 0.5
        else slice(None, None, rng.choice([2, -1]))
    )
    return ds[cut], model[cut]


def selected(rng, ds, model, others):
    picks = rng.choices(range(len(model)), k=len(model) + 1)
    return ds.select(picks), [model[at] for at in picks]


def filtered(rng, ds, model, others):
    return ds.select(ds.column("n") % 3 > 0), [n for n in model if n % 3]


def concatenated(rng, ds, model, others):
    parts = [(ds, model), *rng.choices(others, k=rng.randint(1, 2))]
    return tfd.concat([part for part, _ in parts]), [n for _, part in parts for n in part]


def mixed(rng, ds, model, others):
    other, its = rng.choice(others)
    view = tfd.mix(
        [ds, other],
        [len(model), 2 * len(its)],
        len(model) + 2 * len(its),
        rng.randrange(9),
        allow_overlap=True,
    )
    assert collections.Counter(held(view)) == collections.Counter(model + 2 * its)
    return view, held(view)


def split(rng, ds, model, others):
    parts = ds.split({"a": 0.8, "b": 0.2}, rng.randrange(2))
    kept = set(held(parts["a"]))
    assert held(parts["b"]) == [n for n in model if n not in kept]
    return parts["a"], [n for n in model if n in kept]


def unique(rng, ds, model, others):
    return ds.unique(), [n for at, n in enumerate(model) if n not in model[at + 1 :]]


def joined(rng, ds, model, others):
    numbers = [n for n in set(model) if n % 5]
    table = {"key": [f"k{n}" for n in numbers], "n": numbers}
    return tfd.join(ds, table, on_missing="skip"), [n for n in model if n % 5]


def mapped(rng, ds, model, others):
    view = ds.map(same, ragged="tokens") if rng.random() < 0.5 else ds.random_map(noisy, ragged="tokens")
    return view, model


STORED = [sliced, selected, filtered, concatenated, mixed, split, joined]
ANY = [sliced, selected, concatenated, mixed, split, mapped, mapped]


def random_tree(rng, sources):
    """Returns a view of stored samples, one that may have functions too, and the model of each."""
    pool = [(tfd.Dataset(paths, SPEC), numbers) for paths, numbers in sources]
    pool.append(unique(rng, *concatenated(rng, *rng.choice(pool), pool), pool))
    trees = []
    for views in (STORED, ANY):
        for _ in range(rng.randint(1, 4)):
            ds, model = rng.choice(views)(rng, *rng.choice(pool[-2:]), pool)
            if 12 <= len(model) <= 200:
                pool.append((ds, model))
        trees.append(pool[-1])
    return trees


def random_order(rng, length):
    return rng.choice(
        [
            {"shuffle": False},
            {"shuffle": True},
            {"shuffle": "stream"},
            {"shuffle": "stream", "lanes": 6, "run_length": 3},
            {"block_size": 3, "window": 2},
            {"buckets": np.arange(length) % 2},
            {"buckets": np.arange(length) % 2, "shuffle": "stream"},
            {"budget": tfd.Budget(np.arange(length) % 4, 5, max_rows=3)},
            {"budget": tfd.Budget(np.arange(length) % 4, 5, max_rows=3), "shuffle": "stream"},
            {"weights": np.arange(length) % 3},
        ]
    ) | {"seed": rng.randrange(9), "remainder": rng.choice(["drop", "pad", "keep", "spread"])}


def rows_of(batch):
    real = batch.get("__mask__", np.ones(len(batch["n"]), bool))
    assert batch["tokens"].to_list() == [tokens_of(n) for n in batch["n"]]
    return list(zip(batch["n"][real].tolist(), batch["noise"][real].tolist(), strict=True))


def run(ds, options, size, ranks, state=None, steps=None):
    """Runs every rank, in its second epoch. Returns all that they read, and their state."""
    rows, states, options = [], [], dict(options)
    size = options.pop("budget", size)
    for rank in range(ranks):
        loader = tfd.Loader(ds, size, rank=rank, world_size=ranks, **options)
        loader.set_epoch(1) if state is None else loader.load_state_dict(state)
        rows += [row for batch in itertools.islice(loader, steps) for row in rows_of(batch)]
        states.append(saved(loader))
    assert all(each == states[0] for each in states)
    return rows, states[0]


@pytest.mark.parametrize("seed", range(40))
def test_a_tree_holds_what_its_model_does_and_resumes_on_other_ranks(sources, seed):
    rng = random.Random(seed)
    (stored, numbers), (ds, model) = random_tree(rng, sources)
    assert stored.column("n").tolist() == stored.get_batch(range(len(stored)))["n"].tolist() == numbers
    assert [stored.key(at) for at in range(0, len(stored), 5)] == [f"k{n}" for n in numbers[::5]]
    assert held(ds) == model and [ds[at]["n"] for at in range(0, len(ds), 7)] == model[::7]

    ds = pickle.loads(pickle.dumps(ds.map(quiet, ragged="tokens")))
    options = random_order(rng, len(ds))
    whole, _ = run(ds, options, 6, 1)
    noise = [x for _, x in whole if x >= 0]
    assert len(set(noise)) == len(noise)
    if "weights" in options:
        assert {n for n, _ in whole} <= {n for at, n in enumerate(model) if at % 3}
    elif options["remainder"] == "drop":
        lost = collections.Counter(model) - collections.Counter(n for n, _ in whole)
        assert lost.total() == len(model) - len(whole) < 6 * (1 + ("buckets" in options))
    else:
        assert sorted(n for n, _ in whole) == sorted(model)

    # Buckets keep their global batch, and a dropped remainder depends on it.
    is_fixed = "buckets" in options or options["remainder"] == "drop"
    if "buckets" in options and options["remainder"] == "keep":
        before, after = (6, 1), (6, 1)
    else:
        before, after = rng.sample([(6, 1), (3, 2), (2, 3)] + [(2, 2), (5, 1)] * (not is_fixed), 2)
    first, state = run(ds, options, *before, steps=1)
    rest, _ = run(ds, options, *after, state)
    assert sorted(first + rest) == sorted(whole)


@pytest.mark.parametrize("seed", range(8))
def test_packed_and_resampled_trees_lose_no_token(sources, seed):
    rng = random.Random(seed)
    trees = [random_tree(rng, sources)[0] for _ in range(2)]
    packs = [tfd.pack(ds, "tokens", 5, mode=rng.choice(["fit", "split"]), seed=seed) for ds, _ in trees]
    for rows, (_, model) in zip(packs, trees, strict=True):
        batch = rows.get_batch(range(len(rows)))
        assert sorted(batch["tokens"][batch["segment_ids"] > 0]) == sorted(
            t for n in model for t in tokens_of(n)
        )
    mix = tfd.mix(packs, length=max(map(len, packs)), resample=True)
    loader = tfd.Loader(mix, 4, shuffle=rng.choice([True, "stream"]), remainder="keep", epochs=3)
    seen = {token for batch in loader for token in batch["tokens"][batch["segment_ids"] > 0]}
    assert seen == {t for _, model in trees for n in model for t in tokens_of(n)}
