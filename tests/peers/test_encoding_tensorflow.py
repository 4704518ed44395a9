"""TensorFlow reads what the encoder, the sharded writer and the examples write."""

import numpy as np
import tensorflow as tf

import tfd
from tests.support import run_example


def records(paths, compression=None):
    return list(tf.data.TFRecordDataset(paths, compression).as_numpy_iterator())


def test_sharded_columns(tmp_path):
    rng = np.random.default_rng(0)
    columns = {
        "i": rng.integers(-(2**63), 2**63 - 1, (50, 3)),
        "f": rng.random((50, 2, 4), np.float32),
        "b": np.array([rng.bytes(n * 7) for n in range(50)], object),
    }
    with tfd.ShardedWriter(tmp_path / "s", max_records=16, compression="gzip") as writer:
        writer.write_batch({**columns, "empty": [[]] * 50})
    spec = {name: tf.io.FixedLenFeature(c.shape[1:], tf.as_dtype(c.dtype)) for name, c in columns.items()}
    spec["empty"] = tf.io.RaggedFeature(tf.float32)
    parsed = tf.io.parse_example(records(writer.paths, "GZIP"), spec)
    assert parsed["empty"].to_list() == [[]] * 50
    for name, column in columns.items():
        np.testing.assert_array_equal(parsed[name].numpy(), column)


def test_sequence_example_and_tensors(tmp_path):
    with tfd.TFRecordWriter(tmp_path / "a") as writer:
        lists = {"words": [["a", "b"], [], ["c"]], "xy": tf.eye(2)}
        writer.write({"id": tf.constant(7), "name": tf.constant("n")}, feature_lists=lists)
    context, lists = tf.io.parse_single_sequence_example(
        records(str(tmp_path / "a"))[0],
        {"id": tf.io.FixedLenFeature([], tf.int64), "name": tf.io.FixedLenFeature([], tf.string)},
        {"words": tf.io.RaggedFeature(tf.string), "xy": tf.io.FixedLenSequenceFeature([2], tf.float32)},
    )
    assert (context["id"].numpy(), context["name"].numpy()) == (7, b"n")
    assert lists["words"].to_list() == [[b"a", b"b"], [], [b"c"]]
    assert lists["xy"].numpy().tolist() == [[1, 0], [0, 1]]


def test_weather_example(tmp_path):
    run_example("weather.py", tmp_path, "out")
    types = {"temperature_c": tf.float32, "rainfall_mm": tf.float32, "will_rain": tf.int64}
    spec = {name: tf.io.FixedLenFeature([], dtype) for name, dtype in types.items()}
    parsed = tf.io.parse_example(records(str(tmp_path / "out")), spec)
    assert [parsed[name].numpy().tolist() for name in types] == [
        [21.5, 16, 12.75],
        [0, 4.25, 11.5],
        [0, 1, 1],
    ]


def test_text_and_image_example(tmp_path):
    run_example("text_and_image.py", tmp_path, "out")
    spec = dict.fromkeys(["caption", "image"], tf.io.FixedLenFeature([], tf.string))
    parsed = tf.io.parse_single_example(records(str(tmp_path / "out"))[0], spec)
    assert parsed["caption"].numpy().decode().endswith("64 × 48")
    assert tf.io.decode_png(parsed["image"]).shape == (48, 64, 1)
