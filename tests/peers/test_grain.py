"""A Dataset as the source of a Grain pipeline."""

import itertools

import pytest

from tests.support.training import COUNT, noisy, tars, tfrecords

grain = pytest.importorskip("grain")


def test_shuffled_batches_hold_every_record(tmp_path):
    batches = list(grain.MapDataset.source(tfrecords(tmp_path)).shuffle(seed=1).batch(8))
    ids = [i for batch in batches for i in batch["id"].tolist()]
    assert ids != sorted(ids) == list(range(COUNT))
    assert [pair for batch in batches for pair in batch["pair"].tolist()] == [[i + 0.5, -1] for i in ids]


def test_tar_samples_come_in_order(tmp_path):
    source = grain.MapDataset.source(tars(tmp_path))
    assert list(source) == [{"__key__": f"k{i}", "txt": b"text %d" % i} for i in range(COUNT)]


def test_a_view_resumes_from_grains_state(tmp_path):
    def start():
        pipeline = grain.MapDataset.source(noisy(tmp_path)).shuffle(seed=1).repeat(2)
        return iter(pipeline.map(lambda sample: (int(sample["id"]), sample["noise"])).to_iter_dataset())

    first, second = start(), start()
    begun = list(itertools.islice(first, 10))
    second.set_state(first.get_state())
    rest = list(second)
    assert rest == list(first)
    assert sorted(i for i, _ in begun + rest) == sorted(2 * list(range(COUNT)))
