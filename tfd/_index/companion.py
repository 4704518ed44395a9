"""A further table about an index's data, built on demand and kept in a file beside the index."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._index import naming, neighbours, published
from tfd._index.config import IndexConfig, cache_of
from tfd._index.container import Container, ContainerWriter, replacement
from tfd._index.derived import DerivedFile, Flaw, Unusable
from tfd._index.layout import Index
from tfd._storage.store import Location, stat_many
from tfd.errors import StaleIndexError

if TYPE_CHECKING:
    from numpy.typing import NDArray

PARTS = "parts"  # A companion with this section can be reused shard by shard.
PART = np.dtype([("digest", "<u8"), ("version", "<i8"), ("start", "<i8")])  # `start` is the first sample.

_NAME = re.compile(r"(.*)\.[a-z]+-[0-9a-f]{8}\.index", re.DOTALL)


class Companion(DerivedFile[Container]):
    """The table on a `topic`, whose sections `fill` writes. `recipe` is all it depends on beside the data.

    `how_to_build` gives the end of the error for when it may not be built.
    """

    def __init__(
        self,
        config: IndexConfig,
        index: Index,
        topic: str,
        recipe: str,
        fill: Callable[[ContainerWriter], None],
        how_to_build: Callable[[], str] = str,
    ) -> None:
        self._topic, self._fill, self._how_to_build = topic, fill, how_to_build
        self._description = f"{topic} {index.content} {recipe}".encode().split(b" ", 2)
        digest = hashlib.blake2b(f"{topic} {recipe}".encode(), digest_size=4).hexdigest()
        self._suffix = f".{topic}-{digest}.index"
        self._name = naming.companion_prefix(config, index.path) + self._suffix
        self._folders = list(
            dict.fromkeys([os.path.join(os.path.dirname(index.path), ""), cache_of(config.paths[0].folder)])
        )
        self._urls = [url.sibling(self._name) for url in naming.published_urls(config)[:1]]
        names = dict.fromkeys([self._name, naming.companion_stem(index.path) + self._suffix])
        paths = [folder + name for name in names for folder in self._folders]
        super().__init__(config, paths, paths[len(self._folders) :], self._urls)

    def load(self, path: str) -> Container | Unusable:
        file = Container(path)
        return file if description_of(file) == self._description else Unusable(Flaw.STALE)

    def staleness(self, file: Container) -> str | None:
        # A shard's middle can change without the index knowing, so its version must be the same too.
        if self.config.check_fresh and PARTS in file.sections:
            versions, paths = file.array(PARTS, PART)["version"].tolist(), self.config.paths
            if versions != opened_versions(paths) and versions != current_versions(paths):
                return "a shard has changed"
        return None

    def write(self, path: str, force: bool) -> None:
        with replacement(path) as file:
            self._fill(out := ContainerWriter(file.file))
            out.add("recipe", [b" ".join(self._description)])
            out.finish()

    def without_building(self, found: dict[str, Unusable], verify: bool) -> Container:
        raise StaleIndexError(
            f'No usable index of {self._topic} at {self._name}, and build="never". {self._how_to_build()}'
        )

    def publish(self, file: Container) -> None:
        """Upload the table to where a remote index is published."""
        for url in self._urls:
            published.upload(file.path, url)

    def relatives(self) -> Iterator[Container]:
        """Yield the tables of this recipe for any data nearby."""
        for file in companions(self._folders, end=self._suffix):
            with contextlib.suppress(_core.IndexFault):
                if description_of(file)[2:] == self._description[2:]:
                    yield file

    def keep_newest(self, count: int) -> None:
        """Remove this index's older tables on the topic. Those who have them open can go on."""
        paths = [file.path for file in companions(self._folders, self._name.rpartition("-")[0] + "-")]
        with contextlib.suppress(OSError):
            for path in sorted(paths, key=os.path.getmtime)[:-count]:
                os.unlink(path)


def companions(folders: Iterable[str], start: str = "", end: str = "") -> Iterator[Container]:
    """Yield the companions in some folders whose names have this start and end."""

    def is_wanted(name: str) -> bool:
        return name.startswith(start) and name.endswith(end) and bool(_NAME.fullmatch(name))

    return (file for file in neighbours.open_all(Container, folders, is_wanted) if "recipe" in file.sections)


def stem_of(companion: Container) -> str:
    """Return the start of a companion's name, which comes from its index's."""
    return os.path.basename(companion.path).rsplit(".", 2)[0]


def description_of(companion: Container) -> list[bytes]:
    """Return a companion's topic, its index's content digest, and its recipe."""
    return companion.array("recipe", "u1").tobytes().split(b" ", 2)


def opened_versions(paths: Sequence[Location]) -> list[int | None]:
    return [path.info and path.info.version for path in paths]


def current_versions(paths: Sequence[Location]) -> list[int]:
    """Ask for each shard's version. Some stores give another in a listing."""
    return [info.version for info in stat_many([path.with_path(path.path) for path in paths])]


def parts_of(index: Index, prefix: str, versions: list[int]) -> NDArray[Any]:
    """Return the section PARTS for one of an index's tables."""
    parts, starts = np.empty(len(versions), PART), index.starts(prefix + "rows")
    parts["version"], parts["start"] = versions, starts[:-1]
    for shard, count in enumerate(np.diff(starts).tolist()):
        size, fingerprint, crc = index.shard_facts(prefix, shard)
        digest = hashlib.blake2b(f"{size} {fingerprint} {count} {crc}".encode(), digest_size=8).digest()
        parts["digest"][shard] = int.from_bytes(digest, "little")
    return parts
