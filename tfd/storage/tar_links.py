"""The content of links, for a reader that meets them in a stream."""

from __future__ import annotations

import tempfile
from collections.abc import Callable

import numpy as np

from tfd.storage import tar
from tfd.storage.files import Closing, File
from tfd.storage.streams import window_over
from tfd.storage.tar_listing import SPARSE


class LinkedContent(Closing):
    """Reads an archive twice more: to list it, and to put the files that links share in a scratch file."""

    def __init__(self, reopen: Callable[[], File]) -> None:
        with window_over(reopen(), "tar") as window:
            self._listing = listing = tar.list_archive(window, lambda damage: None)
        members = listing.members
        linked = members[(members["header"] != listing.offsets) & (members["kind"] <= SPARSE)]
        self._places: dict[int, tuple[int, int]] = {}
        self._scratch = tempfile.TemporaryFile(prefix=".tfd-")  # noqa: SIM115
        try:
            with window_over(reopen(), "tar") as window:
                for row in linked[np.unique(linked["header"], return_index=True)[1]]:
                    header, size = int(row["header"]), int(row["header_size"]) + int(row["stored"])
                    if window.skip(header - window.offset) and window.need(size):
                        self._places[header] = self._scratch.tell(), size
                        self._scratch.write(window.data[:size])
        except BaseException:
            self.close()
            raise

    def read(self, offset: int, name: str) -> bytes:
        """What the link at `offset` stands for. A ValueError says why that cannot be had."""
        listing = self._listing
        link = int(listing.offsets.searchsorted(np.uint64(offset)))
        if link == len(listing.offsets) or listing.offsets[link] != offset or listing.name(link) != name:
            raise ValueError("the archive was different when it was read again")
        row = listing.members[link]
        if row["kind"] > SPARSE or int(row["header"]) not in self._places:
            raise ValueError("it leads to no file in the archive")
        if listing.losses.offsets and min(listing.losses.offsets) < max(offset, int(row["header"])):
            raise ValueError("the file it leads to may have been lost to damage")
        start, size = self._places[int(row["header"])]
        self._scratch.seek(start)
        return bytes(tar.member_data(self._scratch.read(size), row))

    def close(self) -> None:
        self._scratch.close()
