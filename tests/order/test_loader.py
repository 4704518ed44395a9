"""What a Loader adds to a Sampler: threads, transforms, masks and damage."""

import threading
import time

import numpy as np
import pytest

import tfd
from tests.support import run_python
from tests.support.columns import plain, row_columns, write_rows, write_samples
from tests.support.orders import (
    alone,  # noqa: F401
    damage,
    flat,
    numbers,
    order,
    restored,
    rows,
    saved,
)


@pytest.fixture
def ds(tmp_path):
    return rows(tmp_path, range(40))


@pytest.fixture(params=[0, 3])
def threads(request):
    """Also checks that the test leaves no thread behind."""
    before = set(threading.enumerate())
    yield request.param
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize("prefetch", [0, 5])
@pytest.mark.parametrize(
    "options", [{}, {"shuffle": False}, {"block_size": 3, "window": 2}, {"block_size": 99}]
)
def test_batches_are_the_samplers(ds, threads, prefetch, options):
    options = {"seed": 3, "epochs": 2, "remainder": "keep", **options}
    loader = tfd.Loader(ds, 7, threads=threads, prefetch=prefetch, **options)
    assert plain(list(loader)) == [row_columns(batch) for batch in numbers(tfd.Sampler(40, 7, **options))]


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_blocks_of_a_tar(tmp_path, name):
    ds = tfd.Dataset(
        write_samples(tmp_path / name, [{"__key__": str(n), "txt": b"%d" % n} for n in range(30)])
    )
    loader = tfd.Loader(ds, 5, block_size=4, window=2)
    assert [int(text) for batch in loader for text in batch["txt"]] == order(
        30, block_size=4, window=2
    ).tolist()


def test_blocks_resume(ds, io, tmp_path):
    ds = tfd.Dataset(tmp_path / "rows.tfrecord", {"n": tfd.FixedLenFeature([], "int64")}, io=io)
    first, second = (tfd.Loader(ds, size, block_size=3, window=2) for size in (5, 3))
    assert flat(first, 2) + flat(restored(second, saved(first))) == order(40, block_size=3, window=2).tolist()


def test_order_is_kept_when_later_batches_finish_first(ds):
    third_done = threading.Event()

    def transform(batch):
        if batch["n"][0] == 0:
            assert third_done.wait(20)
        elif batch["n"][0] == 8:
            third_done.set()
        return batch["n"] * 2

    assert flat(tfd.Loader(ds, 4, shuffle=False, threads=2, transform=transform)) == list(range(0, 80, 2))


def test_prefetch_is_bounded_and_not_counted(ds):
    loaded = threading.Semaphore(0)
    loader = tfd.Loader(ds, 2, threads=2, prefetch=3, epochs=None, transform=lambda batch: loaded.release())
    iterator = iter(loader)
    next(iterator)
    assert all(loaded.acquire(timeout=20) for _ in range(5))
    assert not loaded.acquire(timeout=0.05)
    assert loader.state_dict()["position"] == 2
    iterator.close()


def test_resuming_reads_no_skipped_record(ds, tmp_path, threads):
    first = tfd.Loader(ds, 4)
    seen = flat(first, 6)
    damage(tmp_path, 40, seen)
    assert seen + flat(restored(tfd.Loader(ds, 2, threads=threads), saved(first))) == order(40).tolist()
    with pytest.raises(tfd.CorruptDataError):
        ds[seen[0]]


# Masks


def test_padding_is_masked(ds):
    batches = [list(tfd.Loader(ds[:5], 2, rank=rank, world_size=2, remainder="pad")) for rank in (0, 1)]
    assert [[len(batch["n"]) for batch in each] for each in batches] == [[2, 2], [2, 2]]
    real = np.concatenate([batch["n"][batch["__mask__"]] for each in batches for batch in each])
    assert sorted(real) == [0, 1, 2, 3, 4]


def test_the_mask_with_maps_and_transforms(ds):
    def first(ds, **options):
        return plain(next(iter(tfd.Loader(ds[:1], 2, remainder="pad", **options))))

    assert first(ds.map(lambda sample: (sample["n"], 1))) == [[0, 0], [1, 1], [True, False]]
    assert first(ds.map(lambda sample: sample["n"])) == [[0, 0], [True, False]]
    assert first(ds, transform=lambda batch: {"x": batch["n"]}) == {"x": [0, 0], "__mask__": [True, False]}
    assert first(ds, transform=lambda batch: batch["__mask__"]) == [True, False]


@pytest.mark.parametrize("bad", [[], [5], [0, 1, 2, 3, 39], range(39)])
def test_damaged_records_are_replaced_and_masked(ds, tmp_path, threads, bad, recwarn):
    damage(tmp_path, 40, bad)
    options = {"shuffle": False, "remainder": "pad", "on_corrupt": "skip", "threads": threads}
    loaders = [tfd.Loader(ds, 3, rank=rank, world_size=2, **options) for rank in (0, 1)]
    real = []
    for step in zip(*loaders, strict=True):
        for batch in step:
            mask = batch.pop("__mask__")
            assert mask.dtype == bool and mask.shape == (3,)
            assert plain(batch) == row_columns(batch["n"].tolist())
            real += batch["n"][mask].tolist()
    assert real == [n for n in range(40) if n not in bad]
    assert sum(loader.skipped.records for loader in loaders) == len(bad)
    assert len([w for w in recwarn if "rows.tfrecord" in str(w.message)]) == len(bad)


def test_nothing_can_stand_in(ds, tmp_path):
    damage(tmp_path, 40, range(40))
    with pytest.raises(tfd.CorruptDataError):
        next(iter(tfd.Loader(ds, 4, on_corrupt="skip")))


# Failures and exits


def test_damage_is_raised_at_its_step(ds, tmp_path, threads):
    damage(tmp_path, 40, [9])
    loader = tfd.Loader(ds, 4, shuffle=False, threads=threads)
    iterator = iter(loader)
    assert flat(iterator, 2) == list(range(8))
    with pytest.raises(tfd.CorruptDataError, match=r"rows\.tfrecord"):
        next(iterator)
    damage(tmp_path, 40, [9])  # Changes the byte back.
    assert flat(loader) == list(range(8, 40))


@pytest.mark.parametrize(("raised", "seen"), [(KeyError, KeyError), (StopIteration, RuntimeError)])
@pytest.mark.parametrize("where", ["map", "transform"])
def test_an_exception_reaches_the_caller(ds, threads, raised, seen, where):
    def fail(item):
        if np.any(item["n"] == 9):
            raise raised
        return item

    source, transform = (ds.map(fail, ragged=["tokens"]), None) if where == "map" else (ds, fail)
    loader = tfd.Loader(source, 4, shuffle=False, threads=threads, transform=transform, on_corrupt="skip")
    with pytest.raises(seen):
        list(loader)
    assert loader.state_dict()["position"] == 8


def test_an_early_exit_leaves_nothing_running(ds, threads):
    def slow(batch):
        time.sleep(0.005)
        return batch

    before = set(threading.enumerate())
    loader = tfd.Loader(ds, 4, threads=threads, epochs=None, transform=slow)
    for _ in loader:
        break
    assert set(threading.enumerate()) <= before
    with pytest.raises(KeyboardInterrupt):
        for _ in loader:
            raise KeyboardInterrupt
    assert set(threading.enumerate()) <= before


def test_forking_and_exiting_in_the_middle_of_an_epoch(tmp_path):
    code = """
        import os, signal, sys, time, tfd
        ds = tfd.Dataset(sys.argv[1], {"n": tfd.FixedLenFeature([], "int64")})
        def slow(batch):
            time.sleep(0.002)
            return batch["n"].tolist()
        expected = [batch.tolist() for batch in tfd.Sampler(ds, 4)]
        for taken in (1, 9, 10):
            iterator = iter(tfd.Loader(ds, 4, threads=2, transform=slow))
            seen = [next(iterator) for _ in range(taken)]
            child = os.fork()
            signal.alarm(20)
            right = seen + list(iterator) == expected == list(tfd.Loader(ds, 4, transform=slow))
            if not child:
                os._exit(not right)
            assert right and os.waitpid(child, 0)[1] == 0
        unfinished = iter(tfd.Loader(ds, 4, epochs=None))
        next(unfinished)
        print("done")
    """
    assert run_python(code, write_rows(tmp_path / "a.tfrecord", range(40))).stdout == "done\n"


def test_a_shard_cut_under_a_loader(tmp_path, io):
    code = """
        import os, sys, tfd
        ds = tfd.Dataset(sys.argv[1], io=sys.argv[2])
        for options in ({}, {"block_size": 50}):
            try:
                for batch in tfd.Loader(ds, 16, threads=2, **options):
                    os.truncate(sys.argv[1], 100)
            except (tfd.CorruptDataError, tfd.StaleIndexError) as error:
                print("refused")
    """
    assert run_python(code, write_rows(tmp_path / "a.tfrecord", range(1000)), io).stdout == "refused\n" * 2


@pytest.mark.parametrize("options", [{"threads": -1}, {"prefetch": -1}, {"on_corrupt": "ignore"}])
def test_bad_options_are_named(ds, options):
    with pytest.raises(tfd.InputError, match=next(iter(options))):
        tfd.Loader(ds, 4, **options)


def test_a_loader_needs_a_dataset():
    with pytest.raises(TypeError, match="not str"):
        tfd.Loader("a.tfrecord", 1)
