"""TFDSDataset: other producers' directories, the metadata's spellings, and what can be wrong with it."""

import hashlib
import json
import pickle
import shutil
import zlib

import numpy as np
import pytest

import tfd
from tests.support import run_python
from tests.support.rlds import robot_at
from tests.support.tfds_metadata import MODULE, edit, flat, group, node, plain, prepare, sequence, tensor

SHARD = "toy-train.tfrecord-00001-of-00003"
LABEL = node("class_label_feature.ClassLabel", "classLabel", numClasses="2")
FEATURES = group(n=tensor("int32"), inner=group(label=LABEL, pairs=sequence(tensor("uint8", 2))))


def stored(n):
    return {"n": [n], "inner/label": [n % 2], "inner/pairs": [n] * 2 * (n % 3 + 1)}


def decoded(n):
    return {"n": n, "inner": {"label": n % 2, "pairs": [[n, n]] * (n % 3 + 1)}}


@pytest.fixture
def toy(tmp_path):
    train = [list(map(stored, numbers)) for numbers in (range(4), range(4, 10), ())]
    return prepare(tmp_path / "toy", FEATURES, {"train": train, "test": [[stored(20), stored(21)]]})


@pytest.mark.parametrize("name", ["tfds/bridge_dataset/1.0.0", "tfds/para_crawl/1.2.0"])
def test_samples(samples, expected, tmp_path, name):
    folder = shutil.copytree(samples / name, tmp_path / "copy")
    for split, count in expected[name]["splits"].items():
        dataset, first = tfd.TFDSDataset(folder, split), expected[name]["first_example"][split]
        assert len(dataset) == count
        skips = {key: tfd.SkipDecoding() for key in first if "sha256_encoded" in first[key]}
        sample, encoded = flat(dataset[0]), flat(tfd.TFDSDataset(folder, split, decoders=skips)[0])
        assert sample.keys() == first.keys()
        for key, want in first.items():
            text = want["dtype"] == "string"
            value = np.array(sample[key], object if text else None)
            data = b"".join(value.flat) if text else value.tobytes()
            assert list(value.shape) == want["shape"], key
            assert text or value.dtype == want["dtype"], key
            assert hashlib.sha256(data).hexdigest() == want.get("sha256_accurate_dct", want["sha256"]), key
        for key in skips:
            assert hashlib.sha256(b"".join(encoded[key])).hexdigest() == first[key]["sha256_encoded"]


def test_without_features_json_the_stored_features_are_given(samples, expected, tmp_path):
    folder = shutil.copytree(samples / "tfds/c4/2.3.0", tmp_path / "copy")
    for split, count in expected["tfds/c4/2.3.0"]["splits"].items():
        with pytest.warns(tfd.DataWarning, match="no features.json"):
            dataset = tfd.TFDSDataset(folder, split)
        assert len(dataset) == count
        assert list(dataset) == list(tfd.Dataset(folder / f"c4-{split}.tfrecord-00000-of-00001"))
    with pytest.raises(tfd.SchemaError, match=r"features\.json"):
        dataset.steps()


def old(name, /, **content):
    return {"type": MODULE + name, "content": content}


def intermediate(new, as_text):
    body = new["featuresDict"]
    content = json.dumps(body) if as_text else body
    return {
        "type": new["pythonClassName"],
        "proto_cls": "tensorflow_datasets.FeaturesDict",
        "content": content,
    }


OLD_PAIR = old("feature.Tensor", shape=[2], dtype="uint8")
OLD = old(
    "features_dict.FeaturesDict",
    n=old("feature.Tensor", shape=[], dtype="int32"),
    inner=old(
        "features_dict.FeaturesDict",
        label=old("class_label_feature.ClassLabel", num_classes=2),
        pairs=old("sequence_feature.Sequence", feature=OLD_PAIR, length=None),
    ),
)


WRAPPED = {"pythonClassName": OLD["type"], "jsonFeature": {"json": json.dumps(OLD["content"])}}


@pytest.mark.parametrize(
    "features", [FEATURES, OLD, WRAPPED, intermediate(FEATURES, False), intermediate(FEATURES, True)]
)
def test_spellings(toy, features):
    (toy / "features.json").write_text(json.dumps(features))
    (toy / "inner-label.labels.txt").write_bytes(b" cat \r\n\nbig dog\n")
    dataset = tfd.TFDSDataset(toy)
    assert plain(list(dataset)) == [decoded(n) for n in range(10)]
    assert [value.dtype for value in flat(dataset[0]).values()] == ["int64", "uint8", "int32"]
    assert dataset.class_names == {"inner/label": ["cat", "big dog"]}


def labelled(folder, content):
    label = {
        "pythonClassName": "tensorflow_datasets.core.features.ClassLabel",
        "classLabel": {"numClasses": "3"},
    }
    folder = prepare(folder, group(y=label), {"train": [[{"y": [1]}]]})
    (folder / "y.labels.txt").write_bytes(content)
    return folder


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_labels_files_as_editors_save_them(tmp_path, end, encoding):
    names = ["cat", "caf\xe9", "a\u2028b"]
    assert tfd.TFDSDataset(labelled(tmp_path, end.join(names).encode(encoding))).class_names == {"y": names}


def test_a_labels_file_must_name_every_class(tmp_path):
    with pytest.raises(tfd.SchemaError, match=r"3 classes, and y\.labels\.txt names 2"):
        tfd.TFDSDataset(labelled(tmp_path, b"cat\ndog\n"))


def test_unknown_classes_are_stored_forms_and_nothing_is_imported(tmp_path):
    custom = {"pythonClassName": "this.Custom", "jsonFeature": {"json": "{}"}}
    features = group(one=custom, two={"type": "this.Other", "content": {}}, n=tensor("int32"))
    record = {"one": [1, 2], "two/a": [b"x"], "two/b": [0.5], "n": [3]}
    folder = prepare(tmp_path, features, {"train": [[record]]}, moduleName="this")
    assert plain(tfd.TFDSDataset(folder)[0]) == {"one": [1, 2], "two": {"a": [b"x"], "b": [0.5]}, "n": 3}
    code = "import sys, tfd; tfd.TFDSDataset(sys.argv[1])[0]; print(*sys.modules)"
    imported = {name.partition(".")[0] for name in run_python(code, folder).stdout.split()}
    assert "tfd" in imported
    assert not imported & {"this", "tensorflow", "tensorflow_datasets", "PIL", "pyarrow", "fsspec"}


@pytest.mark.parametrize("name", ["array_record", "riegeli", "parquet"])
def test_other_file_formats_are_refused_by_name(toy, name):
    edit(toy / "dataset_info.json", lambda info: info.update(fileFormat=name))
    with pytest.raises(tfd.InputError, match=name):
        tfd.TFDSDataset(toy)
    edit(toy / "dataset_info.json", lambda info: info.update(alternativeFileFormats=["tfrecord"]))
    assert len(tfd.TFDSDataset(toy)) == 10


@pytest.mark.parametrize("indexed", [False, True])
def test_a_missing_shard_is_named(toy, indexed):
    if indexed:
        tfd.TFDSDataset(toy)
    (toy / SHARD).unlink()
    with pytest.raises(tfd.InputError, match=SHARD):
        tfd.TFDSDataset(toy)


def test_a_wrong_count_names_the_shard(toy):
    edit(toy / "dataset_info.json", lambda info: info["splits"][0].update(shardLengths=["4", "5", "1"]))
    with pytest.raises(tfd.CorruptDataError, match=f"{SHARD} has 6 examples.* says 5"):
        tfd.TFDSDataset(toy)


def test_an_unknown_split_lists_the_real_ones(toy):
    with pytest.raises(tfd.InputError, match=r"no split 'val'.*train, test"):
        tfd.TFDSDataset(toy, "train+val[:1]")


@pytest.mark.parametrize("split", ["train[:1__0]", "train[:5_%]", "train[:11]", "train[3]", "train[:0]"])
def test_a_bad_slice_is_quoted(toy, split):
    with pytest.raises(tfd.InputError) as caught:
        tfd.TFDSDataset(toy, split)
    assert split in str(caught.value)


@pytest.mark.parametrize("name", ["dataset_info.json", "features.json"])
@pytest.mark.parametrize(
    "text", ["", "[]", "{}", '{"a', '{"name": "toy", "splits": 3}', '{"alternativeFileFormats": 3}']
)
def test_bad_metadata_names_the_file(toy, name, text):
    (toy / name).write_text(text)
    with pytest.raises(tfd.Error, match=name):
        tfd.TFDSDataset(toy)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_metadata_as_windows_saves_it(toy, encoding):
    for path in toy.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding, newline="\r\n")
    assert plain(list(tfd.TFDSDataset(toy))) == [decoded(n) for n in range(10)]


@pytest.mark.parametrize("name", ["a\0b", "a\ud800b"], ids=["nul", "unencodable"])
def test_a_name_that_no_file_can_have(toy, name):
    edit(toy / "dataset_info.json", lambda info: info.update(name=name))
    with pytest.raises(tfd.InputError, match=r"b-train.*cannot be a file's name"):
        tfd.read_tfds(toy)
    with pytest.raises(tfd.InputError, match=r"b\.labels\.txt' cannot be a file's name"):
        tfd.TFDSDataset(prepare(toy, group(**{name: LABEL}), {}))


def test_data_that_does_not_fit_the_schema_names_record_and_feature(toy):
    (toy / "features.json").write_text(json.dumps(group(n=tensor("int32", 2))))
    with pytest.raises(tfd.SchemaError, match=f"{SHARD}, record 1 .*'n'"):
        tfd.TFDSDataset(toy)[5]


def test_an_unfinished_zlib_stream_is_not_a_shorter_tensor(tmp_path):
    record = {"x": [zlib.compress(bytes(range(200)))[:-50]]}
    prepare(tmp_path, group(x=tensor("uint8", -1, encoding="zlib")), {"train": [[record]]})
    with pytest.raises(tfd.SchemaError, match=r"record 0 .*'x'.*zlib"):
        tfd.TFDSDataset(tmp_path)[0]


def test_a_file_name_template(toy):
    template = {"filepathTemplate": "{SPLIT}/{SHARD_INDEX}.{FILEFORMAT}"}
    edit(toy / "dataset_info.json", lambda info: info["splits"][0].update(template))
    (toy / "train").mkdir()
    for number, path in enumerate(sorted(toy.glob("toy-train*"))):
        path.rename(toy / "train" / f"{number:05}.tfrecord")
    assert [sample["n"] for sample in tfd.TFDSDataset(toy, "train[3:6]")] == [3, 4, 5]


def test_chosen_features(toy):
    assert plain(tfd.TFDSDataset(toy, features=["inner/label"])[3]) == {"inner": {"label": 1}}
    with pytest.raises(tfd.SchemaError, match=r"no feature 'm'.*inner/pairs"):
        tfd.TFDSDataset(toy, features=["m"])


def test_sampler_loader_and_pickle(toy, io):
    dataset = pickle.loads(pickle.dumps(tfd.TFDSDataset(toy, "test+train[2:9]", io=io)))
    numbers = np.array([20, 21, *range(2, 9)])
    assert plain(list(dataset)) == [decoded(n) for n in numbers]
    options = {"seed": 3, "remainder": "keep"}
    batches = list(zip(tfd.Sampler(dataset, 4, **options), tfd.Loader(dataset, 4, **options), strict=True))
    assert len(batches) == 3
    for positions, batch in batches:
        assert batch["n"].tolist() == numbers[positions].tolist()
        assert plain(batch["inner"]["pairs"]) == [decoded(n)["inner"]["pairs"] for n in numbers[positions]]
    last = list(tfd.Loader(dataset, 4, remainder="pad"))[-1]
    assert (last["__mask__"].sum(), len(last["inner"]["pairs"])) == (1, 4)


@pytest.mark.parametrize(
    "dtype", ["int64", "uint64", "uint8", "bool", "float16", "float32", "float64", "string"]
)
def test_one_example_is_what_a_batch_gives(tmp_path, dtype):
    values = [b"a\0", b""] if dtype == "string" else [0.5, 1e30] if "float" in dtype else [-1, 300]
    features = group(
        scalar=tensor(dtype),
        inner=group(pair=tensor(dtype, 2), table=tensor(dtype, 2, 1), nothing=group()),
        free=tensor(dtype, -1),
        rows=tensor(dtype, -1, 2),
        steps=sequence(tensor(dtype, 2)),
        maybe=tensor(dtype, optional=True),
    )
    fixed = {"scalar": values[:1], "inner/pair": values, "inner/table": values}
    full = fixed | {"free": values, "rows": values * 2, "steps": values * 3, "maybe": values[1:]}
    ds = tfd.TFDSDataset(
        prepare(tmp_path, features, {"train": [[full, fixed, full | {"steps": values[:1]}]]})
    )
    for position, sample in enumerate(ds.__getitems__([0, 1])):
        assert repr(ds[position]) == repr(sample)
    with pytest.raises(tfd.SchemaError, match="'steps': expected a multiple of 2"):
        ds[2]


def test_a_name_is_looked_up_and_the_schema_is_shown(tmp_path, monkeypatch):
    robot_at(tmp_path / "arm/1.9.0")
    robot_at(tmp_path / "arm/1.10.0", first=1)
    assert tfd.TFDSDataset("arm:1.9.0", data_dir=tmp_path)[0]["id"] == 0
    with pytest.raises(tfd.InputError, match="Check the name and data_dir"):
        tfd.TFDSDataset("leg", data_dir=tmp_path)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    ds = tfd.TFDSDataset("arm", features=["id", "steps/action"])
    assert ds[0]["id"] == 1
    assert ds[1:].schema == {"id": "Tensor int64 ()", "steps/action": "Dataset of Tensor float32 (2,)"}
