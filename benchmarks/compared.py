"""The cases that `benchmarks.compare` times. As a script, it answers each case's name with its seconds.

It runs on older checkouts too, so it uses only tfd's public names and nothing from the harness.
"""

import functools
import itertools
import json
import subprocess
import sys
import timeit
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tfd

_RNG = np.random.default_rng(0)


@functools.cache
def _files(name: str) -> list[str]:
    files: list[str] = json.loads(Path("files.json").read_text())[name]
    return files


def _features(name: str) -> dict[str, Any]:
    text, label = tfd.FixedLenFeature((), "string"), tfd.FixedLenFeature((), "int64")
    rest = (
        {"image": text} if name == "image" else {"vec": tfd.FixedLenFeature((16,), "float32"), "data": text}
    )
    return {"key": text, "label": label, **rest}


def _open(name: str) -> Any:
    reader = tfd.TarRandomAccess if name == "tar" else tfd.TFRecordRandomAccess
    return reader(_files(name), index_file=f"{name}.index")


_reader = functools.cache(_open)


@functools.cache
def _dataset(name: str) -> tfd.Dataset:
    return tfd.Dataset(_files(name), _features(name), index_file=f"{name}.index")


def _seconds(function: Callable[[], object]) -> float:
    return timeit.timeit(function, number=1)


def _consume(items: Iterable[object]) -> None:
    for _ in items:
        pass


def _lookup(name: str, feature: str) -> float:
    """Seconds for one `get_feature` of a random key."""
    reader = _reader(name)
    keys = [f"sample-{position:09d}" for position in _RNG.integers(len(reader), size=20_000).tolist()]
    if reader.get_feature(keys[0], feature) is None:
        raise LookupError(f"{keys[0]} has no {feature}")
    return _seconds(lambda: _consume(map(reader.get_feature, keys, itertools.repeat(feature)))) / len(keys)


def _open_and_look_up(name: str) -> float:
    def once() -> None:
        with _open(name) as reader:
            reader.get_feature("sample-000000001", "label")

    return _seconds(once)


def _scan() -> float:
    return _seconds(lambda: _consume(tfd.read_tfrecords(_files("small"), features=_features("small"))))


def _load(name: str, size: int) -> float:
    """Seconds for the first 256 batches of a shuffled epoch."""
    loader = tfd.Loader(_dataset(name), size, seed=int(_RNG.integers(1 << 30)))
    return _seconds(lambda: _consume(itertools.islice(loader, 256)))


def _mapped_view() -> float:
    """Seconds for the first 10,000 samples of a view with a function on each."""
    view = _dataset("small").map(lambda sample: {"label": sample["label"] + 1})
    return _seconds(lambda: _consume(itertools.islice(view, 10_000)))


def _command() -> float:
    command = [sys.executable, "-m", "tfd", "--help"]
    return _seconds(lambda: subprocess.run(command, stdout=subprocess.DEVNULL, check=True))


CASES: dict[str, Callable[[], float]] = {
    "lookup": partial(_lookup, "small", "data"),
    "lookup-tar": partial(_lookup, "tar", "jpg"),
    "open-16": partial(_open_and_look_up, "small"),
    "open-1000": partial(_open_and_look_up, "many"),
    "scan": _scan,
    "loader-small": partial(_load, "small", 256),
    "loader-image": partial(_load, "image", 64),
    "mapped-view": _mapped_view,
    "command": _command,
}

if __name__ == "__main__":
    print(tfd.__file__, flush=True)
    for line in sys.stdin:
        print(CASES[line.strip()](), flush=True)
