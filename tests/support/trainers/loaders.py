"""Makes a case's loader, and notes what its batches hold."""

import itertools

import torch
from torch.utils import data

import tfd.torch
from tests.support.trainers import BATCH, SIZES

SHORT = 14  # The samples of a second loader.


class Endless(data.IterableDataset):
    def __init__(self, ds):
        self.ds = ds

    def __iter__(self):
        return itertools.cycle(self.ds[n] for n in range(len(self.ds)))


def ours(ds, options, **more):
    options = dict(options)
    size = tfd.Budget(SIZES[: len(ds)], options.pop("budget")) if "budget" in options else BATCH
    return tfd.torch.DataLoader(ds, size, **options, **more)


def pytorch(ds, options, **more):
    """The nearest thing to our loader with these options."""
    if (epochs := options.get("epochs", 1)) is None:
        return data.DataLoader(Endless(ds), BATCH, **more)
    if "weights" in options:
        more["sampler"] = data.WeightedRandomSampler(options["weights"].tolist(), len(ds))
    shuffle, drop = bool(options.get("shuffle")), options.get("remainder") == "drop"
    return data.DataLoader(data.ConcatDataset([ds] * epochs), BATCH, shuffle=shuffle, drop_last=drop, **more)


def finite(options):
    """The options of a loader that evaluates in the same order."""
    return {**options, "epochs": 1, "num_workers": 0}


def rows(batch):
    """The id and the random number of each sample that is not masked."""
    mask = batch.get("__mask__", torch.ones(len(batch["id"]), dtype=bool))
    return torch.stack([batch["id"], batch["noise"]], 1)[mask].tolist()


def step(batch, optimizer, second=None, **more):
    rate = optimizer.param_groups[0]["lr"]
    return {"rows": rows(batch), "second": rows(second) if second else [], "rate": rate, **more}


def schedule(optimizer, steps):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(0, 1 - step / steps))


def refusal(run):
    try:
        run()
    except tfd.InputError as error:
        return str(error)
    return ""
