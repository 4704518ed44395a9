"""Small image files, and datasets of them."""

import contextlib
import hashlib
import io
import struct
import sys

import numpy as np
import pytest
from PIL import Image, ImageOps

import tfd
from tests.support import example, write_records
from tests.support.tar import member, store


def picture(height=30, width=40, seed=0, kind="JPEG", mode="RGB", grain=1, **options):
    """An image file of noise, whose specks are `grain` pixels wide."""
    noise = np.random.default_rng(seed).integers(256, size=(-(-height // grain), -(-width // grain), 3))
    image = Image.fromarray(noise.astype(np.uint8)).resize((width, height), Image.BICUBIC)
    file = io.BytesIO()
    image.convert(mode).save(file, kind, **options)
    return file.getvalue()


def gray(row, dtype, kind):
    file, image = io.BytesIO(), Image.fromarray(np.array([row], dtype))
    if kind == "PPM" and image.mode == "I;16":
        image = image.convert("I")  # Pillow 10 writes 16 bits only from this mode.
    image.save(file, kind)
    return file.getvalue()


def opened(data):
    return Image.open(io.BytesIO(data)).convert("RGB")


def crop_of(op, height, width, seed):
    """The crop of the first sample's `image` in epoch 0, from random numbers that are worked out here."""
    key = hashlib.blake2b(f"decode_images 1 {seed} 0 0 image".encode(), digest_size=8).digest()
    words = struct.unpack("<23I", hashlib.shake_128(key + bytes(8)).digest(92))
    return op._crop(height, width, [word / 2**32 for word in words])


def cropped(image, top, left, height, width, size, flip):
    image = image.crop((left, top, left + width, top + height)).resize(size[::-1], Image.BILINEAR)
    return ImageOps.mirror(image) if flip else image


@contextlib.contextmanager
def uninstalled(*packages):
    """Make importing these fail, and make `tfd.image` forget whatever it has cached."""

    def forget():
        for module in [module for name, module in sys.modules.items() if name.startswith("tfd.image.")]:
            for value in vars(module).values():
                getattr(value, "cache_clear", lambda: None)()

    with pytest.MonkeyPatch.context() as patch:
        for package in packages:
            patch.setitem(sys.modules, package, None)
        forget()
        yield
    forget()


def dataset_of(path, files, features=None):
    """Records with the keys "k0", "k1" and so on, a `label`, and a file or a list of them in `image`."""
    records = [
        example(key=[b"k%d" % n], label=[n], image=file if isinstance(file, list) else [file])
        for n, file in enumerate(files)
    ]
    write_records(path, records)
    return tfd.Dataset(path, features)


def tar_of(folder, samples):
    """A new archive in `folder` of these dicts of files, with the keys "k0", "k1" and so on."""
    members = [member(f"k{n}.{name}", file) for n, each in enumerate(samples) for name, file in each.items()]
    path = folder / f"{len(list(folder.iterdir()))}.tar"
    store(path, b"".join(members) + bytes(1024))
    return tfd.Dataset(path)


def distance(first, second):
    assert np.shape(first) == np.shape(second)
    return np.abs(np.asarray(first, int) - np.asarray(second, int)).max()
