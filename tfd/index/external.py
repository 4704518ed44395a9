"""The shards that the kernel cannot read by itself: compressed ones, and remote ones."""

from __future__ import annotations

from tfd.index.compressed import CompressedShards
from tfd.index.layout import Index
from tfd.index.request import Request
from tfd.storage.files import open_file
from tfd.storage.remote import Url
from tfd.storage.remote.urls import CONNECTIONS
from tfd.storage.threads import ordered_map

Range = tuple[int, int, int]  # File, offset, size.
Data = bytes | memoryview

_LARGEST_REQUEST = 8 << 20
_WASTE = 0.15  # Neighbours share a request if the bytes between them add at most this share.


class ExternalShards:
    def __init__(self, index: Index, request: Request) -> None:
        self._paths = request.paths
        self._compressed = CompressedShards(index, request)
        pairs = zip(self._paths, self._compressed.is_compressed, strict=True)
        self.is_external = [compressed or isinstance(path, Url) for path, compressed in pairs]

    def read(self, file: int, offset: int, size: int) -> Data:
        """A range of any shard's content. Short if that ends first."""
        if self._compressed.is_compressed[file]:
            return self._compressed.read(file, offset, size)
        with open_file(self._paths[file]) as stored:
            return stored.read_at(offset, size)

    def read_many(self, ranges: list[Range]) -> list[Data]:
        groups = self._grouped(sorted(set(ranges)))
        remote = sum(isinstance(self._paths[group[0][0]], Url) for group in groups)
        found: dict[Range, Data] = {}
        for group in ordered_map(self._read_group, groups, min(remote, CONNECTIONS) if remote > 1 else 0):
            found.update(group)
        return [found[wanted] for wanted in ranges]

    def _grouped(self, ranges: list[Range]) -> list[list[Range]]:
        """Ranges that are best read together: by one request, or by one decoder that runs on."""
        groups: list[list[Range]] = []
        start = end = needed = 0
        for file, offset, size in ranges:
            span = max(end, offset + size) - start
            if self._compressed.is_compressed[file]:
                near = offset - end <= _LARGEST_REQUEST // 32
            else:
                near = span <= min((needed + size) * (1 + _WASTE), _LARGEST_REQUEST)
            if not (groups and groups[-1][0][0] == file and near):
                groups.append([])
                start, end, needed = offset, offset, 0
            groups[-1].append((file, offset, size))
            end, needed = max(end, offset + size), needed + size
        return groups

    def _read_group(self, group: list[Range]) -> dict[Range, Data]:
        file, start, _ = group[0]
        if self._compressed.is_compressed[file]:
            return {wanted: self.read(*wanted) for wanted in group}
        data = memoryview(self.read(file, start, max(offset + size for _, offset, size in group) - start))
        return {
            (file, offset, size): data[offset - start : offset - start + size] for _, offset, size in group
        }
