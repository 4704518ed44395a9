"""Turns stored data into a `Record`, the form that every subcommand displays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tfd import _core

# ("bytes", "int64", "float" or None when no list is set; the values)
Feature = tuple[str | None, Sequence[Any]]

TAR_KEY = "__key__"

_EMPTY_MESSAGES = (b"", b"\n\0", b"\x12\0", b"\n\0\x12\0", b"\x12\0\n\0")


class Record(NamedTuple):
    features: Mapping[str, Feature]
    feature_lists: Mapping[str, Sequence[Feature]]  # a SequenceExample's: one feature for each step
    opaque: bytes | None = None  # the whole payload, when it is neither kind of Example

    def key(self, feature: str) -> str | None:
        """Return the first value of `feature` as text, if it has one."""
        _, values = self.features.get(feature, (None, ()))
        if not values:
            return None
        first = values[0]
        return first.decode("utf-8", "surrogateescape") if isinstance(first, bytes) else str(first)


def from_payload(payload: bytes) -> Record:
    """Read a TFRecord payload of any type."""
    try:
        record = Record(_core.example_features(payload), _core.example_feature_lists(payload))
    except ValueError:
        return Record({}, {}, payload)
    return record if _is_example(record, payload) else Record({}, {}, payload)


def from_sample(key: str, fields: Mapping[str, Any]) -> Record:
    """Make a record of a tar sample: its key, then a feature for each member."""
    features: dict[str, Feature] = {TAR_KEY: ("bytes", [key.encode("utf-8", "surrogateescape")])}
    for name, content in fields.items():
        while name in features:  # a member named `a.__key__`
            name += "_"
        features[name] = ("bytes", [bytes(content)])
    return Record(features, {})


def _is_example(record: Record, payload: bytes) -> bool:
    """Return whether `payload` is really this Example. Other messages often parse as an empty one."""
    steps = [step for steps in record.feature_lists.values() for step in steps]
    if any(kind for kind, _ in (*record.features.values(), *steps)):
        return True
    names = [*record.features, *record.feature_lists]
    if not names:
        return payload in _EMPTY_MESSAGES
    framing = 8 * (1 + len(names)) + 2 * len(steps)  # tags and lengths, generously
    return all(names) and len(payload) <= framing + sum(len(name.encode(errors="replace")) for name in names)


def as_text(value: bytes) -> str | None:
    """Return the value as text, or None if it is not UTF-8."""
    try:
        return value.decode("utf-8")
    except UnicodeDecodeError:
        return None
