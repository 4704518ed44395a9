"""The expected bytes are what TensorFlow's own classes serialize."""

import os
import pickle
import subprocess
import sys

import pytest
from google.protobuf import json_format, text_format

from tests.support import ROOT
from tfd import pb2
from tfd.pb2 import example_pb2, feature_pb2

ENCODINGS = [
    ({"int64_list": {"value": [1, -1]}}, "0a16 0a14 0a0161 120f 1a0d 0a0b 01 ffffffffffffffffff01"),
    ({"float_list": {"value": [1.0, 2.0]}}, "0a13 0a11 0a0161 120c 120a 0a08 0000803f 00000040"),
    ({"bytes_list": {"value": [b"\xff", b""]}}, "0a0e 0a0c 0a0161 1207 0a05 0a01ff 0a00"),
    ({"int64_list": {}}, "0a09 0a07 0a0161 1202 1a00"),
    ({}, "0a07 0a05 0a0161 1200"),
]


def example(**feature):
    return pb2.Example(features=pb2.Features(feature={"a": pb2.Feature(**feature)}))


@pytest.mark.parametrize(("feature", "encoding"), ENCODINGS)
def test_example_wire_format(feature, encoding):
    assert example(**feature).SerializeToString() == bytes.fromhex(encoding)
    assert pb2.Example.FromString(bytes.fromhex(encoding)) == example(**feature)


def test_sequence_example_wire_format():
    message = pb2.SequenceExample()
    message.context.feature["a"].int64_list.value.append(1)
    message.feature_lists.feature_list["b"].feature.add().int64_list.value.append(2)
    encoding = "0a0c 0a0a 0a0161 1205 1a03 0a0101  120e 0a0c 0a0162 1207 0a05 1a03 0a0102"
    assert message.SerializeToString() == bytes.fromhex(encoding)


def test_feature_has_one_kind():
    feature = pb2.Feature(int64_list=pb2.Int64List(value=[1]))
    feature.bytes_list.value.append(b"x")
    assert feature.WhichOneof("kind") == "bytes_list"
    assert not feature.int64_list.value


@pytest.mark.parametrize("name", pb2.__all__)
def test_class_is_in_its_module_and_pickles(name):
    kind = getattr(example_pb2 if name.endswith("Example") else feature_pb2, name)
    assert kind is getattr(pb2, name)
    assert type(pickle.loads(pickle.dumps(kind()))) is kind


def test_text_json_and_pickle_round_trips():
    message = example(int64_list={"value": [7]})
    assert text_format.Parse(str(message), pb2.Example()) == message
    assert json_format.MessageToDict(message) == {
        "features": {"feature": {"a": {"int64List": {"value": ["7"]}}}}
    }
    assert pickle.loads(pickle.dumps(message)) == message


def test_pickle_loads_in_a_new_process_on_pure_python_protobuf():
    code = """if True:
        import pickle, sys
        from google.protobuf.internal import api_implementation
        assert api_implementation.Type() == "python"
        sys.stdout.buffer.write(pickle.load(sys.stdin.buffer).SerializeToString())
    """
    feature, encoding = ENCODINGS[0]
    output = subprocess.check_output(
        [sys.executable, "-c", code],
        input=pickle.dumps(example(**feature)),
        cwd=ROOT,
        env={**os.environ, "PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION": "python"},
    )
    assert output == bytes.fromhex(encoding)
