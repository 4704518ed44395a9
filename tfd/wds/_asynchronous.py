"""The standard pipeline, for `async for`."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from typing import Any, TypeVar

from tfd._util.checks import at_least
from tfd._util.imports import import_late
from tfd.errors import InputError
from tfd.wds._base import Function, Handler
from tfd.wds.compat import WebDataset
from tfd.wds.filters import FilterFunction
from tfd.wds.handlers import reraise_exception

_Self = TypeVar("_Self", bound="AsyncWebDataset")


def _bridge() -> Any:
    return import_late("tfd.wds._bridge")  # Importing asyncio is slow, and most users do not need it.


def _is_reader(thing: object) -> bool:
    return hasattr(thing, "read") or hasattr(thing, "__aiter__")


def _attach_streams(
    shards: Iterable[dict[str, Any]], readers: dict[str, Any], opener: Callable[[str], Any] | None
) -> Iterator[dict[str, Any]]:
    """Give each shard its reader: the one known by its name, or one from the opener."""
    for shard in shards:
        url = shard["url"]
        if (get := readers.get if url in readers else opener) is None:
            yield shard
            continue
        stream = _bridge().BlockingReader(functools.partial(get, url), owned=url not in readers)
        with contextlib.closing(stream):
            yield {**shard, "stream": stream}


def _awaited(function: Function, sample: Any) -> Any:
    result = function(sample)
    return _bridge().run_on_loop(lambda: result) if inspect.isawaitable(result) else result


class AsyncWebDataset(WebDataset):
    """A `WebDataset` for `async for`, whose stages run on a thread.

    Args:
        urls: May also be an async reader, or a list that has some: an object with `async def read(size)`,
            or an async iterable of bytes. Those are read once, and left open.
        opener: Makes a reader from the URL of each shard of each epoch, which is closed after use. It may be
            async, or an async context manager.
        prefetch: How many items may wait for the consumer.
        **options: Those of `WebDataset`.
    """

    def __init__(
        self,
        urls: Any,
        handler: Handler = reraise_exception,
        *,
        opener: Callable[[str], Any] | None = None,
        prefetch: int = 16,
        **options: Any,
    ) -> None:
        if opener is not None and options.get("cache_dir"):
            raise InputError("cache_dir does not keep what an opener reads. Leave one of the two out.")
        readers = {}
        urls = [urls] if _is_reader(urls) else urls
        if isinstance(urls, list | tuple) and any(map(_is_reader, urls)):
            readers = {f"<reader {n}>": item for n, item in enumerate(urls) if _is_reader(item)}
            urls = [f"<reader {n}>" if _is_reader(item) else item for n, item in enumerate(urls)]
        super().__init__(urls, handler, **options)
        self.prefetch = at_least("prefetch", prefetch, 1)
        if readers or opener is not None:
            untar = -2 if options.get("empty_check", True) else -1
            self.pipeline.insert(untar, FilterFunction(_attach_streams, readers, opener))

    def map(self: _Self, f: Function, handler: Handler = reraise_exception) -> _Self:
        """Apply `f` to each sample. If it is async, it is awaited on the event loop."""
        return super().map(functools.partial(_awaited, f), handler)

    def __aiter__(self) -> AsyncGenerator[Any, None]:
        items: AsyncGenerator[Any, None] = _bridge().iterate_on_thread(self, self.prefetch)
        return items
