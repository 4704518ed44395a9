"""A loop as in Accelerate's examples: the schedule is sized first, and then everything is prepared."""

import contextlib
import itertools
import math
from unittest import mock

import accelerate
import torch
from accelerate.state import AcceleratorState, GradientState

import tfd
from tests.support.trainers import BATCH, EPOCHS, SHUFFLED, loaders

# Has Accelerate take a small model for one that is split between two tensor-parallel ranks.
takes_whole_models = mock.patch("accelerate.accelerator.get_model_tp_size", lambda model: 2)


def forget():
    """Accelerate keeps its settings in the process."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@contextlib.contextmanager
def parallelism(mesh):
    """Accelerate builds a mesh on CPUs, but then refuses it in a check of the settings."""
    forget()
    with mock.patch.object(accelerate.ParallelismConfig, "_validate_accelerator"):
        yield accelerate.ParallelismConfig(**{f"{mesh}_size": 2}) if mesh else None


def start(mesh=None, accumulate=1, **settings):
    with parallelism(mesh) as config:
        return accelerate.Accelerator(
            cpu=True,
            gradient_accumulation_steps=accumulate,
            parallelism_config=config,
            dataloader_config=accelerate.DataLoaderConfiguration(**settings),
        )


def evaluation(accelerator, loader, limit=None):
    ids, names, losses = [], [], 0
    for batch in itertools.islice(loader, limit):
        ids += accelerator.gather_for_metrics({"id": batch["id"]})["id"].tolist()
        names += accelerator.gather_for_metrics([str(n) for n in batch["id"].tolist()])
        losses += len(accelerator.gather_for_metrics(torch.ones(()).repeat(len(batch["id"]))))
    assert names == list(map(str, ids)) and losses == len(ids)
    return ids


@takes_whole_models
def run(job, ds, make, options, save=None, resume=None, steps=None, accumulate=1, **script):
    skip, limit, combine = (script.pop(name, None) for name in ("skip", "evaluate", "combine"))
    accelerator, model = start(accumulate=accumulate, **script), torch.nn.Linear(2, 1)
    accelerate.utils.set_seed(0)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    train, validation = make(ds, options), make(ds, loaders.finite(options))
    next(iter(train))  # A look, as scripts take to log a batch.
    scheduler = loaders.schedule(
        optimizer, steps * job.size if steps else EPOCHS * math.ceil(len(train) / accumulate)
    )
    model, optimizer, train, validation, scheduler = accelerator.prepare(
        model, optimizer, train, validation, scheduler
    )
    second = accelerator.prepare(make(ds[: loaders.SHORT], options)) if combine else None
    length, done = steps * accumulate if steps else len(second or train), 0
    if resume:
        accelerator.load_state(resume)
        done = int(resume.rpartition("/")[2])
    seen, evaluated, saved = [], [], {}
    for epoch in range(done // length, 1 if steps else EPOCHS):
        batches = accelerator.skip_first_batches(train, done % length) if skip and done % length else train
        for batch, other in zip(batches, second or itertools.repeat(None), strict=False):
            with accelerator.accumulate(model):
                facts = {"epoch": epoch, "syncs": accelerator.sync_gradients}
                if "remainder" not in options and "buckets" not in options:
                    facts["keys"] = sorted(batch)
                seen.append(loaders.step(batch, optimizer, other, **facts))
                accelerator.backward(model(batch["pair"]).mean())
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            done += 1
            if limit:
                seen[-1]["evaluated"] = evaluation(accelerator, validation, limit)
            if save and accelerator.sync_gradients:
                saved[str(accelerator.save_state(save / str(done)))] = done
            if steps and done == length:
                break
        if not limit or epoch == EPOCHS - 1:
            evaluated.append(evaluation(accelerator, validation))
    accelerator.wait_for_everyone()
    sizes = None if steps else [length, "dispatch_batches" in script or train.total_batch_size]
    return {"steps": seen, "evaluated": evaluated, "saved": saved, "sizes": sizes}


def failing(sample):
    return {"id": sample["id"] + 0 // int(sample["id"] != 5)}


def others(job, ds):
    def stopped(options):
        """Leave the training loop, evaluate, save, and go on in a new job."""
        seen = []
        for limit in (1, 1, None):
            accelerator, weight = start(), torch.zeros(1, requires_grad=True)
            made = loaders.ours(ds, options), loaders.ours(ds, {}), torch.optim.SGD([weight], 0.1)
            train, validation, optimizer = accelerator.prepare(*made)
            if seen:
                accelerator.load_state(job.folder / "stopped")
            for batch in itertools.islice(train, limit):
                optimizer.step()
                seen.append(loaders.rows(batch))
            evaluation(accelerator, validation)
            accelerator.save_state(job.folder / "stopped")
            accelerator.wait_for_everyone()
        return [seen, [loaders.rows(batch) for batch in accelerator.prepare(loaders.ours(ds, options))]]

    def capped():
        accelerator, weight = start(), torch.zeros(1, requires_grad=True)
        train, optimizer = accelerator.prepare(loaders.ours(ds, SHUFFLED), torch.optim.SGD([weight], 0.1))
        for _ in range(EPOCHS):
            for _ in itertools.islice(train, 2):
                optimizer.step()
            accelerator.save_state(job.folder / "capped")

    def late():
        forget()
        len(loader := loaders.ours(ds, {}))
        start().prepare(loader)

    def unprepared():
        len(loader := loaders.ours(ds, {}))
        list(loader)

    accelerator = start()
    by_sampler = torch.utils.data.DataLoader(ds, batch_sampler=tfd.Sampler(ds, BATCH))
    refused = {"Sampler": lambda: list(accelerator.prepare(by_sampler))}
    if job.size > 1:
        refused |= {
            "Loader": lambda: list(accelerator.prepare(tfd.Loader(ds, BATCH))),
            "keep": lambda: list(accelerator.prepare(loaders.ours(ds[:17], {"remainder": "keep"}))),
            "unprepared": unprepared,
            "sharded twice": lambda: list(accelerate.data_loader.prepare_data_loader(loaders.ours(ds, {}))),
            "split_batches": lambda: len(start(split_batches=True).prepare(tfd.torch.DataLoader(ds, 3))),
            "late Accelerator": late,
        }
    refusals = {name: loaders.refusal(each) for name, each in (refused | {"capped": capped}).items()}
    accelerator = start()
    skipping = loaders.ours(ds.map(failing), {"on_error": "skip"})
    uneven = accelerator.prepare(loaders.ours(ds, SHUFFLED))
    return {
        "refusals": refusals,
        "skipping": evaluation(accelerator, accelerator.prepare(skipping)),
        "one over": evaluation(accelerator, accelerator.prepare(loaders.ours(ds[:17], SHUFFLED))),
        "gathered at the end": accelerator.gather(torch.cat([batch["id"] for batch in uneven])).tolist(),
        "stopped": stopped({}),
        "stopped, shuffled": stopped(SHUFFLED),
    }
