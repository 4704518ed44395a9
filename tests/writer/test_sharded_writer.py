import errno
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import tfd
from tests.support import run_python
from tfd import wds
from tfd._storage.locate import locate
from tfd.writer._shard_set import ShardSet, files_in


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def write(prefix, count, start=0, **options):
    with tfd.ShardedWriter(prefix, **options) as writer:
        writer.write_batch({"key": [f"k{n}" for n in range(start, start + count)]})
    return writer.paths


@pytest.mark.parametrize(("compression", "suffix"), [(None, ""), ("gzip", ".gz"), ("zlib", ".zlib")])
def test_shards_appear_on_close_named_and_indexed(tmp_path, compression, suffix):
    folder = tmp_path / "new"
    with tfd.ShardedWriter(folder / "train", max_records=4, compression=compression) as writer:
        for n in range(12):
            writer.write({"key": f"k{n}", "n": n})
        with pytest.raises(tfd.InputError, match="No TFRecord"):
            tfd.Dataset(folder / "**" / "*")
    assert writer.paths == [str(folder / f"train-0000{n}-of-00003.tfrecord{suffix}") for n in range(3)]
    assert len(snapshot(folder)) == 4
    assert tfd.TFRecordRandomAccess(folder, build="never").get_feature("k9", "n") == 9
    with pytest.raises(ValueError, match="train: the writer is closed"):
        writer.write(b"")


@pytest.mark.parametrize("seed", range(12))
def test_shards_are_as_full_as_the_limits_allow(tmp_path, seed):
    rng = random.Random(seed)
    scale = rng.choice([1, 1000])
    values = [bytes(rng.randrange(400 * scale)) for _ in range(30)]
    limits = {"max_bytes": rng.choice([300, 1500]) * scale, "max_records": rng.choice([None, 1, 5])}
    with (
        tfd.ShardedWriter(tmp_path / "a" / "s", index=False, **limits) as single,
        tfd.ShardedWriter(tmp_path / "b" / "s", index=False, **limits) as batched,
    ):
        for value in values:
            single.write({"v": value})
        batched.write_batch({"v": values[:10]})
        batched.write_batch({"v": values[10:]})
    assert snapshot(tmp_path / "a") == snapshot(tmp_path / "b")
    shards = [[len(record) + 16 for record in tfd.read_records(path)] for path in single.paths]
    assert sum(map(len, shards)) == 30
    for sizes, following in zip(shards, [*shards[1:], [2**40]], strict=True):
        assert sum(sizes) <= limits["max_bytes"] or len(sizes) == 1
        assert 1 <= len(sizes) <= (limits["max_records"] or 30)
        assert sum(sizes) + following[0] > limits["max_bytes"] or len(sizes) == limits["max_records"]


@pytest.mark.parametrize("records", [[], [b"not an Example"]])
def test_no_records_or_raw_ones(tmp_path, records):
    with tfd.ShardedWriter(tmp_path / "s") as writer:
        for record in records:
            writer.write(record)
    assert len(writer.paths) == 1
    assert len(tfd.Dataset(tmp_path, build="never")) == len(records)


@pytest.mark.parametrize("earlier", [{"max_records": 1}, {"max_records": 3}, {"compression": "gzip"}])
def test_an_earlier_run_is_replaced_and_its_neighbours_stay(tmp_path, earlier):
    write(tmp_path / "s[1]-b", 1)
    neighbours = snapshot(tmp_path)
    write(tmp_path / "s[1]", 6, **earlier)
    paths = write(tmp_path / "s[1]", 6, start=3, max_records=3)
    now = snapshot(tmp_path)
    assert neighbours.items() <= now.items()
    assert len(now) == len(neighbours) + 3
    assert list(tfd.TFRecordRandomAccess(paths, build="never")) == [f"k{n}" for n in range(3, 9)]


def test_sequence_examples_and_a_bad_value_between_them(tmp_path):
    with tfd.ShardedWriter(tmp_path / "s", max_records=2) as writer:
        writer.write({"n": 0}, feature_lists={"steps": [[1], [2, 3]]})
        with pytest.raises(tfd.SchemaError, match="'bad'.*None"):
            writer.write({"n": 9, "bad": None})
        with pytest.raises(tfd.SchemaError, match="'bad'.*does not fit"):
            writer.write_batch({"n": [9, 9, 9], "bad": [0, 0, 2**63]})
        writer.write_batch({"n": [1, 2]}, feature_lists={"steps": [[[4]], [[], [5]]]})
    context, lists, _ = tfd.parse_sequence_example(
        tfd.read_records(tmp_path),
        {"n": tfd.FixedLenFeature([], "int64")},
        {"steps": tfd.VarLenFeature("int64")},
    )
    assert (len(writer.paths), context["n"].tolist()) == (2, [0, 1, 2])
    assert lists["steps"].to_list() == [[[1], [2, 3]], [[4]], [[], [5]]]


def test_an_exception_leaves_the_earlier_run(tmp_path):
    write(tmp_path / "s", 3, max_records=1)
    before = snapshot(tmp_path)
    with pytest.raises(KeyError), tfd.ShardedWriter(tmp_path / "s", max_records=1) as writer:
        writer.write_batch({"n": range(5)})
        raise KeyError
    assert snapshot(tmp_path) == before


def test_a_failed_rename_brings_the_earlier_run_back(tmp_path):
    write(tmp_path / "s", 3, max_records=1)
    before = snapshot(tmp_path)
    obstacle = tmp_path / "s-00001-of-00002.tfrecord"
    obstacle.mkdir()
    with pytest.raises(IsADirectoryError) as caught:
        write(tmp_path / "s", 2, max_records=1)
    obstacle.rmdir()
    (kept,) = tmp_path.glob(".s.*")
    assert str(kept) in str(caught.value) and sorted(snapshot(kept)) == ["00000.tfd-tmp", "00001.tfd-tmp"]
    shutil.rmtree(kept)
    assert snapshot(tmp_path) == before


def test_a_failed_write_publishes_nothing(tmp_path):
    code = """
import resource, sys, tfd
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
writer = tfd.ShardedWriter(sys.argv[1])
for step in (lambda: writer.write(bytes(500_000)), lambda: writer.write(b""), writer.close):
    try:
        step()
    except OSError as error:
        print(error.errno)
"""
    assert run_python(code, tmp_path / "s").stdout.split() == [str(errno.EFBIG)] * 3
    assert not snapshot(tmp_path)


def test_many_shards_few_descriptors_and_a_fork(tmp_path):
    code = """
import os, resource, sys, tfd
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
with tfd.ShardedWriter(sys.argv[1], max_records=1) as writer:
    writer.write_batch({"n": range(200)})
    if os.fork() == 0:
        sys.exit()
    os.wait()
"""
    run_python(code, tmp_path / "s")
    assert len(tfd.Dataset(tmp_path, build="never")) == 200


def test_threads_share_a_writer(tmp_path):
    with tfd.ShardedWriter(tmp_path / "s", max_records=100) as writer, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: writer.write_batch({"key": range(n, n + 30)}), range(0, 900, 30)))
        list(pool.map(lambda n: writer.write({"key": n}), range(900, 1000)))
    assert [len(list(tfd.read_records(path))) for path in writer.paths] == [100] * 10
    assert len(tfd.TFRecordRandomAccess(tmp_path)) == 1000


@pytest.mark.parametrize("scheme", ["", "memory:/"])
def test_a_set_takes_shards_from_other_writers_in_any_order(tmp_path, scheme):
    for keys in ("abc", "xy"):
        shards = ShardSet(locate(f"{scheme}{tmp_path}/s"), ".tar", None, sync=False)
        for key, location in reversed([(key, shards.add()) for key in keys]):
            with wds.TarWriter(location) as writer:
                writer.write({"__key__": key, "txt": key})
        shards.commit()
    names = [path.name for path in files_in(locate(f"{scheme}{tmp_path}"))]
    assert names == [path.name for path in shards.paths] == ["s-00000-of-00002.tar", "s-00001-of-00002.tar"]
    assert [sample["__key__"] for sample in tfd.Dataset([path.text for path in shards.paths])] == ["x", "y"]


def test_unclosed_writer_publishes_no_set(tmp_path, capsys):
    writer = tfd.ShardedWriter(tmp_path / "s")
    writer.write(b"a")
    del writer
    (kept,) = tmp_path.iterdir()
    assert kept.name.startswith(".") and str(kept) in capsys.readouterr().err
    assert list(tfd.read_records(kept / "00000.tfd-tmp")) == [b"a"]


@pytest.mark.parametrize(
    "options", [{"max_bytes": 0}, {"max_records": -1}, {"compression": "xz"}, {"compression_level": 11}]
)
def test_bad_options_leave_nothing(tmp_path, options):
    with pytest.raises(tfd.InputError):
        tfd.ShardedWriter(tmp_path / "s", **options)
    with pytest.raises(tfd.InputError, match="is a folder"):
        tfd.ShardedWriter(f"{tmp_path}{os.sep}")
    assert not snapshot(tmp_path)
