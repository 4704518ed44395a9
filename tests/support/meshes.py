"""One process of a JAX job of 2 processes with 4 CPU devices each. Saves what its loaders gave, as JSON."""

import functools
import itertools
import json
import sys
import warnings
from pathlib import Path

import numpy as np

import tfd
from tests.support.training import COUNT, SPEC, add_noise

BATCH = 16
IDS = np.arange(8)
# Name -> the devices, the sharding's spec over the axes "data" and "model", and how many rows a process
# reads.
LAYOUTS = {
    "data only": (IDS.reshape(8, 1), ["data"], 8),
    "model inside a host": (IDS.reshape(2, 4), ["data"], 8),
    "model across hosts": (IDS.reshape(2, 4).T, ["data"], 16),
    "columns across hosts": (IDS.reshape(2, 4).T, ["data", "model"], 16),
    "columns inside a host": (IDS.reshape(4, 2), ["data", "model"], 8),
    "interleaved": (IDS.reshape(2, 4).T, [("data", "model")], 8),
    "reversed": (IDS[::-1].reshape(4, 2), ["data"], 8),
    "replicated": (IDS.reshape(4, 2), [], 16),
    "overlapping": (np.roll(IDS, 1).reshape(4, 2), ["data"], 16),
}
ORDERS = {
    "unshuffled": {"shuffle": False},
    "full": {},
    "blocks": {"block_size": 4, "remainder": "pad"},
    "stream": {"shuffle": "stream", "lanes": 4, "run_length": 4, "remainder": "pad"},
    "weights": {"weights": np.arange(COUNT) % 3},
    "buckets": {"buckets": np.arange(COUNT) % 2, "remainder": "pad"},
    "stream buckets": {"shuffle": "stream", "buckets": np.arange(COUNT) % 2, "remainder": "pad"},
}


def dataset(folder, features=SPEC):
    return tfd.Dataset(f"{folder}/s-*.tfrecord", {**features, "key": tfd.FixedLenFeature([], "string")})


def noisy(folder):
    return (
        dataset(folder).random_map(add_noise).map(lambda sample: {**sample, "noise": sample["noise"] >> 32})
    )


def main(address, process, folder):
    import jax
    from jax._src.lib import _jax

    # Gloo would bind the host's address.
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    jax.distributed.initialize(
        address, 2, int(process), cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    import orbax.checkpoint as ocp
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    def sharding_of(layout):
        devices, spec, _ = LAYOUTS[layout]
        return NamedSharding(Mesh(np.array(jax.devices())[devices], ("data", "model")), PartitionSpec(*spec))

    def steps(loader, layout, count=None):
        """Each batch as a computation sees it, with the keys and the devices' shards of this process."""
        gather = jax.jit(
            jax.numpy.copy, out_shardings=NamedSharding(sharding_of(layout).mesh, PartitionSpec())
        )
        for batch in itertools.islice(loader, count):
            keys = [key.decode() for key in batch.pop("key")]
            whole = {name: np.asarray(gather(column).block_until_ready()) for name, column in batch.items()}
            for name, column in batch.items():
                assert all((s.data == whole[name][s.index]).all() for s in column.addressable_shards)
            assert keys == [f"k{n}" for n in whole["id"][loader.rows]]
            yield jax.tree.map(np.ndarray.tolist, whole)

    def error_of(ds, layout, **options):
        try:
            list(tfd.jax.Loader(ds, BATCH, sharding_of(layout), **options))
        except tfd.Error as error:
            return str(error)

    ds, report = noisy(folder), {}
    for layout, order in itertools.product(LAYOUTS, ORDERS):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", tfd.DataWarning)
            loader = tfd.jax.Loader(ds, BATCH, sharding_of(layout), **ORDERS[order])
        assert len(loader.rows) == LAYOUTS[layout][2] and len(caught) == (layout == "overlapping")
        report[f"{layout}, {order}"] = list(steps(loader, layout))

    meshes = "model inside a host", "model across hosts", "interleaved"
    for order, options in ORDERS.items():
        with ocp.CheckpointManager(Path(folder) / order) as checkpoints:
            seen = report[f"resumed, {order}"] = []
            for step, layout in enumerate(meshes):
                loader = tfd.jax.Loader(ds, BATCH, sharding_of(layout), epochs=2, **options)
                if step:
                    loader.load_state_dict(checkpoints.restore(step - 1, args=ocp.args.JsonRestore()))
                seen += steps(loader, layout, 1 if step < 2 else None)
                checkpoints.save(step, args=ocp.args.JsonSave(loader.state_dict()))
                checkpoints.wait_until_finished()

    def varying(batch):
        return np.zeros((len(batch["id"]), 1 + batch["id"].max() % 2 + batch["id"].max() // 16), np.int32)

    padded = dataset(folder, {"pair": tfd.FixedLenSequenceFeature([], "float32", allow_missing=True)})
    report["errors"] = [
        [
            error_of(padded, layout),
            error_of(padded, layout, transform=lambda batch: batch["pair"][:, :1]),
            error_of(ds, layout, shuffle=False, transform=varying),
        ]
        for layout in meshes[:2]
    ]
    Path(folder, f"{process}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
