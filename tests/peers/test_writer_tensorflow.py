import random

import pytest
import tensorflow as tf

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
