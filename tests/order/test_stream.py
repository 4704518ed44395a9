"""The stream order: a permutation made of long runs, which ranks share without overlap, and frozen."""

import itertools
import json
import random
import zlib

import numpy as np
import pytest

import tfd
from tests.support import ROOT
from tests.support.orders import alone, flat, numbers, order, restored, rows, saved  # noqa: F401


def stream(length, batch_size, **options):
    return tfd.Sampler(length, batch_size, shuffle="stream", **options)


def ranks(length, batch_size, world_size, **options):
    return [stream(length, batch_size, rank=r, world_size=world_size, **options) for r in range(world_size)]


def count_runs(positions):
    return 1 + np.count_nonzero(np.diff(np.sort(positions)) != 1)


def test_every_shape_is_a_permutation():
    shapes = itertools.product([*range(1, 80), 257, 1000, 9973], [1, 2, 7, 70, 240], [1, 2, 5, 8, 300])
    for length, lanes, run_length in shapes:
        got = order(length, length % 3, shuffle="stream", lanes=lanes, run_length=run_length)
        assert np.array_equal(np.sort(got), np.arange(length)), (length, lanes, run_length)


@pytest.mark.parametrize("size", [1, 7, 64])
def test_the_order_does_not_depend_on_the_batch_size_given_its_lanes(size):
    options = {"lanes": 6, "run_length": 10}
    whole = order(500, shuffle="stream", **options).tolist()
    assert flat(stream(500, size, remainder="keep", **options)) == whole


@pytest.mark.parametrize("world_size", [1, 6, 7, 8, 64])
def test_each_rank_reads_its_own_long_runs(world_size):
    shares = [flat(s) for s in ranks(300_007, 512 // world_size, world_size, run_length=20, remainder="keep")]
    assert sorted(itertools.chain(*shares)) == list(range(300_007))
    assert sum(map(count_runs, shares)) < 1.2 * 300_007 / 20


@pytest.mark.parametrize("batch_size", [32, 256, 1024, 4096])
def test_a_batch_of_sorted_data_has_as_many_classes_as_under_a_full_shuffle(batch_size):
    def classes(sampler):
        return np.mean([len(np.unique(batch // 10_000)) for batch in itertools.islice(sampler, 30)])

    assert classes(stream(10**7, batch_size)) >= 0.95 * classes(tfd.Sampler(10**7, batch_size))


def test_neighbours_seldom_share_a_batch_that_is_larger_than_the_lanes():
    batch = next(iter(stream(10**7, 1000, lanes=250, run_length=4000)))
    assert count_runs(batch) > 990


def test_epochs_and_seeds_give_unrelated_batches():
    samplers = [stream(10**6, 240, seed=seed, epochs=None) for seed in (0, 0, 1)]
    samplers[1].set_epoch(1)
    firsts = [set(flat(sampler, 10)) for sampler in samplers]
    assert all(len(a & b) < 200 for a, b in itertools.combinations(firsts, 2))


def test_a_huge_dataset_takes_no_memory():
    sampler = stream(10**15, 8)
    sampler.load_state_dict({**sampler.state_dict(), "position": 10**15 - 8})
    assert len(set(flat(sampler))) == 8


@pytest.mark.filterwarnings("ignore:.*cannot share")
@pytest.mark.parametrize("seed", range(60))
def test_resuming_on_other_ranks_gives_each_sample_once(seed):
    rng = random.Random(seed)
    length, remainder = rng.randrange(100, 900), rng.choice(["drop", "pad", "keep"])
    options = {"remainder": remainder, "seed": seed, "run_length": rng.choice([1, 4, 9])}
    before = ranks(length, rng.randrange(1, 6), rng.randrange(1, 5), lanes=rng.choice([12, None]), **options)
    steps = rng.randrange(1, 5)
    seen = [position for sampler in before for position in flat(sampler, steps)]
    (state,) = {json.dumps(sampler.state_dict()) for sampler in before}
    size, world_size = rng.randrange(1, 6), rng.randrange(1, 8)
    counts = set()
    for sampler in ranks(length, size, world_size, remainder=remainder, seed=seed):
        batches = [batch[sampler.mask(i)] for i, batch in enumerate(restored(sampler, json.loads(state)))]
        seen += flat(batches)
        counts.add(len(batches))
    assert len(seen) == len(set(seen))
    assert length - len(seen) < (size * world_size if remainder == "drop" else 1)
    assert max(counts) - min(counts) <= (remainder == "keep")


def test_a_resumed_run_adopts_lanes_that_its_ranks_can_share():
    state = saved(stream(5000, 8, lanes=12, run_length=5))
    resumed = restored(stream(5000, 4, rank=1, world_size=3, epochs=2), state)
    assert flat(resumed) == flat(stream(5000, 4, rank=1, world_size=3, epochs=2, lanes=12, run_length=5))


def test_lanes_that_the_ranks_cannot_share_last_only_for_their_epoch():
    first = stream(200_000, 64)
    numbers(first, 3)
    resumed = stream(200_000, 8, rank=2, world_size=7)
    with pytest.warns(tfd.DataWarning, match="7 ranks cannot share 240 lanes.*next epoch will have 1680"):
        resumed.load_state_dict(saved(first))
    assert saved(resumed)["lanes"] == 240
    scattered, following = flat(resumed), flat(resumed)
    assert count_runs(following) < 400 < 10_000 < count_runs(scattered)
    assert saved(resumed)["lanes"] == 1680


def test_a_sampler_and_a_loader_agree_on_runs_of_about_a_mebibyte(tmp_path):
    ds = rows(tmp_path, range(2000))
    loader = tfd.Loader(ds, 16, shuffle="stream")
    assert flat(loader) == flat(stream(ds, 16))
    size = (tmp_path / "rows.tfrecord").stat().st_size / 2000
    assert saved(loader)["run_length"] * size == pytest.approx(1 << 20, rel=0.03)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shuffle": "streem"}, "shuffle must be one of"),
        ({"lanes": 8}, "only to shuffle="),
        ({"shuffle": "stream", "block_size": 8}, "block_size does not apply"),
        ({"shuffle": "stream", "lanes": 0}, "lanes must be"),
        ({"shuffle": "stream", "run_length": 0.5}, "run_length must be"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(tfd.InputError, match=message):
        tfd.Sampler(100, 4, **options)


def test_lanes_that_the_ranks_cannot_share_are_warned_of():
    with pytest.warns(tfd.DataWarning, match="multiple of 7"):
        stream(1000, 4, lanes=960, rank=0, world_size=7)


def test_a_state_is_for_its_own_kind_of_order():
    full, streamed = tfd.Sampler(100, 4), stream(100, 4)
    for source, target in [(full, streamed), (streamed, full)]:
        with pytest.raises(tfd.InputError, match="shuffle is"):
            target.load_state_dict(saved(source))
    with pytest.raises(tfd.InputError, match="the state's lanes"):
        streamed.load_state_dict({**saved(streamed), "lanes": 0})


def test_the_frozen_orders_and_state_of_version_2():
    frozen = json.loads((ROOT / "tests" / "data" / "state-v2" / "stream.json").read_text())
    for options, checksum in frozen["orders"]:
        sampler = stream(options.pop("length"), epochs=2, remainder="pad", **options)
        assert zlib.crc32(np.concatenate(list(sampler)).tobytes()) == checksum, options
    sampler = restored(stream(50, 4, seed=3), frozen["state"])
    assert sampler.state_dict() == frozen["state"]
    assert flat(sampler) == frozen["rest"]
