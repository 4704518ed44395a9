"""Small files, cut at every byte and with every byte flipped: each read is right or a `tfd.Error`."""

import os
from pathlib import Path

import pytest

import tfd
from tests.support import flip, frame, keyed, offsets, unframe, value_of
from tests.support.tar import END, content, members, parsed, record, sample, store

pytestmark = pytest.mark.filterwarnings("ignore::tfd.DataWarning")

KEYS = ["a", "b"]
RECORDS = list(map(keyed, KEYS))
FRAMES = b"".join(map(frame, RECORDS))
TAR = members("a.x", "b.x") + END
TAR_PAYLOAD = {start + i for start in (512, 1536) for i in range(len(content("a.x")))}


@pytest.fixture(autouse=True)
def no_sync(monkeypatch):
    """Thousands of indexes are built, and none has to survive a power cut."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def each_byte(path, harm):
    """Harms the file in place at one offset after another. A plain tar's payloads have no checksum."""
    for at in reversed(range(path.stat().st_size)):
        if harm == "cut":
            os.truncate(path, at)
            yield at
        elif path.suffix != ".tar" or at not in TAR_PAYLOAD:
            flip(path, at)
            yield at
            flip(path, at)


def outcome(call, *arguments, **options):
    try:
        return call(*arguments, **options)
    except tfd.Error:
        return tfd.Error


@pytest.mark.parametrize("harm", ["cut", "flip"])
@pytest.mark.parametrize("name", ["d.tfrecord", "d.tfrecord.gz"])
def test_tfrecord_without_an_index(tmp_path, name, harm):
    path, index, output = store(tmp_path / name, FRAMES), tmp_path / "index", tmp_path / "out"
    plain = path.suffix != ".gz"
    boundaries = offsets(RECORDS) if plain else [0]

    def by_position():
        index.unlink(missing_ok=True)
        with tfd.Dataset(path, index_file=index) as dataset:
            return [dataset.raw(i) for i in range(len(dataset))]

    for at in each_byte(path, harm):
        expected = tfd.Error
        if harm == "cut" and at in boundaries:
            expected = RECORDS[: boundaries.index(at)]
        elif harm == "flip" and not plain and 4 <= at < 10:  # gzip's time, level and system
            expected = RECORDS
        seen = []
        assert outcome(lambda: seen.extend(tfd.read_records(path)) or seen) == expected, at  # noqa: B023
        assert seen == RECORDS[: len(seen)], at
        assert outcome(by_position) == expected, at
        assert tfd.verify(path).ok == (expected is not tfd.Error), at
        output.unlink(missing_ok=True)
        tfd.repair(path, output)
        saved = unframe(output.read_bytes())
        assert saved in ([], RECORDS[:1], RECORDS[1:], RECORDS), at
        if plain:
            assert saved == [r for r in RECORDS if frame(r) in path.read_bytes()], at


@pytest.mark.parametrize("harm", ["cut", "flip"])
@pytest.mark.parametrize("name", ["d.tfrecord", "d.tfrecord.gz", "d.tar", "d.tar.gz"])
def test_data_under_its_index(tmp_path, name, harm, io):
    tar = ".tar" in name
    path = store(tmp_path / name, TAR if tar else FRAMES)
    kind = tfd.TarRandomAccess if tar else tfd.TFRecordRandomAccess
    reader, refused = kind(path, io=io), 0
    for at in each_byte(path, harm):
        for key in KEYS:
            found = outcome(reader.get_feature, key, "x" if tar else "value")
            assert found in (tfd.Error, content(f"{key}.x") if tar else value_of(key)), at
            if found is tfd.Error:
                refused += 1
        if at % (16 if name == "d.tar" else 1) == 0:  # So that no open reader's state decides the answer.
            reader.close()
            reader = kind(path, check_fresh=False, build="never", io=io)
    assert refused


@pytest.mark.parametrize("harm", ["cut", "flip"])
@pytest.mark.parametrize("name", ["d.tar", "d.tar.gz"])
def test_tar_without_an_index(tmp_path, name, harm):
    path, index = store(tmp_path / name, TAR), tmp_path / "index"
    entries = [(f"{key}.x".encode(), "file", None, content(f"{key}.x")) for key in KEYS]
    samples = [sample(key, "x") for key in KEYS]

    def by_position():
        index.unlink(missing_ok=True)
        with tfd.Dataset(path, index_file=index) as dataset:
            return [dataset[i] for i in range(len(dataset))]

    for at in each_byte(path, harm):
        count = at // 1024 if harm == "cut" and at in (0, 1024) else 2
        assert outcome(parsed, path) in (tfd.Error, entries[:count]), at
        if name == "d.tar.gz" or at % 32 == 0:  # Building an index, with that parser, is the slow part.
            assert outcome(by_position) in (tfd.Error, samples[:count]), at


@pytest.mark.parametrize("harm", ["cut", "flip"])
@pytest.mark.parametrize("name", ["d.tfrecord", "d.tar"])
def test_an_index(tmp_path, name, harm):
    tar = name == "d.tar"
    path = store(tmp_path / name, TAR if tar else FRAMES)
    kind = tfd.TarRandomAccess if tar else tfd.TFRecordRandomAccess
    expected = [record(key, "x") for key in KEYS] if tar else RECORDS
    with kind(path) as reader:
        index = Path(reader.index_file)

    def everything():
        with kind(path, build="never") as reader:
            read = reader.get_record if tar else reader.get_raw
            return list(reader), [read(key) for key in KEYS], read("absent")

    assert everything() == (KEYS, expected, None)
    for at in each_byte(index, harm):
        assert outcome(everything) in (tfd.Error, (KEYS, expected, None)), at
