"""Fit a linear model with JAX, with Orbax checkpoints. Stop it, and run it again on any number of devices.

python examples/train_jax.py FOLDER [EPOCHS]
"""

import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import tfd

SLOPES = np.array([2.0, -1.0, 0.5, 3.0])
FEATURES = {"x": tfd.FixedLenFeature([len(SLOPES)], "float32"), "y": tfd.FixedLenFeature([], "float32")}

folder, epochs = Path(sys.argv[1]).resolve(), int(sys.argv[2]) if sys.argv[2:] else 3
if not (data := folder / "data.tfrecord").exists():
    folder.mkdir(parents=True, exist_ok=True)
    with tfd.TFRecordWriter(data) as writer:
        for x in np.random.default_rng(0).normal(size=(2000, len(SLOPES))):
            writer.write({"x": x, "y": float(x @ SLOPES)})

mesh = Mesh(jax.devices(), "data")  # On several hosts, call jax.distributed.initialize() before this.
loader = tfd.jax.Loader(tfd.Dataset(data, FEATURES), 64, NamedSharding(mesh, PartitionSpec("data")))
params = jax.device_put({"slopes": np.zeros(len(SLOPES), np.float32)}, NamedSharding(mesh, PartitionSpec()))


@jax.jit
def update(params, batch):
    gradients = jax.grad(lambda params: ((batch["x"] @ params["slopes"] - batch["y"]) ** 2).mean())(params)
    return jax.tree.map(lambda value, gradient: value - 0.02 * gradient, params, gradients)


options = ocp.CheckpointManagerOptions(save_interval_steps=25, max_to_keep=2)
with ocp.CheckpointManager(folder / "checkpoints", options=options) as checkpoints:
    if step := checkpoints.latest_step() or 0:
        wanted = ocp.args.Composite(params=ocp.args.StandardRestore(params), loader=ocp.args.JsonRestore())
        saved = checkpoints.restore(step, args=wanted)
        params = saved["params"]
        loader.load_state_dict(saved["loader"])
        print(f"Resuming after step {step}")

    for epoch in range(loader.epoch, epochs):
        for batch in loader:
            params, step = update(params, batch), step + 1
            state = ocp.args.JsonSave(loader.state_dict())
            checkpoints.save(
                step, args=ocp.args.Composite(params=ocp.args.StandardSave(params), loader=state)
            )
        print(f"Epoch {epoch}: step {step}, slopes", *(f"{slope:.4f}" for slope in params["slopes"].tolist()))
