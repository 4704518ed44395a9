"""Records that are not Examples, read by a function or as bytes in place of a spec."""

import gzip
import pickle
import shutil

import numpy as np
import pytest
from google.protobuf.descriptor_pb2 import EnumValueDescriptorProto as Message
from google.protobuf.internal import api_implementation
from google.protobuf.message import DecodeError

import tfd
from tests.support import example, flip, frame, offsets, records_sha256, write_records
from tests.support import tar as tars
from tests.support.servers import Server

COUNT = 600
MESSAGES = [Message(name=f"scenario {n} " * 20, number=n) for n in range(COUNT)]
PAYLOADS = [message.SerializeToString() for message in MESSAGES]
ORDERS = [{"shuffle": False}, {"shuffle": True}, {"shuffle": "stream", "lanes": 4, "run_length": 25}]

pytestmark = pytest.mark.filterwarnings("ignore:In each epoch this shuffle")


def as_arrays(record):
    number = Message.FromString(record).number
    return {"n": number, "xy": np.full(2, number, np.float32)}


def numbers(batches):
    return [batch["n"].tolist() for batch in batches]


@pytest.fixture
def files(tmp_path):
    """The halves, in files whose names sort the other way round."""
    halves = {"b": PAYLOADS[: COUNT // 2], "a": PAYLOADS[COUNT // 2 :]}
    return [write_records(tmp_path / f"{name}.tfrecord", half) for name, half in halves.items()]


def test_a_function_parses_each_record(files):
    ds = tfd.Dataset(files, Message.FromString)
    assert (list(ds), ds[-1], ds.raw(7), ds[5:].raw(2)) == (MESSAGES, MESSAGES[-1], PAYLOADS[7], PAYLOADS[7])
    assert ds.get_batch([400, 2]).tolist() == [MESSAGES[400], MESSAGES[2]]
    if api_implementation.Type() != "python":  # Pure-Python protobuf's FromString cannot be pickled.
        assert pickle.loads(pickle.dumps(ds))[3] == MESSAGES[3]
    assert ds.map(lambda message: message.number).get_batch([9, 1]).tolist() == [9, 1]
    with pytest.raises(tfd.SchemaError, match="mapped sample has no record"):
        ds.map(str).raw(0)


@pytest.mark.parametrize(("copy", "kind"), [(True, bytes), (False, memoryview)])
def test_bytes_are_given_as_they_are(tmp_path, io, copy, kind):
    payloads = [b"", b"\0", b"ends in zeros\0\0", example(a=1), bytes(range(256)) * 999]
    ds = tfd.Dataset(write_records(tmp_path / "a.tfrecord", payloads), bytes, copy=copy, io=io)
    twice = tfd.concat([ds, ds])
    for read in (list(ds), [ds[i] for i in range(5)], ds.get_batch(range(5)), twice.get_batch(range(5, 10))):
        assert list(read) == payloads and set(map(type, read)) == {kind}
    assert ds.get_batch([]).shape == (0,)


@pytest.mark.parametrize("order", ORDERS, ids=str)
@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_a_loader_reads_ahead_from_a_server(order, suffix):
    data = b"".join(map(frame, PAYLOADS))
    with Server() as server:
        url = server.add(f"a.tfrecord{suffix}", gzip.compress(data) if suffix else data)
        ds = tfd.Dataset(url, as_arrays)
        expected = [batch.tolist() for batch in tfd.Sampler(ds, 20, **order)]
        server.requests.clear()
        assert numbers(tfd.Loader(ds, 20, **order)) == expected
        assert len(server.requests) < 10
        batches = tfd.Loader(tfd.Dataset(url, bytes), 20, **order)
        assert [batch.tolist() for batch in batches] == [[PAYLOADS[n] for n in each] for each in expected]


@pytest.mark.parametrize("order", ORDERS, ids=str)
def test_a_saved_state_resumes(files, order):
    first, second = (tfd.Loader(tfd.Dataset(files, as_arrays), 20, **order) for _ in range(2))
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    rest = numbers(batches)
    assert numbers(second) == rest and len(rest) == COUNT // 20 - 1


@pytest.mark.parametrize("start_method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_parse_what_was_read_ahead(start_method):
    with Server() as server:
        ds = tfd.Dataset(server.add("a.tfrecord", b"".join(map(frame, PAYLOADS))), Message.FromString)
        server.requests.clear()
        with tfd.Loader(ds, 20, shuffle=False, workers=1, start_method=start_method) as loader:
            assert [message for batch in loader for message in batch] == MESSAGES
        assert len(server.requests) < 10


def test_bad_records_are_named_or_skipped(tmp_path):
    payloads = [*PAYLOADS[:3], b"\xff", *PAYLOADS[4:8]]
    path = write_records(tmp_path / "a.tfrecord", payloads)
    flip(path, offsets(payloads)[5] + 20)
    with pytest.warns(tfd.DataWarning):
        ds = tfd.Dataset(path, as_arrays, on_corrupt="skip")
    with pytest.raises(DecodeError) as caught:
        ds.get_batch([2, 3])
    assert f"record 3 of {path}" in caught.value.__notes__[0]
    with pytest.warns(tfd.DataWarning, match="record 3"):
        (batch,) = tfd.Loader(ds, 7, shuffle=False, on_error="skip")
    assert set(batch["n"].tolist()) == {0, 1, 2, 4, 6, 7}


def test_damage_after_indexing_is_found(files):
    ds = tfd.Dataset(files, bytes)
    flip(files[0], 20)
    for read in (lambda: ds[0], lambda: ds.get_batch([1, 0])):
        with pytest.raises(tfd.CorruptDataError):
            read()


def test_other_views(files, tmp_path):
    ds = tfd.Dataset(files, as_arrays)
    path = write_records(tmp_path / "e.tfrecord", [example(n=-1, xy=[0.5, 0.5])])
    spec = {"n": tfd.FixedLenFeature([], "int64"), "xy": tfd.FixedLenFeature([2], "float32")}
    both = tfd.concat([ds[::-2].select([1, 0]), tfd.Dataset(path, spec)])
    assert both.get_batch([2, 0, 1])["xy"][:, 1].tolist() == [0.5, 597, 599]
    raw = tfd.Dataset(files, bytes)
    mixed = tfd.mix([raw[:4], raw[-4:]], [1, 1])
    assert sorted(mixed.get_batch(range(8))) == sorted(PAYLOADS[:4] + PAYLOADS[-4:])


@pytest.mark.parametrize("features", [bytes, as_arrays])
def test_there_are_no_keys_or_columns(files, features):
    ds = tfd.Dataset(files, features)
    for ask in (
        lambda: ds.key(0),
        lambda: ds.positions(["a"]),
        lambda: ds.split({"a": 0.5, "b": 0.5}),
        lambda: tfd.Dataset(files, features, key="name"),
    ):
        with pytest.raises(tfd.SchemaError, match="not an Example. Such records have no keys"):
            ask()
    for ask in (lambda: ds.column("n"), lambda: ds.lengths("n", default=0), lambda: tfd.pack(ds, ["n"], 8)):
        with pytest.raises(tfd.Error, match="not an Example|columns are read from Examples"):
            ask()


def test_examples_keep_their_keys(tmp_path):
    payloads = [example(key="a", n=1), example(key="b", n=2)]
    ds = tfd.Dataset(write_records(tmp_path / "a.tfrecord", payloads), len)
    assert (ds.key(1), ds.positions(["b"]).tolist(), ds[1]) == ("b", [1], len(payloads[1]))
    raw = tfd.Dataset(ds.files, bytes)
    assert ["b" in raw, "c" in raw, payloads[0] in raw] == [True, False, True]
    assert raw.column("n").tolist() == [1, 2]


def test_other_readers_say_what_to_do(files, tmp_path):
    with pytest.raises(tfd.SchemaError, match=r"not an Example.*YourMessage.FromString"):
        tfd.Dataset(files)[0]
    with pytest.raises(tfd.SchemaError, match="features is a dict of specs"):
        tfd.TFRecordRandomAccess(write_records(tmp_path / "k.tfrecord", [example(key="a")])).get_batch(
            ["a"], bytes
        )
    (path := tmp_path / "a.tar").write_bytes(tars.member("a.txt", b"x") + tars.END)
    with pytest.raises(tfd.InputError, match=r"a\.tar is a tar archive.*\.map\(function\)"):
        tfd.Dataset(path, bytes)


@pytest.mark.parametrize(
    "name",
    [
        "grain__morris_sequence_first_5.tfrecord",
        "magenta__tfrecord_iterator_test.tfrecord",
        "nucleus__test.sam.golden.tfrecord",
        "nucleus__test_features.gff.tfrecord.gz",
        "nucleus__test_reads.fastq.tfrecord.gz",
        "tfagents__events.out.tfevents.1599310762",
    ],
)
def test_files_of_other_producers(samples, expected, tmp_path, run, name):
    path = shutil.copy(samples / "tfrecord" / name, tmp_path)
    batches = tfd.Loader(tfd.Dataset(path, bytes), 2, shuffle=False, remainder="keep")
    digest = records_sha256([record for batch in batches for record in batch])
    assert digest in expected[f"tfrecord/{name}"].values()
    assert b"is not an Example" in run("info", path).data


@pytest.mark.slow
def test_torch_and_jax(files):
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
    import tfd.jax
    import tfd.torch

    ds = tfd.Dataset(files, as_arrays)
    batch = next(iter(tfd.torch.DataLoader(ds, 4, shuffle=False, num_workers=1)))
    assert torch.equal(batch["xy"][:, 0], torch.arange(4.0))
    assert list(next(iter(tfd.torch.DataLoader(tfd.Dataset(files, bytes), 4, shuffle=False)))) == PAYLOADS[:4]
    sharding = jax.sharding.NamedSharding(jax.make_mesh((1,), ("data",)), jax.sharding.PartitionSpec("data"))
    batch = next(iter(tfd.jax.Loader(ds, 4, sharding, shuffle=False)))
    assert isinstance(batch["xy"], jax.Array) and batch["n"].tolist() == [0, 1, 2, 3]
