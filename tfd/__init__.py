"""Read any record of a TFRecord or tar dataset by key or position, without TensorFlow."""

import typing as _typing

from tfd import _core as _core  # A missing extension fails here, not at some later use.
from tfd._version import __version__
from tfd.errors import CorruptDataError, DataWarning, Error, InputError, SchemaError, StaleIndexError
from tfd.storage.extras import import_late as _import_late

if _typing.TYPE_CHECKING:
    from tfd.combine import concat, join, mix
    from tfd.conversion import convert
    from tfd.dataset import Dataset
    from tfd.example.encoding import dict_to_example, make_bytes_feature, make_float_feature, make_int_feature
    from tfd.example.parsing import (
        parse_example,
        parse_sequence_example,
        parse_single_example,
        parse_single_sequence_example,
    )
    from tfd.example.ragged import Ragged
    from tfd.example.specs import FixedLenFeature, FixedLenSequenceFeature, RaggedFeature, VarLenFeature
    from tfd.integrity.salvage import repair
    from tfd.integrity.verification import verify
    from tfd.loader import Loader
    from tfd.random_access import TFRecordRandomAccess
    from tfd.sampler import Sampler
    from tfd.scan.records import read_records
    from tfd.scan.tfrecords import infer_features, read_tfrecords
    from tfd.tar_random_access import TarRandomAccess
    from tfd.tfds.choosing import SkipDecoding
    from tfd.tfds.dataset import TFDSDataset
    from tfd.tfds.scan import read_tfds
    from tfd.tfds.video import VideoFrameSequence
    from tfd.writer import ShardedWriter, TFRecordWriter

__all__ = [
    "CorruptDataError",
    "DataWarning",
    "Dataset",
    "Error",
    "FixedLenFeature",
    "FixedLenSequenceFeature",
    "InputError",
    "Loader",
    "Ragged",
    "RaggedFeature",
    "Sampler",
    "SchemaError",
    "ShardedWriter",
    "SkipDecoding",
    "StaleIndexError",
    "TFDSDataset",
    "TFRecordRandomAccess",
    "TFRecordWriter",
    "TarRandomAccess",
    "VarLenFeature",
    "VideoFrameSequence",
    "__version__",
    "concat",
    "convert",
    "dict_to_example",
    "infer_features",
    "join",
    "make_bytes_feature",
    "make_float_feature",
    "make_int_feature",
    "mix",
    "parse_example",
    "parse_sequence_example",
    "parse_single_example",
    "parse_single_sequence_example",
    "read_records",
    "read_tfds",
    "read_tfrecords",
    "repair",
    "verify",
]

# Each name's module is imported on first use, so that a program pays only for the parts that it needs.
_MODULES = {
    "combine": "concat join mix",
    "conversion": "convert",
    "dataset": "Dataset",
    "example.encoding": "dict_to_example make_bytes_feature make_float_feature make_int_feature",
    "example.parsing": (
        "parse_example parse_sequence_example parse_single_example parse_single_sequence_example"
    ),
    "example.ragged": "Ragged",
    "example.specs": "FixedLenFeature FixedLenSequenceFeature RaggedFeature VarLenFeature",
    "integrity.salvage": "repair",
    "integrity.verification": "verify",
    "loader": "Loader",
    "random_access": "TFRecordRandomAccess",
    "sampler": "Sampler",
    "scan.records": "read_records",
    "scan.tfrecords": "infer_features read_tfrecords",
    "tar_random_access": "TarRandomAccess",
    "tfds.choosing": "SkipDecoding",
    "tfds.dataset": "TFDSDataset",
    "tfds.scan": "read_tfds",
    "tfds.video": "VideoFrameSequence",
    "writer": "ShardedWriter TFRecordWriter",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}
_PUBLIC_MODULES = ("pb2", "random_access", "tar_converter", "tar_random_access", "wds", "writer")

if not _typing.TYPE_CHECKING:

    def __getattr__(name):
        if name in _PUBLIC_MODULES:
            return _import_late(f"tfd.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'tfd' has no attribute {name!r}")
        globals()[name] = getattr(_import_late(f"tfd.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *__all__, *_PUBLIC_MODULES})
