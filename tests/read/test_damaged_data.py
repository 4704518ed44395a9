"""Damaged and cut shards: an error that says where, or, on request, everything that is left."""

import os
import pickle
import signal
import struct

import pytest

import tfd
from tests.support import (
    cut,
    example,
    flip,
    frame,
    keyed,
    masked_crc,
    offsets,
    run_python,
    value_of,
    write_keyed,
    write_records,
    write_shards,
)
from tfd import TFRecordRandomAccess

RECORDS = [keyed(key) for key in "abc"]
_, SECOND, THIRD, END = offsets(RECORDS)


def in_order(inputs, **options):
    records = tfd.read_records(inputs, **options)
    return list(records), records.skipped


def by_position(inputs, **options):
    dataset = tfd.Dataset(inputs, **options)
    return [dataset.raw(i) for i in range(len(dataset))], dataset.skipped


def by_key(inputs, **options):
    reader = TFRecordRandomAccess(inputs, **options)
    return [reader.get_raw(key) for key in reader], reader.skipped


@pytest.fixture(params=[in_order, by_position, by_key])
def read(request):
    return request.param


@pytest.fixture
def path(tmp_path):
    return write_records(tmp_path / "a.tfrecord", RECORDS)


def skipping(read, inputs):
    with pytest.warns(tfd.DataWarning):
        records, skipped = read(inputs, on_corrupt="skip")
    assert skipped
    return records, skipped.records, skipped.bytes


def test_nothing_is_skipped_in_good_data(read, path, recwarn):
    records, skipped = read(path, on_corrupt="skip")
    assert (records, bool(skipped), skipped.records, skipped.bytes) == (RECORDS, False, 0, 0)
    assert not recwarn.list


def test_any_changed_byte_is_found(read, tmp_path):
    for at in range(SECOND, THIRD):
        path = write_records(tmp_path / f"{at}.tfrecord", RECORDS)
        flip(path, at)
        with pytest.raises(tfd.CorruptDataError, match=path.name) as caught:
            read(path)
        assert (caught.value.path, caught.value.offset) == (str(path), SECOND)
        assert str(SECOND) in str(caught.value)
        assert skipping(read, path) == ([RECORDS[0], RECORDS[2]], 1, THIRD - SECOND)


def test_the_error_survives_pickling(path):
    flip(path, THIRD - 6)
    with pytest.raises(tfd.CorruptDataError) as caught:
        in_order(path)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.path, copy.offset) == (str(caught.value), str(path), SECOND)


def test_records_before_the_damage_come_first(path):
    flip(path, THIRD - 6)
    records = tfd.read_records(path)
    assert next(records) == RECORDS[0]
    with pytest.raises(tfd.CorruptDataError):
        next(records)


def test_a_cut_at_any_byte_is_truncation(read, tmp_path):
    for size in [*range(THIRD + 1, END), 12, 20]:
        path = write_records(tmp_path / f"{size}.tfrecord", RECORDS)
        os.truncate(path, size)
        start, whole = (THIRD, RECORDS[:2]) if size > THIRD else (0, [])
        with pytest.raises(tfd.CorruptDataError, match=r"(?s)truncated.*tfd repair") as caught:
            read(path)
        assert caught.value.offset == start
        assert skipping(read, path) == (whole, 1, size - start)


def test_a_cut_inside_the_first_header(read, path):
    os.truncate(path, 7)
    with pytest.raises(tfd.CorruptDataError, match="truncated"):
        read(path)


def test_a_cut_after_indexing_is_not_a_shorter_dataset(read, path):
    read(path)
    cut(path, 20)
    with pytest.raises(tfd.CorruptDataError, match="truncated"):
        read(path)


@pytest.mark.parametrize("length", [2**31, 2**40, 2**63, 2**64 - 16, 2**64 - 1])
def test_a_huge_length_with_a_right_crc(read, path, length):
    header = struct.pack("<Q", length)
    path.write_bytes(frame(RECORDS[0]) + header + struct.pack("<I", masked_crc(header)) + frame(RECORDS[2]))
    with pytest.raises(tfd.CorruptDataError) as caught:
        read(path)
    assert caught.value.offset == SECOND
    assert skipping(read, path)[0][0] == RECORDS[0]


@pytest.mark.parametrize("record", [0, 1, 3])
def test_skip_finds_the_record_after_a_bad_length(read, tmp_path, record):
    paths, keys = write_shards(tmp_path, 2)
    size = len(frame(keyed(keys[0])))
    flip(paths[0], record * size + 1)
    del keys[record]
    assert skipping(read, tmp_path) == (list(map(keyed, keys)), 1, size)


@pytest.mark.parametrize("junk", [bytes(5), bytes(12), bytes(3_000_000), b"\xff" * 100], ids=len)
def test_skip_passes_junk_between_and_after_records(read, path, junk):
    path.write_bytes(frame(RECORDS[0]) + junk + frame(RECORDS[1]) + frame(RECORDS[2]) + junk)
    assert skipping(read, path) == (RECORDS, 2, 2 * len(junk))


def test_skip_does_not_take_a_record_inside_a_damaged_payload(read, path):
    outer = example(key="b", file=frame(keyed("inner")), tail="xxxx")
    write_records(path, [RECORDS[0], outer, RECORDS[2]])
    flip(path, SECOND + 12 + len(outer) - 1)
    assert skipping(read, path)[0] == [RECORDS[0], RECORDS[2]]


@pytest.mark.parametrize("read", [by_position, by_key])
def test_an_index_built_by_skipping_still_reports_the_loss(read, path):
    flip(path, THIRD - 6)
    assert skipping(read, path) == skipping(read, path)
    with pytest.raises(tfd.CorruptDataError):
        read(path)


def test_the_loss_is_kept_through_a_partial_rebuild(path, tmp_path):
    flip(path, THIRD - 6)
    write_keyed(tmp_path / "b.tfrecord", "d")
    skipping(by_key, tmp_path)
    write_keyed(tmp_path / "b.tfrecord", "de")
    with pytest.raises(tfd.CorruptDataError):
        by_key(tmp_path)
    assert skipping(by_key, tmp_path) == (list(map(keyed, "acde")), 1, THIRD - SECOND)


@pytest.mark.parametrize("on_corrupt", ["raise", "skip"])
def test_asking_for_a_damaged_record_always_raises(path, io, on_corrupt):
    reader = TFRecordRandomAccess(path, io=io, on_corrupt=on_corrupt)
    dataset = tfd.Dataset(path, io=io, on_corrupt=on_corrupt)
    reads = [lambda: reader["b"], lambda: reader.get_feature("b", "key"), lambda: dataset.raw(1)]
    for at in range(SECOND, THIRD):
        flip(path, at)
        for read in reads:
            in_payload = SECOND + 12 <= at < THIRD - 4
            with pytest.raises(
                tfd.CorruptDataError if in_payload else (tfd.CorruptDataError, tfd.StaleIndexError)
            ):
                read()
        assert [reader.get_raw("a"), dataset.raw(2)] == [RECORDS[0], RECORDS[2]]
        flip(path, at)
    assert reader.get_raw("b") == RECORDS[1]


def test_verify_false_skips_the_payload_crc(path, io):
    reader = TFRecordRandomAccess(path, io=io, verify=False)
    flip(path, THIRD - 5, 0x01)
    assert reader.get_feature("b", "value") == value_of("c")


def test_a_deleted_shard_is_an_os_error(tmp_path, io):
    paths, keys = write_shards(tmp_path)
    reader = TFRecordRandomAccess(tmp_path, io=io)
    reader.close()
    paths[1].unlink()
    with pytest.raises(FileNotFoundError, match=paths[1].name):
        reader.get_raw(keys[4])


SHRINK = """
    import faulthandler, os, sys, tfd
    folder, io, handler = sys.argv[1:]
    for verify in (True, False):
        path = f"{folder}/{verify}.tfrecord"
        reader = tfd.TFRecordRandomAccess(path, io=io, verify=verify)
        dataset = tfd.Dataset(path, io=io, verify=verify)
        assert reader.get_raw(9) == dataset.raw(9)
        if handler == "faulthandler":
            faulthandler.enable()
        os.truncate(path, 30_000)
        for i in (9, 1, 5, 9):
            for read in (reader.get_raw, lambda i: reader.get_feature(i, "blob"), dataset.raw):
                try:
                    read(i)
                except (tfd.CorruptDataError, tfd.StaleIndexError) as error:
                    assert path in str(error), error
                else:
                    sys.exit(f"record {i} was read with verify={verify}")
"""


@pytest.mark.parametrize("handler", ["none", "faulthandler"])
def test_a_shard_that_shrinks_under_a_reader(tmp_path, io, handler):
    for verify in (True, False):
        write_records(
            tmp_path / f"{verify}.tfrecord", [example(key=i, blob=b"x" * 20_000) for i in range(10)]
        )
    run_python(SHRINK, tmp_path, io, handler)


def test_an_index_that_shrinks_under_a_reader(tmp_path):
    write_keyed(tmp_path / "a.tfrecord", range(5000))
    code = """
        import os, sys, tfd
        reader = tfd.TFRecordRandomAccess(sys.argv[1])
        assert all(key in reader for key in range(5000))
        os.truncate(reader.index_file, 100)
        for key in range(5000):
            try:
                assert reader.get_feature(key, "key") == key
            except tfd.StaleIndexError:
                pass
    """
    run_python(code, tmp_path)


def test_a_bus_error_in_someone_elses_mapping_still_kills(path, tmp_path):
    (tmp_path / "other").write_bytes(bytes(100_000))
    code = """
        import mmap, os, resource, sys, tfd
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        reader = tfd.TFRecordRandomAccess(sys.argv[1], io="mmap")
        reader.get_raw("a")
        other = mmap.mmap(os.open(sys.argv[2], os.O_RDWR), 0)
        os.truncate(sys.argv[2], 0)
        other[90_000]
    """
    assert run_python(code, path, tmp_path / "other", check=False, timeout=30).returncode == -signal.SIGBUS
