"""Read any record of a TFRecord or tar dataset by key or position, without TensorFlow."""

from tfd._version import __version__
from tfd.conversion import convert
from tfd.dataset import Dataset
from tfd.errors import CorruptDataError, DataWarning, Error, InputError, SchemaError, StaleIndexError
from tfd.example.parsing import (
    parse_example,
    parse_sequence_example,
    parse_single_example,
    parse_single_sequence_example,
)
from tfd.example.ragged import Ragged
from tfd.example.specs import FixedLenFeature, FixedLenSequenceFeature, RaggedFeature, VarLenFeature
from tfd.random_access import TFRecordRandomAccess
from tfd.scan.records import read_records
from tfd.scan.tfrecords import infer_features, read_tfrecords
from tfd.tar_random_access import TarRandomAccess
from tfd.writer import TFRecordWriter

__all__ = [
    "CorruptDataError",
    "DataWarning",
    "Dataset",
    "Error",
    "FixedLenFeature",
    "FixedLenSequenceFeature",
    "InputError",
    "Ragged",
    "RaggedFeature",
    "SchemaError",
    "StaleIndexError",
    "TFRecordRandomAccess",
    "TFRecordWriter",
    "TarRandomAccess",
    "VarLenFeature",
    "__version__",
    "convert",
    "infer_features",
    "parse_example",
    "parse_sequence_example",
    "parse_single_example",
    "parse_single_sequence_example",
    "read_records",
    "read_tfrecords",
]
