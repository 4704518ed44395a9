"""Prepared TFDS directories: starting up, flat datasets in batches, and shuffled RLDS steps."""

import itertools
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import tfd
from benchmarks import ROOT
from benchmarks.harness import prepared, tfds_pipelines
from benchmarks.harness.prepared import Directory
from benchmarks.harness.processes import anonymous_memory, compile_tfd, private_memory, sampling
from benchmarks.harness.rows import Row
from benchmarks.harness.server import serving
from benchmarks.harness.suite import Context, Suite, as_lists, check_same
from benchmarks.harness.timing import alternate, steady_rate, stopwatch

suite = Suite(["numpy", "pillow", "tensorflow", "tensorflow-cpu", "tensorflow-datasets"])

FLAT_BATCH, STEP_BATCH, SHUFFLE_BUFFER = 1024, 64, 10_000
STEP = {"observation/image": 0, "observation/state": 0, "action": 0}

_SETTLING_SECONDS, _TURN_SECONDS = 0.2, 0.6
_DCT_TOLERANCE = 2.5  # the mean difference in pixel values that TensorFlow's fast DCT may make

# Each leaves the first example's text in `text`.
_OUR_STARTS = {
    "read_tfds": "import tfd; text = next(iter(tfd.read_tfds(path)))['text'][0]",
    "TFDSDataset": "import tfd; text = tfd.TFDSDataset(path)[0]['text']",
}
_THEIR_START = """
import tensorflow_datasets as tfds
from tensorflow_datasets.core.utils import gcs_utils
gcs_utils._is_gcs_disabled = True
config = tfds.ReadConfig(try_autocache=False, interleave_cycle_length=1)
text = next(iter(tfds.builder_from_directory(path).as_dataset('train', read_config=config)))['text'].numpy()
"""

_streams: dict[str, Iterator[Any]] = {}  # of the sides that run in this process


@suite.measure
def tfds_start(context: Context) -> Iterator[Row]:
    """From the start of a process to its first example."""
    compile_tfd()
    data = prepared.sentences(context)
    data.warm()
    with tfd.TFDSDataset(data.path) as dataset:
        expected = dataset[0]["text"]

    def side(code: str) -> float:
        # A smoke run spares itself another import of TensorFlow.
        run = _run_here if context.smoke and code == _THEIR_START else _run_in_new_process
        seconds, text = run(code, data.path)
        check_same("the first example", expected, text)
        return seconds

    sides = {name: partial(side, code) for name, code in (_OUR_STARTS | {"TFDS": _THEIR_START}).items()}
    times = alternate(sides, context.rounds(5), warm_up=False, budget=4)
    for name in _OUR_STARTS:
        label = f"process start to first example, `{name}`"
        yield Row(label, "s", times[name], "TFDS", times["TFDS"], min_ratio=20)


@suite.measure
def tfds_flat(context: Context) -> Iterator[Row]:
    """Batches of a text dataset and of a numeric one."""
    label = {"label": ((), "int64")}
    yield from _flat_rows(context, prepared.sentences(context), {"text": ((), "string"), **label})
    numbers = {"id": ((), "int64"), "vec": ((16,), "float32"), **label}
    yield from _flat_rows(context, prepared.numbers(context), numbers)


@suite.measure
def tfds_steps(context: Context) -> Iterator[Row]:
    """Shuffled RLDS steps with one decoded camera: the rate, and the memory of the process."""
    data = prepared.robot(context)
    data.warm()
    steps = tfd.TFDSDataset(data.path).steps(STEP)
    theirs = partial(tfds_pipelines.step_batches, data.path, STEP_BATCH, context.scaled(SHUFFLE_BUFFER))
    makers = {
        "tfd": partial(_our_steps, data.path),
        "TFDS": partial(theirs, decode_first=True),
        "TFDS, decoding after the shuffle": partial(theirs, decode_first=False),
    }
    with ExitStack() as stack:
        stack.callback(_streams.clear)
        spawn = multiprocessing.get_context("spawn")
        homes: dict[str, Executor] = {
            name: stack.enter_context(
                ThreadPoolExecutor(1) if context.smoke else ProcessPoolExecutor(1, spawn)
            )
            for name in makers
        }
        starts = {name: homes[name].submit(_start, name, make) for name, make in makers.items()}
        for name, start in starts.items():
            _check_steps(name, start.result(), steps, data)

        def turn(name: str) -> float:
            return homes[name].submit(_turn_of, name, min(1, context.scale)).result()

        rates = alternate({name: partial(turn, name) for name in makers}, context.rounds(5), warm_up=False)
        memory = {name: home.submit(private_memory).result() for name, home in homes.items()}
    peers = list(makers)[1:]
    for peer in peers:
        yield Row("shuffled RLDS steps", "/s", rates["tfd"], peer, rates[peer], min_ratio=1.5)
    for peer in peers:
        yield Row("private memory, shuffled RLDS steps", "B", memory["tfd"], peer, memory[peer], min_ratio=5)


@suite.measure
def tfds_statistics(context: Context) -> Iterator[Row]:
    """The bytes that a new machine fetches to open prebuilt RLDS data and get its action statistics."""
    data = prepared.robot(context)
    tfd.prebuild(data.path, columns=["action"])
    expected = tfd.TFDSDataset(data.path).steps().column("action").mean(axis=0).tolist()
    size = sum(path.stat().st_size for path in data.path.glob("*.tfrecord-*"))
    with serving(context.data) as server:
        for scheme in ("s3", "http"):
            url, options = server.url(data.path, scheme), server.storage_options(scheme) or None
            with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, TFD_CACHE_DIR=cache):
                before = server.traffic()
                steps = tfd.TFDSDataset(url, build="never", storage_options=options).steps(STEP)
                check_same("the mean action", expected, steps.column("action").mean(axis=0).tolist())
                fetched = (server.traffic() - before).bytes
            label = f"fetched for the action statistics of prebuilt RLDS data, `{scheme}://`"
            yield Row(label, "B", fetched, "the data", size, max_factor=0.02)


@suite.measure
def tfds_map_steps(context: Context) -> Iterator[Row]:
    """`map_steps` over 100,000 episodes of 200 steps, columns prebuilt: time, and each process's memory."""
    data = prepared.motions(context)
    tfd.prebuild(data.path, columns=["action"])
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as rank:
        seconds, own, memory, moving, worker = rank.submit(_map_steps, data.path).result()
    label = f"`map_steps` over {data.count:,} episodes"
    yield Row(label, "s", seconds, "1.5× the function's own time + 5 s", 1.5 * own + 5, max_factor=1)
    yield Row(f"{label}, a rank's peak memory", "B", memory, max_value=1e9)
    yield Row(f"{label}, the same while it spawns its first worker", "B", moving, max_value=1e9)
    yield Row(f"{label}, a spawned worker's private memory", "B", worker, "a rank", memory, max_factor=1)


def _standardize(steps: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    action = steps["action"]
    return {"action": 2 * action - 1, "__keep__": np.abs(action[:, :6]).max(axis=1) > 0.6}


def _map_steps(path: Path) -> tuple[float, float, int, int, int]:
    """The time of `map_steps` and of its function alone, this process's two peaks, and a worker's memory."""
    own = 0.0

    def timed(steps: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        nonlocal own
        start = time.perf_counter()
        result = _standardize(steps)
        own += time.perf_counter() - start
        return result

    episodes = tfd.TFDSDataset(path, build="never")
    with sampling(anonymous_memory) as memory, stopwatch() as watch:
        steps = episodes.map_steps(timed, reads=["action"]).steps({"action": range(8)})
    want = _standardize(episodes[-1]["steps"])
    check_same(
        "the last action", want["action"][want["__keep__"]][-1].tolist(), steps[-1]["action"][0].tolist()
    )
    memory.append(anonymous_memory())
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe(duplex=False)
    worker = spawn.Process(target=_read_as_worker, args=(steps, theirs))
    with sampling(anonymous_memory) as moving:  # The results are copied to shared memory.
        worker.start()
    theirs.close()
    used = ours.recv()
    worker.join()
    return watch.seconds, own, max(memory), max(memory + moving), used


def _read_as_worker(steps: tfd.Dataset, pipe: Any) -> None:
    for positions in np.random.default_rng(0).integers(len(steps), size=(200, FLAT_BATCH)):
        steps.get_batch(positions)
    pipe.send(private_memory())


def _run_in_new_process(code: str, path: Path) -> tuple[float, bytes]:
    """The time until the process has the text. How long it takes to exit does not count."""
    script = f"import os, sys\npath = sys.argv[1]\n{code}\nprint(text.hex(), flush=True)\nos._exit(0)"
    start = time.perf_counter()
    command = [sys.executable, "-c", script, str(path)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        line = process.stdout.readline()
        seconds = time.perf_counter() - start
    return seconds, bytes.fromhex(line)


def _run_here(code: str, path: Path) -> tuple[float, bytes]:
    names: dict[str, Any] = {"path": str(path)}
    with stopwatch() as watch:
        exec(code, names)
    return watch.seconds, names["text"]


def _flat_rows(context: Context, data: Directory, features: Mapping[str, Any]) -> Iterator[Row]:
    data.warm()
    size = min(FLAT_BATCH, data.count // 10)
    scan = tfd.read_tfds(data.path, batch_size=size)
    in_order = tfds_pipelines.flat_batches(data.path, size, ordered=True, interleave_cycle_length=1)
    parsed = partial(tfds_pipelines.parsed_batches, data.path, size, features)
    check_same("the first batch", as_lists(next(iter(scan))), as_lists(next(in_order)))
    first = as_lists(next(parsed(1)))  # It ends with its shard, which under --scale comes sooner.
    ours = as_lists(next(iter(scan)))
    check_same("tf.data's first batch", {name: ours[name][: len(first[name])] for name in ours}, first)
    check_same("examples read", data.count, sum(len(batch["label"]) for batch in scan))
    streams = {"tfd": itertools.chain.from_iterable(itertools.repeat(scan))}
    for name, settings in tfds_pipelines.FLAT_SETTINGS.items():
        streams[name] = tfds_pipelines.flat_batches(data.path, size, **settings)
    streams |= {f"tf.data, parsing batches, {files} files at once": parsed(files) for files in (2, 8)}
    turns = {
        name: partial(_turn, stream, "label", min(1, context.scale) / 2) for name, stream in streams.items()
    }
    rates = alternate(turns, context.rounds(3), warm_up=False)
    for library, target in (("TFDS", 10), ("tf.data", None)):
        peer = max((name for name in rates if name.startswith(library)), key=rates.__getitem__)
        yield Row(f"`read_tfds`, {data.name}", "/s", rates["tfd"], peer, rates[peer], min_ratio=target)


def _our_steps(path: Path) -> Iterator[Any]:
    return iter(tfd.Loader(tfd.TFDSDataset(path).steps(STEP), STEP_BATCH, epochs=None))


def _start(name: str, make: Callable[[], Iterator[Any]]) -> list[np.ndarray]:
    """Open a side's stream, which fills any shuffle buffer, and give its first batch."""
    _streams[name] = make()
    batch = next(_streams[name])
    return [np.array(column) for column in _step_columns(batch)]


def _step_columns(batch: Mapping[str, Any]) -> list[Any]:
    return [batch["action"], batch["observation"]["state"], batch["observation"]["image"]]


def _check_steps(name: str, columns: list[np.ndarray], steps: tfd.Dataset, data: Directory) -> None:
    """Actions are random, so each tells which step it is from."""
    actions = tfd.TFDSDataset(data.path).steps({"action": 0}).get_batch(np.arange(len(steps)))["action"]
    positions = {action.tobytes(): position for position, action in enumerate(actions)}
    found, states, images = columns
    _, our_states, our_images = _step_columns(steps.get_batch([positions[row.tobytes()] for row in found]))
    check_same(f"{name}: states", our_states.tolist(), states.tolist())
    check_same(f"{name}: the images' shape", (STEP_BATCH, *our_images.shape[1:]), images.shape)
    difference = np.abs(our_images.astype(np.int16) - images).mean(axis=(1, 2, 3)).max()
    check_same(f"{name}: pixels differ by {difference:.1f}; near enough", True, difference <= _DCT_TOLERANCE)


def _turn_of(name: str, share: float) -> float:
    return _turn(_streams[name], "action", share)


def _turn(stream: Iterator[Any], column: str, share: float) -> float:
    def take() -> int:
        return len(next(stream)[column]) + len(next(stream)[column])  # threads finish together

    return steady_rate(take, _SETTLING_SECONDS * share, _TURN_SECONDS * share)
