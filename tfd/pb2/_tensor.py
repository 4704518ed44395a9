"""The fields of TensorFlow's `TensorProto` that describe an array."""

from typing import Any

from tfd.pb2._schema import define, field, message

TensorProto: Any

_VALUES = [
    ("float", "float_val", 5),
    ("double", "double_val", 6),
    ("int32", "int_val", 7),
    ("bytes", "string_val", 8),
    ("float", "scomplex_val", 9),
    ("int64", "int64_val", 10),
    ("bool", "bool_val", 11),
    ("double", "dcomplex_val", 12),
    ("int32", "half_val", 13),
    ("uint32", "uint32_val", 16),
    ("uint64", "uint64_val", 17),
]

define(
    globals(),
    "tfd/pb2/tensor.proto",
    [
        message("TensorDim", field("int64", "size", 1)),
        message("TensorShape", field("TensorDim", "dim", 2, repeated=True), field("bool", "unknown_rank", 3)),
        message(
            "TensorProto",
            field("int32", "dtype", 1),
            field("TensorShape", "tensor_shape", 2),
            field("bytes", "tensor_content", 4),
            *(field(*each, repeated=True) for each in _VALUES),
        ),
    ],
)
