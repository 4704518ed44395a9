"""The stores for Azure, the Hugging Face Hub and archives, where fsspec's common interface is not enough."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from tfd._storage.remote.retry import retrying, status_of
from tfd._storage.remote.sessions import exclusive
from tfd._storage.remote.stores import FsspecStore
from tfd._storage.store import FileInfo, Location
from tfd._storage.urls import redacted_chain
from tfd._util.imports import import_late
from tfd._util.lazy import cached_property
from tfd.errors import InputError

_T = TypeVar("_T")


class AzureStore(FsspecStore):
    """Azure Blob Storage, which shows the target of a copy at once, and fills it in the background."""

    def _copy(self, source: Location, target: Location) -> None:
        super()._copy(source, target)
        blob = self.fs.service_client.get_blob_client(*self.fs.split_path(self.inner(target))[:2])
        copied = 0

        def outcome() -> Any:
            nonlocal copied
            copy = import_late("fsspec.asyn").sync(self.fs.loop, blob.get_blob_properties).copy
            if copy.status == "pending":
                copied = int((copy.progress or "0").partition("/")[0])
                raise TimeoutError("the copy is still pending")
            return copy

        try:
            if (copy := retrying(target, outcome, lambda: copied)).status != "success":
                problem = f"The copy from {source} has ended as {copy.status}. That file is kept"
                raise OSError(errno.EIO, problem, target.text)
        except BaseException:
            with contextlib.suppress(OSError):
                self.remove(target)
            raise


class HubStore(FsspecStore):
    """The Hugging Face Hub, which allows few API calls, but many requests to its download URLs."""

    read_options: Mapping[str, Any] = {"cache_type": "none"}  # The default reads 5 MiB ahead.

    @cached_property
    def _versions(self) -> dict[str, str]:
        return {}

    def _forget_listings(self, fs: Any) -> None:
        fs.dircache.clear()  # `invalidate_cache` would also forget that the repository exists.

    def attempt(self, location: Location, request: Callable[[Any, str], _T]) -> _T:
        try:
            return super().attempt(location, request)
        except FileNotFoundError as error:
            if status_of(error) not in (401, 403):
                raise
            # The library remembers a refusal, even after the user has logged in.
            self.fs.invalidate_cache()
            raise PermissionError("the repository is private, gated or missing") from error.__cause__

    def describe(self, location: Location, fs: Any, path: str) -> Mapping[str, Any]:
        """Use the folder's last listing, if the file's download URL confirms that it is still right."""
        if path.startswith("buckets/"):  # These are no Git repositories.
            return super().describe(location, fs, path)
        with exclusive(fs):  # One thread lists the folder for all.
            url = fs.url(path)
            if fs.isdir(path):
                return {"type": "directory"}
        version = import_late("huggingface_hub").get_hf_file_metadata(url, token=fs.token).etag
        if self._versions.setdefault(path, version) != version:
            self._versions[path] = version
            if self._links is not None:
                self._links.forget(location)  # A remembered redirect leads to the old file.
        with exclusive(fs):
            with contextlib.suppress(FileNotFoundError):
                entry: Mapping[str, Any] = fs.info(path)
                if version == (entry["lfs"]["sha256"] if entry["lfs"] else entry["blob_id"]):
                    return entry
            return super().describe(location, fs, path)


class ArchiveStore(FsspecStore):
    """The members of one archive.

    fsspec names a member as `zip://a.tfrecord::k.zip`. Its location is `zip::file:///data/k.zip!/a.tfrecord`
    instead, so that it ends in the member's name, as any other path does.
    """

    def __init__(self, protocol: str, archive: Location, options: Mapping[str, Any] | None) -> None:
        scheme = "file://" if archive.store.is_mounted else ""
        super().__init__(f"{protocol}://::{scheme}{archive.path}", None, options)
        self._protocol, self._archive, self._archive_version = protocol, archive, 0
        self.root = f"{protocol}::{scheme}{redacted_chain(archive.text)}!/"
        self.is_default = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._protocol, self._archive, self._options)

    def _make_fs(self, options: dict[str, Any]) -> Any:
        self._archive_version = self._archive.stat().version
        return super()._make_fs(options)

    def inner(self, location: Location) -> str:
        if not f"{location.path}/".startswith(self.root):
            raise InputError(f"{location} is not in {self._archive}. Give each archive as a URL of its own.")
        return location.path[len(self.root) :].rstrip("/")

    def file_info(self, entry: Mapping[str, Any]) -> FileInfo:
        return FileInfo(entry["size"], self._archive_version)  # A member's own time is often a constant.
