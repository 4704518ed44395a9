"""Views of views: what they hold, what they cost, and that saved identities and draws do not change."""

import hashlib
import pickle
import random

import numpy as np
import pytest

import tfd
from tests.support import example, write_records


def numbered(folder, name, numbers):
    records = [example(key=f"k{n}", n=n) for n in numbers]
    return tfd.Dataset(
        write_records(folder / f"{name}.tfrecord", records), {"n": tfd.FixedLenFeature([], "int64")}
    )


def held(ds):
    return [int(sample["n"]) for sample in ds]


def same(sample):
    return sample


def jitter(sample, rng):
    return {"n": sample["n"] + 1000 * rng.integers(1000)}


def fresh(sample, rng):
    return rng.integers(1000)


def random_views(folder, seed, mapped):
    """Pairs of a view and the numbers of its records."""
    rng = random.Random(seed)
    pool = [(numbered(folder, f"d{n}", range(n, n + 9)), list(range(n, n + 9))) for n in (0, 10, 20)]
    for _ in range(40):
        ds, model = rng.choice(pool[-4:])
        choice = rng.randrange(8 if mapped else 6)
        if choice < 2:
            ends = [rng.choice([None, rng.randint(-len(model), len(model))]) for _ in range(2)]
            cut = slice(*ends, rng.choice([1, 1, 2, -1, -3]))
            ds, model = ds[cut], model[cut]
        elif choice < 3:
            picks = rng.choices(range(len(model)), k=min(len(model), rng.randrange(20)))
            ds, model = ds.select(picks), [model[i] for i in picks]
        elif choice < 6:
            parts = [(ds, model), *rng.choices(pool, k=rng.randrange(3))]
            ds, model = tfd.concat([part for part, _ in parts]), [n for _, part in parts for n in part]
        else:
            ds = ds.map(same) if choice == 6 else ds.random_map(jitter, seed)
        pool.append((ds, model))
    return pool


@pytest.mark.parametrize("seed", range(12))
def test_views_of_views_hold_what_lists_would(tmp_path, seed):
    for ds, model in random_views(tmp_path, seed, mapped=False):
        assert held(pickle.loads(pickle.dumps(ds))) == model
        assert ds.get_batch(np.arange(len(model)))["n"].tolist() == model
        assert [model[at] for at in ds.positions([f"k{n}" for n in model])] == model
        assert [n for n in range(0, 30, 3) if f"k{n}" in ds] == sorted(set(model) & set(range(0, 30, 3)))


def fingerprint(folder):
    """Further copies of a sample have had random numbers of their own since 0.3, so those are left out."""
    seen = []
    for seed in range(12):
        for ds, _ in random_views(folder, seed, mapped=True):
            seen += [n % 1000 for n in held(ds)]
            if len(ds):
                loader = tfd.Loader(ds, 16, seed=seed, remainder="keep", threads=0, world_size=1)
                seen += [sorted(loader.state_dict().items()), [(b["n"] % 1000).tolist() for b in loader]]
                loader = tfd.Loader(ds.random_map(fresh), 16, seed=seed, remainder="keep", world_size=1)
                seen += [batch.tolist() for batch in loader]
    return hashlib.sha256(repr(seen).encode()).hexdigest()[:16]


def test_identities_states_orders_and_draws_are_those_of_the_first_release(tmp_path):
    assert fingerprint(tmp_path) == "2ec6efdab40373d1"


def without_one(view, at):
    return tfd.concat([view[:at], view[at + 1 :]])


CHAINS = {
    "deletions": (100, lambda view, ds, i: without_one(view, 3 * i)),
    "mapped deletions": (40, lambda view, ds, i: without_one(view, 3 * i).map(same)),
    "appends": (400, lambda view, ds, i: tfd.concat([view, ds[i : i + 1]])),
    "slices": (500, lambda view, ds, i: view[1:]),
    "strides": (100, lambda view, ds, i: view[::-2]),
    "maps": (1000, lambda view, ds, i: view.map(same)),
    "reordered appends": (
        400,
        lambda view, ds, i: tfd.concat([view, ds[:1]]).select(np.arange(len(view), 0, -1)),
    ),
}


@pytest.mark.parametrize("chain", CHAINS)
def test_a_long_chain_of_views_can_be_read_searched_and_pickled(tmp_path, chain):
    count, step = CHAINS[chain]
    view = ds = numbered(tmp_path, "d", range(600))
    for i in range(count):
        view = step(view, ds, i)
    view = pickle.loads(pickle.dumps(view))
    numbers = held(view)
    assert [view.key(at) for at in range(len(view))] == [f"k{n}" for n in numbers]
    assert [f"k{n}" in view for n in range(4)] == [n in numbers for n in range(4)]
    assert tfd.Loader(view, 1, world_size=1).state_dict()
    assert not view.skipped
    view.close()
