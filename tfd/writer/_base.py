"""What every writer does at the end of a `with` block."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tfd.storage.files import Closing

if TYPE_CHECKING:
    from types import TracebackType


class Publishing(Closing):
    """A context manager that closes, or after an exception, aborts."""

    def abort(self) -> None:
        raise NotImplementedError

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if kind is None:
            self.close()
        else:
            self.abort()
