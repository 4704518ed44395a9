"""Lists of shards, and their division among ranks and workers. A shard is `{"url": ...}`."""

from __future__ import annotations

import functools
import hashlib
import itertools
import os
import random
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tfd._inputs.patterns import iter_braces
from tfd._order.shuffles import derive
from tfd._util.messages import warn
from tfd.errors import InputError
from tfd.wds._base import EpochStage, Source
from tfd.wds._epochs import Turn
from tfd.wds._opening import shown
from tfd.wds._workers import current_place, current_worker
from tfd.wds.filters import Stage

Urls = str | os.PathLike[str] | Iterable[str | os.PathLike[str] | dict[str, str]]


def _variable(match: re.Match[str]) -> str:
    name = f"WDS_{match[1]}"
    if name not in os.environ:
        raise InputError(f"{shown(match.string)!r} uses {match[0]}. Set the environment variable {name}.")
    return os.environ[name]


def expanded(pattern: str) -> Iterator[str]:
    """Expand braces lazily. A bad pattern raises at once, and is quoted without its credentials."""
    try:
        return iter_braces(pattern)
    except InputError as error:
        raise InputError(shown(str(error))) from None


def _patterns(urls: Urls) -> list[str] | None:
    """Split a string into brace patterns and fill in variables. None for a list or an existing file."""
    if not isinstance(urls, (str, os.PathLike)) or os.path.isfile(urls):
        return None
    parts = re.split(r"::(?![0-9A-Fa-f:.]*\])", os.fspath(urls))  # Not within an IPv6 address.
    return [re.sub(r"\$\{(\w+)\}", _variable, part) for part in parts if part]


def _all_expanded(patterns: list[str]) -> Iterator[str]:
    return itertools.chain(*map(expanded, patterns))


def expand_urls(urls: Urls) -> list[str]:
    """Split a string at `::`, replace `${X}` by `$WDS_X` and expand braces. A list is left as it is."""
    if (patterns := _patterns(urls)) is not None:
        return list(_all_expanded(patterns))
    items = [urls] if isinstance(urls, (str, os.PathLike)) else urls
    return [os.fspath(url["url"] if isinstance(url, dict) else url) for url in items]


class SimpleShardList(Source):
    """Each shard once: in order or, given a `seed`, in a new order each epoch, the same on all ranks."""

    def __init__(self, urls: Urls, seed: int | None = None) -> None:
        super().__init__()
        self._patterns, self.seed = _patterns(urls) or [], seed
        if self._patterns:
            _all_expanded(self._patterns)  # Only to raise now if one is malformed.
        else:
            self.urls = expand_urls(urls)

    @functools.cached_property
    def urls(self) -> list[str]:
        """Every shard's URL. Reading in order does not need this list, so it is made on first use."""
        return list(_all_expanded(self._patterns))

    def __len__(self) -> int:
        return len(self.urls)

    def _iterate(self, turn: Turn) -> Iterator[Any]:
        if self.seed is None and "urls" not in vars(self):
            return ({"url": url} for url in _all_expanded(self._patterns))
        urls = list(self.urls)
        if self.seed is not None:
            turn.rng(self.seed).shuffle(urls)
        return ({"url": url} for url in urls)


class ResampledShards(Source):
    """`nshards` draws with replacement, made apart by each rank and worker.

    With `deterministic` they follow from the seed, the epoch, and rank and worker (or `worker_seed()`).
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
        if not isinstance(urls, (str, os.PathLike, list, tuple)):
            urls = itertools.islice(urls, max_urls)
        self.urls = expand_urls(urls)
        if empty_check and not self.urls:
            raise InputError("There are no shards to draw from. Check the list of URLs.")
        self.nshards, self.seed = nshards, seed
        self.worker_seed, self.deterministic = worker_seed, deterministic

    def _iterate(self, turn: Turn) -> Iterator[Any]:
        who = (self.worker_seed(),) if self.worker_seed else (current_place()[0], current_worker().number)
        rng = random.Random(derive("resample", self.seed, *turn, *who) if self.deterministic else None)
        return ({"url": rng.choice(self.urls)} for _ in range(self.nshards if self.urls else 0))


class ShardShuffle(EpochStage):
    """Sorts by a hash of seed, epoch and URL, so every rank has the same order, whichever shards it holds."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.seed = seed

    def _apply(self, src: Iterable[Any], turn: Turn) -> Iterator[Any]:
        key = derive("shards", self.seed, *turn).to_bytes(8, "little")
        seen: dict[bytes, int] = {}

        def place(shard: Any) -> bytes:
            url = os.fsencode(shard["url"] if isinstance(shard, dict) else shard)
            seen[url] = seen.get(url, 0) + 1  # Keeps the copies of a repeated shard apart.
            return hashlib.blake2b(b"%b%d %b" % (key, seen[url], url), digest_size=8).digest()

        yield from sorted(src, key=place)


def _resample(src: Iterable[Any], n: int) -> Iterator[Any]:
    items, rng = list(src), random.Random()
    for _ in range(n if items else 0):
        yield rng.choice(items)


def resampled(n: int = sys.maxsize) -> Stage:
    """A stage that gathers its input and draws `n` items from it, with replacement."""
    return Stage(_resample, n)


def _place_in(group: Any) -> tuple[int, int]:
    if group is None:
        return current_place()
    distributed = sys.modules["torch.distributed"]
    return distributed.get_rank(group), distributed.get_world_size(group)


def split_by_node(src: Iterable[Any], group: Any = None) -> Iterator[Any]:
    """Every n-th shard, from this rank's own. Too few shards are an error on every rank, so none hangs."""
    rank, size = _place_in(group)
    src = iter(src)
    head = list(itertools.islice(src, size))
    if size > 1 and len(head) < size:
        raise InputError(
            f"There are fewer shards ({len(head)}) than ranks ({size}), so some ranks would get no data. "
            "Use tfd.Loader(tfd.Dataset(shards), batch_size), which divides samples, or write more shards."
        )
    yield from itertools.islice(itertools.chain(head, src), rank, None, size)


def single_node_only(src: Iterable[Any], group: Any = None) -> Iterator[Any]:
    """Refuse to run on several ranks, which would all read the same samples."""
    if (size := _place_in(group)[1]) > 1:
        raise InputError(
            f"This job has {size} ranks, and each would read every shard. Pass "
            "nodesplitter=wds.split_by_node to divide the shards (or None not to), or use tfd.Loader."
        )
    yield from src


def split_by_worker(src: Iterable[Any]) -> Iterator[Any]:
    """Every n-th shard, from this loader worker's own."""
    worker, src = current_worker(), iter(src)
    head = list(itertools.islice(src, worker.number + 1))
    if 0 < len(head) == worker.number:
        warn(
            f"There are fewer shards ({len(head)}) than workers ({worker.total}), so some workers are idle. "
            "Use fewer workers, or tfd.Loader."
        )
    yield from itertools.islice(itertools.chain(head, src), worker.number, None, worker.total)


def non_empty(src: Iterable[Any]) -> Iterator[Any]:
    """Raise if nothing comes through."""
    src, end = iter(src), object()
    if (first := next(src, end)) is end:
        raise InputError(
            "The dataset gave nothing. Check its URLs, and that members are named <key>.<field>. "
            "WebDataset(empty_check=False) allows this."
        )
    yield first
    del first
    yield from src
