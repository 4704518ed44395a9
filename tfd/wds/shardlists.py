"""Lists of shards, and their division among ranks and workers. A shard is `{"url": ...}`."""

from __future__ import annotations

import contextlib
import glob
import hashlib
import itertools
import os
import posixpath
import random
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tfd._inputs.patterns import iter_braces
from tfd._order.shuffles import derive
from tfd._storage.urls import masked
from tfd._util.cancel import check_cancelled
from tfd._util.checks import check_choice
from tfd._util.imports import require_extra
from tfd._util.lazy import cached_property
from tfd._util.messages import warn
from tfd.errors import InputError
from tfd.wds._base import EpochAttribute, EpochIterable, EpochStage, Urls
from tfd.wds._epochs import EpochPass, current_worker, rank_and_world_size
from tfd.wds.filters import FilterFunction
from tfd.wds.gopen import _as_url

_DRAWS_AT_ONCE = 1 << 18


def envlookup(m: re.Match[str]) -> str:
    """Return `$WDS_X` for a match whose first group is X."""
    name = f"WDS_{m[1]}"
    if name not in os.environ:
        raise InputError(f"{masked(m.string)!r} uses {m[0]}. Set the environment variable {name}.")
    return os.environ[name]


def envsubst(s: str) -> str:
    """Replace each `${X}` by `$WDS_X`."""
    return re.sub(r"\$\{(\w+)\}", envlookup, s)


def expand(s: str) -> str:
    """Expand environment variables and `~`."""
    return os.path.expanduser(os.path.expandvars(s))


def _expand_braces(pattern: str) -> Iterator[str]:
    """Expand braces lazily. A bad pattern raises at once, and is quoted without its credentials."""
    try:
        return iter_braces(pattern)
    except InputError as error:
        raise InputError(masked(str(error))) from None


def _patterns(urls: Urls) -> list[str] | None:
    """Split a string into brace patterns and fill in variables. None for a list or an existing file."""
    if not isinstance(urls, (str, os.PathLike)) or os.path.lexists(urls):
        return None
    parts = re.split(r"::(?![0-9A-Fa-f:.]*\])", os.fspath(urls))  # Not within an IPv6 address.
    return [envsubst(part) for part in parts if part]


def _expand_all(patterns: list[str], is_path: bool) -> Iterator[str]:
    urls = itertools.chain(*map(_expand_braces, patterns))
    return (f"./{url}" if url.startswith("pipe:") else url for url in urls) if is_path else urls


def expand_urls(urls: Urls) -> list[str]:
    """Split a string at `::`, replace `${X}` by `$WDS_X` and expand braces. A list is left as it is."""
    if (patterns := _patterns(urls)) is not None:
        return list(_expand_all(patterns, isinstance(urls, os.PathLike)))
    items = [urls] if isinstance(urls, (str, os.PathLike)) else urls
    return [_as_url(url["url"] if isinstance(url, dict) else url) for url in items]


def expand_source(source: Urls, max_urls: int = 1_000_000_000) -> list[str]:
    """Do as `expand_urls` does, but take only the first `max_urls` of an iterator."""
    finite = isinstance(source, (str, os.PathLike, list, tuple))
    return expand_urls(source if finite else itertools.islice(source, max_urls))  # type: ignore[arg-type]


class SimpleShardList(EpochIterable):
    """Yields each shard once.

    Args:
        urls: A list, or brace patterns joined by `::`, in which `${X}` stands for `$WDS_X`.
        seed: Shuffles the shards anew each epoch, the same way on all ranks.
    """

    def __init__(self, urls: Urls, seed: int | None = None) -> None:
        super().__init__()
        self._patterns, self.seed = _patterns(urls) or [], seed
        self._is_path = isinstance(urls, os.PathLike)
        if self._patterns:
            _expand_all(self._patterns, self._is_path)  # Only to raise now if one is malformed.
        else:
            self.urls = expand_urls(urls)

    @cached_property
    def urls(self) -> list[str]:
        """Every shard's URL. Reading in order does not need this list, so it is made on first use."""
        return list(_expand_all(self._patterns, self._is_path))

    def __len__(self) -> int:
        return len(self.urls)

    def _iterate(self, epoch_pass: EpochPass) -> Iterator[Any]:
        if self.seed is None and "urls" not in vars(self):
            return ({"url": url} for url in _expand_all(self._patterns, self._is_path))
        urls = list(self.urls)
        if self.seed is not None:
            epoch_pass.rng(self.seed).shuffle(urls)
        return ({"url": url} for url in urls)


class ResampledShards(EpochIterable, EpochAttribute):
    """Yields `nshards` random shards, with replacement, independently in each rank and worker.

    Args:
        urls: As for `SimpleShardList`. Of an iterator, only the first `max_urls` are used.
        deterministic: Make the choices depend only on `seed`, the epoch, the rank and the worker.
        worker_seed: Returns a number to use for that instead of the rank and the worker.
        empty_check: Whether an empty list raises InputError.
    """

    def __init__(
        self,
        urls: Urls,
        nshards: int = sys.maxsize,
        seed: int = 0,
        worker_seed: Callable[[], int] | None = None,
        deterministic: bool = False,
        max_urls: int = 1_000_000,
        empty_check: bool = True,
    ) -> None:
        super().__init__()
        self.urls = expand_source(urls, max_urls)
        if empty_check and not self.urls:
            raise InputError("There are no shards to draw from. Check the list of URLs.")
        self.nshards, self.seed = nshards, seed
        self.worker_seed, self.deterministic = worker_seed, deterministic

    def _iterate(self, epoch_pass: EpochPass) -> Iterator[Any]:
        epoch_pass = epoch_pass._replace(epoch=epoch_pass.epoch + self._shift)
        identity = (
            (self.worker_seed(),) if self.worker_seed else (rank_and_world_size()[0], current_worker().number)
        )
        rng = random.Random(
            derive("resample", self.seed, *epoch_pass, *identity) if self.deterministic else None
        )
        return ({"url": rng.choice(self.urls)} for _ in range(self.nshards if self.urls else 0))


ResampledShardList = ResampledShards


class DirectoryShardList(EpochIterable):
    """Yields the shards of a local folder as they appear, each to one reader on this machine.

    A shard is claimed by renaming it to `<name>._<pid>_`, and released when the next is asked for. So no
    stage that buffers or splits shards may follow. The claims of processes that have ended are undone.
    If a shard's name has been taken meanwhile, it gets a number: `a-1.tar`.

    Args:
        poll: Seconds between looks at an empty folder. With None, an empty folder ends the iteration.
        timeout: The iteration ends after this many seconds without a shard.
        mode: What becomes of a used shard: "resample" puts it back, "keep" renames it to `<name>._done_`,
            and "unlink" deletes it.
        select: "random" or "oldest".
        fate: Ignored.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        pattern: str = "*.{tar,tgz,tar.tgz}",
        poll: float | None = 1,
        timeout: float = 1e12,
        mode: str = "resample",
        select: str = "random",
        fate: Any = None,
    ) -> None:
        super().__init__()
        check_choice("mode", mode, "resample", "keep", "unlink")
        check_choice("select", select, "random", "oldest")
        if not os.path.isdir(path):
            raise InputError(f"{path} is not a folder. Create it, or check the path.")
        self.path, self.pattern, self.poll, self.timeout = os.fspath(path), pattern, poll, timeout
        self.mode, self.select = mode, select

    def recycle(self, activename: str) -> None:
        """Release a claimed shard, as `mode` says."""
        if self.mode == "unlink":
            os.unlink(activename)
        else:
            _move(activename, without_last_extension(activename) + ("._done_" if self.mode == "keep" else ""))

    def cleanup_files_without_processes(self) -> None:
        """Put back the shards that were claimed by processes that have ended."""
        for name in os.listdir(self.path):
            pid, original = get_pid_from_filename(name), without_last_extension(name)
            if original and pid is not None and not check_pid_is_running(pid):
                with contextlib.suppress(FileNotFoundError):  # Another reader was first.
                    _move(os.path.join(self.path, name), os.path.join(self.path, original))

    def _claim(self) -> str | None:
        while True:
            found = [
                os.path.join(self.path, name)
                for pattern in _expand_braces(self.pattern)
                for name in glob.glob(pattern, root_dir=self.path)
                if not re.search(r"\._(\d+|done)_\Z", name)
            ]
            if not found:
                return None
            with contextlib.suppress(FileNotFoundError):  # Another reader was first.
                oldest = self.select == "oldest"
                path = (
                    min(sorted(found), key=lambda p: os.lstat(p).st_mtime) if oldest else random.choice(found)
                )
                return _move(path, f"{path}._{os.getpid()}_")

    def _iterate(self, epoch_pass: EpochPass) -> Iterator[Any]:
        idle_since = time.monotonic()
        while True:
            check_cancelled()
            self.cleanup_files_without_processes()
            if claimed := self._claim():
                try:
                    yield {"url": claimed}
                except GeneratorExit:  # It may not have been read to its end, so the next epoch gets it.
                    with contextlib.suppress(FileNotFoundError):
                        _move(claimed, without_last_extension(claimed))
                    raise
                self.recycle(claimed)
                idle_since = time.monotonic()
            elif self.poll is None or time.monotonic() - idle_since >= self.timeout:
                return
            else:
                time.sleep(self.poll)


def _move(path: str, target: str) -> str:
    """Rename a file to `target`, or to a numbered name if that exists. Return the name."""
    folder, name = os.path.split(target)
    stem, dot, rest = name.partition(".")
    numbers = itertools.count(1)
    while os.path.lexists(target):
        target = os.path.join(folder, f"{stem}-{next(numbers)}{dot}{rest}")
    os.rename(path, target)
    return target


def without_last_extension(fname: str) -> str:
    """Return a name up to its last dot."""
    return fname.rsplit(".", 1)[0]


def get_pid_from_filename(fname: str) -> int | None:
    """Return the process that has claimed a shard of a `DirectoryShardList`, if any."""
    claim = re.search(r"\._(\d{1,9})_\Z", fname)
    return int(claim[1]) if claim else None


def check_pid_is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


class _ShardShuffle(EpochStage):
    """Sorts by a hash of seed, epoch and URL, so every rank has the same order, whichever shards it holds."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.seed = seed

    def __repr__(self) -> str:
        return f"<stage shardshuffle, seed {self.seed}>"

    def _apply(self, src: Iterable[Any], epoch_pass: EpochPass) -> Iterator[Any]:
        key = derive("shards", self.seed, *epoch_pass).to_bytes(8, "little")
        seen: dict[bytes, int] = {}

        def sort_key(shard: Any) -> bytes:
            url = os.fsencode(shard["url"] if isinstance(shard, dict) else shard)
            seen[url] = seen.get(url, 0) + 1  # Keeps the copies of a repeated shard apart.
            return hashlib.blake2b(b"%b%d %b" % (key, seen[url], url), digest_size=8).digest()

        yield from sorted(src, key=sort_key)


def resampled_(src: Iterable[Any], n: int = sys.maxsize) -> Iterator[Any]:
    items, rng = list(src), random.Random()
    for _ in range(n if items else 0):
        yield rng.choice(items)


def resampled(n: int = sys.maxsize) -> FilterFunction:
    """Make a stage that gathers its input and yields `n` random items of it, with replacement."""
    return FilterFunction(resampled_, n)


def split_by_node(src: Iterable[Any], group: Any = None) -> Iterator[Any]:
    """Yield this rank's share of the shards. `group` is a `torch.distributed` process group.

    Raises:
        InputError: There are fewer shards than ranks. Every rank raises it, so that none hangs.
    """
    rank, size = rank_and_world_size(group)
    src = iter(src)
    head = list(itertools.islice(src, size))
    if size > 1 and len(head) < size:
        raise InputError(
            f"There are fewer shards ({len(head)}) than ranks ({size}), so some ranks would get no data. "
            "Use tfd.Loader(tfd.Dataset(shards), batch_size), which divides samples, or write more shards."
        )
    yield from itertools.islice(itertools.chain(head, src), rank, None, size)


def single_node_only(src: Iterable[Any], group: Any = None) -> Iterator[Any]:
    """Pass the shards on, but raise InputError if there are several ranks, which would all read them."""
    if (size := rank_and_world_size(group)[1]) > 1:
        raise InputError(
            f"This job has {size} ranks, and each would read every shard. Pass "
            "nodesplitter=wds.split_by_node to divide the shards (or None not to), or use tfd.Loader."
        )
    yield from src


def split_by_worker(src: Iterable[Any]) -> Iterator[Any]:
    """Yield this loader worker's share of the shards. Warns if there are too few for all workers."""
    worker, src = current_worker(), iter(src)
    head = list(itertools.islice(src, worker.number + 1))
    if 0 < len(head) == worker.number:
        warn(
            f"There are fewer shards ({len(head)}) than workers ({worker.total}), so some workers are idle. "
            "Use fewer workers, or tfd.Loader."
        )
    yield from itertools.islice(itertools.chain(head, src), worker.number, None, worker.total)


def non_empty(src: Iterable[Any]) -> Iterator[Any]:
    """Pass the items on, and raise InputError if there are none."""
    src, end = iter(src), object()
    if (first := next(src, end)) is end:
        raise InputError(
            "The dataset gave nothing. Check its URLs, and that members are named <key>.<field>. "
            "WebDataset(empty_check=False) allows this."
        )
    yield first
    del first
    yield from src


_Spec = str | os.PathLike[str] | Mapping[str, Any]


@dataclass
class MSSource:
    """One dataset of a spec: `perepoch` of its `urls` are drawn each epoch, or all with -1."""

    name: str = ""
    perepoch: int = -1
    resample: bool = False
    urls: list[str] = field(default_factory=list)


def _is_spec(urls: object) -> bool:
    if isinstance(urls, (str, os.PathLike)):
        name = _as_url(urls).lower()
        return name.endswith((".yaml", ".yml")) and not name.startswith("pipe:")
    return isinstance(urls, Mapping)


def _load_yaml(path: str) -> Any:
    yaml = require_extra("yaml", "pyyaml", "Reading a YAML list of shards")

    def mapping(loader: Any, node: Any) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise InputError(f"{path}, line {key.start_mark.line + 1}: {key.value!r} is given twice.")
            seen.add(str(key.value))
        return loader.construct_mapping(node, deep=True)

    # Scalars stay as they were typed: a bucket may be called 010, no or 2024-01-01.
    loader: Any = type("Loader", (yaml.SafeLoader,), {})
    for kind in ("int", "float", "bool", "timestamp"):
        loader.add_constructor(f"tag:yaml.org,2002:{kind}", yaml.SafeLoader.construct_scalar)
    loader.add_constructor("tag:yaml.org,2002:map", mapping)
    with open(path, "rb") as file:
        try:
            return yaml.load(file, loader)
        except yaml.YAMLError as error:
            raise InputError(
                f"{path} is not valid YAML: {error}\nSave it as UTF-8, use plain spaces (no tabs or "
                "no-break spaces), and put quotes around names that hold braces."
            ) from None


def _check_keys(value: Any, where: str, required: str, *optional: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise InputError(f"{where} must be a mapping with the key {required!r}.")
    for key in value:
        if key != required and key not in optional:
            raise InputError(f"{where} has the unknown key {key!r}. Use {', '.join([required, *optional])}.")
    if not value.get(required):
        raise InputError(f"{where} lists no {required}.")
    return value


def _strings(value: Any, where: str, limit: int | None = None) -> list[str]:
    values = [] if value is None else list(value) if isinstance(value, (list, tuple)) else [value]
    if not all(isinstance(text, (str, os.PathLike)) for text in values):
        raise InputError(
            f"{where} must be text, not {masked(repr(value))}. Put quotes around names that hold braces."
        )
    if limit is not None and len(values) > limit:
        raise InputError(f"{where} takes one value, but has {len(values)}.")

    def lookup(found: re.Match[str]) -> str:
        """Give only `WDS_` variables: a spec may be a stranger's, and a URL sends the value away."""
        name = found[1] or found[2]
        if (own := f"WDS_{name.removeprefix('WDS_')}") in os.environ:
            return os.environ[own]
        if found[1] or (name in os.environ and not found.string.startswith("pipe:")):
            raise InputError(
                f"{where} uses {found[0]}. Set the environment variable {own}; a spec sees no others."
            )
        return found[0]

    return [re.sub(r"\$\{(\w+)\}|\$(\w+)", lookup, _as_url(text).rstrip("\n")) for text in values]


def _shard_count(value: Any, where: str) -> int | None:
    if str(value) == "-1":
        return None
    if not re.fullmatch(r"\+?\d+(_\d+)*", str(value).strip()) or not int(value):
        raise InputError(f"{where} must be a whole number above 0, not {value!r}. Omit it to take all.")
    return int(value)


def _parse_entry(entry: Any, where: str, prefix: str, buckets: Any, allow_pipe: bool) -> MSSource:
    entry = _check_keys(entry, where, "shards", "name", "buckets", "choose", "resample")
    bucket = "".join(_strings(entry.get("buckets", buckets), f"{where}: buckets", 1))
    patterns = _strings(entry["shards"], f"{where}: shards")
    if not all(patterns) or any("\n" in pattern for pattern in patterns):
        raise InputError(f"{where}: shards has an empty name, or one of several lines. Write a YAML list.")
    names = (name for text in patterns for name in _expand_braces(text))
    urls = [os.path.expanduser(prefix + posixpath.join(bucket, name)) for name in names]
    # Check the finished URL: a prefix, a bucket, braces or a variable could each spell part of `pipe:`.
    if not allow_pipe and (command := next((u for u in urls if u.lstrip().lower().startswith("pipe:")), "")):
        raise InputError(
            f"{where} would run a command: {masked(command)!r}. If you trust it, pass allow_pipe=True."
        )
    choose, resample = (_shard_count(entry.get(key, -1), f"{where}: {key}") for key in ("choose", "resample"))
    if choose and resample:
        raise InputError(f"{where} has both choose and resample. Keep one.")
    if choose and choose > len(urls):
        raise InputError(f"{where} cannot choose {choose} of {len(urls)} shards. Use resample.")
    return MSSource(str(entry.get("name", "")), resample or choose or -1, bool(resample), urls)


class MultiShardSample(EpochIterable):
    """Samples shards from each dataset of a spec and shuffles them: anew each epoch, alike on all ranks.

    Args:
        fname: The spec, as a dict or the path of a YAML file.
        allow_pipe: Whether it may hold `pipe:` commands.

    Raises:
        InputError: The spec is not valid.
    """

    def __init__(self, fname: _Spec, *, seed: int = 0, allow_pipe: bool = False) -> None:
        super().__init__()
        where = "The spec" if isinstance(fname, Mapping) else os.fspath(fname)
        spec = fname if isinstance(fname, Mapping) else _load_yaml(where)
        spec = _check_keys(spec, where, "datasets", "prefix", "buckets")
        if not isinstance(spec["datasets"], (list, tuple)):
            raise InputError(f"{where}: datasets must be a list. Start each entry with '- '.")
        prefix = "".join(_strings(spec.get("prefix"), f"{where}: prefix", 1))
        self.seed = seed
        self.sources = [
            _parse_entry(entry, f"{where}, dataset {number}", prefix, spec.get("buckets"), allow_pipe)
            for number, entry in enumerate(spec["datasets"], 1)
        ]
        # A huge `resample` is drawn in several turns, each with its share of every dataset.
        self.turns = 1 + sum(each.perepoch for each in self.sources if each.resample) // _DRAWS_AT_ONCE

    def _iterate(self, epoch_pass: EpochPass) -> Iterator[Any]:
        rng = epoch_pass.rng(self.seed)
        chosen: dict[int, list[str]] = {}
        for turn in range(self.turns):
            drawn = []
            for number, source in enumerate(self.sources):
                count = source.perepoch if source.perepoch > 0 else len(source.urls)
                start, stop = count * turn // self.turns, count * (turn + 1) // self.turns
                if source.resample:
                    drawn += rng.choices(source.urls, k=stop - start)
                else:
                    chosen[number] = chosen[number] if turn else rng.sample(source.urls, count)
                    drawn += chosen[number][start:stop]
            rng.shuffle(drawn)
            yield from ({"url": url} for url in drawn)


def shardspec(spec: _Spec, *, allow_pipe: bool = False) -> EpochIterable:
    """Return the shard list for a YAML file, a dict or a string of URLs."""
    if isinstance(spec, Mapping) or _is_spec(spec):
        return MultiShardSample(spec, allow_pipe=allow_pipe)
    return SimpleShardList(spec)
