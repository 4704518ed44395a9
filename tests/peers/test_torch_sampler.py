"""A Sampler under PyTorch's DataLoader and torchdata's StatefulDataLoader, with the default collate."""

import io
import itertools
import json

import pytest

import tfd
from tests.support.training import COUNT, epochs_of, noisy, rows, tars, tfrecords

torch = pytest.importorskip("torch")
StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
DataLoader = torch.utils.data.DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital", "ignore:This DataLoader will create")

STEPS = COUNT // 4


def loader_of(dataset, sampler, workers, context="fork", persistent=False, kind=DataLoader, **options):
    if workers:
        options.update(multiprocessing_context=context, persistent_workers=persistent, timeout=120)
    return kind(dataset, batch_sampler=sampler, num_workers=workers, **options)


@pytest.mark.parametrize("workers", [0, 2])
def test_default_collate_takes_each_kind_of_sample(tmp_path, workers):
    def first_batch(dataset):
        loader = loader_of(dataset, tfd.Sampler(dataset, 2, shuffle=False), workers)
        assert len(loader) == -(-COUNT // 2)
        return next(iter(loader))

    parsed = first_batch(tfrecords(tmp_path))
    assert (parsed["id"].dtype, parsed["pair"].dtype) == (torch.int64, torch.float32)
    assert (parsed["id"].tolist(), parsed["pair"].tolist()) == ([0, 1], [[0.5, -1], [1.5, -1]])
    plain = first_batch(tfrecords(tmp_path, None))
    assert plain["id"].tolist() == [[0], [1]]
    assert [list(values) for values in plain["key"]] == [[b"k0", b"k1"]]
    assert first_batch(tars(tmp_path)) == {"__key__": ["k0", "k1"], "txt": [b"text 0", b"text 1"]}


def test_pytorchs_own_shuffle_reads_every_sample(tmp_path):
    batches = rows(DataLoader(noisy(tmp_path), batch_size=5, shuffle=True))
    assert sorted(row[:2] for batch in batches for row in batch) == [
        (i, b"text %d" % i) for i in range(COUNT)
    ]


@pytest.mark.parametrize("context", ["fork", "spawn", "forkserver"])
def test_persistent_workers_follow_the_epoch_and_resume_exactly(tmp_path, context):
    dataset = noisy(tmp_path)
    expected = epochs_of(dataset, 3, seed=7, remainder="keep")
    sampler = tfd.Sampler(dataset, 4, seed=7, remainder="keep")
    loader = loader_of(dataset, sampler, 2, context, persistent=True)
    first = rows(loader)
    begun = rows(itertools.islice(loader, 3))
    state = json.dumps(sampler.state_dict(steps=3))
    assert sampler.state_dict()["position"] == json.loads(state)["position"] == 12

    sampler = tfd.Sampler(dataset, 4, seed=7, remainder="keep")
    sampler.load_state_dict(json.loads(state))
    loader = loader_of(dataset, sampler, 1, context, persistent=True)
    epochs = [first, begun + rows(loader), rows(loader)]

    assert epochs == expected
    for epoch in epochs:
        assert sorted(row[:2] for b in epoch for row in b) == [(i, b"text %d" % i) for i in range(COUNT)]
    assert len({row[2] for epoch in epochs for b in epoch for row in b}) == 3 * COUNT


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("steps", [0, 1, STEPS - 1, STEPS])
def test_state_after_any_step(tmp_path, workers, steps):
    dataset = noisy(tmp_path)
    sampler = tfd.Sampler(dataset, 4)
    batches = iter(loader_of(dataset, sampler, workers))
    seen = rows(itertools.islice(batches, steps))
    resumed = tfd.Sampler(dataset, 4)
    resumed.load_state_dict(sampler.state_dict(steps=steps))
    loader = loader_of(dataset, resumed, workers)
    for _ in range(resumed.epoch, 2):
        seen += rows(loader)
    assert seen == list(itertools.chain(*epochs_of(dataset, 2)))


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("steps", [2, 7, 9, 10])
def test_batches_drawn_ahead_are_not_consumed(persistent, steps):
    sampler, twin = tfd.Sampler(40, 4), tfd.Sampler(40, 4)
    loader, seen = loader_of(range(40), sampler, 2, persistent=persistent), []
    next(iter(loader))
    for batch in itertools.islice(loader, steps):
        seen.append(batch.tolist())
        assert len(seen) == 10 or (sampler.epoch, sampler.state_dict()["position"]) == (0, 4 * len(seen))
    for _ in range(sampler.epoch, 2):
        seen += [batch.tolist() for batch in loader]
    assert seen == [batch.tolist() for _ in range(2) for batch in twin]


def test_an_endless_sampler_brings_each_batch_its_own_epoch(tmp_path):
    dataset = noisy(tmp_path)
    sampler = tfd.Sampler(len(dataset), 4, epochs=None)
    seen = rows(itertools.islice(loader_of(dataset, sampler, 2), 2 * STEPS - 1))
    assert seen == list(itertools.chain(*epochs_of(dataset, 2)))[:-1]
    state = sampler.state_dict(steps=len(seen))
    assert (state["epoch"], state["position"]) == (1, 4 * (STEPS - 1))


def test_masks_count_each_sample_once_on_equal_steps(tmp_path):
    dataset = tfrecords(tmp_path)[:5]
    for_rank = []
    for rank in range(2):
        sampler = tfd.Sampler(dataset, 2, rank=rank, world_size=2, remainder="pad")
        loader = loader_of(dataset, sampler, 4, persistent=True)
        for_rank.append([[b["id"][sampler.mask(n)].tolist() for n, b in enumerate(loader)] for _ in range(2)])
    for first, second in zip(*for_rank, strict=True):
        assert len(first) == len(second) == 2
        assert sorted(itertools.chain(*first, *second)) == list(range(5))


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("set_epoch", [False, True])
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_stateful_dataloader_resumes_mid_epoch_and_at_its_ends(tmp_path, workers, persistent, set_epoch):
    dataset = noisy(tmp_path)
    expected = list(itertools.chain(*epochs_of(dataset, 3)))

    def run(first_epoch=0, state=None):
        """The batches through epoch 2, and checkpoints as (epoch to go on in, batches so far, state)."""
        sampler = tfd.Sampler(dataset, 4)
        loader = loader_of(dataset, sampler, workers, persistent=persistent, kind=StatefulDataLoader)
        if state is not None:
            loader.load_state_dict(state)
        seen, saved = [], []
        for epoch in range(first_epoch, 3):
            if set_epoch:
                sampler.set_epoch(epoch)
            batches = iter(loader)
            for step in range(STEPS + 1):
                if epoch == 1 and step in (0, 3, STEPS):
                    saved.append((epoch, len(seen), through_a_file(loader.state_dict())))
                seen += rows(itertools.islice(batches, 1))
            if epoch == 1:
                saved.append((epoch + 1, len(seen), through_a_file(loader.state_dict())))
        return seen, saved

    seen, saved = run()
    assert seen == expected
    assert [count for _, count, _ in saved] == [STEPS, STEPS + 3, 2 * STEPS, 2 * STEPS]
    for epoch, count, state in saved:
        assert run(epoch, state)[0] == expected[count:], (epoch, count)
