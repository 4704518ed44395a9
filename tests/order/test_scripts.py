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
    if first is None:
        first = loader.epoch
    for epoch in range(first, 3):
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

    if not ends_epoch and (not has_own_count or (kind is KINDS["restart"] and not sets_epoch)):
        with pytest.raises(tfd.InputError, match=r"of 80 samples.*set_epoch\(epoch \+ 1\)"):
            run(kind(80, 8), 0)
    else:
        epochs = run(kind(80, 8), 0)
        assert run(restored(kind(80, 8), epochs[0][1]), 1) == epochs[1:]


def test_a_checkpoint_in_the_step_that_ends_the_epoch_early_needs_set_epoch(kind):
    def run(loader, ends_epoch, step=0):
        for epoch in range(loader.epoch, 3):
            for batch in loader:
                is_last = (step := step + 1) % 4 == 0
                if is_last and ends_epoch:
                    loader.set_epoch(epoch + 1)
                yield batch.tolist(), saved(loader)
                if is_last:
                    break

    with pytest.raises(tfd.InputError, match="before you save"):
        list(run(kind(80, 8), False))
    steps = list(run(kind(80, 8), True))
    for taken, (_, state) in enumerate(steps, 1):
        assert list(run(restored(kind(80, 8), state), True, taken)) == steps[taken:]


def test_the_state_before_the_refusal_resumes_as_it_says():
    make = KINDS["restart"]
    _, state = next(capped(make(80, 8)))
    loader = restored(make(80, 8), state)
    loader.set_epoch(1)
    assert list(capped(loader, ends_epoch=True)) == list(capped(make(80, 8), ends_epoch=True))[1:]


def test_a_short_pass_between_epochs_ends_one_early_too():
    loader = KINDS["restart"](80, 8)
    with pytest.raises(tfd.InputError, match="before you save"):
        for _ in range(2):
            flat(loader)
            flat(loader, 3)
            saved(loader)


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


WRAPPERS = {
    "bare": lambda loader: loader,
    "enumerate": enumerate,
    "zip": lambda loader: zip(loader, range(9), strict=False),
    "generator": lambda loader: (batch for batch in loader),
}


@pytest.mark.parametrize("steps", [0, 2, 4, 9])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_cycle_has_no_state(kind, wrapper, steps):
    loader = kind(32, 8)
    batches = itertools.cycle(WRAPPERS[wrapper](loader))
    assert len(list(itertools.islice(batches, steps))) == steps
    for _ in range(2):
        with pytest.raises(tfd.InputError, match="epochs=None"):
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


def test_a_cycle_that_repeats_nothing_or_has_been_put_aside_does_no_harm(kind):
    endless, loader = kind(32, 8, epochs=None), kind(32, 8)
    cycles = [itertools.cycle(endless), itertools.cycle(loader)]
    assert all(len(flat(each, 6)) == 48 for each in cycles) and len(flat(loader)) == 32
    assert (saved(endless)["position"], saved(loader)["epoch"]) == (16, 2)


@pytest.mark.parametrize("epochs, sets_epoch", [(None, False), (None, True), (9, False)])
def test_an_endless_loader_in_a_zip_resumes_at_every_step(kind, epochs, sets_epoch):
    def run(*states):
        finite, endless = kind(40, 8), kind(16, 8, epochs=epochs)
        for loader, state in zip((finite, endless), states, strict=False):
            loader.load_state_dict(state)
        for epoch in range(finite.epoch, 3):
            if sets_epoch:
                endless.set_epoch(epoch)
            for batches in zip(finite, endless, strict=False):
                yield [batch.tolist() for batch in batches], saved(finite), saved(endless)

    steps = [[batches, *states] for batches, *states in run()]
    for taken, (_, *states) in enumerate(steps[:10], 1):
        assert [step[0] for step in run(*states)] == [step[0] for step in steps[taken:]], taken


def test_logging_the_epoch_refuses_no_run_in_stages():
    loader = KINDS["Loader"](80, 8)
    log = [loader.epoch]
    for _ in range(3):
        flat(loader, 3)
        log.append(saved(loader)["position"])
    assert log == [0, 24, 48, 72]


def test_another_thread_may_save_the_main_thread_s_loop(kind):
    loader = kind(32, 8)
    with ThreadPoolExecutor(1) as saver:
        assert [saver.submit(saved, loader).result()["position"] for _ in loader] == [8, 16, 24, 32]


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
