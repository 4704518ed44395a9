"""A Loader's worker processes, `on_error`, `restart` and the "spread" remainder."""

import functools
import gc
import itertools
import multiprocessing
import os
import pickle
import random
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import tfd
from tests.support import example, frame, start_python
from tests.support.orders import alone  # noqa: F401
from tests.support.servers import Server
from tests.support.training import COUNT, SPEC, add_noise, epochs_of, noisy, rows, tfrecords

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")

# Most functions here are closures, which only a fork can pass on. It is not every Python's default.
Loader = functools.partial(tfd.Loader, start_method="fork")


def pid(sample):
    return os.getpid()


def failing_on(bad):
    def function(sample):
        if sample["id"] in bad:
            raise ZeroDivisionError("no luck")
        return sample

    return function


def real_ids(batches):
    return [n for batch in batches for n in batch["id"][batch["__mask__"]].tolist()]


@pytest.mark.parametrize("start_method", ["fork", "spawn", "forkserver"])
def test_workers_give_the_same_batches(tmp_path, start_method):
    ds = noisy(tmp_path)
    with Loader(ds, 4, workers=2, start_method=start_method) as loader:
        assert [rows(loader) for _ in range(2)] == epochs_of(ds, 2)
        assert loader.stats()["bytes_used"] > 0


def test_workers_persist_and_end_with_the_loader(tmp_path):
    loader = Loader(tfrecords(tmp_path).map(pid), 2, workers=2, restart=True)
    next(iter(loader))
    epochs = [set(np.concatenate(list(loader)).tolist()) for _ in range(2)]
    assert epochs[0] == epochs[1] and len(epochs[0] - {os.getpid()}) == 2
    copy = pickle.loads(pickle.dumps(loader))
    del loader
    assert not epochs[0] & {child.pid for child in multiprocessing.active_children()}
    with copy:
        assert len(list(copy)) == COUNT // 2


def test_a_break_leaves_no_stale_answer(tmp_path):
    def slowly(batch):
        time.sleep(0.08)
        return batch

    ds = noisy(tmp_path)[:12]
    with Loader(ds, 2, workers=2, transform=slowly) as loader:
        assert rows(next(iter(loader)) for _ in range(7))[1:] == epochs_of(ds, 1, 2)[0]


@pytest.mark.parametrize("shuffle", [True, "stream"])
def test_remote_data_is_read_once(shuffle):
    data = [b"".join(frame(example(id=n, pair=[0.5, 1.5], blob=bytes(999))) for n in range(300))] * 2
    with Server() as server:
        parts = [tfd.Dataset(server.add(f"{n}.tfrecord", shard), SPEC) for n, shard in enumerate(data)]
        ds, sent = tfd.concat(parts).random_map(add_noise), {}
        for workers in (0, 2):
            server.sent = 0
            with Loader(ds, 64, shuffle=shuffle, workers=workers, remainder="keep") as loader:
                sent[workers] = [batch["noise"].tolist() for batch in loader], server.sent
            assert loader.stats()["bytes_read"] == server.sent
    assert sent[0] == sent[2]


def test_views_and_large_arrays_come_back_whole(tmp_path):
    def large(sample):
        return {"view": memoryview(b"abc"), "array": np.full((300, 1000), sample["id"]).T}

    with Loader(tfrecords(tmp_path)[:6].map(large), 2, shuffle=False, workers=1) as loader:
        batches = list(loader)
    for n, batch in enumerate(batches):
        assert bytes(batch["view"][0]) == b"abc" and batch["array"].flags.writeable
        assert (batch["array"][1] == 2 * n + 1).all()


def test_global_generators_differ_between_batches_but_not_with_the_workers(tmp_path):
    ds = tfrecords(tmp_path).map(lambda sample: random.random() + np.random.random())
    one, two = (np.concatenate(list(Loader(ds, 4, workers=n, epochs=2))).tolist() for n in (1, 2))
    assert one == two and len(set(one)) == 80


@pytest.mark.parametrize(
    "end, told", [(lambda: os.kill(os.getpid(), 9), "SIGKILL"), (lambda: os._exit(3), "status 3")]
)
def test_a_killed_worker_is_an_error_and_the_next_loop_goes_on(tmp_path, end, told):
    def once(sample):
        if sample["id"] == 20 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            end()
        return sample["id"]

    seen = []
    with Loader(tfrecords(tmp_path).map(once), 1, shuffle=False, workers=2) as loader:
        with pytest.raises(tfd.Error, match=told):
            seen += loader
        seen += loader
    assert np.concatenate(seen).tolist() == list(range(COUNT))


@pytest.mark.skipif(not Path("/proc").is_dir(), reason="needs /proc")
def test_killing_the_parent_leaves_nothing(tmp_path):
    code = """
        import multiprocessing, pathlib, sys, time, tfd
        from tests.support.training import tfrecords
        loader = tfd.Loader(tfrecords(pathlib.Path(sys.argv[1])), 4, workers=2, start_method="fork")
        list(loader)
        print(*(child.pid for child in multiprocessing.active_children()), flush=True)
        time.sleep(60)
    """
    with start_python(code, tmp_path) as parent:
        workers = [Path(f"/proc/{number}/fd/0") for number in parent.stdout.readline().split()]
        assert len(workers) == 2 and all(map(os.path.lexists, workers))
        assert "/dev/shm" not in (workers[0].parents[1] / "maps").read_text()
        parent.send_signal(signal.SIGKILL)
    deadline = time.monotonic() + 10
    while any(map(os.path.lexists, workers)):
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_exception_keeps_its_type_and_names_the_record(tmp_path, workers):
    with pytest.raises(ZeroDivisionError, match=r"key 'k33' of .*s-1.tfrecord") as raised:
        list(Loader(tfrecords(tmp_path).map(failing_on({33})), 1, workers=workers))
    assert raised.value.args == ("no luck",) and (not workers or "in function" in str(raised.value.__cause__))


def test_what_cannot_be_pickled_is_an_error(tmp_path):
    def stuck(sample):
        raise ValueError(threading.Lock())

    ds = tfrecords(tmp_path)
    with pytest.raises(tfd.Error, match="raised ValueError"):
        list(Loader(ds.map(stuck), 4, workers=1))
    with pytest.raises(TypeError, match="pickle"):
        list(Loader(ds.map(lambda sample: threading.Lock()), 4, workers=1))
    gc.collect()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("bad", [{5}, {0, 1, 2, 3, 42}])
def test_skipped_samples_are_masked_named_and_counted(tmp_path, workers, bad):
    ds = tfrecords(tmp_path).map(failing_on(bad))
    loader = Loader(ds, 4, shuffle=False, remainder="pad", on_error="skip", workers=workers)
    with pytest.warns(tfd.DataWarning) as caught:
        assert real_ids(loader) == sorted(set(range(COUNT)) - bad)
    messages = [str(warning.message) for warning in caught if warning.category is tfd.DataWarning]
    assert loader.skipped.records == len(messages) == len(bad)
    assert f"'k{min(bad)}' of {tmp_path}/s-0.tfrecord: ZeroDivisionError: no luck" in messages[0]


def test_a_sample_that_breaks_the_transform_is_skipped(tmp_path):
    def transform(batch):
        assert 7 not in batch["id"]
        return batch

    ds = tfrecords(tmp_path).map(failing_on({6}))
    with pytest.warns(tfd.DataWarning, match="k[67]"):
        seen = real_ids(Loader(ds, 4, shuffle=False, on_error="skip", transform=transform))
    assert seen == [n for n in range(43) if n not in (6, 7)]


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("good", [set(), {1, 30}])
def test_when_nearly_everything_fails_it_raises(tmp_path, good):
    ds = tfrecords(tmp_path).map(failing_on(set(range(COUNT)) - good))
    with pytest.raises(ZeroDivisionError):
        list(Loader(ds, 4, on_error="skip"))


@pytest.mark.parametrize("remainder", ["pad", "spread"])
def test_a_short_batch_does_not_dilute_the_failures(tmp_path, remainder):
    ds = tfrecords(tmp_path).map(failing_on(range(1, COUNT)))
    with pytest.raises(ZeroDivisionError, match="42 of 43"):
        list(Loader(ds, 64, on_error="skip", remainder=remainder))


def test_a_skipped_sample_without_a_key_is_named_once_by_its_place_in_its_file(tmp_path):
    for n, ids in enumerate([[0, 1, 2], [3, 4, [5, 5], 6]]):
        (tmp_path / f"{n}.tfrecord").write_bytes(b"".join(frame(example(id=each)) for each in ids))
    ds = tfd.Dataset(tmp_path / "*.tfrecord", {"id": SPEC["id"]}).map(failing_on({4}))[1:]
    with pytest.warns(tfd.DataWarning) as caught:
        assert real_ids(Loader(ds, 6, shuffle=False, on_error="skip")) == [1, 2, 3, 6]
    ours, parsers = (str(warning.message) for warning in caught)
    assert ours == f"Skipped record 1 of {tmp_path}/1.tfrecord: ZeroDivisionError: no luck"
    assert parsers.count("1.tfrecord") == parsers.count("record 2") == 1


def test_on_error_does_not_hide_damage(tmp_path):
    ds = tfrecords(tmp_path)
    with open(tmp_path / "s-0.tfrecord", "r+b") as file:
        os.pwrite(file.fileno(), b"??", 200)
    with pytest.raises((tfd.CorruptDataError, tfd.StaleIndexError)):
        list(Loader(ds.map(dict), 4, on_error="skip", remainder="keep"))


def test_restart_begins_an_epoch_except_after_a_restore(tmp_path):
    ds = noisy(tmp_path)
    epochs, loader = epochs_of(ds, 4), Loader(ds, 4, restart=True)
    assert [rows(itertools.islice(loader, 6)) for _ in range(2)] == [epochs[0][:6], epochs[1][:6]]
    loader.load_state_dict(loader.state_dict())
    assert [rows(loader), rows(loader)] == [epochs[1][6:], epochs[2]]
    iter(loader)
    assert rows(loader) == epochs[3]


@pytest.mark.filterwarnings("ignore:.*lanes")
@pytest.mark.parametrize("shuffle", [True, "stream"])
def test_spread_gives_each_sample_once_in_equal_steps(shuffle):
    rng = random.Random(0)
    for _ in range(200):
        size, world = rng.randint(1, 4), rng.randint(1, 5)
        length, options = (
            rng.randint(world, 50),
            {"shuffle": shuffle, "remainder": "spread", "world_size": world},
        )
        samplers = [tfd.Sampler(length, size, rank=rank, **options) for rank in range(world)]
        runs = [[batch.tolist() for batch in sampler] for sampler in samplers]
        assert {len(run) for run in runs} == {len(samplers[0])}
        assert sorted(n for run in runs for batch in run for n in batch) == list(range(length))
        assert all(1 <= len(batch) <= size + 1 for run in runs for batch in run)


def test_ragged_columns_are_ragged_in_every_batch_and_view(tmp_path):
    def boxes(sample):
        return {"target": {"boxes": [[1, 2]] * (sample["id"] // 2 % 3)}, "words": [b"a\0"] * sample["id"]}

    ds = tfrecords(tmp_path).map(boxes, ragged=["boxes", "words"])
    for view in (ds, ds.map(dict), tfd.concat([ds[:3], ds[3:]])):
        for positions in ([0, 1], [2, 3], [1, 4]):
            batch = view.get_batch(positions)
            assert batch["target"]["boxes"].to_list() == [ds[n]["target"]["boxes"] for n in positions]
            assert batch["words"].to_list() == [[b"a\0"] * n for n in positions]
    assert ds.get_batch([1, 4])["target"]["boxes"].dtype == np.int64
    with pytest.raises(tfd.SchemaError, match="'bxes', which the function has not"):
        ds.map(dict, ragged=["bxes"])[0]
    with pytest.raises(tfd.SchemaError, match="'id' is declared ragged"):
        tfrecords(tmp_path).map(dict, ragged=["id"]).get_batch([0])


def test_ctrl_c_between_two_starts_leaves_no_worker(tmp_path, monkeypatch):
    fork, children = os.fork, []

    def interrupted():
        children.append(fork())
        if children[-1] and len(children) == 2:
            raise KeyboardInterrupt
        return children[-1]

    monkeypatch.setattr(os, "fork", interrupted)
    with pytest.raises(KeyboardInterrupt) as raised:  # Its traceback keeps the pool from being collected.
        list(Loader(tfrecords(tmp_path), 4, workers=3))
    assert raised.traceback and children[0] not in [child.pid for child in multiprocessing.active_children()]
    deadline = time.monotonic() + 10
    while not os.waitpid(children[1], os.WNOHANG)[0]:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_worker_does_not_collect_among_the_objects_of_its_parent(tmp_path):
    ours = []

    def walks_ours(batch):
        return any(each is ours for each in gc.get_objects())

    with Loader(tfrecords(tmp_path), 4, workers=1, transform=walks_ours, remainder="drop") as loader:
        assert next(iter(loader)) is False
