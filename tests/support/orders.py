"""Small numbered datasets, and ways to run samplers and loaders."""

import itertools
import json

import numpy as np
import pytest

import tfd
from tests.support import flip, offsets
from tests.support.columns import row_record, row_spec, write_rows

PLACEMENT = (
    "RANK",
    "WORLD_SIZE",
    "SLURM_JOB_ID",
    "SLURM_NTASKS",
    "SLURM_STEP_NUM_TASKS",
    "OMPI_COMM_WORLD_SIZE",
    "MV2_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "HOROVOD_SIZE",
)
KINDS = {
    "Loader": lambda *a, **o: tfd.Loader(range(a[0]), *a[1:], **o),
    "Sampler": tfd.Sampler,
    "restart": lambda *a, **o: tfd.Loader(range(a[0]), *a[1:], restart=True, **o),
}


@pytest.fixture(autouse=True)
def alone(monkeypatch):
    """No rank from the job that runs the tests."""
    for name in PLACEMENT:
        monkeypatch.delenv(name, raising=False)


def rows(folder, numbers, name="rows", **options):
    options.setdefault("features", row_spec())
    return tfd.Dataset(write_rows(folder / f"{name}.tfrecord", numbers), **options)


def damage(folder, count, positions, name="rows"):
    """Change a payload byte in some records of `rows(folder, range(count))`."""
    starts = offsets(map(row_record, range(count)))
    for position in positions:
        flip(folder / f"{name}.tfrecord", starts[position] + 14)


def order(length, epoch=0, **options):
    """A whole epoch, in one array."""
    sampler = tfd.Sampler(length, length, **options)
    sampler.set_epoch(epoch)
    return np.asarray(next(iter(sampler)))


def numbers(batches, steps=None):
    """Each batch as a list: a sampler's positions, or a loader's column `n`."""
    taken = itertools.islice(batches, steps)
    return [(batch["n"] if isinstance(batch, dict) else batch).tolist() for batch in taken]


def flat(batches, steps=None):
    return [number for batch in numbers(batches, steps) for number in batch]


def saved(source, **options):
    return json.loads(json.dumps(source.state_dict(**options)))


def restored(target, state):
    target.load_state_dict(state)
    return target
