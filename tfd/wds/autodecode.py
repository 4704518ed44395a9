"""Turns the fields of a sample from bytes into values, by their extensions.

A handler takes `"." + field` and the bytes. It returns the value, or None to leave them to the next one.
"""

from __future__ import annotations

import functools
import gzip
import io
import json
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfd._features.arrays import from_npy
from tfd._util.imports import MissingExtra, require_extra
from tfd._util.recording import Recording
from tfd.errors import InputError, SampleError
from tfd.image._pillow import decode_image, open_image
from tfd.video._decoder import whole_video
from tfd.wds import tenbin
from tfd.wds.utils import _refuse_if_secure

_FieldHandler = Callable[[str, bytes], Any]

IMAGE_EXTENSIONS = (
    "apng", "blp", "bmp", "bufr", "bw", "cur", "dcx", "dds", "dib", "emf", "eps", "fit", "fits", "flc",
    "fli", "ftc", "ftu", "gbr", "gif", "grib", "h5", "hdf", "icb", "icns", "ico", "iim", "im", "j2c", "j2k",
    "jfif", "jp2", "jpc", "jpe", "jpeg", "jpf", "jpg", "jpx", "mpeg", "mpg", "msp", "pbm", "pcd", "pcx",
    "pgm", "png", "pnm", "ppm", "ps", "psd", "pxr", "ras", "rgb", "rgba", "sgi", "tga", "tif", "tiff", "vda",
    "vst", "webp", "wmf", "xbm", "xpm",
)  # fmt: skip

_MODES = ("l", "rgb", "rgba")
# Imagespec -> the library of the result, the type of its values, and the colour mode.
imagespecs: dict[str, tuple[str, str | None, str]] = {
    **{f"{mode}8": ("numpy", "uint8", mode) for mode in _MODES},
    **{mode: ("numpy", "float", mode) for mode in _MODES},
    **{f"torch{mode}8": ("torch", "uint8", mode) for mode in _MODES},
    **{f"torch{mode}": ("torch", "float", mode) for mode in _MODES},
    **{f"pil{mode}": ("pil", None, mode) for mode in _MODES},
    "torch": ("torch", "float", "rgb"),
    "pil": ("pil", None, "rgb"),
}

pytorch_weights_only = False
_MAX_INFLATED_BYTES = 1 << 30
_INFLATE_STEP = 1 << 20


@functools.cache
def _cached_extra(name: str, purpose: str) -> Any:
    """Import an optional package. Cached, since this is called for every value."""
    return require_extra(name, name, purpose)


def _inflate(data: bytes, limit: int) -> bytes:
    """Decompress all gzip members of `data`. More than `limit` bytes are a ValueError."""
    out = io.BytesIO()
    with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
        while piece := file.read(_INFLATE_STEP):
            _check_inflated(out.tell() + len(piece), limit)
            out.write(piece)
    return out.getvalue()


def _check_inflated(size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(
            f"it inflates to more than {limit} bytes; if that is right, raise max_inflated_bytes"
        )


def npy_loads(data: bytes) -> Any:
    return from_npy(bytes(data))


def npz_loads(data: bytes, limit: int = _MAX_INFLATED_BYTES) -> dict[str, Any]:
    with np.lib.npyio.NpzFile(io.BytesIO(data), allow_pickle=False) as arrays:
        assert arrays.zip is not None
        _check_inflated(sum(member.file_size for member in arrays.zip.infolist()), limit)
        return dict(arrays)


def torch_loads(data: bytes) -> Any:
    """Load a `.pth` value to the CPU.

    This runs code from the data, unless `pytorch_weights_only` is set or `WDS_PYTORCH_WEIGHTS_ONLY=1`.
    """
    _refuse_if_secure("unpickling")
    flag = pytorch_weights_only or sys.modules["tfd.wds"].pytorch_weights_only  # Users set either.
    weights_only = bool(flag) or os.environ.get("WDS_PYTORCH_WEIGHTS_ONLY") == "1"
    return _cached_extra("torch", "Decoding .pth").load(
        io.BytesIO(data), map_location="cpu", weights_only=weights_only
    )


def unpickle_loads(data: bytes) -> Any:
    _refuse_if_secure("unpickling")
    return pickle.loads(data)


def tenbin_loads(data: bytes) -> Any:
    return tenbin.decode_buffer(data)


def msgpack_loads(data: bytes) -> Any:
    return _cached_extra("msgpack", "Decoding MessagePack").unpackb(data)


def cbor_loads(data: bytes) -> Any:
    return _cached_extra("cbor2", "Decoding CBOR").loads(data)


# The standard extensions. Pickles are apart, since they are loaded only on request.
decoders: dict[str, Any] = {
    **dict.fromkeys(("txt", "text", "transcript"), bytes.decode),
    **dict.fromkeys(("cls", "cls2", "index", "inx", "id"), int),
    **dict.fromkeys(("json", "jsn"), json.loads),
    **dict.fromkeys(("ten", "tb"), tenbin_loads),
    **dict.fromkeys(("mp", "msg"), msgpack_loads),
    "npy": npy_loads,
    "npz": npz_loads,
    "cbor": cbor_loads,
}
_UNPICKLERS = {**dict.fromkeys(("pyd", "pickle", "pkl"), unpickle_loads), "pth": torch_loads}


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
        *more: More handlers. If the first is a list or None: `pre`, `post`, `only` and `partial`, in order.
        pre: Replaces the step that inflates `.gz` fields.
        post: Replaces the handlers of the standard extensions.
        only: The fields to decode. By default all.
        partial: Let values pass that are not bytes.
        allow_pickle: Decode pickles and `.pth`, which can run code. Otherwise they stay bytes.
        max_inflated_bytes: The limit for one `.gz` or `.npz` field.
    """

    def __init__(
        self,
        handlers: _FieldHandler | str | Iterable[_FieldHandler | str] = (),
        *more: Any,
        pre: Iterable[_FieldHandler | str] | None = None,
        post: Iterable[_FieldHandler | str] | None = None,
        only: str | Iterable[str] | None = None,
        partial: bool = False,
        allow_pickle: bool = False,
        max_inflated_bytes: int = _MAX_INFLATED_BYTES,
    ) -> None:
        if more and not (isinstance(more[0], str) or callable(more[0])):
            rest: tuple[Any, ...] = (pre, post, only, partial)[len(more) :]
            pre, post, only, partial = more + rest
            more = ()
        configured: dict[int, _FieldHandler] = {  # The default handlers, with this decoder's options.
            id(gzfilter): functools.partial(_gunzip, max_inflated_bytes),
            id(basichandlers): functools.partial(_decode_standard, allow_pickle, max_inflated_bytes),
        }
        chain = [
            *([configured.get(id(step), step) for step in default_pre_handlers] if pre is None else pre),
            *([handlers] if isinstance(handlers, str) or callable(handlers) else handlers),
            *more,
            *([configured.get(id(step), step) for step in default_post_handlers] if post is None else post),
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
        if imagespec not in imagespecs:
            raise InputError(f"{imagespec!r} is not an imagespec; choose from {', '.join(imagespecs)}")
        self.imagespec = imagespec
        self.extensions = frozenset(_names(extensions))

    def __call__(self, key: str, data: bytes) -> Any:
        if key.rpartition(".")[2].lower() not in self.extensions:
            return None
        library, values, mode = imagespecs[self.imagespec]
        if library == "pil":
            return open_image(data, mode.upper())
        pixels = decode_image(data, mode.upper())
        if library == "torch" and pixels.ndim == 3:
            pixels = np.ascontiguousarray(pixels.transpose(2, 0, 1))
        if values == "float":
            pixels = np.divide(pixels, np.float32(255), dtype=np.float32)
        if library == "torch":
            return _cached_extra("torch", "Decoding to tensors").from_numpy(pixels)
        return pixels


def imagehandler(imagespec: str, extensions: Iterable[str] = IMAGE_EXTENSIONS) -> _FieldHandler:
    """Make a handler that decodes images as `imagespec` says. An unknown one raises InputError."""
    return ImageHandler(imagespec, extensions)


def handle_extension(extensions: str | Iterable[str], f: Callable[[bytes], Any]) -> _FieldHandler:
    """Make a handler that calls `f(data)` for fields ending in one of `extensions`, like "jpg seg.png"."""
    endings = tuple("." + name.lower().lstrip(".") for name in _names(extensions))
    return functools.partial(_by_extension, endings, f)


def call_extension_handler(
    key: str, data: bytes, f: Callable[[bytes], Any], extensions: Iterable[str]
) -> Any:
    """Return `f(data)` if `key` ends in one of `extensions`, and otherwise None."""
    return handle_extension(extensions, f)(key, data)


def torch_audio(key: str, data: bytes) -> Any:
    """Decode an audio field to (waveform, sample rate): a float32 tensor of [channels, time], and Hz."""
    extension = key.rpartition(".")[2].lower()
    if extension not in ("flac", "m4a", "mp3", "ogg", "sox", "wav", "wma"):
        return None
    recording = Recording(data)
    waveform = np.ascontiguousarray(recording.read(0, recording.frames).T)
    return _cached_extra("torch", "Decoding to tensors").from_numpy(waveform), recording.rate


def torch_video(key: str, data: bytes) -> Any:
    """Decode a video field to (uint8 [time, height, width, 3], float32 [channels, time], their rates)."""
    extension = key.rpartition(".")[2].lower()
    if extension not in ("avi", "h264", "mjpeg", "mov", "mp4", "mpg", "ogv", "webm", "wmv"):
        return None
    torch = _cached_extra("torch", "Decoding to tensors")
    frames, fps, has_audio = whole_video(data)
    audio, rate = torch_audio("m4a", data) if has_audio else (torch.empty(1, 0), None)
    return torch.from_numpy(frames), audio, {"video_fps": fps} | ({"audio_fps": rate} if rate else {})


def gzfilter(key: str, data: bytes) -> Continue | None:
    """Inflate a `.gz` field, to be decoded by the rest of its name. The default `pre` handler."""
    return _gunzip(_MAX_INFLATED_BYTES, key, data)


def basichandlers(key: str, data: bytes) -> Any:
    """Decode text, numbers, JSON, arrays, MessagePack and CBOR. The default `post` handler."""
    return _decode_standard(False, _MAX_INFLATED_BYTES, key, data)


def _by_extension(endings: tuple[str, ...], function: Callable[[bytes], Any], key: str, data: bytes) -> Any:
    return function(data) if f".{key.lower()}".endswith(endings) else None


def _gunzip(limit: int, key: str, data: bytes) -> Continue | None:
    return Continue(key[:-3], _inflate(data, limit)) if key.endswith(".gz") else None


def _decode_standard(allow_pickle: bool, limit: int, key: str, data: bytes) -> Any:
    extension = key.rpartition(".")[2].lower()
    decode: Any = decoders.get(extension) or (_UNPICKLERS.get(extension) if allow_pickle else None)
    if decode is npz_loads:
        return npz_loads(data, limit)
    return None if decode is None else decode(data)


def _as_handler(handler: _FieldHandler | str) -> _FieldHandler:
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


default_pre_handlers: list[_FieldHandler] = [gzfilter]
default_post_handlers: list[_FieldHandler] = [basichandlers]
default_decoder = Decoder()
