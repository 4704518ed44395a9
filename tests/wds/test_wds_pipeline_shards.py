"""Shard lists, epochs, ranks and the threaded loader."""

import gc
import os
import pickle
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

import tfd
import tfd.wds as wds
from tests.support.wds import all_keys, keys, raises_in_forked_child, wait_until, write_shards
from tfd.wds._epochs import Worker, set_current_worker


def urls(shards):
    return [shard["url"] for shard in shards]


def loader(ds, workers, batch_size=None, **options):
    return wds.WebLoader(ds, batch_size, num_workers=workers, tensors=False, **options)


def test_a_huge_range_is_not_expanded_to_find_that_its_first_shard_is_missing(tmp_path):
    tracemalloc.start()
    try:
        with pytest.raises(FileNotFoundError, match="s-0000000"):
            list(wds.WebDataset(f"{tmp_path}/s-{{0000000..9999998}}.tar", nodesplitter=wds.split_by_node))
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def test_a_shard_list_s_urls_can_be_changed():
    shards = wds.SimpleShardList("{0..2}")
    shards.urls.remove("1")
    assert urls(shards) == ["0", "2"] and len(shards) == 2


def test_url_strings(monkeypatch):
    monkeypatch.setenv("WDS_ROOT", "d")
    shards = wds.SimpleShardList("${ROOT}/{08..09}.tar::http://[::1]/x.tar")
    assert urls(shards) == ["d/08.tar", "d/09.tar", "http://[::1]/x.tar"]
    assert urls(wds.SimpleShardList(["{a,b}"])) == ["{a,b}"]
    with pytest.raises(tfd.InputError, match="WDS_UNSET"):
        wds.SimpleShardList("${UNSET}/a.tar")


@pytest.mark.parametrize("workers", [0, 3])
def test_shard_order_follows_seed_and_epoch(tmp_path, workers):
    pattern = write_shards(tmp_path)
    a, b, other = (loader(wds.WebDataset(pattern, shardshuffle=True, seed=s), workers) for s in (1, 1, 2))
    epochs = [keys(a) for _ in range(3)]
    assert epochs == [keys(b) for _ in range(3)]
    assert len({*map(tuple, epochs), tuple(keys(other))}) == 4
    assert all(sorted(epoch) == all_keys() for epoch in epochs)
    a.dataset.set_epoch(1)
    assert keys(pickle.loads(pickle.dumps(a))) == keys(a) == epochs[1]


def test_ranks_divide_the_shards(tmp_path, monkeypatch):
    pattern, seen, dealt = write_shards(tmp_path), [], []
    monkeypatch.setenv("WORLD_SIZE", "3")
    for rank in range(3):
        monkeypatch.setenv("RANK", str(rank))
        ds = wds.WebDataset(pattern, shardshuffle=True, seed=rank, nodesplitter=wds.split_by_node)
        seen += keys(loader(ds, 2))
        shards = wds.DataPipeline(wds.SimpleShardList("{0..7}"), wds.detshuffle(), wds.split_by_node)
        dealt += urls(shards) + urls(shards)
        with pytest.raises(tfd.InputError, match=r"fewer shards \(2\) than ranks \(3\).*tfd.Loader"):
            list(wds.WebDataset(f"{tmp_path}/{{0,1}}.tar", nodesplitter=wds.split_by_node))
    assert sorted(seen) == all_keys()
    assert sorted(dealt) == sorted("01234567" * 2)
    with pytest.raises(tfd.InputError, match="split_by_node"):
        list(wds.WebDataset(pattern))


def test_resampling(tmp_path):
    pattern = write_shards(tmp_path)
    a, b = (keys(loader(wds.WebDataset(pattern, resampled=True, seed=1).with_epoch(40), 2)) for _ in "ab")
    assert a == b and len(a) == 80 and a[::2] != a[1::2]
    shards = wds.ResampledShards("{0..9}", 30)
    assert urls(shards) != urls(shards)


def test_empty_check(tmp_path):
    pattern = write_shards(tmp_path, 2, 0)
    with pytest.raises(ValueError, match="gave nothing"):
        list(wds.WebDataset(pattern))
    assert list(wds.WebDataset(pattern, empty_check=False)) == []


def test_yaml_spec(tmp_path):
    spec = tmp_path / "spec.yaml"
    spec.write_text(
        "prefix: p/\nbuckets: 010\ndatasets:\n- shards: a{0..9}\n  choose: 4\n"
        "- shards: [b]\n  buckets: [no]\n  resample: 3\n"
    )
    shards = wds.shardspec(spec)
    first = urls(shards)
    assert first.count("p/no/b") == 3 and len({url for url in first if url.startswith("p/010/a")}) == 4
    assert first == urls(wds.shardspec(spec)) != urls(shards)


def test_a_huge_resample_is_drawn_as_it_is_used(tmp_path, monkeypatch):
    huge = {"datasets": [{"shards": str(tmp_path / "gone.tar"), "resample": 10**12}]}
    with pytest.raises(FileNotFoundError):
        next(iter(wds.WebDataset(huge, shardshuffle=True)))
    monkeypatch.setattr(wds.shardlists, "_DRAWS_AT_ONCE", 4)
    spec = {"datasets": [{"shards": "a{0..6}"}, {"shards": "b", "resample": 21}]}
    assert sorted(urls(wds.shardspec(spec))) == [f"a{n}" for n in range(7)] + ["b"] * 21


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_spec_saved_on_windows(tmp_path, encoding):
    (tmp_path / "spec.yaml").write_bytes("datasets:\r\n- shards: é.tar\r\n".encode(encoding))
    assert urls(wds.shardspec(tmp_path / "spec.yaml")) == ["é.tar"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must be a mapping"),
        ("datasets:\n- shards: {0..3}.tar", "put quotes"),
        ("datasets:\n- shards: a\n  shards: b", "line 3: 'shards' is given twice"),
        ("datasets:\n- shards: a\n  chose: 1", "dataset 1 has the unknown key 'chose'"),
        ("datasets:\n- shards: a\n  choose: 2", "cannot choose 2 of 1"),
        ("datasets:\n- shards: a\n  choose: 0.5", "whole number"),
        ("datasets:\n- shards: a\n  choose: 0", "above 0"),
        ("datasets:\n- shards: a\n  resample:", "whole number"),
        ("datasets:\n- shards: a\n  choose: 1\n  resample: 1", "both choose and resample"),
        ("datasets:\n- shards: ${TFD_UNSET}/a", "Set the environment variable WDS_TFD_UNSET"),
        ("datasets:\n\t- shards: a", "line 2.*no tabs"),
        ("datasets:\n- shards: pipe:true", "allow_pipe"),
        ("prefix: pi\ndatasets:\n- shards: '{a,pe}:true'", "allow_pipe"),
    ],
)
def test_bad_specs(tmp_path, text, message):
    (tmp_path / "spec.yml").write_text(text)
    with pytest.raises(tfd.InputError, match=f"(?s)spec.yml.*{message}"):
        wds.WebDataset(tmp_path / "spec.yml")


def test_a_spec_sees_only_wds_variables(monkeypatch):
    def shards(name, **spec):
        return urls(wds.shardspec({"datasets": [{"shards": name}], **spec}))

    for name, value in {"TOKEN": "secret", "WDS_ROOT": "d", "HOME": "/home/me"}.items():
        monkeypatch.setenv(name, value)
    assert shards("$ROOT/${ROOT}/$WDS_ROOT/${WDS_ROOT}/$1.tar") == ["d/d/d/d/$1.tar"]
    assert shards("~/a.tar") + shards("~/a.tar", prefix="http://h/") == ["/home/me/a.tar", "http://h/~/a.tar"]
    for text in ("http://h/$TOKEN/", "http://h/${TOKEN}/"):
        for name, spec in [(text, {}), ("a.tar", {"prefix": text}), ("a.tar", {"buckets": text})]:
            with pytest.raises(tfd.InputError, match="Set the environment variable WDS_TOKEN"):
                shards(name, **spec)


def test_a_spec_runs_commands_if_allowed(tmp_path):
    spec = {"prefix": "pipe:cat ", "datasets": [{"shards": write_shards(tmp_path, 2)}]}
    assert sorted(keys(wds.WebDataset(spec, allow_pipe=True))) == all_keys(2)


def test_loader_batches_in_each_worker(tmp_path):
    ds = wds.WebDataset(write_shards(tmp_path, 2)).decode().to_tuple("cls")
    assert [labels.tolist() for (labels,) in loader(ds, 2, 2)] == [[0, 1], [3, 4], [2], [5]]
    assert list(loader(ds, 2, 2, drop_last=True).unbatched()) == [(0,), (1,), (3,), (4,)]
    with pytest.warns(UserWarning, match="fewer shards"):
        assert len(list(loader(ds, 4))) == 6


def test_loader_raises_in_order_and_stops_its_threads():
    before, made = set(threading.enumerate()), []
    items = iter(loader(wds.DataPipeline(range(9), wds.split_by_worker).map(lambda n: 6 // (3 - n)), 2))
    assert [next(items) for _ in range(3)] == [2, 3, 6]
    with pytest.raises(ZeroDivisionError):
        next(items)
    items = iter(loader(wds.DataPipeline(range(10**9)).map(lambda n: made.append(n) or n), 2))
    next(items)
    wait_until(lambda: len(made) >= 4)  # Each worker makes two bursts without being asked.
    time.sleep(0.05)
    del items
    assert 4 <= len(made) <= 1024 and set(threading.enumerate()) <= before


def test_leaving_a_loader_ends_a_silent_command(tmp_path):
    write_shards(tmp_path, 1)
    url = f"pipe:echo $$ > {tmp_path}/pid; cat {tmp_path}/0.tar; exec sleep 60"
    with pytest.raises(TimeoutError):
        list(loader(wds.WebDataset(url), 1, timeout=0.3))
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_a_process_exits_quietly_while_a_daemon_thread_reads_a_loader():
    program = """
import collections, threading, tfd.wds as wds
items = iter(wds.WebLoader(wds.DataPipeline(range(10**12)), None, num_workers=2, tensors=False))
print(next(items))
threading.Thread(target=collections.deque, args=(items, 0), daemon=True).start()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout, result.stderr) == (0, "0\n", "")


def test_loader_timeout():
    with pytest.raises(TimeoutError):
        list(loader(wds.DataPipeline([0.3]).map(time.sleep), 1, timeout=0.01))


def test_loader_raises_in_a_forked_child_and_goes_on_in_the_parent(tmp_path):
    items = iter(loader(wds.WebDataset(write_shards(tmp_path)), 2, prefetch_factor=1).shuffle(4))
    first = next(items)
    assert raises_in_forked_child(lambda: next(items), tfd.Error)
    assert sorted(keys([first, *items])) == all_keys()


def test_own_stages_stay_on_threads_where_tfd_divides_the_work():
    def pids(src):
        return (os.getpid() for _ in src)

    split = wds.DataPipeline(lambda: range(4), wds.split_by_worker)
    drawn = wds.DataPipeline(wds.ResampledShards("{0..3}", 2))
    for ds in (split, drawn, wds.RoundRobin([split, drawn])):
        assert set(loader(wds.DataPipeline(ds, pids), 2)) == {os.getpid()}


def epochs_as_worker(ds, number, count=1, loader_id=7):
    def begin():
        set_current_worker(Worker(number, 2, loader_id))
        return [ds._epochs.begin().epoch for _ in range(count)]

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(begin).result()


def test_a_late_worker_joins_the_epochs_of_its_own_loader():
    ds = wds.SimpleShardList("{0..3}")
    assert epochs_as_worker(ds, 0, 2) == [0, 1]
    assert epochs_as_worker(ds, 1, loader_id=8) == [2]
    ds.set_epoch(10)
    assert epochs_as_worker(ds, 1, 3) == [0, 1, 10]
    assert epochs_as_worker(ds, 0, loader_id=8) == [2]


def test_counting_epochs_takes_bounded_space():
    kept = wds.SimpleShardList("a")
    before = os.fstat(kept._epochs._table.descriptor).st_size
    gc.collect()
    for epoch in range(200):
        wds.SimpleShardList("b").set_epoch(epoch)
        kept.set_epoch(epoch)
        assert (
            epochs_as_worker(kept, 0, loader_id=epoch)
            == epochs_as_worker(kept, 1, loader_id=epoch)
            == [epoch]
        )
    assert os.fstat(kept._epochs._table.descriptor).st_size < before + 1000
