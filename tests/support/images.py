"""Small image files, and datasets of them."""

import io

import numpy as np
from PIL import Image

import tfd
from tests.support import example, write_records


def picture(height=30, width=40, seed=0, kind="JPEG", mode="RGB", grain=1, **options):
    """An image file of noise, whose specks are `grain` pixels wide."""
    noise = np.random.default_rng(seed).integers(256, size=(-(-height // grain), -(-width // grain), 3))
    image = Image.fromarray(noise.astype(np.uint8)).resize((width, height), Image.BICUBIC)
    file = io.BytesIO()
    image.convert(mode).save(file, kind, **options)
    return file.getvalue()


def gray(row, dtype, kind):
    file = io.BytesIO()
    Image.fromarray(np.array([row], dtype)).save(file, kind)
    return file.getvalue()


def opened(data):
    return Image.open(io.BytesIO(data)).convert("RGB")


def dataset_of(path, files, features=None):
    """Records with the keys "k0", "k1" and so on, a `label`, and a file or a list of them in `image`."""
    records = [
        example(key=[b"k%d" % n], label=[n], image=file if isinstance(file, list) else [file])
        for n, file in enumerate(files)
    ]
    write_records(path, records)
    return tfd.Dataset(path, features)


def distance(first, second):
    assert np.shape(first) == np.shape(second)
    return np.abs(np.asarray(first, int) - np.asarray(second, int)).max()
