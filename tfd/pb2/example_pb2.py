"""`Example` and `SequenceExample`."""

from tfd.pb2 import feature_pb2
from tfd.pb2._schema import define, field, message

define(
    globals(),
    "tfd/pb2/example.proto",
    [
        message("Example", field("Features", "features", 1)),
        message(
            "SequenceExample", field("Features", "context", 1), field("FeatureLists", "feature_lists", 2)
        ),
    ],
    imports=[feature_pb2.DESCRIPTOR.name],
)
