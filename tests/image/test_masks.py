"""Masks, against Pillow."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

import tfd
from tests.support import example, write_records
from tests.support.decoding import column, same
from tests.support.images import distance, picture, tar_of
from tests.support.tfds_metadata import group, node, prepare, sequence
from tfd.image import CenterCrop, Cover, Decode, Mask, RandomResizedCrop, Resize

pytestmark = pytest.mark.filterwarnings("ignore:decode_images is using only Pillow")

CROP = RandomResizedCrop((8, 12), flip=True, box="box")
BOTH = {"image": CROP, "mask": Mask(of="image")}


def ids_of(height=30, width=40, seed=0, count=200):
    return np.random.default_rng(seed).integers(count, size=(height, width), dtype=np.int32)


def saved(image, kind="PNG", orientation=None, **options):
    file, exif = io.BytesIO(), Image.Exif()
    if orientation:
        exif[0x0112], options["exif"] = orientation, exif
    image.save(file, kind, **options)
    return file.getvalue()


def png(ids, mode="L", **options):
    image = Image.fromarray(ids.astype(np.uint16 if mode == "I;16" else np.uint8))
    if mode == "P":
        image.putpalette(np.random.default_rng(0).bytes(768))
    return saved(image.convert(mode), **options)


def under(box, ids, size=(8, 12)):
    top, left, height, width, flip = map(int, box[2:])
    image = Image.fromarray(ids).crop((left, top, left + width, top + height))
    return np.asarray(image.resize(size[::-1], Image.NEAREST))[:, :: -1 if flip else 1]


def one(tmp_path, image, mask, op, **options):
    ds = tar_of(tmp_path, [{"image": image, "mask": mask}])
    return ds.decode_images({"mask": Mask(of="image", **options), "image": op})[0]


@pytest.mark.parametrize(
    "mode, count", [("P", 256), ("P", 4), ("L", 256), ("I;16", 65536), ("LA", 256), ("RGB", 256)]
)
def test_ids_are_exact_under_the_image_s_crop(tmp_path, mode, count):
    ids = [ids_of(30 + n, 40 - n, n, count) for n in range(8)]
    options = {"bits": 2, "transparency": 0} if count == 4 else {}
    ds = tar_of(tmp_path, [{"image": picture(*i.shape), "mask": png(i, mode, **options)} for i in ids])
    view = ds.decode_images(BOTH)
    boxes = column(view, "box")
    assert set(boxes[:, 6]) == {0, 1}
    same(column(view, "mask"), np.stack([under(*pair) for pair in zip(boxes, ids, strict=True)]))
    same(column(view, "image"), column(ds.decode_images({"image": CROP}), "image"))
    assert view.get_batch([]).get("mask", np.empty((0, 8, 12))).shape == (0, 8, 12)


@pytest.mark.parametrize("depth, row", [(1, [1, 0] * 4), (2, [0, 1, 2, 3]), (4, [7, 15])])
def test_shallow_gray_is_not_stretched(tmp_path, depth, row):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    byte = int("".join(f"{value:0{depth}b}" for value in row), 2)
    header = struct.pack(">4sIIB4x", b"IHDR", len(row), 1, depth)
    file = b"\x89PNG\r\n\x1a\n" + b"".join(
        map(chunk, [header, b"IDAT" + zlib.compress(bytes([0, byte])), b"IEND"])
    )
    assert one(tmp_path, picture(1, len(row)), file, Decode())["mask"].tolist() == [row]


def test_each_operation(tmp_path):
    ids = ids_of()
    image, ops = Image.fromarray(ids), [Resize((7, 55)), CenterCrop(9, 15), Cover([(10, 10)]), CenterCrop(50)]
    found = one(tmp_path, picture(), png(ids), [*ops, Decode()], fill=-1)["mask"]
    same(found[0], np.asarray(image.resize((55, 7), Image.NEAREST)))
    same(found[1], np.asarray(image.resize((20, 15), Image.NEAREST))[3:12, 6:15])
    same(found[2], np.asarray(ImageOps.fit(image, (10, 10), Image.NEAREST)))
    same(found[3], np.pad(ids, [(10, 10), (5, 5)], constant_values=-1))
    same(found[4], ids)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
def test_masks_lie_on_turned_and_scaled_images(tmp_path, kind, orientation):
    scale = 128 if kind == "JPEG" else 32  # Large enough for scaled decoding.
    ids = (np.arange(20).reshape(4, 5) * 12).repeat(scale, 0).repeat(scale, 1)
    image = saved(Image.fromarray(ids.astype(np.uint8)).convert("RGB"), kind, orientation)
    tagged, op = png(ids, orientation=orientation), RandomResizedCrop(48, flip=True, exif_rotate=True)
    upright = saved(Image.fromarray(np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(tagged))))))
    found = one(tmp_path, image, tagged, op)
    # They differ only where the image is blended, at the blocks' edges.
    assert (np.abs(found["image"][..., 0] - found["mask"]) <= 2).mean() > 0.8
    for mask, flag in [(upright, True), (png(ids), False)]:
        same(one(tmp_path, image, mask, op, upright=flag)["mask"], found["mask"])
        if orientation in (2, 3, 4):
            with pytest.raises(tfd.SchemaError, match="upright=True"):
                one(tmp_path, image, mask, op)
        else:
            same(one(tmp_path, image, mask, op)["mask"], found["mask"])


BAD = {
    "20×15 pixels, and its image is 40×30": png(ids_of(15, 20)),
    "exif_rotate=True": png(ids_of(40, 30)),
    "colours": picture(kind="PNG"),
    "JPEG file": picture(mode="L"),
    "not an image": b"",
    "truncated": png(ids_of())[:-200],
    "do not fit in dtype=uint8": png(ids_of(count=999), "I;16"),
    "max_pixels": png(ids_of(50, 50)),
}


@pytest.mark.parametrize("why", BAD)
def test_a_bad_mask_is_named(tmp_path, why):
    with pytest.raises(tfd.SchemaError, match=f"'mask' in .*'k0'.*{why}"):
        one(tmp_path, picture(), BAD[why], CROP, dtype="uint8", max_pixels=2000)


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_loader_skips_a_bad_mask(tmp_path, workers):
    ids = [ids_of(30 - (n == 2), seed=n) for n in range(6)]
    view = tar_of(tmp_path, [{"image": picture(), "mask": png(each)} for each in ids]).decode_images(BOTH)
    with pytest.warns(tfd.DataWarning, match="k2"):
        batches = list(tfd.Loader(view, 3, shuffle=False, on_error="skip", workers=workers))
    assert batches[0]["__mask__"].tolist() == [True, True, False]
    for batch in batches:
        for key, box, mask in zip(batch["__key__"], batch["box"], batch["mask"], strict=True):
            same(mask, under(box, ids[int(key[1:])]))


def test_missing_masks_and_images(tmp_path):
    ids = ids_of()
    ds = tar_of(tmp_path, [{"image": picture(), "mask": png(ids)}, {"image": picture()}, {"mask": png(ids)}])
    op = Resize((30, 40), missing="zeros")
    view = ds.decode_images({"image": op, "mask": Mask("image", fill=255, missing="zeros")})
    same(column(view, "mask"), np.stack([ids, ids * 0 + 255, ids * 0 + 255]))
    with pytest.raises(tfd.SchemaError, match="'mask' in .*'k1'"):
        ds.decode_images({"image": op, "mask": Mask("image")})[1]


def test_an_image_s_list_of_masks_in_tfrecord(tmp_path):
    ids = [ids_of(seed=n) for n in range(3)]
    records = [example(image=[picture()], mask=[png(each) for each in ids[:n]]) for n in (2, 0, 3)]
    write_records(tmp_path / "a.tfrecord", records)
    spec = {"image": tfd.FixedLenFeature([], "string"), "mask": tfd.VarLenFeature("string")}
    view = tfd.Dataset(tmp_path / "a.tfrecord", spec, key=None).decode_images(BOTH)
    masks = column(view, "mask")
    assert masks.lengths.tolist() == [2, 0, 3]
    same(masks[2], np.stack([under(view[2]["box"], each) for each in ids]))


@pytest.mark.parametrize("dtype, mode", [("uint8", "P"), ("uint16", "I;16")])
def test_windows_of_steps_and_their_goal(tmp_path, dtype, mode):
    def image(dtype, channels):
        return node("image_feature.Image", "image", dtype=dtype, shape={"dimensions": ["30", "40", channels]})

    ids = [ids_of(seed=n, count=np.iinfo(dtype).max) for n in range(4)]
    step = group(seen=group(image=image("uint8", "3"), mask=image(dtype, "1")))
    episode = {
        "steps/seen/image": [picture(seed=n) for n in range(4)],
        "steps/seen/mask": [png(i, mode) for i in ids],
    }
    features = group(steps=sequence(step, "dataset_feature.Dataset"))
    robot = tfd.TFDSDataset(prepare(tmp_path / "robot", features, {"train": [[episode]]}))
    steps = robot.steps({"seen": [-1, 0]}, goal="seen")
    ops = {("seen/image", "__goal__/seen/image"): CROP, "seen/mask": Mask("seen/image")}
    view = steps.decode_images(ops | {"__goal__/seen/mask": Mask("__goal__/seen/image")})
    boxes, masks = column(view, "box"), column(view, "seen", "mask")
    for n in range(4):
        same(masks[n], np.stack([under(boxes[n, 0], ids[at]) for at in (max(n - 1, 0), n)]))
        same(view[n]["__goal__"]["seen"]["mask"], under(boxes[n, 0], ids[view[n]["__goal_step__"]]))
    assert distance(view[3]["__goal__"]["seen"]["image"], view[3]["seen"]["image"][1]) == 0
    whole = robot.decode_images(
        {"steps/seen/image": Resize((30, 40)), "steps/seen/mask": Mask("steps/seen/image")}
    )
    same(column(whole, "steps", "seen", "mask")[0], np.stack(ids))


def test_a_map_s_ids_and_alternatives(tmp_path):
    ds = tar_of(tmp_path, [{"jpg": picture()}, {"png": picture(kind="PNG")}])
    view = ds.map(lambda sample: {**sample, "ids": ids_of()}).decode_images(
        {"jpg;png": CROP, "ids": Mask("jpg")}
    )
    batch = view.get_batch([0, 1])
    same(batch["ids"], np.stack([under(box, ids_of()) for box in batch["box"]]))
    with pytest.raises(tfd.InputError, match="must name an image"):
        ds.decode_images({"jpg": CROP, "ids": Mask("image")})
