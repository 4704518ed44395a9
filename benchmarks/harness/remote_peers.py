"""LitData and webdataset, reading shuffled batches from the benchmarks' server."""

import importlib.util
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

import tfd
from benchmarks.harness import peers
from benchmarks.harness.archives import Archives
from benchmarks.harness.cache import cached
from benchmarks.harness.datasets import Shards
from benchmarks.harness.server import Endpoint

_SHUFFLE_BUFFER = 1000  # samples in each of webdataset's workers


def has_litdata() -> bool:
    return importlib.util.find_spec("litdata") is not None


def download_folder(size: int) -> tempfile.TemporaryDirectory[str]:
    """An empty folder for LitData's chunks: in memory if there is room, so that no disk slows it."""
    fits = os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 2 * size
    return tempfile.TemporaryDirectory(dir="/dev/shm" if fits else None)


def litdata_copy(data: Shards) -> Path:
    """The same records in LitData's format: uncompressed chunks of the 64 MB that it recommends."""

    def write(folder: Path) -> None:
        folder.mkdir()
        cache = peers.load("litdata.streaming").Cache(str(folder), chunk_bytes="64MB")
        position = 0
        for batch in tfd.read_tfrecords(data.files, features=data.tfd_spec(), file_path_column=None):
            columns = [column if column.ndim > 1 else column.tolist() for column in batch.values()]
            for values in zip(*columns, strict=True):
                cache[position] = dict(zip(batch, values, strict=True))
                position += 1
        cache.done()
        cache.merge()

    return cached(data.folder / "litdata", write)


def litdata_batches(
    endpoint: Endpoint, data: Shards, size: int, workers: int, scratch: Path
) -> Iterable[Any]:
    """One shuffled epoch over S3. LitData reads only from files, so it downloads its chunks to `scratch`."""
    # Its fastest transport, obstore, wants TLS, and LitData has no argument to say otherwise.
    peers.load("litdata.streaming.downloader")._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
    if endpoint.authority:
        os.environ["SSL_CERT_FILE"] = str(endpoint.authority)  # For obstore.
    _ignore_worker_warning()
    litdata, options = peers.load("litdata"), endpoint.storage_options("s3")
    dataset = litdata.StreamingDataset(
        endpoint.url(litdata_copy(data), "s3"),
        cache_dir=str(scratch),
        shuffle=True,
        storage_options={
            "endpoint_url": options["endpoint_url"],
            "aws_access_key_id": options["key"],
            "aws_secret_access_key": options["secret"],
            **options["client_kwargs"],
        },
    )
    loader: Iterable[Any] = litdata.StreamingDataLoader(
        dataset, batch_size=size, num_workers=workers, collate_fn=_litdata_columns
    )
    return loader


def _litdata_columns(samples: list[dict[str, Any]]) -> dict[str, Any]:
    """Collate. PyTorch's default is several times slower: it makes a tensor of each byte of a memoryview."""
    columns = {name: [sample[name] for sample in samples] for name in samples[0]}
    return {
        name: list(map(bytes, values)) if isinstance(values[0], (bytes, memoryview)) else np.array(values)
        for name, values in columns.items()
    }


def webdataset_batches(
    endpoint: Endpoint, data: Archives, size: int, workers: int, scratch: Path
) -> Iterable[Any]:
    """One epoch of shuffled shards and a shuffle buffer, over HTTP. Nothing is decoded or cached."""
    _ignore_worker_warning()
    urls = [endpoint.url(path) for path in data.paths]
    samples = peers.load("webdataset").WebDataset(urls, shardshuffle=len(urls)).shuffle(_SHUFFLE_BUFFER)
    batches: Iterable[Any] = samples.batched(size, collation_fn=_webdataset_columns)
    if workers:
        batches = peers.load("torch.utils.data").DataLoader(
            batches, batch_size=None, num_workers=workers, collate_fn=dict, multiprocessing_context="fork"
        )
    return batches


def _webdataset_columns(samples: list[dict[str, Any]]) -> dict[str, list[Any]]:
    return {name: [sample[name] for sample in samples] for name in ("__key__", "jpg", "cls")}


def _ignore_worker_warning() -> None:
    warnings.filterwarnings("ignore", "This DataLoader will create")
