import inspect
import random

import pytest
import tensorflow as tf

import tfd
from tfd import pb2
from tfd.writer import TFRecordWriter


@pytest.fixture(scope="module")
def records():
    rng = random.Random(0)
    return [rng.randbytes(rng.randrange(2 ** rng.randrange(20))) for _ in range(100)]


def write(writer, records):
    with writer:
        for record in records:
            writer.write(record)


@pytest.mark.parametrize("count", [0, 1, 100])
def test_plain_file_is_byte_identical(tmp_path, records, count):
    write(TFRecordWriter(tmp_path / "ours"), records[:count])
    write(tf.io.TFRecordWriter(str(tmp_path / "theirs")), records[:count])
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()


@pytest.mark.parametrize("count", [0, 100])
@pytest.mark.parametrize(("name", "compression"), [("a.gz", "GZIP"), ("a.zlib", "ZLIB")])
def test_tensorflow_reads_compressed_files_with_flushes(tmp_path, records, name, compression, count):
    with TFRecordWriter(tmp_path / name) as writer:
        for n, record in enumerate(records[:count]):
            writer.write(record)
            if n % 30 == 0:
                writer.flush()
    dataset = tf.data.TFRecordDataset(str(tmp_path / name), compression_type=compression)
    assert list(dataset.as_numpy_iterator()) == records[:count]


def test_messages_of_both_libraries_parse_in_tensorflow(tmp_path):
    messages = [pb2.Example(), tf.train.Example()]
    for label, message in enumerate(messages):
        message.features.feature["label"].int64_list.value.append(label)
    write(TFRecordWriter(tmp_path / "a"), messages)
    records = list(tf.data.TFRecordDataset(str(tmp_path / "a")))
    parsed = tf.io.parse_example(records, {"label": tf.io.FixedLenFeature([], tf.int64)})
    assert parsed["label"].numpy().tolist() == [0, 1]


@pytest.mark.parametrize("name", tfd.io.__all__)
def test_tfd_io_has_tensorflows_arguments(name):
    ours, theirs = (list(inspect.signature(getattr(tool.io, name)).parameters) for tool in (tfd, tf))
    assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize("compression", [None, "", "GZIP", "ZLIB"])
def test_the_same_program_runs_on_both(tmp_path, compression):
    def program(tf, path, options):
        with tf.io.TFRecordWriter(path, options) as writer:
            for n in range(3):
                feature = {
                    "n": tf.train.Feature(int64_list=tf.train.Int64List(value=[n])),
                    "x": tf.train.Feature(float_list=tf.train.FloatList(value=[n / 3])),
                    "s": tf.train.Feature(bytes_list=tf.train.BytesList(value=[b"goat" * n])),
                }
                writer.write(
                    tf.train.Example(features=tf.train.Features(feature=feature)).SerializeToString()
                )
        spec = {
            "n": tf.io.FixedLenFeature([], tf.int64, default_value=0),
            "x": tf.io.FixedLenFeature([], tf.float32, default_value=0.0),
            "s": tf.io.FixedLenFeature([], tf.string, default_value=""),
        }
        return [tf.io.parse_single_example(serialized=record, features=spec) for record in read(path)]

    def read(path):
        return tf.data.TFRecordDataset(path, compression).as_numpy_iterator()

    wanted = tf.nest.map_structure(lambda x: x.numpy(), program(tf, str(tmp_path / "tf.gz"), compression))
    given = [tool.io.TFRecordOptions(compression, compression_level=1) for tool in (tf, tfd)]
    for options in (compression, *given):
        assert program(tfd, str(tmp_path / "ours.gz"), options) == wanted


def test_an_unknown_compression_is_refused(tmp_path):
    for tool in (tf, tfd):
        with pytest.raises(ValueError):
            tool.io.TFRecordWriter(str(tmp_path / "a"), "BZ2")
