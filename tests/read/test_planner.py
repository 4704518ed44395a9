"""A Loader's read-ahead: the same batches as plain reads give, in few requests and bounded memory."""

import gc
import gzip
import itertools
import random
import sysconfig
import threading
import time
import tracemalloc

import fsspec
import numpy as np
import pytest

import tfd
from benchmarks.harness import page_cache
from benchmarks.harness.suite import Unavailable
from tests.support import example, frame, offsets, run_python
from tests.support import remote as remote_data
from tests.support import tar as tars
from tests.support.orders import alone, restored, saved  # noqa: F401
from tests.support.rlds import FEATURES, episode, robot_at
from tests.support.servers import FAULTS, Server
from tests.support.tfds_metadata import prepare
from tfd import _core
from tfd._read import pipeline
from tfd._read.loading import BatchMaker
from tfd._read.requests import Costs, Requests
from tfd._util.machine import cpu_count

COUNT, SHARDS = 6000, 3
SPEC = {"n": tfd.FixedLenFeature([], "int64"), "blob": tfd.FixedLenFeature([], "bytes")}
STREAM = {"shuffle": "stream", "lanes": 24, "run_length": 100}
ORDERS = [STREAM, {"shuffle": True}, {"shuffle": False}, {"block_size": 50, "window": 8}]

pytestmark = pytest.mark.filterwarnings("ignore:In each epoch this shuffle")


def blob(n, salt=0):
    return random.Random(n + salt).randbytes(1000 + n % 7 * 300)


def records(shard, salt=0):
    numbers = range(shard * COUNT // SHARDS, (shard + 1) * COUNT // SHARDS)
    return [example(key=f"k{n}", n=n, blob=blob(n, salt)) for n in numbers]


def archive(shard, salt=0):
    numbers = range(shard * COUNT // SHARDS, (shard + 1) * COUNT // SHARDS)
    members = (tars.member(f"k{n}.bin", blob(n, salt)) + tars.member(f"k{n}.cls", b"%d" % n) for n in numbers)
    return b"".join(members) + tars.END


@pytest.fixture(scope="module")
def files():
    plain = [b"".join(map(frame, records(shard))) for shard in range(SHARDS)]
    return {
        "tfrecord": plain,
        "tfrecord.gz": [gzip.compress(data, 1) for data in plain],
        "tar": [archive(shard) for shard in range(SHARDS)],
    }


@pytest.fixture
def server():
    with Server() as running:
        yield running


@pytest.fixture
def remote(server, files):
    def serve(suffix="tfrecord", features=None):
        urls = [server.add(f"s-{n}.{suffix}", data) for n, data in enumerate(files[suffix])]
        ds = tfd.Dataset(urls, features if suffix == "tar" else SPEC)
        server.requests, server.sent = [], 0
        return ds

    return serve


@pytest.fixture
def local(tmp_path, files):
    def store(suffix="tfrecord"):
        paths = [tmp_path / f"s-{n}.{suffix}" for n in range(SHARDS)]
        for path, data in zip(paths, files[suffix], strict=True):
            path.write_bytes(data)
        return tfd.Dataset(paths, None if suffix == "tar" else SPEC)

    return store


@pytest.fixture
def uncached(tmp_path, files):
    """Like `local`, but on a file system that has no page cache, so that a loader reads ahead."""
    system = fsspec.filesystem("memory")

    def store(suffix="tfrecord"):
        urls = [f"memory://{tmp_path}/s-{n}.{suffix}" for n in range(SHARDS)]
        system.pipe(dict(zip(urls, files[suffix], strict=True)))
        return tfd.Dataset(urls, None if suffix == "tar" else SPEC)

    yield store
    system.rm(str(tmp_path), recursive=True)


@pytest.fixture
def large(tmp_path, files):
    """Local files that are too large to be taken for cached without a look."""
    paths = [tmp_path / f"s-{n}.tfrecord" for n in range(2 * SHARDS)]
    for path, data in zip(paths, 2 * files["tfrecord"], strict=True):
        path.write_bytes(data)
    return tfd.Dataset(paths, SPEC, io="pread")


def checked(batches):
    """Each batch's numbers, once its bytes have been compared with what was written."""
    found = []
    for batch in batches:
        numbers = batch["n"].tolist() if "n" in batch else [int(text) for text in batch["cls"]]
        for name in batch.keys() & {"blob", "bin"}:
            assert list(batch[name]) == [blob(n) for n in numbers]
        found.append(numbers)
    return found


def expected(ds, batch_size, **options):
    return [batch.tolist() for batch in tfd.Sampler(ds, batch_size, **options)]


@pytest.mark.parametrize("order", ORDERS, ids=str)
@pytest.mark.parametrize("suffix", ["tfrecord", "tfrecord.gz", "tar"])
def test_every_order_and_format_takes_few_requests(remote, server, monkeypatch, suffix, order):
    # On a busy machine the server is late, and the bytes of the requests that are then repeated go unread.
    monkeypatch.setattr("tfd._storage.remote.client._STRAGGLER_MIN_SECONDS", 30)
    ds = remote(suffix)
    loader = tfd.Loader(ds, 50, buffer_bytes=16 << 20, **order)
    assert checked(loader) == expected(ds, 50, **order)
    assert len(server.requests) < COUNT / 20
    stats = loader.stats()
    assert (stats["requests"], stats["bytes_read"]) == (len(server.requests), server.sent)
    assert stats["bytes_used"] > sum(len(blob(n)) for n in range(COUNT))
    assert stats["wait_seconds"] > 0


@pytest.mark.parametrize("seed", range(24))
def test_any_buffer_gives_the_samplers_batches(uncached, seed):
    rng = random.Random(seed)
    ds = uncached(rng.choice(["tfrecord", "tar"]))[: rng.randrange(300, 900)]
    world_size = rng.choice([1, 2, 3])
    options = {
        **rng.choice(ORDERS),
        "rank": rng.randrange(world_size),
        "world_size": world_size,
        "remainder": rng.choice(["drop", "pad", "keep"]),
        "epochs": 2,
    }
    size, buffer = rng.choice([1, 7, 64]), rng.choice([0, 10_000, 300_000, 1 << 30])
    loader = tfd.Loader(ds, size, buffer_bytes=buffer, threads=rng.choice([0, 1, 4]), **options)
    assert checked(itertools.islice(loader, 3)) + checked(loader) == expected(ds, size, **options)


def test_local_compressed_shards_are_read_a_few_times_over_at_most(local, files):
    ds = local("tfrecord.gz")
    loader = tfd.Loader(ds, 50, shuffle="stream")
    assert checked(loader) == expected(ds, 50, shuffle="stream")
    assert 1 <= loader.stats()["bytes_read"] / sum(map(len, files["tfrecord.gz"])) < 3


@pytest.mark.parametrize("world_size", [6, 8])
def test_ranks_together_read_the_data_once(remote, server, files, world_size):
    ds = remote()
    options = {**STREAM, "run_length": 250, "world_size": world_size, "remainder": "keep"}
    batches = [checked(tfd.Loader(ds, 4, rank=rank, **options)) for rank in range(world_size)]
    assert sorted(n for share in batches for batch in share for n in batch) == list(range(COUNT))
    assert server.sent < 1.05 * sum(map(len, files["tfrecord"]))
    assert len(server.requests) < 100


@pytest.fixture
def many(server):
    """20 MB of small records, so that the default lanes have short runs that lie close together."""
    data = b"".join(frame(example(n=n, blob=bytes(180))) for n in range(1000)) * 100
    ds = tfd.Dataset(server.add("many.tfrecord", data), {"n": SPEC["n"]})
    server.requests, server.sent = [], 0
    return ds, len(data)


@pytest.mark.parametrize("options", [{}, {"lanes": 960}, {"lanes": 960, "run_length": 60}], ids=str)
def test_a_rank_does_not_read_across_the_short_runs_of_others(many, server, options):
    ds, size = many
    options = {"shuffle": "stream", "rank": 1, "world_size": 6, **options}
    assert checked(tfd.Loader(ds, 1024, **options)) == [
        [n % 1000 for n in batch] for batch in expected(ds, 1024, **options)
    ]
    assert server.sent < 1.1 * size / 6 and len(server.requests) < 1000


def test_the_gaps_inside_runs_are_still_read_across(many, server):
    assert len(list(tfd.Loader(many[0][::10], 100, shuffle="stream", lanes=60, rank=1, world_size=2))) == 50
    assert len(server.requests) < 40


def test_runs_too_many_for_a_request_each_are_read_across(many, server):
    options = {"shuffle": "stream", "lanes": 12, "run_length": 1, "rank": 1, "world_size": 2}
    assert len(list(tfd.Loader(many[0], 10_000, **options))) == 5
    assert len(server.requests) < 100


def test_views_are_read_ahead(remote, server):
    ds, pictures = remote(), remote("tar")
    picked = ds.select(np.arange(COUNT)[np.arange(COUNT) % 5 > 0])
    view = tfd.join(tfd.concat([ds[::-2], picked[1000:]]), pictures).map(dict)
    numbers = np.concatenate([np.arange(COUNT)[::-2], np.arange(COUNT)[np.arange(COUNT) % 5 > 0][1000:]])
    got = checked(tfd.Loader(view, 50, **STREAM))
    assert got == [numbers[batch].tolist() for batch in expected(view, 50, **STREAM)]
    assert len(server.requests) < len(view) / 20


def test_only_the_wanted_fields_of_a_tar_count(remote):
    loader = tfd.Loader(remote("tar", ["json;cls"]), 50, **STREAM)
    assert sum(len(batch["json"]) for batch in loader) == COUNT
    assert loader.stats()["bytes_used"] < 520 * COUNT and loader.stats()["requests"] < COUNT / 20


def test_steps_are_read_ahead(tmp_path, server):
    robot_at(tmp_path)
    offsets = {"action": [-1, 0, 2], "seen/text": 0, "words": 1}
    want = tfd.Loader(tfd.TFDSDataset(tmp_path, "train").steps(offsets), 2, shuffle="stream")
    for path in tmp_path.iterdir():
        if path.suffix != ".index":
            server.add(f"robot/{path.name}", path.read_bytes())
    steps = tfd.TFDSDataset(server.url("robot/"), "train").steps(offsets)
    server.requests = []
    assert repr(list(tfd.Loader(steps, 2, shuffle="stream"))) == repr(list(want))
    assert len(server.requests) < len(steps) / 2


@pytest.mark.parametrize("shuffle", [True, "stream"])
def test_only_kept_steps_are_read_ahead(tmp_path, server, shuffle):
    for path in prepare(
        tmp_path, FEATURES, {"train": [[episode(0, 9), episode(1, 3), episode(2, 5)]]}
    ).iterdir():
        server.add(f"robot/{path.name}", path.read_bytes())

    def change(steps):
        return {"n": (n := steps["action"][:, 0].astype(int)), "__keep__": (n % 3 > 0) & (steps["id"] != 1)}

    def loader(folder):
        episodes = tfd.TFDSDataset(folder)[::-1].map_steps(change, ["action", "id"])
        steps = episodes.steps({"n": [[0, 1]], "seen/image": [-1, 0]}, goal="seen/image")
        return tfd.Loader(steps, 3, shuffle=shuffle, seed=5)

    ours = loader(server.url("robot/"))
    server.requests = []
    batches = list(ours)
    assert repr(batches) == repr(list(loader(tmp_path)))
    assert len(server.requests) == ours.stats()["requests"] <= 3
    for batch in batches:
        assert batch["seen"]["image"][:, 1, 0, 0, 0].tolist() == batch["n"][:, 0, 0].tolist()


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("mixed", [False, True])
def test_goals_are_read_ahead(tmp_path, server, mixed, weighted):
    episodes = [episode(0, 25)]
    for path in prepare(tmp_path, FEATURES, {"train": [episodes]}).iterdir():
        server.add(f"robot/{path.name}", path.read_bytes())

    def loader(folder):
        steps = tfd.TFDSDataset(folder).steps({"action": 0}, goal="seen/image")[::3]
        ds = tfd.mix([steps, steps[:2]], [1, 1], resample=not weighted) if mixed else steps
        return tfd.Loader(ds, 9, seed=5, epochs=3, weights=np.arange(len(ds)) < 2 if weighted else None)

    ours = loader(server.url("robot/"))
    server.requests = []
    assert repr(list(ours)) == repr(list(loader(tmp_path)))
    assert len(server.requests) == ours.stats()["requests"] <= 6
    if weighted:
        batch = next(iter(loader(tmp_path)))
        assert len(set(batch["__goal_step__"].tolist())) > 2


@pytest.mark.parametrize("planned", [True, False])
@pytest.mark.parametrize("name", ["a.tfrecord", "a.tfrecord.gz", "a.tar"])
def test_stats_count_what_the_server_saw(server, monkeypatch, name, planned):
    server.etags = False  # A tar shard's version then takes requests of its own.
    data = remote_data.archive(size=500) if name == "a.tar" else remote_data.shard()
    ds = tfd.Dataset(server.add(name, gzip.compress(data) if name.endswith(".gz") else data))
    if not planned:
        monkeypatch.setattr("tfd._read.table.Table.read_into", lambda *arguments: 0)
    server.requests, server.sent = [], 0
    loader = tfd.Loader(ds.map(len), 8)
    assert len(list(loader)) == 5
    assert (loader.stats()["requests"], loader.stats()["bytes_read"]) == (len(server.requests), server.sent)


def test_resuming_reads_only_what_is_left(remote, server, files):
    ds = remote()
    state = {**saved(tfd.Sampler(ds, 50, **STREAM)), "position": COUNT * 9 // 10}
    options = {"shuffle": "stream", "rank": 1, "world_size": 2}
    got = checked(restored(tfd.Loader(ds, 10, **options), state))
    assert got == [batch.tolist() for batch in restored(tfd.Sampler(ds, 10, **options), state)]
    assert server.sent < 0.2 * sum(map(len, files["tfrecord"]))


def test_memory_stays_within_the_buffer(uncached, monkeypatch):
    loader = tfd.Loader(uncached(), 20, buffer_bytes=2 << 20, epochs=3, shuffle=False)
    # Without the GIL, fsspec's own read copies the whole file for each new thread.
    system = fsspec.filesystem("memory")
    stored = {path: file.getvalue() for path, file in system.store.items()}
    monkeypatch.setattr(type(system), "cat_file", lambda _, path, start, end: stored[path][start:end])
    # A request in flight has a copy of its own, which is as large as a window here. Allow one.
    monkeypatch.setattr("tfd._read.table.Table.concurrency", lambda _: (1, 1))
    tracemalloc.start()
    try:
        assert sum(1 for _ in loader) == 900
        # Free-threaded Python frees what another thread made a little later, so a third window can overlap.
        late = sysconfig.get_config_var("Py_GIL_DISABLED") or 0
        assert 1 << 20 < tracemalloc.get_traced_memory()[1] < (3.5 + late * 1.25) * (1 << 20)
    finally:
        tracemalloc.stop()
    assert loader.stats()["requests"] < 100


def evicted(ds):
    try:
        page_cache.evict(ds.files)
    except Unavailable as reason:
        pytest.skip(str(reason))
    return ds


def test_scattered_local_records_are_left_to_their_batches(large):
    ds = evicted(large)[:COUNT:40]
    loader = tfd.Loader(ds, 50)
    assert checked(loader) == [[40 * n for n in batch] for batch in expected(ds, 50)]
    assert loader.stats()["bytes_read"] == loader.stats()["bytes_used"]
    assert loader.stats()["requests"] == len(ds)


def test_only_data_that_is_not_cached_is_read_ahead(large):
    ds = large[:COUNT]
    loader = tfd.Loader(ds, 50, **STREAM)
    assert checked(loader) == expected(ds, 50, **STREAM)
    assert (
        loader.stats()["bytes_read"] == loader.stats()["bytes_used"] and loader.stats()["requests"] == COUNT
    )
    loader = tfd.Loader(evicted(ds), 50, **STREAM)
    assert checked(loader) == expected(ds, 50, **STREAM) and loader.stats()["requests"] < COUNT


def test_a_slow_order_is_warned_of_once(remote, server):
    ds = remote()
    loader = tfd.Loader(ds, 50, buffer_bytes=2 << 20)
    with pytest.warns(tfd.DataWarning, match=r'about [\d,]+ times the reads.*shuffle="stream"') as caught:
        next(iter(loader)), next(iter(loader))
    assert len(caught) == 1


def test_lanes_that_do_not_fit_the_buffer_are_warned_of(remote):
    with pytest.warns(tfd.DataWarning, match="Lower lanes or run_length, or raise buffer_bytes to"):
        next(iter(tfd.Loader(remote(), 50, shuffle="stream", buffer_bytes=2 << 20)))


def test_a_buffer_that_cuts_runs_short_is_warned_of(many):
    ds = tfd.concat([many[0]] * 20)
    with pytest.warns(tfd.DataWarning, match="about 5 times.*or raise buffer_bytes to 1,0.. MB"):
        next(iter(tfd.Loader(ds, 8, shuffle="stream", buffer_bytes=128 << 20)))


def test_light_batches_are_made_in_the_caller_and_heavy_ones_on_threads(local):
    def uses_threads(ds, size):
        before = set(threading.enumerate())
        batches = [(batch, set(threading.enumerate()) - before) for batch in tfd.Loader(ds, size)]
        assert checked(batch for batch, _ in batches) == expected(ds, size)
        return any(threads for _, threads in batches)

    assert not uses_threads(local()[:500], 50) and uses_threads(local(), 500)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("order", [STREAM, {"shuffle": False}, {"buffer_bytes": 1 << 30}])
def test_a_fast_order_is_not_warned_of(remote, order):
    assert len(next(iter(tfd.Loader(remote(), 50, **{"buffer_bytes": 2 << 20, **order})))["n"]) == 50


# Faults


def test_failing_requests_change_no_batch(remote, server, files):
    ds, rng = remote(), random.Random(0)
    server.statuses = [rng.choice([503, 429]) if rng.random() < 0.1 else None for _ in range(300)]
    server.drops = rng.sample(range(len(files["tfrecord"][0])), 20)
    assert checked(tfd.Loader(ds, 50, buffer_bytes=4 << 20, **STREAM)) == expected(ds, 50, **STREAM)
    assert not server.drops


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["tfrecord", "tfrecord.gz", "tar"])
def test_an_epoch_on_a_bad_network_equals_a_clean_one(remote, server, suffix):
    rng, faults, kinds = random.Random(0), [], itertools.cycle(FAULTS)
    server.fault = lambda: faults.append(next(kinds) if rng.random() < 0.05 else None) or faults[-1]
    ds, options = remote(suffix), {"shuffle": "stream", "lanes": 60, "run_length": 4, "epochs": 2}
    assert checked(tfd.Loader(ds, 50, buffer_bytes=2 << 20, **options)) == expected(ds, 50, **options)
    assert set(faults) == {None, *FAULTS}


@pytest.mark.parametrize("suffix", ["tfrecord.gz", "tar"])
def test_requests_in_flight_take_no_threads(remote, server, suffix):
    ds, before, threads = remote(suffix), set(threading.enumerate()), set()
    server.fault = lambda: threads.update(each for each in threading.enumerate() if each.name == "tfd")
    server.latency = 0.05
    next(iter(tfd.Loader(ds, 200, buffer_bytes=2 << 20, threads=1)))
    assert len(server.requests) > 10 and len(threads - before) <= 3 + cpu_count() * suffix.endswith("gz")


@pytest.mark.parametrize(
    "suffix, etags", [("tfrecord", True), ("tfrecord.gz", True), ("tar", True), ("tar", False)]
)
def test_a_replaced_object_is_a_stale_index(remote, server, suffix, etags):
    server.etags = etags
    batches = iter(tfd.Loader(remote(suffix), 50, buffer_bytes=1 << 20, **STREAM))
    checked([next(batches)])
    data = archive(1, salt=7) if suffix == "tar" else b"".join(map(frame, records(1, salt=7)))
    server.add(f"s-1.{suffix}", gzip.compress(data, 1) if suffix.endswith("gz") else data)
    with pytest.raises(tfd.StaleIndexError, match="s-1"):
        checked(batches)


def test_damage_costs_only_its_own_record(uncached):
    ds, at = uncached(), offsets(records(0))[700] + 100
    fsspec.filesystem("memory").open(ds.files[0]).getbuffer()[at : at + 6] = b"damage"
    with pytest.raises(tfd.CorruptDataError, match="record 700"):
        checked(tfd.Loader(ds, 50, **STREAM))


def test_a_missing_object_is_raised_at_its_batch(remote, server):
    loader, got = tfd.Loader(remote(), 50, shuffle=False), []
    del server.files["s-2.tfrecord"]
    with pytest.raises(FileNotFoundError, match="s-2"):
        got.extend(loader)
    assert len(checked(got)) == 80


def test_an_outage_is_waited_out_only_once(remote, server):
    ds = remote("tfrecord")
    server.statuses = [503] * 100_000
    with pytest.raises(ConnectionError):
        next(iter(tfd.Loader(ds, 2000, shuffle="stream", buffer_bytes=16 << 20)))
    assert 6 <= len(server.requests) < 6 * 2 * 64


def test_the_buffer_is_freed_without_the_garbage_collector(remote, server, files):
    ds = remote()
    server.drops = list(range(1000, len(files["tfrecord"][0]), 100_000))
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(3):
            checked(itertools.islice(tfd.Loader(ds, 50, **STREAM), 5))
        arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
        held = sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces([arrays]).traces)
        assert held < 1 << 20 and tracemalloc.get_traced_memory()[1] > 5 << 20
    finally:
        tracemalloc.stop()
        gc.enable()


def test_break_stops_the_requests_and_the_threads(remote, server):
    ds, before = remote(), set(threading.enumerate())
    batches = iter(tfd.Loader(ds, 50, buffer_bytes=4 << 20, **STREAM))
    next(batches)
    server.latency = 30
    time.sleep(0.1)
    batches.close()
    asked, deadline = len(server.requests), time.monotonic() + 20
    while any(thread.name == "tfd" for thread in set(threading.enumerate()) - before):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert len(server.requests) <= asked + 64


def test_a_forked_child_goes_on_with_the_same_batches(remote, server):
    code = """
import os, sys, tfd
ds = tfd.Dataset(sys.argv[1:], {"n": tfd.FixedLenFeature([], "int64")})
batches = iter(tfd.Loader(ds, 50, shuffle="stream", buffer_bytes=4 << 20))
got = [next(batches)["n"].tolist()]
child = os.fork()
got += [batch["n"].tolist() for batch in batches]
assert got == [batch.tolist() for batch in tfd.Sampler(ds, 50, shuffle="stream")]
assert not child or os.waitpid(child, 0)[1] == 0
"""
    remote()
    run_python(code, *map(server.url, server.files))


# Merging


@pytest.mark.parametrize("seed", range(50))
def test_requests_keep_exactly_the_wanted_bytes(seed):
    rng = random.Random(seed)
    contents = [rng.randbytes(3000) for _ in range(3)]
    wanted = [
        (rng.randrange(3), rng.randrange(9), rng.randrange(2900), rng.randrange(100)) for _ in range(40)
    ]
    gap, limit = rng.choice([0, 30, 3000]), rng.choice([1, 200, 3000])
    memory = bytearray(9000)
    costs = Costs(*(np.full(3, value) for value in (0, gap, limit)))
    requests = Requests(np.array(wanted, _core.EXTENT), costs, lambda size: memoryview(memory)[:size])

    def read_into(file, offset, buffer, counter):
        buffer[:] = contents[file][offset : offset + len(buffer)]
        return len(buffer)

    for number, step in enumerate(requests.steps.tolist()):
        requests.read(number, read_into)
        if number + 1 == len(requests) or requests.steps[number + 1] > step:
            for file, _, offset, size in (extent for extent in wanted if extent[1] <= step):
                at = requests.prefetched.find(file, offset, size)
                assert at >= 0 and memory[at : at + size] == contents[file][offset : offset + size]
    distinct = {(file, at) for file, _, offset, size in wanted for at in range(offset, offset + size)}
    assert requests.prefetched.size == len(distinct)


def test_a_bug_in_reading_ahead_is_raised(uncached, monkeypatch):
    ds = uncached()
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(Requests, "fetch", lambda *_: 1 / 0)
        next(iter(tfd.Loader(ds, 50)))


@pytest.mark.parametrize("kind, workers", [("budget", 0), ("budget", 1), ("buckets", 0)])
def test_regrouped_batches_are_read_ahead_even_after_resuming_on_other_ranks(remote, kind, workers):
    ds, sizes = remote(), 1 + np.arange(COUNT) % 7
    size, more = (tfd.Budget(sizes, 60), {}) if kind == "budget" else (12, {"buckets": sizes})
    options = STREAM | more | {"rank": 1, "world_size": 2}
    earlier = tfd.Sampler(ds, size if kind == "budget" else 8, **options | {"world_size": 3})
    list(itertools.islice(earlier, 5))
    wanted = [
        batch.tolist() for batch in restored(tfd.Sampler(ds, size, epochs=2, **options), saved(earlier))
    ]
    with tfd.Loader(ds, size, epochs=2, buffer_bytes=8 << 20, workers=workers, **options) as loader:
        batches = list(restored(loader, saved(earlier)))
    assert [list(batch["blob"]) for batch in batches] == [list(map(blob, batch)) for batch in wanted]
    assert loader.stats()["requests"] < sum(map(len, wanted)) / 10


@pytest.mark.parametrize("transform", [None, dict])
def test_large_batches_that_are_only_copied_take_one_thread(uncached, monkeypatch, transform):
    monkeypatch.setattr(pipeline, "cpu_share", lambda: 4)
    monkeypatch.setattr(pipeline, "_HEAVY_BYTES", 500_000)
    makers, make = set(), BatchMaker.make

    def noting(*arguments):
        makers.add(threading.current_thread())
        time.sleep(0.01)
        return make(*arguments)

    monkeypatch.setattr(BatchMaker, "make", noting)
    assert sum(len(batch["n"]) for batch in tfd.Loader(uncached(), 500, transform=transform)) == COUNT
    assert (len(makers) == 1) == (transform is None)
