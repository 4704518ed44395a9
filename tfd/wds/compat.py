"""The ready-made pipelines: `WebDataset`, `WebLoader` and `FluidWrapper`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import Any

from tfd.errors import InputError
from tfd.wds._base import Handler
from tfd.wds._epochs import current_worker
from tfd.wds._loader import WebLoader as WebLoader
from tfd.wds.handlers import reraise_exception
from tfd.wds.pipeline import DataPipeline
from tfd.wds.pipeline import FluidInterface as FluidInterface
from tfd.wds.shardlists import (
    MultiShardSample,
    ResampledShards,
    SimpleShardList,
    _is_spec,
    _ShardShuffle,
    non_empty,
    single_node_only,
    split_by_worker,
)
from tfd.wds.tariterators import tarfile_to_samples

_Splitter = Callable[[Iterable[Any]], Iterable[Any]]


def check_empty(source: Iterable[Any]) -> Iterable[Any]:
    """Raise InputError if the first worker gets nothing. The others may have been left without a shard."""
    return source if current_worker().number else non_empty(source)


class WebDataset(DataPipeline):
    """Streams the samples of tar shards, as dicts of bytes.

    Shards are split by rank, shuffled, then split by worker. Since ranks are split first, no shard is lost
    when they differ in seed or epoch. `repeat`, `detshuffle` and `verbose` are accepted and ignored.
    `handler`, `select_files`, `rename_files` and the cache and storage options go to `tarfile_samples`.

    Args:
        urls: A brace pattern, a list of URLs, or a spec as for `MultiShardSample`.
        resampled: Choose shards endlessly, with replacement. `mode="resampled"` does the same.
        shardshuffle: If true, shuffle the shards anew each epoch.
        nodesplitter: The stage that divides shards among ranks. The default refuses more than one rank.
        workersplitter: The stage that divides them among a loader's workers.
        empty_check: Whether an epoch without samples raises InputError.
        seed: Seeds the shard order. Defaults to `$WDS_SEED`.
        allow_pipe: Whether a spec may hold `pipe:` commands.
    """

    def __init__(
        self,
        urls: Any,
        handler: Handler = reraise_exception,
        mode: str | None = None,
        resampled: bool = False,
        repeat: bool = False,
        shardshuffle: int | None = None,
        cache_size: int = -1,
        cache_dir: str | os.PathLike[str] | None = None,
        url_to_name: Callable[[str], str] | None = None,
        detshuffle: bool = False,
        nodesplitter: _Splitter | None = single_node_only,
        workersplitter: _Splitter | None = split_by_worker,
        select_files: Callable[[str], bool] | None = None,
        rename_files: Callable[[str], str] | None = None,
        empty_check: bool = True,
        verbose: bool = False,
        seed: int | None = None,
        *,
        fs: Any = None,
        storage_options: dict[str, Any] | None = None,
        allow_pipe: bool = False,
    ) -> None:
        if mode not in (None, "resampled"):
            raise InputError(f"mode must be None or 'resampled', not {mode!r}.")
        if seed is None and os.environ.get("WDS_SEED"):
            seed = int(os.environ["WDS_SEED"])
        resampled = resampled or mode == "resampled"
        self.seed = seed or 0
        shards: Iterable[Any]
        if _is_spec(urls):
            if resampled:
                raise InputError("resampled=True takes URLs. In a spec, use the key 'resample' or repeat().")
            shards = MultiShardSample(urls, seed=self.seed, allow_pipe=allow_pipe)
            shardshuffle = shardshuffle if shards.turns == 1 else None  # That would draw them all at once.
        elif resampled:
            shards = ResampledShards(
                urls, seed=self.seed, deterministic=seed is not None, empty_check=empty_check
            )
        else:
            shards = SimpleShardList(urls)
        shuffled = shardshuffle and not resampled
        super().__init__(
            shards,
            nodesplitter,
            _ShardShuffle(self.seed) if shuffled else None,
            workersplitter,
            tarfile_to_samples(
                handler,
                select_files,
                rename_files,
                cache_dir=cache_dir,
                cache_size=cache_size,
                url_to_name=url_to_name,
                storage_options=storage_options,
                fs=fs,
            ),
            check_empty if empty_check else None,
        )


class FluidWrapper(DataPipeline):
    """Gives any iterable the stage methods."""

    def __init__(self, initial: Iterable[Any]) -> None:
        super().__init__()
        self.append(initial)
