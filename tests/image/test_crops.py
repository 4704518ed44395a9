"""Which crops are drawn."""

import math
import random

import numpy as np
import pytest

from tests.support.images import crop_of, cropped, dataset_of, distance, opened, picture
from tfd.image import RandomResizedCrop

COUNT = 4000


def documented_crop(rng, height, width, scale, ratio):
    """torchvision's rule: ten tries at a uniform area and a log-uniform ratio, and then the middle."""
    for _ in range(10):
        area = rng.uniform(*scale) * height * width
        aspect = math.exp(rng.uniform(*map(math.log, ratio)))
        rows, columns = round((area / aspect) ** 0.5), round((area * aspect) ** 0.5)
        if 1 <= rows <= height and 1 <= columns <= width:
            return rng.randint(0, height - rows), rng.randint(0, width - columns), rows, columns
    rows, columns = height, width
    if width / height < ratio[0]:
        rows = round(width / ratio[0])
    elif width / height > ratio[1]:
        columns = round(height * ratio[1])
    return (height - rows) // 2, (width - columns) // 2, rows, columns


def measures(crops):
    top, left, rows, columns = np.array(crops, float).T
    return np.sort([top, left, rows, columns, rows * columns, columns / rows, top - left, top + rows])


@pytest.mark.parametrize(
    "height, width, scale, ratio",
    [
        (375, 500, (0.08, 1), (3 / 4, 4 / 3)),
        (40, 400, (0.08, 1), (3 / 4, 4 / 3)),
        (400, 40, (0.08, 1), (3 / 4, 4 / 3)),
        (5, 4, (0.2, 0.9), (0.2, 5)),
        (300, 300, (0.01, 0.1), (0.2, 5)),
    ],
)
def test_crops_have_torchvisions_distribution(height, width, scale, ratio):
    op, rng = RandomResizedCrop(8, flip=True, scale=scale, ratio=ratio), random.Random(0)
    crops = [crop_of(op, height, width, seed) for seed in range(COUNT)]
    expected = [documented_crop(rng, height, width, scale, ratio) for _ in range(COUNT)]
    for ours, theirs in zip(measures([crop[:4] for crop in crops]), measures(expected), strict=True):
        # Kolmogorov and Smirnov's statistic, which exceeds this once in 10,000 for equal distributions.
        gap = np.searchsorted(ours, theirs, "right") - np.searchsorted(theirs, theirs, "right")
        assert np.abs(gap).max() / COUNT < 0.05
    assert np.mean([crop.flip for crop in crops]) == pytest.approx(0.5, abs=0.03)


@pytest.mark.filterwarnings("ignore:decode_images is using only Pillow")
def test_what_a_seed_gives_never_changes(tmp_path):
    file = picture(375, 500)  # Noise, so a crop that is off by one pixel is far from the right one.
    ds = dataset_of(tmp_path / "a.tfrecord", [file] * 3)
    ds = ds.decode_images({"image": RandomResizedCrop(224, flip=True)}, seed=7)
    found = list(ds.get_batch([0, 1, 2])["image"])
    ds.set_epoch(5)
    found += list(ds.get_batch([0, 2])["image"])
    crops = [
        (15, 67, 342, 421, False),
        (38, 219, 170, 214, True),
        (237, 269, 128, 160, True),
        (86, 77, 284, 363, True),
        (14, 36, 343, 280, False),
    ]
    for pixels, (*box, flip) in zip(found, crops, strict=True):
        assert distance(pixels, cropped(opened(file), *box, (224, 224), flip)) <= 2
