"""The decoder and the encoder of each file extension."""

from __future__ import annotations

import functools
import gzip
import io
import json
import os
import pickle
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tfd._util.imports import require_extra
from tfd.image._pillow import pillow
from tfd.wds import _ten as ten
from tfd.wds._secure import refuse_if_secure

MAX_INFLATED_BYTES = 1 << 30
_INFLATE_STEP = 1 << 20


@functools.cache
def cached_extra(name: str, purpose: str) -> Any:
    """Import an optional package. Cached, since this is called for every value."""
    return require_extra(name, name, purpose)


def inflate(data: bytes, limit: int) -> bytes:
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
    return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)


def npz_loads(data: bytes, limit: int) -> dict[str, Any]:
    with np.lib.npyio.NpzFile(io.BytesIO(data), allow_pickle=False) as arrays:
        assert arrays.zip is not None
        _check_inflated(sum(member.file_size for member in arrays.zip.infolist()), limit)
        return dict(arrays)


def torch_loads(data: bytes) -> Any:
    """Load a `.pth` value to the CPU. This runs code from the data, unless `WDS_PYTORCH_WEIGHTS_ONLY=1`."""
    refuse_if_secure("unpickling")
    weights_only = os.environ.get("WDS_PYTORCH_WEIGHTS_ONLY") == "1"
    return cached_extra("torch", "Decoding .pth").load(
        io.BytesIO(data), map_location="cpu", weights_only=weights_only
    )


def _unpickle(data: bytes) -> Any:
    refuse_if_secure("unpickling")
    return pickle.loads(data)


def numpy_dumps(data: Any) -> bytes:
    """Encode an array as `.npy`."""
    file = io.BytesIO()
    np.lib.format.write_array(file, np.asanyarray(data), allow_pickle=False)
    return file.getvalue()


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
    cached_extra("torch", "Encoding .pth").save(data, file)
    return file.getvalue()


def _image_dumps(kind: str, image: Any) -> bytes:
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


def _table(functions: Mapping[str, Callable[[Any], Any]]) -> dict[str, Callable[[Any], Any]]:
    return {name: function for names, function in functions.items() for name in names.split()}


# npz is not here, since it also takes a limit.
DECODERS = _table(
    {
        "txt text transcript": bytes.decode,
        "cls cls2 index inx id": int,
        "json jsn": json.loads,
        "npy": npy_loads,
        "ten tb": ten.decode_buffer,
        "mp msg": lambda data: cached_extra("msgpack", "Decoding MessagePack").unpackb(data),
        "cbor": lambda data: cached_extra("cbor2", "Decoding CBOR").loads(data),
    }
)
UNPICKLERS = _table({"pyd pickle pkl": _unpickle, "pth": torch_loads})

ENCODERS = _table(
    {
        "cls cls2 class count index inx id": lambda value: str(value).encode("ascii"),
        "json jsn": lambda value: json.dumps(value).encode(),
        "pyd pickle pkl": pickle.dumps,
        "pth": torch_dumps,
        "npy": numpy_dumps,
        "npz": numpy_npz_dumps,
        "ten tb tenbin": lambda value: ten.encode_buffer(value if isinstance(value, list) else [value]),
        "mp msg msgpack": lambda value: cached_extra("msgpack", "Encoding MessagePack").packb(value),
        "cbor": lambda value: cached_extra("cbor2", "Encoding CBOR").dumps(value),
        "jpg jpeg img image": functools.partial(_image_dumps, "JPEG"),
        "png": functools.partial(_image_dumps, "PNG"),
        "pbm pgm ppm": functools.partial(_image_dumps, "PPM"),
        "tif tiff": functools.partial(_image_dumps, "TIFF"),
    }
)
