"""A further table about an index's data, built on demand and kept in a file beside the index."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
from collections.abc import Callable, Iterator

from tfd import _core
from tfd._index import naming, published
from tfd._index.container import Container, ContainerWriter, ForeignFile, replacement
from tfd._index.layout import Index
from tfd._index.opening import build_locked
from tfd._index.request import Request, cache_of
from tfd._storage.local import local
from tfd.errors import StaleIndexError

_log = logging.getLogger("tfd")


class Companion:
    """The table on a `topic`. `recipe` is all that it depends on beside the data.

    `advice` ends the error for when it may not be built.
    """

    def __init__(self, request: Request, index: Index, topic: str, recipe: str, advice: str) -> None:
        self._request, self._topic, self._recipe, self._advice = request, topic, recipe.encode(), advice
        self._meta = f"{topic} {index.content} {recipe}".encode()
        digest = hashlib.blake2b(f"{topic} {recipe}".encode(), digest_size=4).hexdigest()
        self._stem, self._suffix = naming.companion_stem(index.path), f".{topic}-{digest}.index"
        self._name = naming.companion_prefix(request, index.path) + self._suffix
        cache = cache_of(request.paths[0].folder).rstrip("/")
        self._folders = list(dict.fromkeys([os.path.dirname(index.path), cache]))
        self._url = next((url.sibling(self._name) for url in naming.published_urls(request)), None)

    def open(
        self,
        write: Callable[[ContainerWriter], None],
        verify: bool = False,
        is_fresh: Callable[[Container], bool] = bool,
        fetch: bool = False,
    ) -> Container:
        """Open the table, or have `write` build it.

        `verify` checks every block now. `fetch` looks for a published one before it builds.
        """
        paths = [os.path.join(folder, self._name) for folder in self._folders]
        read_only = [os.path.join(folder, self._stem + self._suffix) for folder in self._folders]
        foreign = set()

        def usable(path: str) -> Container | None:
            try:
                found = Container(path)
                is_ours = found.array("recipe", "u1").tobytes() == self._meta
                if is_ours and (not verify or found.is_valid()) and is_fresh(found):
                    return found
            except ForeignFile:
                foreign.add(path)
            except (OSError, _core.IndexFault):
                pass
            return None

        def build(path: str) -> Container | None:
            if usable(path) or path in foreign:
                return None
            _log.info("building %s", path)
            with replacement(path) as file:
                out = ContainerWriter(file.file)
                write(out)
                out.add("recipe", [self._meta])
                out.finish()
            return Container(path)

        while not (table := next(filter(None, map(usable, dict.fromkeys(paths + read_only))), None)):
            if fetch and self._url is not None:
                fetch = False
                published.fetch(self._url)
                continue
            if self._request.build == "never":
                raise StaleIndexError(
                    f'No usable index of {self._topic} at {self._name}, and build="never". {self._advice}'
                )
            free = [path for path in paths if path not in foreign]
            advice = "Set TFD_CACHE_DIR to a writable folder"
            if table := build_locked(self._request, free, build, self._name, advice):
                break
        return table

    def publish(self, table: Container) -> None:
        """Upload the table to where a remote index is published, unless another file has its name."""
        if (url := self._url) and published.version(url) not in (
            published.version(local(table.path)),
            published.FOREIGN,
        ):
            url.store.put(table.path, url)

    def _files(self, is_wanted: Callable[[str], bool]) -> Iterator[Container]:
        for folder in self._folders:
            with contextlib.suppress(OSError):
                for name in filter(is_wanted, os.listdir(folder)):
                    with contextlib.suppress(OSError, ForeignFile, _core.IndexFault):
                        yield Container(os.path.join(folder, name))

    def relatives(self) -> Iterator[Container]:
        """Yield the tables of this recipe for any data nearby."""
        for file in self._files(lambda name: name.endswith(self._suffix)):
            with contextlib.suppress(_core.IndexFault):
                if file.array("recipe", "u1").tobytes().split(b" ", 2)[-1] == self._recipe:
                    yield file

    def keep_newest(self, count: int) -> None:
        """Remove this index's older tables on the topic. Those who have them open can go on."""
        start = self._name.rpartition("-")[0] + "-"
        files = self._files(lambda name: name.startswith(start) and name.endswith(".index"))
        with contextlib.suppress(OSError):
            paths = [file.path for file in files if "recipe" in file.sections]
            for path in sorted(paths, key=os.path.getmtime)[:-count]:
                os.unlink(path)
