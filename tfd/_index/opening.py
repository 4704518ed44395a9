"""Opens a fresh index, and publishes one."""

from __future__ import annotations

from dataclasses import replace

from tfd._index import naming, neighbours, published, retention
from tfd._index.build import build_index
from tfd._index.config import IndexConfig, cached_copy
from tfd._index.derived import DerivedFile, Flaw, Unusable
from tfd._index.freshness import unchanged_shards
from tfd._index.layout import Index
from tfd._index.scanning import Scanner
from tfd._storage.store import stat_many
from tfd.errors import InputError, StaleIndexError


class IndexFile(DerivedFile[Index]):
    """`scanner` replaces the local threads. Without `cache`, only the paths beside local data will do."""

    def __init__(self, config: IndexConfig, scanner: Scanner | None = None, cache: bool = True) -> None:
        beside, cached = naming.local_paths(config)
        paths = beside + cached if cache or not beside else beside
        read_only = (beside or cached)[2:]  # See `naming.names`.
        super().__init__(config, paths, read_only, naming.published_urls(config))
        self._scanner = scanner
        self.advice = "Name a writable place with index_file= or --index-file"
        self.advice += ", or set TFD_CACHE_DIR" if cache and beside and cached else ""

    def load(self, path: str) -> Index | Unusable:
        index, config = Index(path), self.config
        if index.is_for(config):
            return index
        is_named = path == config.index_file
        if index.names != config.names or index.format != config.format.name:
            return Unusable(Flaw.OTHER_FILES, f"{path} is for another list of files", is_named)
        built = "without a key feature" if index.key is None else f"for the key feature {index.key!r}"
        return Unusable(Flaw.OTHER_KEY, f"{path} was built {built}, not for {config.key!r}", is_named)

    def _needs_check(self, index: Index) -> bool:
        return self.config.check_fresh and index.content != self.config.trusted

    def staleness(self, file: Index) -> str | None:
        config = self.config
        if self._needs_check(file):
            paths = dict(enumerate(config.paths))
            unchanged = unchanged_shards(file, paths, config.on_corrupt == "raise", config.seen)
            if changed := paths.keys() - unchanged.keys():
                return f"{paths[min(changed)]} has changed since {file.path} was built"
        if config.check_fresh and config.on_corrupt == "skip" and file.partial_shards():
            return f'{file.path} was built without on_corrupt="skip"'
        return None

    def write(self, path: str, force: bool) -> None:
        build_index(self.config, path, not force, self._scanner)

    def without_building(self, found: dict[str, Unusable], verify: bool) -> Index:
        config = self.config
        # An index for another key has a name of its own if the usual one was taken.
        for other, covered in neighbours.open_each(config, neighbours.relatives(config)):
            if other.path not in found and tuple(covered) == config.texts:
                if isinstance(index := self.inspect(other.path, verify), Index):
                    return index
                found[other.path] = index
        # An index that a newer one has superseded can be restored from that one, without a scan.
        earlier = retention.as_superseded(config) if config.is_sorted else config
        if earlier is not None and len(neighbours.reused_parts(earlier)) == len(earlier.paths):
            return IndexFile(replace(earlier, build="auto")).open(verify)
        problem = max(found.values(), key=lambda each: each.flaw).problem
        place = next(iter(naming.published_urls(config)), self.paths[0])
        raise StaleIndexError(
            f'No usable index, and build="never": {problem or f"there is none at {place}"}. '
            f"Build it with: {config.command()}"
        )

    def open(self, verify: bool = False, force: bool = False) -> Index:
        """Also raise for a loss that the index knows of, unless that is to be skipped."""
        index = super().open(verify, force)
        if not self.built:
            # A newer published index may know of a change in a shard's middle, which no freshness check sees.
            url = self.unfetched.get(index.path)
            if url and self._needs_check(index) and published.update(url):
                return self.open(verify)
            if self.fetched:
                retention.remove_older_copies(self.config, index.path)
        if self.config.on_corrupt == "raise" and (damage := index.damage(self.config.texts)):
            raise damage[0].error()
        return index


def publish_index(
    config: IndexConfig, force: bool = False, scanner: Scanner | None = None
) -> tuple[Index, str, bool]:
    """See that a fresh index lies beside the data or at `index_file`. Returns it, where, and if it is new."""
    file = IndexFile(config, scanner, cache=False)

    def current() -> tuple[Index, bool]:
        """Scan the shards that were written again, even with the same ends. If all were, they are a copy."""
        index = file.open(True, force)
        versions = dict(zip(config.texts, index.shards["version"].tolist(), strict=True))
        touched = [
            now.version != then for now, then in zip(stat_many(config.paths), versions.values(), strict=True)
        ]
        if file.built or all(touched) or not any(touched):
            return index, file.built
        return IndexFile(replace(config, seen=versions), scanner, cache=False).open(True), True

    if not (urls := naming.published_urls(config)):
        index, built = current()
        return index, index.path, built
    # An index that is published under a name without the prefix is kept up to date there.
    older = [url for url in urls[2:] if published.fetch(url, again=True) not in (None, published.FOREIGN)]
    for url in older + urls[:2]:
        version = published.fetch(url, again=True)
        if version is None or (version != published.FOREIGN and file.may_replace(cached_copy(url))):
            index, built = current()
            return index, url.text, published.upload(index.path, url) or built
    raise InputError(f"Cannot use {urls[-1]} as the index: it is another file. Give another index_file.")
