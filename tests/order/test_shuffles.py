"""The orders themselves: true permutations, uniform, small in memory, and the same for ever."""

import collections
import itertools
import math
import zlib

import numpy as np
import pytest

import tfd
from tests.support import run_python
from tests.support.orders import (
    alone,  # noqa: F401
    flat,
    order,
    rows,
)
from tfd import _core


def orders(length, count, **options):
    return np.array(list(tfd.Sampler(length, length, epochs=count, **options)))


def assert_chi_square(statistic, freedom):
    """Neither too uneven nor too even, by the Wilson-Hilferty approximation."""
    variance = 2 / (9 * freedom)
    assert abs(((statistic / freedom) ** (1 / 3) - 1 + variance) / math.sqrt(variance)) < 4


def assert_uniform(cells, count):
    counts = np.bincount(cells, minlength=count)
    assert len(counts) == count
    assert_chi_square(((counts - counts.mean()) ** 2).sum() / counts.mean(), count - 1)


def test_every_size_is_a_permutation():
    for length in [*range(1, 1200), 4095, 4096, 4097, 65_535, 65_536, 65_537, 1_000_003]:
        assert np.array_equal(np.sort(order(length, seed=length)), np.arange(length)), length


def test_every_size_is_a_permutation_in_blocks():
    for length, size, window in itertools.product(
        [*range(1, 70), 257, 1000], [1, 2, 7, 64, 5000], [1, 3, 64]
    ):
        got = order(length, block_size=size, window=window)
        assert np.array_equal(np.sort(got), np.arange(length)), (length, size, window)


@pytest.mark.parametrize("options", [{}, {"block_size": 7, "window": 3}])
def test_the_order_does_not_depend_on_the_batch_size(options):
    for size in (1, 5, 64):
        assert flat(tfd.Sampler(200, size, remainder="keep", **options)) == order(200, **options).tolist()


@pytest.mark.parametrize("length", [2, 3, 4, 5])
def test_whole_permutations_are_equally_likely(length):
    number = {whole: i for i, whole in enumerate(itertools.permutations(range(length)))}
    assert_uniform([number[tuple(row)] for row in orders(length, 4000).tolist()], len(number))


@pytest.mark.parametrize("length", [7, 64, 65, 81, 101])
def test_places_and_neighbours_are_uniform(length):
    got = orders(length, 5000)
    counts = np.bincount((got * length + np.arange(length)).ravel(), minlength=length**2)
    statistic = ((counts - counts.mean()) ** 2).sum() / counts.mean()
    assert_chi_square(statistic * (length - 1) / length, (length - 1) ** 2)
    # Inputs that share one half of a Feistel network's input are where too few rounds show.
    for gap in (1, math.isqrt(length), math.isqrt(length) + 1):
        assert_uniform((got[:, gap] - got[:, 0]) % length - 1, length - 1)
        assert_uniform(((got[:, gap:] - got[:, :-gap]) % length - 1)[:, :: 2 * gap].ravel(), length - 1)
    assert_uniform(np.argsort(got[:, :4]).argsort()[:, 0] * 2 + (got[:, 4] < got[:, 5]), 8)
    fixed = (got == np.arange(length)).sum(axis=1)
    assert fixed.mean() == pytest.approx(1, abs=0.06) and fixed.var() == pytest.approx(1, abs=0.1)


def test_seeds_are_as_good_as_epochs():
    assert_uniform([order(70, seed=seed)[0] for seed in range(-1000, 1000)], 70)


@pytest.mark.parametrize("length", [100_003, 10**10])
def test_a_long_order_has_no_pattern(length):
    got = next(iter(tfd.Sampler(length, 100_000)))
    assert len(np.unique(got)) == len(got)
    tenths = got * 10 // length
    assert_uniform(tenths[0:-1:3] * 100 + tenths[1::3] * 10 + tenths[2::3], 1000)
    assert_uniform(got[0::2] % 16 * 16 + got[1::2] % 16, 256)


@pytest.mark.parametrize("options", [{}, {"block_size": 4}])
def test_a_seed_does_not_replay_another_seeds_epoch(options):
    all_orders = [order(65_537, epoch, seed=seed, **options) for seed in range(3) for epoch in range(3)]
    for first, second in itertools.combinations(all_orders, 2):
        assert (first == second).sum() < 20
        assert abs(np.corrcoef(first, second)[0, 1]) < 0.04


def test_a_window_is_a_few_runs_well_shuffled():
    windows = order(12_800, block_size=100, window=8).reshape(-1, 800)
    for window in windows:
        assert (np.diff(np.sort(window)) != 1).sum() <= 8  # One run may wrap around the end.
        assert (np.abs(np.diff(window)) == 1).sum() < 12
    assert np.median(np.ptp(windows, axis=1)) > 6400
    assert len({tuple(np.argsort(window) % 100) for window in windows}) == len(windows)


@pytest.mark.parametrize("turn", [0, -1])
def test_blocks_favour_no_sample(turn):
    assert_uniform(orders(23, 1500, block_size=4, window=2)[:, turn], 23)


def test_ten_billion_positions_take_no_memory():
    code = """
        import resource, sys, tracemalloc, tfd
        next(iter(tfd.Sampler(1000, 10)))
        unit = 1 if sys.platform == "darwin" else 1024
        def peak():
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        tracemalloc.start()
        before = peak()
        for block_size in (None, 1024):
            sampler = tfd.Sampler(10**10, 1024, block_size=block_size)
            assert len(set(next(iter(sampler)).tolist())) == 1024
            sampler.load_state_dict({**sampler.state_dict(), "position": 10**10 - 2048})
            assert sum(1 for _ in sampler) == 2
        print(max(peak() - before, tracemalloc.get_traced_memory()[1]))
    """
    assert int(run_python(code).stdout) < 10_000_000


@pytest.mark.parametrize(("values", "size"), [([5], 5), ([-1], 5), ([100], 100), ([0], 0), ([0], 2**62 + 1)])
def test_the_kernel_refuses_numbers_out_of_range(values, size):
    with pytest.raises(ValueError, match="permutation"):
        _core.permute(np.array(values, np.int64), size, 0)


def test_interleaving_is_exact_and_even():
    rng = np.random.default_rng(0)
    for _ in range(200):
        counts = rng.integers(0, 40, rng.integers(1, 6))
        total = counts.sum()
        sources, turns = _core.interleave(np.arange(total), counts)
        assert collections.Counter(sources.tolist()) == +collections.Counter(dict(enumerate(counts)))
        for source, count in enumerate(counts):
            assert turns[sources == source].tolist() == list(range(count))
            assert (np.abs(np.cumsum(sources == source) - np.arange(1, total + 1) * count / total) < 2).all()


# Saved states count positions of these orders. If one of these tests fails, restore the code.


@pytest.mark.parametrize(
    ("length", "epoch", "options", "start", "crc"),
    [
        (10, 0, {}, [1, 2, 3, 4], 2327839813),
        (64, 1, {"seed": 2}, [10, 1, 44, 41], 1629694847),
        (65, 0, {}, [51, 46, 23, 39], 3132038439),
        (65537, 3, {"seed": -1}, [41165, 62518, 34157, 17168], 3398402825),
        (10**10, 0, {"seed": 2**70}, [5011160413, 6527465572, 2952006974, 4800449278], 111823449),
        (23, 0, {"block_size": 4, "window": 2}, [0, 19, 16, 21], 2071347059),
        (4999, 2, {"seed": 1, "block_size": 10}, [3745, 3237, 4651, 4441], 2779353292),
        (10**10, 0, {"block_size": 1024}, [214994145, 4997940312, 1621032798, 4474057216], 3819900643),
    ],
)
def test_golden_orders(length, epoch, options, start, crc):
    sampler = tfd.Sampler(length, min(length, 5000), **options)
    sampler.set_epoch(epoch)
    batch = next(iter(sampler))
    assert (batch[:4].tolist(), zlib.crc32(batch.astype("<i8").tobytes())) == (start, crc)


def test_golden_mix(tmp_path):
    ds = rows(tmp_path, range(100))
    mixed = tfd.mix([ds[:80], ds[80:83], ds[90:]], [3, 2, 1], length=17, seed=5, resample=False)
    expected = [80, 8, 93, 36, 81, 18, 82, 12, 90, 68, 82, 58, 81, 64, 99, 72, 80]
    assert [sample["n"] for sample in mixed] == expected


def test_golden_random_map(tmp_path):
    drawn = rows(tmp_path, range(2)).random_map(lambda _, rng: rng.bit_generator.random_raw() >> 40, seed=3)
    assert list(drawn) == [8737771, 14818639]
    loader = tfd.Loader(drawn, 2, shuffle=False, seed=1, epochs=2)
    assert flat(loader) == [8318051, 10896096, 14693230, 11539995]
    assert list(tfd.mix([drawn], length=4)) == [5873950, 13783480, 728164, 68563]
