"""Checks on views that decode."""

import pickle

import numpy as np


def column(view, *path):
    """The whole column, once it is known to agree with the samples and to survive pickling."""
    order = np.random.default_rng(0).permutation(len(view))
    batch, samples = pickle.loads(pickle.dumps(view)).get_batch(order), [view[i] for i in order]
    for key in path or ["file"]:
        batch, samples = batch[key], [sample[key] for sample in samples]
    assert all(np.array_equal(*pair) for pair in zip(batch, samples, strict=True))
    return batch[np.argsort(order)]


def same(first, second):
    np.testing.assert_array_equal(first, second, strict=True)
