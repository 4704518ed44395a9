"""A loader computes the positions of many steps at once, and must still give a sampler's."""

import itertools

import numpy as np
import pytest

import tfd


class Numbers:
    def __len__(self):
        return 20_011

    def __getitem__(self, position):
        return {"i": position}


@pytest.mark.parametrize(
    ("shuffle", "remainder"), list(itertools.product([True, "stream"], ["drop", "keep", "pad", "spread"]))
)
def test_threads_give_the_samplers_positions_after_resuming_on_other_ranks(shuffle, remainder):
    options = {"shuffle": shuffle, "remainder": remainder, "epochs": 2}
    state = tfd.Sampler(Numbers(), 700, **options).state_dict(steps=1)
    options |= {"rank": 1, "world_size": 2}
    sampler, loader = (
        tfd.Sampler(Numbers(), 1000, **options),
        tfd.Loader(Numbers(), 1000, threads=3, **options),
    )
    sampler.load_state_dict(state)
    loader.load_state_dict(state)
    for positions, batch in zip(sampler, loader, strict=True):
        np.testing.assert_array_equal(batch["i"], positions)
