"""A shard set behind a URL."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from tfd._index import published
from tfd._inputs import listing
from tfd._storage.atomic import TEMP_SUFFIX
from tfd._storage.outputs import is_file
from tfd._storage.remote import changes
from tfd._storage.remote.urls import Url, is_http
from tfd._util.threads import ordered_map
from tfd.writer._shard_set import ANY_SHARD, ShardSet

_T = TypeVar("_T")
_AT_ONCE = 16


def _each(step: Callable[[_T], None], items: Sequence[_T]) -> None:
    """No step is still running when this returns or raises."""
    exiting = not threading.main_thread().is_alive()  # Then no thread can be started.
    list(ordered_map(step, items, 0 if exiting else _AT_ONCE))


class RemoteShardSet(ShardSet):
    """A shard's name holds the count, so each full shard waits in a hidden remote folder until the end.

    A web server can neither list nor move. For one, the shards wait on the local disk instead.
    """

    path: Url

    def _make_staging(self) -> str:
        self.path.store.fs  # noqa: B018 (a missing package is better found before all the writing)
        self._hidden = f".{self._stem}.{os.urandom(6).hex()}{TEMP_SUFFIX}"
        self._uploads: list[Url] = []
        return tempfile.mkdtemp(TEMP_SUFFIX)

    def _parked(self, name: object) -> Url:
        return self.path.beside(f"{self._hidden}/{name}{TEMP_SUFFIX}")

    def _finish_shard(self) -> None:
        self.sink.close()
        if not is_http(self.path):
            local, url = self._staged(self._count - 1), self._parked(self._count - 1)
            self._uploads.append(url)
            changes.publish(local, url, f"arriving{TEMP_SUFFIX}")
            os.unlink(local)

    def abort(self) -> None:
        if not self.closed:
            super().abort()
            with contextlib.suppress(OSError):
                _each(changes.remove, self._uploads)
                changes.remove_empty_folder(self.path.beside(self._hidden))

    def _names(self) -> list[str]:
        if is_http(self.path):
            return []
        with contextlib.suppress(FileNotFoundError):
            return [url.rpartition("/")[2] for url in listing.list_folder(self.path.beside(""), False)]
        return []

    def _publish(self) -> None:
        urls = [self.path.beside(name) for name in self._new_names()]
        if is_http(self.path):
            for number, url in enumerate(urls):
                changes.publish(self._staged(number), url, self._hidden)
        else:
            self._swap(self._named(ANY_SHARD), urls)
        self.paths = list(urls)

    def _swap(self, old: list[re.Match[str]], urls: list[Url]) -> None:
        leaving = [(self.path.beside(match[0]), self._parked(match[0])) for match in old]
        coming = [(self._parked(number), url) for number, url in enumerate(urls)]
        all_left = False
        try:
            _each(lambda pair: changes.move(*pair), leaving)
            all_left = True
            _each(lambda pair: changes.move(*pair), coming)
        except BaseException:
            # If undoing fails too, the old shards stay in the hidden folder: they are not among the uploads.
            _each(changes.remove, urls if all_left else [])
            for home, parked in leaving:
                if is_file(parked):
                    changes.move(parked, home)
            raise
        self._uploads = [parked for _, parked in leaving]

    def _remove_index(self, name: str) -> None:
        if published.edition(url := self.path.beside(name)) not in (None, published.FOREIGN):
            changes.remove(url)
