"""A Budget, and buckets in the orders that read runs: equal steps, every sample once, and exact resuming."""

import json
import pickle
import random
import zlib

import numpy as np
import pytest

import tfd
from tests.support import ROOT
from tests.support.orders import alone, flat, numbers, restored, rows, saved  # noqa: F401

ORDERS = [
    {"shuffle": False},
    {"shuffle": True},
    {"shuffle": "stream"},
    {"shuffle": "stream", "lanes": 12, "run_length": 8},
    {"block_size": 5, "window": 4},
]


def sizes_of(count):
    return 1 + np.arange(count) ** 2 * 7919 % 2903 / 100


def job(count, size, ranks, state=None, steps=None, **options):
    """Returns each rank's batches without padding, and the state after them."""
    batches, states = [], []
    for rank in range(ranks):
        sampler = tfd.Sampler(count, size, rank=rank, world_size=ranks, **options)
        taken = numbers(sampler if state is None else restored(sampler, state), steps)
        assert all(taken) and (steps or state or len(taken) == len(sampler))
        batches.append([np.array(batch)[sampler.mask(n)].tolist() for n, batch in enumerate(taken)])
        states.append(saved(sampler))
    assert len(set(map(len, batches))) == 1 and all(each == states[0] for each in states)
    return batches, states[0]


def samples(*jobs):
    return sorted(n for ranks in jobs for batches in ranks for batch in batches for n in batch)


@pytest.mark.parametrize("seed", range(40))
def test_a_budget_holds_and_reads_each_sample_once_across_changes_of_ranks(seed):
    rng = random.Random(seed)
    sizes = sizes_of(rng.choice([40, 150, 900]))
    budget = tfd.Budget(sizes, rng.choice([31, 60, 100]), max_rows=rng.choice([None, 2, 6]))
    options = ORDERS[seed % 5] | {
        "seed": seed,
        "remainder": rng.choice([None, "drop", "pad", "keep", "spread"]),
    }
    jobs, state = [], None
    for steps in (1, 1, None):
        batches, state = job(len(sizes), budget, rng.choice([1, 2, 3, 4]), state, steps, **options)
        jobs.append(batches)
        for batch in (batch for own in batches for batch in own if batch):
            assert len(batch) * sizes[batch].max() <= budget.limit and len(batch) <= (budget.max_rows or 99)
    assert samples(*jobs) == list(range(len(sizes)))


@pytest.mark.parametrize("order", ORDERS)
def test_every_epoch_has_as_many_steps_and_a_resumed_one_can_start_over(order):
    budget = tfd.Budget(sizes_of(500), 70)
    sampler = tfd.Sampler(500, budget, **order)
    epochs = [numbers(sampler) for _ in range(4)]
    assert {len(epoch) for epoch in epochs} == {len(sampler)} and sampler.batch_size is budget
    assert (
        epochs[0] != epochs[1]
        if order.get("shuffle", True)
        else np.concatenate(epochs[0]).tolist() == list(range(500))
    )
    assert numbers(restored(sampler, job(500, budget, 1, steps=5, **order)[1])) == epochs[0][5:]
    restored(sampler, job(500, budget, 12, steps=2, **order)[1]).set_epoch(1)
    sampler.set_epoch(0)
    assert sorted(flat(pickle.loads(pickle.dumps(sampler)))) == list(range(500))


@pytest.mark.parametrize("shuffle", [True, "stream"])
def test_batches_are_full_and_have_little_padding(shuffle):
    seconds = np.random.default_rng(0).lognormal(1.8, 0.7, 10_000).clip(1, 30)
    batches = [b for own in job(10_000, tfd.Budget(seconds, 200), 2, shuffle=shuffle)[0] for b in own]
    assert seconds.sum() >= 0.95 * sum(len(batch) * seconds[batch].max() for batch in batches)
    assert seconds.sum() >= 0.85 * 200 * len(batches)


@pytest.mark.parametrize("remainder", ["drop", "pad", "keep", "spread"])
@pytest.mark.parametrize("order", ORDERS[2:])
def test_buckets_follow_the_orders_that_read_runs(order, remainder):
    ids = np.arange(300) ** 2 % 7 % 3
    ids[:2] = 1
    options = order | {"buckets": ids, "remainder": remainder}
    whole, _ = job(300, 6, 2, **options)
    assert all(len(set(ids[a + b])) == 1 for a, b in zip(*whole, strict=True))
    assert (
        len(set(samples(whole)))
        == len(samples(whole))
        == 300 - (np.bincount(ids) % 12).sum() * (remainder == "drop")
    )
    first, state = job(300, 6, 2, steps=7, **options)
    assert samples(first, job(300, 12, 1, state, **options)[0]) == samples(whole)
    with pytest.raises(tfd.InputError, match="middle of an epoch"):
        job(300, 5, 1, state, **options)


@pytest.mark.parametrize("kind", ["budget", "buckets"])
def test_a_rank_keeps_to_its_own_lanes(kind):
    options = {"shuffle": "stream", "lanes": 48, "run_length": 16, "rank": 1, "world_size": 4}
    own, sizes = set(flat(tfd.Sampler(20_000, 8, **options))), sizes_of(20_000)
    size, more = (tfd.Budget(sizes, 200), {}) if kind == "budget" else (8, {"buckets": sizes // 8})
    assert len(own & set(flat(tfd.Sampler(20_000, size, **options, **more)))) > 0.95 * len(own)


@pytest.mark.parametrize("more", [{}, {"weights": 1 + np.arange(300) % 2}, {"shuffle": False}])
@pytest.mark.parametrize("resample", [False, True])
def test_a_mix_takes_an_array_for_each_source(tmp_path, resample, more):
    sizes, options = sizes_of(400), {"shuffle": "stream", "remainder": "spread", "epochs": 3} | more
    parts = [rows(tmp_path, range(100), "a"), rows(tmp_path, range(100, 400), "b")]
    mix = tfd.mix(parts, [1, 1], length=300, resample=resample).map(dict, ragged="tokens")
    each = [sizes[:100], sizes[100:]]
    by_size = numbers(loader := tfd.Loader(mix, tfd.Budget(each, 90), **options))
    assert len(by_size) == len(loader) and all(len(b) * sizes[b].max() <= 90 for b in by_size)
    by_id = numbers(loader := tfd.Loader(mix, 8, buckets=[own // 10 for own in each], **options))
    assert len(by_id) == len(loader) and all(len(set(sizes[b] // 10)) == 1 for b in by_id)
    assert samples([by_size]) == samples([by_id]) == sorted(flat(tfd.Loader(mix, 8, **options)))
    with pytest.raises(tfd.InputError, match=r"sample 2 of source 1 \(.*k102.*\) is 99"):
        tfd.Loader(mix, tfd.Budget([each[0], np.where(np.arange(300) == 2, 99, 1)], 90))
    if resample:
        with pytest.raises(tfd.InputError, match="one array for each source"):
            tfd.Loader(mix, tfd.Budget(sizes[:300], 90))


def failing(sample):
    if sample["n"] % 11 == 0:
        raise ValueError("bad")
    return sample


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("workers", [0, 1])
def test_substitutes_fit_the_budget(tmp_path, workers):
    ds, sizes = rows(tmp_path, range(120)).map(failing, ragged="tokens"), sizes_of(120)
    with tfd.Loader(ds, tfd.Budget(sizes, 80), on_error="skip", workers=workers) as loader:
        batches = list(loader)
    assert all(len(batch["n"]) * sizes[batch["n"]].max() <= 80 for batch in batches)
    assert sorted(n for b in batches for n in b["n"][b["__mask__"]]) == [n for n in range(120) if n % 11]


@pytest.mark.parametrize("size", [10.5, -1, np.nan, np.inf])
def test_a_size_out_of_range_is_named(size):
    with pytest.raises(tfd.InputError, match=f"size of sample 2 is {size}"):
        tfd.Sampler(4, tfd.Budget([0, 10, size, 1], 10))


def test_a_state_for_another_budget_is_refused():
    sizes = sizes_of(50)
    state = saved(tfd.Sampler(50, tfd.Budget(sizes, 60)))
    for other in (4, tfd.Budget(sizes, 90), tfd.Budget(sizes[::-1], 60), tfd.Budget(sizes, 60, max_rows=2)):
        with pytest.raises(tfd.InputError, match="another order: budget is"):
            restored(tfd.Sampler(50, other), state)


def frozen(kind, options, ranks, state=None, steps=None):
    sizes = sizes_of(3000)
    options = options | {"weights": np.arange(3000) % 3 if options.get("weights") else None, "seed": 3}
    size, more = (tfd.Budget(sizes, 90), {}) if kind == "budget" else (12 // ranks, {"buckets": sizes // 8})
    batches, state = job(3000, size, ranks, state, steps, **options, **more)
    return zlib.crc32(json.dumps(batches).encode()), state


def test_orders_and_states_are_frozen():
    for kind, options, start, state, rest in json.loads(
        (ROOT / "tests/data/state-v5/states.json").read_text()
    ):
        assert frozen(kind, options, 2, steps=40) == (start, state)
        assert frozen(kind, options, 3, state)[0] == rest


def repeats(batches):
    return sum(len(batch) - len(set(batch)) for batch in batches) / sum(map(len, batches))


@pytest.mark.parametrize("shuffle", [True, "stream"])
@pytest.mark.parametrize("kind", ["mix", "fixed mix", "weights", "concat", "select"])
def test_copies_of_a_sample_rarely_share_a_batch(tmp_path, kind, shuffle):
    sizes = np.random.default_rng(0).lognormal(2, 0.6, 1200).clip(1, 30)
    a, b, more = rows(tmp_path, range(200), "a"), rows(tmp_path, range(200, 1200), "b"), {"shuffle": shuffle}
    ds, each = tfd.concat([a, b]), [sizes[:200], sizes[200:]]
    if "mix" in kind:
        ds = tfd.mix([a, b], [1, 1], resample=kind == "mix")
    elif kind == "weights":
        more["weights"] = np.where(np.arange(1200) < 200, 5, 1)
    elif kind == "concat":
        ds, each = tfd.concat([a, a, a, b]), each[:1] * 2 + each
    else:
        ds = ds.select(np.r_[:200, :200, :1200])
    ds = ds.map(dict, ragged="tokens")
    batches = numbers(tfd.Loader(ds, tfd.Budget(each, 200), **more))
    assert all(len(batch) * sizes[batch].max() <= 200 for batch in batches)
    assert len(np.concatenate(batches)) == len(ds) and repeats(batches) < 0.02
    batches = numbers(tfd.Loader(ds, 16, buckets=[np.digitize(own, [5, 8, 12]) for own in each], **more))
    assert all(len(set(np.digitize(sizes[batch], [5, 8, 12]))) == 1 for batch in batches)
    assert repeats(batches) < 0.02


def test_arrays_that_match_no_sources_are_refused(tmp_path):
    ds = rows(tmp_path, range(5))
    for view in (ds, tfd.concat([ds, ds, ds])):
        with pytest.raises(tfd.InputError, match="sizes has 2 arrays for"):
            tfd.Loader(view, tfd.Budget([[1, 2], [1, 2, 3]], 10))


def only_large(sample):
    if sample["n"] < 20:
        raise ValueError("bad")
    return sample


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("workers", [0, 1])
def test_the_last_substitute_fits_the_budget(tmp_path, workers):
    ds, sizes = rows(tmp_path, range(60)).map(only_large, ragged="tokens"), np.repeat([1, 10, 10], 20)
    with tfd.Loader(ds, tfd.Budget(sizes, 20), on_error="skip", workers=workers) as loader:
        batches = list(loader)
    assert all(len(batch["n"]) * sizes[batch["n"]].max() <= 20 for batch in batches)
    assert sorted(n for b in batches for n in b["n"][b["__mask__"]]) == list(range(20, 60))


@pytest.mark.parametrize("shuffle", [False, True, "stream"])
def test_an_epoch_over_its_margin_leaves_out_no_samples_in_particular(tmp_path, monkeypatch, shuffle):
    monkeypatch.setattr("tfd._order.budget.BudgetOrder._count_batches", lambda self: 16)
    sizes, parts = sizes_of(100), [rows(tmp_path, range(50), "a"), rows(tmp_path, range(50, 100), "b")]
    mix, budget = tfd.mix(parts, [1, 1]).map(dict, ragged="tokens"), tfd.Budget([sizes[:50], sizes[50:]], 80)
    with pytest.warns(Warning, match="leaves out"):
        seen = np.bincount(flat(tfd.Loader(mix, budget, shuffle=shuffle, epochs=40)), minlength=100)
    assert seen.min() > 0.5 * seen.mean()
    for half in (np.arange(100) < 50, sizes < np.median(sizes)):
        assert seen[half].mean() == pytest.approx(seen[~half].mean(), rel=0.1)
