"""One script for each trainer, on one rank and on two, with PyTorch's loader and with ours."""

import functools
import importlib.util
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import start_python
from tests.support.trainers import CASES, COUNT, EPOCHS, cases
from tests.support.training import tfrecords

if not all(map(importlib.util.find_spec, ["lightning", "accelerate", "transformers"])):
    pytest.skip("needs lightning, accelerate and transformers", allow_module_level=True)

EVERY, SIZES = list(range(COUNT)), [1, 2]
each_size = pytest.mark.parametrize("size", SIZES)
each_case = pytest.mark.parametrize(
    "framework, size, name",
    [(framework, size, name) for framework in CASES for size in SIZES for name in cases(framework, size)],
)


def run_job(folder, size, frameworks):
    tfrecords(folder)
    code = "import sys; from tests.support.trainers.job import main; main(*sys.argv[1:])"
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback, "HF_HUB_OFFLINE": "1", "USE_TF": "0"}
    assert "RANK" not in os.environ
    jobs = [start_python(code, folder, rank, size, *frameworks, env=env) for rank in range(size)]
    with ThreadPoolExecutor() as threads:
        try:
            errors = list(threads.map(lambda job: job.communicate(timeout=900)[1][-4000:], jobs))
        finally:
            for job in jobs:
                job.kill()
    if any(job.returncode for job in jobs):
        return "\n".join(errors)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(size)]


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """Gives what each rank has seen of one case. A job runs when it is first needed."""
    job = functools.cache(lambda size, pair: run_job(tmp_path_factory.mktemp("job"), size, pair))

    def of(framework, size, name):
        pairs = ("lightning", "fabric"), ("accelerate", "transformers")
        ranks = job(size, pairs[framework in pairs[1]])
        if isinstance(ranks, str):
            pytest.fail(ranks, pytrace=False)
        return [rank[framework][name] for rank in ranks]

    return of


def without_samples(steps):
    counted = ("rows", "second", "evaluated")
    return [
        {
            name: bool(value) if name in counted[1:] else value
            for name, value in step.items()
            if name != "rows"
        }
        for step in steps
    ]


def ids(rows):
    return [n for n, _ in rows]


@each_case
def test_steps_and_learning_rates_are_pytorch_s(seen, framework, size, name):
    for rank in seen(framework, size, name):
        assert without_samples(rank["ours"]["steps"]) == without_samples(rank["pytorch"]["steps"])
        assert rank["ours"].get("sizes") == rank["pytorch"].get("sizes")
        assert len({step["rate"] for step in rank["ours"]["steps"]}) > 1


@pytest.mark.parametrize(
    "framework, name", [(framework, name) for framework in CASES for name in CASES[framework]]
)
def test_the_same_ranks_share_a_batch_as_with_pytorch(seen, framework, name):
    def shares(loader):
        first, second = ([ids(step["rows"]) for step in rank[loader]["steps"]] for rank in ranks)
        return first == second

    ranks, case = seen(framework, 2, name), CASES[framework][name]
    assert shares("ours") == (case.script.get("mesh") in ("tp", "cp"))
    # Lightning does not shard an IterableDataset, and PyTorch's weighted sampler draws anew on each rank.
    if case.options.get("epochs", 1) and not ("weights" in case.options and "mesh" in case.script):
        assert shares("ours") == shares("pytorch")


@each_case
def test_a_run_resumed_at_any_step_matches_an_unbroken_one(seen, framework, size, name):
    for rank in seen(framework, size, name):
        assert rank["resumed"]
        for checkpoint, (taken, steps) in rank["resumed"].items():
            assert steps == rank["ours"]["steps"][taken:], checkpoint


@each_case
def test_no_sample_is_trained_on_twice_with_the_same_random_numbers(seen, framework, size, name):
    options, script, count = CASES[framework][name]
    ranks = seen(framework, size, name)[: 1 if script.get("mesh") in ("tp", "cp") else size]
    steps = [step for rank in ranks for step in rank["ours"]["steps"]]
    is_padded = framework in ("accelerate", "transformers") and len(ranks) > 1 and not options
    for loader in ("rows", "second"):
        rows = [tuple(row) for step in steps for row in step[loader]]
        assert len(rows) - len(set(rows)) == (EPOCHS * 3 if is_padded and loader == "rows" else 0)
    is_cut = {"steps", "limit_train_batches"} & set(script) or script.get("combine") == "min_size"
    if not (is_cut or is_padded or "weights" in options or options.get("remainder") == "drop"):
        epochs = [
            [n for step in steps if step["epoch"] == e for n in ids(step["rows"])] for e in range(EPOCHS)
        ]
        assert list(map(sorted, epochs)) == [sorted([*range(count)] * options.get("epochs", 1))] * EPOCHS
        assert len(set(map(tuple, epochs))) == (EPOCHS if options.get("shuffle") else 1)


@each_case
def test_an_evaluation_counts_each_sample_once(seen, framework, size, name):
    options, script, count = CASES[framework][name]
    ranks = seen(framework, size, name)
    ours, theirs = ([rank[loader]["evaluated"] for rank in ranks] for loader in ("ours", "pytorch"))
    assert len(ours[0]) == len(theirs[0])
    is_shared = script.get("mesh") in ("tp", "cp")
    if framework in ("accelerate", "transformers"):  # They gather, and count a shared batch for each rank.
        assert all(each == ours[0] for each in ours)
        if is_shared and "buckets" in options:  # The last batch is full, so Accelerate trims no copies.
            theirs = [[EVERY * size] * len(theirs[0])]
        assert list(map(len, ours[0])) == list(map(len, theirs[0]))
        if is_shared and "weights" in options:
            return  # A rank's copy looks like a sample that was drawn twice.
        assert options or ours == theirs
        ours = [[list(dict.fromkeys(each)) for each in ours[0]]] if is_shared else ours[:1]
    for parts in zip(*ours[: 1 if is_shared else size], strict=True):
        results = [n for part in parts for n in part]
        is_dropped = options.get("remainder") == "drop"
        assert len(results) == count - is_dropped * (count % (4 * (1 if is_shared else size)))
        assert "weights" in options or len(set(results)) == len(results)


@each_size
def test_what_cannot_be_right_is_an_error(seen, size):
    advice = {
        "Loader": "Use tfd.torch.DataLoader",
        "wrapped Loader": "Use tfd.torch.DataLoader",
        "Sampler": "Use tfd.torch.DataLoader",
        "keep": 'Pass remainder="spread"',
        "batch size": "ignore_data_skip=True",
        "ranks": "ignore_data_skip=True",
        "overfit_batches": "shuffle=False",
        "unprepared": "world_size=1",
        "sharded twice": "accelerator.prepare",
        "split_batches": "multiple of the 2 ranks",
        "capped": "set_epoch(epoch + 1)",
        "cycle": "epochs=None",
        "cycle, repeating": "epochs=None",
        "late Accelerator": "Make the Accelerator first",
    }
    for framework in CASES:
        for rank in seen(framework, size, "others"):
            for name, message in rank["refusals"].items():
                assert advice[name] in message, (framework, name)


@each_size
@pytest.mark.parametrize(
    "framework, name",
    [
        ("lightning", name)
        for name in ("made early", "without a sampler", "extended", "extended, endless", "predicted")
    ]
    + [("accelerate", "stopped"), ("accelerate", "stopped, shuffled")],
)
def test_two_ways_to_the_same_batches(seen, framework, size, name):
    for rank in seen(framework, size, "others"):
        one, other = rank[name]
        assert one == other != []


@each_size
def test_lightning_s_limited_epochs_are_the_starts_of_whole_ones(seen, size):
    for limited, whole in zip(
        seen("lightning", size, "limited"), seen("lightning", size, "shuffled"), strict=True
    ):
        expected = [step["rows"] for step in whole["ours"]["steps"] if step["index"] < 2]
        assert [step["rows"] for step in limited["ours"]["steps"]] == expected


@each_size
def test_lightning_predicts_each_sample_once_and_validates_all_on_one_device(seen, size):
    ranks = seen("lightning", size, "others")
    assert sorted(n for rank in ranks for batch in rank["predicted"][0] for n in batch) == EVERY
    assert [rank["on one device"] for rank in ranks] == [[EVERY]] * size


@each_size
@pytest.mark.parametrize("name", ["capped", "zipped"])
def test_under_fabric_an_epoch_that_ends_early_resumes_in_the_next(seen, size, name):
    for rank in seen("fabric", size, "others"):
        unbroken, resumed = rank[name]
        assert unbroken == resumed != []


@each_size
def test_accelerate_gathers_uneven_batches_and_no_substitutes(seen, size):
    for rank in seen("accelerate", size, "others"):
        assert rank["skipping"] == [n for n in EVERY if n != 5]
        assert sorted(rank["one over"]) == EVERY[:17]
        assert sorted(rank["gathered at the end"]) == EVERY


@each_size
def test_the_trainer_resumes_with_smaller_batches_if_it_accumulates_them(seen, size):
    ranks = seen("transformers", size, "others")
    whole, resumed = (sorted(row for rank in ranks for row in rank["resized"][n]) for n in (0, 1))
    assert whole == resumed != []


@each_size
def test_the_trainer_s_own_loader_gets_new_random_numbers_in_each_epoch(seen, size):
    runs = [rank["its own loader"] for rank in seen("transformers", size, "others")]
    noise = {noise for run in runs for step in run["steps"] for _, noise in step["rows"]}
    assert len(noise) >= EPOCHS * COUNT and all(run["evaluated"] == [EVERY] for run in runs)


def test_a_lightning_run_that_was_stopped_resumes_as_an_unbroken_one(tmp_path):
    job = start_python(
        "import sys; from tests.support.trainers.stops import main; main(sys.argv[1])", tmp_path
    )
    errors = job.communicate(timeout=900)[1]
    assert job.returncode == 0, errors[-4000:]
