"""The pipeline API of the `webdataset` package: `import tfd.wds as wds`."""

from tfd.wds._asynchronous import AsyncWebDataset
from tfd.wds._base import PipelineStage
from tfd.wds._batching import default_collation_fn
from tfd.wds._codecs import numpy_dumps, torch_dumps, torch_loads
from tfd.wds._dataset import WebDataset
from tfd.wds._decoding import (
    Continue,
    Decoder,
    DecodingError,
    basichandlers,
    gzfilter,
    handle_extension,
    imagehandler,
)
from tfd.wds._loader import WebLoader
from tfd.wds._multisource import MultiShardSample, shardspec
from tfd.wds._opening import gopen, gopen_schemes
from tfd.wds._reading import tarfile_samples
from tfd.wds._transforms import getfirst, transform_with
from tfd.wds._writing import ShardWriter, TarWriter
from tfd.wds.filters import (
    associate,
    batched,
    decode,
    detshuffle,
    listed,
    map,
    map_dict,
    map_tuple,
    pipelinefilter,
    rename,
    rsample,
    select,
    shuffle,
    slice,
    tarfile_to_samples,
    to_tuple,
    unbatched,
    unlisted,
)
from tfd.wds.handlers import (
    ignore_and_continue,
    ignore_and_stop,
    reraise_exception,
    warn_and_continue,
    warn_and_stop,
)
from tfd.wds.mix import RandomMix, RoundRobin
from tfd.wds.pipeline import DataPipeline, FluidInterface, FluidWrapper, repeatedly, with_epoch, with_length
from tfd.wds.shardlists import (
    ResampledShards,
    SimpleShardList,
    non_empty,
    resampled,
    single_node_only,
    split_by_node,
    split_by_worker,
)

__all__ = [
    "AsyncWebDataset",
    "Continue",
    "DataPipeline",
    "Decoder",
    "DecodingError",
    "FluidInterface",
    "FluidWrapper",
    "MultiShardSample",
    "PipelineStage",
    "RandomMix",
    "ResampledShards",
    "RoundRobin",
    "ShardWriter",
    "SimpleShardList",
    "TarWriter",
    "WebDataset",
    "WebLoader",
    "associate",
    "basichandlers",
    "batched",
    "decode",
    "default_collation_fn",
    "detshuffle",
    "getfirst",
    "gopen",
    "gopen_schemes",
    "gzfilter",
    "handle_extension",
    "ignore_and_continue",
    "ignore_and_stop",
    "imagehandler",
    "listed",
    "map",
    "map_dict",
    "map_tuple",
    "non_empty",
    "numpy_dumps",
    "pipelinefilter",
    "rename",
    "repeatedly",
    "reraise_exception",
    "resampled",
    "rsample",
    "select",
    "shardspec",
    "shuffle",
    "single_node_only",
    "slice",
    "split_by_node",
    "split_by_worker",
    "tarfile_samples",
    "tarfile_to_samples",
    "to_tuple",
    "torch_dumps",
    "torch_loads",
    "transform_with",
    "unbatched",
    "unlisted",
    "warn_and_continue",
    "warn_and_stop",
    "with_epoch",
    "with_length",
]
