"""The stream order: a permutation made of long runs, which ranks share without overlap, and frozen."""

import itertools
import json
import random
import zlib

import numpy as np
import pytest

import tfd
from benchmarks.harness.softmax import held_out_loss, of_size
from tests.support import ROOT
from tests.support.orders import alone, flat, numbers, order, restored, rows, saved  # noqa: F401


def stream(length, batch_size, **options):
    return tfd.Sampler(length, batch_size, shuffle="stream", **options)


def ranks(length, batch_size, world_size, **options):
    return [stream(length, batch_size, rank=r, world_size=world_size, **options) for r in range(world_size)]


def count_runs(positions):
    return 1 + np.count_nonzero(np.diff(np.sort(positions)) != 1)


def checksum_of(sampler):
    return zlib.crc32(np.concatenate(list(sampler)).tobytes())


def test_every_shape_is_a_permutation():
    shapes = itertools.product([*range(1, 80), 257, 1000, 9973], [1, 2, 7, 70, 240], [1, 2, 5, 8, 300])
    for length, lanes, run_length in shapes:
        got = order(length, length % 3, shuffle="stream", lanes=lanes, run_length=run_length)
        assert np.array_equal(np.sort(got), np.arange(length)), (length, lanes, run_length)


def test_the_default_lanes_give_a_permutation():
    lengths = [1, 2, 239, 3839, 3840, 3841, 7679, 40_003, 100_000]
    for length, run_length in itertools.product(lengths, [None, 1, 2, 7, 256]):
        got = np.concatenate(list(stream(length, 999, run_length=run_length, remainder="keep")))
        assert np.array_equal(np.sort(got), np.arange(length)), (length, run_length)


@pytest.mark.parametrize("record_bytes", [2000, 110_000])
def test_sorted_data_trains_as_well_as_under_a_full_shuffle(tmp_path, record_bytes):
    ds = of_size(tmp_path, record_bytes, 150_000)
    full, ours, few_lanes = (
        held_out_loss(np.array_split(np.concatenate(list(sampler)), 5000), len(ds), 500)
        for sampler in (tfd.Sampler(ds, 250), stream(ds, 250), stream(ds, 250, lanes=240))
    )
    assert ours < 1.01 * full < few_lanes


@pytest.mark.parametrize("record_bytes", [50_000, 110_000, 300_000])
def test_so_do_classes_of_a_few_large_records(tmp_path, record_bytes):
    ds = of_size(tmp_path, record_bytes, 20_000)
    full, ours = (held_out_loss(each, len(ds), 2000) for each in (tfd.Sampler(ds, 250), stream(ds, 250)))
    assert ours < 1.01 * full


def test_any_few_rounds_take_evenly_from_all_of_the_data(tmp_path):
    sampler = stream(of_size(tmp_path, 110_000, 1_000_000), 256)
    period = saved(sampler)["lanes"] * saved(sampler)["run_length"]
    classes = np.concatenate(list(sampler)) // 500
    for start in range(0, 200, 20):
        counts = np.bincount(classes[start * period : (start + 21) * period], minlength=2000)
        assert counts.var() < counts.mean()  # A full shuffle makes them equal, and random runs give 4×.


@pytest.mark.parametrize("length", [8000, 100_000, 1_000_000])
def test_an_epoch_ends_on_all_of_the_data(length):
    last = np.concatenate(list(stream(length, 1000, remainder="keep")))[-500:]
    assert np.bincount(last * 10 // length, minlength=10).min() > 25


@pytest.mark.parametrize("record_bytes", [10, 200, 2000, 10_000, 110_000, 1_000_000])
def test_the_defaults_fit_the_buffer_and_depend_only_on_the_global_batch(tmp_path, record_bytes):
    ds = of_size(tmp_path, record_bytes, 100_000)
    state = saved(stream(ds, 240))
    assert 2 * state["lanes"] * state["run_length"] * max(record_bytes + 32, 256) < 1 << 30
    assert saved(tfd.Loader(ds, 240, shuffle="stream", buffer_bytes=1 << 20)) == state
    for world_size in 2, 3, 6, 8, 16, 48:
        assert saved(stream(ds, 240 // world_size, rank=0, world_size=world_size)) == state
    for world_size in 7, 9, 64, 256, 1000:
        assert saved(stream(ds, 8, rank=0, world_size=world_size))["lanes"] % world_size == 0


def test_a_mix_of_many_sources_has_fewer_lanes_and_longer_runs(tmp_path):
    ds = of_size(tmp_path, 200, 3000)
    parts = [ds[start : start + 300] for start in range(0, 3000, 300)]
    states = [saved(stream(tfd.mix(parts[:count], resample=True), 256)) for count in (2, 4, 10)]
    assert [(state["lanes"], state["run_length"]) for state in states] == [
        (3840, 443),
        (1920, 887),
        (720, 2367),
    ]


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
    first = stream(200_000, 64, lanes=240)
    numbers(first, 3)
    resumed = stream(200_000, 8, rank=2, world_size=7, run_length=256)
    with pytest.warns(tfd.DataWarning, match="7 ranks cannot share 240 lanes.*next epoch will have 1680"):
        resumed.load_state_dict(saved(first))
    assert (saved(resumed)["lanes"], saved(resumed)["version"]) == (240, 2)
    scattered, following = flat(resumed), flat(resumed)
    assert count_runs(following) < 400 < 10_000 < count_runs(scattered)
    assert (saved(resumed)["lanes"], saved(resumed)["version"]) == (1680, 4)


def test_a_sampler_and_a_loader_agree_and_given_lanes_have_runs_of_a_mebibyte(tmp_path):
    ds = rows(tmp_path, range(2000))
    loader = tfd.Loader(ds, 16, shuffle="stream")
    assert flat(loader) == flat(stream(ds, 16))
    size = (tmp_path / "rows.tfrecord").stat().st_size / 2000
    assert saved(stream(ds, 16, lanes=240))["run_length"] * size == pytest.approx(1 << 20, rel=0.03)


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
    former_defaults = [240, 240, 960, 1680, 9, 1440]
    for (options, checksum), lanes in zip(frozen["orders"], former_defaults, strict=True):
        sampler = stream(options.pop("length"), epochs=2, remainder="pad", **{"lanes": lanes, **options})
        assert checksum_of(sampler) == checksum, options
    sampler = restored(stream(50, 4, seed=3), frozen["state"])
    assert sampler.state_dict() == frozen["state"]
    assert flat(sampler) == frozen["rest"]


@pytest.mark.parametrize("name", ["state-v2/default-lanes.json", "state-v4/states.json"])
def test_frozen_states_with_default_lanes_resume_on_the_same_samples(name):
    for options, state, checksum in json.loads((ROOT / "tests" / "data" / name).read_text()):
        options["weights"] = np.arange(300_000) % 3 if "weights" in options else None
        sampler = restored(stream(300_000, seed=5, epochs=2, **options), state)
        assert sampler.state_dict() == state
        assert checksum_of(sampler) == checksum, options


def test_the_frozen_defaults_of_version_4(tmp_path):
    frozen = json.loads((ROOT / "tests" / "data" / "state-v4" / "defaults.json").read_text())
    for record_bytes, cases in frozen.items():
        ds = of_size(tmp_path, int(record_bytes), 4_000_037)
        for length, batch_size, world_size, *expected in cases:
            sampler = stream(ds[:length], batch_size, rank=0, world_size=world_size)
            checksum = checksum_of(itertools.islice(sampler, 400))
            assert [saved(sampler)["lanes"], saved(sampler)["run_length"], checksum] == expected
