"""The stages against webdataset's, and pipelines under PyTorch's DataLoader."""

import random
import subprocess
import sys

import numpy as np
import pytest
import torch
import webdataset
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import tfd
import tfd.wds as wds
from tests.support.wds import all_keys, keys, raises_in_forked_child, write_shards

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*with_length")


def plain(value):
    """Comparable with ==, types included."""
    if isinstance(value, (np.ndarray, torch.Tensor)):
        return type(value), value.dtype, value.tolist()
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    return type(value), [*map(plain, value)] if isinstance(value, (list, tuple)) else value


def kinds(row):
    n = row["cls"]
    return n, n / 2, n > 3, np.float32(n), np.int64(n), np.full(2, n, np.uint8), torch.ones(2) * n, b"x", [n]


PIPELINES = {
    "shuffle": lambda w, ds: ds.shuffle(7, initial=3, seed=5),
    "shuffle rng": lambda w, ds: ds.shuffle(100, rng=random.Random(1)),
    "detshuffle": lambda w, ds: ds.compose(w.detshuffle(9, 4, seed=3)),
    "to_tuple": lambda w, ds: ds.to_tuple("png;txt cls"),
    "to_tuple missing": lambda w, ds: ds.to_tuple("png", "cls", missing_is_error=False),
    "rename": lambda w, ds: ds.rename(x="png;cls;txt"),
    "rename only": lambda w, ds: ds.rename(x="cls", keep=False),
    "map": lambda w, ds: ds.map(lambda row: {"__key__": "new", "n": 1} if row["cls"] % 2 else None),
    "map_dict": lambda w, ds: ds.map_dict(cls=lambda n: 9 // (n - 4), handler=w.ignore_and_continue),
    "map_tuple": lambda w, ds: ds.to_tuple("cls", "txt", "cls").map_tuple(None, len),
    "stop": lambda w, ds: ds.map(lambda row: 1 / (row["cls"] - 5), handler=w.ignore_and_stop),
    "select and slice": lambda w, ds: ds.select(lambda row: row["cls"] % 3).slice(1, 12, 2),
    "rsample": lambda w, ds: ds.rsample(0.4),
    "batched": lambda w, ds: ds.map(kinds).batched(5),
    "batched dicts": lambda w, ds: ds.batched(5, partial=False),
    "unbatched": lambda w, ds: ds.map(kinds).batched(5).unbatched(),
    "listed": lambda w, ds: ds.listed(5),
    "repeat": lambda w, ds: ds.repeat(3, 50),
    "with_epoch": lambda w, ds: ds.with_epoch(7).batched(5),
    "round robin": lambda w, ds: w.RoundRobin([ds, ds.slice(4), range(9)]),
    "round robin longest": lambda w, ds: w.RoundRobin([ds, ds.slice(4), range(9)], longest=True),
    "mix": lambda w, ds: w.RandomMix([ds, range(9)], [3, 1]),
    "mix longest": lambda w, ds: w.RandomMix([ds, range(3), "abcde"], [3, 1, 2], longest=True),
    "loader": lambda w, ds: w.WebLoader(ds.to_tuple("cls", "txt"), batch_size=5, num_workers=2),
    "loader of batches": lambda w, ds: w.WebLoader(ds.batched(5), batch_size=None, num_workers=3).unbatched(),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_same_items_as_webdataset(tmp_path, name):
    pattern, results = write_shards(tmp_path), []
    for package in (wds, webdataset):
        ds = PIPELINES[name](package, package.WebDataset(pattern, shardshuffle=False).decode())
        random.seed(0)
        results.append([[plain(item) for item in ds] for _ in range(2)])
    assert results[0] == results[1] and results[0][0]


def test_first_seeded_shard_order():
    ours, theirs = (list(package.SimpleShardList("{0..20}", seed=4)) for package in (wds, webdataset))
    assert ours == theirs


@pytest.mark.parametrize("persistent", [False, True])
def test_epochs_advance_in_forked_workers(tmp_path, persistent):
    pattern = write_shards(tmp_path)
    ds, twin = (wds.WebDataset(pattern, shardshuffle=True) for _ in "ab")
    threads = wds.WebLoader(twin, None, num_workers=2)
    wanted = [keys(threads) for _ in range(4)]
    assert len(set(map(tuple, wanted))) == 4
    loader = DataLoader(
        ds, None, num_workers=2, persistent_workers=persistent, multiprocessing_context="fork"
    )
    for epoch in (0, 1):
        torch.manual_seed(0)
        assert keys(loader) == wanted[epoch]
    next(iter(loader))
    assert keys(loader) == wanted[3]
    ds.set_epoch(1)
    assert keys(loader) == wanted[1]


def test_epochs_advance_in_spawned_workers(tmp_path):
    pattern = write_shards(tmp_path)
    ds, twin = (wds.WebDataset(pattern, shardshuffle=True) for _ in "ab")
    assert keys(DataLoader(ds, None, num_workers=1, multiprocessing_context="spawn")) == keys(twin)
    assert keys(ds) == keys(twin)


def test_webloader_with_processes(tmp_path):
    ds = wds.RoundRobin([wds.WebDataset(write_shards(tmp_path))])
    assert sorted(keys(wds.WebLoader(ds, None, num_workers=2, processes=True))) == all_keys()


def test_torch_may_be_imported_after_the_dataset_is_made():
    code = (
        "import tfd.wds as wds; ds = wds.DataPipeline(range(3))\n"
        "from torch.utils.data import DataLoader\n"
        "assert list(DataLoader(ds, batch_size=None)) == [0, 1, 2]"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


class DrawnByWorker(IterableDataset):
    """Draws shards with a generator and an epoch count that each worker must have for itself."""

    def __init__(self, urls):
        self.urls, self.rng, self.epoch = urls, random.Random(), 0

    def __iter__(self):
        self.epoch += 1
        self.rng.seed(100 * self.epoch + getattr(get_worker_info(), "id", 0))
        return ({"url": self.rng.choice(self.urls)} for _ in range(4))


def is_mine(number):
    info = get_worker_info()
    return info is None or number % info.num_workers == info.id


def own_splitter(shards):
    return (shard for number, shard in enumerate(shards) if is_mine(number))


SELF_SPLITTING = {
    "source": lambda w, urls: w.DataPipeline(DrawnByWorker(urls), w.tarfile_to_samples()),
    "splitter": lambda w, urls: w.WebDataset(urls, shardshuffle=False, workersplitter=own_splitter),
    "select": lambda w, urls: w.WebDataset(urls, shardshuffle=False, workersplitter=None).select(
        lambda sample: is_mine(int(sample["cls"]))
    ),
    "mix": lambda w, urls: w.RoundRobin(
        [w.WebDataset(urls, shardshuffle=False), SELF_SPLITTING["splitter"](w, urls[::-1])]
    ),
}


@pytest.mark.parametrize("name", SELF_SPLITTING)
def test_own_code_divides_the_work_by_get_worker_info(tmp_path, name):
    urls = wds.SimpleShardList(write_shards(tmp_path)).urls
    ours, theirs = (
        keys(w.WebLoader(SELF_SPLITTING[name](w, urls), None, num_workers=2)) for w in (wds, webdataset)
    )
    assert ours == theirs and ours[::2] != ours[1::2]


@pytest.mark.parametrize("batch_size", [None, 2])
def test_own_splitter_without_tensors(batch_size):
    ds = wds.DataPipeline(range(4), own_splitter).map(lambda n: (np.array([n]),))
    arrays = [array for (array,) in wds.WebLoader(ds, batch_size, num_workers=2, tensors=False)]
    assert {type(array) for array in arrays} == {np.ndarray}
    assert sorted(np.concatenate(arrays).ravel()) == [0, 1, 2, 3]


@pytest.mark.parametrize("persistent", [False, True])
def test_a_forked_child_leaves_worker_processes_to_the_parent(tmp_path, persistent):
    ds = wds.WebDataset(write_shards(tmp_path))
    loader = wds.WebLoader(ds, None, num_workers=2, processes=True, persistent_workers=persistent, timeout=20)
    held = [iter(loader)]
    first = next(held[0])
    assert raises_in_forked_child(lambda: next(held[0]), tfd.Error)
    assert not raises_in_forked_child(held.clear, Exception)
    assert raises_in_forked_child(lambda: list(loader), tfd.Error) == persistent
    assert sorted(keys([first, *held[0]])) == all_keys()
