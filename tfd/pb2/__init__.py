"""The `Example` family of protobuf messages, with the same wire format as TensorFlow's."""

from tfd.pb2.example_pb2 import Example, SequenceExample
from tfd.pb2.feature_pb2 import BytesList, Feature, FeatureList, FeatureLists, Features, FloatList, Int64List

__all__ = [
    "BytesList",
    "Example",
    "Feature",
    "FeatureList",
    "FeatureLists",
    "Features",
    "FloatList",
    "Int64List",
    "SequenceExample",
]
