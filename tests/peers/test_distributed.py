"""Jobs of two processes, under JAX and under torchrun. They meet through files and on loopback."""

import contextlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading

import numpy as np
import pytest

import tfd
from tests.support import ROOT, run_python, start_python

torch = pytest.importorskip("torch")

TRAIN = ROOT / "examples" / "train.py"


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    for name in list(os.environ):
        if name in ("RANK", "WORLD_SIZE") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")  # That store listens on every interface.
    monkeypatch.setenv("RES_OPTIONS", "attempts:0")  # torchrun looks up the host's name: keep that off DNS.
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("TPU_SKIP_MDS_QUERY", "1")


@contextlib.contextmanager
def torchrun(folder, *script):
    """A running job of two ranks, which is stopped if it takes too long or the test fails."""
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder / 'agents'}"]
    command += ["--local-addr=127.0.0.1", f"--log-dir={folder / 'logs'}", *map(str, script)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        watchdog = threading.Timer(120, job.terminate)
        watchdog.start()
        try:
            yield job
        finally:
            watchdog.cancel()
            job.terminate()


def assert_shared_out(reports):
    """Each report is (rank, world size, batches) of a Sampler(20, 2) that was told nothing of the job."""
    assert [report[:2] for report in reports] == [[0, 2], [1, 2]]
    steps = [first + second for first, second in zip(reports[0][2], reports[1][2], strict=True)]
    assert steps == [batch.tolist() for batch in tfd.Sampler(20, 4)]


def test_tfd_imports_no_framework(tmp_path):
    code = """
        import importlib.util, sys, tfd
        names = {"torch", "torchdata", "jax", "grain", "tensorflow"}
        with tfd.TFRecordWriter(sys.argv[1]) as writer:
            writer.write({"n": 1})
        dataset = tfd.Dataset(sys.argv[1])
        assert len(list(tfd.Sampler(dataset, 1))) == len(list(tfd.Loader(dataset, 1))) == 1
        assert importlib.util.find_spec("torch") and not names & set(sys.modules)
    """
    run_python(code, tmp_path / "a.tfrecord")


def test_ranks_come_from_distributed_jax():
    pytest.importorskip("jax")
    code = """
        import json, sys, jax, tfd
        jax.config.update("jax_cpu_collectives_implementation", None)  # Gloo would bind the host's address.
        assert tfd.Sampler(20, 2).world_size == 1  # Must not start JAX's backend, or the next call fails.
        jax.distributed.initialize(
            sys.argv[1], 2, int(sys.argv[2]), cluster_detection_method="deactivate",
            coordinator_bind_address=sys.argv[1], initialization_timeout=60,
        )
        sampler = tfd.Sampler(20, 2)
        print(json.dumps([sampler.rank, sampler.world_size, [batch.tolist() for batch in sampler]]))
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    jobs = [start_python(code, address, rank) for rank in range(2)]
    try:
        outputs = [job.communicate(timeout=120) for job in jobs]
    finally:
        for job in jobs:
            job.kill()
    assert [job.returncode for job in jobs] == [0, 0], outputs
    assert_shared_out([json.loads(output.splitlines()[-1]) for output, _ in outputs])


RANKS = """
import json, os, sys, torch.distributed as dist, tfd

def report():
    sampler = tfd.Sampler(20, 2)
    return [sampler.rank, sampler.world_size, [batch.tolist() for batch in sampler]]

from_environment = report()
rank, size = int(os.environ.pop("RANK")), int(os.environ.pop("WORLD_SIZE"))
dist.init_process_group("gloo", sys.argv[1], rank=rank, world_size=size)
reports = [None] * size
dist.all_gather_object(reports, [from_environment, report()])
if rank == 0:
    print(json.dumps(reports))
dist.destroy_process_group()
"""


def test_ranks_come_from_torchrun_and_from_the_process_group(tmp_path):
    (tmp_path / "ranks.py").write_text(RANKS)
    with torchrun(tmp_path, tmp_path / "ranks.py", f"file://{tmp_path / 'ranks'}") as job:
        output = job.stdout.read()
        assert job.wait() == 0
    from_environment, from_group = zip(*json.loads(output.splitlines()[-1]), strict=True)
    assert_shared_out(from_environment)
    assert_shared_out(from_group)


def train_alone(folder, *options):
    done = subprocess.run(
        [sys.executable, TRAIN, folder, *options], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def parameters_of(model):
    return np.append(model["weight"].numpy(), model["bias"].numpy())


def unbroken_run(data):
    """The example's two epochs of gradient descent with momentum, in NumPy."""
    script = runpy.run_path(str(TRAIN))
    dataset = tfd.Dataset(data, script["FEATURES"]).random_map(script["jitter"])
    torch.manual_seed(0)
    parameters, velocity = parameters_of(torch.nn.Linear(4, 1).state_dict()), 0
    for batch in tfd.Loader(dataset, 8, remainder="pad", epochs=2):
        x = np.column_stack([batch["x"], np.ones(8)])
        velocity = 0.9 * velocity + 2 * ((x @ parameters - batch["y"]) * batch["__mask__"]) @ x / 8
        parameters = parameters - 0.01 * velocity
    return parameters


def test_training_killed_on_two_ranks_resumes_on_one(tmp_path):
    # With long keys an epoch's trace overfills the pipe, so the job cannot finish it before the kill.
    keys = [f"{number:090d}" for number in range(2003)]
    killed = tmp_path / "run"
    killed.mkdir()
    with tfd.TFRecordWriter(killed / "data.tfrecord") as writer:
        for key, x in zip(keys, np.random.default_rng(1).normal(size=(len(keys), 4)), strict=True):
            writer.write({"key": key, "x": x, "y": float(x.sum())})

    options = ["--epochs=2", "--save-every=20", "--trace"]
    meeting = f"--init-method=file://{tmp_path / 'ranks'}"
    with torchrun(tmp_path, TRAIN, killed, "--batch-size=4", meeting, *options) as job:
        lines = (json.loads(line) for line in job.stdout if line.startswith("{"))
        before = []
        for line in lines:
            before.append(line)
            if line["step"] == 50:
                break
        for pid in {line["pid"] for line in before}:
            os.killpg(pid, signal.SIGKILL)  # A rank leads a group, which holds its DataLoader's worker.
        before += lines
        assert job.wait() != 0
    assert {(line["rank"], line["epoch"]) for line in before} == {(0, 0), (1, 0)}

    saved = torch.load(killed / "checkpoint.pt")["step"]
    after = list(map(json.loads, train_alone(killed, "--batch-size=8", "--workers=0", *options)))
    assert saved >= 40
    assert (after[0]["epoch"], after[0]["step"]) == (0, saved + 1)
    learned = [line for line in before if line["step"] <= saved] + after
    for epoch in range(2):
        assert sorted(key for line in learned if line["epoch"] == epoch for key in line["keys"]) == keys

    # The global batches and their noise were those of an unbroken run, so the model is the same.
    model = torch.load(killed / "checkpoint.pt")["model"]
    np.testing.assert_allclose(parameters_of(model), unbroken_run(killed / "data.tfrecord"), atol=1e-5)
