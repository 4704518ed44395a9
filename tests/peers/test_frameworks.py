"""tfd.torch.DataLoader under Lightning, Accelerate and transformers, on one rank and on two."""

import importlib.util
import json
import os
import sys

import pytest

from tests.support import start_python
from tests.support.training import COUNT, tfrecords

if not all(map(importlib.util.find_spec, ["lightning", "accelerate", "transformers"])):
    pytest.skip("needs lightning, accelerate and transformers", allow_module_level=True)


EVERY = list(range(COUNT))
each_framework = pytest.mark.parametrize("framework", ["lightning", "accelerate", "transformers"])


@pytest.fixture(scope="module", params=[1, 2])
def ranks(request, tmp_path_factory):
    """What each rank of one job has seen."""
    folder, size = tmp_path_factory.mktemp("job"), request.param
    tfrecords(folder)
    code = "import sys; from tests.support.frameworks import main; main(*sys.argv[1:])"
    env = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    assert "RANK" not in os.environ
    jobs = [start_python(code, folder, rank, size, env=env) for rank in range(size)]
    try:
        for job in jobs:
            _, errors = job.communicate(timeout=240)
            assert job.returncode == 0, errors[-3000:]
    finally:
        for job in jobs:
            job.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(size)]


def rows_of(runs, epoch):
    return [tuple(row) for run in runs for at, batch in run if at == epoch for row in batch]


@each_framework
def test_each_epoch_has_every_sample_once_in_a_new_order_with_new_noise(ranks, framework):
    runs = [rank[framework]["whole"]["trained"] for rank in ranks]
    epochs = [rows_of(runs, epoch) for epoch in range(3)]
    assert len({len(run) for run in runs}) == 1
    assert [sorted(n for n, _ in epoch) for epoch in epochs] == [EVERY] * 3
    assert len({tuple(n for n, _ in epoch) for epoch in epochs}) == 3
    assert len({noise for epoch in epochs for _, noise in epoch}) == 3 * COUNT


@each_framework
def test_a_resumed_run_matches_an_uninterrupted_one(ranks, framework):
    for rank in ranks:
        for step, resumed in rank[framework]["resumed"].items():
            assert resumed == rank[framework]["whole"]["trained"][int(step) :], step


@pytest.mark.parametrize("framework, epochs", [("lightning", 3), ("accelerate", 1)])
def test_validation_is_whole(ranks, framework, epochs):
    runs = [rank[framework]["whole"]["validated"] for rank in ranks]
    assert [sorted(n for n, _ in rows_of(runs, epoch)) for epoch in range(epochs)] == [EVERY] * epochs


@pytest.mark.parametrize("framework", ["accelerate", "transformers"])
def test_gathered_results_have_no_padding(ranks, framework):
    assert [rank[framework]["gathered"] for rank in ranks] == [EVERY] * len(ranks)


@each_framework
def test_the_plain_loader_and_sampler_work_or_point_to_tfd_torch(ranks, framework):
    assert all(complaints for rank in ranks for complaints in rank[framework]["complaints"])


def test_lightning_s_limited_epochs_are_the_starts_of_whole_ones(ranks):
    for run in (rank["lightning"] for rank in ranks):
        whole = run["whole"]["trained"]
        assert run["limited"] == [
            step for epoch in range(3) for step in [s for s in whole if s[0] == epoch][:3]
        ]
        assert run["limited and resumed"] == run["limited"][3:]


def test_lightning_predicts_each_sample_once_and_knows_its_position(ranks):
    pairs = [rank["lightning"]["predicted"] for rank in ranks]
    assert sorted(n for predicted, _ in pairs for batch in predicted for n in batch) == EVERY
    assert all(predicted == positions for predicted, positions in pairs)


def test_accelerate_syncs_gradients_at_each_epoch_s_end(ranks):
    syncs = ranks[0]["accelerate"]["whole"]["syncs"]
    steps = len(syncs) // 3
    assert steps % 4 and syncs == [step % 4 == 0 or step == steps for step in range(1, steps + 1)] * 3
