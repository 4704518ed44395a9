"""Threads guess where the records of their blocks start. No guess, right or wrong, may change the result."""

import os
import random

import pytest

from tests.support import frame
from tfd import _core
from tfd._formats.tfrecord import frame_ahead, read_chunks
from tfd._storage.local import local
from tfd._storage.window import BLOCK_BYTES, FileStream, Window


def outcome(path, threads, verify=True, opened=lambda: None):
    """Each record with its offset, and each damaged place, in order."""
    events = []
    with frame_ahead(Window(FileStream(local(path).open())), threads, verify) as window:
        opened()
        for data, spans, offset in read_chunks(window, events.append, verify):
            events += [(offset + start, bytes(data[start : start + size])) for start, size in spans.tolist()]
    return events


def payload(rng, scale):
    kind, size = rng.randrange(4), scale * rng.choice([0, 5, 200, 3000])
    if kind == 0:  # A whole file in a record: the first header in a block is then often not the file's own.
        return b"".join(frame(rng.randbytes(rng.randrange(40 * scale))) for _ in range(size // scale // 30))
    return bytes(size) if kind == 1 else rng.randbytes(size)


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize(
    ("block", "scale"), [(97, 1), (1024, 1), (5000, 1), (700_000, 100)]
)  # Read in steps.
def test_threads_find_what_one_reader_finds(tmp_path, monkeypatch, block, scale, verify):
    monkeypatch.setattr("tfd._storage.window.BLOCK_BYTES", block)
    rng, path = random.Random(block), tmp_path / "a.tfrecord"
    for flips in [0, 1, 1, 2, 5] * 4:
        payloads = [payload(rng, scale) for _ in range(40)]
        data = bytearray(b"".join(map(frame, payloads)))
        for at in rng.sample(range(len(data)), flips):
            data[at] ^= 1 << rng.randrange(8)
        path.write_bytes(data[: len(data) - rng.choice([0, flips, 40 * flips])])
        expected = outcome(path, 0, verify)
        assert flips or [content for _, content in expected] == payloads
        assert outcome(path, rng.choice([1, 3]), verify) == expected


def test_the_threads_do_the_checking(tmp_path, monkeypatch):
    payloads = [random.Random(number).randbytes(100_000) for number in range(100)]
    (tmp_path / "a").write_bytes(b"".join(map(frame, payloads)))
    split_frames, counts = _core.split_frames, []

    def counting(data, verify):
        found = split_frames(data, verify)
        counts.append(len(found[0]))
        return found

    monkeypatch.setattr(_core, "split_frames", counting)
    assert [content for _, content in outcome(tmp_path / "a", 2)] == payloads
    assert sum(counts) == 100 * 100_016 // BLOCK_BYTES  # Only those that lie in two blocks.


def test_a_file_that_is_cut_after_it_was_opened(tmp_path):
    path = tmp_path / "a"
    path.write_bytes(frame(bytes(984)) * 1000)
    *records, damage = outcome(path, 2, opened=lambda: os.truncate(path, 700_500))
    assert (len(records), damage.offset, damage.size) == (700, 700_000, 300_000)


def test_a_read_error_is_left_to_the_ordinary_read(tmp_path):
    folder = os.open(tmp_path, os.O_RDONLY)
    assert _core.read_frames(folder, 0, memoryview(bytearray(100)), True) == (0, None)
    os.close(folder)
