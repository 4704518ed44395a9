"""A Sampler under PyTorch's DataLoader and torchdata's StatefulDataLoader, with the default collate."""

import copy
import functools
import io
import itertools
import json
import time

import pytest
from tqdm import tqdm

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


class Wrapped:
    """A user's own batch sampler around ours."""

    def __init__(self, sampler, how):
        self.sampler, self.how, self.kept = sampler, how, None

    def __iter__(self):
        return getattr(self, self.how)()

    def lists(self):
        return (batch.tolist() for batch in self.sampler)

    def listed(self):
        return iter(list(self.sampler))

    def pooled(self):
        batches = iter(self.sampler)
        while pool := list(itertools.islice(batches, 3)):
            yield from reversed(pool)

    def one_ahead(self):
        return (batch for batch, _ in itertools.pairwise(itertools.chain(self.sampler, [None])))

    def halved(self):
        return (half for batch in self.sampler for half in (batch[:2], batch[2:]))

    def merged(self):
        batches = iter(self.sampler)
        for batch in batches:
            yield [*batch, *next(batches, ())]

    def endless(self):
        for epoch in itertools.count(self.sampler.epoch):
            if epoch != self.sampler.epoch:
                self.sampler.set_epoch(epoch)
            yield from self.sampler

    def in_rounds(self):
        self.kept = self.kept or itertools.chain.from_iterable(itertools.repeat(self.sampler))
        return itertools.islice(self.kept, 7)


def history(kind, how, workers, persistent, length):
    """What a script sees that looks, breaks off its loops at every distance from their end, and saves."""
    sampler = tfd.Sampler(length, 4)
    loader = loader_of(
        range(length), Wrapped(sampler, how) if how else sampler, workers, "fork", persistent, kind
    )
    seen = [next(iter(loader)).tolist()] if how not in ("merged", "in_rounds") else []
    for steps in 2, 3, 4, 11, 9, 11:
        # After one step, a merged batch looks like the first of a list.
        for batch in itertools.islice(loader, how == "merged", steps):
            resumed = tfd.Sampler(length, 4)
            resumed.load_state_dict(sampler.state_dict())
            seen += [batch.tolist(), next(iter(resumed)).tolist(), next(iter(copy.copy(sampler))).tolist()]
    return seen


@pytest.mark.parametrize("how", [None, "lists", "merged", "endless", "in_rounds"])
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize(("persistent", "length"), [(False, 40), (True, 40), (True, 12)])
def test_batches_drawn_ahead_are_not_consumed(kind, how, persistent, length):
    assert history(kind, how, 2, persistent, length) == history(DataLoader, how, 0, False, length)


@pytest.mark.parametrize("persistent", [False, True])
def test_a_state_from_the_last_step_is_still_in_its_epoch(persistent):
    sampler = tfd.Sampler(24, 4)
    loader = loader_of(range(24), sampler, 2, persistent=persistent)
    for epoch in range(2):
        batches = iter(loader)
        for step, _ in enumerate(batches, 1):
            state = sampler.state_dict()
            assert (sampler.epoch, state["epoch"], state["position"]) == (epoch, epoch, 4 * step)
        assert sampler.epoch == epoch + 1


@pytest.mark.parametrize("how", [None, "lists"])
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("at", [0, 2, 5])
def test_a_loop_inside_one_over_the_same_persistent_workers_is_refused(kind, how, at):
    sampler = tfd.Sampler(24, 4)
    loader = loader_of(range(24), Wrapped(sampler, how) if how else sampler, 2, persistent=True, kind=kind)
    with pytest.raises(tfd.InputError, match="Make a second DataLoader"):
        for step, _ in enumerate(loader):
            if step == at:
                next(iter(loader))


def test_one_function_can_run_loops_over_persistent_workers_inside_each_other():
    def run(loader, inner=None):
        count = 0
        for _ in loader:
            count += run(inner) if inner else 1
        return count

    train, val = (loader_of(range(n), tfd.Sampler(n, 4), 1, persistent=True) for n in (12, 8))
    assert [run(val), run(train, val), run(train, val)] == [2, 6, 6]


@pytest.mark.parametrize("how", ["listed", "pooled", "one_ahead", "halved"])
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_a_wrapper_that_keeps_batches_has_the_right_state_or_none(kind, how, workers, persistent):
    def consumed():
        return 36 * sampler.state_dict()["epoch"] + sampler.state_dict()["position"]

    sampler = tfd.Sampler(36, 4, shuffle=False)
    loader = loader_of(range(36), Wrapped(sampler, how), workers, persistent=persistent, kind=kind)
    for epoch in range(2):
        seen, refused = [], 0
        for batch in loader:
            seen += batch.tolist()
            try:
                assert consumed() == 36 * epoch + max(
                    len(seen), 4
                )  # Nothing shows that a batch is halved yet.
            except tfd.InputError as error:
                refused += "steps=" in str(error)
            assert sampler.state_dict(steps=1)["position"] == 4
        assert refused and sorted(seen) == list(range(36))
        assert consumed() == 36 * (epoch + 1)
    next(iter(loader))
    sampler.load_state_dict(sampler.state_dict(steps=1))
    assert consumed() == 76


def after_two_steps(length):
    sampler = tfd.Sampler(length, 4)
    sampler.load_state_dict(sampler.state_dict(steps=2))
    return sampler


@pytest.mark.parametrize("is_held", [False, True])
@pytest.mark.parametrize("persistent", [False, True])
def test_a_look_at_an_epochs_only_batch_changes_nothing(persistent, is_held):
    sampler, twin = after_two_steps(12), after_two_steps(12)
    loader = loader_of(range(12), sampler, 2, persistent=persistent)
    next(batches := iter(loader))
    if not is_held:
        del batches
    for _ in range(3):
        assert [batch.tolist() for batch in loader] == [batch.tolist() for batch in twin]


@pytest.mark.parametrize("inner_workers", [0, 2])
def test_a_look_inside_a_loop_with_workers_changes_nothing(inner_workers):
    sampler, twin = tfd.Sampler(28, 4), tfd.Sampler(28, 4)
    for _ in range(2):
        for batch, expected in zip(loader_of(range(28), sampler, 2), twin, strict=True):
            next(iter(loader_of(range(28), sampler, inner_workers)))
            assert (batch.tolist(), sampler.state_dict()) == (expected.tolist(), twin.state_dict())


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("persistent", [False, True])
def test_a_wrapper_that_lists_its_batches_takes_one_epoch_for_each_loop(kind, persistent):
    sampler, twin = after_two_steps(24), after_two_steps(24)
    loader = loader_of(range(24), Wrapped(sampler, "listed"), 2, persistent=persistent, kind=kind)
    for _ in range(3):
        assert [batch.tolist() for batch in loader] == [batch.tolist() for batch in twin]


def test_one_endless_iterator_follows_set_epoch_or_refuses_it():
    sampler, twin = tfd.Sampler(24, 4), tfd.Sampler(24, 4)
    batches = iter(loader_of(range(24), Wrapped(sampler, "endless"), 2))
    for epoch in range(3):
        sampler.set_epoch(epoch)
        assert [next(batches).tolist() for _ in range(6)] == [batch.tolist() for batch in twin]
    sampler.load_state_dict(tfd.Sampler(24, 4).state_dict(steps=2))
    with pytest.raises(tfd.InputError, match="before the DataLoader's iterator is made"):
        next(batches)


def test_batches_out_of_order_have_no_state_or_mask_until_the_epoch_ends():
    sampler = tfd.Sampler(24, 4)
    for step, _ in enumerate(loader_of(range(24), sampler, 2, in_order=False)):
        for call in sampler.state_dict, functools.partial(sampler.mask, step):
            with pytest.raises(tfd.InputError, match="Pass in_order=True"):
                call()
    assert sampler.state_dict()["epoch"] == 1
    loader = loader_of(range(80), tfd.Sampler(80, 4), 2, in_order=False)
    next(iter(loader))
    assert len(list(itertools.islice(loader, 9))) == 9
    with pytest.raises(tfd.InputError, match="set_epoch after a break"):
        iter(loader)


class SlowAtFirst:
    def __getitem__(self, position):
        time.sleep(0.3 * (position == 0))
        return position


def test_batches_out_of_order_have_an_epoch():
    sampler = tfd.Sampler(24, 4, shuffle=False)
    assert [sampler.epoch for _ in loader_of(SlowAtFirst(), sampler, 2, in_order=False)] == [0] * 6


def test_two_loops_with_workers_at_once_are_refused():
    loader = loader_of(range(80), tfd.Sampler(80, 4), 2)
    with pytest.raises(tfd.InputError, match="make a second loader"):
        list(zip(loader, loader, strict=False))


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


@pytest.mark.parametrize("wrapper", ["tqdm", "DataLoader", "workers", "persistent"])
def test_a_zip_of_wrapped_loaders_resumes_from_its_last_step(wrapper):
    def run(*states):
        long, short = tfd.Sampler(24, 4), tfd.Sampler(8, 4)
        for sampler, state in zip((long, short), states, strict=False):
            sampler.load_state_dict(state)
        loaders = [
            loader_of(
                range(24), each, 0 if wrapper == "DataLoader" else 1, persistent=wrapper == "persistent"
            )
            for each in (long, short)
        ]
        steps = []
        for _ in range(short.epoch, 2):
            for one, other in zip(
                *(map(tqdm, (long, short)) if wrapper == "tqdm" else loaders), strict=False
            ):
                steps.append((one.tolist(), other.tolist(), long.state_dict(), short.state_dict()))
        return steps

    steps = run()
    assert run(*steps[1][2:]) == steps[2:] != []


@pytest.mark.parametrize("steps", [1, STEPS + 2])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_cycle_over_the_loader_has_no_state(tmp_path, workers, steps):
    dataset = tfrecords(tmp_path)
    sampler, ours = tfd.Sampler(dataset, 4), tfd.torch.DataLoader(dataset, 4, num_workers=workers)
    for loader, owner in (loader_of(dataset, sampler, workers), sampler), (ours, ours):
        batches = itertools.cycle(loader)
        assert len(list(itertools.islice(batches, steps))) == steps
        with pytest.raises(tfd.InputError, match="epochs=None"):
            owner.state_dict()


def test_an_epoch_count_that_a_break_has_left_behind_is_refused(tmp_path):
    dataset = tfrecords(tmp_path)
    sampler = tfd.Sampler(dataset, 4)
    loader = loader_of(dataset, sampler, 2)
    with pytest.raises(tfd.InputError, match="before you save"):
        for epoch in range(sampler.epoch, 2):
            sampler.set_epoch(epoch)
            assert len(list(itertools.islice(loader, 3))) == 3
            sampler.state_dict()
