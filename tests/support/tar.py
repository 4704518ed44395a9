"""Tar archives made block by block or by `tarfile`, and what they should read as. Shares no code with tfd."""

import gzip
import io
import tarfile
from pathlib import Path

import tfd
from tfd._formats import TAR
from tfd._formats.sniff import open_window
from tfd._formats.tar.listing import SPARSE, decode_name
from tfd._formats.tar.walk import Walk, read_content
from tfd._storage.local import local

END = bytes(1024)
KINDS = ("file", "file", "hardlink", "symlink", "directory", "other")  # By the kernel's `EntryKind`.
USTAR, GNU, V7 = b"ustar\x0000", b"ustar  \0", b""


def encoded(text):
    return text if isinstance(text, bytes) else text.encode("utf-8", "surrogateescape")


# Blocks


def header(name, size=0, type=b"0", link="", magic=USTAR, tail=b"", signed=False):
    """One header. `size` is a number or the field's own bytes; `tail` goes where the ustar prefix does."""
    block = bytearray(512)
    size = size if isinstance(size, bytes) else b"%011o" % size
    numbers = b"0000644\0" + b"0000000\0" * 2
    fields = {0: encoded(name), 100: numbers, 124: size, 136: b"0" * 11, 148: b" " * 8, 156: type}
    for at, value in {**fields, 157: encoded(link), 257: magic, 345: tail}.items():
        block[at : at + len(value)] = value
    block[148:156] = b"%06o\0 " % sum(byte - 256 if signed and byte > 127 else byte for byte in block)
    return bytes(block)


def base256(number):
    return b"\x80" + number.to_bytes(11, "big")


def padded(data):
    return data + bytes(-len(data) % 512)


def member(name, data=b"", **options):
    return header(name, len(data), **options) + padded(data)


def hardlink(name, target):
    return header(name, type=b"1", link=target)


def symlink(name, target):
    return header(name, type=b"2", link=target)


def long_name(name):
    return member("././@LongLink", encoded(name) + b"\0", type=b"L", magic=GNU)


def pax(records, type=b"x"):
    """An extended header from a dict, or from a list of pairs if a keyword repeats."""
    text = b""
    for keyword, value in records.items() if isinstance(records, dict) else records:
        body = b" %s=%s\n" % (encoded(keyword), encoded(value if isinstance(value, bytes) else str(value)))
        text += b"%d%s" % (len(body) + len(str(len(body) + len(str(len(body))))), body)
    return member("PaxHeader", text, type=type)


SPARSE_FORMATS = ["gnu", "0.0", "0.1", "1.0"]


def sparse(format, name, size, runs):
    """A sparse member of `size` bytes that stores only `runs`, a list of (offset, bytes)."""
    stored = b"".join(data for _, data in runs)
    pairs = [(offset, len(data)) for offset, data in runs]
    numbers = [str(number) for pair in pairs for number in pair]
    if format == "gnu":
        slots = [b"%011o\0%011o\0" % pair for pair in pairs]
        more = [slots[at : at + 21] for at in range(4, len(slots), 21)]
        tail = bytes(41) + b"".join(slots[:4]).ljust(96, b"\0") + bytes([bool(more)]) + base256(size)
        blocks = (padded(b"".join(s).ljust(504, b"\0") + bytes([s is not more[-1]])) for s in more)
        return header(name, len(stored), b"S", magic=GNU, tail=tail) + b"".join(blocks) + padded(stored)
    if format == "1.0":
        records = {"major": 1, "minor": 0, "name": name, "realsize": size}.items()
        stored = padded("".join(f"{line}\n" for line in [len(pairs), *numbers]).encode()) + stored
    elif format == "0.1":
        records = {"size": size, "numblocks": len(pairs), "name": name, "map": ",".join(numbers)}.items()
    else:
        records = [("size", size), ("numblocks", len(pairs))]
        records += zip(["offset", "numbytes"] * len(pairs), numbers, strict=True)
    stand_in = name if format == "0.0" else "GNUSparseFile.0/stand-in"
    return pax([(f"GNU.sparse.{keyword}", value) for keyword, value in records]) + member(stand_in, stored)


def expanded(size, runs):
    content = bytearray(size)
    for offset, data in runs:
        content[offset : offset + len(data)] = data
    return bytes(content)


# Archives


def content(name, size=0):
    """A member's bytes follow from its name, so any answer can be checked. They hold no zero."""
    text = b"content of " + encoded(name)
    return (text * (size // len(text) + 1))[:size] if size else text


def members(*names, size=0):
    """Regular members, without the end blocks."""
    return b"".join(member(name, content(name, size)) for name in names)


def record(key, *fields, size=0):
    return {field: content(f"{key}.{field}", size) for field in fields}


def sample(key, *fields, size=0):
    return {"__key__": key, **record(key, *fields, size=size)}


def store(path, data):
    """Write an archive's bytes, through gzip if the name says so."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(data, 1, mtime=0) if path.suffix == ".gz" else data)
    return path


def write_tar(path, *names, size=0):
    return store(path, members(*names, size=size) + END)


def write_tars(folder, shards=3, count=4, suffix=".tar", size=0):
    """Shards of samples with a `jpg` and a `cls`; returns their paths and all keys, in order."""
    keys = [[f"k{s:03d}-{r:04d}" for r in range(count)] for s in range(shards)]
    names = [[f"{key}.{field}" for key in shard for field in ("jpg", "cls")] for shard in keys]
    paths = [write_tar(Path(folder) / f"s-{s:03d}{suffix}", *names[s], size=size) for s in range(shards)]
    return paths, [key for shard in keys for key in shard]


# Reading


def parsed(path):
    """(name, kind, link, data) for each member, as tfd's parser gives them."""
    found = []
    with open_window(local(path), TAR) as window:
        for members, text in Walk(window, None, headers_only=False):
            for row in members.tolist():
                *_, at, size, code, _ = row
                name, link, kind = decode_name(text[at : at + size]), "", KINDS[code]
                if code > SPARSE:
                    link = decode_name(text[at + size + 1 : text.index(0, at + size + 1)])
                data = read_content(window, row, None)
                found.append(_described(name, kind, link, data if kind == "file" else None))
    return found


def reference(data):
    """The same from `tarfile`, for an archive's bytes."""
    kinds = {tarfile.LNKTYPE: "hardlink", tarfile.SYMTYPE: "symlink", tarfile.DIRTYPE: "directory"}
    with tarfile.open(fileobj=io.BytesIO(data), encoding="utf-8") as archive:
        return [
            _described(m.name, "file", "", archive.extractfile(m).read())
            if m.isreg()
            else _described(m.name, kinds.get(m.type, "other"), m.linkname, None)
            for m in archive
        ]


def _described(name, kind, link, data):
    name = encoded(name).rstrip(b"/") if kind == "directory" else encoded(name)
    return name, kind, encoded(link) if kind.endswith("link") else None, data


def by_key(inputs, **options):
    """Every sample through TarRandomAccess, in the shape that Dataset gives."""
    with tfd.TarRandomAccess(inputs, **options) as reader:
        return [{"__key__": key, **reader[key]} for key in reader]


def by_position(inputs, **options):
    with tfd.Dataset(inputs, **options) as dataset:
        return [dataset[i] for i in range(len(dataset))]
