"""Tells an archive that was cut between members from one whose writer adds no end-of-archive blocks."""

from __future__ import annotations

from collections.abc import Callable

from tfd._storage.damage import Shortfall


class Endings:
    """An archive without the blocks was cut if another in its folder has them."""

    def __init__(self) -> None:
        self._terminated: set[str] = set()  # Folders.
        self._doubtful: dict[str, dict[str, int]] = {}  # By folder: the other archives, with their sizes.

    def add(self, path: str, size: int, terminated: bool, ask: Callable[[], bool] = bool) -> list[Shortfall]:
        """Note how an archive ends, and return the cuts that this proves, in it or in earlier ones.

        `ask` tells whether a sibling that is not added has the blocks. It is called at most once a folder.
        """
        folder = path.rpartition("/")[0]
        if terminated or (folder not in self._terminated and folder not in self._doubtful and ask()):
            self._terminated.add(folder)
        if not terminated:
            self._doubtful.setdefault(folder, {})[path] = size
        cut = self._doubtful.pop(folder, {}) if folder in self._terminated else {}
        return [Shortfall(path, size, 0, _CUT if size else _EMPTY) for path, size in cut.items()]


_CUT = "the archive is truncated: it lacks the end-of-archive blocks that others in its folder have"
_EMPTY = "the file is empty, unlike the whole archives in its folder"
