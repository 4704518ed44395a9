"""Turns the fields of a sample from bytes into values, by their extensions.

A handler takes `"." + field` and the bytes. It returns the value, or None to leave them to the next one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfd._util.imports import MissingExtra
from tfd.errors import InputError, SampleError
from tfd.image._pillow import decode_image, open_image
from tfd.wds import _codecs as codecs

FieldHandler = Callable[[str, bytes], Any]

IMAGE_EXTENSIONS = (
    "apng", "blp", "bmp", "bufr", "bw", "cur", "dcx", "dds", "dib", "emf", "eps", "fit", "fits", "flc",
    "fli", "ftc", "ftu", "gbr", "gif", "grib", "h5", "hdf", "icb", "icns", "ico", "iim", "im", "j2c", "j2k",
    "jfif", "jp2", "jpc", "jpe", "jpeg", "jpf", "jpg", "jpx", "mpeg", "mpg", "msp", "pbm", "pcd", "pcx",
    "pgm", "png", "pnm", "ppm", "ps", "psd", "pxr", "ras", "rgb", "rgba", "sgi", "tga", "tif", "tiff", "vda",
    "vst", "webp", "wmf", "xbm", "xpm",
)  # fmt: skip

_MODES = ("L", "RGB", "RGBA")
# Imagespec -> the library of the result, Pillow's mode, and whether the values are floats from 0 to 1.
IMAGESPECS: dict[str, tuple[str, str, bool]] = {
    **{f"{mode.lower()}8": ("numpy", mode, False) for mode in _MODES},
    **{mode.lower(): ("numpy", mode, True) for mode in _MODES},
    **{f"torch{mode.lower()}8": ("torch", mode, False) for mode in _MODES},
    **{f"torch{mode.lower()}": ("torch", mode, True) for mode in _MODES},
    **{f"pil{mode.lower()}": ("pil", mode, False) for mode in _MODES},
    "torch": ("torch", "RGB", True),
    "pil": ("pil", "RGB", False),
}


class DecodingError(SampleError):
    """Field `k` of the sample `key` from the shard `url` could not be decoded. The reason is `__cause__`."""

    def __init__(
        self, url: str | None = None, key: str | None = None, k: str | None = None, sample: Any = None
    ) -> None:
        shard = f"{url}: " if url else ""
        super().__init__(f"{shard}cannot decode the field {k!r} of the sample {key!r}")
        self.url, self.key, self.k, self.sample = url, key, k, sample

    def __reduce__(self) -> tuple[Any, ...]:
        # The sample may hold memoryviews, which do not pickle.
        return type(self), (self.url, self.key, self.k), {"args": self.args}


@dataclass
class Continue:
    """A handler's result that gives the later handlers another name and other bytes."""

    key: str
    data: bytes


class Decoder:
    """Decodes a sample of bytes into a sample of values, in a pipeline or `Dataset.map`.

    Each field goes through `pre`, `handlers` and `post`, until one returns a value. A failure raises
    DecodingError.

    Args:
        handlers: Functions of (key, data), or imagespecs such as "rgb8". Without one, images stay bytes.
        pre: Replaces the step that inflates `.gz` fields.
        post: Replaces the handlers of the standard extensions.
        only: The fields to decode. By default all.
        partial: Let values pass that are not bytes.
        allow_pickle: Decode pickles and `.pth`, which can run code. Otherwise they stay bytes.
        max_inflated_bytes: The limit for one `.gz` or `.npz` field.
    """

    def __init__(
        self,
        handlers: FieldHandler | str | Iterable[FieldHandler | str] = (),
        *more: FieldHandler | str,
        pre: Iterable[FieldHandler | str] | None = None,
        post: Iterable[FieldHandler | str] | None = None,
        only: str | Iterable[str] | None = None,
        partial: bool = False,
        allow_pickle: bool = False,
        max_inflated_bytes: int = codecs.MAX_INFLATED_BYTES,
    ) -> None:
        chain = [
            *([_Gzip(max_inflated_bytes)] if pre is None else pre),
            *([handlers] if isinstance(handlers, str) or callable(handlers) else handlers),
            *more,
            *([_Standard(allow_pickle, max_inflated_bytes)] if post is None else post),
        ]
        self.handlers = [_as_handler(handler) for handler in chain]
        self.only = None if only is None else frozenset(_names(only))
        self.partial = partial

    def __call__(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(sample, (dict, Mapping)):
            raise InputError(
                f"decoding needs samples that are dicts, not a {type(sample).__name__}; "
                "decode before to_tuple and batched"
            )
        result = dict(sample)
        for field, value in sample.items():
            try:
                if field[:2] == "__":
                    if isinstance(value, (bytes, memoryview)):
                        result[field] = _text_if_possible(bytes(value))
                elif self.only is not None and field not in self.only:
                    continue
                elif isinstance(value, (bytes, memoryview, bytearray)):
                    result[field] = self.decode1(field, value)
                elif not self.partial:
                    raise TypeError(f"it is {type(value).__name__}, not bytes; partial=True lets it pass")
            except MissingExtra:
                raise  # Not the sample's fault.
            except Exception as cause:
                error = DecodingError(sample.get("__url__"), sample.get("__key__"), field, sample)
                error.args = (f"{error}: {type(cause).__name__}: {cause}",)
                raise error from cause
        return result

    def decode(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        """Decode a sample, as calling the decoder does."""
        return self(sample)

    def decode1(self, key: str, data: bytes | bytearray | memoryview) -> Any:
        """Decode the field `key`. Returns the bytes if no handler takes them."""
        key, content = "." + key, bytes(data)
        for handler in self.handlers:
            value = handler(key, content)
            if isinstance(value, Continue):
                key, content = value.key, value.data
            elif value is not None:
                return value
        return content


class ImageHandler:
    """Decodes the fields with one of `extensions` to the type, mode and range that `imagespec` names."""

    def __init__(self, imagespec: str, extensions: Iterable[str] = IMAGE_EXTENSIONS) -> None:
        if imagespec not in IMAGESPECS:
            raise InputError(f"{imagespec!r} is not an imagespec; choose from {', '.join(IMAGESPECS)}")
        self.imagespec = imagespec
        self.extensions = frozenset(_names(extensions))

    def __call__(self, key: str, data: bytes) -> Any:
        if key.rpartition(".")[2].lower() not in self.extensions:
            return None
        library, mode, floats = IMAGESPECS[self.imagespec]
        if library == "pil":
            return open_image(data, mode)
        pixels = decode_image(data, mode)
        if library == "torch" and pixels.ndim == 3:
            pixels = np.ascontiguousarray(pixels.transpose(2, 0, 1))
        if floats:
            pixels = np.divide(pixels, np.float32(255), dtype=np.float32)
        if library == "torch":
            return codecs.cached_extra("torch", "Decoding to tensors").from_numpy(pixels)
        return pixels


def imagehandler(imagespec: str, extensions: Iterable[str] = IMAGE_EXTENSIONS) -> FieldHandler:
    """Make a handler that decodes images as `imagespec` says. An unknown one raises InputError."""
    return ImageHandler(imagespec, extensions)


def handle_extension(extensions: str | Iterable[str], f: Callable[[bytes], Any]) -> FieldHandler:
    """Make a handler that calls `f(data)` for fields ending in one of `extensions`, like "jpg seg.png"."""
    return _ByExtension(tuple("." + name.lower().lstrip(".") for name in _names(extensions)), f)


def gzfilter(key: str, data: bytes) -> Continue | None:
    """Inflate a `.gz` field, to be decoded by the rest of its name. The default `pre` handler."""
    return _Gzip(codecs.MAX_INFLATED_BYTES)(key, data)


def basichandlers(key: str, data: bytes) -> Any:
    """Decode text, numbers, JSON, arrays, MessagePack and CBOR. The default `post` handler."""
    return _Standard(False, codecs.MAX_INFLATED_BYTES)(key, data)


@dataclass(frozen=True)
class _ByExtension:
    endings: tuple[str, ...]
    function: Callable[[bytes], Any]

    def __call__(self, key: str, data: bytes) -> Any:
        return self.function(data) if f".{key.lower()}".endswith(self.endings) else None


@dataclass(frozen=True)
class _Gzip:
    limit: int

    def __call__(self, key: str, data: bytes) -> Continue | None:
        return Continue(key[:-3], codecs.inflate(data, self.limit)) if key.endswith(".gz") else None


@dataclass(frozen=True)
class _Standard:
    allow_pickle: bool
    limit: int

    def __call__(self, key: str, data: bytes) -> Any:
        extension = key.rpartition(".")[2].lower()
        if extension == "npz":
            return codecs.npz_loads(data, self.limit)
        decode = codecs.DECODERS.get(extension)
        if decode is None and self.allow_pickle:
            decode = codecs.UNPICKLERS.get(extension)
        return None if decode is None else decode(data)


def _as_handler(handler: FieldHandler | str) -> FieldHandler:
    if isinstance(handler, str):
        return ImageHandler(handler)
    if not callable(handler):
        raise InputError(f"a handler is an imagespec or a function of (key, data), not {handler!r}")
    return handler


def _names(names: str | Iterable[str]) -> Iterable[str]:
    return names.split() if isinstance(names, str) else names


def _text_if_possible(data: bytes) -> str | bytes:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data
