"""Steps, ranks, epochs and saved state. A Loader must behave as a Sampler does."""

import copy
import json
import pickle
import random
import shutil
import warnings

import numpy as np
import pytest

import tfd
from tests.support import ROOT
from tests.support.columns import row_spec, write_rows
from tests.support.orders import (
    alone,  # noqa: F401
    flat,
    numbers,
    order,
    restored,
    rows,
    saved,
)

STATES = ROOT / "tests" / "data" / "state-v1"


@pytest.fixture(params=[tfd.Sampler, tfd.Loader])
def kind(request):
    return request.param


@pytest.fixture
def ds(tmp_path):
    return rows(tmp_path, range(22))


def epochs_of(*epochs, length=22, kept=20):
    return [number for epoch in epochs for number in order(length, epoch)[:kept].tolist()]


def ranks(kind, source, size, world, **options):
    return [kind(source, size, rank=rank, world_size=world, **options) for rank in range(world)]


def unmasked(sampler):
    return [batch[sampler.mask(step)].tolist() for step, batch in enumerate(sampler)]


# Steps and ranks


def test_batches_are_int64_arrays():
    batch = next(iter(tfd.Sampler(range(10), 4, shuffle=False)))
    assert isinstance(batch, np.ndarray) and batch.dtype == np.int64
    assert pickle.loads(pickle.dumps(batch)).tolist() == [0, 1, 2, 3]


def test_a_step_is_the_next_positions_cut_among_the_ranks(kind, ds):
    steps = np.array([numbers(rank) for rank in ranks(kind, ds, 2, 3)])
    assert steps.transpose(1, 0, 2).ravel().tolist() == epochs_of(0, kept=18)


@pytest.mark.parametrize("remainder", ["drop", "pad", "keep"])
def test_remainders(remainder):
    for length in range(6, 20):
        samplers = ranks(tfd.Sampler, length, 2, 3, remainder=remainder)
        steps = [numbers(copy.copy(sampler)) for sampler in samplers]
        assert [len(sampler) for sampler in samplers] == [len(each) for each in steps]
        real = [number for sampler in samplers for batch in unmasked(sampler) for number in batch]
        assert sorted(real) == sorted(order(length)[: length // 6 * 6 if remainder == "drop" else length])
        sizes = {len(batch) for each in steps for batch in each}
        if remainder == "keep":
            assert sizes <= {1, 2} and sum(len(batch) for each in steps for batch in each) == length
        else:
            assert sizes == {2} and len({len(each) for each in steps}) == 1


def test_five_samples_on_two_ranks():
    for size in (1, 2, 8):
        first, second = map(unmasked, ranks(tfd.Sampler, 5, size, 2, shuffle=False, remainder="pad"))
        assert len(first) == len(second)
        assert sorted(number for batch in first + second for number in batch) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("remainder", ["drop", "pad"])
def test_uneven_shards_give_equal_steps(tmp_path, remainder):
    for name, part in {"a": range(7), "b": [7], "c": []}.items():
        write_rows(tmp_path / f"{name}.tfrecord", part)
    loaders = ranks(tfd.Loader, tfd.Dataset(tmp_path, row_spec()), 1, 2, threads=4, remainder=remainder)
    first, second = map(flat, loaders)
    assert len(first) == len(second) == 4 and sorted(first + second) == list(range(8))


def test_masks_run_on_through_epochs():
    sampler = tfd.Sampler(5, 2, remainder="pad", epochs=2)
    assert [len(batch) for batch in unmasked(sampler)] == [2, 2, 1, 2, 2, 1]
    with pytest.raises(tfd.InputError, match="fewer than 7 steps"):
        sampler.mask(6)


# Epochs


def test_a_finished_epoch_moves_on(kind, ds):
    source = kind(ds, 4)
    for epoch in range(3):
        assert (source.epoch, len(source)) == (epoch, 5)
        assert flat(source) == epochs_of(epoch)
    assert flat(source, 5) + flat(source, 5) == epochs_of(3, 4)  # Left before the iterator says so.


def test_set_epoch(kind, ds):
    source = kind(ds, 4)
    for epoch in (7, 7, 0):
        source.set_epoch(epoch)
        assert flat(source, 2) == epochs_of(epoch)[:8]
    assert flat(source) == epochs_of(0)[8:]


def test_several_epochs_and_endless(kind, ds):
    source = kind(ds, 4, epochs=3)
    assert len(source) == 15
    assert flat(source) == epochs_of(0, 1, 2) and flat(source) == epochs_of(3, 4, 5)
    endless = kind(ds, 4, epochs=None)
    assert flat(endless, 40) == epochs_of(*range(8))
    with pytest.raises(TypeError, match="epochs=None"):
        len(endless)


# Resuming


@pytest.mark.parametrize("steps", [0, 2, 5])
@pytest.mark.parametrize("sets_epoch", [False, True])
def test_restore_and_run_two_more_epochs(kind, ds, steps, sets_epoch):
    source = kind(ds, 4)
    source.set_epoch(1)
    seen = flat(source, steps)
    source = restored(kind(ds, 4), saved(source))
    for epoch in range(1 if sets_epoch else source.epoch, 4):
        if sets_epoch:
            source.set_epoch(epoch)
        seen += flat(source)
    assert seen == epochs_of(1, 2, 3)


@pytest.mark.parametrize("steps", [0, 3, 5, 10, 14])
@pytest.mark.parametrize("sets_epoch", [False, True])
def test_a_resumed_run_ends_where_it_would_have(kind, ds, steps, sets_epoch):
    source = kind(ds, 4, epochs=3)
    seen = flat(source, steps)
    source = restored(kind(ds, 4, epochs=3), saved(source))
    if sets_epoch:
        source.set_epoch(source.epoch)
    assert seen + flat(source) == epochs_of(0, 1, 2)


def test_any_changes_repeat_and_miss_nothing():
    rng = random.Random(0)
    for _ in range(300):
        length = rng.randrange(20, 150)
        fixed = {"seed": rng.randrange(99), "block_size": rng.choice([None, 5]), "window": 3}
        state, seen = tfd.Sampler(length, 1, **fixed).state_dict(), []
        while state["epoch"] == 0 and state["position"] < length:
            size, world, remainder = rng.randint(1, 5), rng.randint(1, 4), rng.choice(["drop", "pad", "keep"])
            samplers = [
                restored(s, state)
                for s in ranks(tfd.Sampler, length, size, world, remainder=remainder, **fixed)
            ]
            if samplers[0].epoch:
                break
            iterators = [iter(sampler) for sampler in samplers]
            for step in range(rng.randint(1, max(1, (length - len(seen)) // (size * world)))):
                for sampler, iterator in zip(samplers, iterators, strict=True):
                    if (batch := next(iterator, None)) is not None:
                        seen += batch[sampler.mask(step)].tolist()
            state = saved(samplers[0])
            assert remainder == "keep" or all(saved(sampler) == state for sampler in samplers)
        assert seen == order(length, **fixed)[: len(seen)].tolist()
        assert length - len(seen) < (size * world if remainder == "drop" else 1)


def test_state_passes_between_loaders_and_samplers(ds):
    loaders = ranks(tfd.Loader, ds, 2, 2, threads=3, prefetch=8)
    seen = flat(loaders[0], 2) + flat(loaders[1], 2)
    assert saved(loaders[0]) == saved(loaders[1])
    sampler = restored(tfd.Sampler(22, 3), saved(loaders[0]))
    seen += flat(sampler, 1)
    seen += flat(restored(tfd.Loader(ds, 5, threads=0, remainder="keep"), saved(sampler)))
    assert sorted(seen) == list(range(22))


def test_state_for_the_steps_taken_while_others_were_drawn_ahead():
    sampler = restored(tfd.Sampler(22, 4, epochs=2), {**tfd.Sampler(22, 4).state_dict(), "position": 4})
    drawn = flat(sampler)
    for steps in range(9):
        assert flat(restored(tfd.Sampler(22, 4, epochs=2), saved(sampler, steps=steps))) == drawn[4 * steps :]
    assert restored(tfd.Sampler(22, 4, epochs=2), saved(sampler, steps=9)).epoch == 2
    with pytest.raises(tfd.InputError, match="Count them from its start"):
        sampler.state_dict(steps=10)


def test_loading_under_a_live_iterator(kind, ds):
    source = kind(ds, 4)
    iterator = iter(source)
    next(iterator)
    state = saved(source)
    next(iterator)
    source.load_state_dict(state)
    assert flat(iterator) == epochs_of(0)[4:]


def test_pickling_keeps_the_place(kind, ds):
    source = kind(ds, 4)
    iterator = iter(source)
    next(iterator)
    assert flat(pickle.loads(pickle.dumps(source))) == flat(iterator) == epochs_of(0)[4:]


def test_state_follows_the_data_to_another_folder(kind, ds, tmp_path):
    source = kind(ds, 4)
    seen = flat(source, 2)
    (tmp_path / "moved").mkdir()
    moved = tfd.Dataset(
        shutil.copy(tmp_path / "rows.tfrecord", tmp_path / "moved" / "new.tfrecord"), row_spec()
    )
    assert seen + flat(restored(kind(moved, 4), saved(source))) == epochs_of(0)


@pytest.mark.parametrize("name", ["full", "blocks"])
def test_a_frozen_state_of_version_1(kind, ds, name):
    frozen = json.loads((STATES / f"{name}.json").read_text())
    source = restored(kind(ds, 4, **frozen["options"]), frozen["state"])
    assert source.state_dict() == frozen["state"]
    assert flat(source) == frozen["rest"]


# Refusals


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 8}, "seed is 7 there and 8 here"),
        ({"shuffle": False}, "shuffle is True there and False here"),
        ({"block_size": 5}, "block_size is 4 there and 5 here"),
        ({"window": 3}, "window is 2 there and 3 here"),
    ],
)
def test_state_of_another_order(kind, ds, change, message):
    options = {"seed": 7, "block_size": 4, "window": 2}
    with pytest.raises(tfd.InputError, match=message):
        kind(ds, 4, **options | change).load_state_dict(saved(kind(ds, 4, **options)))


def test_state_of_another_dataset(kind, ds, tmp_path):
    state = saved(kind(ds, 4))
    with pytest.raises(tfd.InputError, match="length is 22 there and 21 here"):
        kind(ds[1:], 4).load_state_dict(state)
    others = [rows(tmp_path, range(21, -1, -1), "other"), ds[::-1], ds.select(order(22)), tfd.mix([ds])]
    for other in (kind(view, 4) for view in others):
        message = f"'{state['dataset']}' there and '{saved(other)['dataset']}' here"
        with pytest.raises(tfd.InputError, match=message):
            other.load_state_dict(state)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: None, "not the state"),
        (lambda state: {"model": state}, "not the state"),
        (lambda state: {"version": 1}, "lacks epoch"),
        (lambda state: state | {"version": 99}, "version 99.* reads up to"),
        (lambda state: state | {"version": 2}, "damaged"),
        (lambda state: state | {"position": 23}, "damaged"),
        (lambda state: state | {"position": -1}, "position"),
        (lambda state: state | {"epoch": "1"}, "epoch"),
    ],
)
def test_a_bad_state_changes_nothing(spoil, message):
    sampler = tfd.Sampler(22, 4)
    seen = flat(sampler, 2)
    with pytest.raises(tfd.InputError, match=message):
        sampler.load_state_dict(spoil(saved(sampler)))
    assert seen + flat(sampler) == epochs_of(0)


@pytest.mark.parametrize("remainder", ["drop", "pad", "keep"])
def test_an_empty_dataset(kind, tmp_path, remainder):
    with pytest.raises(tfd.InputError, match="empty"):
        kind(rows(tmp_path, []), 1, remainder=remainder)


def test_a_dataset_smaller_than_a_global_batch(kind, ds):
    with pytest.raises(tfd.InputError, match=r"22 samples.*global batch of 24.*pad"):
        kind(ds, 12, rank=0, world_size=2)
    assert flat(kind(ds, 24, remainder="keep")) == epochs_of(0, kept=22)
    for rank in (0, 2):
        with pytest.raises(tfd.InputError, match=r"2 samples.*3 ranks.*pad"):
            kind(ds[:2], 1, rank=rank, world_size=3, remainder="keep", epochs=None)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"batch_size": 2.0},
        {"seed": None},
        {"remainder": "wrap"},
        {"block_size": 0},
        {"window": 0},
        {"epochs": 0},
        {"rank": 2, "world_size": 2},
        {"rank": -1, "world_size": 2},
        {"world_size": 2},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(tfd.InputError, match=next(iter(options))):
        tfd.Sampler(22, **{"batch_size": 2} | options)


# Finding the rank


def placed(monkeypatch, environment, **options):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    sampler = tfd.Sampler(100, 2, **options)
    return sampler.rank, sampler.world_size


@pytest.mark.parametrize(
    ("environment", "options", "place"),
    [
        ({}, {}, (0, 1)),
        ({"RANK": "", "WORLD_SIZE": ""}, {}, (0, 1)),
        ({"RANK": "2", "WORLD_SIZE": "4"}, {}, (2, 4)),
        ({"RANK": "2", "WORLD_SIZE": "4"}, {"world_size": 4}, (2, 4)),
        ({"RANK": "2", "WORLD_SIZE": "4"}, {"world_size": 1}, (0, 1)),
        ({"RANK": "2", "WORLD_SIZE": "4"}, {"rank": 1, "world_size": 2}, (1, 2)),
        ({"RANK": "2", "WORLD_SIZE": "4", "SLURM_NTASKS": "4"}, {}, (2, 4)),
        ({"SLURM_NTASKS": "1"}, {}, (0, 1)),
        ({"SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "1"}, {}, (0, 1)),
        ({"SLURM_NTASKS": "4"}, {"rank": 0, "world_size": 1}, (0, 1)),
    ],
)
def test_the_place_is_found_quietly(monkeypatch, environment, options, place):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert placed(monkeypatch, environment, **options) == place


@pytest.mark.parametrize(
    "environment", [{"RANK": "1"}, {"WORLD_SIZE": "2"}, {"RANK": "x", "WORLD_SIZE": "2"}]
)
def test_half_an_environment(monkeypatch, environment):
    with pytest.raises(tfd.InputError, match=r"RANK=.*WORLD_SIZE="):
        placed(monkeypatch, environment)


def test_alone_in_a_slurm_job_of_several(monkeypatch):
    with pytest.raises(tfd.InputError, match="Slurm job has 4 tasks.*rank=.*world_size=1"):
        placed(monkeypatch, {"SLURM_NTASKS": "4"})
    assert tfd.Sampler(9, 1, world_size=1).world_size == 1
    assert placed(monkeypatch, {"SLURM_JOB_ID": "7"}) == (0, 1)  # The batch script itself, without srun.
    with pytest.raises(tfd.InputError, match="Slurm job"):
        placed(monkeypatch, {"SLURM_STEP_ID": "0"})
    assert placed(monkeypatch, {"WORLD_SIZE": "1"}) == (0, 1)
