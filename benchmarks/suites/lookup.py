"""Single records of TFRecord files, by key and by position; the index; the writer."""

import filecmp
import shutil
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import datasets, page_cache, peers
from benchmarks.harness.datasets import Shards, key
from benchmarks.harness.processes import in_forked_process, in_fresh_process, private_memory
from benchmarks.harness.rows import Row
from benchmarks.harness.suite import Context, Suite, check_same
from benchmarks.harness.timing import Latency, Lookup, alternate, check_lookups, compare_lookups, stopwatch
from tfd import Dataset, TFRecordRandomAccess, TFRecordWriter, concat

suite = Suite(
    ["numpy", "protobuf", "tfd-utils", "lmdb", "bagz", "array_record", "tensorflow", "tensorflow-cpu"]
)

SMALL_CALLS, IMAGE_CALLS = 3_000, 200  # in one round of warm lookups
BATCH = 8


@suite.measure
def feature_small(context: Context) -> Iterator[Row]:
    """One feature of a small record, by key."""
    yield from _feature_rows(datasets.small(context), "data", context.scaled(SMALL_CALLS), min_ratio=10)


@suite.measure
def raw_small(context: Context) -> Iterator[Row]:
    """The bytes of a small record, by key."""
    data = _warm(datasets.small(context))
    sides = {
        "tfd": Lookup(_open(data).get_raw, key),
        "LMDB": Lookup(peers.open_lmdb(data).get, lambda position: key(position).encode()),
    }
    times = compare_lookups(sides, data.count, context.scaled(SMALL_CALLS))
    yield from _latency_rows("`get_raw`, small", times, "LMDB", min_ratio=1.5)


@suite.measure
def position_small(context: Context) -> Iterator[Row]:
    """The bytes of a small record, by position."""
    data = _warm(datasets.small(context))
    sides = {
        "tfd": Lookup(Dataset(data.files, index_file=data.tfd_index()).raw),
        "bagz": Lookup(peers.open_bagz(data).__getitem__),
        "ArrayRecord": Lookup(peers.open_array_record(data).read, lambda p: [p], unwrap=itemgetter(0)),
    }
    times = compare_lookups(sides, data.count, context.scaled(SMALL_CALLS))
    for peer in ("bagz", "ArrayRecord"):
        yield Row("`Dataset.raw`, small", "s", times["tfd"].mean, peer, times[peer].mean)


@suite.measure
def numpy_small(context: Context) -> Iterator[Row]:
    """The lookups of a training loop, against `get_feature`."""
    data = _warm(datasets.small(context))
    reader, ds, spec, calls = _open(data), data.tfd_dataset(), data.tfd_spec(), context.scaled(SMALL_CALLS)
    half, vectors = data.count // 2, peers.open_lmdb(data, "vec")
    parts = concat([ds[:half], ds.select(np.arange(half, data.count))])

    def batch_at(position: int) -> list[int]:
        return [(position + step * 104_729) % data.count for step in range(BATCH)]

    def lmdb_array(name: bytes) -> Any:
        return np.frombuffer(vectors.get(name), np.float32)

    def of_sample(sample: Any) -> bytes:
        return bytes(sample["vec"].ravel()[:16])

    sides = {
        "get_feature": Lookup(reader.get_feature, key, "data"),
        "`ds[i]`, four features": Lookup(ds.__getitem__, unwrap=of_sample),
        "the same through a slice, `select` and `concat`": Lookup(parts.__getitem__, unwrap=of_sample),
        "`get_array`, 16 floats": Lookup(reader.get_array, key, "vec", bytes),
        "LMDB": Lookup(lmdb_array, lambda position: key(position).encode(), unwrap=bytes),
        "keys": Lookup(reader.get_batch, lambda at: list(map(key, batch_at(at))), spec, of_sample),
        "positions": Lookup(ds.get_batch, batch_at, unwrap=of_sample),
        "parts": Lookup(parts.get_batch, batch_at, unwrap=of_sample),
    }
    check_lookups(dict(list(sides.items())[1:]), range(0, data.count, max(1, data.count // 1000)))
    times = {name: time.mean for name, time in compare_lookups(sides, data.count, calls, check=False).items()}
    base = "`get_feature`", times["get_feature"]
    for label, most in zip(list(sides)[1:4], (4, 4, 1.7), strict=True):
        yield Row(label, "s", times[label], *base, max_factor=most)
    yield Row(label, "s", times[label], "LMDB and `np.frombuffer`", times["LMDB"], min_ratio=1)
    for name, label in (
        ("keys", "keys"),
        ("positions", "positions"),
        ("parts", "positions of that `concat`"),
    ):
        yield Row(
            f"`get_batch` of {BATCH} {label}, for each", "s", times[name] / BATCH, *base, max_factor=2.5
        )


@suite.measure
def index_pages(context: Context) -> Iterator[Row]:
    """An index that was read back from disk, as in all other measures, against one just built."""
    data = _warm(datasets.small(context))
    with context.scratch() as folder:
        built = TFRecordRandomAccess(data.files, index_file=folder / "built.index")
        sides = {"read": _open(data), "built": built}
        lookups = {name: Lookup(reader.get_feature, key, "data") for name, reader in sides.items()}
        times = compare_lookups(lookups, data.count, context.scaled(SMALL_CALLS))
    label = "`get_feature`, index read back from disk"
    yield Row(label, "s", times["read"].mean, "just built", times["built"].mean, max_factor=1.1)


@suite.measure
def refresh(context: Context) -> Iterator[Row]:
    """`refresh` with nothing changed, and with an eighth shard added."""
    data = _warm(datasets.small(context))

    def timed(call: Callable[[], Any]) -> float:
        with stopwatch() as watch:
            call()
        return watch.seconds

    with context.scratch() as folder:
        for path in data.paths[:-1]:
            (folder / f"{path.name[:10]}.tfrecord").hardlink_to(path)
        reader = TFRecordRandomAccess(folder)
        sides = {"refresh": reader.refresh, "open": partial(TFRecordRandomAccess, folder)}
        times = alternate({name: partial(timed, call) for name, call in sides.items()}, context.rounds(51))
        yield Row(
            "`refresh`, nothing changed", "s", times["refresh"], "an open", times["open"], max_factor=1.1
        )
        (folder / "part-new.tfrecord").hardlink_to(data.paths[-1])
        seconds = timed(reader.refresh)
        check_same("records after the refresh", data.count, len(reader))
        yield Row(
            "`refresh`, a shard added to 7", "s", seconds, "`rebuild_index`", timed(reader.rebuild_index)
        )


@suite.measure
def feature_image(context: Context) -> Iterator[Row]:
    """The 110 KB value of an image record, by key."""
    yield from _feature_rows(datasets.image(context), "image", context.scaled(IMAGE_CALLS), min_ratio=1.5)


@suite.measure
def label_image(context: Context) -> Iterator[Row]:
    """The label of an image record, without the CRC check that would read the image."""
    data = _warm(datasets.image(context))
    sides = {"tfd": Lookup(_open(data, verify=False).get_feature, key, "label")}
    sides |= _tfd_utils_sides(data, "label")
    times = compare_lookups(sides, data.count, context.scaled(IMAGE_CALLS))
    peer = _faster_mode({name: time.mean for name, time in times.items()})
    label = "label of an image record, `verify=False`"
    yield Row(label, "s", times["tfd"].mean, peer, times[peer].mean, min_ratio=30)


@suite.measure
def cold_small(context: Context) -> Iterator[Row]:
    """Single lookups in small records that are not in the page cache."""
    yield from _cold_rows(datasets.small(context), "data", context.scaled(1000, at_least=8))


@suite.measure
def cold_image(context: Context) -> Iterator[Row]:
    """Single lookups in image records that are not in the page cache."""
    yield from _cold_rows(datasets.image(context), "image", context.scaled(200, at_least=8))


@suite.measure
def build(context: Context) -> Iterator[Row]:
    """From no index to an open reader."""
    data = _warm(datasets.small(context))

    def theirs(multiprocessing: bool) -> float:
        return _time_build(
            context, data, lambda path: peers.open_tfd_utils(data, path, use_multiprocessing=multiprocessing)
        )

    peers.load("tfd_utils")
    modes = {"tfd-utils, all CPUs": partial(theirs, True), "tfd-utils, one process": partial(theirs, False)}
    ours = partial(_time_build, context, data, lambda path: TFRecordRandomAccess(data.files, index_file=path))
    ours()
    times = alternate({"tfd": ours, **modes}, context.rounds(5), warm_up=False, budget=2)
    peer = min(modes, key=times.__getitem__)
    yield Row(
        "index build, small", "s", times["tfd"], f"{peer}, with its 1 s sleep", times[peer], min_ratio=20
    )


@suite.measure
def open_index(context: Context) -> Iterator[Row]:
    """From a new process with its imports done to the first record, with the index present."""
    data, large = datasets.small(context), datasets.small(context, 10_000_000)
    page_cache.warm([*data.paths, *large.paths, peers.tfd_utils_index(data)])
    values: dict[int, bytes] = {}

    def side(shards: Shards, index: Path, library: str) -> float:
        seconds, value = in_fresh_process(_time_open, shards, index, library)
        check_same(f"{library}: the record is found", True, value is not None)
        check_same(f"{library}: first lookup", values.setdefault(shards.count, value), value)
        return seconds

    sides = {
        "tfd": partial(side, data, data.tfd_index(), "tfd"),
        "large": partial(side, large, large.tfd_index(), "tfd"),
        "tfd-utils": partial(side, data, peers.tfd_utils_index(data), "tfd-utils"),
    }
    times = alternate(sides, context.rounds(7), warm_up=False, budget=4)
    yield Row(
        "open and first lookup, small", "s", times["tfd"], "tfd-utils", times["tfd-utils"], min_ratio=300
    )
    label = f"the same at {large.count:,} records"
    yield Row(label, "s", times["large"], f"tfd at {data.count:,}", times["tfd"], max_factor=1.5)


@suite.measure
def fork_memory(context: Context) -> Iterator[Row]:
    """The private memory that a forked worker gains by reading every record."""
    data = _warm(datasets.small(context))
    peers.tfd_utils_index(data)
    ours, our_crc = in_fresh_process(_worker_gain, data, "tfd")
    theirs, their_crc = in_fresh_process(_worker_gain, data, "tfd-utils")
    check_same("CRC of all values", our_crc, their_crc)
    label = "private memory a forked worker gains, small"
    yield Row(label, "B", ours, "tfd-utils, `use_pread`", theirs, max_value=2e6)


@suite.measure
def index_size(context: Context) -> Iterator[Row]:
    """Bytes of index for each record."""
    data = datasets.small(context)
    ours, theirs = (
        path.stat().st_size / data.count for path in (data.tfd_index(), peers.tfd_utils_index(data))
    )
    label = f"index size for each record, {len(key(0))}-byte keys"
    yield Row(label, "B", ours, "tfd-utils", theirs, max_value=48 + len(key(0)))


@suite.measure
def write(context: Context) -> Iterator[Row]:
    """Writing serialized records of about 200 bytes, one call for each."""
    records = list(datasets.small(context).records())
    tensorflow = peers.load("tensorflow")

    def side(writer_class: Callable[[str], Any], path: Path) -> float:
        path.unlink(missing_ok=True)
        with stopwatch() as watch, writer_class(str(path)) as writer:
            for record in records:
                writer.write(record)
        page_cache.warm([path])  # or its write-back would run during the other side's turn
        return len(records) / watch.seconds

    with context.scratch() as folder:
        ours, theirs = folder / "tfd.tfrecord", folder / "tensorflow.tfrecord"
        sides = {
            "tfd": partial(side, TFRecordWriter, ours),
            "tensorflow": partial(side, tensorflow.io.TFRecordWriter, theirs),
        }
        rates = alternate(sides, rounds=5, warm_up=False, budget=4)
        check_same("the two files are identical", True, filecmp.cmp(ours, theirs, shallow=False))
    label = "writing serialized small records"
    yield Row(label, "/s", rates["tfd"], "`tf.io.TFRecordWriter`", rates["tensorflow"], min_ratio=3)


def _open(data: Shards, **options: Any) -> TFRecordRandomAccess:
    return TFRecordRandomAccess(data.files, index_file=data.tfd_index(), **options)


def _warm(data: Shards) -> Shards:
    page_cache.warm(data.paths)
    return data


def _tfd_utils_sides(data: Shards, feature: str) -> dict[str, Lookup]:
    return {
        name: Lookup(peers.open_tfd_utils(data, None, **options).get_feature, key, feature)
        for name, options in peers.TFD_UTILS_MODES.items()
    }


def _feature_rows(data: Shards, feature: str, calls: int, min_ratio: float) -> Iterator[Row]:
    page_cache.warm(data.paths)
    sides = {
        "tfd": Lookup(_open(data).get_feature, key, feature),
        "pread": Lookup(_open(data, io="pread").get_feature, key, feature),
        **_tfd_utils_sides(data, feature),
    }
    times = compare_lookups(sides, data.count, calls)
    peer = _faster_mode({name: time.mean for name, time in times.items()})
    label = f"`get_feature`, {data.name}"
    yield from _latency_rows(label, times, peer, min_ratio)
    yield Row(f'{label}, `io="pread"`', "s", times["pread"].mean, peer, times[peer].mean)


def _faster_mode(seconds: Mapping[str, float]) -> str:
    return min(peers.TFD_UTILS_MODES, key=seconds.__getitem__)


def _latency_rows(
    label: str, times: Mapping[str, Latency], peer: str, min_ratio: float | None = None
) -> Iterator[Row]:
    ours, theirs = times["tfd"], times[peer]
    yield Row(label, "s", ours.mean, peer, theirs.mean, min_ratio=min_ratio)
    yield Row(f"{label}, p50", "s", ours.p50, peer, theirs.p50, detail=True)
    yield Row(f"{label}, p99", "s", ours.p99, peer, theirs.p99, detail=label != "`get_feature`, small")


def _cold_rows(data: Shards, feature: str, calls: int) -> Iterator[Row]:
    """`calls` must be few beside the count of pages, or the later ones find their page read already."""
    rng = np.random.default_rng(0)
    index = data.tfd_index()
    spare = Path(shutil.copyfile(index, index.with_stem("tfd-evicted")))  # so that `index` stays as it is
    theirs = _tfd_utils_sides(data, feature)

    def draw() -> Sequence[int]:
        positions: list[int] = rng.choice(data.count, min(calls, data.count), replace=False).tolist()
        return positions

    def our_round(cold_index: bool = False, **options: Any) -> float:
        # A new reader every round: the kernel keeps the pages that an open one has mapped.
        page_cache.evict([*data.paths, spare] if cold_index else data.paths)
        with TFRecordRandomAccess(data.files, index_file=spare if cold_index else index, **options) as reader:
            side, positions = Lookup(reader.get_feature, key, feature), draw()
            seconds = side.mean(positions)
            check_lookups({"tfd": side, **theirs}, positions)
        return seconds

    def their_round(side: Lookup) -> float:
        page_cache.evict(data.paths)
        return side.mean(draw())

    sides: dict[str, Callable[[], float]] = {
        "tfd": our_round,
        "pread": partial(our_round, io="pread"),
        "cold index": partial(our_round, cold_index=True),
        **{name: partial(their_round, side) for name, side in theirs.items()},
    }
    times = alternate(sides, warm_up=False, budget=2)
    peer, label = _faster_mode(times), f"`get_feature`, {data.name}, cold"
    yield Row(label, "s", times["tfd"], peer, times[peer], min_ratio=1)
    yield Row(f'{label}, `io="pread"`', "s", times["pread"], peer, times[peer], detail=True)
    yield Row("the same, with tfd's index cold too", "s", times["cold index"], peer, times[peer])


def _time_build(context: Context, data: Shards, make_reader: Callable[[Path], Any]) -> float:
    with context.scratch() as folder:
        with stopwatch() as watch:
            reader = make_reader(folder / "built.index")
        with reader:
            check_same("records indexed", data.count, len(reader))
            for name in map(key, range(0, data.count, max(1, data.count // 100))):
                check_same("key read back", name.encode(), reader.get_feature(name, "key"))
    return watch.seconds


def _time_open(data: Shards, index: Path, library: str) -> tuple[float, Any]:
    files, name = data.files, key(data.count // 2)
    if library == "tfd":
        make_reader = partial(TFRecordRandomAccess, files, index_file=index)
    else:
        peers.load("tfd_utils")
        make_reader = partial(peers.open_tfd_utils, data, index)
    with stopwatch() as watch:
        reader = make_reader()
        value = reader.get_feature(name, "data")
    reader.close()
    return watch.seconds, value


def _worker_gain(data: Shards, library: str) -> tuple[int, int]:
    # `use_pread` is the mode of tfd-utils that is meant for forked workers.
    reader = _open(data) if library == "tfd" else peers.open_tfd_utils(data, use_pread=True)

    def read_all() -> tuple[int, int]:
        before, crc = private_memory(), 0
        for position in range(data.count):  # keys are made one by one: a list of them would be copied too
            crc = zlib.crc32(reader.get_feature(key(position), "data"), crc)
        return private_memory() - before, crc

    return in_forked_process(read_all)
