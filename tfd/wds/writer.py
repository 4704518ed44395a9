"""`TarWriter`, `ShardWriter`, and the encoder of each extension."""

from __future__ import annotations

import contextlib
import functools
import io
import logging
import os
import pickle
import re
import tarfile
import threading
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, BinaryIO

from tfd._compression.codecs import compression_name
from tfd._storage.local import local
from tfd._storage.store import Location
from tfd._storage.urls import masked
from tfd._util.resources import Publishing
from tfd.errors import InputError
from tfd.wds import tenbin
from tfd.wds._shard_run import ShardRun
from tfd.wds.autodecode import _cached_extra
from tfd.wds.gopen import _as_url, _locate_destination
from tfd.writer._members import DEFAULT_MTIME, ENCODERS, Encoder, MemberEncoder, encode_value
from tfd.writer._members import imageencoder as imageencoder
from tfd.writer._members import numpy_dumps as numpy_dumps
from tfd.writer._sink import Sink, SinkWriter, open_output, resolve_compression
from tfd.writer._unclosed import settle_when_dropped

_log = logging.getLogger("tfd")


def numpy_npz_dumps(data: Mapping[str, Any]) -> bytes:
    """Encode a dict of arrays as a compressed `.npz`, without timestamps."""
    if not isinstance(data, Mapping):
        raise ValueError(f"npz holds a dict of arrays, not a {type(data).__name__}")
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in data.items():
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), numpy_dumps(array), zipfile.ZIP_DEFLATED)
    return file.getvalue()


def torch_dumps(data: Any) -> bytes:
    """Encode a value with `torch.save`."""
    file = io.BytesIO()
    _cached_extra("torch", "Encoding .pth").save(data, file)
    return file.getvalue()


def bytestr(data: Any) -> bytes:
    """Return bytes as they are, and the text of anything else."""
    return data if isinstance(data, bytes) else str(data).encode()


def tenbin_dumps(x: Any) -> bytes:
    return tenbin.encode_buffer(x if isinstance(x, list) else [x])


def mp_dumps(x: Any) -> Any:
    return _cached_extra("msgpack", "Encoding MessagePack").packb(x)


def cbor_dumps(x: Any) -> Any:
    return _cached_extra("cbor2", "Encoding CBOR").dumps(x)


_Handlers = dict[str, Callable[[Any], Any]]


def add_handlers(d: _Handlers, keys: str | Iterable[str], value: Callable[[Any], Any]) -> None:
    """Make `value` the encoder of the extensions `keys` ("jpg png", or a list) in `d`."""
    d.update(dict.fromkeys(keys.split() if isinstance(keys, str) else keys, value))


def make_handlers() -> _Handlers:
    """Return a new dict of the standard extensions' encoders."""
    handlers: _Handlers = {**ENCODERS, "pth": torch_dumps, "npz": numpy_npz_dumps, "cbor": cbor_dumps}
    add_handlers(handlers, "cls cls2 class count index inx id", lambda value: str(value).encode("ascii"))
    add_handlers(handlers, "pyd pickle pkl", pickle.dumps)
    add_handlers(handlers, "ten tb tenbin", tenbin_dumps)
    add_handlers(handlers, "mp msg msgpack", mp_dumps)
    return handlers


default_handlers = make_handlers()


def encode_based_on_extension1(data: Any, tname: str, handlers: _Handlers) -> Any:
    """Encode the value of the field `tname`. One whose name starts with "_" is left as it is."""
    return data if tname[:1] == "_" else encode_value(data, tname, tname.lower().endswith(".gz"), handlers)


def encode_based_on_extension(sample: Mapping[str, Any], handlers: _Handlers) -> dict[str, Any]:
    """Encode every field of a sample."""
    return {name: encode_based_on_extension1(value, name, handlers) for name, value in sample.items()}


def make_encoder(spec: Encoder) -> Callable[[Any], Any]:
    """Return the function of a sample that `TarWriter(encoder=spec)` stands for."""
    if callable(spec):
        return spec
    if spec is None or spec is False:
        return dict
    return functools.partial(
        encode_based_on_extension, handlers=default_handlers if spec is True else dict(spec)
    )


class TarWriter(SinkWriter):
    """Writes samples to one shard: a path, a URL that `gopen` can write, or a binary stream.

    A file appears under its name only when it is closed; an exception inside `with` leaves an older
    file untouched. A stream is flushed and left open. Equal samples give equal files.

    Args:
        compress: True or "gz", "bz2", "xz", "zst", or False. None goes by the name.
        encoder: True for the standard extensions, a dict from extensions to functions, a function of the
            whole sample, or False.
        keep_meta: Whether to write the fields that start with "_".
        mtime: The members' time, in whole seconds. `user`, `group` and `mode` also go into their headers.
        format: One of `tarfile`'s constants, for a member that a plain header cannot describe.
        fs: An fsspec file system to write to.
        storage_options: What fsspec needs to open a URL.
    """

    def __init__(
        self,
        fileobj: str | os.PathLike[str] | BinaryIO,
        user: str = "bigdata",
        group: str = "bigdata",
        mode: int = 0o444,
        compress: bool | str | None = None,
        encoder: Encoder = True,
        keep_meta: bool = False,
        mtime: float | None = None,
        format: int | None = None,
        *,
        fs: Any = None,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        location = _locate_destination(fileobj, fs, storage_options)
        name = location.text
        if format not in (None, tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
            raise InputError(f"{name}: format is None or one of tarfile's *_FORMAT constants, not {format!r}")
        owner = tarfile.TarInfo()
        owner.uname, owner.gname, owner.mode = user, group, mode
        owner.mtime = DEFAULT_MTIME if mtime is None else int(mtime)
        encoder = default_handlers if encoder is True else encoder
        self._encode = MemberEncoder(name, encoder, keep_meta, owner, format).encode
        compression = _compression(name if isinstance(fileobj, (str, os.PathLike)) else "", compress)
        self._sink = Sink(location, lambda: open_output(location), compression, trailer=_end_of_archive)
        self._settle = settle_when_dropped(self, self._sink)

    def write(self, obj: Mapping[str, Any]) -> int:
        """Write a sample as the members `<__key__>.<field>`, and return the size of their payloads.

        A sample that cannot be encoded, or would not read back, raises `SchemaError`; none of it is written.
        """
        pieces, size = self._encode(obj)
        self._sink.extend(b"".join(pieces))
        return size


class ShardWriter(Publishing):
    """Writes samples to the shards `pattern % number`. Other arguments are those of `TarWriter`.

    Each shard appears when it is full, and an exception inside `with` discards only the unfinished one. But
    if the first shard exists, the new ones stay hidden until `close()` replaces the whole earlier run.

    Args:
        maxcount: A shard ends at this many samples.
        maxsize: A shard ends at this many bytes of payload.
        post: Called with each shard's name, once it has appeared.
        start_shard: The first shard's number, by default 0. Pass it if writers share the pattern: then only
            shards written again are replaced, and `close()` refuses to leave a longer run's end.
        verbose: Whether to log each new shard.
        opener: Given a shard's name, returns its binary stream, which is closed with the shard. The name
            must be free.
    """

    def __init__(
        self,
        pattern: str | os.PathLike[str],
        maxcount: int = 100_000,
        maxsize: float = 3e9,
        post: Callable[[str], object] | None = None,
        start_shard: int | None = None,
        verbose: int = 1,
        opener: Callable[[str], BinaryIO] | None = None,
        **kw: Any,
    ) -> None:
        self.pattern = _as_url(pattern)
        self.shard = start_shard or 0  # the number of the next shard
        try:
            self.fname: str = self.pattern % self.shard
        except (TypeError, ValueError):
            raise InputError(
                f"{masked(self.pattern)}: the pattern needs one number, as in shard-%06d.tar"
            ) from None
        if maxcount < 1 or maxsize <= 0:
            raise InputError(f"{masked(self.pattern)}: maxcount and maxsize must be positive")
        self.maxcount, self.maxsize, self.post = maxcount, maxsize, post
        self.verbose, self.opener, self.kw = verbose, opener, kw
        self.total = self.count = self.size = 0
        self.tarstream: TarWriter | None = None
        self._open = contextlib.ExitStack()  # The current shard, and the stream from `opener`.
        self._unposted: list[str] = []
        self._failure: Exception | None = None
        self._lock = threading.RLock()
        locate = functools.partial(_locate_shard, self.pattern, opener is not None, kw)
        self._run = ShardRun(locate, start_shard, opener is not None)
        settle_when_dropped(self, self._run)
        self.next_stream()

    def write(self, obj: Mapping[str, Any]) -> None:
        """Write a sample, as `TarWriter.write` does."""
        self._run.check_open()  # Before the lock: in a forked child, it may be held for ever.
        with self._lock:
            if self.tarstream is None or self.count >= self.maxcount or self.size >= self.maxsize:
                self.next_stream()
            assert self.tarstream is not None
            self.size += self.tarstream.write(obj)
            self.count += 1
            self.total += 1

    def next_stream(self) -> None:
        """Finish the current shard and start the next."""
        self._run.check_open()
        with self._lock:
            self.finish()
            self._run.check_open()  # Another thread, or `post`, may have closed it.
            self.fname = self.pattern % self.shard
            if self.verbose:
                _log.info("writing %s, after %d samples", masked(self.fname), self.total)
            with self._or_abort():
                target: Any
                name, target = self._run.add()
                compression = _compression(name.text, self.kw.get("compress"))
                if self.opener is not None:
                    target = self._open.enter_context(contextlib.closing(self.opener(self.fname)))
                self.tarstream = TarWriter(target, **{**self.kw, "compress": compression or False})
            self.tarstream._settle.detach()  # The run ends an unclosed shard.
            self._run.sink = self.tarstream._sink
            self._open.push(self.tarstream)
            self.shard += 1
            self.count = self.size = 0

    def finish(self) -> None:
        """Finish the current shard. The next `write` starts another."""
        if not self._run.closed:
            with self._lock:
                if self.tarstream is not None:
                    with self._or_abort():
                        self._open.close()
                    self.tarstream = None
                    self._run.mark_start()
                    self._unposted.append(self.fname)
                if self._run.staging is None:
                    self._post()

    def close(self) -> None:
        """Finish the last shard, and replace an earlier run. Raises as `tfd.ShardedWriter.close` does."""
        if not self._run.closed:
            with self._lock:
                self.finish()
                if not self._run.closed:
                    self._run.close()
                    self._post()
        if self._failure is not None:
            raise self._failure

    def abort(self) -> None:
        """Close without publishing more, as an exception inside `with` does."""
        if not self._run.closed:
            with self._lock, self._open:
                self._run.abort()

    @contextlib.contextmanager
    def _or_abort(self) -> Iterator[None]:
        """Any exception in the block may have lost a shard, so it ends the run."""
        try:
            yield
        except BaseException as error:
            self._failure = error if isinstance(error, Exception) else None
            self.abort()
            raise

    def _post(self) -> None:
        names, self._unposted = self._unposted, []
        if self.post is not None:
            for name in names:
                self.post(name)


def _locate_shard(pattern: str, by_opener: bool, options: dict[str, Any], number: int) -> Location:
    name = pattern % number
    return (
        local(name)
        if by_opener
        else _locate_destination(name, options.get("fs"), options.get("storage_options"))
    )


def _end_of_archive(size: int) -> bytes:
    end = 2 * tarfile.BLOCKSIZE
    return bytes(end + -(size + end) % tarfile.RECORDSIZE)


def _compression(name: str, compress: bool | str | None) -> str | None:
    if compress is None:
        # webdataset's rule: the name ends in a codec's usual suffix, with or without the dot.
        if ending := re.search(r"(gz|bz2|xz|zst)\Z", name):
            return compression_name(ending[1])
        # For any other suffix, a command may be doing the compressing itself.
        compress = False if name.startswith("pipe:") else "auto"
    return resolve_compression(name, "gzip" if compress is True else compress or None, any_compression=True)
