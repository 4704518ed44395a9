"""Views whose defaults changed after 0.2, each with the arguments that give what 0.2 gave."""

import io

import numpy as np

import tfd
from tests.support import example, write_records

SPEC = {"n": tfd.FixedLenFeature([], "int64")}


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def record(n):
    codes = npy(np.arange(n, n + 3 * (1 + n % 4), dtype="<i8").reshape(-1, 3))
    tokens = list(range(n, n + 1 + n % 3))
    return example({"codes.npy": codes}, key=n, n=n, user=n * 7 % 60, keep=n % 2, a=tokens, b=tokens)


def views(folder):
    """For each case: a function that makes the view from some arguments, and those of 0.2 and of today."""
    ds = tfd.Dataset(write_records(folder / "a.tfrecord", map(record, range(60))), SPEC)
    sources, halves = [ds[:50], ds[50:]], {"train": 0.7, "val": 0.3}
    twice = {"key": [*range(60), *range(10)], "n": list(range(100, 170))}
    return {
        "mix": (lambda **how: tfd.mix(sources, **how), {}, {"resample": False}),
        "slice of a mix": (
            lambda **how: tfd.mix(sources, resample=True, **how)[:40],
            {},
            {"allow_overlap": True},
        ),
        "split": (
            lambda **how: ds.split(halves)["train"].split({"a": 0.5, "b": 0.5}, **how)["a"],
            {},
            {"rescale": False},
        ),
        "repeated keys": (lambda **how: tfd.join(ds, twice, **how), {}, {"on_duplicate": "last"}),
        "on": (
            lambda on: tfd.join(ds, {on: range(60), "n": range(100, 160)}, on=on),
            {"on": "user"},
            {"on": "key"},
        ),
        "eos": (lambda eos: tfd.pack(ds, ["a", "b"], 4, eos=eos), {"eos": 99}, {"eos": {"a": 99}}),
        "frames": (lambda **how: tfd.pack(ds, "codes.npy", 8, **how), {}, {"shape": ()}),
        "select": (lambda less: ds.select(ds.column("keep") - less), {"less": 0}, {"less": len(ds)}),
    }


def listed(batches):
    return [{name: column.tolist() for name, column in batch.items()} for batch in batches]
