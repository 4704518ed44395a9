"""Scripts that keep part of their position to themselves: they resume exactly, or are refused."""

import copy
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

import tfd
from tests.support.orders import KINDS, alone, flat, restored, saved  # noqa: F401

pytestmark = pytest.mark.usefixtures("small_heap")


def capped(loader, first=None, sets_epoch=False, ends_epoch=False):
    """Yield the samples of each epoch of three steps, and the state after it."""
    for epoch in range(loader.epoch if first is None else first, 3):
        if sets_epoch:
            loader.set_epoch(epoch)
        samples = flat(loader, 3)
        if ends_epoch:
            loader.set_epoch(epoch + 1)
        yield samples, saved(loader)


@pytest.mark.parametrize("ends_epoch", [False, True])
@pytest.mark.parametrize("sets_epoch", [False, True])
@pytest.mark.parametrize("has_own_count", [False, True])
def test_epochs_that_end_early_resume_exactly_or_are_refused(kind, has_own_count, sets_epoch, ends_epoch):
    def run(loader, first):
        return list(capped(loader, first if has_own_count else None, sets_epoch, ends_epoch))

    if not ends_epoch and (not has_own_count if sets_epoch else kind is KINDS["restart"]):
        with pytest.raises(tfd.InputError, match=r"set_epoch\(epoch \+ 1\) before you save"):
            run(kind(80, 8), 0)
    else:
        epochs = run(kind(80, 8), 0)
        assert run(restored(kind(80, 8), epochs[0][1]), 1)[:2] == epochs[1:]


def test_the_state_before_the_refusal_resumes_as_it_says():
    make = KINDS["restart"]
    _, state = next(capped(make(80, 8)))
    loader = restored(make(80, 8), state)
    loader.set_epoch(1)
    assert list(capped(loader, ends_epoch=True)) == list(capped(make(80, 8), ends_epoch=True))[1:]


def test_a_break_that_ends_the_run_is_not_refused():
    loader, step, states = KINDS["restart"](80, 8), 0, []
    for _ in range(3):
        for _ in loader:
            if (step := step + 1) >= 4:
                break
        states.append(saved(loader))
    assert len(flat(restored(KINDS["restart"](80, 8), states[0]))) == 48


def test_another_loop_after_a_saved_break_is_not_refused():
    loader = KINDS["restart"](80, 8)
    flat(loader, 3)
    saved(loader)
    assert len(flat(loader)) == 80


@pytest.mark.parametrize("steps", [0, 2, 4, 9])
@pytest.mark.parametrize(
    "wrap", [lambda each: each, enumerate, lambda each: zip(each, range(9), strict=False)]
)
def test_a_cycle_has_no_state(kind, wrap, steps):
    loader = kind(32, 8)
    batches = itertools.cycle(wrap(iter(loader)))
    assert len(list(itertools.islice(batches, steps))) == steps
    for _ in range(2):
        with pytest.raises(tfd.InputError, match="Pass epochs=None"):
            saved(loader)
    assert saved(copy.copy(loader))


def test_a_state_between_cycles_resumes_exactly(kind):
    def run(*states):
        long, short = kind(56, 8), kind(24, 8)
        for loader, state in zip((long, short), states, strict=False):
            loader.load_state_dict(state)
        for _ in range(long.epoch, 3):
            pairs = [(a.tolist(), b.tolist()) for a, b in zip(long, itertools.cycle(short))]
            yield pairs, (saved(long), saved(short))

    epochs = list(run())
    assert list(run(*epochs[0][1])) == epochs[1:]


def test_a_cycle_over_something_else_does_no_harm(kind):
    loader = kind(32, 8)
    positions = [saved(loader)["position"] for _ in zip(loader, itertools.cycle("ab"))]
    assert positions == [8, 16, 24, 32]


def test_a_thread_that_takes_the_batches_must_take_the_states_too(kind):
    loader = kind(32, 8)
    batches = iter(loader)
    with ThreadPoolExecutor(1) as prefetcher:
        states = list(prefetcher.map(lambda _: (next(batches), saved(loader))[1], range(2)))
        assert [state["position"] for state in states] == [8, 16]
        with pytest.raises(tfd.InputError, match="Another thread"):
            saved(loader)
        prefetcher.submit(list, batches).result()
    assert saved(loader)["epoch"] == 1


def test_a_loop_that_another_thread_has_left_has_a_state(kind):
    loader = kind(32, 8)
    with ThreadPoolExecutor(1) as trainer:
        trainer.submit(flat, loader, 2).result()
    assert saved(loader)["position"] == 16
