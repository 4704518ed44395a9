"""Encodes samples as tar members."""

from __future__ import annotations

import copy
import functools
import gzip
import io
import json
import tarfile
from collections.abc import Callable, Mapping
from typing import Any
from zlib import adler32

import numpy as np

from tfd._core import split_name
from tfd._util.imports import MissingExtra
from tfd.errors import InputError, SchemaError
from tfd.image._pillow import pillow

Encoder = bool | Mapping[str, Callable[[Any], Any]] | Callable[[Any], Mapping[str, Any]] | None

DEFAULT_MTIME = 315_532_800  # 1980. Not 0, about which GNU tar warns for every member.
_BLOCK = tarfile.BLOCKSIZE
_PADDINGS = [bytes(-size % _BLOCK) for size in range(_BLOCK)]
_NAME_BYTES = 100
_LONGEST_NAME = 4096  # what file systems take, so that the shard can be unpacked
_OCTAL_SIZES = 8**11
_CACHED_LAYOUTS = 1024

# A field's name, the end of its member's name, and whether its bytes are to be gzipped.
_Layout = list[tuple[str, bytes, bool]]


def numpy_dumps(data: Any) -> bytes:
    """Encode an array as `.npy`."""
    file = io.BytesIO()
    np.lib.format.write_array(file, np.asanyarray(data), allow_pickle=False)
    return file.getvalue()


def imageencoder(image: Any, format: str = "PNG") -> bytes:
    """Encode a Pillow image, or an array of `uint8` or of floats from 0 to 1."""
    kind = {"JPG": "JPEG", "IMG": "JPEG", "IMAGE": "JPEG", "TIF": "TIFF"}.get(format.upper(), format.upper())
    if isinstance(image, np.ndarray):
        image = pillow().fromarray(_as_pixels(image))
    if not isinstance(image, pillow().Image):
        raise ValueError(f"an image is a NumPy array or a Pillow image, not a {type(image).__name__}")
    file = io.BytesIO()
    image.save(file, kind, **({"quality": 100} if kind == "JPEG" else {}))
    return file.getvalue()


def _as_pixels(array: Any) -> Any:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.ndim != 2 and array.shape[2:] not in ((3,), (4,)):
        raise ValueError(f"an image has the shape (H, W) or (H, W, 1, 3 or 4), not {array.shape}")
    if array.dtype.kind != "f":
        return array
    if not (array.min() > -0.001 and array.max() < 1.001):
        raise ValueError(f"a float image lies within 0 to 1, not {array.min()} to {array.max()}")
    return (array.clip(0, 1) * 255.0).astype(np.uint8)


_IMAGES = {"JPEG": "jpg jpeg img image", "PNG": "png", "PPM": "pbm pgm ppm", "TIFF": "tif tiff"}
ENCODERS: dict[str, Callable[[Any], Any]] = {
    "npy": numpy_dumps,
    **dict.fromkeys(["json", "jsn"], lambda value: json.dumps(value).encode()),
    **{n: functools.partial(imageencoder, format=kind) for kind, own in _IMAGES.items() for n in own.split()},
}


def encode_value(
    value: Any, field: str, gzipped: bool, encoders: Mapping[str, Callable[[Any], Any]]
) -> bytes:
    """Return a field's bytes. A value that is not bytes or text is encoded by the field's extension."""
    if not isinstance(value, (str, bytes, bytearray, memoryview)):
        extension = (field[:-3] if gzipped else field).rpartition(".")[2].lower()
        encode = encoders.get(extension)
        if encode is None:
            raise ValueError(f"no encoder turns {type(value).__name__} into .{extension}; pass bytes")
        value = encode(value)
    if type(value) is not bytes:
        value = value.encode() if isinstance(value, str) else memoryview(value).tobytes()
    return gzip.compress(value, mtime=0) if gzipped else value


class MemberEncoder:
    """Encodes the samples of one shard, in their order. `where` names the shard in errors."""

    last_dot = False  # Whether the shard will be read by that key rule, so that a key may hold dots.

    def __init__(self, where: str, encoder: Encoder, keep_meta: bool, owner: tarfile.TarInfo, format: Any):
        if not (encoder is None or isinstance(encoder, (bool, Mapping)) or callable(encoder)):
            raise InputError(f"{where}: encoder is True, False, a function or a dict, not {encoder!r}")
        self._where = where
        self._prepare = encoder if callable(encoder) else None
        self._by_extension = encoder if isinstance(encoder, Mapping) else None
        self._keep_meta = keep_meta
        self._owner = owner
        self._format: Any = tarfile.PAX_FORMAT if format is None else format
        self._layouts: dict[tuple[str, ...], _Layout] = {}
        self._last_key: str | None = None
        self._last_layout: _Layout = []
        try:
            blank = owner.tobuf(tarfile.USTAR_FORMAT, "utf-8")
        except ValueError as error:
            raise InputError(f"{where}: mtime={owner.mtime} does not fit a tar header ({error})") from None
        # All but the name, the size and the checksum is the same in every header.
        self._fixed = blank[100:124], blank[135:148], blank[154:]
        self._fixed_sum = sum(b"".join(self._fixed)) + 7 * ord(" ")  # a checksum counts as spaces

    def encode(self, sample: Mapping[str, Any]) -> tuple[list[bytes], int]:
        """Return the byte strings that make up the sample's members, and the size of their payloads."""
        if self._prepare is not None:
            sample = self._prepare(sample)
        try:
            key = sample["__key__"]
        except (KeyError, TypeError, IndexError):
            raise SchemaError(f"{self._where}: a sample is a dict with a '__key__': {sample!r:.80}") from None
        layout = self._layouts.get(tuple(sample)) or self._new_layout(key, sample)
        if type(key) is not str or not key.isalnum():
            self._check_key(key, layout)
        seen = self._check_same_key(key, layout) if key == self._last_key else layout
        stem = key.encode("utf-8", "surrogateescape")
        owner, time, tail = self._fixed
        pieces: list[bytes] = []
        total = 0
        for field, ending, gzipped in layout:
            data = sample[field]
            if type(data) is not bytes or gzipped:
                data = self._payload(key, field, data, gzipped)
            name, size = stem + ending, len(data)
            total += size
            if len(name) <= _NAME_BYTES and size < _OCTAL_SIZES:
                octal = b"%011o" % size
                # Started from 0, the low half of Adler-32 is the sum of so few bytes.
                checksum = b"%06o" % (self._fixed_sum + (adler32(name + octal, 0) & 0xFFFF))
                name = name.ljust(_NAME_BYTES, b"\0")
                pieces += (name, owner, octal, time, checksum, tail, data, _PADDINGS[size % _BLOCK])
            else:
                pieces += (self._long_header(name, size), data, _PADDINGS[size % _BLOCK])
        self._last_key, self._last_layout = key, seen
        return pieces, total

    def _new_layout(self, key: object, sample: Mapping[str, Any]) -> _Layout:
        for field in sample:
            if not isinstance(field, str) or not field or "/" in field or "\0" in field:
                raise self._error(key, f"{field!r} cannot be a field: it must be text, without '/' or NUL")
        fields = sorted(f for f in sample if f != "__key__" and (self._keep_meta or f[0] != "_"))
        if not fields:
            raise self._error(key, "it has no field to write; those that start with '_' need keep_meta=True")
        if len({"__key__", *map(str.lower, fields)}) <= len(fields):
            raise self._error(key, f"fields are read in lower case, so some of {fields} would clash")
        encodes = self._by_extension is not None
        layout = [
            (f, f".{f}".encode("utf-8", "surrogateescape"), encodes and f.lower().endswith(".gz"))
            for f in fields
        ]
        if len(self._layouts) < _CACHED_LAYOUTS:
            self._layouts[tuple(sample)] = layout
        return layout

    def _check_key(self, key: object, layout: _Layout) -> None:
        if not isinstance(key, str):
            raise self._error(key, f"'__key__' must be a str, not {type(key).__name__}")
        last_dot = self.last_dot and "." in key.rpartition("/")[2]
        for field, _, _ in layout if last_dot or key[:2] == "__" else layout[:1]:
            parts = split_name(f"{key}.{field}", not last_dot)
            if parts is None or parts[0] != key or "\0" in key:
                raise self._error(
                    key,
                    "this key would not read back. Its last part must not be empty or hold a dot, "
                    "its first must not look like __this__, and NUL is not allowed; choose another key",
                )

    def _check_same_key(self, key: str, layout: _Layout) -> _Layout:
        """Refuse a field that the previous sample has too: with one key, they read back as one sample."""
        both = self._last_layout + layout
        if len({field.lower() for field, _, _ in both}) < len(both):
            raise self._error(key, "the sample before it has this key and field too; give each its own key")
        return both

    def _payload(self, key: str, field: str, value: Any, gzipped: bool) -> bytes:
        try:
            return encode_value(value, field, gzipped, self._by_extension or {})
        except MissingExtra:
            raise
        except Exception as error:
            raise self._error(key, f"field {field!r}: {error}") from error

    def _long_header(self, name: bytes, size: int) -> bytes:
        """Make the header for a long name or a huge size: ustar if it fits, otherwise pax or GNU."""
        text = name.decode("utf-8", "surrogateescape")
        if len(name) > _LONGEST_NAME:
            raise self._error(text[:80], f"a member's name may have {_LONGEST_NAME} bytes, not {len(name)}")
        member = copy.copy(self._owner)
        member.name, member.size = text, size
        try:
            return member.tobuf(tarfile.USTAR_FORMAT, "utf-8")
        except ValueError as error:
            if self._format == tarfile.USTAR_FORMAT:
                raise self._error(text, f"{error} for the ustar format; leave out format=") from None
        return member.tobuf(self._format, "utf-8")

    def _error(self, key: object, problem: str) -> SchemaError:
        return SchemaError(f"{self._where}: cannot write the sample {key!r}: {problem}")
