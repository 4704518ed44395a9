"""The exceptions and warnings of tfd. Failures of the system stay `OSError`."""

from __future__ import annotations

from typing import Any


class Error(Exception):
    """Base of every error that tfd raises about data, indexes or inputs."""


class CorruptDataError(Error):
    """A file is damaged or cut. In a compressed file, `offset` counts inflated bytes."""

    def __init__(self, message: str, path: str | None = None, offset: int | None = None) -> None:
        super().__init__(message)
        self.path = path
        self.offset = offset

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.args[0], self.path, self.offset), vars(self)


class StaleIndexError(Error):
    """The index is missing, damaged or no longer describes the data, and cannot be rebuilt just now."""


class MissingShardError(StaleIndexError, FileNotFoundError):
    """A file of an open dataset has been removed."""


class SchemaError(Error, ValueError):
    """A record or value does not have the features, types or shapes that were asked for."""


class InputError(Error, ValueError):
    """A path, pattern or option cannot be used."""


class SampleError(Error):
    """A function could not take a sample. If `url`, its file, is None, a Dataset's `map` fills it in."""

    url: str | None = None


class DataWarning(UserWarning):
    """Data was skipped, or is hidden by a repeated key, or will be slow to read."""
