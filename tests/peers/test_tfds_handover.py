"""What `read_tfds` hands to tensorflow_datasets, with builders that need no network."""

import pickle

import numpy as np
import pytest

import tfd

tfds = pytest.importorskip("tensorflow_datasets")
tf = pytest.importorskip("tensorflow")
tfds.core.utils.gcs_utils._is_gcs_disabled = True


def picture(i, width=4):
    return np.full((4, width, 3), i, np.uint8)


class HandedFlat(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "id": np.int64,
            "image": tfds.features.Image(),
            "tokens": tfds.features.Sequence(np.int32),
            "meta": {"text": tfds.features.Text()},
        }
        return tfds.core.DatasetInfo(
            builder=self, features=tfds.features.FeaturesDict(features), supervised_keys=("image", "id")
        )

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        for i in range(10):
            yield i, {"id": i, "image": picture(i, i + 1), "tokens": [i] * i, "meta": {"text": f"t{i}"}}


class HandedEpisodes(HandedFlat):
    def _info(self):
        steps = tfds.features.Dataset({"image": tfds.features.Image(shape=(4, 4, 3)), "reward": np.float32})
        features = tfds.features.FeaturesDict({"name": tfds.features.Text(), "steps": steps})
        return tfds.core.DatasetInfo(builder=self, features=features)

    def _generate_examples(self):
        for i in range(3):
            yield i, {"name": f"e{i}", "steps": [{"image": picture(t), "reward": t} for t in range(i)]}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    assert tfd.read_tfds("handed_flat", data_dir=root, download=True).num_examples == 10
    assert tfd.read_tfds("handed_episodes", data_dir=root, download=True).num_examples == 3
    return root


def rows(scan):
    return scan.to_arrow().read_all().to_pylist()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("handed_flat", {"split": "train[2:9]", "num_shards": 2, "batch_size": 3}),
        ("handed_flat", {"as_supervised": True, "decoders": {"image": tfds.decode.SkipDecoding()}}),
        ("handed_flat", {"features": ["meta/text", "image"], "decoders": {"image": tfd.SkipDecoding()}}),
        ("handed_episodes", {}),
    ],
)
def test_a_read_config_gives_what_we_give(root, name, options):
    handed = tfd.read_tfds(name, data_dir=root, read_config=tfds.ReadConfig(), **options)
    assert rows(pickle.loads(pickle.dumps(handed))) == rows(tfd.read_tfds(name, data_dir=root, **options))


def test_the_read_config_is_followed(root):
    scan = tfd.read_tfds("handed_flat", data_dir=root, read_config=tfds.ReadConfig(add_tfds_id=True))
    assert next(iter(scan))["tfds_id"][1] == b"handed_flat-train.tfrecord-00000-of-00001__1"


def test_a_custom_decoder(root):
    @tfds.decode.make_decoder()
    def width(stored, feature):
        return tf.shape(feature.decode_example(stored))[1]

    batch = next(iter(tfd.read_tfds("handed_flat", data_dir=root, decoders={"image": width()})))
    assert batch["image"].tolist() == (batch["id"] + 1).tolist()


def test_videos(root):
    scan = tfd.read_tfds(
        "handed_episodes", data_dir=root, read_config=tfds.ReadConfig(), videos="steps/image"
    )
    episodes = {episode["name"]: episode for episode in scan}
    assert [len(episodes[b"e%d" % i]["videos"]["image"]) for i in range(3)] == [0, 1, 2]
    assert np.array_equal(episodes[b"e2"]["videos"]["image"][1], picture(1))


def test_part_of_the_steps_can_be_chosen(root):
    options = {"data_dir": root, "features": ["steps/image"]}
    handed = tfd.read_tfds("handed_episodes", read_config=tfds.ReadConfig(), **options)
    assert [(list(episode), list(episode["steps"])) for episode in handed] == [(["steps"], ["image"])] * 3
    assert rows(handed) == rows(tfd.read_tfds("handed_episodes", **options))
