"""One rank of a job that trains under each framework, and prints what it saw: `main(folder, rank, size)`."""

import json
import os
import warnings
from pathlib import Path

import accelerate
import lightning
import torch
import transformers
from lightning.pytorch.callbacks import BasePredictionWriter, ModelCheckpoint

import tfd
from tests.support.training import SPEC, add_noise
from tfd.torch import DataLoader

BATCH, EPOCHS = 4, 3


def rows(batch):
    pairs = zip(batch["id"].tolist(), batch["noise"].tolist(), strict=True)
    return [pair for n, pair in enumerate(pairs) if "__mask__" not in batch or batch["__mask__"][n]]


def complaints(run):
    """The warnings and the error that point to tfd.torch."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            run()
        except (tfd.Error, AttributeError) as error:
            caught.append(warnings.WarningMessage(error, None, "", 0))
    return [str(each.message) for each in caught if "tfd.torch" in str(each.message)]


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.trained, self.validated = torch.nn.Linear(2, 1), [], []

    def training_step(self, batch):
        self.trained.append([self.current_epoch, rows(batch)])
        return self.layer(torch.as_tensor(batch["pair"])).mean()

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            self.validated.append([self.current_epoch, rows(batch)])

    def predict_step(self, batch):
        return batch["id"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


class Indices(BasePredictionWriter):
    def write_on_epoch_end(self, trainer, module, predictions, indices):
        self.seen = [list(batch) for batch in indices[0]]


def under_lightning(ds, early, folder, size):
    def trainer(**options):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        return lightning.Trainer(accelerator="cpu", devices=size, default_root_dir=folder, **quiet, **options)

    def fit(train=None, resume=None, save=None, **options):
        module, saving = Module(), {"dirpath": folder / str(save), "save_top_k": -1}
        steps = ModelCheckpoint(filename="{step}", every_n_train_steps=1, **saving)
        ends = ModelCheckpoint(filename="{epoch}", **saving)
        callbacks = {"callbacks": [steps, ends]} if save else {"enable_checkpointing": False}
        train = train or DataLoader(ds, BATCH, shuffle=True)
        resume = resume and folder / f"{resume}.ckpt"
        trainer(max_epochs=EPOCHS, **callbacks, **options).fit(
            module, train, DataLoader(ds, BATCH), ckpt_path=resume
        )
        return {"trained": module.trained, "validated": module.validated}

    whole = fit(early, save="whole")
    steps, indices = len(whole["trained"]) // EPOCHS, Indices("epoch")
    predicted = trainer(callbacks=[indices]).predict(Module(), DataLoader(ds, BATCH))
    by_sampler = torch.utils.data.DataLoader(ds, batch_sampler=tfd.Sampler(ds, BATCH))
    return {
        "whole": whole,
        "resumed": {
            steps + 2: fit(resume=f"whole/step={steps + 2}")["trained"],
            2 * steps: fit(resume=f"whole/step={2 * steps}")["trained"],
            steps: fit(resume="whole/epoch=0")["trained"],
        },
        "limited": fit(save="limited", limit_train_batches=3)["trained"],
        "limited and resumed": fit(resume="limited/epoch=0", limit_train_batches=3)["trained"],
        "predicted": [predicted, indices.seen],
        "complaints": [complaints(lambda: fit(tfd.Loader(ds, BATCH))), complaints(lambda: fit(by_sampler))],
    }


def under_accelerate(ds, folder):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=4)

    def train(resume=None, skip=None):
        accelerator.free_memory()
        loader = accelerator.prepare(DataLoader(ds, BATCH, shuffle=True, num_workers=1, pin_memory=True))
        trained, syncs = [], []
        if resume:
            accelerator.load_state(folder / str(resume))
        for epoch in range(loader.epoch, EPOCHS):
            for batch in accelerator.skip_first_batches(loader, skip) if skip and not trained else loader:
                with accelerator.accumulate():
                    trained.append([epoch, rows(batch)])
                    syncs.append(accelerator.sync_gradients)
                if not resume:
                    accelerator.save_state(folder / str(len(trained)))
        accelerator.wait_for_everyone()
        return {"trained": trained, "syncs": syncs}

    whole, validation = train(), accelerator.prepare(DataLoader(ds, BATCH))
    steps = len(whole["trained"]) // EPOCHS
    by_sampler = torch.utils.data.DataLoader(ds, batch_sampler=tfd.Sampler(ds, BATCH))
    return {
        "whole": {**whole, "validated": [[0, rows(batch)] for batch in validation]},
        "resumed": {
            steps + 2: train(steps + 2)["trained"],
            steps: train(steps)["trained"],
            steps + 3: train(steps + 3, skip=3)["trained"],
        },
        "gathered": [n for batch in validation for n in accelerator.gather_for_metrics(batch["id"]).tolist()],
        "complaints": [complaints(lambda: list(accelerator.prepare(by_sampler)))],
    }


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(2, 1), []

    def forward(self, id, noise, pair):
        if self.training:
            self.seen.append(rows({"id": id, "noise": noise}))
        return {"loss": self.layer(pair).mean(), "id": id}


def under_transformers(ds, folder):
    def train(make_loader, resume=None):
        class Trainer(transformers.Trainer):
            def get_train_dataloader(self):
                return make_loader(self) if make_loader else super().get_train_dataloader()

        arguments = transformers.TrainingArguments(
            str(folder),
            num_train_epochs=EPOCHS,
            per_device_train_batch_size=BATCH,
            save_strategy="steps" if make_loader is ours and not resume else "no",
            save_steps=1,
            use_cpu=True,
            disable_tqdm=True,
            report_to="none",
            label_names=["id"],
        )
        trainer = Trainer(Model(), arguments, train_dataset=ds.map(dict))
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train(resume and str(folder / f"checkpoint-{resume}"))
        trainer.accelerator.wait_for_everyone()
        return trainer

    def ours(trainer):
        size = trainer.args.train_batch_size
        return DataLoader(
            trainer.train_dataset, size, shuffle=True, num_workers=1, collate_fn=trainer.data_collator
        )

    def follows_the_epochs():
        views = [ds.map(dict) for _ in range(EPOCHS)]
        for epoch, view in enumerate(views):
            view.set_epoch(epoch)
        numbered = enumerate(by_default, steps + 2)
        return all(views[at // steps][n]["noise"] == noise for at, batch in numbered for n, noise in batch)

    whole, by_default = train(ours), []
    steps = len(whole.model.seen) // EPOCHS
    resumed = {step: train(ours, step).model.seen for step in (steps + 2, steps)}
    return {
        "whole": {"trained": [[n // steps, batch] for n, batch in enumerate(whole.model.seen)]},
        "resumed": {
            at: [[n // steps, batch] for n, batch in enumerate(seen, at)] for at, seen in resumed.items()
        },
        "gathered": whole.predict(
            tfd.Dataset(folder.parent / "s-*.tfrecord", SPEC).map(plain)
        ).predictions.tolist(),
        "complaints": [
            complaints(lambda: train(lambda trainer: tfd.Loader(ds, BATCH), steps + 2)),
            complaints(lambda: by_default.extend(train(None, steps + 2).model.seen)) or follows_the_epochs(),
        ],
    }


def plain(sample):
    return {**sample, "noise": 0}


def main(folder, rank, size):
    folder, rank, size = Path(folder), int(rank), int(size)
    ds = tfd.Dataset(folder / "s-*.tfrecord", SPEC).random_map(add_noise)
    early = DataLoader(ds, BATCH, shuffle=True, num_workers=2)  # As in a script, before any rank is known.
    assert len(early) == -(-len(ds) // BATCH)
    if size > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
        torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=size)
    seen = {
        "lightning": under_lightning(ds, early, folder / "lightning", size),
        "accelerate": under_accelerate(ds, folder / "accelerate"),
        "transformers": under_transformers(ds, folder / "transformers"),
    }
    (folder / f"{rank}.json").write_text(json.dumps(seen))
