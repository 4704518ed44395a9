"""Small, valid inputs for the fuzzer to start from."""

import functools
import io
import struct
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import soundfile
from PIL import Image

import tfd
from tests.support.video import video
from tfd.wds import tenbin as ten


def _examples(folder):
    with tfd.TFRecordWriter(folder / "a.tfrecord") as writer:
        writer.write({"key": "ant", "a": [1, 1], "b": [0.5, 2.0], "c": [b"x", b"yy"]})
        writer.write({"key": "bee", "a": [7**n for n in range(12)] * 4})
        writer.write({"key": 7, "a": [-1, 300]})
        writer.write({"key": 1.5}, feature_lists={"a": [[0, 1], [0]], "b": [[1.0], []]})
    return list(tfd.read_records(folder / "a.tfrecord"))


def _archive(format, pax=None, content=b"content"):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=format, pax_headers={"comment": "x"}) as archive:
        for name, kind in (
            ("d/a.seg.png", b"0"),
            ("d/" * 52 + "É.TXT", b"0"),
            ("d/b.png", b"2"),
            ("c.x", b"1"),
        ):
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, {b"1": "d/a.seg.png", b"2": "a.seg.png"}.get(kind, "")
            member.size, member.pax_headers = len(content) * (kind == b"0"), pax or {}
            archive.addfile(member, io.BytesIO(content))
        return file.getvalue() + bytes(1024)


def _archives():
    yield from map(_archive, (tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT))
    yield _archive(tarfile.PAX_FORMAT, {"GNU.sparse.size": "99", "GNU.sparse.map": "0,3,50,4"})
    newer = {"GNU.sparse.major": "1", "GNU.sparse.realsize": "99", "GNU.sparse.name": "s.x"}
    yield _archive(tarfile.PAX_FORMAT, newer, b"1\n5\n2\n".ljust(512, b"\0") + b"ab")
    older = bytearray(_archive(tarfile.GNU_FORMAT))
    older[156], older[386:410], older[483:495] = ord("S"), b"%011o\0%011o\0" % (4, 7), b"%011o\0" % 99
    yield bytes(older)


def _unsummed(archive):
    data = bytearray(archive)
    for at in range(0, len(data), 512):
        if data[at + 257 : at + 262] == b"ustar":
            data[at + 148] = ord("!")
    return bytes(data)


def _saved(save, value):
    save(file := io.BytesIO(), value)
    return file.getvalue()


def _recording(format):
    return _saved(functools.partial(soundfile.write, samplerate=8000, format=format), np.sin(range(200)) / 2)


@functools.cache
def seeds():
    """{target: inputs}."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        examples = _examples(folder)
        (folder / "a.tar").write_bytes(_archive(tarfile.GNU_FORMAT))
        indexes = [
            Path(tfd.Dataset(folder / name).index_file).read_bytes() for name in ("a.tfrecord", "a.tar")
        ]
        frames = (folder / "a.tfrecord").read_bytes()
    jpeg = _saved(lambda file, image: image.save(file, "JPEG"), Image.radial_gradient("L").resize((24, 40)))
    png = _saved(lambda file, image: image.save(file, "PNG"), Image.radial_gradient("L").resize((6, 4)))
    recordings = [_recording(format) for format in ("WAV", "FLAC", "OGG", "MP3")]
    videos = [video(12, size=(16, 16), kind=kind) for kind in ("mp4", "matroska")]
    return {
        "framing": [frames, b"".join(struct.pack("<QI", len(e), 0) + e + bytes(4) for e in examples)],
        "example": examples,
        "tar": [_unsummed(archive) for archive in _archives()],
        "index": [index[: struct.unpack_from("<Q", index, 24)[0]] for index in indexes],
        "tensor": [
            *map(tfd.io.serialize_tensor, (np.eye(2, dtype="f2"), [[b"a"], [b""]], True)),
            bytes.fromhex("080712041202080222050102616263"),  # Strings in tensor_content.
            bytes.fromhex("08031204120208053a020102"),  # Two values for a shape of five.
        ],
        "stored_array": [
            tfd.io.serialize_tensor(np.ones(shape, "f2")) for shape in ((), (0,), (2, 2), (2, 70))
        ],
        "npy": [_saved(np.save, np.eye(2, dtype="f2"))],
        "jpeg": [jpeg],
        "png": [png, png[:29] + bytes(4) + png[33:]],  # The second's header gets its checksum mended.
        "audio": recordings,
        "video": videos,
        "headers": [png, recordings[0], videos[0]],
        "memory_file": [struct.pack("<" + "Bqb" * 4, 0, 3, 5, 2, -4, 9, 1, -99, 1, 1, 2**63 - 1, -1)],
        "pieces": examples,
        "ranges": [bytes([1, 3, 0, 8, 6, 2, 7, 2])],
        "hadoop": [struct.pack(">II", 5, len(chunk)) + chunk for chunk in (b"\x05\x10hello", b"\x50hello")],
        "packing": [bytes([15, 3, 0, 16, 40, 7, 9, 1])],
        "ten": [ten.encode_buffer([np.arange(6, dtype="u1").reshape(2, 3), np.ones(2, "f4")])],
    }
