"""Packing documents into rows."""

import hashlib
import io
import itertools
import pickle
import random

import numpy as np
import pytest

import tfd
from tests.support import example, write_records
from tests.support.tar import member, store
from tfd._read.views import packing

SPEC = {"tokens": tfd.VarLenFeature("int64")}
EOS = -7


def documents(sizes):
    """Every token is another number, from 1."""
    ends = np.cumsum(sizes).tolist()
    return [list(range(end - size + 1, end + 1)) for size, end in zip(sizes, ends, strict=True)]


def dataset(folder, docs, name="a"):
    payloads = [example(tokens=doc, weights=[token / 2 for token in doc]) for doc in docs]
    return tfd.Dataset(write_records(folder / f"{name}.tfrecord", payloads), SPEC)


def segments(ds, name="tokens", pad=0):
    """Each row's segments, after checking its ids, positions and padding."""
    rows = []
    for row in ds:
        ids = row["segment_ids"]
        used = np.count_nonzero(ids)
        assert ids[0] == 1 and set(np.diff(ids[:used])) <= {0, 1}
        assert (row[name][used:] == pad).all() and not row["positions"][used:].any()
        rows.append([row[name][ids == number].tolist() for number in range(1, ids.max() + 1)])
        assert row["positions"][:used].tolist() == [at for part in rows[-1] for at in range(len(part))]
    return rows


@pytest.mark.parametrize("seed", range(12))
def test_every_token_is_there_once(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(packing, "_STRETCH", 64)
    rng = random.Random(seed)
    length, eos = rng.choice([1, 7, 16, 130]), rng.choice([None, EOS])
    sizes = [
        rng.choice([0, 1, length - 1, length, 9 * length + 2, rng.randrange(length + 3)]) for _ in range(150)
    ]
    ds = dataset(tmp_path, docs := documents(sizes))
    docs = [doc + [eos] * (eos is not None) for doc in docs]
    cut = [doc[start : start + length] for doc in docs for start in range(0, len(doc), length)]
    fit = segments(tfd.pack(ds, "tokens", length, eos=eos, pad=-1, seed=seed), pad=-1)
    assert sorted(part for row in fit for part in row) == sorted(cut)

    flat = [token for doc in docs for token in doc]
    split = segments(tfd.pack(ds, "tokens", length, mode="split", eos=eos, seed=None))
    assert [token for row in split for part in row for token in part] == flat
    shuffled = segments(tfd.pack(ds, "tokens", length, mode="split", eos=eos, seed=seed))
    assert sorted(token for row in shuffled for part in row for token in part) == sorted(flat)
    assert len(split) == len(shuffled) == -(-len(flat) // length) and split != shuffled


def test_rows_are_nearly_full():
    sizes = np.random.default_rng(0).lognormal(6, 1.1, 100_000).astype(np.int64)
    ends = []
    list(packing._plan(sizes, packing.Packing((), 2048, "fit", False, 0), ends))
    assert sizes.sum() / (2048 * sum(map(len, ends))) > 0.995


@pytest.mark.parametrize("mode, digest", [("fit", "d03a32ecd0fa64c5"), ("split", "ba8961fc5410eb17")])
def test_what_a_seed_gives_never_changes(tmp_path, mode, digest):
    packed = tfd.pack(
        dataset(tmp_path, documents([n * n % 47 for n in range(900)])), "tokens", 32, mode=mode, seed=3
    )
    text = repr((segments(packed), tfd.Sampler(packed, 1).state_dict()["dataset"]))
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == digest


def test_several_features(tmp_path):
    ds = dataset(tmp_path, documents([2, 0, 3]))
    row = tfd.pack(ds[::2], ["tokens", "weights"], 8, eos={"tokens": 9}, pad={"weights": -1}, seed=None)[0]
    assert row["tokens"].tolist() == [1, 2, 9, 3, 4, 5, 9, 0]
    assert (row["weights"].dtype, row["weights"].tolist()) == ("f4", [0.5, 1, -1, 1.5, 2, 2.5, -1, -1])


def test_tokens_stored_as_bytes(tmp_path):
    arrays = [np.array(doc, "u2") for doc in documents([3, 0, 5])]
    expected = [[[1, 2, 3]], [[4, 5, 6, 7]], [[8]]]
    raw = tfd.Dataset(write_records(tmp_path / "a.tfrecord", [example(tokens=a.tobytes()) for a in arrays]))
    assert segments(tfd.pack(raw, "tokens", 4, dtype="uint16", seed=None)) == [[[1, 2, 3], [8]], expected[1]]
    with pytest.raises(tfd.SchemaError, match="dtype="):
        tfd.pack(raw, "tokens", 4)
    with pytest.raises(tfd.InputError, match="cannot hold"):
        tfd.pack(raw, "tokens", 4, dtype="uint16", pad=-100)
    members = []
    for number, array in enumerate(arrays):
        np.save(file := io.BytesIO(), array)
        members.append(member(f"{number}.ids.npy", file.getvalue()))
    packed = tfd.pack(tfd.Dataset(store(tmp_path / "a.tar", b"".join(members) + bytes(1024))), "ids.npy", 9)
    assert sorted(segments(packed, "ids.npy")[0]) == [[1, 2, 3], [4, 5, 6, 7, 8]]
    assert packed[0]["ids.npy"].dtype == "u2"


def test_bad_input(tmp_path):
    payloads = [example(tokens=[1, 2], labels=[1, 2]), example(tokens=[3], labels=[3, 4]), example(labels=5)]
    ds = tfd.Dataset(write_records(tmp_path / "a.tfrecord", payloads))
    with pytest.raises(tfd.SchemaError, match="record 2 .*'tokens' is missing"):
        tfd.pack(ds, "tokens", 4)
    with pytest.raises(tfd.SchemaError, match="differ in length in record 1 of"):
        tfd.pack(ds[:2], ["tokens", "labels"], 4)
    with pytest.raises(tfd.InputError, match="nothing to pack"):
        tfd.pack(ds[:0], "tokens", 4)
    with pytest.raises(tfd.InputError, match="computed"):
        tfd.pack(ds.map(dict), "labels", 4)
    for options in (
        {"length": 0},
        {"length": 2**25},
        {"length": 4, "mode": "x"},
        {"length": 4, "pad": {"x": 1}},
    ):
        with pytest.raises(tfd.InputError):
            tfd.pack(ds, "labels", **options)


def test_a_plan_is_made_once_and_old_ones_go(tmp_path, log):
    ds = dataset(tmp_path, documents([3, 5, 2, 9]))
    packed = tfd.pack(ds, "tokens", 8)
    log("building")
    assert segments(pickle.loads(pickle.dumps(packed))) == segments(tfd.pack(ds, "tokens", 8))
    assert not log("building")
    for seed in range(20):
        tfd.pack(ds, "tokens", 8, seed=seed)
    assert len(list(tmp_path.glob("*.pack-*"))) == 16
    assert segments(pickle.loads(pickle.dumps(packed))) == segments(packed)


@pytest.mark.parametrize("options", [{"shuffle": "stream"}, {"workers": 2, "start_method": "fork"}])
def test_a_loader_reads_packed_views_of_compressed_shards(tmp_path, options):
    docs = documents([n % 23 for n in range(200)])
    with tfd.TFRecordWriter(tmp_path / "a.tfrecord.gz") as writer:
        for doc in docs:
            writer.write({"tokens": np.array(doc, np.int64)})
    ds = tfd.Dataset(tmp_path / "a.tfrecord.gz", SPEC)
    packed = tfd.concat([tfd.pack(ds[:50], "tokens", 16), tfd.pack(ds[50:], "tokens", 16, mode="split")])
    with tfd.Loader(packed, 8, remainder="keep", **options) as loader:
        tokens = np.concatenate([batch["tokens"][batch["segment_ids"] > 0] for batch in loader])
    assert sorted(tokens.tolist()) == [token for doc in docs for token in doc]


def test_npy_files_in_records_lose_their_headers(tmp_path):
    np.save(file := io.BytesIO(), np.array([1, 2, 3], "u2"))
    payloads = [example({"ids.npy": file.getvalue(), "plain.npy": [4, 5]})]
    ds = tfd.Dataset(write_records(tmp_path / "a.tfrecord", payloads))
    for dtype in None, "uint16":
        assert segments(tfd.pack(ds, "ids.npy", 4, dtype=dtype), "ids.npy") == [[[1, 2, 3]]]
    assert segments(tfd.pack(ds, "plain.npy", 4), "plain.npy") == [[[4, 5]]]


@pytest.mark.parametrize("spec", [SPEC, {"tokens": tfd.FixedLenSequenceFeature([], "int64", True)}])
def test_a_join_may_have_tokens_of_another_width(tmp_path, spec):
    payloads = [example(key=f"k{n}", tokens=[token] * 2) for n, token in enumerate([1, 2, 2**40])]
    ds = tfd.Dataset(write_records(tmp_path / "a.tfrecord", payloads), spec)

    def packed(key):
        table = {"key": [key], "tokens": [np.array([7, 8], "i4")]}
        return tfd.pack(tfd.join(ds, table, on_missing="keep"), "tokens", 2, seed=None)

    assert [packed("k1")[row]["tokens"].tolist() for row in range(3)] == [[1, 1], [7, 8], [2**40] * 2]
    assert packed("k0")[1]["tokens"].dtype == "i4"
    with pytest.raises(tfd.SchemaError, match="another type"):
        packed("k0")[2]


def shortened(docs, length, overlong, eos=()):
    docs = [[*doc, *eos] for doc in docs]
    return [doc[:length] for doc in docs if doc and (overlong == "truncate" or len(doc) <= length)]


@pytest.mark.parametrize("overlong", ["truncate", "drop"])
@pytest.mark.parametrize("length, eos", [(1, None), (7, None), (2, EOS), (7, EOS)])
def test_overlong_documents_are_truncated_or_dropped(tmp_path, monkeypatch, overlong, length, eos):
    monkeypatch.setattr(packing, "_STRETCH", 32)
    sizes = random.Random(length).choices([0, 1, 2, length - 1, length, length + 1, 5 * length], k=50)
    ds = dataset(tmp_path, docs := documents([9] * 32 + sizes + [9] * 20))
    kept = shortened(docs, length, overlong, [eos] * (eos is not None))
    whole = [len(doc) + (eos is not None) for doc in docs]
    count, lost = sum(size > length for size in whole), sum(whole) - sum(map(len, kept))

    def pack(**options):
        with pytest.warns(
            tfd.DataWarning, match=f"{count} of 102 doc.* {lost} of {sum(whole):,} tok.* record 0 "
        ):
            return tfd.pack(ds, ["tokens", "weights"], length, overlong=overlong, **options)

    ends = eos and {"tokens": eos, "weights": eos / 2}
    for fit in pack(eos=ends), pickle.loads(pickle.dumps(pack(eos=ends))):  # The second plan is cached.
        assert sorted(part for row in segments(fit) for part in row) == sorted(kept)
        assert all((row["weights"] * 2 == row["tokens"]).all() for row in fit)
    split, flat = segments(pack(eos=ends, mode="split", seed=None)), [token for doc in kept for token in doc]
    assert [token for row in split for part in row for token in part] == flat
    assert len(split) == -(-len(flat) // length)


@pytest.mark.filterwarnings("error")
def test_a_state_is_for_one_overlong(tmp_path):
    ds = dataset(tmp_path, documents([3, 4, 2]))
    samplers = [
        tfd.Sampler(tfd.pack(ds, "tokens", 4, overlong=how), 1) for how in ("cut", "truncate", "drop")
    ]
    for saved, other in itertools.permutations(samplers, 2):
        saved.load_state_dict(saved.state_dict())
        with pytest.raises(tfd.InputError, match="arguments of pack"):
            other.load_state_dict(saved.state_dict())


def test_overlong_is_checked_and_must_leave_something(tmp_path):
    ds = dataset(tmp_path, documents([5, 0, 4]))
    with pytest.raises(tfd.InputError, match="overlong"):
        tfd.pack(ds, "tokens", 4, overlong="skip")
    for options in ({"length": 3}, {"length": 4, "eos": 0}):
        with pytest.raises(tfd.InputError, match="2 of 3 documents.*Nothing is left"):
            tfd.pack(ds, "tokens", overlong="drop", **options)


@pytest.mark.parametrize("shuffle", [True, "stream"])
def test_a_mix_of_packs_that_shorten_long_documents(tmp_path, shuffle):
    ds = dataset(tmp_path, docs := documents([3, 17_000, 300, 299, 20, 400]))
    with pytest.warns(tfd.DataWarning, match="3 of 6 documents"):
        packs = [tfd.pack(ds, "tokens", 300, eos=EOS, overlong=how) for how in ("truncate", "drop")]
    assert [pack._view.long.documents.tolist() for pack in packs] == [
        [1],
        [],
    ]  # Only that one is read in pieces.
    with tfd.Loader(tfd.mix(packs, resample=False), 4, shuffle=shuffle, remainder="keep") as loader:
        rows = [
            {name: column[at] for name, column in b.items()} for b in loader for at in range(len(b["tokens"]))
        ]
    kept = shortened(docs, 300, "truncate", [EOS]) + shortened(docs, 300, "drop", [EOS])
    assert sorted(part for row in segments(rows) for part in row) == sorted(kept)
