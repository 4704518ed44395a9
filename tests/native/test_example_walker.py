"""The kernel's Example walker against the protobuf library."""

import contextlib
import random

import pytest
from google.protobuf.message import DecodeError

import tfd
from tests import support
from tests.support.example_encodings import LEGAL, MALFORMED, RandomEncoder
from tests.support.protobuf import cases, needs_native_protobuf
from tests.support.walker import mutate, reference, reference_lists
from tfd import _core
from tfd.pb2 import Example


def text(features):
    """A form in which NaN equals NaN, and 1 differs from 1.0."""
    return repr(sorted(features.items()))


def check_reader(folder, payloads, names):
    # Joined Examples merge, so this gives each payload a key and leaves the rest as it is.
    records = [payload + support.example(key=i) for i, payload in enumerate(payloads)]
    reader = tfd.TFRecordRandomAccess(support.write_records(folder / "a.tfrecord", records))
    for i, payload in enumerate(payloads):
        features = reference(payload)
        for name in names:
            values = features.get(name, (None, []))[1]
            assert repr(reader.get_feature_list(i, name)) == repr(values or None), (name, payload.hex())
            assert repr(reader.get_feature(i, name)) == repr(values[0] if values else None), payload.hex()


def test_known_encodings():
    assert _core.example_features(bytes.fromhex("0a160a140a0161120f1a0d0a0b01ffffffffffffffffff01")) == {
        "a": ("int64", [1, -1])
    }
    assert _core.example_features(bytes.fromhex("0a090a070a016112021a00")) == {"a": ("int64", [])}
    assert _core.example_features(bytes.fromhex("0a070a050a01611200")) == {"a": (None, [])}


@pytest.mark.parametrize("case", cases(LEGAL))
def test_legal_encoding(case, tmp_path):
    assert text(_core.example_features(LEGAL[case])) == text(reference(LEGAL[case]))
    assert text(_core.example_feature_lists(LEGAL[case])) == text(reference_lists(LEGAL[case]))
    check_reader(tmp_path, [LEGAL[case]], ["a", "b", "ab", "", "é", "absent"])


@pytest.mark.parametrize("case", cases(MALFORMED))
def test_malformed_encoding(case):
    with pytest.raises(DecodeError):
        Example.FromString(MALFORMED[case])
    with pytest.raises(ValueError):
        _core.example_features(MALFORMED[case])


@needs_native_protobuf
def test_random_examples(tmp_path):
    encoder = RandomEncoder(random.Random(0))
    payloads = [encoder.example() for _ in range(1500)]
    for payload in payloads:
        assert _core.example_features(payload) == reference(payload), payload.hex()
    check_reader(tmp_path, payloads, encoder.NAMES)


@needs_native_protobuf
def test_random_sequence_examples():
    encoder = RandomEncoder(random.Random(1))
    for _ in range(700):
        payload = encoder.sequence_example()
        assert _core.example_features(payload) == reference(payload), payload.hex()
        assert _core.example_feature_lists(payload) == reference_lists(payload), payload.hex()


@needs_native_protobuf
def test_garbage_gives_protobufs_answer_or_an_error():
    rng = random.Random(2)
    encoder = RandomEncoder(rng)
    seeds = [*LEGAL.values(), *(encoder.sequence_example() for _ in range(40))]
    accepted = 0
    for i in range(30_000):
        payload = mutate(rng, rng.choice(seeds)) if i % 10 else rng.randbytes(rng.randrange(30))
        with contextlib.suppress(ValueError):
            _core.example_feature_lists(payload)
        try:
            wanted = reference(payload)
        except DecodeError:
            with contextlib.suppress(ValueError):
                _core.example_features(payload)
        else:
            accepted += 1
            assert text(_core.example_features(payload)) == text(wanted), payload.hex()
    assert accepted > 1000


def test_a_malformed_feature_is_an_error_from_the_reader(tmp_path):
    payload = support.example(key="k") + MALFORMED["packed floats cut"]
    reader = tfd.TFRecordRandomAccess(support.write_records(tmp_path / "a.tfrecord", [payload]))
    assert reader.get_raw("k") == payload
    with pytest.raises(tfd.Error, match=r"a\.tfrecord"):
        reader.get_feature_list("k", "a")
