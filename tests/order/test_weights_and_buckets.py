"""Weighted draws and buckets: what they give on every rank, how they resume, and what they refuse."""

import io
import itertools
import json
import pickle
import random
import zlib

import numpy as np
import pytest

import tfd
from tests.support import ROOT, frame
from tests.support.columns import row_record, row_spec
from tests.support.orders import alone, flat, numbers, order, restored, rows, saved  # noqa: F401
from tests.support.servers import Server

SHUFFLES = [{}, {"block_size": 5, "window": 3}, {"shuffle": "stream", "lanes": 12, "run_length": 8}]
REMAINDERS = ["drop", "pad", "keep", "spread"]
WEIGHTS, BUCKETS = np.arange(200) % 5, np.arange(200) ** 2 % 7
CHOICES = [{"weights": WEIGHTS}, {"buckets": BUCKETS}, {"weights": WEIGHTS, "buckets": BUCKETS}]


def ranks(length, batch_size, world_size, **options):
    return [
        tfd.Sampler(length, batch_size, rank=r, world_size=world_size, **options) for r in range(world_size)
    ]


def global_batches(samplers, steps=None):
    each = [numbers(sampler, steps) for sampler in samplers]
    return [sorted(itertools.chain(*step)) for step in zip(*each, strict=True)]


def with_noise(sample, rng):
    return {"n": sample["n"], "noise": rng.integers(1 << 62)}


def noise(batches):
    return [value for batch in batches for value in batch["noise"].tolist()]


@pytest.mark.parametrize("options", [*SHUFFLES, {"buckets": np.arange(20_000) % 3}])
@pytest.mark.parametrize("scale", [1, 1e-320, 4e307])
def test_draws_follow_the_weights(options, scale):
    kinds = np.arange(20_000) % 5
    sampler = tfd.Sampler(20_000, 100, weights=kinds * scale, **options)
    first, second = flat(sampler), flat(sampler)
    counts = np.bincount(kinds[first])
    assert counts[0] == 0 and len(first) == 20_000 and sorted(first) != sorted(second)
    assert np.allclose(counts / 20_000, np.arange(5) / 10, atol=0.015)


def test_draws_are_independent():
    assert len(set(order(50_000, weights=np.ones(50_000)))) == pytest.approx(
        50_000 * (1 - 1 / np.e), rel=0.01
    )


def test_a_bucket_is_drawn_by_its_total_weight():
    ids = np.arange(9000) % 3
    ids[7] = 3  # Smaller than a batch, but drawn with replacement.
    weights = np.array([1, 0, 2, 3000])[ids]
    batches = ids[np.array(global_batches(ranks(9000, 2, 2, weights=weights, buckets=ids)))]
    assert (batches == batches[:, :1]).all()
    assert np.allclose(np.bincount(batches[:, 0]) / len(batches), [0.25, 0, 0.5, 0.25], atol=0.03)


def test_a_weighted_stream_is_still_read_in_runs():
    weights = np.arange(10**5) % 3 + 1
    sampler = ranks(10**5, 50, 2, weights=weights, shuffle="stream", lanes=20, run_length=100)[0]
    assert np.count_nonzero(np.diff(np.unique(flat(sampler))) > 10) < 600


@pytest.mark.parametrize("remainder", REMAINDERS)
def test_every_step_has_one_bucket_and_nothing_is_lost(remainder):
    rng, accepted = random.Random(remainder), 0
    for seed in range(80):
        size, world = rng.randint(1, 4), rng.randint(1, 4)
        sizes = np.array([rng.randint(1, 50) for _ in range(rng.randint(1, 4))])
        ids = np.repeat(np.arange(len(sizes)), sizes)
        rng.shuffle(ids)
        rest = sizes % (size * world)
        refused = {"drop": sizes == rest, "keep": (rest > 0) & (rest < world), "spread": sizes < world}
        options = {"buckets": ids, "remainder": remainder, "seed": seed, "shuffle": seed % 4 > 0}
        if np.any(refused.get(remainder)):
            with pytest.raises(tfd.InputError, match=r"Bucket \d has \d+ samples"):
                ranks(len(ids), size, world, **options)
            continue
        samplers, real, accepted = ranks(len(ids), size, world, **options), [], accepted + 1
        each = [list(sampler) for sampler in samplers]
        for number, step in enumerate(zip(*each, strict=True)):
            assert len(set(ids[np.concatenate(step)])) == 1
            least = size if remainder in ("drop", "pad") else 1
            assert all(least <= len(batch) <= max(size, 2) for batch in step)
            real += [n for s, batch in zip(samplers, step, strict=True) for n in batch[s.mask(number)]]
        for sampler, batches in zip(samplers, each, strict=True):
            assert len(sampler) == len(batches)
            assert sampler._cursor.schedule.samples_per_epoch() == sum(map(len, batches))
        assert len(set(real)) == len(real) == len(ids) - rest.sum() * (remainder == "drop")
    assert accepted > 20


def test_buckets_may_be_named_and_unshuffled():
    for names in (list("babab"), np.array([b"b", b"a", b"b", b"a", b"b"], object), [2.0, -1, 2, -1, 2]):
        sampler = tfd.Sampler(5, 2, buckets=names, shuffle=False, remainder="keep")
        assert numbers(sampler) == [[1, 3], [0, 2], [4]]


@pytest.mark.parametrize("remainder", ["drop", "pad", "spread"])
@pytest.mark.parametrize("options", [*CHOICES, *({"weights": WEIGHTS, **each} for each in SHUFFLES[1:])])
def test_resuming_with_the_same_global_batch_gives_the_same_steps(options, remainder):
    options = {**options, "remainder": remainder, "epochs": 2}
    whole = global_batches(ranks(200, 12, 1, **options))
    for stop in (0, 5, len(whole) // 2, len(whole) - 1):
        samplers = ranks(200, 3, 4, **options)
        before, state = global_batches(samplers, stop), saved(samplers[0])
        assert all(saved(sampler) == state for sampler in samplers)
        assert before + global_batches([restored(s, state) for s in ranks(200, 4, 3, **options)]) == whole


def test_weights_resume_with_any_batch_size():
    sampler = tfd.Sampler(200, 7, weights=WEIGHTS)
    before = flat(sampler, 3)
    after = flat(restored(tfd.Sampler(200, 16, weights=WEIGHTS, remainder="keep"), saved(sampler)))
    assert before + after == order(200, weights=WEIGHTS).tolist()


@pytest.mark.parametrize("size, remainder", [(5, "drop"), (8, "pad")])
def test_buckets_are_cut_anew_only_between_epochs(size, remainder):
    old = tfd.Sampler(200, 8, buckets=BUCKETS)
    new, fresh = (tfd.Sampler(200, size, buckets=BUCKETS, remainder=remainder) for _ in range(2))
    flat(old, 2)
    with pytest.raises(tfd.InputError, match="middle of an epoch"):
        new.load_state_dict(saved(old))
    with pytest.raises(tfd.InputError, match="damaged"):
        old.load_state_dict({**saved(old), "position": 3})
    flat(old, len(old) - 2)
    fresh.set_epoch(1)
    assert flat(restored(new, saved(old))) == flat(fresh)


def test_a_state_for_other_weights_or_buckets_is_refused():
    choices = [{}, *CHOICES, {"weights": WEIGHTS[::-1]}, {"buckets": BUCKETS[::-1]}]
    for first, second in itertools.permutations(choices, 2):
        with pytest.raises(tfd.InputError, match=r"another order: (weights|buckets) is"):
            tfd.Sampler(200, 4, **first).load_state_dict(saved(tfd.Sampler(200, 4, **second)))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"weights": [1, -1, 1]}, "sample 1 is -1"),
        ({"weights": [1, 1, np.nan]}, "sample 2 is nan"),
        ({"weights": [np.inf, 1, 1]}, "sample 0 is inf"),
        ({"weights": [0, 0, 0]}, "all zero"),
        ({"weights": [1, 1]}, r"3 samples, but it has the shape \(2,\)"),
        ({"weights": [1, [1, 2], 1]}, "one value for each"),
        ({"weights": "score"}, "is a str"),
        ({"weights": [1, None, 1]}, "must be numbers"),
        ({"weights": np.ma.array([1, 1, 1], mask=[0, 1, 0])}, "masked"),
        ({"weights": [1, 1, 1], "shuffle": False}, "cannot keep their order"),
        ({"buckets": [[0], [0], [0]]}, "shape"),
        ({"buckets": [0, np.nan, 0]}, "whole numbers"),
        ({"buckets": [0, 0.5, 0]}, "whole numbers"),
        ({"buckets": ["a", None, "a"]}, "whole numbers"),
        ({"buckets": ["a", "b", "a"]}, "Bucket 'b' has 1 samples, fewer than one global batch of 2"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(tfd.InputError, match=message):
        tfd.Sampler(3, 2, **options)


def test_each_draw_has_its_own_random_numbers_however_it_is_read(tmp_path):
    a, b = (rows(tmp_path, range(6), name).random_map(with_noise) for name in "ab")
    ds = tfd.concat([tfd.mix([a, b], [1, 2], resample=False), b[::-1]]).map(dict)
    options = {"weights": np.arange(len(ds)) % 4 == 0, "remainder": "keep"}
    whole = noise(tfd.Loader(ds, 12, **options))
    assert len(set(whole)) == len(ds)
    assert noise(tfd.Loader(ds, 1, **options)) == whole
    with tfd.Loader(ds, 5, workers=1, **options) as loader:
        assert noise(loader) == whole
    shares = [noise(tfd.Loader(ds, 2, rank=rank, world_size=3, **options)) for rank in range(3)]
    assert sorted(itertools.chain(*shares)) == sorted(whole)
    batch = pickle.loads(pickle.dumps(next(iter(tfd.Sampler(ds, 12, **options)))))
    assert noise([ds.get_batch(batch[:5]), ds.get_batch(batch[5:])]) == whole[:12]
    assert len(set(noise([ds.get_batch(np.repeat(batch, 2))]))) >= 12


def test_each_draw_of_an_image_has_its_own_crop(tmp_path):
    image, file = pytest.importorskip("PIL.Image"), io.BytesIO()
    image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)).save(file, "PNG")
    one = tfd.concat([[{"png": file.getvalue()}] * 4]).decode_images({"png": tfd.image.RandomResizedCrop(8)})
    ds, weights = tfd.concat([one, one]), [1, 0, 0, 0, 1, 0, 0, 0]
    (batch,) = tfd.Loader(ds, 8, weights=weights)
    assert len({crop.tobytes() for crop in batch["png"]}) == 8
    samples = ds.__getitems__(next(iter(tfd.Sampler(ds, 8, weights=weights))))
    assert np.array_equal([sample["png"] for sample in samples], batch["png"])


def test_only_the_draws_that_fail_are_skipped(tmp_path):
    def picky(sample):
        if sample["noise"] % 3 == 0:
            raise ValueError("unlucky")
        return sample

    ds, weights = rows(tmp_path, range(40)).random_map(with_noise), np.arange(40) < 2
    with pytest.warns(Warning, match="unlucky"):
        batches = list(tfd.Loader(ds.map(picky), 8, weights=weights, on_error="skip"))
    kept = [value for batch in batches for value in batch["noise"][batch["__mask__"]]]
    assert kept == [value for value in noise(tfd.Loader(ds, 8, weights=weights)) if value % 3]


@pytest.mark.parametrize("remainder", ["drop", "pad", "spread"])
@pytest.mark.parametrize("options", [*CHOICES, {"weights": WEIGHTS, **SHUFFLES[2]}])
@pytest.mark.parametrize("buffer_bytes", [1 << 30, 20_000])
def test_the_planner_reads_ahead(options, remainder, buffer_bytes):
    options = {**options, "remainder": remainder, "rank": 1, "world_size": 2, "epochs": 2}
    with Server() as server:
        ds = tfd.Dataset(
            server.add("a.tfrecord", b"".join(frame(row_record(n)) for n in range(200))), row_spec()
        )
        loader = tfd.Loader(ds, 3, buffer_bytes=buffer_bytes, **options)
        server.requests.clear()
        assert numbers(loader) == numbers(tfd.Sampler(ds, 3, **options))
        # A batch that read for itself would make up to three requests.
        assert len(server.requests) <= (6 if buffer_bytes > 20_000 else 12) and len(loader) > 60


def checksum(options):
    sampler = tfd.Sampler(200, 4, rank=1, world_size=2, epochs=2, seed=5, **with_arrays(options))
    return zlib.crc32(json.dumps(numbers(sampler)).encode())


def with_arrays(options):
    return {**options, **{name: array for name, array in CHOICES[2].items() if name in options}}


def test_the_frozen_orders_and_states_of_version_3(tmp_path):
    frozen = json.loads((ROOT / "tests" / "data" / "state-v3" / "choices.json").read_text())
    for options, expected in frozen["orders"]:
        assert checksum({"remainder": "drop", **options}) == expected, options
    for options, state, following in frozen["states"]:
        sampler = restored(tfd.Sampler(200, 4, seed=3, **with_arrays(options)), state)
        assert sampler.state_dict() == state
        assert flat(sampler, 2) == following
    ds = rows(tmp_path, range(3)).random_map(lambda _, rng: {"noise": rng.bit_generator.random_raw() >> 1})
    assert noise(tfd.Loader(ds, 3, weights=[0, 1, 0])) == frozen["noise"]


def test_unshuffled_buckets_resume_with_the_remainder_that_was_the_default():
    state, following = json.loads((ROOT / "tests/data/defaults-0.2/unshuffled-buckets.json").read_text())
    assert flat(restored(tfd.Sampler(50, 4, shuffle=False, buckets=np.arange(50) % 3), state)) == following


@pytest.mark.parametrize(
    "names, dtype",
    [
        ([False, True], bool),
        ([-128, 0, 127], "i1"),
        ([-300, 5, 65_235], "i8"),
        ([-300, 5, 65_236], "i8"),
        ([2**64 - 257, 2**64 - 1], "u8"),
        ([-(2**63), 2**63 - 1], ">i8"),
        ([-4096, 1, 2], "f2"),
        ([2.0**53, 2.0**53 + 2], "f8"),
    ],
)
def test_the_order_depends_only_on_how_the_buckets_sort(names, dtype):
    ranks = np.random.default_rng(0).integers(len(names), size=200)
    numbered, named = (
        [batch.tolist() for batch in tfd.Sampler(200, 4, buckets=np.array(ids, kind)[ranks])]
        for ids, kind in [(names, dtype), (list("abc"), "U1")]
    )
    assert numbered == named
