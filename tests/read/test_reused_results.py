"""A function may fill the same dict or buffer at each call."""

import numpy as np
import pytest

import tfd


@pytest.fixture
def ds(tmp_path):
    with tfd.TFRecordWriter(path := tmp_path / "a.tfrecord") as writer:
        writer.write_batch({"n": np.arange(8)})
    return tfd.Dataset(path, {"n": tfd.FixedLenFeature([1], "int64")})


@pytest.mark.parametrize("form", ["dict", "array", "view", "input", "tuple", "list"])
@pytest.mark.parametrize("method", ["map", "random_map", "transform"])
def test_a_reused_result_is_not_overwritten(ds, form, method):
    out, buffer, items = {}, np.zeros(1, int), [0]

    def function(sample, rng=None):
        out["n"] = buffer[0] = items[0] = sample["n"].item()
        if form == "input":
            sample["n"] = buffer
            return sample
        if form == "view":
            return {"n": buffer[:1]}
        return {"dict": out, "array": {"n": buffer}, "tuple": (buffer, 1), "list": {"n": items}}[form]

    field = 0 if form == "tuple" else "n"
    if method == "transform":
        found = [b[field] for b in list(tfd.Loader(ds, 1, shuffle=False, threads=0, transform=function))]
    else:
        found = getattr(ds, method)(function).get_batch(range(8))[field].tolist()
    assert np.ravel(found).tolist() == list(range(8))


def test_what_a_function_does_not_keep_is_not_copied(ds):
    addresses = []

    def function(sample):
        result = {"given": sample["n"], "part": sample["n"][:1], "new": np.zeros(4).reshape(2, 2)}
        addresses.extend(array.ctypes.data for array in result.values())
        return result

    samples = list(ds.map(function))
    assert [array.ctypes.data for sample in samples for array in sample.values()] == addresses
