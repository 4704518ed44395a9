"""Lightning runs that stop in the middle of an epoch, or are resumed more than once."""

import pytest

lightning = pytest.importorskip("lightning")

import torch  # noqa: E402
from lightning.pytorch.callbacks import ModelCheckpoint  # noqa: E402

from tfd.torch import DataLoader  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")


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


@pytest.mark.parametrize("saving", ["after fit", "epoch end", "each step"])
@pytest.mark.parametrize("limit", [{"max_steps": 12}, {"max_epochs": 3}], ids=["steps", "epochs"])
@pytest.mark.parametrize("stops", [(1, 6), (4, 7), (4, 8), (3, 10)], ids=str)
def test_a_stopped_run_resumes_as_an_unbroken_one(tmp_path, saving, limit, stops):
    first, path = fit(tmp_path / "first", None, saving, max_steps=stops[0])
    second, path = fit(tmp_path / "second", path, saving, stop=stops[1], **limit)
    assert first + second + fit(tmp_path / "third", path, **limit)[0] == fit(tmp_path, **limit)[0]
