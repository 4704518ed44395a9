"""Examples with exact kinds, a small dataset whose values follow from a number, and columns as lists."""

import gzip
import io
import tarfile
import zlib

import numpy as np

import tfd
from tests.support import KIND_FIELDS, entry, example, feature, field, frame

COMPRESS = {"": bytes, ".gz": lambda data: gzip.compress(data, 1), ".zlib": zlib.compress}


def typed(kind, values):
    """An encoded Feature that keeps its kind when it has no values."""
    return feature(list(values)) if values else field(KIND_FIELDS[kind], b"")


def encoded_example(features):
    """An Example from encoded Features by name."""
    return field(1, b"".join(entry(name, body) for name, body in features.items()))


def encoded_lists(lists):
    """The feature lists of a SequenceExample, from lists of encoded Features. Append it to an Example."""
    steps = {name: b"".join(field(1, step) for step in lists[name]) for name in lists}
    return field(2, b"".join(entry(name, body) for name, body in steps.items()))


def plain(value):
    """Columns or a sample, as nested lists of Python values."""
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, tfd.Ragged):
        return plain(value.to_list())
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return bytes(value) if isinstance(value, memoryview) else value


def row(n):
    return {
        "key": b"k%d" % n,
        "n": n,
        "point": [n / 2, -n / 4],
        "tokens": list(range(n, n + n % 4)),
        "words": [b"w%d\0" % n] * (n % 3),
    }


def row_spec():
    return {
        "key": tfd.FixedLenFeature([], "string"),
        "n": tfd.FixedLenFeature([], "int64"),
        "point": tfd.FixedLenFeature([2], "float32"),
        "tokens": tfd.VarLenFeature("int64"),
        "words": tfd.VarLenFeature("string"),
    }


def columns_of(samples, names):
    return {name: [sample.get(name) for sample in samples] for name in names}


def row_columns(numbers):
    return columns_of([row(n) for n in numbers], row(0))


def row_record(n):
    """The Example of `row(n)`. It leaves out the lists that are empty."""
    return example({name: value for name, value in row(n).items() if value != []})


def write_file(path, data):
    """Compressed as the suffix says."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(COMPRESS.get(path.suffix, bytes)(data))
    return path


def write_rows(path, numbers):
    return write_file(path, b"".join(frame(row_record(n)) for n in numbers))


def write_samples(path, samples):
    """A tar of dicts that have "__key__"."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for sample in samples:
            for name, data in sample.items():
                if name != "__key__":
                    info = tarfile.TarInfo(f"{sample['__key__']}.{name}")
                    info.size = len(data)
                    archive.addfile(info, io.BytesIO(data))
    return write_file(path, buffer.getvalue())
