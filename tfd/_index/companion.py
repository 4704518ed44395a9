"""A further table about an index's data, built on demand and kept in a file beside the index."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._index import naming, neighbours, published, stamps
from tfd._index.config import IndexConfig, cache_of
from tfd._index.container import Container, ContainerWriter, replacement
from tfd._index.derived import DerivedFile, Flaw, Unusable
from tfd._index.layout import Index
from tfd._index.stamps import PART, PARTS, Stamp
from tfd.errors import StaleIndexError

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Writes a companion's sections. If it read the shards, it returns their stamps from before that.
Fill = Callable[[ContainerWriter], list[Stamp] | None]

_NAME = re.compile(r"(.*)\.[a-z]+-[0-9a-f]{8}\.index", re.DOTALL)

_log = logging.getLogger("tfd")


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
        fill: Fill,
        how_to_build: Callable[[], str] = str,
    ) -> None:
        self._topic, self._fill, self._how_to_build = topic, fill, how_to_build
        self._index, self._doubt = index, ""
        self.reads_shards = True  # Whether `fill` does.
        self.writing = ""  # The path that `fill` is called for.
        self._description = f"{topic} {index.content} {recipe}".encode().split(b" ", 2)
        digest = hashlib.blake2b(f"{topic} {recipe}".encode(), digest_size=4).hexdigest()
        self._suffix = f".{topic}-{digest}.index"
        self.name = naming.companion_prefix(config, index.path) + self._suffix
        self._folders = list(
            dict.fromkeys([os.path.join(os.path.dirname(index.path), ""), cache_of(config.paths[0].folder)])
        )
        self._urls = [url.sibling(self.name) for url in naming.published_urls(config)[:1]]
        names = dict.fromkeys([self.name, naming.companion_stem(index.path) + self._suffix])
        paths = [folder + name for name in names for folder in self._folders]
        super().__init__(config, paths, paths[len(self._folders) :], self._urls)

    def load(self, path: str) -> Container | Unusable:
        file = Container(path)
        return file if description_of(file) == self._description else Unusable(Flaw.STALE)

    def staleness(self, file: Container) -> str | None:
        config = self.config
        shard = stamps.changed_shard(config, self._index, file) if config.check_fresh else None
        if shard is None:
            return None
        if config.format.has_checksums:
            raise config.changed(shard, 0, "some of its records have changed")
        self._doubt = (
            f"{config.texts[shard]} was copied or touched after the {self._topic} was cached, and tar has no "
            "checksums to show that its members are the same. "
        )
        return self._doubt

    def write(self, path: str, force: bool) -> None:
        if self._doubt and self.reads_shards:
            _log.warning("%sScanning again.", self._doubt)
        self.writing = path
        with replacement(path) as file:
            if seen := self._fill(out := ContainerWriter(file.file)):
                stamps.add_stamps(out, self.config, os.fstat(file.file.fileno()), seen)
            out.add("recipe", [b" ".join(self._description)])
            out.finish()

    def without_building(self, found: dict[str, Unusable], verify: bool) -> Container:
        raise StaleIndexError(
            f'No usable index of {self._topic} at {self.name}, and build="never". '
            f"{self._doubt}{self._how_to_build()}"
        )

    def publish(self, file: Container) -> None:
        """Upload a fresh table to where a remote index is published. It gets the shards' present stamps."""
        now = stamps.current_stamps(self.config.paths)

        def copy(out: ContainerWriter) -> list[Stamp]:
            for name in sorted(file.sections.keys() - {"stamps", "home", "recipe"}):
                out.add(name, [file.array(name, "u1")])
            return now

        if stamps.recorded_stamps(file) not in ([], now) or stamps.has_moved(self.config, file):
            self._fill, self._doubt = copy, ""
            with contextlib.suppress(OSError):  # Readers can do without.
                self.write(file.path, True)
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
        paths = [file.path for file in companions(self._folders, self.name.rpartition("-")[0] + "-")]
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


def reuse_keys(config: IndexConfig, companion: Container) -> list[tuple[int, ...]]:
    """Return each part's digest and stamp. A ctime of 0 stands for any."""
    built = stamps.recorded_stamps(companion, not stamps.has_moved(config, companion))
    digests = companion.array(PARTS, PART)["digest"].tolist()
    return [(digest, *stamp) for digest, stamp in zip(digests, built, strict=True)]


def parts_of(index: Index, prefix: str, seen: list[Stamp]) -> NDArray[Any]:
    """Return the section PARTS for one of an index's tables."""
    parts, starts = np.empty(len(seen), PART), index.starts(prefix + "rows")
    parts["version"], parts["start"] = [version for version, _ in seen], starts[:-1]
    for shard, count in enumerate(np.diff(starts).tolist()):
        size, fingerprint, crc = index.shard_facts(prefix, shard)
        digest = hashlib.blake2b(f"{size} {fingerprint} {count} {crc}".encode(), digest_size=8).digest()
        parts["digest"][shard] = int.from_bytes(digest, "little")
    return parts
