"""A batch from many sources is read at once, and a packed row reads only its part of a long document."""

import hashlib
import io
import json
import pickle
import random
import shutil
import tarfile
from pathlib import Path

import fsspec
import numpy as np
import pytest

import tfd
from tests.support import example, flip, offsets, tfds_metadata, write_records
from tfd import _core
from tfd._index.container import Container
from tfd._read.columns import pieces
from tfd._read.views import files, packing
from tfd._read.views.tokens import Tokens
from tfd._read.views.view import View

FROZEN = Path(__file__).parents[1] / "data" / "pieces-v1"
SPECS = [
    lambda: {"id": tfd.FixedLenFeature([], "int64"), "t": tfd.VarLenFeature("int64")},
    lambda: {"id": tfd.FixedLenFeature([], "int64"), "t": tfd.FixedLenSequenceFeature([], "int64", True)},
    lambda: {"key": tfd.FixedLenFeature([], "string"), "t": tfd.RaggedFeature("int64")},
]


def payloads(source):
    ids = range(100 * source, 100 * source + 30)
    return [example(key=f"k{n}".encode(), id=n, t=[n] * (1 + n % 7)) for n in ids]


def sources(folder, spec=SPECS[0]):
    return [tfd.Dataset(write_records(folder / f"{n}.tfrecord", payloads(n)), spec()) for n in range(4)]


def plain(batch):
    return {name: [np.asarray(row).tolist() for row in column] for name, column in batch.items()}


def composed(rng, leaves, depth):
    if not depth:
        return rng.choice(leaves)
    views = [composed(rng, leaves, rng.randrange(depth)) for _ in range(3)]
    views = [rng.choice([ds, ds[::-1], ds[1:][::2], ds.select([len(ds) - 1, 0, 1, 0])]) for ds in views]
    return rng.choice([tfd.concat(views), tfd.mix(views, [1, 2, 3], 40, resample=False, allow_overlap=True)])


@pytest.mark.parametrize("seed", range(12))
def test_one_gather_gives_what_a_read_of_each_source_does(tmp_path, monkeypatch, seed):
    leaves = sources(tmp_path, SPECS[seed % 3])
    leaves = [tfd.pack(ds, "t", 8, eos=-1) for ds in leaves] if seed % 4 == 3 else leaves

    def batches():
        rng = random.Random(seed)
        views = [composed(rng, leaves, 2) for _ in range(3)]
        ds = tfd.mix(views, resample=True, source_column="from" if seed % 2 else None)
        loader = tfd.Loader(pickle.loads(pickle.dumps(ds)), 16, epochs=2, threads=0)
        return [*map(plain, loader), repr(ds.__getitems__([5, 0, 5]))]

    with monkeypatch.context() as patch:
        patch.delattr(files.RecordBatches, "columns")
        together = batches()
    monkeypatch.setattr(files.Records, "together", View.together)
    monkeypatch.setattr(packing.Packed, "together", View.together)
    assert len(together) > 2 and together == batches()


@pytest.mark.parametrize("packed", [False, True])
def test_damage_is_blamed_on_its_own_file_and_record(tmp_path, packed):
    ds = tfd.concat([tfd.pack(ds, "t", 8) if packed else ds for ds in sources(tmp_path)])
    flip(tmp_path / "2.tfrecord", offsets(payloads(2))[7] + 20)
    with pytest.raises(tfd.CorruptDataError, match=r"2\.tfrecord.*record 7 \(key 'k207'\)"):
        ds.get_batch(np.arange(len(ds)))


def test_a_record_that_does_not_fit_the_spec_is_named(tmp_path):
    odd = write_records(tmp_path / "odd.tfrecord", [example(id=1), example(id=[1, 2])])
    ds = tfd.mix([*sources(tmp_path), tfd.Dataset(odd, SPECS[0]())], source_column="from")
    with pytest.raises(tfd.SchemaError, match=r"odd\.tfrecord, record 1 .*'id'"):
        ds.get_batch(np.arange(len(ds)))


def test_sources_keep_their_own_specs_and_may_be_closed(tmp_path):
    path = write_records(tmp_path / "a.tfrecord", [example(id=1)])
    each = [tfd.Dataset(path, {"n": tfd.FixedLenFeature([], "int64", n)}) for n in (5, 6, 6)]
    assert tfd.concat(each).get_batch([0, 1, 2])["n"].tolist() == [5, 6, 6]
    alike = tfd.concat(each[1:])
    each[2].close()
    assert alike.get_batch([1, 0])["n"].tolist() == [6, 6]


@pytest.mark.parametrize("largest", [3, 1000, 2**59])
def test_interleaving_is_exact_for_any_counts(largest):
    rng = random.Random(largest)
    for _ in range(50):
        counts = [rng.choice([0, 1, rng.randrange(largest)]) for _ in range(6)] + [1]
        values, expected = [0, sum(counts) - 1, *(rng.randrange(sum(counts)) for _ in range(20))], []
        for x in values:
            for source, count in enumerate(counts):
                left = sum(counts[source:])
                before, after = ((at * count + left // 2) // left for at in (x, x + 1))
                if after > before:
                    expected.append((source, before))
                    break
                x -= before
        assert list(zip(*_core.interleave(np.array(values), np.array(counts)), strict=True)) == expected


def documents(folder, name, sizes):
    rows = [np.arange(2 * size) * 37 % 50_000 for size in sizes]
    return write_records(
        folder / name,
        [example(t=row.tolist(), f=(row / 2).tolist(), raw=row.astype(">u2").tobytes()) for row in rows],
    )


@pytest.mark.parametrize("seed", range(8))
def test_pieces_give_the_rows_that_whole_documents_do(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(pieces, "LONG", 20)
    monkeypatch.setattr(pieces, "PIECE", 4)
    paths = [
        documents(tmp_path, name, rng.sample([1, 3, 24, 32, 41, 48, 90], 7)) for name in ("a", "b.tfrecord")
    ]
    options = {
        "mode": rng.choice(["fit", "split"]),
        "shape": rng.choice([None, [2]]),
        "dtype": {"raw": ">u2"},
    }
    length, eos = rng.choice([3, 8]), rng.choice([None, {"t": 7, "raw": 9}])

    def rows(long):
        monkeypatch.setattr(packing, "LONG", long)
        a, b = (tfd.Dataset(path) for path in paths)
        views = a, tfd.concat([b[::-1], a[2:]])
        packs = [tfd.pack(ds, ["t", "f", "raw"], length, eos=eos, **options) for ds in views]
        assert all(bool(len(pack._view.long.documents)) == (long == 20) for pack in packs)
        ds = pickle.loads(pickle.dumps(tfd.mix(packs, resample=True)))
        return [plain(batch) for one in (ds, packs[0]) for batch in tfd.Loader(one, 9, threads=0)]

    assert rows(20) == rows(10**6)


def frozen_rows(ds):
    packed = tfd.pack(ds, "t", 2048, eos=1)
    return packed, hashlib.sha256(packed.get_batch(np.arange(len(packed)))["t"].tobytes()).hexdigest()[:16]


def test_a_frozen_piece_index_opens(tmp_path, monkeypatch):
    folder = shutil.copytree(FROZEN, tmp_path / "old")
    monkeypatch.delattr(pieces.Pieces, "_locate")
    packed, digest = frozen_rows(tfd.Dataset(folder / "a.tfrecord", key=None))
    assert packed._view.long.documents.tolist() == [1] and digest == "db8b33fb460f0ef6"


def test_a_frozen_token_copy_opens(tmp_path, monkeypatch):
    folder = shutil.copytree(FROZEN.with_name("tokens-v1"), tmp_path / "old")
    monkeypatch.setattr(packing, "LONG", 20)
    monkeypatch.delattr(Tokens, "read")
    packed = tfd.pack(tfd.Dataset(folder / "a.tfrecord", key=None), "json", 10, item="t")
    assert sorted(packed.get_batch(range(3))["json"].flat) == list(range(30))


@pytest.fixture
def long_document(tmp_path):
    return write_records(tmp_path / "a.tfrecord", [example(t=[n % 100 for n in range(40_000)])])


def test_a_row_reads_and_checks_only_its_own_pieces(long_document):
    packed = tfd.pack(tfd.Dataset(long_document), "t", 1000, seed=None)
    flip(long_document, 20_500, 1)
    assert packed[3]["t"].tolist() == list(range(100)) * 10
    with pytest.raises(tfd.CorruptDataError, match=r"a\.tfrecord.*record 0"):
        packed[20]


def test_unverified_damage_does_not_get_a_checksum(long_document):
    (ds := tfd.Dataset(long_document, verify=False)).lengths("t")
    flip(long_document, 20_500, 1)
    leaf = ds._view
    assert not len(pieces.Pieces(leaf.table, pieces.Query("t"), np.dtype("i8")).records)


def test_without_building_pieces_are_used_if_prebuilt(long_document):
    def long():
        return tfd.pack(tfd.Dataset(long_document, build="never"), "t", 1000)._view.long.documents.tolist()

    tfd.Dataset(long_document).lengths("t")
    assert long() == []
    tfd.prebuild(long_document, lengths=["t"])
    assert long() == [0]


def test_a_filtered_view_of_repeated_keys_lists_its_keys_once(tmp_path, monkeypatch):
    keys = [f"k{n}".encode() for n in [*range(500), 7]]
    ds = tfd.Dataset(
        write_records(tmp_path / "a.tfrecord", [example(key=k) for k in keys]), on_duplicate="last"
    )
    view, listed, original = ds.select(np.arange(0, 500, 7)), [], files.Records.keys

    def counted(self, positions, strict=True):
        listed.append(len(positions))
        return original(self, positions, strict)

    monkeypatch.setattr(files.Records, "keys", counted)
    assert [f"k{n}" in view for n in range(100)] == [n % 7 == 0 for n in range(100)]
    assert sum(listed) <= len(view) + 2 * 100
    joined = tfd.join(ds[:500], view, on_missing="keep")
    listed.clear()
    assert [joined[n]["key"] for n in range(50)] == [[key] for key in keys[:50]]
    assert sum(listed) <= 5 * 50


@pytest.mark.parametrize("options", [{}, {"workers": 1, "start_method": "fork"}])
def test_all_that_a_mix_of_packs_needs_is_read_ahead(tmp_path, monkeypatch, options):
    rows = np.split(np.arange(1, 40_001), [5, 17_000, 17_300, 39_000])
    for name, own in ("a", rows[:2]), ("b", rows[2:]):
        with tfd.TFRecordWriter(tmp_path / f"{name}.tfrecord.gz") as writer:
            for row in own:
                writer.write({"t": row})
    packs = [tfd.pack(tfd.Dataset(tmp_path / f"{name}.tfrecord.gz"), "t", 512, eos=0) for name in "ab"]
    assert all(len(pack._view.long.documents) == 1 for pack in packs)
    monkeypatch.delattr("tfd._read.external.ExternalShards.read_many")
    with tfd.Loader(tfd.mix(packs, list(map(len, packs))), 8, remainder="keep", **options) as loader:
        tokens = np.concatenate([batch["t"][batch["t"] > 0] for batch in loader])
    assert sorted(tokens.tolist()) == list(range(1, 40_001))


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def write_documents(path, samples):
    if path.suffix == ".tfrecord":
        return write_records(path, [example(**sample) for sample in samples])
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for number, sample in enumerate(samples):
            for field, data in sample.items():
                (info := tarfile.TarInfo(f"{number}.{field}")).size = len(data)
                archive.addfile(info, io.BytesIO(data))
    return path


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "a.tfrecord"])
@pytest.mark.parametrize("shape", [(), (2,)])
def test_pieces_of_arrays_give_the_rows_that_whole_ones_do(tmp_path, monkeypatch, name, shape):
    monkeypatch.setattr(pieces, "LONG", 20)
    monkeypatch.setattr(pieces, "PIECE", 4)
    rng = np.random.default_rng(0)
    rows = [rng.integers(999, size=(size, *shape), dtype="i4") for size in (41, 3, 90, 32, 50, 50, 50, 50)]
    files = [*map(npy, rows[:4]), npy(rows[4].astype(">i4")), npy(rows[5].astype("i2")), npy(rows[6]) + b"x"]
    files.append(npy(np.asfortranarray(rows[7])))
    samples = [
        {"t.npy": file, "raw": row.astype(">u2").tobytes()} for file, row in zip(files, rows, strict=True)
    ]
    ds = tfd.Dataset(write_documents(tmp_path / name, samples))

    def batches(long, mode):
        monkeypatch.setattr(packing, "LONG", long)
        options = {"dtype": {"raw": ">u2"}, "shape": {"raw": shape}, "eos": {"t.npy": 7}, "mode": mode}
        packed = tfd.pack(ds, ["t.npy", "raw"], 7, **options)
        assert packed._view.long.documents.tolist() == [0, 2, 3, 4, 5, 6, 7] * (long == 20)
        return [plain(batch) for batch in tfd.Loader(pickle.loads(pickle.dumps(packed)), 9, threads=0)]

    for mode in "fit", "split":
        assert batches(20, mode) == batches(10**6, mode)


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_all_that_rows_need_of_a_remote_member_is_read_ahead(tmp_path, monkeypatch, name):
    path = write_documents(tmp_path / name, [{"npy": npy(np.arange(1, 40_001))}])
    with fsspec.open(url := f"memory://{tmp_path.name}/{name}", "wb") as file:
        file.write(path.read_bytes())
    packed = tfd.pack(tfd.Dataset(url), "npy", 500)
    assert len(packed._view.long.documents) == 1
    monkeypatch.delattr("tfd._read.external.ExternalShards.read_many")
    with tfd.Loader(packed, 8) as loader:
        assert sorted(np.concatenate([batch["npy"] for batch in loader]).flat) == list(range(1, 40_001))


def test_a_range_of_a_member_is_bounded_and_its_header_is_checked(tmp_path):
    path = write_documents(tmp_path / "a.tar", [{"bin": b"0123456789"}])
    table = tfd.Dataset(path)._view.table

    def read(start, size):
        return bytes(table.read_ranges("x;bin", *np.array([[0], [start], [size]]))[0])

    assert read(7, 3) == b"789"
    with pytest.raises(ValueError, match="outside"):
        read(7, 4)
    flip(path, 140, 1)
    with pytest.raises((tfd.CorruptDataError, tfd.StaleIndexError), match=r"a\.tar"):
        read(7, 3)


def test_pieces_are_read_from_either_side_of_a_join(tmp_path):
    rows = np.arange(80_000).reshape(4, -1)
    a, b, labels = (
        tfd.Dataset(write_documents(tmp_path / f"{name}.tar", samples))
        for name, samples in [
            ("a", [{"npy": npy(row)} for row in rows]),
            ("b", [{"npy": npy(-row)} for row in rows]),
            ("labels", [{"cls": b"1"}] * 4),
        ]
    )
    for other, sign in (labels, 1), (b, -1):
        packed = tfd.pack(tfd.join(a[::-1], other)[1::2], "npy", 1000, seed=None, mode="split")
        assert packed._view.long.documents.tolist() == [0, 1]
        assert np.array_equal(packed.get_batch(np.arange(40))["npy"].reshape(2, -1), sign * rows[[2, 0]])


def as_json(path, rows):
    return tfd.Dataset(write_documents(path, [{"json": json.dumps({"t": r}).encode()} for r in rows]))


@pytest.mark.parametrize("mode", ["fit", "split"])
@pytest.mark.parametrize("kind", ["json", "tfds", "join", "kept", "both sides", "mix"])
def test_an_epoch_reads_no_long_document_whole(tmp_path, monkeypatch, kind, mode):
    rows = [list(range(start, start + size)) for start, size in [(1, 91), (100, 3), (200, 70), (300, 45)]]

    def keyed(name, numbers, feature, sign=1):
        records = [example(key=b"%d" % n, **{feature: [sign * t for t in rows[n]]}) for n in numbers]
        return tfd.Dataset(write_records(tmp_path / f"{name}.tfrecord", records))

    names, options = ["t"], {}
    if kind == "tfds":
        schema = tfds_metadata.group(t=tfds_metadata.tensor("int32", -1))
        tfds_metadata.prepare(tmp_path / "toy", schema, {"train": [[{"t": row} for row in rows]]})
        ds = tfd.TFDSDataset(tmp_path / "toy", split="train")
    elif kind in ("json", "mix"):
        ds, names, options = as_json(tmp_path / "a.tar", rows), ["json"], {"item": "t"}
        ds = tfd.mix([ds[:1], ds[1:]], [1, 3], source_column="from") if kind == "mix" else ds
    elif kind == "kept":
        ds = tfd.join(keyed("a", range(4), "t"), keyed("b", [3, 0], "t", -1), on_missing="keep")
    else:
        ds = tfd.join(keyed("a", range(4), "u", -1), keyed("b", [3, 0, 2, 1], "t"))
        names = ["t", "u"] if kind == "both sides" else names
    sizes, original = [], Tokens.read

    def counted(*arguments):
        sizes.extend((whole := original(*arguments)).lengths.tolist())
        return whole

    def epoch(long):
        monkeypatch.setattr(packing, "LONG", long)
        packed = pickle.loads(pickle.dumps(tfd.pack(ds, names, 7, mode=mode, eos={names[0]: 9}, **options)))
        return [(plain(b), b[names[0]].dtype) for b in tfd.Loader(packed, 2, threads=0, remainder="keep")]

    expected = epoch(10**6)
    monkeypatch.setattr(pieces, "LONG", 20)
    monkeypatch.setattr(Tokens, "read", counted)
    assert epoch(20) == epoch(20) == expected
    assert all(sizes.count(size) <= 1 for size in (91, 70, 45))


def test_copied_tokens_follow_a_member_that_is_written_again(tmp_path):
    for token in 1, 2:
        packed = tfd.pack(as_json(tmp_path / "a.tar", [[token] * 20_000]), "json", 100, item="t")
        assert packed[7]["json"].tolist() == [token] * 100


def test_opening_a_plan_again_checks_few_files(tmp_path, monkeypatch):
    tfd.pack(ds := sources(tmp_path)[0], "t", 8)
    checked = []
    monkeypatch.setattr(Container, "is_valid", lambda file: not checked.append(file.path))
    tfd.pack(ds, "t", 8)
    assert len(checked) <= 4


@pytest.mark.parametrize("features", [None, ["b;a", "c"], ["c", "a"]])
def test_tars_read_together_give_what_each_does(tmp_path, monkeypatch, features):
    fields = ["ac", "cba", "bc"]
    each = [
        tfd.Dataset(
            write_documents(
                tmp_path / f"{own}.tar", [{f: f"{own}{f}{n}".encode() for f in own} for n in range(5)]
            ),
            features,
        )
        for own in fields
    ]

    def batches():
        ds = tfd.concat([each[0], each[1][::-1], each[2]])
        results = []
        for positions in [[9, 0, 7, 0, 3], [6], [12, 1, 8, 14]]:
            try:
                results += [plain(ds.get_batch(positions)), list(ds.select(positions))]
            except tfd.SchemaError as error:
                results.append(str(error))
        return results

    together = batches()
    monkeypatch.setattr(files.Records, "together", View.together)
    assert together == batches()


def test_small_arrays_of_any_layout_are_stacked(tmp_path):
    grid = np.arange(6, dtype=np.float16).reshape(2, 3)
    arrays = {"plain": grid, "turned": grid.T, "gaps": grid[:, ::2], "none": grid[:0], "one": np.array(True)}
    batch = sources(tmp_path)[0].map(lambda sample: arrays).get_batch([0, 1])
    for name, array in arrays.items():
        assert np.array_equal(batch[name], [array] * 2) and batch[name].dtype == array.dtype
        assert batch[name].flags.writeable
