"""`tfd.stats`: against DuckDB over tfd's scan, its memory, and a sample of a bucket."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tfd
from benchmarks.harness import datasets, page_cache
from benchmarks.harness.cache import cached
from benchmarks.harness.processes import anonymous_memory, in_fresh_process, sampling
from benchmarks.harness.rows import Row
from benchmarks.harness.server import serving
from benchmarks.harness.suite import Context, Suite, check_same
from benchmarks.harness.timing import alternate, stopwatch
from tfd._index.container import VERSION

suite = Suite(["numpy", "duckdb", "pyarrow"])


def _numbers(name: str) -> str:
    shares = "[0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99]"
    return f"min({name}), max({name}), avg({name}), stddev_pop({name}), approx_quantile({name}, {shares})"


def _by_duckdb(data: datasets.Shards) -> tuple[Any, ...]:
    """One scan, and approximate aggregates. It leaves out the histograms and the order, which tfd gives."""
    import duckdb

    with duckdb.connect() as connection:
        connection.register(
            "scan", tfd.read_tfrecords(data.files, features=data.tfd_spec(), batch_size=16384).to_arrow()
        )
        connection.execute("set enable_progress_bar = false; create temp table records as from scan")
        query = f"""
            select count(*), count(*) - count(distinct hash(key)),
                count(*) - count(distinct hash(label, vec, data)), max(label),
                count(distinct hash(key, label, vec, data)),
                count(key), count(label), count(vec), count(data),
                {_numbers("label")}, {_numbers("len(vec)")},
                {_numbers("octet_length(key)")}, {_numbers("octet_length(data)")},
                approx_top_k(key, 10), approx_top_k(label, 10), approx_top_k(data, 10)
            from records"""
        (found,) = connection.execute(query).fetchall()
        (values,) = connection.execute(
            f"select {_numbers('v')}, count_if(isnan(v)), count_if(isinf(v)) "
            "from (select unnest(vec) v from records)"
        ).fetchall()
    return (*found[:4], values[1], round(values[2], 6))


def _by_tfd(files: list[str], index: str) -> tuple[Any, ...]:
    with tfd.Dataset(files, index_file=index) as ds:
        found = tfd.stats(ds)
    label, vec = found["features"]["label"], found["features"]["vec"]
    counts = found["records"], found["duplicate_keys"], found["duplicate_contents"]
    return (*counts, label["max"], vec["max"], round(vec["mean"], 6))


@suite.measure
def against_duckdb(context: Context) -> Iterator[Row]:
    """The figures of every feature of the small set."""
    data = datasets.small(context)
    index, results = str(data.tfd_index()), []
    page_cache.warm(data.paths)

    def seconds(function: Any, *arguments: Any) -> float:
        with stopwatch() as watch:
            results.append(function(*arguments))
        return watch.seconds

    sides = {"tfd": lambda: seconds(_by_tfd, data.files, index), "duckdb": lambda: seconds(_by_duckdb, data)}
    times = alternate(sides, context.rounds(3), warm_up=False)
    check_same("the figures", *results)
    yield Row("`tfd.stats`, small", "s", times["tfd"], "DuckDB over tfd's scan", times["duckdb"], min_ratio=1)


def _memory(files: list[str], index: str, count: int) -> int:
    with tfd.Dataset(files, index_file=index) as ds, sampling(anonymous_memory) as samples:
        check_same("records", count, tfd.stats(ds[:count])["records"])
    return max(samples) - 16 * count


@suite.measure
def memory(context: Context) -> Iterator[Row]:
    """The peak, less the 16 bytes a record that find duplicates."""
    data = datasets.small(context, 20_000_000, 4 if context.smoke else 32)
    built = data.folder / f"local-v{VERSION}.idx"
    index = str(cached(built, lambda path: tfd.Dataset(data.files, index_file=path).close()))
    few, many = (in_fresh_process(_memory, data.files, index, data.count // part) for part in (20, 2))
    yield Row("memory of `tfd.stats`, 10 M records, less 16 B each", "B", many, "1 M", few, max_factor=1.25)


@suite.measure
def bucket_sample(context: Context) -> Iterator[Row]:
    """Opening a set on the server by its local index, and the figures of 10,000 of its records."""
    data = datasets.small(context, 20_000_000, 4 if context.smoke else 32)
    with serving(context.data) as server:
        urls, options = [server.url(path, "s3") for path in data.paths], server.storage_options("s3")

        def opened(index: Path) -> tfd.Dataset:
            return tfd.Dataset(urls, index_file=index, storage_options=options)

        index = cached(data.folder / f"served-v{VERSION}.idx", lambda path: opened(path).close())
        with stopwatch() as watch, opened(index) as ds:
            found = tfd.stats(ds, sample=10_000)
    check_same("records", min(10_000, data.count), found["records"])
    yield Row("`tfd.stats` of a sample of 10,000, 20 M records on S3", "s", watch.seconds, max_value=10)
