"""Mutated Examples, and what protobuf makes of them."""

from tfd.pb2 import Example, SequenceExample


def unpack(feature):
    kind = feature.WhichOneof("kind")
    return (kind.removesuffix("_list"), list(getattr(feature, kind).value)) if kind else (None, [])


def reference(payload):
    return {name: unpack(f) for name, f in Example.FromString(payload).features.feature.items()}


def reference_lists(payload):
    lists = SequenceExample.FromString(payload).feature_lists.feature_list
    return {name: [unpack(f) for f in steps.feature] for name, steps in lists.items()}


def mutate(rng, payload):
    data = bytearray(payload)
    for _ in range(rng.randint(1, 3)):
        at = rng.randint(0, len(data))
        data[at : at + rng.choice([0, 1, 1, 1, 4])] = rng.randbytes(rng.choice([0, 1, 1, 1]))
    return bytes(data)
