"""Reference encoders that share no code with tfd, and helpers to make and damage files."""

import hashlib
import json
import os
import struct
import subprocess
import sys
import textwrap
from pathlib import Path

import crc32c
import pytest

ROOT = Path(__file__).resolve().parents[2]
SAMPLES = ROOT.parent / "shared" / "samples"
TFD_UTILS = ROOT / ".peers" / "tfd-utils"


# Samples


def load_expected():
    path = SAMPLES / "expected.json"
    return json.loads(path.read_text()) if path.is_file() else {}


def sample_names(where):
    """Parameters for the samples whose expected entry satisfies `where`; one skip if there are no samples."""
    expected = load_expected()
    if not expected:
        return [pytest.param(None, marks=pytest.mark.skip("the sample files are not at ../shared/samples"))]
    return [name for name, entry in expected.items() if where(entry)]


def records_sha256(payloads):
    """The digest that expected.json gives for a TFRecord file."""
    digest = hashlib.sha256()
    for payload in payloads:
        digest.update(struct.pack("<Q", len(payload)) + payload)
    return digest.hexdigest()


# Framing


def masked_crc(data):
    crc = crc32c.crc32c(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def frame(payload):
    length = struct.pack("<Q", len(payload))
    return length + struct.pack("<I", masked_crc(length)) + payload + struct.pack("<I", masked_crc(payload))


def unframe(data):
    """The payloads of a whole, undamaged, plain TFRecord stream."""
    payloads, at = [], 0
    while at < len(data):
        (length,) = struct.unpack_from("<Q", data, at)
        payloads.append(data[at + 12 : at + 12 + length])
        assert data[at : at + 16 + length] == frame(payloads[-1]), f"bad record at {at}"
        at += 16 + length
    return payloads


def offsets(payloads):
    """Where each record starts, then the file's size."""
    starts = [0]
    for payload in payloads:
        starts.append(starts[-1] + 16 + len(payload))
    return starts


# The Example wire format

KIND_FIELDS = {"bytes": 1, "float": 2, "int64": 3}


def varint(number):
    number &= 2**64 - 1
    out = bytearray()
    while number > 0x7F:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*out, number])


def field(number, body):
    """A length-delimited field."""
    return varint(number << 3 | 2) + varint(len(body)) + body


def feature(value):
    """A Feature from a str, bytes, int or float, or a list of one of them. None and [] have no kind."""
    if value is None or value == []:
        return b""
    values = value if isinstance(value, list) else [value]
    if isinstance(values[0], int):
        return field(3, field(1, b"".join(map(varint, values))))
    if isinstance(values[0], float):
        return field(2, field(1, struct.pack(f"<{len(values)}f", *values)))
    return field(1, b"".join(field(1, v.encode() if isinstance(v, str) else v) for v in values))


def entry(name, value):
    """One map entry of Features or FeatureLists, from its encoded value."""
    return field(1, field(1, name.encode()) + field(2, value))


def example(features=None, /, **more):
    """A serialized Example: `example(key="a", label=3)` or `example({"image/width": 2})`."""
    merged = {**(features or {}), **more}
    return field(1, b"".join(entry(name, feature(value)) for name, value in merged.items()))


def keyed(key):
    """An Example whose features follow from its key, so any reader's answer can be checked."""
    return example(key=key, value=value_of(key))


def value_of(key):
    return f"value of {key}".encode()


# Files


def write_records(path, payloads):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join(map(frame, payloads)))
    return path


def write_keyed(path, keys):
    return write_records(path, map(keyed, keys))


def write_shards(folder, shards=3, records=4, name="s-{:03d}.tfrecord"):
    """Shards of `keyed` records; returns their paths and all keys, in order."""
    keys = [[f"k{s:03d}-{r:04d}" for r in range(records)] for s in range(shards)]
    paths = [write_keyed(Path(folder) / name.format(s), keys[s]) for s in range(shards)]
    return paths, [key for shard in keys for key in shard]


def assert_holds(reader, keys):
    """The keyed reader has exactly these `keyed` records."""
    assert len(reader) == len(keys)
    assert [reader.get_raw(key) for key in keys] == [keyed(key) for key in keys]
    assert sorted(reader.get_keys()) == sorted(keys)


def flip(path, offset, mask=0xFF):
    """Change one byte in place; a negative offset counts from the end."""
    with open(path, "r+b") as file:
        file.seek(offset, os.SEEK_END if offset < 0 else os.SEEK_SET)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ mask]))


def cut(path, count):
    """Take `count` bytes off the end, in place."""
    os.truncate(path, os.path.getsize(path) - count)


def logged(caplog, verb):
    """The paths of the log lines "<verb> <path>" since the last call to `caplog.clear()`."""
    return [line[len(verb) + 1 :] for line in caplog.messages if line.startswith(verb + " ")]


# Subprocesses


def _python(code, args, env):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    return command, {**os.environ, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1", **(env or {})}


def run_python(code, *args, env=None, check=True, timeout=120, **options):
    """Run a snippet, with `args` as sys.argv[1:], in a new interpreter. Output is captured as text."""
    command, env = _python(code, args, env)
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=timeout, **options)
    if check:
        assert done.returncode == 0, f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def start_python(code, *args, env=None):
    """As `run_python`, but returns the running process, with pipes on all three streams."""
    command, env = _python(code, args, env)
    pipe = subprocess.PIPE
    return subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, stderr=pipe, text=True)


PNG = b"\x89PNG\r\n\x1a\n\0pixels"


def run_example(name, folder, *args):
    done = subprocess.run(
        [sys.executable, ROOT / "examples" / name, *args],
        cwd=folder,
        env={**os.environ, "TMPDIR": str(folder), "PYTHONPATH": str(ROOT), "PYTHONUTF8": "1"},
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
