"""What needs no TensorFlow to check. tests/peers/test_parse_tensorflow.py compares the rest."""

import numpy as np
import pytest

import tfd
from tfd.pb2._tensor import TensorProto


def proto(dtype, shape, **fields):
    dims = [{"size": size} for size in shape]
    return TensorProto(dtype=dtype, tensor_shape={"dim": dims}, **fields).SerializeToString()


def test_round_trip():
    array = np.arange(6, dtype=">i2").reshape(2, 3).T
    parsed = tfd.io.parse_tensor(memoryview(tfd.io.serialize_tensor(array)), "int16")
    assert parsed.tolist() == array.tolist() and parsed.flags.writeable
    assert tfd.io.parse_tensor(tfd.io.serialize_tensor(b"a\0"), tfd.string) == b"a\0"
    with pytest.raises(tfd.SchemaError, match="holds int16, not float32"):
        tfd.io.parse_tensor(tfd.io.serialize_tensor(array), tfd.float32)


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"\xff",
        proto(21, []),
        proto(1, [-1]),
        proto(1, [1] * 65),
        proto(1, [2**40]),
        proto(7, [2**62, 2**62], string_val=[b"a"]),
        proto(1, [0, 2**62, 2**62]),
        proto(1, [2], tensor_content=bytes(7)),
        proto(7, [2**50], tensor_content=bytes(7)),
        proto(7, [1], tensor_content=b"\x02a"),
        proto(7, [1], tensor_content=b"\xff" * 99),
    ],
    ids=lambda data: data[:16].hex(),
)
def test_invalid_tensors_are_refused(data):
    with pytest.raises(tfd.SchemaError):
        tfd.io.parse_tensor(data)


@pytest.mark.parametrize("value", [[2**63, -1], None, [[1], [1, 2]], [1, "a"], np.zeros(1, "M8[s]"), 2**70])
def test_what_is_no_tensor_is_refused(value):
    with pytest.raises(tfd.SchemaError):
        tfd.io.serialize_tensor(value)


@pytest.mark.parametrize("value", [b"abc", [b"ab", b"abcd"]])
def test_raw_bytes_must_fit(value):
    with pytest.raises(tfd.SchemaError, match="a multiple of 2 bytes"):
        tfd.io.decode_raw(value, np.int16)


def test_a_bool_other_than_0_or_1_is_refused_as_in_tensorflow():
    with pytest.raises(tfd.SchemaError, match="neither 0 nor 1"):
        tfd.io.parse_tensor(tfd.io.serialize_tensor([True] * 3)[:-2] + b"\2\1")
