"""Weights and buckets through PyTorch's DataLoader and ours."""

import numpy as np
import pytest

import tfd
from tests.order.test_weights_and_buckets import BUCKETS, WEIGHTS, noise, with_noise
from tests.support.orders import alone, numbers, restored, rows, saved  # noqa: F401

torch = pytest.importorskip("torch")


def test_all_loaders_give_each_draw_the_same_numbers(tmp_path):
    from tfd.torch import DataLoader

    ds, weights = rows(tmp_path, range(200)).random_map(with_noise), torch.tensor(WEIGHTS)
    whole = noise(tfd.Loader(ds, 50, weights=weights))
    assert len(set(whole)) == 200
    sampler = tfd.Sampler(ds, 20, weights=weights)
    assert noise(torch.utils.data.DataLoader(ds, batch_sampler=sampler, num_workers=1)) == whole
    assert noise(DataLoader(ds, 30, weights=weights)) == whole


def test_buckets_resume_and_follow_the_ranks(tmp_path, monkeypatch):
    from tfd.torch import DataLoader

    ds = rows(tmp_path, range(200))
    first, second, third = (DataLoader(ds, 8, True, buckets=BUCKETS) for _ in range(3))
    batches = numbers(first, 4)
    batches += numbers(restored(second, saved(first)))
    assert sorted(np.concatenate(batches)) == list(range(200))
    assert len(batches) == len(first) and len(first.sampler) == 200
    numbers(third, len(third) - 1)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    sampler = tfd.Sampler(ds, 8, buckets=BUCKETS, remainder="spread")
    sampler.set_epoch(1)
    assert saved(third)["position"] == 27 * 8  # The epoch that was begun keeps its steps.
    assert numbers(sampler) == numbers(third) and saved(sampler) == saved(third)
    assert third.epoch == 2
