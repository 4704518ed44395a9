"""The peers at their best settings, each over a cached index or a cached copy in its own format."""

import array
import hashlib
import importlib
import sys
from pathlib import Path
from typing import Any

from benchmarks import ROOT
from benchmarks.harness import page_cache
from benchmarks.harness.archives import Archives
from benchmarks.harness.cache import cached
from benchmarks.harness.datasets import Shards, key
from benchmarks.harness.processes import silenced
from tfd.pb2 import Example

# tfd-utils has a folder of its own, since it pins protobuf and installs another `tfd` command. So have
# LitData and Lhotse, which would bring in packages that they do not need here, and decord. DALI and
# turboloader share one.
sys.path += [
    str(ROOT / ".peers" / name) for name in ("tfd-utils", "litdata", "lhotse", "decord", "image-loaders")
]

# Name in the tables -> constructor arguments.
TFD_UTILS_MODES: dict[str, dict[str, bool]] = {
    "tfd-utils": {"use_pread": False},
    "tfd-utils, `use_pread`": {"use_pread": True},
}


def load(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise RuntimeError(f"the peer {module} cannot be imported ({error}): run `make bench`") from error


def tfd_utils_index(data: Shards | Archives) -> Path:
    # Its index holds absolute paths, so a data folder that has moved needs another.
    place = hashlib.sha256(bytes(data.folder)).hexdigest()[:8]
    return cached(data.folder / f"tfd-utils-{place}.pickle", lambda path: open_tfd_utils(data, path).close())


def open_tfd_utils(data: Shards | Archives, index_file: Path | None = None, **options: Any) -> Any:
    """A reader with its index in memory, built first if `index_file` does not exist."""
    index_file = index_file or tfd_utils_index(data)
    module = load("tfd_utils")
    reader_class = module.TarRandomAccess if isinstance(data, Archives) else module.TFRecordRandomAccess
    with silenced():
        reader = reader_class(data.files, index_file=index_file, **options)
        len(reader)  # the index is loaded on first use
    return reader


def open_itar(data: Archives, buffered: bool) -> Any:
    """A mapping from member names to file objects, with its index in memory."""
    index = load("itar.index")
    path = cached(data.folder / "index.itar", lambda path: index.create(path, data.files, progress_bar=False))
    return index.open(path, data.files, buffered_file_reader=buffered)


def open_lmdb(data: Shards, floats: str | None = None) -> Any:
    """A read transaction, to keep for all lookups, on a tightly packed database that takes no locks.

    Its values are the records, or only the raw values of the feature `floats`.
    """
    lmdb = load("lmdb")

    def write(path: Path) -> None:
        room = 4 * sum(shard.stat().st_size for shard in data.paths) + (1 << 24)
        environment = lmdb.open(str(path), map_size=room, subdir=False, lock=False)
        with environment, environment.begin(write=True) as transaction:
            for position, record in enumerate(data.records()):
                if floats:
                    values = Example.FromString(record).features.feature[floats].float_list.value
                    record = array.array("f", values).tobytes()
                transaction.put(key(position).encode(), record, append=True)

    path = cached(data.folder / f"{floats or 'copy'}.lmdb", write)
    page_cache.warm([path])
    return lmdb.open(str(path), subdir=False, readonly=True, lock=False).begin()


def open_bagz(data: Shards) -> Any:
    """One uncompressed file, with its offsets in memory."""
    bagz = load("bagz")

    def write(path: Path) -> None:
        with bagz.Writer(str(path), bagz.Writer.Options(compression=bagz.CompressionNone())) as writer:
            for record in data.records():
                writer.write(record)

    path = cached(data.folder / "copy.bagz", write)
    page_cache.warm([path])
    options = bagz.Reader.Options(
        compression=bagz.CompressionNone(), limits_storage=bagz.LimitsStorage.IN_MEMORY
    )
    return bagz.Reader(str(path), options)


def array_record_copy(data: Shards) -> Path:
    """One uncompressed file with a record to a group, the layout for random access."""

    def write(path: Path) -> None:
        writer = _array_record().ArrayRecordWriter(str(path), "group_size:1,uncompressed")
        for record in data.records():
            writer.write(record)
        writer.close()

    return cached(data.folder / "copy.array_record", write)


def open_array_record(data: Shards) -> Any:
    """A reader without read-ahead, threads or file buffer."""
    path = array_record_copy(data)
    page_cache.warm([path])
    return _array_record().ArrayRecordReader(
        str(path), "readahead_buffer_size:0,max_parallelism:0", file_reader_buffer_size=0
    )


def _array_record() -> Any:
    return load("array_record.python.array_record_module")
