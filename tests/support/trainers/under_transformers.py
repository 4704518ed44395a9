"""A transformers Trainer that is given its loaders as in the manual."""

import contextlib
import functools

import torch
import transformers

import tfd.torch
from tests.support.trainers import BATCH, EPOCHS, loaders
from tests.support.trainers.under_accelerate import parallelism, takes_whole_models


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def forward(self, id, noise, pair):
        return {"loss": self.layer(pair).mean(), "id": id}


class Trainer(transformers.Trainer):
    def loader(self, ds, options):
        loader = self.make(ds, options, collate_fn=self.data_collator)
        return self.accelerator.prepare(loader) if self.make is loaders.pytorch else loader

    def get_train_dataloader(self):
        return self.loader(self.train_dataset, self.options) if self.make else super().get_train_dataloader()

    def get_test_dataloader(self, ds):
        return self.loader(ds, loaders.finite(self.options)) if self.make else super().get_test_dataloader(ds)

    def get_eval_dataloader(self, name):
        return self.get_test_dataloader(self.eval_dataset[name])

    def _prepare_context_parallel_inputs(self, model, inputs):
        return contextlib.nullcontext, inputs  # The model has no sequences to split.

    def compute_loss(self, model, inputs, *arguments, **options):
        if model.training:
            state, syncs = self.state, self.accelerator.sync_gradients
            place = {"epoch": int(state.epoch), "update": state.global_step, "syncs": syncs}
            self.steps.append(loaders.step(inputs, self.optimizer, **place))
        if "remainder" in self.options or "buckets" in self.options:
            inputs.pop("__mask__", None)
        return super().compute_loss(model, inputs, *arguments, **options)


class Saves(transformers.TrainerCallback):
    def __init__(self, steps):
        self.steps, self.saved = steps, {}

    def on_save(self, args, state, control, **_):
        self.saved[f"{args.output_dir}/checkpoint-{state.global_step}"] = len(self.steps)


@takes_whole_models
def run(job, ds, make, options, save=None, resume=None, mesh=None, steps=-1, accumulate=1, **settings):
    every, restart = settings.pop("evaluate", None), settings.pop("ignore_data_skip", False)
    evaluated = []

    def note(results):
        evaluated.append(results.predictions.tolist())
        return {}

    with parallelism(mesh) as config:
        arguments = transformers.TrainingArguments(
            str(save or job.folder),
            num_train_epochs=EPOCHS,
            max_steps=steps,
            per_device_train_batch_size=BATCH,
            per_device_eval_batch_size=BATCH,
            gradient_accumulation_steps=accumulate,
            parallelism_config=config,
            accelerator_config=settings,
            save_strategy="steps" if save else "no",
            save_steps=1,
            eval_strategy="steps" if every else "no",
            eval_steps=every,
            ignore_data_skip=restart,
            use_cpu=True,
            disable_tqdm=True,
            report_to="none",
            label_names=["id"],
        )
        saves = Saves([])
        trainer = Trainer(
            Model(),
            arguments,
            train_dataset=ds,
            eval_dataset={"a": ds, "b": ds},
            compute_metrics=note,
            callbacks=[saves],
        )
    trainer.make, trainer.options, trainer.steps = make, options, saves.steps
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume)
    trainer.predict(ds)
    trainer.accelerator.wait_for_everyone()
    return {"steps": trainer.steps, "evaluated": evaluated, "saved": saves.saved}


def others(job, ds):
    def by_sampler(ds, options, **more):
        return torch.utils.data.DataLoader(ds, batch_sampler=tfd.Sampler(ds, BATCH))

    refused = {"Loader": lambda ds, options, **more: tfd.Loader(ds, BATCH), "Sampler": by_sampler}
    refusals = {
        name: loaders.refusal(lambda make=make: run(job, ds, make, {})) for name, make in refused.items()
    }
    if job.size > 1:
        refusals["keep"] = loaders.refusal(lambda: run(job, ds[:17], loaders.ours, {"remainder": "keep"}))

    def sized(size):
        return lambda ds, options, **more: tfd.torch.DataLoader(ds, size, shuffle=True, **more)

    def updates(run):
        return sorted([step["update"], *row] for step in run["steps"] for row in step["rows"])

    whole = run(job, ds[:16], sized(4), {}, save=job.folder / "resized")
    resume = functools.partial(run, job, ds[:16], options={}, resume=next(iter(whole["saved"])))
    refusals["batch size"] = loaders.refusal(lambda: resume(sized(2)))
    refusals["ranks"] = loaders.refusal(
        lambda: resume(sized(4), **{"mesh": "tp"} if job.size > 1 else {"accumulate": 2})
    )
    assert resume(sized(2), ignore_data_skip=True)["steps"]
    resized = [
        [row[:2] for row in updates(each) if row[0]] for each in (whole, resume(sized(2), accumulate=2))
    ]
    return {"refusals": refusals, "its own loader": run(job, ds, None, {}), "resized": resized}
