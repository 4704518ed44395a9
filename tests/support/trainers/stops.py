"""Lightning runs that stop in the middle of an epoch, or are resumed more than once."""

import itertools
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from tfd.torch import DataLoader


class Module(lightning.LightningModule):
    def __init__(self, stop):
        super().__init__()
        self.weight, self.seen, self.stop = torch.nn.Parameter(torch.ones(1)), [], stop

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches  # Sets the loader up before the loops are restored.
        return torch.optim.SGD(self.parameters(), 0.1)

    def training_step(self, batch, index):
        self.seen.append((self.current_epoch, index, batch.tolist()))
        self.trainer.should_stop = self.global_step + 1 == self.stop
        return self.weight.sum()


def fit(folder, resume=None, saving="after fit", stop=None, **limits):
    module, every = Module(stop), {"every_n_train_steps": 1} if saving == "each step" else {}
    saver = ModelCheckpoint(folder, **every)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", callbacks=[saver], **quiet, **limits)
    trainer.fit(module, DataLoader(range(16), 4, shuffle=True), ckpt_path=resume)
    if saving == "after fit":
        trainer.save_checkpoint(folder / "stopped.ckpt")
    return module.seen, folder / "stopped.ckpt" if saving == "after fit" else saver.best_model_path


def main(root):
    savings, limits = ["after fit", "epoch end", "each step"], [{"max_steps": 12}, {"max_epochs": 3}]
    unbroken = fit(Path(root), max_epochs=3)[0]
    for n, case in enumerate(itertools.product(savings, limits, [(1, 6), (4, 7), (4, 8), (3, 10)])):
        (saving, limit, stops), folder = case, Path(root, str(n))
        first, path = fit(folder / "first", None, saving, max_steps=stops[0])
        second, path = fit(folder / "second", path, saving, stop=stops[1], **limit)
        assert first + second + fit(folder / "third", path, **limit)[0] == unbroken, case
