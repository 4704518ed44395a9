"""The usual pipeline, for `async for`."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import inspect
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from tfd._storage.window import CHUNK_BYTES
from tfd._util.checks import at_least
from tfd._util.imports import import_late
from tfd.errors import InputError
from tfd.wds._dataset import WebDataset
from tfd.wds._transforms import Function
from tfd.wds.handlers import Handler, reraise_exception

if TYPE_CHECKING:
    import asyncio

_Self = TypeVar("_Self", bound="AsyncWebDataset")

_CHUNKS_AHEAD = 4


def _bridge() -> Any:
    return import_late("tfd.wds._bridge")  # Those who never await are spared the import of asyncio.


def _is_reader(thing: object) -> bool:
    return hasattr(thing, "read") or hasattr(thing, "__aiter__")


async def _chunks(reader: Any) -> AsyncIterator[bytes]:
    if hasattr(reader, "read"):
        while inspect.isawaitable(pending := reader.read(CHUNK_BYTES)):
            if not (chunk := await pending):
                return
            yield chunk
    if hasattr(reader, "read") or not hasattr(reader, "__aiter__"):
        raise InputError(
            f"{type(reader).__name__} is no async reader. Give an object with `async def read(size)`, or an "
            "async iterable of bytes."
        )
    async for chunk in reader:
        yield chunk


class _Stream:
    """An async reader, for a thread. One task opens it, reads a little ahead and closes it."""

    def __init__(self, opening: Callable[[], Any], owned: bool) -> None:
        self._opening, self._owned = opening, owned
        self._queue: asyncio.Queue[memoryview | Exception] = import_late("asyncio").Queue(_CHUNKS_AHEAD)
        self._pump: concurrent.futures.Future[None] | None = None
        self._left, self._ended = memoryview(b""), False

    async def _opened(self, stack: contextlib.AsyncExitStack) -> Any:
        reader = self._opening()
        if not self._owned:
            return reader
        if inspect.isawaitable(reader) and not hasattr(reader, "__aenter__"):
            reader = await reader
        if hasattr(reader, "__aenter__"):
            return await stack.enter_async_context(reader)

        async def close() -> None:
            closer = getattr(reader, "aclose", None) or getattr(reader, "close", None)
            if closer is not None and inspect.isawaitable(closing := closer()):
                await closing

        stack.push_async_callback(close)
        return reader

    async def _fill(self) -> None:
        last: memoryview | Exception = memoryview(b"")
        try:
            async with contextlib.AsyncExitStack() as stack:
                async for chunk in _chunks(await self._opened(stack)):
                    if len(chunk):  # A reader may fill the same buffer again, so only `bytes` is not copied.
                        kept = chunk if isinstance(chunk, bytes) else bytes(memoryview(chunk))
                        await self._queue.put(memoryview(kept))
        except Exception as error:
            last = error
        await self._queue.put(last)

    def read(self, size: int) -> memoryview:
        if self._pump is None:
            self._pump = _bridge().start_on_loop(self._fill)
        if not self._left and not self._ended:
            if isinstance(chunk := _bridge().run_on_loop(self._queue.get), Exception):
                raise chunk
            self._left, self._ended = chunk, not chunk
        data, self._left = self._left[:size], self._left[size:]
        return data

    def close(self) -> None:
        if self._pump is not None:
            _bridge().call_off(self._pump)


class _AttachStreams:
    """The stage that gives each shard its reader: the one known by its name, or one from the opener."""

    def __init__(self, readers: dict[str, Any], opener: Callable[[str], Any] | None) -> None:
        self._readers, self._opener = readers, opener

    def __call__(self, shards: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        for shard in shards:
            url = shard["url"]
            if url in self._readers:
                stream = _Stream(functools.partial(self._readers.get, url), owned=False)
            elif self._opener is not None:
                stream = _Stream(functools.partial(self._opener, url), owned=True)
            else:
                yield shard
                continue
            with contextlib.closing(stream):
                yield {**shard, "stream": stream}


def _awaited(function: Function, sample: Any) -> Any:
    result = function(sample)
    return _bridge().run_on_loop(lambda: result) if inspect.isawaitable(result) else result


class AsyncWebDataset(WebDataset):
    """A `WebDataset` for `async for`. Its stages run on a thread, at most `prefetch` items ahead.

    `urls` may also be an async reader, or a list that has some: an object with `async def read(size)`, or an
    async iterable of bytes. Those are read once, and left open. `opener(url)` makes a reader for each shard
    of each epoch instead, which is closed after use. It may be async, or an async context manager.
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
            urls = [f"<reader {n}>" if _is_reader(item) else os.fspath(item) for n, item in enumerate(urls)]
        super().__init__(urls, handler, **options)
        self.prefetch = at_least("prefetch", prefetch, 1)
        if readers or opener is not None:
            untar = -2 if options.get("empty_check", True) else -1
            self.pipeline.insert(untar, _AttachStreams(readers, opener))

    def map(self: _Self, f: Function, handler: Handler = reraise_exception) -> _Self:
        """As for any pipeline, but `f` may also be async. It is then awaited on the event loop."""
        return super().map(functools.partial(_awaited, f), handler)

    def __aiter__(self) -> AsyncGenerator[Any, None]:
        items: AsyncGenerator[Any, None] = _bridge().iterate_on_thread(self, self.prefetch)
        return items
