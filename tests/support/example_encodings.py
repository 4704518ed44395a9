"""Unusual encodings of Example: chosen ones, malformed ones, and a generator of random legal ones."""

import struct

from tests.support import entry, example, feature, field, varint

NAME = field(1, b"a")
UNKNOWN = b"\x48\x05"  # field 9, a varint
GROUP = b"\x4b\x08\x01\x53\x54\x4c"  # field 9, holding a varint and another group
HALF, TWO = struct.pack("<f", 0.5), struct.pack("<f", 2.0)


def holding(body):
    """An Example whose feature "a" is the encoded Feature `body`."""
    return field(1, entry("a", body))


def raw_entry(body):
    return field(1, field(1, body))


def ints(body):
    return holding(field(3, body))


def floats(body):
    return holding(field(2, body))


LEGAL = {
    "no bytes": b"",
    "no features": field(1, b""),
    "extreme ints": example(a=[0, -1, 2**32 - 1, 2**63 - 1, -(2**63)]),
    "extreme floats": example(a=[float("inf"), float("nan"), -0.0, 1e-45]),
    "empty bytes value": example(a=[b"", b"x"]),
    "empty int list": ints(b""),
    "empty float list": floats(b""),
    "empty bytes list": holding(field(1, b"")),
    "no kind": holding(b""),
    "names that are prefixes": example({"ab": 1, "a": 2, "": 3, "abc": 4, "é": 5}),
    "unpacked ints": ints(b"\x08\x01\x08\x02"),
    "unpacked floats": floats(b"\x0d" + HALF + b"\x0d" + TWO),
    "empty packed run": ints(field(1, b"")),
    "empty packed run, then values": ints(field(1, b"") + field(1, b"\x07")),
    "padded varint": ints(field(1, b"\x81\x80\x80\x00")),
    "surplus bits in a tenth byte": ints(field(1, b"\xff" * 9 + b"\x7f")),
    "several packed runs": ints(field(1, b"\x01\x02") + field(1, b"\x03")),
    "several packed float runs": floats(field(1, HALF) + field(1, TWO + HALF)),
    "packed then unpacked": ints(field(1, b"\x01\x02") + b"\x08\x03"),
    "unpacked then packed": ints(b"\x08\x03" + field(1, b"\x01\x02")),
    "value before key": raw_entry(field(2, feature(1)) + NAME),
    "entry without key": raw_entry(field(2, feature(1))),
    "entry without value": raw_entry(NAME),
    "empty entry": raw_entry(b""),
    "key twice": raw_entry(field(1, b"b") + field(2, feature(1)) + NAME),
    "value twice": raw_entry(NAME + field(2, feature(1)) + field(2, feature(2))),
    "value twice, other kind": raw_entry(NAME + field(2, feature(1)) + field(2, feature(b"x"))),
    "value twice, second empty": raw_entry(NAME + field(2, feature(1)) + field(2, b"")),
    "map key repeated": field(1, entry("a", feature(1)) + entry("a", feature(2))),
    "examples joined": example(a=1, b=2) + example(a=[3, 4], c=5),
    "last entry has no kind": example(a=1) + holding(b""),
    "same kind twice": holding(feature([1, 2]) + feature(3)),
    "same kind twice, first empty": holding(field(1, b"") + feature(b"x")),
    "kind switches": holding(feature(1) + feature(0.5)),
    "kind switches back": holding(feature(1) + feature(0.5) + feature(2)),
    "kind switches to an empty list": holding(feature(1) + field(2, b"")),
    "unknown field in Example": UNKNOWN + example(a=1) + field(7, b"xyz"),
    "other wire types for features": b"\x08\x01\x0d1234\x0912345678" + example(a=1),
    "group in Example": GROUP + example(a=1),
    "group hides features": example(a=1) + b"\x4b" + example(a=2) + b"\x4c",
    "unknown field in Features": field(1, UNKNOWN + entry("a", feature(1)) + GROUP),
    "unknown field in a map entry": raw_entry(NAME + UNKNOWN + field(2, feature(1))),
    "unknown field in a repeated entry": example(a=2) + raw_entry(NAME + field(2, feature(1)) + UNKNOWN),
    "unknown field in Feature": holding(UNKNOWN + feature(1) + UNKNOWN),
    "other wire type for a kind": holding(feature(1) + b"\x10\x01"),
    "unknown field in a numeric list": ints(UNKNOWN + field(1, b"\x01") + UNKNOWN + b"\x08\x02"),
    "other wire type in a numeric list": ints(b"\x0d" + HALF + b"\x08\x02"),
    "unknown field in BytesList": holding(field(1, UNKNOWN + field(1, b"x") + b"\x08\x01")),
    "padded tag": b"\x8a\x00" + example(a=1)[1:],
    "padded length": b"\x0a" + bytes([example(a=1)[1] | 0x80, 0]) + example(a=1)[2:],
    "a SequenceExample": example(a=1) + field(2, entry("a", field(1, feature(2)))),
}

MALFORMED = {
    "key not UTF-8": raw_entry(field(1, b"\xff") + field(2, feature(1))),
    "garbage in a feature": example(a=1) + field(1, entry("b", b"\xff\xff")),
    "tag 0": example(a=1) + b"\x00\x00",
    "packed floats cut": floats(field(1, HALF + b"\x00")),
    "single float cut": floats(b"\x0d\x00\x00"),
    "varint of 11 bytes": ints(field(1, b"\x80" * 10 + b"\x01")),
    "varint cut": ints(field(1, b"\x80")),
    "length past the end": example(a=1)[:-1],
    "length past the parent": holding(b"\x1a\x04\x0a\x01") + UNKNOWN,
    "length near 2**64": b"\x0a" + varint(-2) + b"xx",
    "wire type 6": b"\x0e",
    "group never closed": b"\x4b\x08\x01",
    "group never opened": b"\x4c",
    "group closed by another": b"\x4b\x54",
    "groups nested without end": b"\x4b" * 200_000,
}


class RandomEncoder:
    """Legal encodings that no ordinary writer makes: repeats, any order, padding, unknown fields."""

    NAMES = ("a", "ab", "b", "", "é", "n" * 130)

    def __init__(self, rng):
        self.rng = rng

    def some(self, make, most=3):
        return [make() for _ in range(self.rng.randint(0, most))]

    def varint(self, number):
        out = varint(number)
        if len(out) < 4 and self.rng.random() < 0.1:
            return out[:-1] + bytes([out[-1] | 0x80]) + self.rng.choice([b"\x00", b"\x80\x00"])
        return out

    def field(self, number, body):
        return self.varint(number << 3 | 2) + self.varint(len(body)) + body

    def unknown(self):
        tag = self.rng.choice([4, 15, 16, 2**29 - 1]) << 3
        return self.rng.choice(
            [
                self.varint(tag) + self.int64(),
                self.varint(tag | 1) + self.rng.randbytes(8),
                self.varint(tag | 5) + self.rng.randbytes(4),
                self.field(tag >> 3, self.rng.randbytes(5)),
                varint(tag | 3) + GROUP + varint(tag | 4),
                b"\x09" + self.rng.randbytes(8),  # field 1, with a wire type that it never has
            ]
        )

    def message(self, parts):
        if self.rng.random() < 0.2:
            parts.insert(self.rng.randint(0, len(parts)), self.unknown())
        return b"".join(parts)

    def int64(self):
        return self.varint(self.rng.getrandbits(self.rng.choice([1, 7, 8, 32, 63, 64])))

    def float32(self):
        return struct.pack("<f", self.rng.uniform(-1e6, 1e6))

    def run(self, tag, value):
        if self.rng.random() < 0.4:
            return self.varint(tag) + value()
        return self.field(1, b"".join(self.some(value, 5)))

    def kind(self):
        number, make = self.rng.choice(
            [
                (1, lambda: self.field(1, self.rng.randbytes(self.rng.choice([0, 1, 9, 200])))),
                (2, lambda: self.run(0x0D, self.float32)),
                (3, lambda: self.run(0x08, self.int64)),
            ]
        )
        return self.field(number, self.message(self.some(make)))

    def feature(self):
        return self.message(self.some(self.kind))

    def feature_list(self):
        return self.message(self.some(lambda: self.field(1, self.feature())))

    def entry(self, value):
        counts = [1, 1, 1, 1, 0, 2]
        names = self.rng.choices(self.NAMES, k=self.rng.choice(counts))
        parts = [self.field(1, name.encode()) for name in names]
        parts += [self.field(2, value()) for _ in range(self.rng.choice(counts))]
        self.rng.shuffle(parts)
        return self.field(1, b"".join(parts))

    def mapping(self, number, value):
        return self.field(number, self.message(self.some(lambda: self.entry(value), 4)))

    def example(self):
        return self.message(self.some(lambda: self.mapping(1, self.feature)))

    def sequence_example(self):
        parts = [self.example(), *self.some(lambda: self.mapping(2, self.feature_list), 2)]
        self.rng.shuffle(parts)
        return b"".join(parts)
