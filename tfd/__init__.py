"""Read any record of a TFRecord or tar dataset by key or position, without TensorFlow."""

import typing as _typing

from tfd import _core as _core  # A missing extension fails here, not at some later use.
from tfd._util.imports import import_late as _import_late
from tfd._version import __version__
from tfd.errors import CorruptDataError, DataWarning, Error, InputError, SchemaError, StaleIndexError

if _typing.TYPE_CHECKING:
    from tfd import io as io
    from tfd import train as train
    from tfd._diff.comparing import Diff, diff
    from tfd._features.encoding import (
        dict_to_example,
        make_bytes_feature,
        make_float_feature,
        make_int_feature,
    )
    from tfd._features.parsing import (
        parse_example,
        parse_sequence_example,
        parse_single_example,
        parse_single_sequence_example,
    )
    from tfd._features.ragged import Ragged
    from tfd._features.sparse import Sparse
    from tfd._features.specs import (
        FixedLenFeature,
        FixedLenSequenceFeature,
        RaggedFeature,
        RawFeature,
        SparseFeature,
        TensorFeature,
        VarLenFeature,
        float32,
        int64,
        string,
    )
    from tfd._order.budget import Budget
    from tfd._pack import pack
    from tfd._prebuild import Prebuilt, prebuild
    from tfd._read.scan.base import Scan
    from tfd._read.scan.planning import Shard
    from tfd._read.scan.records import RecordIterator, read_records
    from tfd._read.scan.tfrecords import TFRecordScan, infer_features, read_tfrecords
    from tfd._stats import stats
    from tfd._storage.damage import Skipped
    from tfd._tfds.choosing import SkipDecoding
    from tfd._tfds.dataset import TFDSDataset
    from tfd._tfds.scan import TFDSScan, read_tfds
    from tfd._tfds.video import VideoFrameSequence
    from tfd._tools.convert import Converted, convert
    from tfd._tools.repair import repair
    from tfd._tools.report import Problem, Report
    from tfd._tools.verify import verify
    from tfd.combine import concat, join, mix
    from tfd.dataset import Dataset
    from tfd.loader import Loader
    from tfd.random_access import TFRecordRandomAccess
    from tfd.sampler import Sampler
    from tfd.tar_random_access import TarRandomAccess
    from tfd.writer import ShardedWriter, TFRecordWriter

__all__ = [
    "Budget",
    "Converted",
    "CorruptDataError",
    "DataWarning",
    "Dataset",
    "Diff",
    "Error",
    "FixedLenFeature",
    "FixedLenSequenceFeature",
    "InputError",
    "Loader",
    "Prebuilt",
    "Problem",
    "Ragged",
    "RaggedFeature",
    "RawFeature",
    "RecordIterator",
    "Report",
    "Sampler",
    "Scan",
    "SchemaError",
    "Shard",
    "ShardedWriter",
    "SkipDecoding",
    "Skipped",
    "Sparse",
    "SparseFeature",
    "StaleIndexError",
    "TFDSDataset",
    "TFDSScan",
    "TFRecordRandomAccess",
    "TFRecordScan",
    "TFRecordWriter",
    "TarRandomAccess",
    "TensorFeature",
    "VarLenFeature",
    "VideoFrameSequence",
    "__version__",
    "concat",
    "convert",
    "dict_to_example",
    "diff",
    "float32",
    "infer_features",
    "int64",
    "join",
    "make_bytes_feature",
    "make_float_feature",
    "make_int_feature",
    "mix",
    "pack",
    "parse_example",
    "parse_sequence_example",
    "parse_single_example",
    "parse_single_sequence_example",
    "prebuild",
    "read_records",
    "read_tfds",
    "read_tfrecords",
    "repair",
    "stats",
    "string",
    "verify",
]

# Each name's module is imported on first use, so that a program pays only for the parts that it needs.
_MODULES = {
    "_features.encoding": "dict_to_example make_bytes_feature make_float_feature make_int_feature",
    "_features.parsing": (
        "parse_example parse_sequence_example parse_single_example parse_single_sequence_example"
    ),
    "_features.ragged": "Ragged",
    "_features.specs": (
        "FixedLenFeature FixedLenSequenceFeature RaggedFeature RawFeature SparseFeature TensorFeature "
        "VarLenFeature float32 int64 string"
    ),
    "_features.sparse": "Sparse",
    "_prebuild": "Prebuilt prebuild",
    "_pack": "pack",
    "_read.scan.base": "Scan",
    "_read.scan.planning": "Shard",
    "_read.scan.records": "RecordIterator read_records",
    "_read.scan.tfrecords": "TFRecordScan infer_features read_tfrecords",
    "_stats": "stats",
    "_storage.damage": "Skipped",
    "_tfds.choosing": "SkipDecoding",
    "_order.budget": "Budget",
    "_tfds.dataset": "TFDSDataset",
    "_tfds.scan": "TFDSScan read_tfds",
    "_tfds.video": "VideoFrameSequence",
    "_tools.convert": "Converted convert",
    "_diff.comparing": "Diff diff",
    "_tools.repair": "repair",
    "_tools.report": "Problem Report",
    "_tools.verify": "verify",
    "combine": "concat join mix",
    "dataset": "Dataset",
    "loader": "Loader",
    "random_access": "TFRecordRandomAccess",
    "sampler": "Sampler",
    "tar_random_access": "TarRandomAccess",
    "writer": "ShardedWriter TFRecordWriter",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}
_PUBLIC_MODULES = (
    "audio",
    "image",
    "io",
    "pb2",
    "random_access",
    "tar_converter",
    "tar_random_access",
    "train",
    "video",
    "wds",
    "writer",
)

if not _typing.TYPE_CHECKING:

    def __getattr__(name):
        if name in (*_PUBLIC_MODULES, "jax", "torch"):  # Not listed, so no tool imports them by accident.
            return _import_late(f"tfd.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'tfd' has no attribute {name!r}")
        globals()[name] = getattr(_import_late(f"tfd.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *__all__, *_PUBLIC_MODULES})
