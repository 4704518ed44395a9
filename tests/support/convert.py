"""Archives made by tarfile, and records read by protobuf, for the tests of conversion and of the command."""

import bz2
import gzip
import io
import lzma
import tarfile
from typing import NamedTuple

from tests import support
from tfd.pb2 import Example

PACKERS = {"tar": bytes, "tar.gz": gzip.compress, "tar.bz2": bz2.compress, "tar.xz": lzma.compress}


class Link(NamedTuple):
    target: str
    type: bytes = tarfile.LNKTYPE


def tar_bytes(members):
    """`members` is a dict, or a list of pairs, from a name to bytes, a `Link`, or None for a directory."""
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:
        for name, content in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            if isinstance(content, bytes):
                info.size = len(content)
            elif content is None:
                info.type = tarfile.DIRTYPE
            else:
                info.linkname, info.type = content
            archive.addfile(info, io.BytesIO(content) if info.size else None)
    return out.getvalue()


def write_tar(path, members):
    """Compressed as its name says."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(PACKERS.get(path.name.partition(".")[2], bytes)(tar_bytes(members)))
    return path


def records(path):
    """Each record of a TFRecord file as {feature: its one value}."""
    found = []
    for payload in support.unframe(path.read_bytes()):
        features = Example.FromString(payload).features.feature
        assert all(len(feature.bytes_list.value) == 1 for feature in features.values())
        found.append({name: feature.bytes_list.value[0] for name, feature in features.items()})
    return found
