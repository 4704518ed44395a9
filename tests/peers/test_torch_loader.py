"""tfd.torch.DataLoader in a loop of one's own."""

import contextlib
import io
import itertools
import pickle
import re
import runpy
import sys

import numpy as np
import pytest

import tfd
from tests.support import ROOT, run_python
from tests.support.orders import alone  # noqa: F401
from tests.support.training import COUNT, epochs_of, noisy, rows, tfrecords

torch = pytest.importorskip("torch")
from tfd.torch import DataLoader  # noqa: E402


def tensors(sample):
    n = int(sample["id"])
    return {"half": torch.full([2], n, dtype=torch.bfloat16), "boxes": torch.ones(n % 3, 4), "id": n}


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_are_a_loader_s_as_tensors(tmp_path, workers):
    ds = noisy(tmp_path)
    with DataLoader(ds, 4, shuffle=True, num_workers=workers, pin_memory=True) as loader:
        assert isinstance(loader, torch.utils.data.DataLoader) and loader.dataset is ds
        assert (len(loader), len(loader.sampler), loader.batch_size, loader.num_workers) == (
            11,
            COUNT,
            4,
            workers,
        )
        assert [rows(loader) for _ in range(2)] == epochs_of(ds, 2, remainder="keep")
        batch = next(iter(loader))
    assert batch["pair"].dtype == torch.float32 and type(batch["txt"]) is list


@pytest.mark.parametrize("make", [tfd.Loader, DataLoader])
@pytest.mark.parametrize("workers", [0, 1])
def test_tensors_stay_tensors(tmp_path, make, workers):
    ds = tfrecords(tmp_path).map(tensors, ragged=["boxes"])
    batch = next(iter(make(ds, 4, shuffle=False, workers=workers)))
    assert batch["half"].dtype == torch.bfloat16 and batch["half"].tolist() == [[n, n] for n in range(4)]
    boxes = pickle.loads(pickle.dumps(batch["boxes"])).to(torch.float16)
    assert isinstance(boxes, tfd.Ragged) and boxes.lengths.tolist() == [0, 1, 2, 0]
    assert boxes[1:].to_padded(value=-1)[:, :, 0].tolist() == [[1, -1], [1, 1], [-1, -1]]
    assert boxes[2].dtype == torch.float16


def test_a_column_s_type_never_depends_on_the_batch(tmp_path):
    with pytest.raises(tfd.SchemaError, match=r"ragged=\['boxes'\]"):
        next(iter(DataLoader(tfrecords(tmp_path).map(tensors), 4)))
    for size in (1, 4):
        assert all(torch.is_tensor(b["pair"].values) for b in DataLoader(tfrecords(tmp_path, None), size))


@pytest.mark.parametrize("path", ["", "sampler", "batch_sampler", "batch_sampler.sampler", "dataset"])
def test_the_epoch_is_followed_however_it_is_sent(tmp_path, path):
    ds = noisy(tmp_path)
    expected, target = epochs_of(ds, 4, remainder="keep"), DataLoader(ds, 4, shuffle=True)
    loader = target
    for name in filter(None, path.split(".")):
        target = getattr(target, name)
    for epoch in (3, 1, 1):
        batches = iter(loader)
        target.set_epoch(epoch)
        assert rows(batches) == expected[epoch]


def test_a_single_batch_that_is_trained_on_is_no_look():
    loader, twin = (DataLoader(range(16), 4, shuffle=True) for _ in range(2))
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], 0.1)
    for _ in zip(range(3), twin, strict=False):
        loader.load_state_dict(twin.state_dict())
    for _ in zip(range(1), loader, strict=False):
        optimizer.step()
    assert [batch.tolist() for batch in loader] == [batch.tolist() for batch in twin]


def test_a_look_at_one_batch_inside_a_loop_does_not_disturb_it(tmp_path):
    loader, seen = DataLoader(tfrecords(tmp_path), 4), []
    for batch in loader:
        seen += batch["id"].tolist()
        assert next(iter(loader))["id"].tolist() == [0, 1, 2, 3]
    assert seen == list(range(COUNT))


@pytest.mark.parametrize("shuffle", [True, "stream"])
def test_a_state_that_is_loaded_before_the_ranks_are_known(tmp_path, monkeypatch, shuffle):
    ds = tfrecords(tmp_path)
    first = DataLoader(ds, 4, shuffle)
    seen = [n for batch in itertools.islice(first, 3) for n in batch["id"].tolist()]
    loaders = [pickle.loads(pickle.dumps(DataLoader(ds, 4, shuffle))) for _ in range(2)]
    for loader in loaders:
        loader.load_state_dict(first.state_dict())
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert len(loaders[0]) == 11
    for rank, loader in enumerate(loaders):
        monkeypatch.setenv("RANK", str(rank))
        seen += [n for batch in loader for n in batch["id"].tolist()]
    assert sorted(seen) == list(range(COUNT))


def test_an_epoch_that_was_set_on_the_dataset_before_the_loader_was_made(tmp_path):
    ds = noisy(tmp_path)
    expected = epochs_of(ds, 4, remainder="keep")
    ds.set_epoch(2)
    loader = DataLoader(ds, 4, shuffle=True)
    assert [rows(loader), rows(pickle.loads(pickle.dumps(loader)))] == expected[2:]


def test_a_pickled_loader_keeps_its_epoch(tmp_path):
    loader = DataLoader(tfrecords(tmp_path), 4, shuffle=True)
    loader.set_epoch(3)
    assert pickle.loads(pickle.dumps(loader)).epoch == 3


@pytest.mark.parametrize("shuffle", [True, "stream"])
def test_the_state_outlasts_the_process_group(tmp_path, monkeypatch, shuffle):
    loader = DataLoader(tfrecords(tmp_path), 4, shuffle)
    with monkeypatch.context() as job:
        job.setenv("WORLD_SIZE", "3")
        job.setenv("RANK", "0")
        for _ in loader:
            state = loader.state_dict()
            break
    assert loader.state_dict() == state and state["position"] == 12
    assert sum(len(batch["id"]) for batch in loader) == COUNT and loader.epoch == 2


def test_a_later_collate_fn_is_refused_and_not_ignored(tmp_path):
    with pytest.raises(tfd.InputError, match="collate_fn"):
        DataLoader(tfrecords(tmp_path), 4).collate_fn = list


def test_being_set_back_after_a_restore_is_warned_of(tmp_path):
    loader = DataLoader(tfrecords(tmp_path), 4)
    loader.set_epoch(2)
    loader.load_state_dict(loader.state_dict())
    with pytest.warns(tfd.DataWarning, match="set back to epoch 0"):
        loader.set_epoch(0)


def test_pytorch_s_options(tmp_path):
    def collate(samples):
        return np.array([sample["id"] for sample in samples]), torch.rand(()), torch.get_num_threads()

    ds, options = tfrecords(tmp_path), {"drop_last": True, "collate_fn": collate, "prefetch_factor": 3}
    options.update(
        multiprocessing_context="fork", worker_init_fn=lambda n: (tmp_path / f"worker-{n}").touch()
    )
    one, two = (list(DataLoader(ds, 10, num_workers=count, **options)) for count in (1, 2))
    assert torch.cat([ids for ids, _, _ in two]).tolist() == list(range(40))
    assert [batch[1:] for batch in one] == [batch[1:] for batch in two]
    assert len({draw.item() for _, draw, _ in two}) == 4 and (tmp_path / "worker-1").exists()


@pytest.mark.parametrize(
    "options", [{"sampler": range(3)}, {"drop_last": True, "remainder": "pad"}, {"seed": None}]
)
def test_bad_options_fail_at_once(tmp_path, options):
    with pytest.raises(tfd.InputError):
        DataLoader(tfrecords(tmp_path), 4, **options)


def test_without_pytorch_the_error_says_what_to_install():
    code = "import sys; sys.modules['torch'] = None; import tfd.torch"
    assert "pip install 'torch>=" in run_python(code, check=False).stderr


def test_the_imagenet_example_skips_a_bad_file_and_resumes(tmp_path, monkeypatch):
    from PIL import Image

    with tfd.TFRecordWriter(tmp_path / "train-00000-of-00001") as writer:
        for n in range(70):
            Image.new("RGB", (64, 48), (n, 0, 0)).save(jpeg := io.BytesIO(), "JPEG")
            writer.write({"image/encoded": jpeg.getvalue() if n else b"<html>", "image/class/label": n})

    def run(checkpoint, steps=99):
        def say(line, flush):
            lines.append(line)
            if len(lines) == steps:
                raise KeyboardInterrupt

        lines = []
        monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "train-*"), str(tmp_path / checkpoint)])
        with contextlib.suppress(KeyboardInterrupt):
            runpy.run_path(str(ROOT / "examples" / "imagenet.py"), {"print": say})
        return lines

    with pytest.warns(tfd.DataWarning, match="Skipped a sample: Cannot decode .* in record 0 of"):
        whole = run("whole.pt")
        assert len(whole) == 6 and run("cut.pt", 2) + run("cut.pt", 1) + run("cut.pt") == whole


def test_the_manual_s_samples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in re.findall(r"(?ms)^```python\n(.*?)^```", (ROOT / "docs/guides/pytorch.md").read_text()):
        exec(code, names)
    assert names["loader"].epoch == 2


def test_a_source_of_your_own():
    source = torch.utils.data.TensorDataset(torch.arange(6), torch.ones(6, 2))
    batches = list(tfd.torch.DataLoader(source, 4))
    assert [numbers.tolist() for numbers, _ in batches] == [[0, 1, 2, 3], [4, 5]]
    assert batches[0][1].shape == (4, 2)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sparse_feature_is_a_sparse_tensor(tmp_path, workers):
    with tfd.TFRecordWriter(tmp_path / "a.tfrecord") as writer:
        writer.write_batch({"i": [[2, 0], []], "v": [[5, 7], []]})
    ds = tfd.Dataset(writer.path, {"a": tfd.SparseFeature("i", "v", "int64", 3)})
    (batch,) = DataLoader(ds, 2, num_workers=workers)
    assert batch["a"].is_sparse and batch["a"].to_dense().tolist() == [[7, 0, 5], [0, 0, 0]]
