"""Which tests can take the installed protobuf as their reference."""

import pytest
from google.protobuf.internal import api_implementation

# The pure-Python parser, which free-threaded Python gets, reads these unlike the native one that tfd follows.
_DISPUTED = {
    "unknown field in a map entry",
    "unknown field in a repeated entry",
    "padded tag",
    "key not UTF-8",
}

needs_native_protobuf = pytest.mark.skipif(
    api_implementation.Type() == "python", reason="pure-Python protobuf differs on unusual encodings"
)


def cases(names, disputed=_DISPUTED):
    return [pytest.param(name, marks=needs_native_protobuf) if name in disputed else name for name in names]
