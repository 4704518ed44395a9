"""Samples and batches by position and by key, from TFRecord files and tars."""

import gc
import os
import pickle
import random
import resource
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tfd
from tests.support import example, flip, write_records
from tests.support.columns import columns_of, plain, row, row_columns, row_spec, write_rows, write_samples

PARTS = [range(7), range(0), range(7, 8), range(8, 20)]


def tar_sample(n):
    return {"__key__": f"k{n}", "cls": b"%d" % n, "png" if n % 3 else "jpg": b"image %d\0" % n * (n % 5)}


class Case:
    """Twenty samples in four files, with the features to read and what reading them gives."""

    def __init__(self, folder, suffix, io):
        self.folder, self.io, self.tar = folder, io, suffix.startswith(".tar")
        self.paths = [folder / f"{number}{suffix}" for number in range(len(PARTS))]
        for path, part in zip(self.paths, PARTS, strict=True):
            write_samples(path, map(tar_sample, part)) if self.tar else write_rows(path, part)
        if self.tar:
            self.features, self.bytes_name = ["cls", "jpg;png"], "cls"
            self.samples = [
                dict(zip(["__key__", "cls", "jpg"], tar_sample(n).values(), strict=True)) for n in range(20)
            ]
        else:
            self.features, self.bytes_name, self.samples = row_spec(), "key", [row(n) for n in range(20)]

    def open(self, **options):
        return tfd.Dataset(self.folder, self.features, io=self.io, **options)

    def reader(self):
        return (tfd.TarRandomAccess if self.tar else tfd.TFRecordRandomAccess)(self.folder, io=self.io)

    def columns(self, positions):
        return columns_of([self.samples[n] for n in positions], self.samples[0])


@pytest.fixture(params=[".tfrecord", ".tfrecord.gz", ".tar", ".tar.gz"])
def case(request, tmp_path, io):
    return Case(tmp_path, request.param, io)


@pytest.fixture(params=[".tfrecord", ".tar"])
def plain_case(request, tmp_path, io):
    return Case(tmp_path, request.param, io)


def test_samples_and_batches(case):
    dataset = case.open()
    assert [plain(dataset[i]) for i in range(-20, 20)] == case.samples * 2
    assert plain(list(dataset)) == case.samples
    for positions in ([], [3], [19, 0, 7, 7, -1, -20], range(20), np.arange(20, dtype=np.uint8)[::-3]):
        assert plain(dataset.get_batch(positions)) == case.columns(positions)
        samples = dataset.__getitems__(positions)
        assert type(samples) is list
        assert repr(samples) == repr([dataset[i] for i in positions])
    assert {type(value) for value in dataset.get_batch([0, 9])[case.bytes_name]} == {bytes}


def test_bad_positions(plain_case):
    for dataset in (plain_case.open(), plain_case.open().select(range(20))):
        for read in (dataset.get_batch, dataset.__getitems__, dataset.select):
            for positions in ([0, 20], [-21], [2**32], np.array([2**64 - 1], np.uint64)):
                with pytest.raises(IndexError):
                    read(positions)
            for positions in ([1.5], ["1"], [None], [[0, 1]]):
                with pytest.raises((TypeError, tfd.InputError)):
                    read(positions)


def test_the_callers_positions_are_left_alone(plain_case):
    positions = np.array([-1, 3])
    view = plain_case.open().select(positions)
    plain_case.open().get_batch(positions)
    assert positions.tolist() == [-1, 3]
    positions[:] = 0
    assert plain(view.get_batch([0, 1])) == plain_case.columns([19, 3])


def test_chains_of_views(case):
    rng = random.Random(0)
    dataset = tfd.Dataset(case.paths[::-1], case.features, io=case.io)
    for _ in range(15):
        view, numbers = dataset, [n for part in PARTS[::-1] for n in part]
        for _ in range(3):
            if rng.random() < 0.5 and numbers:
                chosen = rng.choices(range(-len(numbers), len(numbers)), k=rng.randrange(25))
                view, numbers = view.select(chosen), [numbers[i] for i in chosen]
            else:
                part = slice(rng.choice([None, 1, -9]), rng.choice([None, -1]), rng.choice([1, 2, -1]))
                view, numbers = view[part], numbers[part]
            assert plain(list(view)) == [case.samples[n] for n in numbers]
            assert plain(view.get_batch(range(len(view)))) == case.columns(numbers)
            keys = [f"k{n}" for n in numbers]
            assert [view.key(i) for i in view.positions(keys)] == keys


def test_views_pickle(plain_case):
    view = plain_case.open().select([5, 9, 1]).map(dict)[::-1]
    assert plain(list(pickle.loads(pickle.dumps(view)))) == [plain_case.samples[n] for n in (1, 9, 5)]


def test_batches_from_many_threads(case):
    dataset, rng = case.open(), random.Random(1)
    batches = [rng.choices(range(20), k=30) for _ in range(20)]
    with ThreadPoolExecutor(4) as pool:
        assert plain(list(pool.map(dataset.get_batch, batches))) == [case.columns(b) for b in batches]


def test_batches_by_key(case):
    reader = case.reader()
    for numbers in ([], [19, 0, 7, 7]):
        assert plain(reader.get_batch([f"k{n}" for n in numbers], case.features)) == case.columns(numbers)
    assert plain(reader.get_batch(np.array([b"k3", b"k1"]), case.features)) == case.columns([3, 1])
    with pytest.raises(KeyError, match="absent"):
        reader.get_batch(["k1", "absent"], case.features)
    with pytest.raises(TypeError):
        reader.get_batch("k1", case.features)


def test_views_of_bytes_outlive_their_reader(case):
    dataset, reader = case.open(copy=False), case.reader()
    batches = [dataset.get_batch([9, 2]), reader.get_batch(["k9", "k2"], case.features, copy=False)]
    sample = dataset[4]
    for value in [sample[case.bytes_name], *(batch[case.bytes_name][0] for batch in batches)]:
        assert type(value) is memoryview
        assert value.readonly
    for _ in range(3):
        dataset.get_batch([11, 12])
    dataset.close()
    reader.close()
    del dataset, reader
    gc.collect(0)
    assert plain([*batches, sample]) == [case.columns([9, 2])] * 2 + [case.samples[4]]


@pytest.mark.parametrize("size", [100, 300_000])
def test_views_of_bytes_do_not_follow_a_change_to_the_file(tmp_path, size):
    path, spec = tmp_path / "a.tfrecord", {"value": tfd.FixedLenFeature([], "string")}
    with tfd.TFRecordWriter(path) as writer:
        writer.write({"value": b"x" * size})
    dataset = tfd.Dataset(path, spec, copy=False, io="mmap")
    [scanned] = tfd.read_tfrecords(path, features=spec, copy=False)
    views = [dataset[0]["value"], dataset.get_batch([0])["value"][0], scanned["value"][0]]
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert [bytes(view) for view in views] == [b"x" * size] * 3


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="cannot empty the page cache")
@pytest.mark.parametrize("suffix", [".tfrecord", ".tar"])
def test_a_cold_batch_asks_for_its_records_together(tmp_path, suffix):
    """A page that has been asked for is no major fault, even if it is still on its way."""
    path, count = tmp_path / f"a{suffix}", 2048
    if suffix == ".tar":
        write_samples(path, ({"__key__": f"k{n}", "bin": bytes(2000)} for n in range(count)))
    else:
        write_records(path, [example(bin=bytes(2000))] * count)
    positions = random.Random(0).sample(range(0, count, 8), 256)

    def major_faults(read):
        with tfd.Dataset(path, io="mmap") as dataset, path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            before = resource.getrusage(resource.RUSAGE_SELF).ru_majflt
            read(dataset)
            return resource.getrusage(resource.RUSAGE_SELF).ru_majflt - before

    if major_faults(lambda dataset: [dataset[position] for position in positions]) < 200:
        pytest.skip("the file stays in the page cache")
    assert major_faults(lambda dataset: dataset.get_batch(positions)) < 64
    assert major_faults(lambda dataset: dataset.__getitems__(positions)) < 64


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="cannot empty the page cache")
def test_a_long_cold_record_is_asked_for_whole(tmp_path):
    """Linux cuts one long request short, and then faults on each page of the rest."""
    path, value = tmp_path / "a.tfrecord", bytes(32 << 20)
    with tfd.TFRecordWriter(path) as writer:
        for _ in range(2):
            writer.write({"bin": value})
    spec = {"bin": tfd.FixedLenFeature([], "string")}
    with tfd.Dataset(path, spec, io="mmap") as dataset, path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_majflt
        assert all(found == value for found in dataset.get_batch([0, 1])["bin"])
        assert resource.getrusage(resource.RUSAGE_SELF).ru_majflt - before < 1000


# Without a spec


@pytest.mark.parametrize("suffix", [".tfrecord", ".tfrecord.gz"])
def test_examples_without_a_spec(tmp_path, io, suffix):
    path = write_rows(tmp_path / f"a{suffix}", range(6))
    dataset = tfd.Dataset(path, io=io)
    sample = dataset[1]
    assert (sample["key"], sample["n"].dtype, sample["point"].dtype) == ([b"k1"], np.int64, np.float32)
    listed = [{k: v if isinstance(v, list) else [v] for k, v in row(n).items()} for n in range(6)]
    assert plain(list(dataset)) == [{k: v for k, v in item.items() if v} for item in listed]
    assert plain(dataset.__getitems__([0, 5])) == plain([dataset[0], dataset[5]])
    batch = dataset.get_batch(range(6))
    assert all(isinstance(column, tfd.Ragged) for column in batch.values())
    assert plain(batch) == columns_of(listed, row(0))

    named = tfd.Dataset(path, ["tokens", "key"], io=io)
    assert plain(named[2]) == {"tokens": [2, 3], "key": [b"k2"]}
    assert plain(named.get_batch([2, 1])) == {"tokens": [[2, 3], [1]], "key": [[b"k2"], [b"k1"]]}
    assert plain(tfd.TFRecordRandomAccess(path).get_batch(["k2"], ["n"])) == {"n": [[2]]}
    for read in (lambda: named[4], lambda: named.get_batch([1, 4])):
        with pytest.raises(tfd.SchemaError, match="tokens"):
            read()


def test_a_batch_without_a_spec_refuses_mixed_kinds(tmp_path):
    records = [example(label=None), example(label=1), example(label=b"x")]
    dataset = tfd.Dataset(write_records(tmp_path / "a.tfrecord", records))
    assert plain(dataset.get_batch([0, 1])) == {"label": [[], [1]]}
    assert plain(dataset.get_batch([0, 2])) == {"label": [[], [b"x"]]}
    with pytest.raises(tfd.SchemaError, match="label"):
        dataset.get_batch([1, 2])
    assert plain(dataset.__getitems__([1, 2])) == [{"label": [1]}, {"label": [b"x"]}]


def test_a_record_that_is_no_example(tmp_path):
    dataset = tfd.Dataset(write_records(tmp_path / "a.tfrecord", [b"\xff\xff"]))
    for read in (lambda: dataset[0], lambda: dataset.get_batch([0])):
        with pytest.raises(tfd.SchemaError, match="a.tfrecord"):
            read()


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
def test_tar_fields(tmp_path, io, suffix):
    samples = [*map(tar_sample, range(6)), {"__key__": "both", "png": b"second", "jpg": b"first"}]
    path = write_samples(tmp_path / f"a{suffix}", samples)
    dataset = tfd.Dataset(path, io=io)
    assert list(dataset) == dataset.__getitems__(range(7)) == samples
    assert plain(dataset.get_batch(range(7))) == columns_of(samples, ["__key__", "cls", "jpg", "png"])
    either = tfd.Dataset(path, ["jpg;png"], io=io)
    assert either[6] == {"__key__": "both", "jpg": b"first"}
    assert either.get_batch([6, 1])["jpg"].tolist() == [b"first", samples[1]["png"]]
    strict = tfd.Dataset(path, ["jpg"], io=io)
    for read in (lambda: strict[1], lambda: strict.get_batch([0, 1])):
        for pattern in ("jpg", "k1", "a.tar"):
            with pytest.raises(tfd.SchemaError, match=pattern):
                read()


# map


def test_map_stacks_what_it_can(tmp_path):
    dataset = tfd.Dataset(write_rows(tmp_path / "a.tfrecord", range(6)), row_spec())
    mapped = dataset.map(lambda s: {**s, "n": int(s["n"]) * 2}, objects=["tokens"]).map(
        lambda s: {**s, "text": "x" * s["n"]}
    )
    assert (len(mapped), mapped[2]["n"], mapped.key(2), mapped[1::2][1]["n"]) == (6, 4, "k2", 6)
    assert [s["n"] for s in mapped.__getitems__([1, 2])] == [s["n"] for s in mapped][1:3] == [2, 4]
    batch = mapped.get_batch([1, 2])
    assert plain(batch) == {**row_columns([1, 2]), "n": [2, 4], "text": ["xx", "xxxx"]}
    assert [batch[name].dtype for name in ("n", "point")] == [np.int64, np.float32]
    assert {(batch[n].dtype.kind, batch[n].shape) for n in ("key", "tokens", "words", "text")} == {
        ("O", (2,))
    }
    pair = dataset.map(lambda s: (s["point"], s["words"])).get_batch([1, 4])
    assert (type(pair), pair[0].shape) == (tuple, (2, 2))
    assert plain(pair[1]) == [[b"w1\0"], [b"w4\0"]]


def test_an_index_error_in_map_does_not_end_iteration(tmp_path):
    dataset = tfd.Dataset(write_rows(tmp_path / "a.tfrecord", range(1, 6)), row_spec())
    with pytest.raises(IndexError):
        list(dataset.map(lambda sample: sample["tokens"][0]))


# Damage


def damage(path, marker):
    flip(path, path.read_bytes().index(marker))


def test_asking_for_a_damaged_record_always_raises(tmp_path, io):
    path = write_rows(tmp_path / "a.tfrecord", range(400))
    reader = tfd.TFRecordRandomAccess(path, io=io)
    datasets = [tfd.Dataset(path, row_spec(), io=io, on_corrupt=choice) for choice in ("raise", "skip")]
    trusting = tfd.Dataset(path, row_spec(), io=io, verify=False)
    damage(path, b"w200\0")
    for dataset in datasets:
        for read in (dataset.get_batch, dataset.__getitems__, lambda p, d=dataset: d[p[1]]):
            with pytest.raises(tfd.CorruptDataError) as caught:
                read([1, 200, 3])
            assert caught.value.path == str(path)
        assert plain(dataset.get_batch([199, 201])) == row_columns([199, 201])
    with pytest.raises(tfd.CorruptDataError):
        reader.get_batch(["k200"], row_spec())
    assert trusting.get_batch([200])["n"].tolist() == [200]


def test_iteration_over_damage(tmp_path, io):
    path = write_rows(tmp_path / "a.tfrecord", range(400))
    strict, lenient = (tfd.Dataset(path, row_spec(), io=io, on_corrupt=c) for c in ("raise", "skip"))
    damage(path, b"w200\0")
    seen = []
    with pytest.raises(tfd.CorruptDataError):
        seen.extend(sample["n"] for sample in strict)
    assert seen == list(range(200))
    with pytest.warns(tfd.DataWarning, match="a.tfrecord"):
        assert [sample["n"] for sample in lenient] == [n for n in range(400) if n != 200]
    assert lenient.skipped.records == 1


def test_a_file_cut_under_an_open_dataset(plain_case):
    dataset = plain_case.open()
    dataset.get_batch(range(20))
    plain_case.paths[-1].write_bytes(b"")
    with pytest.raises(tfd.Error):
        dataset.get_batch([0, 19])
