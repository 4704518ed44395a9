"""Fit a linear model with PyTorch. Kill it at any moment, and run it again on any number of processes.

python examples/train.py run
torchrun --nproc-per-node 2 examples/train.py run
"""

import argparse
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import tfd

SLOPES = np.array([2.0, -1.0, 0.5, 3.0])
FEATURES = {
    "key": tfd.FixedLenFeature([], "string"),
    "x": tfd.FixedLenFeature([len(SLOPES)], "float32"),
    "y": tfd.FixedLenFeature([], "float32"),
}


def write_data(path: Path) -> None:
    with tfd.TFRecordWriter(path) as writer:
        for number, x in enumerate(np.random.default_rng(0).normal(size=(2003, len(SLOPES)))):
            writer.write({"key": f"sample-{number}", "x": x, "y": float(x @ SLOPES)})


def jitter(sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    return {**sample, "x": sample["x"] + rng.normal(0, 0.05, len(SLOPES)).astype(np.float32)}


def save(checkpoint: dict[str, Any], path: Path) -> None:
    """One file and one rename, so that the model and the place in the data always belong together."""
    partial = path.with_suffix(".partial")
    with open(partial, "wb") as file:
        torch.save(checkpoint, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(partial, path)


def train(data: Path, args: argparse.Namespace) -> None:
    dataset = tfd.Dataset(data, FEATURES).random_map(jitter)
    sampler = tfd.Sampler(dataset, args.batch_size, seed=0, remainder="pad")
    loader = DataLoader(
        dataset, batch_sampler=sampler, num_workers=args.workers, persistent_workers=args.workers > 0
    )
    torch.manual_seed(0)
    model = torch.nn.Linear(len(SLOPES), 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    path, step = args.folder / "checkpoint.pt", 0
    if path.exists():
        checkpoint = torch.load(path)
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        sampler.load_state_dict(checkpoint["sampler"])
        step = checkpoint["step"]
    forward = DistributedDataParallel(model) if dist.is_initialized() else model

    for epoch in range(sampler.epoch, args.epochs):
        for taken, batch in enumerate(loader, 1):
            real = torch.from_numpy(sampler.mask(taken - 1))
            loss = ((forward(batch["x"])[:, 0] - batch["y"]) ** 2 * real).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1

            if args.trace:
                keys = [key.decode() for key, counts in zip(batch["key"], real, strict=True) if counts]
                line = {"pid": os.getpid(), "rank": sampler.rank, "epoch": epoch, "step": step, "keys": keys}
                print(json.dumps(line) + "\n", end="", flush=True)  # One write, so that lines stay whole.
            if sampler.rank == 0 and step % args.save_every == 0:
                # The DataLoader has drawn ahead, so the sampler is told how many batches were really used.
                save(state_of(model, optimizer, sampler.state_dict(steps=taken), step), path)

        if sampler.rank == 0:
            save(state_of(model, optimizer, sampler.state_dict(), step), path)
            if not args.trace:
                print(f"Epoch {epoch}: step {step}, loss {loss.item():.4f}")


def state_of(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, place: dict[str, Any], step: int
) -> dict[str, Any]:
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "sampler": place, "step": step}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds the checkpoint, and data.tfrecord (made if absent)")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=16, help="per process")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--save-every", type=int, default=20, metavar="STEPS")
    parser.add_argument("--trace", action="store_true", help="print each step's keys as a line of JSON")
    parser.add_argument("--init-method", default="env://", help="how the processes find each other")
    args = parser.parse_args()

    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    data = args.folder / "data.tfrecord"
    if rank == 0 and not data.exists():
        args.folder.mkdir(parents=True, exist_ok=True)
        write_data(data)
    if world_size > 1:
        dist.init_process_group("gloo", args.init_method, rank=rank, world_size=world_size)
        dist.barrier()
    train(data, args)
    if world_size > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
