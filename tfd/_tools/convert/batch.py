"""Converting many archives: naming the outputs, sharing out the work, carrying on past a failure."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

from tfd._compression.codecs import CODECS, SUFFIXES, TAR_SUFFIXES, compression_name
from tfd._formats import TAR, TFRECORD
from tfd._formats.tar.listing import KEY_RULES, KeyRule
from tfd._inputs.names import SHARD_NUMBER, format_by_name
from tfd._inputs.resolve import Inputs, as_list, resolve
from tfd._storage.locate import PathLike, locate_output
from tfd._storage.store import Location, executor_for
from tfd._tools.convert.archive import Job, convert_archive
from tfd._tools.convert.reshard import Resharding, reshard
from tfd._tools.convert.sources import tfrecord_kind
from tfd._tools.convert.transaction import Converted
from tfd._util.checks import at_least, check_choice
from tfd._util.machine import cpu_count
from tfd._util.messages import warn
from tfd._util.processes import WorkerPool
from tfd._util.progress import Progress
from tfd._util.threads import ordered_map
from tfd.dataset import Dataset
from tfd.errors import Error, InputError
from tfd.writer._shard_set import suffix_for

DEFAULT_WORKERS = 16

Outcome = Converted | Exception
# Converts an archive somewhere else. It may call its second argument with the bytes done.
Converter = Callable[[Job, Callable[[int], None]], Converted]

_COMPRESSED = rf"(?<=.)(?:{'|'.join(map(re.escape, SUFFIXES))})"
_TAR = rf"(?<=.)(?:{'|'.join(map(re.escape, ['.tar', *TAR_SUFFIXES]))})"


def _without(suffix: str, name: str) -> str:
    return re.sub(rf"{suffix}(?={SHARD_NUMBER}?\Z)", "", name, flags=re.IGNORECASE)


def output_name(source: Location) -> str:
    """Return `a.tfrecord` for `a.tar`, `a.tar.gz`, `a.tgz` or `a.tfrecord.gz`. A shard number is kept."""
    name = source.name
    if format_by_name(name) is TFRECORD and tfrecord_kind(source):
        return _without(_COMPRESSED, name)
    return _without(_TAR, re.sub(rf"{_COMPRESSED}\Z", "", name, flags=re.IGNORECASE)) + ".tfrecord"


def is_finished(path: Location, output_dir: PathLike | None, compression: str | None) -> bool:
    """Return whether this is a TFRecord file that may be an earlier run's output, and so is no input."""
    if compression and output_dir:  # The new folder must have every record.
        return False
    kind = tfrecord_kind(path)
    return kind is not None and kind.compression == compression


def find_sources(
    inputs: Inputs,
    output_dir: PathLike | None = None,
    compression: str | None = None,
    fs: Any = None,
    storage_options: Mapping[str, Any] | None = None,
) -> list[Location]:
    """Return the files to convert. A folder or glob gives its archives, or else its TFRecord files."""
    items = as_list(inputs)
    try:
        # Each archive is converted alone, and a run with `delete` that was stopped has left only some.
        return resolve(items, TAR, strict=False, fs=fs, storage_options=storage_options).paths
    except InputError:
        found = []
        with contextlib.suppress(InputError):
            found = resolve(items, mixed=True, quiet=True, fs=fs, storage_options=storage_options).paths
        if any(format_by_name(path.name) is TAR for path in found) or not any(map(tfrecord_kind, found)):
            raise
    unfinished = [path for path in found if not is_finished(path, output_dir, compression)]
    if paths := with_plain_files(found, unfinished, output_dir):
        return paths
    raise _nothing_to_do(found[0], compression)


def with_plain_files(
    found: Iterable[Location], sources: list[Location], output_dir: PathLike | None
) -> list[Location]:
    """Add the TFRecord files that need no converting, if the output folder would lack their records."""
    if not output_dir or any(format_by_name(path.name) is TAR for path in sources):
        return sources
    folder, names = _identity(_folder(output_dir)).rstrip("/"), set(map(output_name, sources))
    left = [path for path in set(found) - set(sources) if output_name(path) not in names]
    return sources + sorted(path for path in left if _identity(path.sibling("")).rstrip("/") != folder)


def _refuse_to_delete_tfds(sources: Iterable[Location]) -> None:
    """Raise for the shards of a TFDS directory, which cannot be read once they have other names."""
    for shard in {path.folder: path for path in sources if ".tfrecord-" in path.name}.values():
        with (info := shard.sibling("dataset_info.json")).optional():
            if info.is_file():
                raise InputError(
                    f"{shard} belongs to a TFDS directory, which needs its shards as they are. "
                    "Convert it without delete= or --delete."
                )


def _nothing_to_do(path: Location, compression: str | None) -> InputError:
    return InputError(
        f"No tar files found, and {path} is {compression or 'plain'} TFRecord already. Ask for another "
        "compression with compression= or --compression, or for new shards with shards= or --shards."
    )


def _identity(path: Location) -> str:
    real = path.resolved().text
    return real.casefold() if sys.platform == "darwin" and path.store.is_mounted else real


def _folder(output_dir: PathLike) -> Location:
    folder = locate_output(output_dir)
    return folder.with_path(os.path.expanduser(folder.path)) if folder.store.is_mounted else folder


def plan(
    sources: Iterable[PathLike],
    output_dir: PathLike | None,
    delete: bool,
    key_rule: KeyRule,
    compression: str | None = None,
) -> list[Job]:
    """Return a job for each archive. Refuse outputs that would replace an input or each other."""
    folder = _folder(output_dir) if output_dir else None
    check_choice("key_rule", key_rule, *KEY_RULES)
    jobs = []
    paths = dict.fromkeys(map(locate_output, sources))
    if delete:
        _refuse_to_delete_tfds(paths)
    for source in paths:
        name = output_name(source) + suffix_for(compression)
        output_path = folder.child(name) if folder else source.sibling(name)
        if output_path == source and is_finished(source, None, compression):
            raise _nothing_to_do(source, compression)
        jobs.append(Job(source.absolute(), output_path.absolute(), key_rule, delete, compression))
    inputs = {_identity(job.source): job.source for job in jobs}
    taken: dict[str, Job] = {}
    for job in jobs:
        output = _identity(job.output)
        if (other := taken.setdefault(output, job)) is not job:
            raise InputError(
                f"{other.source} and {job.source} would both be converted to the same output, {job.output}. "
                "Rename one, or convert them to different directories."
            )
        if output in inputs:
            raise InputError(
                f"The output of {job.source} would replace the input {inputs[output]}. "
                "Leave that input out, or choose another output directory."
            )
    folders: dict[str, list[Location]] = {}
    for job in jobs:
        folders.setdefault(job.source.folder, []).append(job.source)
    few = {name: (found[0], found[len(found) // 2], found[-1]) for name, found in folders.items()}
    return [job._replace(neighbours=few[job.source.folder]) for job in jobs]


def worker_count(workers: int | None, jobs: int) -> int:
    default = min(DEFAULT_WORKERS, max(2, cpu_count()))
    return min(default if workers is None else at_least("workers", workers, 1), jobs)


def _size(path: Location) -> int:
    try:
        return path.stat().size
    except (Error, OSError):
        return 0


def _prepare_worker(number: int) -> None:
    gc.freeze()  # The parent's garbage is not ours to finalize.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # Unwinding removes the unfinished output.


@contextlib.contextmanager
def _processes(count: int) -> Iterator[Converter]:
    """Convert in forked processes, since with small samples one interpreter is the limit.

    Where a fork is not safe, the work stays on the calling thread: spawning would import the user's script.
    """
    idle: list[WorkerPool] = []  # One for each process, so that a death fails only its own archive.

    def on_worker(job: Job, progress: Callable[[int], None]) -> Converted:
        try:
            pool = idle.pop()
        except IndexError:
            return convert_archive(job, progress)
        try:
            result: Converted = pool.call(job, progress)
            return result
        except Error:
            if pool.is_usable():
                raise
            raise Error(
                f"The process converting {job.source} was killed. If memory ran out, use fewer workers."
            ) from None
        finally:
            if pool.is_usable():
                idle.append(pool)

    is_alone = threading.active_count() == 1 and not multiprocessing.current_process().daemon
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # No more processes are allowed.
            for _ in range(count if count > 1 and sys.platform == "linux" and is_alone else 0):
                idle.append(WorkerPool(convert_archive, _prepare_worker, 1, "fork", grace=2.0))
                stack.callback(idle[-1].close)
        yield on_worker


def run(
    jobs: Sequence[Job], workers: int, converter: Converter | None = None
) -> Generator[Outcome, None, None]:
    """Yield each job's result or failure, in order. With one worker, a job starts only when asked for."""
    sources = [job.source for job in jobs]
    # Clients run threads of their own, and a forked child's memory:// files would vanish with it.
    remote = any(not path.store.is_mounted for job in jobs for path in (job.source, job.output))
    sizes = list(ordered_map(_size, sources, executor_for(sources) if remote else 0))
    work = {job: size * (2 if job.delete else 1) for job, size in zip(jobs, sizes, strict=True)}

    def attempt(job: Job) -> Outcome:
        left = work[job]

        def advance(size: int) -> None:
            nonlocal left
            size = min(size, left)
            left -= size
            progress.add(size)

        outcome: Outcome
        try:
            outcome = (converter or on_worker)(job, advance)
        except (Error, OSError, ImportError) as error:  # ImportError: the extra for its compression.
            outcome = error.with_traceback(None)  # Its frames would keep their buffers.
        except MemoryError:
            outcome = Error(f"{job.source} has a sample too large for the free memory. Use fewer workers.")
        advance(left)
        return outcome

    with (
        _processes(0 if converter or remote else workers) as on_worker,
        Progress("Converting", sum(work.values())) as progress,
    ):
        yield from ordered_map(attempt, jobs, workers if workers > 1 else 0)


def warn_about(result: Converted, delete: bool, hints: list[str], warn: Callable[[str], None] = warn) -> None:
    """Give a result's warnings. `hints` collects those given, since one is enough for a run."""
    if result.replaced:
        kept = f" The old file is now {result.backup}." if result.backup else ""
        warn(f"{result.output} did not match {result.source}, and was replaced.{kept}")
    if result.losses:
        start = f"{result.source} is kept, not deleted, because" if delete else f"{result.source}:"
        warn(f"{start} {' and '.join(result.losses)}.")
    if result.hint and not hints:
        hints.append(result.hint)
        warn(result.hint)


def convert(
    inputs: Inputs,
    output_dir: PathLike | None = None,
    delete: bool = False,
    workers: int | None = None,
    *,
    key_rule: KeyRule = "last_dot",
    compression: str | None = None,
    shards: int | None = None,
    shuffle: bool = False,
    seed: int = 0,
    name: str = "data",
    fs: Any = None,
    storage_options: Mapping[str, Any] | None = None,
) -> list[Converted]:
    """Convert each tar archive to a TFRecord file, with a `key` feature and a bytes feature per extension.

    A TFRecord file is copied record for record. Finished outputs are skipped. With `shards` or `shuffle`, all
    the inputs become one set of shards in `output_dir`, and no file is replaced.

    From a folder or glob, TFRecord files that already have the wanted compression are left out, unless they
    are needed in `output_dir`. Workers are forked processes on Linux. They are threads, which
    are slower on small samples, on other systems, for remote data, or if the caller has other threads
    running or is a daemon process.

    Args:
        inputs: A file, folder, pattern, URL, or a list of them.
        output_dir: Where `foo.tfrecord` goes. By default it lies beside `foo.tar`.
        delete: Remove each archive once its output is synced, read back and compared, if nothing is lost.
        workers: How many archives to convert at once. By default one for each CPU, from 2 to 16.
        key_rule: Split a member's name into key and extension at its "last_dot" or its "first_dot".
        compression: Of the outputs: None, "gzip", "zlib", "zstd", "bzip2" or "xz".
        shards: How many files to write, with equal numbers of records, give or take one.
        shuffle: Shuffle the records of all inputs. Without `shards`, there are as many files as inputs.
        seed: The seed of `shuffle`.
        name: The start of the shards' names, as in `data-00000-of-00008.tfrecord`.
        fs: An fsspec file system that holds the inputs, and `output_dir` too unless that is another's URL.
        storage_options: What fsspec needs to open the inputs' URLs or, if they are local, the output's.

    Returns:
        What became of each input, in order. For a set of shards, each `output` is a glob for the set.

    Raises:
        Error, OSError: The first failure, once every input has been tried. Later ones are warnings.
    """
    if isinstance(inputs, Dataset):
        raise InputError("convert takes files. To save a dataset or a view, call ds.write(prefix).")
    compression = compression_name(compression)
    check_choice(
        "compression", compression, None, *(key for key, codec in CODECS.items() if codec.compressor)
    )
    check_choice("key_rule", key_rule, *KEY_RULES)
    if as_set := shards is not None or shuffle:
        paths = resolve(inputs, one_split=True, fs=fs, storage_options=storage_options).paths
    else:
        paths = find_sources(inputs, output_dir, compression, fs, storage_options)
    if output_dir:
        remote = next((path for path in paths if not path.store.is_mounted), None)
        output_dir = locate_output(output_dir, fs, storage_options, remote)
    if as_set:
        if not output_dir:
            raise InputError(
                "New shards need a directory of their own. Give one with output_dir= or --output-dir."
            )
        if delete:
            _refuse_to_delete_tfds(paths)
        count = None if shards is None else at_least("shards", shards, 1)
        order = at_least("seed", seed, 0) if shuffle else None
        whole = Resharding(
            paths, _folder(output_dir).absolute(), name, count, compression, order, key_rule, delete
        )
        outcomes: Generator[Outcome, None, None] = (result for result in reshard(whole))
    else:
        jobs = plan(paths, output_dir, delete, key_rule, compression)
        paths, outcomes = [job.source for job in jobs], run(jobs, worker_count(workers, len(jobs)))
    results, hints, failure = [], list[str](), None
    with contextlib.closing(outcomes):
        for path, outcome in zip(paths, outcomes, strict=True):
            if isinstance(outcome, Converted):
                results.append(outcome)
                warn_about(outcome, delete, hints)
            elif failure is None:
                failure = outcome
            else:
                warn(f"{path} was not converted: {outcome}")
    if failure is not None:
        raise failure
    return results


def run_and_report(
    jobs: Sequence[Job],
    workers: int | None,
    say: Callable[[str], None],
    complain: Callable[[str], None],
    warn: Callable[[str], None],
    converter: Converter | None = None,
) -> list[str]:
    """Run the jobs, printing the lines that scripts for tfd-utils expect. Return the failed archives."""
    workers = worker_count(workers, len(jobs))
    alone = workers <= 1
    if not alone:
        say(f"Using {workers} {'Ray tasks' if converter else 'worker processes'} for {len(jobs)} file(s)...")
    done, failed, hints = [], [], list[str]()
    with contextlib.closing(run(jobs, workers, converter)) as outcomes:
        for job in jobs:
            name = job.source.name
            if alone:
                say(f"Converting {name} -> {job.output} ...")
            outcome = next(outcomes)
            if not isinstance(outcome, Converted):
                complain(f"  ERROR: {outcome}" if alone else f"  ERROR {name}: {outcome}")
                failed.append(job.source.text)
                continue
            done.append(outcome)
            count = f"{outcome.records} records"
            if alone:
                say(f"  Skipped: already converted, {count}." if outcome.skipped else f"  Wrote {count}.")
                if outcome.deleted:
                    say(f"  Deleted {job.source}")
            else:
                ending = " (skipped: already converted)" if outcome.skipped else ""
                ending += " + deleted" if outcome.deleted else ""
                say(f"  [{len(done)}/{len(jobs)}] {name} -> {count}{ending}")
            warn_about(outcome, job.delete, hints, warn)
    skipped = sum(result.skipped for result in done)
    say("")
    say(f"Done: {len(done)}/{len(jobs)} converted." + (f" {skipped} already finished." if skipped else ""))
    if failed:
        complain(f"{len(failed)} file(s) failed:")
        for source in failed:
            complain(f"  {source}")
    return failed
