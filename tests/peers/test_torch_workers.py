"""Readers in DataLoader workers, which install a SIGBUS handler of their own."""

import os

import pytest

import tfd
from tests.support import example, write_records

torch = pytest.importorskip("torch")


class Shrinking:
    """Reads by key and by position; asking for item 5 first cuts the shard."""

    def __init__(self, path, io):
        self.path = path
        self.reader = tfd.TFRecordRandomAccess(path, io=io)
        self.dataset = tfd.Dataset(path, io=io)

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, i):
        if i == 5:
            os.truncate(self.path, 100)
        results = []
        for read in (self.reader.get_raw, self.dataset.raw):
            try:
                results.append(read(i))
            except (tfd.CorruptDataError, tfd.StaleIndexError):
                if i == len(self) - 1:
                    raise
                results.append("refused")
        return results


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_truncation_in_a_worker_is_an_exception(tmp_path, io, context):
    records = [example(key=i, blob=bytes([i]) * 20_000) for i in range(8)]
    source = Shrinking(write_records(tmp_path / "a.tfrecord", records), io)
    assert source[0] == [records[0]] * 2  # the shard is open before the worker starts
    loader = torch.utils.data.DataLoader(
        source, batch_size=None, num_workers=1, multiprocessing_context=context, timeout=120
    )
    items = iter(loader)
    assert [next(items) for _ in range(7)] == [[r, r] for r in records[:5]] + [["refused"] * 2] * 2
    with pytest.raises((tfd.CorruptDataError, tfd.StaleIndexError), match=r"a\.tfrecord"):
        next(items)
