"""`Feature`, its three kinds of list, and the messages that collect features."""

from tfd.pb2._schema import define, field, map_message, message

define(
    globals(),
    "tfd/pb2/feature.proto",
    [
        message("BytesList", field("bytes", "value", 1, repeated=True)),
        message("FloatList", field("float", "value", 1, repeated=True)),
        message("Int64List", field("int64", "value", 1, repeated=True)),
        message(
            "Feature",
            field("BytesList", "bytes_list", 1),
            field("FloatList", "float_list", 2),
            field("Int64List", "int64_list", 3),
            oneof="kind",
        ),
        map_message("Features", "Feature", "feature"),
        message("FeatureList", field("Feature", "feature", 1, repeated=True)),
        map_message("FeatureLists", "FeatureList", "feature_list"),
    ],
)
