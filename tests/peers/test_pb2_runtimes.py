"""Each case runs in a new process, since protobuf's registry and backend are chosen once."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT

OLD_PROTOBUF = ROOT / ".peers" / "protobuf-4.25"

USE = """
import pickle
from google.protobuf.internal import api_implementation
from tfd import pb2

message = pb2.SequenceExample()
message.context.feature["a"].int64_list.value.extend([1, -1])
assert message.SerializeToString().hex() == "0a160a140a0161120f1a0d0a0b01ffffffffffffffffff01"
message.feature_lists.feature_list["b"].feature.add().float_list.value.extend([0.5, 2])
assert pickle.loads(pickle.dumps(message)) == message
print(api_implementation.Type())
"""

COMPARE_SCHEMAS = """
def schema(message):
    return message.name, message.GetOptions().map_entry, [
        (
            field.name, field.number, field.type, field.is_repeated, field.is_packed, field.json_name,
            field.containing_oneof and field.containing_oneof.name,
            field.message_type and schema(field.message_type),
        )
        for field in message.fields
    ]

for name in pb2.__all__:
    assert schema(getattr(pb2, name).DESCRIPTOR) == schema(getattr(tensorflow.train, name).DESCRIPTOR), name
theirs = tensorflow.train.SequenceExample.FromString(message.SerializeToString())
assert theirs.SerializeToString() == message.SerializeToString()
"""


def run(code, backend, **environment):
    environment = {**os.environ, "PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION": backend, **environment}
    output = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=environment, text=True)
    assert output.strip() == backend


@pytest.mark.parametrize("backend", ["upb", "python"])
@pytest.mark.parametrize("imports", ["tensorflow, tfd.pb2", "tfd.pb2, tensorflow"])
def test_beside_tensorflow(backend, imports):
    run(f"import {imports}" + USE + COMPARE_SCHEMAS, backend)


@pytest.mark.parametrize("backend", ["upb", "python"])
def test_oldest_supported_protobuf(backend):
    assert OLD_PROTOBUF.is_dir(), "`make test-peers` installs protobuf 4.25"
    check = "from google.protobuf import __version__\nassert __version__.startswith('4.25.')"
    run(check + USE, backend, PYTHONPATH=str(OLD_PROTOBUF))
