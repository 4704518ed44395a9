"""Whole columns and lengths, and the files that cache them."""

import contextlib
import json
import os
import pickle
import random
import shutil

import pytest

import tfd
from tests.support import ROOT, entry, example, feature, field, flip, frame, write_records
from tests.support.tar import member, store
from tfd import FixedLenFeature, VarLenFeature
from tfd._read.columns import building


def sample(number):
    tokens = list(range(number % 5)) or None
    return {"key": f"k{number}", "label": number % 3, "vec": [number / 2, 1.0], "tokens": tokens}


def write_shard(folder, shard):
    samples = map(sample, range(10 * shard, 10 * shard + 10))
    payloads = [example({name: value for name, value in s.items() if value is not None}) for s in samples]
    return write_records(folder / f"s{shard}.tfrecord", payloads)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(building, "_CHUNK_BYTES", 300)


@pytest.fixture
def scanned(monkeypatch):
    """Returns the names of the shards that were scanned for a column since the last call."""
    names, scan = set(), building._scan

    def spy(table, query, positions):
        names.add(table.file_of(int(positions[0])).name)
        return scan(table, query, positions)

    monkeypatch.setattr(building, "_scan", spy)
    return lambda: sorted(names.pop() for _ in range(len(names)))


@pytest.fixture
def paths(tmp_path):
    return [write_shard(tmp_path, shard) for shard in range(3)]


SPEC = {
    "key": FixedLenFeature([], "string"),
    "label": FixedLenFeature([], "int64"),
    "vec": FixedLenFeature([2, 1], "float32"),
    "tokens": VarLenFeature("int64"),
}


def listed(column):
    return column.dtype, column.to_list() if isinstance(column, tfd.Ragged) else column.tolist()


@pytest.mark.filterwarnings("ignore:Every epoch of this mix")
def test_a_column_of_any_view_is_that_of_its_batch(paths):
    rng = random.Random(0)
    views = [tfd.Dataset(paths, SPEC), tfd.Dataset(paths[::-1], SPEC), tfd.Dataset(paths[1], SPEC)]
    for _ in range(25):
        a, b = rng.choices([view for view in views if len(view)], k=2)
        made = [a[rng.randrange(9) :: rng.choice([2, -1])], a.select(rng.choices(range(len(a)), k=7)), a[:0]]
        views.append(
            rng.choice(
                [*made, tfd.concat([a, b]), tfd.mix([a, b], length=20, resample=False, allow_overlap=True)]
            )
        )
    for view in views:
        batch = view.get_batch(range(len(view)))
        assert {name: listed(view.column(name)) for name in SPEC} == {n: listed(c) for n, c in batch.items()}
        assert {name: listed(c) for name, c in view.columns(list(SPEC)).items()} == {
            name: listed(c) for name, c in batch.items()
        }
        assert view.lengths("tokens").tolist() == batch["tokens"].lengths.tolist()


def test_without_a_spec_the_values_give_the_shape(paths):
    ds = tfd.Dataset(paths)
    assert (ds.column("label").shape, ds.column("vec").shape) == ((30,), (30, 2))
    assert [ds.key(i) for i in ds.positions(ds.column("key"))] == [f"k{i}" for i in range(30)]
    assert len(ds.select(ds.column("label") == 2)) == 10
    assert ds[1:4].column("tokens").to_list() == [[0], [0, 1], [0, 1, 2]]


def test_an_absent_value_is_a_default_or_an_error(paths):
    ds = tfd.Dataset(paths)
    for ask in (ds[1:].column, ds[1:].lengths):
        with pytest.raises(tfd.SchemaError, match="s0.tfrecord, record 5 .*'tokens' is missing"):
            ask("tokens")
    assert ds[4:7].column("tokens", default=[-1, -2]).to_list() == [[0, 1, 2, 3], [-1, -2], [0]]
    assert ds[4:7].lengths("tokens", default=0).tolist() == [4, 0, 1]
    with pytest.raises(tfd.SchemaError, match="No sample has 'other'.*key, label, tokens, vec"):
        ds[:2].column("other", default=0.5)
    with_default = tfd.Dataset(paths, {"tokens": FixedLenFeature([], "int64", 7)})
    assert with_default[:2].column("tokens").tolist() == [7, 0]
    with pytest.raises(tfd.SchemaError, match="record 2 .*has 2 values"):
        with_default.column("tokens")
    with pytest.raises(tfd.SchemaError, match="is not float32"):
        tfd.Dataset(paths, {"label": FixedLenFeature([], "float32")}).column("label")


@pytest.mark.parametrize("count", [1, 40])
def test_mixed_types_name_a_record(tmp_path, count):
    path = write_records(tmp_path / "a.tfrecord", [example(x=1)] * count + [example(x=0.5)] * count)
    with pytest.raises(tfd.SchemaError, match=r"a.tfrecord, record \d+ .*one type"):
        tfd.Dataset(path).column("x")


def test_a_feature_list_gives_the_values_of_all_its_steps(tmp_path):
    steps = field(2, entry("steps", field(1, feature([1, 2])) + field(1, feature(3))))
    assert tfd.Dataset(write_records(tmp_path / "a.tfrecord", [steps])).lengths("steps").tolist() == [3]


def test_joined_and_mapped_views(paths, tmp_path):
    ds = tfd.Dataset(paths)[:4]
    labels = [example(key=f"k{number}", label=10 + number) for number in (3, 2, 1, 0)]
    joined = tfd.join(ds, tfd.Dataset(write_records(tmp_path / "other/a.tfrecord", labels)))
    assert joined.column("label").tolist() == [10, 11, 12, 13]
    assert joined.column("vec")[:, 0].tolist() == [0, 0.5, 1, 1.5]
    with pytest.raises(tfd.InputError, match="computed"):
        ds.map(dict)[1:].column("label")


def write_tar(path, notes):
    members = [
        member(f"a{number}.json", json.dumps(note).encode()) + member(f"a{number}.{kind}", bytes(number))
        for number, (note, kind) in enumerate(zip(notes, ["jpg", "png"] * len(notes), strict=False))
    ]
    return store(path, b"".join(members) + bytes(1024))


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
def test_tar_fields_and_json_items(tmp_path, suffix):
    notes = [
        {"score": 1, "id": 2**62 + 1, "size": {"box": [1, 2]}, "text": "é", "ok": True},
        {"score": 0.25, "id": 5, "size": {"box": [3, 4]}, "text": "", "ok": False},
        {"score": None, "id": 6, "size": {"box": [5, 6]}, "text": "\ud800", "ok": True},
    ]
    ds = tfd.Dataset(write_tar(tmp_path / f"a{suffix}", notes))
    assert listed(ds.column("json", item="score", default=-1)) == ("f8", [1, 0.25, -1])
    assert listed(ds.column("json", item="id")) == ("i8", [2**62 + 1, 5, 6])
    assert listed(ds.column("json", item="ok")) == (bool, [True, False, True])
    assert ds.column("json", item=["size", "box"]).tolist() == [[1, 2], [3, 4], [5, 6]]
    assert ds.column("json", item="text").tolist() == ["é", "", "\ud800"]
    assert ds.column("jpg;png").tolist() == [b"", b"\0", b"\0\0"]
    assert ds.lengths("jpg;png").tolist() == [0, 1, 2]
    assert ds.lengths("png", default=-1).tolist() == [-1, 1, -1]
    with pytest.raises(tfd.SchemaError, match=r"sample 'a2': 'json'\['score'\] is missing"):
        ds.column("json", item="score")
    with pytest.raises(tfd.SchemaError, match="sample 'a0'.*only text, or only numbers"):
        ds.column("json", item="size")
    with pytest.raises(tfd.SchemaError, match="sample 'a0'.*cannot be read as JSON"):
        ds.column("jpg", item="size")


def test_only_new_and_changed_shards_are_scanned(paths, tmp_path, scanned):
    def labels():
        return tfd.Dataset(tmp_path, SPEC).lengths("tokens").tolist()

    assert (labels(), len(scanned())) == ([0, 1, 2, 3, 4] * 6, 3)
    assert (labels(), scanned()) == ([0, 1, 2, 3, 4] * 6, [])
    write_shard(tmp_path, 3)
    assert (labels(), scanned()) == ([0, 1, 2, 3, 4] * 8, ["s3.tfrecord"])
    write_records(paths[1], [example(tokens=[9] * 7)])
    assert (labels(), scanned()) == ([0, 1, 2, 3, 4] * 2 + [7] + [0, 1, 2, 3, 4] * 4, ["s1.tfrecord"])
    assert len(list(tmp_path.glob("*.column-*"))) == 1
    assert (len(pickle.loads(pickle.dumps(tfd.Dataset(paths[2], SPEC))).lengths("tokens")), scanned()) == (
        10,
        [],
    )


def test_a_change_that_the_index_cannot_see_is_not_served_from_the_cache(tmp_path):
    def write(label):
        padding = member("a.bin", bytes(40_000))
        store(
            tmp_path / "a.tar",
            padding + member("a.cls", label) + member("a.end", bytes(40_000)) + bytes(1024),
        )
        os.utime(tmp_path / "a.tar", (int(label), int(label)))

    for label in (b"3", b"4"):
        write(label)
        assert tfd.Dataset(tmp_path).column("cls").tolist() == [label]


def test_a_damaged_cache_is_rebuilt(paths, tmp_path):
    before = tfd.Dataset(paths).column("label").tolist()
    flip(next(tmp_path.glob("*.column-*")), 70)
    assert tfd.Dataset(paths).column("label").tolist() == before


def test_prebuild_serves_readers_that_may_not_build(paths, tmp_path, run, scanned):
    tfd.prebuild(paths)
    ds = tfd.Dataset(paths, SPEC, build="never")
    with pytest.raises(tfd.StaleIndexError, match="tfd prebuild .* --lengths tokens"):
        ds.lengths("tokens")
    run("prebuild", *paths, "--column", "label", "--column", "vec", "--lengths", "tokens")
    scanned()
    assert (ds.column("label").sum(), ds.lengths("tokens").sum(), len(tfd.pack(ds, "tokens", 60))) == (
        30,
        60,
        1,
    )
    assert not scanned()


def test_a_remote_column_is_published(tmp_path, monkeypatch, scanned):
    fs = pytest.importorskip("fsspec").filesystem("memory")
    url = f"memory://{tmp_path.name}"
    for shard in range(2):
        fs.pipe(f"{url}/s{shard}.tfrecord", write_shard(tmp_path, shard).read_bytes())
    tfd.prebuild(url, columns=["label"])
    assert len(scanned()) == 2
    monkeypatch.setenv("TFD_CACHE_DIR", str(tmp_path / "another machine"))
    assert tfd.Dataset(url, build="never").column("label").tolist() == [n % 3 for n in range(20)]
    assert not scanned()


@pytest.mark.parametrize("check_fresh", [False, True])
@pytest.mark.parametrize("fixture", ["column-v1", "column-v1-stamps"])
def test_version_1_opens(tmp_path, fixture, check_fresh):
    shutil.copytree(ROOT / "tests/data" / fixture, folder := tmp_path / "data")
    ds = tfd.Dataset(folder, SPEC, build="never", check_fresh=check_fresh)
    assert ds.column("key").tolist() == [b"k%d" % number for number in range(10)]
    assert ds.lengths("tokens").tolist() == [0, 1, 2, 3, 4] * 2


def test_a_replaced_shard_that_is_still_open_is_not_cached_as_the_new_one(tmp_path):
    def write(name, label):
        payloads = [example(label=label if n == 150 else 0, filler=bytes(1000)) for n in range(300)]
        return write_records(tmp_path / name, payloads)

    ds = tfd.Dataset(path := write("a.tfrecord", 1))
    assert ds[150]["label"] == 1
    os.utime(other := write("new", 2), (1, 1))
    os.replace(other, path)
    for opened in ds, tfd.Dataset(path):
        with contextlib.suppress(tfd.StaleIndexError):
            assert opened.column("label")[150] == 2


def test_a_damaged_copy_of_a_published_column_is_fetched_again(tmp_path, monkeypatch, scanned):
    url = f"memory://{tmp_path.name}"
    pytest.importorskip("fsspec").filesystem("memory").pipe(f"{url}/a.tfrecord", frame(example(key="a", n=7)))
    tfd.prebuild(url, columns=["n"])
    assert scanned() == ["a.tfrecord"]
    monkeypatch.setenv("TFD_CACHE_DIR", str(tmp_path))
    for _ in range(2):
        assert tfd.Dataset(url, build="never").column("n").tolist() == [7]
        flip(next(tmp_path.rglob("*.column-*.index")), 70)
    assert scanned() == []


@pytest.mark.parametrize("default", [0, 7])
def test_columns_takes_one_default_for_all(tmp_path, default):
    with tfd.wds.TarWriter(str(tmp_path / "j.tar")) as writer:
        writer.write({"__key__": "a", "json": {"s": 3}})
        writer.write({"__key__": "b", "json": {"t": 4}})
    found = tfd.Dataset(tmp_path).columns(["json:s", "json:t"], default=default)
    assert [column.tolist() for column in found.values()] == [[3, default], [default, 4]]
