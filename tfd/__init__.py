"""Read any record of a TFRecord or tar dataset by key or position, without TensorFlow."""

from tfd._version import __version__
from tfd.conversion import convert
from tfd.dataset import Dataset
from tfd.errors import CorruptDataError, DataWarning, Error, InputError, SchemaError, StaleIndexError
from tfd.random_access import TFRecordRandomAccess
from tfd.scan import read_records
from tfd.tar_random_access import TarRandomAccess
from tfd.writer import TFRecordWriter

__all__ = [
    "CorruptDataError",
    "DataWarning",
    "Dataset",
    "Error",
    "InputError",
    "SchemaError",
    "StaleIndexError",
    "TFRecordRandomAccess",
    "TFRecordWriter",
    "TarRandomAccess",
    "__version__",
    "convert",
    "read_records",
]
