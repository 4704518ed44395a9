"""The cases that each trainer's script runs, with PyTorch's loader and with ours."""

from typing import NamedTuple

import numpy as np

COUNT, BATCH, EPOCHS = 21, 4, 3
BUCKETS = [0] * 13 + [1] * 8  # They take as many steps as the samples would together.
WEIGHTS = np.arange(1, COUNT + 1)
SIZES = [4] * 9 + [3] * 12  # So do these, under a budget of 12.


class Case(NamedTuple):
    options: dict  # Of our loader.
    script: dict = {}  # noqa: RUF012
    count: int = COUNT


def orders():
    """Every order with every remainder. The default is "spread", or unshuffled under Accelerate, "pad"."""
    named = {
        "plain": {},
        "shuffled": {"shuffle": True},
        "stream": {"shuffle": "stream"},
        "blocks": {"shuffle": True, "block_size": 2, "window": 2},
        "weights": {"weights": WEIGHTS},
        "buckets": {"buckets": BUCKETS},
        "shuffled buckets": {"shuffle": True, "buckets": BUCKETS},
        "stream buckets": {"shuffle": "stream", "buckets": BUCKETS},
    }
    for name, options in named.items():
        yield name, Case(options)
        for remainder in ("drop", "pad", "keep", "spread"):
            yield f"{name}, {remainder}", Case({**options, "remainder": remainder})


SHUFFLED, ENDLESS = {"shuffle": True}, {"shuffle": True, "epochs": None}
COMMON = {
    **dict(orders()),
    "budget": Case({"budget": 12}),
    "stream budget": Case({"budget": 12, "shuffle": "stream"}),
    "workers": Case({"shuffle": True, "num_workers": 1, "pin_memory": True}),
    "accumulating": Case(SHUFFLED, {"accumulate": 2}),
    "accumulating, stream": Case({"shuffle": "stream", "remainder": "drop"}, {"accumulate": 4}),
    "endless": Case(ENDLESS, {"steps": 8}),
    "endless, accumulating": Case({**ENDLESS, "shuffle": "stream"}, {"steps": 5, "accumulate": 2}),
    "two epochs a loop": Case({"shuffle": True, "epochs": 2}, {"accumulate": 3}, 16),
    "tensor parallel": Case(SHUFFLED, {"mesh": "tp"}),
    "tensor parallel, plain": Case({}, {"mesh": "tp", "accumulate": 4}),
    "tensor parallel, stream": Case({"shuffle": "stream"}, {"mesh": "tp", "accumulate": 2}),
    "tensor parallel, drop": Case({**SHUFFLED, "remainder": "drop"}, {"mesh": "tp"}),
    "tensor parallel, pad": Case({**SHUFFLED, "remainder": "pad"}, {"mesh": "tp"}),
    "tensor parallel, buckets, keep": Case({"buckets": BUCKETS, "remainder": "keep"}, {"mesh": "tp"}),
    "tensor parallel, weights, spread": Case({"weights": WEIGHTS, "remainder": "spread"}, {"mesh": "tp"}),
    "tensor parallel, endless": Case(ENDLESS, {"mesh": "tp", "steps": 8}),
}
UNDER_ACCELERATE = {
    "context parallel": Case(SHUFFLED, {"mesh": "cp", "accumulate": 2}),
    "data-parallel mesh": Case(SHUFFLED, {"mesh": "dp_replicate"}),
    "split batches": Case(SHUFFLED, {"split_batches": True}, 22),
    "dispatched batches": Case(SHUFFLED, {"dispatch_batches": True}),
}
CASES = {
    "lightning": {
        **COMMON,
        "estimated steps": Case(SHUFFLED, {"estimate": True, "accumulate": 2}),
        "estimated steps, endless": Case(ENDLESS, {"estimate": True, "steps": 8, "max_epochs": 9}),
        "steps across epochs": Case(SHUFFLED, {"steps": 8}),
        "limited": Case(SHUFFLED, {"limit_train_batches": 2}),
        "limited, endless": Case(ENDLESS, {"limit_train_batches": 7}),
        "reloaded": Case(SHUFFLED, {"reload_dataloaders_every_n_epochs": 1}),
        "validating mid-epoch": Case(SHUFFLED, {"val_check_interval": 2}),
        "cycled": Case(SHUFFLED, {"combine": "max_size_cycle"}),
        "cycled, estimated steps": Case(
            {"shuffle": "stream"}, {"combine": "max_size_cycle", "estimate": True}
        ),
        "cycled, reloaded": Case(
            SHUFFLED, {"combine": "max_size_cycle", "reload_dataloaders_every_n_epochs": 1}
        ),
        "cycled, endless": Case(ENDLESS, {"combine": "max_size_cycle", "steps": 8}),
        "longest": Case(SHUFFLED, {"combine": "max_size"}),
        "tensor parallel, cycled": Case(SHUFFLED, {"mesh": "tp", "combine": "max_size_cycle"}),
        "shortest": Case(SHUFFLED, {"combine": "min_size"}),
    },
    "fabric": {name: case for name, case in COMMON.items() if ", " not in name or "mesh" in case.script},
    "accelerate": {
        **COMMON,
        **UNDER_ACCELERATE,
        "skipping": Case(SHUFFLED, {"skip": True}),
        "skipping, workers": Case({"shuffle": "stream", "num_workers": 1}, {"skip": True}),
        "skipping, budget": Case({**SHUFFLED, "budget": 12}, {"skip": True}),
        "short evaluations": Case({}, {"evaluate": 2}),
        "short evaluations, shuffled": Case(SHUFFLED, {"evaluate": 2}),
        "tensor parallel, two loaders": Case(SHUFFLED, {"mesh": "tp", "combine": "min_size"}),
        "two loaders": Case(SHUFFLED, {"combine": "min_size"}),
        "two loaders, skipping": Case(SHUFFLED, {"combine": "min_size", "skip": True}),
    },
    "transformers": {
        **COMMON,
        **UNDER_ACCELERATE,
        "two evaluations": Case(SHUFFLED, {"evaluate": 2}),
        "tensor parallel, two evaluations": Case(SHUFFLED, {"mesh": "tp", "evaluate": 4}),
    },
}


def cases(framework, size):
    return {name: case for name, case in CASES[framework].items() if size > 1 or "mesh" not in case.script}
