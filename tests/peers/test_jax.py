"""tfd.jax.Loader, on 4 CPU devices in this process, and on 2 processes that meet on loopback."""

import collections
import itertools
import json
import os
import re
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tfd
from tests.support import ROOT, meshes, run_example, start_python
from tests.support.orders import alone  # noqa: F401
from tests.support.training import COUNT, add_noise, tfrecords

# JAX reads these when it starts, which no module does on being imported.
os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")
jax = pytest.importorskip("jax")
jax.config.update("jax_num_cpu_devices", 4)
from jax.sharding import Mesh, NamedSharding, PartitionSpec  # noqa: E402

Pair = collections.namedtuple("Pair", "first second")


def split(*spec):
    return NamedSharding(Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model")), PartitionSpec(*spec))


def first(ds, transform=None, sharding=None, **options):
    sharding = sharding or split("data")
    return next(iter(tfd.jax.Loader(ds, 4, sharding, transform=transform, shuffle=False, **options)))


@pytest.fixture
def ds(tmp_path):
    return tfrecords(tmp_path)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The data, and what a job of two processes read of it."""
    pytest.importorskip("orbax.checkpoint")
    tfrecords(folder := tmp_path_factory.mktemp("job"))
    ds = meshes.noisy(folder)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    code = "import sys; from tests.support.meshes import main; main(*sys.argv[1:])"
    env = {"JAX_NUM_CPU_DEVICES": "4"} | {name: "" for name in os.environ if name.lower().endswith("_proxy")}
    processes = [start_python(code, address, number, folder, env=env) for number in range(2)]
    try:
        with ThreadPoolExecutor() as pool:  # One that waits on a full pipe would hold up the other.
            outputs = list(pool.map(lambda process: process.communicate(timeout=240), processes))
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], "\n".join(text for _, text in outputs)
    return ds, [json.loads((folder / f"{number}.json").read_text()) for number in range(2)]


def samples(batches):
    """Each batch's rows, in an order that does not depend on the mesh."""
    columns = ([np.asarray(b[name]).tolist() for name in sorted(b) if name != "key"] for b in batches)
    return [sorted(zip(*batch, strict=True)) for batch in columns]


def expected(ds, order, **options):
    options |= {"remainder": "pad" if order == "unshuffled" else "drop"} | meshes.ORDERS[order]
    return samples(tfd.Loader(ds, meshes.BATCH, **options))


ON_ANY_MESH = [order for order in meshes.ORDERS if order != "stream buckets"]


@pytest.mark.parametrize("case", [*meshes.LAYOUTS, "resumed"])
def test_stream_buckets_depend_on_the_mesh_but_give_each_sample_once(job, case):
    ours, theirs = (report[f"{case}, stream buckets"] for report in job[1])
    assert ours == theirs and all(len({n % 2 for n in batch["id"]}) == 1 for batch in ours)
    real = [n for batch in ours for n in np.compress(batch["__mask__"], batch["id"])]
    assert sorted(real) == sorted([*range(meshes.COUNT)] * (1 + (case == "resumed")))


@pytest.mark.parametrize("order", ON_ANY_MESH)
@pytest.mark.parametrize("layout", meshes.LAYOUTS)
def test_every_mesh_gets_the_global_batches_of_one_loader(job, layout, order):
    ds, reports = job
    ours, theirs = (report[f"{layout}, {order}"] for report in reports)
    assert ours == theirs and samples(ours) == expected(ds, order)


@pytest.mark.parametrize("order", ON_ANY_MESH)
def test_an_orbax_checkpoint_resumes_on_other_meshes(job, order):
    ds, reports = job
    assert [samples(report[f"resumed, {order}"]) for report in reports] == [expected(ds, order, epochs=2)] * 2


def test_shapes_that_would_differ_among_processes_are_refused(job):
    for report in job[1]:
        (padded, fixed, varying), with_the_same_rows = report["errors"]
        assert "'pair' is padded" in padded and fixed is None and "changed its shape" in varying
        assert with_the_same_rows == [None] * 3


def test_an_evaluation_sees_every_sample_once(ds):
    loader = tfd.jax.Loader(ds, 8, split("data"), shuffle=False)
    assert (len(loader), loader.batch_size) == (6, 8)
    assert [n for batch in loader for n in batch["id"][batch["__mask__"]].tolist()] == list(range(COUNT))


def test_columns_keep_their_nesting_and_only_numbers_move(ds):
    def nest(batch):
        ids = batch["id"]
        ragged = tfd.Ragged(np.arange(6), [0, 1, 1, 3, 6])
        host = [
            ids.astype(object),
            ids.astype("S2"),
            ids.astype("m8[s]"),
            ragged,
            np.array(0.1),
            "text",
            None,
        ]
        numbers = Pair(ids.astype(jax.numpy.bfloat16), (ids > 1, [jax.numpy.asarray(ids), ids.astype(">i2")]))
        return {"numbers": numbers, "tokens": collections.UserDict(ids=ids), "host": host}

    batch = first(ds, nest)
    numbers = jax.tree.leaves([batch["numbers"], batch["tokens"]["ids"], batch["__mask__"]])
    assert [str(column.dtype) for column in numbers] == [
        "bfloat16",
        "bool",
        "int32",
        "int16",
        "int32",
        "bool",
    ]
    assert all(column.sharding == split("data") for column in numbers)
    assert batch["numbers"].first.tolist() == batch["numbers"].second[1][1].tolist() == [0, 1, 2, 3]
    assert list(map(type, batch["host"])) == [*[np.ndarray] * 3, tfd.Ragged, np.ndarray, str, type(None)]


def test_other_axes_are_split_where_a_column_has_them(ds):
    batch = first(ds, sharding=split("data", "model"))
    assert (batch["pair"].sharding, batch["id"].sharding) == (split("data", "model"), split("data"))
    assert batch["pair"].tolist() == [[n + 0.5, -1] for n in range(4)]
    for sharding in (split(), split(None, "model"), jax.sharding.SingleDeviceSharding(jax.devices()[1])):
        column = first(ds, sharding=sharding)["pair"]
        assert column.sharding == sharding and column.tolist() == batch["pair"].tolist()


@pytest.mark.parametrize(
    "fits, changes",
    [
        (-(2**31), 2**31),
        (np.uint64(2**32 - 1), np.uint64(2**32)),
        (np.nan, 2.0**24 + 1),
        (np.inf, 1e300),
        (1j, 1e300j),
    ],
)
def test_no_number_is_changed(ds, fits, changes):
    def column(value):
        return first(ds, lambda batch: {"a": {"b": np.full(4, value)}})["a"]["b"]

    np.testing.assert_array_equal(np.asarray(column(fits)), fits)
    with pytest.raises(tfd.SchemaError, match=re.escape("batch['a']['b']") + ".*jax_enable_x64"):
        column(changes)
    jax.config.update("jax_enable_x64", True)
    try:
        assert column(changes).tolist() == [changes] * 4
    finally:
        jax.config.update("jax_enable_x64", False)


@pytest.mark.parametrize(
    "size, options, told",
    [
        (5, {}, "batch of 5"),
        (0, {}, "batch_size"),
        (tfd.Budget([1], 4), {}, "differ in rows"),
        (4, {"remainder": "keep"}, "equal shards"),
        (4, {"remainder": "spread"}, "equal shards"),
        (4, {"world_size": 1}, "Leave out rank"),
        (4, {"sharding": PartitionSpec("data")}, "NamedSharding"),
    ],
)
def test_what_cannot_be_a_global_batch_is_refused(ds, size, options, told):
    with pytest.raises(tfd.InputError, match=told):
        tfd.jax.Loader(ds, size, **{"sharding": split("data"), **options})


def test_a_column_that_does_not_fit_is_named(ds):
    with pytest.raises(tfd.SchemaError, match=r"batch\['x'\], of shape \(4, 3\)"):
        first(ds, lambda batch: {"x": np.zeros((4, 3))}, split("data", "model"))
    with pytest.raises(tfd.SchemaError, match=r"batch\['x'\] has 2 rows for 4"):
        first(ds, lambda batch: {"x": batch["id"][:2]}, remainder="drop")


def test_the_next_batch_is_on_the_devices_but_not_in_the_state(ds):
    loader = tfd.jax.Loader(ds, 4, split("data"), transform=lambda b: np.ones((4, 77), bool), threads=0)
    threads = threading.active_count()
    for _ in loader:
        deadline = time.monotonic() + 10
        while sum(array.shape == (4, 77) for array in jax.live_arrays()) != 2:
            assert time.monotonic() < deadline
        assert loader.state_dict()["position"] == 4
        break
    assert threading.active_count() <= threads
    assert len(list(loader)) == COUNT // 4 - 1


@pytest.mark.parametrize(
    "error, fail", [(ZeroDivisionError, lambda: 1 // 0), (tfd.SchemaError, lambda: 2**40)]
)
def test_an_error_comes_at_its_own_step(ds, error, fail):
    ds = ds.map(lambda sample: fail() if sample["id"] == 9 else sample["id"])
    loader, seen = tfd.jax.Loader(ds, 4, split("data"), shuffle=False), []
    with pytest.raises(error):
        for ids, _ in loader:
            seen += ids.tolist()
    assert seen == list(range(8)) and loader.state_dict()["position"] == 8


def test_skipped_samples_are_masked(ds):
    with pytest.warns(tfd.DataWarning, match="k2"):
        _, mask = first(ds.map(lambda sample: 1 // (int(sample["id"]) - 2)), on_error="skip")
    assert mask.tolist() == [True, True, False, True]


def without_noise(batch):
    return batch["id"], batch["noise"] >> 32


def test_workers_are_not_forked(ds, monkeypatch):
    monkeypatch.delattr(os, "fork")
    options = {"transform": without_noise, "epochs": 2}
    with tfd.jax.Loader(ds.random_map(add_noise), 4, split("data"), workers=1, **options) as loader:
        assert np.array_equal(list(loader), list(tfd.Loader(loader.dataset, 4, **options)))


def test_set_epoch_in_a_loop_drops_the_batch_ahead(ds):
    loader, plain = tfd.jax.Loader(ds, 4, split("data")), tfd.Loader(ds, 4)
    batches = iter(loader)
    assert len(list(itertools.islice(batches, 2))) == 2
    for each in (loader, plain):
        each.set_epoch(5)
    assert samples(batches) == samples(plain)


def test_the_guide_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"(?ms)^```python\n(.*?)^```", (ROOT / "docs/guides/jax.md").read_text())
    exec("\n".join(blocks), namespace := {})
    assert namespace["loader"].epoch == 1


def test_the_example_resumes_on_other_devices(tmp_path, monkeypatch):
    pytest.importorskip("orbax.checkpoint")
    outputs = []
    for devices, folder, epochs in ((4, "whole", "2"), (4, "parts", "1"), (2, "parts", "2")):
        monkeypatch.setenv("JAX_NUM_CPU_DEVICES", str(devices))
        outputs.append(run_example("train_jax.py", tmp_path, folder, epochs).splitlines())
    assert outputs[2][0] == "Resuming after step 25" and outputs[2][-1].startswith("Epoch 1: step 62,")
    whole, resumed = (np.array(lines[-1].split()[-4:], float) for lines in outputs[::2])
    assert np.allclose(whole, resumed, atol=2e-4) and np.allclose(whole, [2, -1, 0.5, 3], atol=0.4)


def test_fractions_are_rounded_as_jax_does():
    sharding = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    assert next(iter(tfd.jax.Loader([0.1], 1, sharding))).tolist() == [np.float32(0.1)]
