"""A LightningModule that makes its own loaders, as in Lightning's tutorials."""

import lightning
import torch
from lightning.pytorch.callbacks import BasePredictionWriter, ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities import CombinedLoader
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import tfd
from tests.support.trainers import BATCH, EPOCHS, SHUFFLED, loaders


def split(layer, mesh):
    return parallelize_module(layer, mesh["tensor_parallel"], ColwiseParallel())


class Module(lightning.LightningModule):
    def __init__(self, ds, make=loaders.ours, options=SHUFFLED, combine=None, estimate=False):
        super().__init__()
        self.layer, self.steps, self.evaluated = torch.nn.Linear(2, 2), [], []
        self.ds, self.make, self.options, self.combine, self.estimate = ds, make, options, combine, estimate

    def configure_model(self):
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            split(self.layer, self.device_mesh)

    def train_dataloader(self):
        loader = self.make(self.ds, self.options)
        if not self.combine:
            return loader
        both = {"first": loader, "second": self.make(self.ds[: loaders.SHORT], SHUFFLED)}
        return both if self.combine == "max_size_cycle" else CombinedLoader(both, self.combine)

    def val_dataloader(self):
        return self.make(self.ds, loaders.finite(self.options))

    def configure_optimizers(self):
        trainer, optimizer = self.trainer, torch.optim.SGD(self.parameters(), 0.01, 0.9)
        if self.estimate:
            steps = trainer.estimated_stepping_batches
        elif self.combine or self.options.get("epochs", 1) is None:
            steps = 30
        else:
            steps = EPOCHS * len(self.train_dataloader()) / trainer.world_size
        return [optimizer], [{"scheduler": loaders.schedule(optimizer, steps), "interval": "step"}]

    def training_step(self, batch, index):
        batch, second = (batch["first"], batch["second"]) if self.combine else (batch, None)
        place = {"epoch": self.current_epoch, "index": index, "update": self.global_step}
        self.steps.append(loaders.step(batch, self.trainer.optimizers[0], second, **place))
        return self.layer(torch.as_tensor(batch["pair"])).mean()

    def validation_step(self, batch, index):
        if not self.trainer.sanity_checking:
            self.evaluated += [[]] * (index == 0)
            self.evaluated[-1] = self.evaluated[-1] + [n for n, _ in loaders.rows(batch)]

    def predict_step(self, batch):
        return batch["id"].tolist()

    def on_save_checkpoint(self, checkpoint):
        checkpoint["steps taken"] = len(self.steps)


class AfterValidation(ModelCheckpoint):
    """Lightning wants a type for each callback that saves once an epoch."""


def trainer(job, mesh=None, steps=-1, accumulate=1, **options):
    defaults = {
        "accelerator": "cpu",
        "devices": job.size,
        "strategy": ModelParallelStrategy(1, 2, save_distributed_checkpoint=False) if mesh else "auto",
        "default_root_dir": job.folder,
        "max_epochs": EPOCHS if steps < 0 else None,
        "max_steps": steps,
        "accumulate_grad_batches": accumulate,
        "enable_checkpointing": "callbacks" in options,
    }
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(**defaults | quiet | options)


def run(job, ds, make, options, save=None, resume=None, combine=None, estimate=False, **script):
    module = Module(ds, make, options, combine, estimate)
    if save:
        saving = {"dirpath": save, "save_top_k": -1}
        script["callbacks"] = [
            ModelCheckpoint(filename="{step}", every_n_train_steps=1, **saving),
            ModelCheckpoint(filename="{epoch}", save_on_train_epoch_end=True, **saving),
            AfterValidation(filename="validated-{step}", save_on_train_epoch_end=False, **saving),
        ]
    trainer(job, **script).fit(module, ckpt_path=resume)
    saved = sorted(save.glob("*.ckpt")) if save else []
    return {
        "steps": module.steps,
        "evaluated": module.evaluated,
        "saved": {str(path): torch.load(path, weights_only=False)["steps taken"] for path in saved},
    }


class Indices(BasePredictionWriter):
    def write_on_epoch_end(self, trainer, module, predictions, indices):
        self.seen = [list(batch) for batch in indices[0]]


def others(job, ds):
    def fit(loader=None, resume=None, **script):
        fitted = trainer(job, **script)
        module = Module(ds, lambda ds, options: loaders.ours(ds, options), estimate=True)
        if loader is not None:
            module.train_dataloader = lambda: loader
        fitted.fit(module, ckpt_path=resume)
        return fitted, [step["rows"] for step in module.steps]

    def extended(options):
        """Stop at `max_steps`, save, and go on to a higher one."""
        stopped, first = fit(loaders.ours(ds, options), steps=2)
        stopped.save_checkpoint(path := job.folder / "stopped.ckpt")
        return [
            first + fit(loaders.ours(ds, options), path, steps=3)[1],
            fit(loaders.ours(ds, options), steps=3)[1],
        ]

    class Wrapped(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield from tfd.Loader(ds, BATCH)

    indices, alone = Indices("epoch"), Module(ds, options={})
    predicted = trainer(job, callbacks=[indices]).predict(Module(ds), loaders.ours(ds, {}))
    trainer(job, devices=1).validate(alone, verbose=False)
    refused = {
        "Loader": tfd.Loader(ds, BATCH),
        "Sampler": torch.utils.data.DataLoader(ds, batch_sampler=tfd.Sampler(ds, BATCH)),
    }
    refusals = {name: loaders.refusal(lambda each=each: fit(each)) for name, each in refused.items()}
    refusals["overfit_batches"] = loaders.refusal(lambda: fit(overfit_batches=1))
    if job.size > 1:
        wrapped = torch.utils.data.DataLoader(Wrapped(), None)
        refusals["wrapped Loader"] = loaders.refusal(lambda: fit(wrapped, mesh="tp", limit_train_batches=2))
        refusals["keep"] = loaders.refusal(lambda: fit(loaders.ours(ds[:17], {"remainder": "keep"})))
    return {
        "predicted": [predicted, indices.seen],
        "on one device": alone.evaluated,
        "made early": [fit(job.early)[1], fit()[1]],
        "without a sampler": [fit(use_distributed_sampler=False)[1], fit()[1]],
        "extended": extended(SHUFFLED),
        "extended, endless": extended({**SHUFFLED, "epochs": None}),
        "refusals": refusals,
    }
