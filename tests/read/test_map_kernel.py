"""The kernel's part in a map, against NumPy and plain Python."""

import copy
import itertools
import pickle

import numpy as np
import pytest

import tfd
from tfd import SchemaError, _core
from tfd._features.collate import collate
from tfd._read.views.mapping import _generator_types


def generators(draw, key, position):
    generator, bits, seed = _generator_types()
    return generator(bits(seed(draw, key, position))), np.random.default_rng(
        draw << 128 | key << 64 | position
    )


def test_a_samples_generator_is_the_one_that_numpy_seeds():
    edges = [0, 1, 2**32 - 1, 2**32, 0x9E3779B97F4A7C15, 2**64 - 1]
    for numbers in itertools.product(edges, repeat=3):
        ours, theirs = generators(*numbers)
        assert ours.bit_generator.state == theirs.bit_generator.state


@pytest.mark.skipif(not hasattr(np.random.Generator, "spawn"), reason="needs NumPy 1.25")
def test_a_samples_generator_spawns_and_pickles_as_numpys_does():
    def uses(rng):
        seed, children = rng.bit_generator.seed_seq, [*rng.spawn(2), *rng.spawn(1)]
        copies = [pickle.loads(pickle.dumps(rng)), copy.deepcopy(rng)]
        words = [seed.generate_state(n, kind).tolist() for n in (3, 4) for kind in (np.uint32, np.uint64)]
        return [each.random() for each in children + copies], words, seed.entropy, seed.n_children_spawned

    ours, theirs = generators(3, 2**63 + 5, 7)
    assert uses(ours) == uses(theirs)


def test_dicts_and_lists():
    samples = [{"a": 1, "b": 2}, {"b": 4, "a": 3}]
    assert _core.lists_of(samples) == {"a": [1, 3], "b": [2, 4]}
    assert _core.dicts_of(_core.lists_of(samples), 2) == samples
    for other in ({"a": 1}, {"a": 1, "c": 2}, {"a": 1, "b": 2, "c": 3}, (1, 2)):
        assert _core.lists_of([*samples, other]) is _core.lists_of([other, *samples]) is None
    with pytest.raises(ValueError, match="has 1 rows, not 2"):
        _core.dicts_of({"a": [1]}, 2)


def test_arrays_of_different_types_are_still_checked():
    with pytest.raises(SchemaError, match="would round"):
        collate([np.zeros(1), np.array([2**53 + 1])], {})


def test_a_map_may_give_numbers_and_arrays_of_no_axes(tmp_path):
    with tfd.TFRecordWriter(path := tmp_path / "a.tfrecord") as writer:
        writer.write_batch({"n": [0, 1]})
    ds = tfd.Dataset(path).map(lambda sample: [np.array(5), 7][sample["n"].item()])
    np.testing.assert_array_equal(ds.get_batch([0, 1]), [5, 7], strict=True)
