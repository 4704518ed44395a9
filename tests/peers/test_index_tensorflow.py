"""Opening shards with tfd does not disturb a tf.data job that selects them by a glob."""

import pytest
import tensorflow as tf

import tfd
from tests.support import keyed, write_shards
from tfd._index.lock import try_lock


@pytest.mark.parametrize(
    "name, pattern",
    [
        ("part-r-{:05d}", "part-*"),
        ("train-{:05d}-of-00003", "train-*"),
        ("mnist-train.tfrecord-{:05d}-of-00003", "mnist-train.tfrecord*"),
        ("s-{}.tfrecord", "*.tfrecord"),
    ],
)
def test_tf_data_reads_only_the_shards(tmp_path, name, pattern):
    paths, keys = write_shards(tmp_path, name=name)
    tfd.Dataset(paths[1])
    tfd.Dataset(tmp_path, key="value")
    with try_lock(tfd.Dataset(tmp_path).index_file):
        files = tf.data.Dataset.list_files(str(tmp_path / pattern), shuffle=False)
        assert list(tf.data.TFRecordDataset(files).as_numpy_iterator()) == list(map(keyed, keys))
