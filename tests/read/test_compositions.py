"""Random trees of views, under every order and on every kind of storage, against plain lists.

A model says what a view holds, as the numbers `n` of its samples. Where the view's order is a seeded one, the
model is checked against what the view promises, and then takes the view's order.
For a longer search, set TFD_TEST_SEEDS to a factor for the number of seeds.
"""

import collections
import functools
import gzip
import io
import itertools
import os
import pickle
import random

import numpy as np
import pytest
from PIL import Image

import tfd
from tests.support import example, frame
from tests.support.audio import recording
from tests.support.orders import alone, saved  # noqa: F401
from tests.support.servers import Server
from tests.support.tfds_metadata import group, prepare, sequence, tensor
from tfd.pb2 import Example

pytestmark = pytest.mark.filterwarnings("ignore::tfd.DataWarning")

SPEC = {"n": tfd.FixedLenFeature([], "int64"), "tokens": tfd.VarLenFeature("int64")}
SIZES = 23, 31, 17


def seeds(count):
    return range(count * int(os.environ.get("TFD_TEST_SEEDS", "1")))


def tokens_of(n):
    return [100 * n + i for i in range(1 + n % 4)]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def server():
    with Server() as server:
        yield server


@pytest.fixture(scope="module")
def sources(tmp_path_factory, server):
    """Gives three datasets of two shards each: a local one, one in gzip, and one on a server."""

    @functools.cache
    def inputs(value_of):
        def record(n):
            value = {"value": value_of(n)} if value_of else {}
            return frame(example(value, key=f"k{n}", n=n, tokens=tokens_of(n)))

        folder, made = tmp_path_factory.mktemp("sources"), []
        for kind, size in enumerate(SIZES):
            numbers, paths = range(100 * kind, 100 * kind + size), []
            for part, own in enumerate([numbers[:9], numbers[9:]]):
                data = b"".join(map(record, own))
                if kind == 2:
                    paths.append(server.add(f"{folder.name}-{part}.tfrecord", data))
                else:
                    paths.append(folder / f"{kind}-{part}.tfrecord{'.gz' * kind}")
                    paths[-1].write_bytes(gzip.compress(data) if kind else data)
            made.append((paths, list(numbers)))
        return made

    return lambda spec=SPEC, value_of=None: [(tfd.Dataset(paths, spec), ns) for paths, ns in inputs(value_of)]


def held(ds):
    return [int(sample["n"]) for sample in ds]


def same(sample):
    return sample


def noisy(sample, rng):
    return {**sample, "noise": rng.integers(2**62)}


def quiet(sample):
    return {"n": sample["n"], "tokens": sample["tokens"], "noise": sample.get("noise", -1)}


def sliced(rng, ds, model, others):
    cut = (
        slice(rng.randrange(len(model) // 2 + 1), None)
        if rng.random() < 0.5
        else slice(None, None, rng.choice([2, -1]))
    )
    return ds[cut], model[cut]


def selected(rng, ds, model, others):
    picks = rng.choices(range(len(model)), k=len(model) + 1)
    return ds.select(picks), [model[at] for at in picks]


def filtered(rng, ds, model, others):
    return ds.select(ds.column("n") % 3 > 0), [n for n in model if n % 3]


def concatenated(rng, ds, model, others):
    parts = [(ds, model), *rng.choices(others, k=rng.randint(1, 2))]
    return tfd.concat([part for part, _ in parts]), [n for _, part in parts for n in part]


def mixed(rng, ds, model, others):
    other, its = rng.choice(others)
    view = tfd.mix(
        [ds, other],
        [len(model), 2 * len(its)],
        len(model) + 2 * len(its),
        rng.randrange(9),
        allow_overlap=True,
    )
    assert collections.Counter(held(view)) == collections.Counter(model + 2 * its)
    return view, held(view)


def split(rng, ds, model, others):
    parts = ds.split({"a": 0.8, "b": 0.2}, rng.randrange(2))
    kept = set(held(parts["a"]))
    assert held(parts["b"]) == [n for n in model if n not in kept]
    return parts["a"], [n for n in model if n in kept]


def unique(rng, ds, model, others):
    view, numbers = ds.unique(), sorted(set(model))
    found = ds.positions([f"k{n}" for n in numbers])
    assert [model[at] for at in found] == numbers
    return view, [model[at] for at in sorted(found)]


def joined(rng, ds, model, others):
    numbers = [n for n in set(model) if n % 5]
    table = {"key": [f"k{n}" for n in numbers], "n": numbers}
    return tfd.join(ds, table, on_missing="skip"), [n for n in model if n % 5]


def dropped(rng, ds, model, others):
    gone = set(rng.sample(model, 3))
    view = ds.drop([f"k{n}" for n in [*sorted(gone), 999]], on_missing="skip")
    return view, [n for n in model if n not in gone]


def written(rng, ds, model, others):
    options = rng.choice([{}, {"compression": "gzip"}]) | {"max_records": len(model) // 2 + 1}
    paths = ds.write(f"{rng.getrandbits(32)}/data", **options)
    return tfd.Dataset(paths, SPEC), model


def mapped(rng, ds, model, others):
    view = ds.map(same, ragged="tokens") if rng.random() < 0.5 else ds.random_map(noisy, ragged="tokens")
    return view, model


KEYLESS = [sliced, selected, concatenated, mixed]
KEYED = [*KEYLESS, split, dropped, unique]
STORED = [*KEYED, filtered, joined]
ANY = [*KEYED, mapped, mapped, mapped]


def grow(rng, pool, views, most=200):
    """Adds some views to the pool of views and their models, and returns the last."""
    for _ in range(rng.randint(1, 4)):
        view = rng.choice(views)
        try:
            ds, model = view(rng, *rng.choice(pool[-2:]), pool)
        except tfd.SchemaError as error:
            if view in (dropped, unique) and "Look keys up in the datasets that it mixes" in str(error):
                continue
            raise
        if 12 <= len(model) <= most:
            pool.append((ds, model))
    return pool[-1]


def random_order(rng, model):
    """Returns a Loader's options. A sample's weight, bucket and size follow from its number."""
    numbers = np.array(model)
    order = rng.choice(
        [
            {"shuffle": False},
            {"shuffle": True},
            {"shuffle": "stream"},
            {"shuffle": "stream", "lanes": 6, "run_length": 3},
            {"block_size": 3, "window": 2},
        ]
    )
    if order.get("shuffle", True) and rng.random() < 0.25:
        order["weights"] = (numbers % 3 > 0) * (1 + numbers % 5)
    groupings = [{}, {"budget": tfd.Budget(numbers % 4, 5, max_rows=3)}, {"buckets": numbers % 2}]
    order |= rng.choice(groupings[: 2 + (np.bincount(numbers % 2, minlength=2).min() >= 6)])
    return order | {"seed": rng.randrange(9), "remainder": rng.choice(["drop", "pad", "keep", "spread"])}


def rows_of(batch, options, fits):
    numbers = batch["n"].tolist()
    assert batch["tokens"].to_list() == [tokens_of(n) for n in numbers]
    if "buckets" in options:
        assert len({n % 2 for n in numbers}) == 1
    if "budget" in options:
        assert len(numbers) <= 3 and len(numbers) * max(n % 4 for n in numbers) <= 5
    if fits:
        assert all(fits(n, value) for n, value in zip(numbers, batch["value"], strict=True))
    drawn = [value.tobytes() for value in batch["value" if fits else "noise"]]
    rows = zip(numbers, drawn, strict=True)
    return list(itertools.compress(rows, batch.get("__mask__", itertools.repeat(True))))


def run(ds, options, fits, size, ranks, state=None, steps=None):
    """Runs every rank, in its second epoch. Returns all that they read, and their state."""
    rows, states, counts = [], [], set()
    given = {name: value for name, value in options.items() if name != "budget"}
    for rank in range(ranks):
        loader = tfd.Loader(ds, options.get("budget", size), rank=rank, world_size=ranks, **given)
        loader.set_epoch(1) if state is None else loader.load_state_dict(state)
        batches = list(itertools.islice(loader, steps))
        rows += [row for batch in batches for row in rows_of(batch, options, fits)]
        states.append(saved(loader))
        counts.add(len(batches))
    assert all(each == states[0] for each in states)
    assert len(counts) == 1 or (options["remainder"] == "keep" and "budget" not in options)
    return rows, states[0]


def check_an_order(rng, ds, model, fits=None):
    """Reads an epoch whole, then with a stop and on other ranks. `fits(n, value)` checks each `value`."""
    ds, options = pickle.loads(pickle.dumps(ds)), random_order(rng, model)
    whole, _ = run(ds, options, fits, 6, 1)
    drops = options["remainder"] == "drop" and "budget" not in options
    if "weights" in options:
        assert {n for n, _ in whole} <= {n for n in model if n % 3}
    elif drops:
        lost = collections.Counter(model) - collections.Counter(n for n, _ in whole)
        assert lost.total() == len(model) - len(whole) < 6 * (1 + ("buckets" in options))
    else:
        assert sorted(n for n, _ in whole) == sorted(model)

    # Buckets keep their global batch, and a dropped remainder depends on it.
    is_fixed = "buckets" in options or drops
    if "buckets" in options and options["remainder"] == "keep":
        before, after = (6, 1), (6, 1)
    else:
        before, after = rng.sample([(6, 1), (3, 2), (2, 3)] + [(2, 2), (5, 1)] * (not is_fixed), 2)
    first, state = run(ds, options, fits, *before, steps=int(len(whole) > 6))  # Within the epoch.
    rest, _ = run(ds, options, fits, *after, state)
    assert sorted(first + rest) == sorted(whole), (options, before, after)
    return whole


def check_exports(rng, ds, model):
    """The Arrow stream and a written copy hold what a loop gives, random draws included."""

    def plain(sample):
        names = "n", "tokens", "noise", "value"
        return {name: np.ravel(sample[name]).tolist() for name in names if sample.get(name) is not None}

    ds.set_epoch(rng.randrange(2))
    samples = list(map(plain, ds))
    assert [sample["n"] for sample in samples] == [[n] for n in model]
    if rng.random() < 0.5:
        assert list(map(plain, pytest.importorskip("pyarrow").table(ds).to_pylist())) == samples
    else:
        assert list(map(plain, tfd.Dataset(ds.write("copy/data")))) == samples


@pytest.mark.parametrize("seed", seeds(40))
def test_a_tree_holds_what_its_model_does_and_resumes_on_other_ranks(sources, seed):
    rng, pool = random.Random(seed), sources()
    pool.append(unique(rng, *concatenated(rng, *rng.choice(pool), pool), pool))
    stored, numbers = grow(rng, pool, [*STORED, written])
    ds, model = grow(rng, pool, ANY)
    assert stored.column("n").tolist() == stored.get_batch(range(len(stored)))["n"].tolist() == numbers
    assert [stored.key(at) for at in range(0, len(stored), 5)] == [f"k{n}" for n in numbers[::5]]
    assert [ds[at]["n"] for at in range(0, len(ds), 7)] == model[::7]
    check_exports(rng, ds, model)
    whole = check_an_order(rng, ds.map(quiet, ragged="tokens"), model)
    noise = [x for _, x in whole if x != np.int64(-1).tobytes()]
    assert len(set(noise)) == len(noise)


def parsed(record):
    features = Example.FromString(record).features.feature
    n, tokens = (np.array(features[name].int64_list.value) for name in SPEC)
    return {"n": n[0], "tokens": tokens, "value": n}


@pytest.mark.parametrize("seed", seeds(3))
@pytest.mark.parametrize("spec", [parsed, bytes])
def test_trees_of_records_without_a_spec(sources, spec, seed):
    rng = random.Random(f"{spec.__name__} {seed}")
    ds, model = grow(rng, sources(spec), [sliced, selected, concatenated, dropped, unique])
    assert [parsed(ds.raw(at))["n"] for at in range(0, len(ds), 5)] == model[::5]
    ds, model = grow(rng, [(ds.map(parsed if spec is bytes else same, ragged="tokens"), model)], KEYED)
    check_exports(rng, ds, model)
    check_an_order(rng, ds, model, lambda n, value: value.tolist() == [n])


def array_of(n):
    return np.full((n % 3, 2), n, "<i2").tobytes()


def image_of(n):
    """Red and green tell the sample, and blue the place."""
    pixels, file = np.full((6, 6, 3), (n % 100, n // 100, 0), np.uint8), io.BytesIO()
    pixels[..., 2] = np.arange(36).reshape(6, 6) * 7
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def audio_of(n):
    return recording((100 * n + np.arange(20 + n % 7)) / 32768, 100, "WAV")


@functools.cache
def videos():
    pytest.importorskip("av")
    from tests.support.video import played, video

    files = [video(4, seed=seed, size=(16, 16)) for seed in range(3)]
    return [(file, played(file)[0]) for file in files]


def video_of(n):
    return videos()[n % 3][0]


def decoded_images(ds):
    return ds.decode_images({"value": tfd.image.RandomResizedCrop(3, flip=True)})


def decoded_audio(ds):
    return ds.decode_audio({"value": tfd.audio.RandomCrop(0.04, 100)})


def decoded_video(ds):
    return ds.decode_video({"value": tfd.video.RandomClip(2)})


def is_array_of(n, value):
    return value.shape == (n % 3, 2) and (value == n).all()


def is_crop_of(n, value):
    return value.shape == (3, 3, 3) and (value[..., :2] == (n % 100, n // 100)).all()


def is_part_of(n, value):
    return value[0] * 32768 // 100 == n and (np.diff(value) * 32768).tolist() == [1, 1, 1]


def is_clip_of(n, value):
    return any(np.array_equal(value, videos()[n % 3][1][at : at + 2]) for at in range(3))


FILE = tfd.FixedLenFeature([], "string")
VALUES = {
    "array": (array_of, tfd.RawFeature([None, 2], "int16"), same, is_array_of),
    "image": (image_of, FILE, decoded_images, is_crop_of),
    "audio": (audio_of, FILE, decoded_audio, is_part_of),
    "video": (video_of, FILE, decoded_video, is_clip_of),
}


@pytest.mark.parametrize("seed", seeds(2))
@pytest.mark.parametrize("kind", VALUES)
def test_decoded_values_stay_with_their_samples_and_resume_with_their_draws(sources, kind, seed):
    rng, (value_of, spec, decoded, fits) = random.Random(f"{kind} {seed}"), VALUES[kind]
    pool, most = sources(SPEC | {"value": spec}, value_of), 40 if kind == "video" else 100
    grow(rng, pool, STORED, most)
    ds, model = grow(rng, [(decoded(ds), model) for ds, model in pool], KEYED, most)
    assert all(fits(model[at], ds[at]["value"]) for at in range(0, len(ds), 7))
    check_an_order(rng, ds, model, fits)
    if kind != "array":  # A copy has the bytes as they were stored.
        check_exports(rng, ds[:8], model[:8])


def without_fifths(steps):
    return {"value": 2 * steps["n"], "__keep__": steps["n"] % 5 > 0}


def episode(numbers):
    return {
        "steps/n": list(numbers),
        "steps/tokens/ragged_flat_values": [token for n in numbers for token in tokens_of(n)],
        "steps/tokens/ragged_row_lengths_0": [len(tokens_of(n)) for n in numbers],
    }


@pytest.fixture(scope="module")
def robots(tmp_path_factory, server):
    """A local and a remote dataset, and the numbers of their episodes' steps."""
    step = group(n=tensor("int64"), tokens=sequence(tensor("int64")))
    features, made = group(steps=sequence(step, "dataset_feature.Dataset")), []
    for first in 0, 200:
        episodes = [range(first + 10 * at, first + 10 * at + 2 + at % 4) for at in range(14)]
        shards = [list(map(episode, part)) for part in (episodes[:5], episodes[5:])]
        made.append((prepare(tmp_path_factory.mktemp("robot"), features, {"train": shards}), episodes))
    urls = [server.add(f"robot/{file.name}", file.read_bytes()) for file in made[1][0].iterdir()]
    return [made[0], (urls[0].rpartition("/")[0], made[1][1])]


@pytest.mark.parametrize("seed", seeds(4))
def test_trees_of_changed_steps(robots, seed):
    def fits(n, value):
        return value.tolist() == [2 * max(n - 1, n - n % 10 + 1), 2 * n]

    rng, pool = random.Random(seed), []
    for folder, episodes in robots:
        ds, model = rng.choice([sliced, selected])(rng, tfd.TFDSDataset(folder, "train"), episodes, [])
        steps = ds.map_steps(without_fifths, "n").steps({"n": 0, "tokens": 0, "value": [-1, 0]})
        pool.append((steps, [n for numbers in model for n in numbers if n % 5]))
    ds, model = grow(rng, pool, [*KEYLESS, filtered])
    assert ds.column("n").tolist() == model
    check_exports(rng, ds, model)
    check_an_order(rng, ds, model, fits)


@pytest.mark.parametrize("seed", seeds(8))
def test_packed_and_resampled_trees_lose_no_token(sources, seed):
    rng, packs, wanted = random.Random(seed), [], set()
    for _ in range(2):
        ds, model = grow(rng, sources(), STORED)
        mode, overlong = rng.choice(["fit", "split"]), rng.choice(["cut", "truncate", "drop"])
        packs.append(rows := tfd.pack(ds, "tokens", 3, mode=mode, overlong=overlong, seed=seed))
        documents = [tokens_of(n) for n in model if overlong != "drop" or len(tokens_of(n)) <= 3]
        tokens = [t for document in documents for t in document[: None if overlong == "cut" else 3]]
        batch = rows.get_batch(range(len(rows)))
        assert sorted(batch["tokens"][batch["segment_ids"] > 0]) == sorted(tokens)
        wanted.update(tokens)
    mix = tfd.mix(packs, length=max(map(len, packs)), resample=True)
    loader = tfd.Loader(mix, 8, shuffle=rng.choice([True, "stream"]), remainder="keep", epochs=3)
    assert {token for batch in loader for token in batch["tokens"][batch["segment_ids"] > 0]} == wanted
