"""One rank of a job that runs every case under some frameworks, and writes down what it saw."""

import importlib
import json
import logging
import os
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

import tfd
from tests.support.trainers import BATCH, COUNT, SHUFFLED, cases, loaders
from tests.support.training import SPEC, add_noise


def compare(script, job, ds, name, case):
    def run(make, **more):
        return script.run(
            job, ds[: case.count].random_map(add_noise), make, case.options, **case.script, **more
        )

    (job.folder / name).mkdir(parents=True, exist_ok=True)
    whole = run(loaders.ours, save=job.folder / name)
    # A remainder only changes the end of an epoch, so those cases resume around the end of the first.
    ends = sum(step["epoch"] == 0 for step in whole["steps"])
    saved = {
        path: steps
        for path, steps in whole["saved"].items()
        if steps < len(whole["steps"])
        and (case.script or "remainder" not in case.options or ends - 2 < steps <= ends)
    }
    resumed = {
        Path(path).name: [steps, run(loaders.ours, resume=path)["steps"]] for path, steps in saved.items()
    }
    return {"ours": whole, "pytorch": run(loaders.pytorch), "resumed": resumed}


def main(folder, rank, size, *frameworks):
    folder, rank, size = Path(folder), int(rank), int(size)
    scripts = {name: importlib.import_module(f"tests.support.trainers.under_{name}") for name in frameworks}
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "The loader was restored")
    if size > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
    ds = tfd.Dataset(folder / "s-*.tfrecord", SPEC)
    noisy = ds[:COUNT].random_map(add_noise)
    early = loaders.ours(noisy, {**SHUFFLED, "num_workers": 2})  # As in a script, before Lightning starts.
    assert "lightning" not in frameworks or len(early) == -(-COUNT // BATCH)
    if size > 1:
        torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=size)
    seen = {}
    for framework, script in scripts.items():
        job = SimpleNamespace(folder=folder / framework, size=size, early=early)
        with mock.patch("gc.collect"):  # The trainers call it often, and it takes most of their time.
            seen[framework] = {
                name: compare(script, job, ds, name, case) for name, case in cases(framework, size).items()
            }
            seen[framework]["others"] = script.others(job, noisy) if hasattr(script, "others") else {}
    (folder / f"{rank}.json").write_text(json.dumps(seen))
