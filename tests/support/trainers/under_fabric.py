"""A loop as in Fabric's examples, with the loader in its checkpoints."""

import itertools

import lightning
import torch
from lightning.fabric.strategies import ModelParallelStrategy

from tests.support.trainers import EPOCHS, SHUFFLED, loaders
from tests.support.trainers.under_lightning import split


def run(job, ds, make, options, save=None, resume=None, mesh=None, steps=None, accumulate=1):
    strategy = ModelParallelStrategy(split, 1, 2, False) if mesh else "auto"
    fabric = lightning.Fabric(accelerator="cpu", devices=job.size, strategy=strategy)
    fabric.launch()
    model = fabric.setup(torch.nn.Linear(2, 2))
    optimizer = fabric.setup_optimizers(torch.optim.SGD(model.parameters(), 0.01, 0.9))
    train, validation = fabric.setup_dataloaders(make(ds, options), make(ds, loaders.finite(options)))
    length = steps * accumulate if steps else len(train)
    total = length if steps else EPOCHS * length
    scheduler = loaders.schedule(optimizer, total / accumulate)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": train, "done": 0}
    if resume:
        fabric.load(resume, state)
    seen, saved = [], {}
    while state["done"] < total:
        for batch in train:
            seen.append(loaders.step(batch, optimizer, epoch=state["done"] // length))
            fabric.backward(model(batch["pair"]).mean())
            state["done"] += 1
            if state["done"] % accumulate == 0:
                optimizer.step()
                scheduler.step()
                if save:
                    fabric.save(path := str(save / f"{len(seen)}.ckpt"), state)
                    saved[path] = len(seen)
            if steps and state["done"] == total:
                break
    evaluated = [n for batch in validation for n, _ in loaders.rows(batch)]
    return {"steps": seen, "evaluated": [evaluated], "saved": saved}


def others(job, ds):
    fabric = lightning.Fabric(accelerator="cpu", devices=job.size)
    fabric.launch()

    def set_up(*datasets, states=()):
        made = [fabric.setup_dataloaders(loaders.ours(each, SHUFFLED)) for each in datasets]
        for loader, state in zip(made, states, strict=False):
            loader.load_state_dict(state)
        return made

    def capped(first, states=()):
        (loader,) = set_up(ds, states=states)
        for epoch in range(first, 3):
            batches = list(map(loaders.rows, itertools.islice(loader, 2)))
            loader.set_epoch(epoch + 1)
            yield epoch, batches, [loader.state_dict()]

    def zipped(first, states=()):
        pair = set_up(ds[: loaders.SHORT], ds, states=states)
        for epoch in range(first, 3):
            for batches in zip(*pair, strict=False):
                yield epoch, list(map(loaders.rows, batches)), [loader.state_dict() for loader in pair]

    def after_the_first_epoch(script):
        steps = list(script(0))
        states = [states for epoch, _, states in steps if not epoch][-1]
        return [[step for step in steps if step[0]], list(script(1, states))]

    def cycled(steps):
        (loader,) = set_up(ds)
        batches = itertools.cycle(loader)
        list(itertools.islice(batches, steps))
        return loaders.refusal(loader.state_dict)

    return {
        "refusals": {"cycle": cycled(2), "cycle, repeating": cycled(len(ds))},
        "capped": after_the_first_epoch(capped),
        "zipped": after_the_first_epoch(zipped),
    }
