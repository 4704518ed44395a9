"""An object in S3, over the client of s3fs.

That file system's own reads start again from their first byte when a connection drops, and hide which
version of the object they got.
"""

from __future__ import annotations

from typing import Any

from tfd._storage.remote.objects import ObjectFile, version_of
from tfd._storage.remote.retry import changed, retrying, status_of
from tfd.errors import InputError

_PIECE_BYTES = 1 << 20


class S3File(ObjectFile):
    def _confirm(self) -> None:
        if self.version_read != self.version:
            super()._confirm()

    async def _get(self, fs: Any, start: int, stop: int, pieces: list[bytes]) -> None:
        bucket, key, version = fs.split_path(self._store.inner(self._location))
        options = {**getattr(fs, "req_kw", {}), **({"VersionId": version} if version else {})}
        try:
            response = await fs._call_s3(
                "get_object", Bucket=bucket, Key=key, Range=f"bytes={start}-{stop - 1}", **options
            )
        except OSError as error:
            if status_of(error) == 416:  # The object ends before the range.
                return
            raise
        try:
            version = version_of(response.get("ETag"))
            if self.version_read not in (None, version):
                raise changed(self._location)
            self.version_read = version
            if start and not response.get("ContentRange", "").startswith(f"bytes {start}-"):
                raise InputError(f"The server of {self.path} ignores Range requests. Download the file.")
            left = min(stop - start, response.get("ContentLength", stop - start))
            while left:
                if not (piece := await response["Body"].read(min(left, _PIECE_BYTES))):
                    raise ConnectionResetError("the response ended early")
                pieces.append(piece)
                left -= len(piece)
        finally:
            response["Body"].close()

    def read_at(self, offset: int, size: int) -> bytes:
        if size <= 0:
            return b""  # A server would take an empty range for the whole object.
        store = self._store
        fs = store.fs
        pieces: list[bytes] = []

        def arrived() -> int:
            return sum(map(len, pieces))

        retrying(
            self._location,
            lambda: store.run(self._get, fs, offset + arrived(), offset + size, pieces),
            arrived,
        )
        return b"".join(pieces)
