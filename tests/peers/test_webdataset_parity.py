"""Field by field against the webdataset package: reading, decoding and writing."""

import io
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import webdataset
from PIL import Image

from tfd import wds
from tfd.wds.autodecode import IMAGE_EXTENSIONS, imagespecs

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::tfd.errors.DataWarning")

PAGE = Path(__file__).parents[2] / "docs/guides/webdataset.md"


def read(module, path, **options):
    return module.WebDataset([str(path)], shardshuffle=False, empty_check=False, **options)


def exact(value):
    """A form that is equal only for values of the same type, shape and bits."""
    if isinstance(value, Image.Image):
        return "image", value.mode, value.size, value.tobytes()
    if isinstance(value, torch.Tensor):
        return "tensor", exact(value.numpy())
    if isinstance(value, np.ndarray):
        return "array", value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return {name: exact(item) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value), [exact(item) for item in value]
    return type(value), value


def count_equal_fields(ours, theirs):
    count = 0
    for mine, other in zip(ours, theirs, strict=True):
        assert mine.keys() == other.keys(), other["__key__"]
        for field in other:
            assert exact(mine[field]) == exact(other[field]), (other["__url__"], other["__key__"], field)
        count += sum(not field.startswith("__") for field in other)
    return count


def test_the_same_imagespecs_and_extensions():
    assert set(imagespecs) == set(webdataset.autodecode.imagespecs)
    assert set(IMAGE_EXTENSIONS) == set(webdataset.autodecode.IMAGE_EXTENSIONS)


def test_every_sample_shard_under_every_imagespec(samples):
    shards, count = sorted((samples / "tar").iterdir()), 0
    for shard in shards:
        ours, theirs = list(read(wds, shard)), list(read(webdataset, shard))
        if shard.name == "go__hardlink.tar":  # webdataset drops a hard link
            link = ours.pop()
            assert (link["__key__"], link["txt"]) == ("hard", ours[0]["txt"])
        count += count_equal_fields(ours, theirs)
        for spec in imagespecs:
            count += count_equal_fields(
                map(wds.Decoder(spec), ours), map(webdataset.Decoder([webdataset.imagehandler(spec)]), theirs)
            )
    published = re.search(r"([\d,]+)\s+fields\s+of\s+(\d+)\s+shards", PAGE.read_text(encoding="utf-8"))
    assert (f"{count:,}", str(len(shards))) == (published and published.groups())


def everything():
    rng = np.random.default_rng(0)
    for i, key in enumerate(["a", "d.x/b", "./c", "ü/猫", "p" * 120 + "/q", "r" * 300]):
        rgb, floats = rng.integers(256, size=(19, 23, 3), dtype=np.uint8), rng.random((5, 7))
        record = {"é": [i, 0.5]}
        yield {
            "__key__": key,
            **dict.fromkeys(["cls", "cls2", "class", "count", "index", "inx", "id"], i),
            **dict.fromkeys(["txt", "text", "transcript", "html", "txt.gz"], "é" * i),
            **dict.fromkeys(["json", "jsn", "json.gz", "mp", "msg", "cbor", "pyd", "pickle"], record),
            **dict.fromkeys(["jpg", "jpeg", "img", "png", "ppm", "tif", "png.gz"], rgb),
            **dict.fromkeys(["gray.jpg", "gray.png", "npy", "ten"], floats),
            "alpha.png": Image.fromarray(rng.integers(256, size=(4, 6, 4), dtype=np.uint8)),
            "npz": {"a": rgb, "b": floats},
            "tb": [rgb, floats.astype(np.float16)],
            "pth": torch.arange(i),
            "bin": rng.bytes(i * 256),
            "bin.gz": rng.bytes(i),
        }


def write(module, path, samples, **options):
    with module.TarWriter(str(path), **options) as writer:
        return [writer.write(sample) for sample in samples]


@pytest.mark.parametrize("suffix", ["tar", "tar.gz", "tar.bz2", "tar.xz"])
def test_each_reads_what_the_other_writes(tmp_path, suffix):
    ours, theirs = tmp_path / f"ours.{suffix}", tmp_path / f"theirs.{suffix}"
    write(wds, ours, everything())
    write(webdataset, theirs, everything())
    fields = sum(len(sample) - 1 for sample in everything())
    for spec in imagespecs if suffix == "tar" else ["rgb8"]:
        pipelines = read(wds, theirs).decode(spec, allow_pickle=True), read(webdataset, ours).decode(spec)
        placeless = [[{**s, "__url__": "", "__local_path__": ""} for s in samples] for samples in pipelines]
        assert count_equal_fields(*placeless) == fields


def test_the_same_bytes_are_written():
    def archive(module):
        file = io.BytesIO()
        with module.TarWriter(file, mtime=7) as writer:
            # Left out: names for which webdataset uses pax, and fields that hold a time.
            for sample in list(everything())[:3]:
                writer.write({k: v for k, v in sample.items() if not k.endswith(("gz", "npz"))})
        return file.getvalue()

    assert archive(wds) == archive(webdataset)


def test_shards_are_cut_at_the_same_samples(tmp_path):
    def shards(module):
        names, pattern = [], str(tmp_path / f"{module.__name__}-%d.tar")
        with module.ShardWriter(pattern, 7, 5_000, names.append, verbose=0, mtime=7) as writer:
            for i in range(60):
                writer.write({"__key__": f"{i}", "bin": bytes(i * i)})
        return [Path(name).read_bytes() for name in names]

    ours = shards(wds)
    assert len(ours) > 9 and ours == shards(webdataset)
