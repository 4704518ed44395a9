"""Records by position."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from tfd._keyed import Key
from tfd.index.request import Build, Request
from tfd.index.source import Access, IoMode, Source
from tfd.storage.damage import OnCorrupt, Skipped
from tfd.storage.files import Closing
from tfd.storage.inputs import Inputs, PathLike, resolve
from tfd.storage.tar_listing import KeyRule
from tfd.views.files import FileNode, TarNode, in_order_of
from tfd.views.node import Node
from tfd.views.selection import Sliced

if TYPE_CHECKING:
    from tfd.views.node import Positions

__all__ = ["Dataset"]


class Dataset(Closing):
    """The records of a list of files, by position. Safe in many threads and across `fork`, and picklable.

    Args:
        inputs: A file, folder, pattern, or a list of them. A list keeps its order.
        key: The feature that holds the keys. "auto" is "key" if the first record has it; None is no keys.
        key_rule: Where a tar member's name splits into key and field: "first_dot" (default) or "last_dot".
        index_file: Where the index is kept. By default it lies beside the data.
        io: "mmap", "pread", or "auto" to choose by the data's size and place.
        verify: Check both CRCs at every read.
        build: "never" raises StaleIndexError instead of building an index.
        check_fresh: False skips the look at each file when opening.
        on_corrupt: "skip" leaves damaged records out of the index, with a warning.
        max_workers: The threads that build the index.
    """

    _node: Node

    def __init__(
        self,
        inputs: Inputs,
        *,
        key: str | None = "auto",
        key_rule: KeyRule | None = None,
        index_file: PathLike | None = None,
        io: IoMode = "auto",
        verify: bool = True,
        build: Build = "auto",
        check_fresh: bool = True,
        on_corrupt: OnCorrupt = "raise",
        max_workers: int | None = None,
    ) -> None:
        files = resolve(inputs, look=check_fresh)
        request = Request.of(
            files,
            key,
            index_file,
            build=build,
            check_fresh=check_fresh,
            on_corrupt=on_corrupt,
            workers=max_workers,
        )
        source = Source(request, Access(io, verify, key_rule=key_rule))
        self._node = in_order_of(
            TarNode(source) if files.format == "tar" else FileNode(source, key), files.paths
        )

    @staticmethod
    def _of(node: Node) -> Dataset:
        view = Dataset.__new__(Dataset)
        view._node = node
        return view

    def _position(self, position: int) -> int:
        length, index = self._node.length, operator.index(position)
        if not -length <= index < length:
            raise IndexError(f"position {index} is outside a dataset of {length} samples")
        return index + length if index < 0 else index

    def __len__(self) -> int:
        return self._node.length

    def __getitem__(self, item: Any) -> Any:
        if not isinstance(item, slice):
            return self._node.sample(self._position(item))
        return self._of(Sliced(self._node, range(len(self))[item]))

    def raw(self, position: int) -> bytes:
        """A TFRecord record's bytes, whether or not they are an Example."""
        node = self._node
        if type(position) is not int or not 0 <= position < node.length:
            position = self._position(position)
        return node.raw(position)

    def key(self, position: int) -> str:
        """The key of the sample at a position."""
        return self._node.key(self._position(position))

    def positions(self, keys: Iterable[Key]) -> Positions:
        """The positions of these keys, as an int64 array. KeyError names the first that is missing."""
        if isinstance(keys, (str, bytes)):
            raise TypeError(f"positions takes a list of keys: write positions([{keys!r}])")
        keys = list(keys)
        found = self._node.find(keys)
        if len(found) and found.min() < 0:
            raise KeyError(keys[int(found.argmin())])
        return found

    @property
    def index_file(self) -> str:
        """Where the index in use is. For a view of several datasets, the first one's."""
        return self._node.sources()[0].index_file

    @property
    def skipped(self) -> Skipped:
        """The damage that `on_corrupt="skip"` passed over."""
        counts = [source.skipped for source in dict.fromkeys(self._node.sources())]
        return Skipped(sum(count.records for count in counts), sum(count.bytes for count in counts))

    def close(self) -> None:
        """Release all files and mappings, which views share. A later read opens them again."""
        for source in self._node.sources():
            source.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {len(self)} samples>"
