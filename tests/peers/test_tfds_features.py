"""Datasets that TFDS writes, read by both: every feature class, the split syntax, and pixels."""

import io
import itertools
import json
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import tfd
from tests.support.tfds_metadata import flat
from tfd._storage.locate import locate
from tfd._tfds.decoding import BatchDecoder
from tfd._tfds.pixels import decode_pixels
from tfd._tfds.prepared import Prepared
from tfd._tfds.schema import parse_node

tf = pytest.importorskip("tensorflow")
tfds = pytest.importorskip("tensorflow_datasets")
pa = pytest.importorskip("pyarrow")
tfds.core.utils.gcs_utils._is_gcs_disabled = True
F = tfds.features

COUNT = 5
rng = np.random.default_rng(0)


def noise(shape, dtype="uint8"):
    if dtype == "bool":
        return rng.random(shape) < 0.5
    if "float" in dtype:
        return rng.normal(size=shape).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def tensor(shape, dtype, encoding="none", optional=False):
    def make(i):
        sizes = [(i + axis) % 3 + 1 if size is None else size for axis, size in enumerate(shape)]
        return None if optional and i % 2 else noise(sizes, dtype)

    return F.Tensor(shape=shape, dtype=np.dtype(dtype).type, encoding=encoding, optional=optional), make


def sequence(case, length=None, kind=F.Sequence, least=0):
    feature, make = case
    return kind(feature, length=length), lambda i: [make(i) for _ in range(length or i % 3 + least)]


def group(**cases):
    features = F.FeaturesDict({name: feature for name, (feature, _) in cases.items()})
    return features, lambda i: {name: make(i) for name, (_, make) in cases.items()}


def image(shape, dtype="uint8"):
    return F.Image(shape=shape, dtype=np.dtype(dtype).type), tensor(shape, dtype)[1]


ZLIB_AUDIO = F.Audio(dtype=np.int16, encoding=F.Encoding.ZLIB)
# TFDS applies an Audio's encoding only to files, which it needs FFmpeg to read.
ZLIB_AUDIO.encode_example = lambda samples: F.Tensor.encode_example(ZLIB_AUDIO, samples)
TEXT = F.Text(), lambda i: "é\0" * i
LABEL = F.ClassLabel(names=["cat", "big dog"]), lambda i: i % 3 - 1
NUMBERS = [
    "bool",
    "float16",
    "float32",
    "float64",
    *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)),
]
CASES = {
    **{dtype: tensor((2, 3), dtype) for dtype in NUMBERS},
    **{
        f"bytes_{dtype}": tensor((2, 3), dtype, "bytes")
        for dtype in NUMBERS
        if dtype not in ("uint32", "uint64")
    },
    **{
        f"optional_{dtype}": tensor((), dtype, optional=True)
        for dtype in ("int32", "bool", "float32", "float64")
    },
    "optional_vector": tensor((2,), "int64", optional=True),
    "optional_string": (F.Tensor(shape=(), dtype=np.str_, optional=True), lambda i: None if i % 2 else "x"),
    "scalar": (F.Scalar(np.int32), lambda i: -i),
    "strings": (F.Tensor(shape=(2,), dtype=np.str_), lambda i: ["a" * i, "b"]),
    "some_strings": (F.Tensor(shape=(None,), dtype=np.str_), lambda i: ["a"] * (i + 1)),
    "unknown_first": tensor((None, 2), "int16"),
    "unknown_middle": tensor((2, None, 3), "float32"),
    "zlib": tensor((4,), "float64", "zlib"),
    "zlib_unknown_first": tensor((None, 2), "int32", "zlib"),
    "bytes_unknown_last": tensor((2, None), "int32", "bytes"),
    "dynamic": tensor((None, None, 2), "uint8", "zlib"),
    "text": TEXT,
    "label": LABEL,
    "unnamed_label": (F.ClassLabel(num_classes=9), lambda i: i),
    "nested": group(**{"a/b": LABEL, "c": group(d=TEXT, e=LABEL)}),
    "nothing": group(),
    "image": image((4, 5, 3)),
    "image_any_size": image((None, None, 3)),
    "image_any_height": image((None, 4, 1)),
    "image_alpha": image((4, 5, 4)),
    "image_deep": image((4, 5, 3), "uint16"),
    "image_float": image((4, 5, 1), "float32"),
    "labeled_image": (F.LabeledImage(labels=["sky", "sea"], shape=(4, 5, 1)), lambda i: noise((4, 5, 1)) % 2),
    "video": (F.Video(shape=(None, 4, 5, 3)), lambda i: list(noise((i + 1, 4, 5, 3)))),
    "video_fixed": (F.Video(shape=(2, 4, 5, 1)), lambda i: list(noise((2, 4, 5, 1)))),
    "audio": (F.Audio(sample_rate=8000), lambda i: noise(i + 1, "int64")),
    "audio_zlib": (ZLIB_AUDIO, lambda i: noise(i + 1, "int16")),
    "box": (F.BBoxFeature(), lambda i: F.BBox(0.1, i / 10, 0.5, 1.0)),
    "translation": (F.Translation(["en", "de"]), lambda i: {"en": "a" * i, "de": "b"}),
    "translations": (
        F.TranslationVariableLanguages(["en", "de"]),
        lambda i: {"en": ["z", "a"], "de": "b" * i},
    ),
    "list": sequence(tensor((2,), "uint8")),
    "list_fixed": sequence(tensor((), "float32"), 2),
    "list_of_dicts": sequence(group(text=TEXT, label=LABEL)),
    "list_of_images": sequence(image((4, 5, 3))),
    "list_of_any_images": sequence(image((None, None, 3)), least=1),
    "list_of_zlib": sequence(tensor((2,), "float64", "zlib")),
    "list_of_dynamic": sequence(tensor((None, None), "int32", "bytes"), least=1),
    "lists": sequence(sequence(tensor((2,), "int32"))),
    "lists_of_text": sequence(sequence(TEXT)),
    "lists_of_lists": sequence(sequence(sequence(tensor((), "int64")))),
    "lists_of_images": sequence(sequence(image((4, 5, 3)), least=1), least=1),
    "steps": sequence(
        group(
            action=tensor((3,), "float32"),
            words=sequence(TEXT),
            seen=group(image=image((4, 5, 3)), state=tensor((2,), "float64", "zlib"), label=LABEL),
            depth=tensor((None, None), "uint16", "zlib"),
        ),
        kind=F.Dataset,
        least=1,
    ),
}


def generate(folder, features, splits, shards):
    class Made(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, manager):
            return {name: self._generate_examples(examples) for name, examples in splits.items()}

        def _generate_examples(self, examples):
            yield from enumerate(examples)

    builder = Made(data_dir=folder)
    config = tfds.download.DownloadConfig(num_shards=shards, try_download_gcs=False)
    builder.download_and_prepare(download_config=config)
    return tfds.builder_from_directory(builder.data_dir)


def read_with_tfds(builder, **options):
    """Flat examples in file order, with the steps of an episode in a list."""
    config = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
    examples = []
    for example in builder.as_dataset("train", read_config=config, **options):
        steps = [flat(step, "/steps") for step in example.pop("steps")]
        examples.append(flat(example) | {key: [step[key] for step in steps] for key in steps[0]})
    return examples


def plain(value):
    if isinstance(value, (tf.RaggedTensor, tfd.Ragged)):
        return plain(value.to_list())
    if isinstance(value, tf.Tensor):
        return plain(value.numpy())
    if isinstance(value, (np.ndarray, np.generic)):
        return plain(value.tolist())
    return [plain(item) for item in value] if isinstance(value, list) else value


def assert_same(ours, theirs, key):
    assert plain(ours) == plain(theirs), key
    if isinstance(theirs, list) and isinstance(theirs[0], tf.Tensor) and "words" not in key:
        theirs = tf.stack(theirs)
    if isinstance(theirs, tf.Tensor) and theirs.dtype != tf.string:
        assert (ours.dtype, ours.shape) == (theirs.dtype.as_numpy_dtype, tuple(theirs.shape)), key
    if isinstance(theirs, tf.RaggedTensor) and theirs.dtype != tf.string:
        assert all(row.dtype == theirs.dtype.as_numpy_dtype for row in ours if not isinstance(row, list)), key


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    features, make = group(**CASES)
    return generate(tmp_path_factory.mktemp("tfds"), features, {"train": map(make, range(COUNT))}, 2)


@pytest.fixture(scope="module")
def reference(builder):
    return read_with_tfds(builder)


def test_samples(builder, reference):
    for ours, theirs in zip(map(flat, tfd.TFDSDataset(builder.data_dir)), reference, strict=True):
        assert ours.keys() == theirs.keys()
        for key in theirs:
            assert_same(ours[key], theirs[key], key)


def test_columns(builder, reference):
    order = [3, 0, 4, 3, 1, 2]
    columns = flat(tfd.TFDSDataset(builder.data_dir).get_batch(order))
    assert columns.keys() == reference[0].keys()
    for key, column in columns.items():
        assert plain(column) == [plain(reference[i][key]) for i in order], key
    for key, info in flat(builder.info.features.get_tensor_info()).items():
        if isinstance(info, F.TensorInfo) and None not in info.shape and not key.startswith("steps"):
            dtype = object if info.tf_dtype == tf.string else info.np_dtype
            assert (columns[key].dtype, columns[key].shape) == (dtype, (6, *info.shape)), key
            assert columns[key].flags.writeable


def test_read_tfds(builder, reference):
    scan = tfd.read_tfds(builder.data_dir, num_shards=3, arrow_nulls=False)
    rows = scan.to_arrow().read_all().to_pylist()
    for ours, row, theirs in zip(map(flat, scan), map(flat, rows), reference, strict=True):
        assert ours.keys() == row.keys() == theirs.keys()
        for key in theirs:
            assert plain(ours[key]) == plain(row[key]) == plain(theirs[key]), key


def test_none_is_null_in_arrow(builder, reference):
    names = [name for name in CASES if name.startswith("optional")]
    table = tfd.read_tfds(builder.data_dir, features=names, batch_size=4).to_arrow().read_all()
    table.validate(full=True)
    absent = [plain(example["optional_string"]) == plain(b"") for example in reference]
    assert sum(absent) == COUNT // 2
    for name in names:
        wanted = [None if gone else plain(row[name]) for gone, row in zip(absent, reference, strict=True)]
        assert [None if row is None else plain(row) for row in table[name].to_pylist()] == wanted, name


def test_a_value_that_tfds_may_have_filled_in_needs_asking(builder):
    options = {"features": ["optional_vector"], "read_config": tfds.ReadConfig()}
    with pytest.raises(tfd.SchemaError, match="'optional_vector' is optional.*arrow_nulls=False"):
        tfd.read_tfds(builder.data_dir, **options).to_arrow().read_all()
    table = tfd.read_tfds(builder.data_dir, **options, arrow_nulls=False).to_arrow().read_all()
    assert table["optional_vector"].to_pylist().count([-(2**63)] * 2) == COUNT // 2


def test_read_tfds_in_batches(builder, reference):
    scan = tfd.read_tfds(builder.data_dir, features=sorted(CASES.keys() - {"steps", "nothing"}), batch_size=3)
    batches = list(map(flat, scan))
    assert len(batches) == 2
    assert batches[0].keys() == {key for key in reference[0] if not key.startswith("steps")}
    for key in batches[0]:
        rows = [row for batch in batches for row in plain(batch[key])]
        assert rows == [plain(example[key]) for example in reference], key


def test_arrow(builder, reference):
    dataset, decoder = (
        tfd.TFDSDataset(builder.data_dir),
        BatchDecoder(Prepared(locate(builder.data_dir)).schema),
    )
    table = decoder.arrow(pa, dataset.get_batch(range(COUNT)))
    table.validate(full=True)
    for ours, theirs in zip(map(flat, table.to_pylist()), reference, strict=True):
        for key in theirs:
            assert plain(ours[key]) == plain(theirs[key]), key
    assert table.schema.field("int8").type == pa.list_(pa.list_(pa.int8(), 3), 2)
    for rows in [[], *([i] for i in range(COUNT))]:
        assert decoder.arrow(pa, dataset.get_batch(rows)).schema == table.schema


def test_steps(builder, reference):
    steps = tfd.TFDSDataset(builder.data_dir).steps()
    assert len(steps) == sum(len(episode["steps/action"]) for episode in reference)
    for step in steps:
        episode, number = reference[step.pop("__episode__")], step.pop("__step__")
        assert len(flat(step)) == 6
        for key, value in flat(step, "/steps").items():
            assert_same(value, episode[key][number], key)


def test_cached_columns(builder, reference):
    dataset = tfd.TFDSDataset(builder.data_dir)
    for key, batch in flat(dataset.get_batch(range(COUNT))).items():
        column = dataset.column(key)
        assert column.dtype == batch.dtype, key
        assert plain(column) == [plain(example[key]) for example in reference], key
        assert dataset.lengths(key).tolist() == [len(x) if type(x) is list else 1 for x in plain(column)], key
    assert dataset.lengths("steps").tolist() == [len(episode["steps/action"]) for episode in reference]
    for key in (key for key in reference[0] if key.startswith("steps/")):
        assert plain(dataset.steps().column(key)) == [x for episode in reference for x in plain(episode[key])]


def test_an_empty_group_is_kept(builder):
    assert (
        builder.info.features.deserialize_example(tfd.TFDSDataset(builder.data_dir).raw(0))["nothing"] == {}
    )
    dataset = tfd.TFDSDataset(builder.data_dir)
    assert dataset[0]["nothing"] == next(iter(tfd.Loader(dataset, 3, remainder="pad")))["nothing"] == {}
    assert list(tfd.TFDSDataset(builder.data_dir, features=["text"])[0]) == ["text"]


def test_class_names(builder):
    labels = ["label", "nested/a/b", "nested/c/e", "list_of_dicts/label", "steps/seen/label"]
    names = dict.fromkeys(labels, builder.info.features["label"].names) | {"labeled_image": ["sky", "sea"]}
    assert tfd.TFDSDataset(builder.data_dir).class_names == names


@pytest.mark.parametrize("skip", [tfd.SkipDecoding(), tfds.decode.SkipDecoding()], ids=["ours", "theirs"])
def test_skip_decoding(builder, skip):
    def decoders(skip):
        names = ["image", "image_float", "video", "zlib", "dynamic", "list_of_images", "int8", "bool"]
        names += ["float64", "uint64", "label", "audio", "unknown_first"]
        return dict.fromkeys(names, skip) | {"steps": {"seen": {"image": skip}}}

    if not hasattr(builder, "skipped"):
        builder.skipped = read_with_tfds(builder, decoders=decoders(tfds.decode.SkipDecoding()))
    dataset = tfd.TFDSDataset(builder.data_dir, decoders=decoders(skip))
    for ours, theirs in zip(map(flat, dataset), builder.skipped, strict=True):
        assert ours.keys() == theirs.keys()
        for key in theirs:
            assert_same(ours[key], theirs[key], key)


def test_the_intermediate_spelling(builder):
    new = json.loads((builder.data_path / "features.json").read_text())
    intermediate = builder.info.features.to_json()
    assert "proto_cls" in intermediate
    assert parse_node(intermediate) == parse_node(new)


def test_what_tfds_writes_but_cannot_read_here(tmp_path):
    features = {
        "fixed_outside": F.Sequence(F.Sequence(np.int32), length=2),
        "fixed_inside": F.Sequence(F.Sequence(np.int32, length=2)),
        "sizes": F.Sequence(F.Image()),
        "lazy": F.Audio(file_format="ogg", lazy_decode=True),
    }
    example = {"fixed_outside": [[1], [2, 3]], "fixed_inside": [[1, 2], [3, 4], [5, 6]]}
    example["sizes"] = [noise((2, 3, 3)), noise((4, 1, 3))]
    splits = {"train": [example | {"lazy": io.BytesIO(b"OggS sound")}]}
    (sample,) = tfd.TFDSDataset(generate(tmp_path, F.FeaturesDict(features), splits, 1).data_dir)
    assert sample.pop("lazy") == b"OggS sound"
    assert {key: plain(sample[key]) for key in sample} == {key: plain(example[key]) for key in example}


def test_split_syntax(tmp_path):
    splits = {"train": [{"n": n} for n in range(10)], "test": [{"n": n} for n in range(100, 137)]}
    builder = generate(tmp_path, F.FeaturesDict({"n": np.int64}), splits, 3)
    texts = [
        "all",
        "train",
        "test+train",
        "train + train[:2]",
        "train[:1_0]",
        "train[ :2]",
        "train[:]",
        "val",
    ]
    texts += [
        "train[3]",
        "train[1:5:2]",
        "all[:2]",
        "train[1%:2shard]",
        "train[:1.5]",
        "",
        "train+",
        "all+test",
    ]
    texts += [f"train[{n}shard]" for n in (0, 2, 3, -1, -3, -4)]
    ends = {
        "": ["", 0, 3, 10, 11, -2, -10, -11, 37],
        "%": ["", 0, 5, 25, 35, 12.5, 100, 101, -25, -1, -100],
        "shard": ["", 1, 2, 3, -1],
    }
    for unit, bounds in ends.items():
        for name, a, b in itertools.product(splits, bounds, bounds):
            texts.append(f"{name}[{a}{unit * (a != '')}:{b}{unit * (b != '')}]")
    texts += ["train[10:50%]", "train[10%:50]", "train[1:2shard]", "train[:0]+test[:1]"]
    stored = {
        str(path): [int(sample["n"][0]) for sample in tfd.Dataset(str(path))]
        for split in builder.info.splits.values()
        for path in split.filepaths
    }
    different = {}
    for text in texts:
        try:
            parts = builder.info.splits[text].file_instructions
            theirs = [n for part in parts for n in stored[str(part.filename)][part.skip :][: part.take]]
        except (ValueError, KeyError, AssertionError, IndexError, NotImplementedError):
            theirs = []
        try:
            ours = [int(sample["n"]) for sample in tfd.TFDSDataset(builder.data_dir, text)]
        except tfd.InputError:
            ours = []
        if ours != theirs:
            different[text] = ours
    # Of a slice that ends one before its start, TFDS gives the rest of a shard. It selects nothing.
    assert different.keys() == {"test[-10:-11]", "test[11:10]", "test[12.5%:5%]", "train[25%:12.5%]"}
    assert not any(different.values())


# Pixels


def saved(picture, kind, **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def png(depth, colour, *extra):
    """Noise, 8 by 6, in any of PNG's layouts."""
    channels = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}[colour]
    chunks = [(b"IHDR", struct.pack(">IIBBBBB", 8, 6, depth, colour, 0, 0, 0))]
    chunks += [(b"PLTE", noise(3 << depth).tobytes())] if colour == 3 else []
    rows = bytes(1 + depth * channels) + b"".join(b"\1" + noise(depth * channels).tobytes() for _ in range(5))
    chunks += [*extra, (b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        for name, data in chunks
    )


@pytest.mark.parametrize(
    ("mode", "options"),
    [("RGB", {}), ("RGB", {"subsampling": 0}), ("RGB", {"progressive": True}), ("L", {}), ("CMYK", {})],
)
def test_jpeg_equals_the_accurate_dct(mode, options):
    data = saved(Image.frombytes(mode, (37, 29), noise(37 * 29 * 4).tobytes()), "JPEG", **options)
    for channels in (None, 3) if mode == "CMYK" else (None, 1, 3):
        theirs = tf.io.decode_jpeg(data, channels or 0, dct_method="INTEGER_ACCURATE").numpy()
        np.testing.assert_array_equal(decode_pixels(data, "uint8", channels), theirs, strict=True)


LAYOUTS = [(d, 0) for d in (1, 2, 4, 8, 16)] + [(d, 3) for d in (1, 4, 8)]
LAYOUTS += itertools.product((8, 16), (2, 4, 6))


@pytest.mark.parametrize("transparent", [False, True])
@pytest.mark.parametrize(("depth", "colour"), LAYOUTS)
def test_png_depths_and_channels(depth, colour, transparent):
    key = {0: bytes(2), 2: bytes(6), 3: b"\x07\x80"}.get(colour)
    data = png(depth, colour, *[(b"tRNS", key)] * bool(transparent and key))
    for dtype, channels in itertools.product(("uint8", "uint16"), (None, 1, 3, 4)):
        theirs = tf.image.decode_image(data, channels or 0, dtype).numpy()
        ours = decode_pixels(data, dtype, channels)
        if depth < 8 and channels == 4 and not transparent:
            theirs[..., 3] = np.iinfo(dtype).max  # TensorFlow does not scale the alpha that it adds.
        np.testing.assert_array_equal(ours, theirs, f"{dtype}, {channels} channels", strict=True)


def test_bmp():
    data = saved(Image.fromarray(noise((5, 7, 3))), "BMP")
    np.testing.assert_array_equal(
        decode_pixels(data, "uint8", 3), tf.image.decode_image(data, 3), strict=True
    )


def test_split_objects(tmp_path):
    splits = {"train": [{"n": n} for n in range(10)], "test": [{"n": n} for n in range(100, 117)]}
    builder = generate(tmp_path, F.FeaturesDict({"n": np.int64}), splits, 3)
    objects = [*tfds.even_splits("train", 3), *tfds.even_splits("all", 2, drop_remainder=True)]
    objects += [*tfds.even_splits("train[:2shard]+test[25%:]", 2), objects[0] + objects[2]]
    objects.append(tfds.core.ReadInstruction("test", from_=-4))
    config = tfds.ReadConfig(interleave_cycle_length=1)
    for split in objects:
        wanted = [row["n"] for row in builder.as_dataset(split, read_config=config).as_numpy_iterator()]
        assert [row["n"] for row in tfd.TFDSDataset(builder.data_dir, split)] == wanted
        assert [n for batch in tfd.read_tfds(builder.data_dir, split=split) for n in batch["n"]] == wanted
    for split in (tfds.even_splits("val", 2)[0], tfds.even_splits("train", 11)[-1]):
        with pytest.raises(tfd.InputError):
            tfd.TFDSDataset(builder.data_dir, split)


def test_text_with_an_encoder_gives_its_ids(tmp_path):
    encoder, texts = tfds.deprecated.text.ByteTextEncoder(), ["cat", "", "é"]
    features = F.FeaturesDict({"text": F.Text(encoder=encoder)})
    with pytest.raises(ValueError, match="Deprecated encoder"):  # TFDS writes it, but cannot open it again.
        generate(tmp_path, features, {"train": [{"text": text} for text in texts]}, 1)
    ours = [row["text"] for row in tfd.TFDSDataset(tmp_path / "made/1.0.0")]
    assert sorted(ids.tolist() for ids in ours) == sorted(map(encoder.encode, texts))
    assert {ids.dtype for ids in ours} == {np.dtype(np.int64)}
