"""Loops that only look, loops that overlap, and what a loader gives by default."""

import itertools
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import tfd
from tests.support import tar as tars
from tests.support.orders import KINDS, alone, flat, restored, saved  # noqa: F401
from tfd import wds


def test_unshuffled_it_gives_every_sample(kind):
    assert flat(kind(100, 64, shuffle=False)) == list(range(100)) and len(flat(kind(100, 64))) == 64
    ranks = [kind(100, 33, shuffle=False, rank=rank, world_size=3) for rank in range(3)]
    assert len(set(map(len, ranks))) == 1 and sorted(n for rank in ranks for n in flat(rank)) == list(
        range(100)
    )


@pytest.mark.parametrize("keeps_iterator", [False, True])
@pytest.mark.parametrize("start", ["new", "restored", "epoch"])
def test_a_look_at_one_batch_changes_nothing(kind, start, keeps_iterator):
    loader, twin, earlier = (kind(64, 8) for _ in range(3))
    flat(earlier, 3)
    for each in (loader, twin) if start != "new" else ():
        each.load_state_dict(saved(earlier)) if start == "restored" else each.set_epoch(5)
    next(batches := iter(loader))
    if not keeps_iterator:
        del batches
        assert (
            saved(loader)["position"] == saved(twin)["position"] + 8
        )  # It may have been a step of training.
    for each in (loader, twin) if start == "restored" else ():
        each.set_epoch(each.epoch)
    assert [flat(loader) for _ in range(2)] == [flat(twin) for _ in range(2)]


def test_a_look_between_or_inside_epochs_changes_nothing(kind):
    loader, twin = kind(64, 8), kind(64, 8)
    for _ in range(3):
        for batch, expected in zip(loader, twin, strict=True):
            next(iter(loader))
            assert batch.tolist() == expected.tolist() and saved(loader) == saved(twin)
        next(iter(loader))


def test_a_look_after_a_loop_of_one_step_changes_nothing(kind):
    loader, twin = kind(64, 8), kind(64, 8)
    flat(twin, 7)
    for each in (loader, twin):
        each.load_state_dict(saved(twin))
        assert len(flat(each)) == 8
    next(iter(loader))
    assert flat(loader) == flat(twin)


def test_looking_again_and_again_moves_on(kind):
    loader = kind(64, 8)
    assert len({tuple(next(iter(loader))) for _ in range(6)}) == 5


def test_looks_from_several_lines_change_nothing(kind):
    def show():
        next(iter(loader))

    loader, twin = kind(64, 8), kind(64, 8)
    next(iter(loader))
    show()
    show()
    assert flat(loader) == flat(twin) and saved(loader) == saved(twin)


def test_a_second_look_takes_only_its_batch_from_a_restored_epoch(kind):
    earlier = kind(64, 8)
    flat(earlier, 2)
    loader = restored(kind(64, 8), saved(earlier))
    looks = [next(iter(loader)).tolist() for _ in range(2)]
    assert looks[1] + flat(loader) == flat(restored(kind(64, 8), saved(earlier)))


def test_a_loop_that_saves_a_state_is_no_look():
    loader = tfd.Sampler(64, 8)
    for _ in loader:
        state = saved(loader)
        break
    assert state == saved(loader) and len(flat(loader)) == 56


def zipped(loaders):
    while True:
        for batches in zip(*loaders, strict=False):
            yield list(batches)


def counted(loaders):
    while True:
        for (_, first), *others in zip(enumerate(loaders[0]), *loaders[1:], strict=False):
            yield [first, *others]


def zipped_by_epoch(loaders):
    for epoch in itertools.count(min(loaders, key=len).state_dict()["epoch"]):
        for loader in loaders:
            loader.set_epoch(epoch)
        yield from zip(*loaders, strict=False)


def forever(loader):
    while True:
        yield from loader


def one_goes_on(loaders):
    others = [forever(loader) for loader in loaders[1:]]
    while True:
        yield from zip(loaders[0], *others, strict=False)


def one_starts_over(loaders):
    while True:
        yield from zip(map(np.asarray, loaders[0]), *map(forever, loaders[1:]), strict=False)


def one_starts_over_by_hand(loaders):
    while True:
        iterator = iter(loaders[1])
        for batch in loaders[0]:
            if (other := next(iterator, None)) is None:
                other = next(iterator := iter(loaders[1]))
            yield [batch, other]


@pytest.mark.parametrize("taken", [1, 2, 3, 4])
def test_a_shorter_loader_that_starts_over_by_hand_resumes(kind, taken):
    def run(*states):
        loaders = [kind(40, 8), kind(24, 8)]
        for loader, state in zip(loaders, states, strict=False):
            loader.load_state_dict(state)
        return [list(map(saved, loaders)) for _ in itertools.islice(one_starts_over_by_hand(loaders), 12)]

    states = run()
    assert run(*states[taken - 1])[:-taken] == states[taken:]


def by_hand(loaders):
    iterators = [iter(loader) for loader in loaders]
    while True:
        batches = [next(iterator, None) for iterator in iterators]
        for n in [n for n, batch in enumerate(batches) if batch is None]:
            iterators[n] = iter(loaders[n])
            batches[n] = next(iterators[n])
        yield batches


@pytest.mark.parametrize("lengths", [(32, 32), (24, 40), (40, 24), (8, 8), (40, 16, 32)])
@pytest.mark.parametrize("steps", [zipped, counted, zipped_by_epoch, one_goes_on, one_starts_over, by_hand])
def test_several_loaders_resume_at_every_step_as_an_unbroken_run(kind, lengths, steps, small_heap):
    def run(count, states=()):
        loaders = [kind(length, 8) for length in lengths]
        for loader, state in zip(loaders, states, strict=False):
            loader.load_state_dict(state)
        for batches in itertools.islice(steps(loaders), count):
            yield [batch.tolist() for batch in batches], states or list(map(saved, loaders))

    seen, saves = zip(*run(10), strict=True)
    assert len({tuple(batches[1]) for batches in seen}) == len(seen)
    for taken, states in enumerate(saves[:6], 1):
        assert tuple(batches for batches, _ in run(4, states)) == seen[taken:][:4], taken


def passed_on(loader):
    yield from loader


def through_generators(loaders):
    yield from zip(*map(passed_on, loaders), strict=False)


def from_variables(loaders):
    iterators = [iter(loader) for loader in loaders]
    yield from zip(*iterators, strict=False)


def until_one_ends(loaders):
    iterators = [iter(loader) for loader in loaders]
    while all(batch is not None for batch in (next(iterator, None) for iterator in iterators)):
        yield


@pytest.mark.parametrize("lengths", [(32, 40), (48, 32)])
@pytest.mark.parametrize("epoch", [through_generators, from_variables, until_one_ends])
def test_an_epoch_that_resuming_cuts_short_is_an_error(epoch, lengths, small_heap):
    def run(states=(), set_epoch=False):
        loaders = [KINDS["restart"](length, 8) for length in lengths]
        for loader, state in zip(loaders, states, strict=False):
            loader.load_state_dict(state)
        for number in range(min(loaders, key=len).epoch, 3):
            if set_epoch:
                max(loaders, key=len).set_epoch(number)
            for _ in epoch(loaders):
                yield list(map(saved, loaders))

    states = list(run())
    assert all(list(run(states[n])) == states[n + 1 :] for n in range(3))
    with pytest.warns(tfd.DataWarning), pytest.raises(tfd.InputError, match=r"Call set_epoch\(epoch\)"):
        list(run(states[3]))
    assert list(run(states[3], set_epoch=True)) == states[4:]


@pytest.mark.parametrize("lengths", [(32, 40), (48, 32)])
def test_a_state_after_a_zip_that_is_still_held_is_where_the_next_loop_starts(kind, lengths, small_heap):
    loaders = [kind(length, 8) for length in lengths]
    progress_bar = enumerate(zip(*loaders, strict=False))
    assert len(list(progress_bar)) == 4
    resumed = [restored(kind(n, 8), saved(loader)) for n, loader in zip(lengths, loaders, strict=True)]
    assert list(map(flat, resumed)) == list(map(flat, loaders))


def test_a_zip_leaves_no_loop_that_is_held_elsewhere_or_goes_on(kind):
    short, long = kind(16, 8), kind(56, 8)
    batches = iter(long)
    assert [saved(long)["position"] for _ in zip(short, batches, strict=False)] == [8, 16]
    short, long = kind(16, 8), kind(32, 8)
    assert [saved(long)["position"] for _ in itertools.zip_longest(short, long)] == [8, 16, 24, 32]


def test_two_loops_at_once_are_refused(kind):
    loader = kind(64, 8)
    with pytest.raises(tfd.InputError, match="make a second loader"):
        list(zip(loader, loader, strict=False))
    loader = kind(64, 8)
    with pytest.raises(tfd.InputError, match="make a second loader"):
        for _ in loader:
            flat(loader)


@pytest.mark.parametrize("shuffle", [False, True, "stream"])
def test_spread_resumes_on_more_ranks_than_samples_are_left(shuffle):
    ds, options = [{"n": n} for n in range(20)], {"shuffle": shuffle, "remainder": "spread"}
    first = tfd.Loader(ds, 9, **options)
    seen = flat(first, 2)
    for rank in range(4):
        loader = restored(tfd.Loader(ds, 2, rank=rank, world_size=4, **options), saved(first))
        (batch,) = loader
        seen += batch["n"][batch["__mask__"]].tolist()
        assert len(batch["n"]) == 1 and loader.epoch == 1
    assert sorted(seen) == list(range(20))


@pytest.mark.parametrize("spmd", [False, True])
def test_the_ranks_of_xla_are_found_once_it_runs(monkeypatch, spmd):
    running = []
    numbers = {"global_ordinal": 5, "world_size": 8, "process_index": 1, "process_count": 2, "is_spmd": spmd}
    monkeypatch.setitem(
        sys.modules, "torch_xla.runtime", SimpleNamespace(**{k: lambda v=v: v for k, v in numbers.items()})
    )
    native = SimpleNamespace(_xla_runtime_is_initialized=lambda: bool(running))
    monkeypatch.setitem(sys.modules, "torch_xla", SimpleNamespace(_XLAC=native))
    assert tfd.Sampler(64, 1).world_size == 1
    running.append(True)
    assert ((sampler := tfd.Sampler(64, 1)).rank, sampler.world_size) == ((1, 2) if spmd else (5, 8))


@pytest.mark.parametrize("workers", [None, 0, 2])
def test_a_look_at_a_webdataset_pipeline_changes_nothing(tmp_path, workers):
    tars.write_tars(tmp_path, 6)

    def make():
        urls = sorted(map(str, tmp_path.glob("*.tar")))
        ds = wds.DataPipeline(
            wds.SimpleShardList(urls, seed=1), wds.split_by_worker, wds.tarfile_to_samples()
        )
        return ds if workers is None else wds.WebLoader(ds, None, num_workers=workers, tensors=False)

    looked, twin = make(), make()
    next(iter(looked))
    epochs = [[[sample["__key__"] for sample in each] for _ in range(2)] for each in (looked, twin)]
    assert epochs[0] == epochs[1] and epochs[0][0] != epochs[0][1]
