"""Datasets, samplers and loaders under PyTorch's own DataLoader."""

import pytest

import tfd
from tests.support import tar as tars
from tests.support.orders import alone  # noqa: F401
from tfd import wds

torch = pytest.importorskip("torch")
DataLoader = torch.utils.data.DataLoader

WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


def noisy(n, rng):
    return rng.integers(2**62)


def epochs(loader, count=2, before=lambda epoch: None):
    return [before(epoch) or sorted(torch.cat(list(loader)).tolist()) for epoch in range(count)]


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("wrap", [lambda ds: ds, lambda ds: torch.utils.data.ConcatDataset([ds])])
def test_random_views_draw_anew_in_each_epoch(workers, wrap):
    augmented = tfd.concat([range(24)]).random_map(noisy)
    first, second = epochs(DataLoader(wrap(augmented), 4, shuffle=True, **workers))
    assert len({*first, *second}) == 48
    mixed = tfd.mix([range(900), range(900, 1000)], length=40)
    assert (
        len({n for epoch in epochs(DataLoader(wrap(mixed), 8, shuffle=True, **workers)) for n in epoch}) > 55
    )


@pytest.mark.parametrize(
    "workers", [*WORKERS, {**WORKERS[2], "num_workers": 1, "multiprocessing_context": "spawn"}]
)
def test_an_epoch_that_was_set_reaches_the_workers(workers):
    ds = tfd.concat([range(24)]).random_map(noisy)
    expected = [ds.set_epoch(epoch) or sorted(ds) for epoch in range(3)]
    assert epochs(DataLoader(ds, 4, shuffle=True, **workers), 3, ds.set_epoch) == expected


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make())


def test_a_loader_is_not_copied_into_workers():
    def by_worker():
        return tfd.Loader(range(24), 4, rank=torch.utils.data.get_worker_info().id, world_size=2)

    outside = tfd.Loader(range(24), 4, rank=0, world_size=1)
    for make in (lambda: outside, lambda: tfd.Loader(range(24), 4), lambda: tfd.Sampler(24, 4)):
        with pytest.raises(tfd.InputError, match="own copy.*tfd.torch.DataLoader"):
            list(DataLoader(Stream(make), None, num_workers=2))
    for loader in (
        DataLoader(Stream(by_worker), None, num_workers=2),
        DataLoader(Stream(lambda: outside), None),
    ):
        assert epochs(loader, 1) == [list(range(24))]


def test_the_torch_loader_is_not_copied_into_workers():
    from tfd.torch import DataLoader as Ours

    def by_worker():
        return Ours(range(24), 4, rank=torch.utils.data.get_worker_info().id, world_size=2)

    outside = Ours(range(24), 4, shuffle=True)
    for make, workers in ((lambda: outside, 1), (lambda: Ours(range(24), 4, shuffle=True), 2)):
        with pytest.raises(tfd.InputError, match="own copy.*Replace PyTorch's DataLoader"):
            list(DataLoader(Stream(make), None, num_workers=workers))
    for make, workers in ((by_worker, 2), (lambda: outside, 0)):
        assert epochs(DataLoader(Stream(make), None, num_workers=workers), 1) == [list(range(24))]


@pytest.mark.parametrize("workers", WORKERS[:2])
def test_a_look_through_a_sampler_changes_nothing(workers):
    looked, twin = (DataLoader(range(64), batch_sampler=tfd.Sampler(64, 4), **workers) for _ in range(2))
    next(iter(looked))
    assert torch.equal(torch.cat(list(looked)), torch.cat(list(twin)))


def test_a_look_at_the_torch_loader_changes_nothing():
    import tfd.torch

    looked, twin = (tfd.torch.DataLoader(range(64), 4, shuffle=True) for _ in range(2))
    next(iter(looked))
    assert torch.equal(torch.cat(list(looked)), torch.cat(list(twin)))


@pytest.mark.parametrize(
    "load", [lambda ds: DataLoader(ds, 3), lambda ds: wds.WebLoader(ds, 3, num_workers=2, processes=True)]
)
def test_a_look_at_a_webdataset_pipeline_changes_nothing(tmp_path, load):
    urls = list(map(str, tars.write_tars(tmp_path, 6)[0]))
    looked, twin = (
        load(
            wds.DataPipeline(wds.SimpleShardList(urls, seed=1), wds.split_by_worker, wds.tarfile_to_samples())
        )
        for _ in range(2)
    )
    next(iter(looked))
    assert [batch["__key__"] for batch in looked] == [batch["__key__"] for batch in twin]
