"""A progress bar, shown on a terminal only."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import Any

from tfd._util.cancel import check_cancelled
from tfd._util.imports import import_late
from tfd._util.resources import Closing


class Progress(Closing):
    """Shared by the threads of one job. `add` also stops a thread whose task is cancelled."""

    def __init__(self, description: str, total: int | None, unit: str = "B") -> None:
        self._lock = threading.Lock()
        self._bar: Any = None
        if getattr(sys.stderr, "isatty", bool)():
            tqdm = import_late("tqdm").tqdm
            self._bar = tqdm(
                desc=description, total=total, unit=unit, unit_scale=True, delay=0.3, leave=False
            )

    def add(self, size: int) -> None:
        check_cancelled()
        if self._bar is not None:
            with self._lock:
                self._bar.update(size)

    def follow(self, stream: Any) -> Callable[[], None]:
        """Return a function that adds the bytes that a stream has `consumed` since its last call."""
        start = 0

        def report() -> None:
            nonlocal start
            self.add(stream.consumed - start)
            start = stream.consumed

        return report

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
