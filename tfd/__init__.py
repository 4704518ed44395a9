"""Read any record of a TFRecord or tar dataset by key or position, without TensorFlow."""

from tfd._version import __version__
from tfd.combine import concat, join, mix
from tfd.conversion import convert
from tfd.dataset import Dataset
from tfd.errors import CorruptDataError, DataWarning, Error, InputError, SchemaError, StaleIndexError
from tfd.example.encoding import dict_to_example, make_bytes_feature, make_float_feature, make_int_feature
from tfd.example.parsing import (
    parse_example,
    parse_sequence_example,
    parse_single_example,
    parse_single_sequence_example,
)
from tfd.example.ragged import Ragged
from tfd.example.specs import FixedLenFeature, FixedLenSequenceFeature, RaggedFeature, VarLenFeature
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
]
