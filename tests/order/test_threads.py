"""How many threads a loader uses."""

import itertools
import threading
import time

import numpy as np
import pytest

import tfd
from tfd._read import pipeline, tuning


@pytest.fixture
def hasty(monkeypatch):
    monkeypatch.setattr(tuning, "_TRIAL_SECONDS", 0.002)
    monkeypatch.setattr(tuning, "_FIRST_HOLD_SECONDS", 0.002)


def test_the_default_uses_the_ranks_whole_share(monkeypatch):
    monkeypatch.setattr(pipeline, "cpu_share", lambda: 12)
    monkeypatch.setattr(tuning, "_FIRST_HOLD_SECONDS", 60)
    together = threading.Barrier(12, timeout=30)
    loader = tfd.Loader(list(range(12)), 1, transform=lambda _: together.wait())
    assert sorted(loader) == list(range(12))


def test_threads_that_are_in_each_others_way_are_given_up(hasty):
    def load(step):
        if threading.current_thread() is not threading.main_thread():
            time.sleep(0.004)
        return step

    tuner = tuning.ThreadTuner(2, 2)
    steps = itertools.takewhile(lambda step: tuner.threads and step < 5_000_000, itertools.count())
    found = list(tuner.map(load, steps))
    assert tuner.threads == 0 and found == list(range(len(found)))


@pytest.mark.parametrize("most", [1, 2, 16])
@pytest.mark.parametrize("count", [0, 1, 7, 19, 40])
def test_no_step_is_lost_or_repeated_between_trials(hasty, most, count):
    tuner = tuning.ThreadTuner(most, 2)
    for _ in range(2):
        assert list(tuner.map(lambda n: time.sleep(0.0003) or n, iter(range(count)))) == list(range(count))


def test_workers_share_the_parents_threads():
    before = set(threading.enumerate())
    with tfd.Loader(list(range(40)), 2, shuffle=False, workers=4) as loader:
        seen = [(batch, len(set(threading.enumerate()) - before)) for batch in loader]
    assert np.concatenate([batch for batch, _ in seen]).tolist() == list(range(40))
    assert max(threads for _, threads in seen) == 2
