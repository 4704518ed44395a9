"""TFDS opens what TFDSDataset.write saves."""

import numpy as np
import pytest

import tfd

tfds = pytest.importorskip("tensorflow_datasets")
tfds.core.utils.gcs_utils._is_gcs_disabled = True
F = tfds.features


def episode(n):
    step = lambda t: {  # noqa: E731
        "image": np.full((4, 4, 3), 10 * n + t, np.uint8),
        "action": np.array([n, t], np.float32),
        "words": [f"w{t}"] * (t % 3),
    }
    return {"label": n % 2, "steps": [step(t) for t in range(3 + n)]}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    step = {"image": F.Image(shape=(4, 4, 3)), "action": F.Tensor(shape=(2,), dtype=np.float32)}
    features = {
        "label": F.ClassLabel(names=["a", "b"]),
        "steps": F.Dataset(step | {"words": F.Sequence(F.Text())}),
    }
    builder = tfds.dataset_builders.store_as_tfds_dataset(
        "robot",
        "1.0.0",
        F.FeaturesDict(features),
        {"train": [(n, episode(n)) for n in range(5)]},
        data_dir=tmp_path_factory.mktemp("tfds"),
        disable_shuffling=True,
    )
    return tfd.TFDSDataset(builder.data_dir)


def read(folder, split):
    builder = tfds.builder_from_directory(folder)
    assert builder.info.features["label"].names == ["a", "b"]
    examples = builder.as_dataset(split, read_config=tfds.ReadConfig(interleave_cycle_length=1))
    return [list(example["steps"].as_numpy_iterator()) for example in examples]


def test_splits(source, tmp_path):
    source.select([4, 0, 2]).write(tmp_path, max_records=2)
    source[1:2].write(tmp_path, split="test")
    assert [len(steps) for steps in read(tmp_path, "train+test")] == [7, 3, 5, 4]
    saved = tfd.TFDSDataset(tmp_path, build="never")
    assert saved.raw(0) == source.raw(4)
    with pytest.raises(tfd.InputError, match="own input"):
        saved[:1].write(tmp_path)
    with pytest.raises(tfd.InputError, match="at least one"):
        source[:0].write(tmp_path)


def test_map_steps(source, tmp_path):
    def change(steps):
        t = steps["action"][:, 1]
        return {
            "action": t.astype(np.float64) / 3,
            "more/text": ["go"] * len(t),
            "odd": t % 2 == 1,
            "__keep__": t != 1,
        }

    view = source.map_steps(change, "action")[1:]
    view.write(tmp_path, workers=2)
    episodes = read(tmp_path, "train")
    assert len(episodes) == 4
    for n, steps in enumerate(episodes, 1):
        found = [
            (s["image"][0, 0, 0], s["action"], list(s["words"]), s["more"]["text"], s["odd"]) for s in steps
        ]
        times = [t for t in range(3 + n) if t != 1]
        assert found == [(10 * n + t, t / 3, [b"w%d" % t] * (t % 3), b"go", t % 2 == 1) for t in times]
    assert tfd.TFDSDataset(tmp_path)[0]["steps"]["action"].tolist() == view[0]["steps"]["action"].tolist()
    with pytest.raises(tfd.InputError, match="other features"):
        source.write(tmp_path, split="test")
