"""A small model that shows how well an order trains on data that is sorted by class."""

import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np

import tfd

_FEATURES, _SPREAD = 16, 1.1  # The best model then gets about 60% of 1,000 classes right.
_NOISES, _HELD_OUT = 100_003, 20_000


def of_size(folder: Path, record_bytes: int, length: int) -> tfd.Dataset:
    """A dataset of one stored record many times over. An order depends only on its size and the length."""
    with tfd.ShardedWriter(folder / str(record_bytes) / "part") as writer:
        writer.write({"key": "k", "data": bytes(record_bytes)})
    return tfd.Dataset(folder / str(record_bytes)).select(np.zeros(length, np.int64))


def held_out_loss(steps: Iterable[np.ndarray], length: int, classes: int) -> float:
    """Train softmax regression by SGD on batches of positions, and return its cross-entropy on new samples.

    The learning rate is about the best constant one for a full shuffle. A decaying one forgives more.
    """
    rng = np.random.default_rng(0)
    centres = np.ones((classes, _FEATURES + 1), np.float32)  # The last feature gives each class a bias.
    noises = np.zeros((_NOISES + _HELD_OUT, _FEATURES + 1), np.float32)
    centres[:, :-1] = _SPREAD * rng.standard_normal((classes, _FEATURES))
    noises[:, :-1] = rng.standard_normal((len(noises), _FEATURES), np.float32)
    weights, rate = np.zeros(centres.T.shape, np.float32), 0.3 * math.sqrt(classes / length)
    for positions in steps:
        labels = positions * classes // length
        inputs = centres[labels] + noises[positions % _NOISES]
        errors = np.exp(inputs @ weights)
        totals = errors.sum(axis=1)
        errors[np.arange(len(labels)), labels] -= totals
        inputs *= (min(rate, classes / 16 / len(labels)) / totals)[:, None]  # Larger steps would diverge.
        weights -= inputs.T @ errors
    labels = np.arange(_HELD_OUT) % classes
    logits = (centres[labels] + noises[_NOISES:]) @ weights
    return float(np.mean(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(_HELD_OUT), labels]))
