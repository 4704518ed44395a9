"""`map_steps` against the same changes made to whole episodes."""

import multiprocessing
import pickle

import numpy as np
import pytest

import tfd
from tests.support.rlds import robot_at
from tests.support.tfds_metadata import flat, plain
from tests.tfds.test_tfds_steps import WINDOWS
from tfd._index.container import Container
from tfd._tfds import leaf_decoding, transforming

NESTED = {"action": [[-1, 0, 1], [0, 1, 2]], "words": [[0], [2]], "seen/image": [[[-1, 0]]]}


@pytest.fixture
def robot(tmp_path):
    return robot_at(tmp_path / "robot")


def numbers(steps):
    return steps["action"][:, 0].astype(int)


def odd(steps):
    return {"n": numbers(steps), "__keep__": numbers(steps) % 2 == 1}


def random_change(rng):
    """A function for `map_steps`, whose results depend on every step that it is given."""
    keep, name = rng.random(100) < 0.75, f"new{rng.integers(2)}"

    def change(steps):
        return {
            "seen": {"state": np.cumsum(steps["seen"]["state"], axis=0)},
            f"{name}/text": [b"%d %s\0" % (steps["id"], text) for text in steps["seen/text"][::-1]],
            f"{name}/left": np.arange(len(steps["action"]))[::-1],
            "__keep__": keep[numbers(steps)],
        }

    return change


def changed(episodes, change):
    for number, columns in episodes:
        if columns["code"]:
            given = {key: np.array(columns[key]) for key in ("action", "seen/text")}
            new = flat(plain(change(given | {"id": number, "seen": {"state": columns["seen/state"]}})))
            if any(keep := new.pop("__keep__")):
                both = (columns | new).items()
                yield (
                    number,
                    {key: [v for v, k in zip(values, keep, strict=True) if k] for key, values in both},
                )


def windows_of(episodes, offsets):
    def taken(values, places):
        return [taken(values, at) for at in places] if places.ndim else values[places]

    for position, (number, columns) in enumerate(episodes):
        for step in range(length := len(columns["code"])):
            sample = {"__episode__": position, "__step__": step, "id": number}
            for path, wanted in sorted(offsets.items()):
                places = step + np.array(wanted)
                if places.ndim or wanted:
                    sample[f"__valid__/{path}"] = ((places >= 0) & (places < length)).tolist()
                for key in (key for key in columns if f"{key}/".startswith(f"{path}/")):
                    sample[key] = taken(columns[key], places.clip(0, length - 1))
            yield sample


def whole(dataset):
    return [(int(episode["id"]), flat(plain(episode["steps"]))) for episode in dataset]


@pytest.mark.parametrize("seed", range(8))
def test_chains_of_changes_and_selections_equal_a_model(robot, seed, monkeypatch):
    monkeypatch.setattr(transforming, "_CHUNK_STEPS", 4)
    rng = np.random.default_rng(seed)
    dataset = tfd.TFDSDataset(robot, ["train", "train[3:]+test+train[:3]"][seed % 2])
    model = whole(dataset)
    for _ in range(3):
        change = random_change(rng)
        dataset, model = dataset.map_steps(change, ["action", "seen", "id"]), list(changed(model, change))
        if model and rng.random() < 0.6:
            chosen = rng.integers(len(model), size=len(model) + 1)
            dataset, model = dataset.select(chosen), [model[at] for at in chosen]
        dataset = pickle.loads(pickle.dumps(dataset))
        assert whole(dataset) == model
        assert dataset.lengths("steps").tolist() == [len(columns["code"]) for _, columns in model]
        names = list(model[0][1]) if model else []
        offsets = WINDOWS | NESTED | {name: [-1, 1] for name in names if name.startswith("new")}
        steps, want = dataset.steps(offsets, metadata="id"), list(windows_of(model, offsets))
        assert [flat(plain(step)) for step in steps] == want
        batch = flat(plain(steps.get_batch(order := rng.permutation(len(steps)))))
        assert batch == {key: [want[at][key] for at in order] for key in batch}
        for name in names:
            values = [value for _, columns in model for value in columns[name]]
            assert plain(steps.column(name)) == values
            assert plain(steps[::-2].column(name)) == values[::-2]
            assert plain(dataset.column(f"steps/{name}")) == [columns[name] for _, columns in model]


def test_goals_are_kept_steps(robot):
    steps = tfd.TFDSDataset(robot).map_steps(odd, "action").steps({"n": 0}, goal=["n", "seen/image"])
    batch = steps.get_batch(range(len(steps)))
    assert batch["n"].tolist() == [11, 13, 41, 51, 53]
    assert batch["__goal__"]["n"].tolist() == [13, 13, 41, 53, 53]
    assert batch["__goal__"]["seen"]["image"][:, 0, 0, 0].tolist() == [13, 13, 41, 53, 53]
    assert batch["__goal_step__"].tolist() == [1, 1, 0, 1, 1]


def test_a_result_replaces_a_group_and_what_was_read_may_be_returned(robot):
    def change(steps):
        steps["action"] += 1
        return {**steps, "seen": numbers(steps), "code/word": ["é"] * len(steps["action"])}

    episodes = tfd.TFDSDataset(robot, "test")
    step = episodes.map_steps(change, ["steps/action", "id"]).steps()[1]
    assert plain([step["seen"], step["code"], step["action"]]) == [92, {"word": "é".encode()}, [92.5, 0]]
    assert episodes.steps().column("action")[1].tolist() == [91.5, -1]


def test_metadata_can_be_given_to_each_step_under_its_own_name(robot):
    episodes = tfd.TFDSDataset(robot, "test")
    mapped = episodes.map_steps(lambda steps: {"id": steps["id"] + np.arange(2)}, "id")
    assert mapped.steps({"id": 0}).column("id").tolist() == [9, 10]


def test_images_are_not_read_and_columns_are_checked_once(robot, monkeypatch):
    episodes, seen, checked = tfd.TFDSDataset(robot), [], []
    episodes.map_steps(odd, "action")
    is_valid = Container.is_valid
    monkeypatch.setattr(leaf_decoding, "decode_pixels", None)
    episodes.map_steps(lambda steps: seen.append(sorted(steps["seen"])) or {}, "seen")
    assert seen == [["state", "text"]] * 4
    monkeypatch.setattr(Container, "is_valid", lambda *args: checked.append(1) or is_valid(*args))
    episodes.map_steps(odd, "action")
    once = len(checked)
    monkeypatch.setattr(transforming, "_CHUNK_STEPS", 1)
    episodes.map_steps(odd, "action")
    assert len(checked) == 2 * once > 0


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "NoneType, not a dict"),
        ({"n": [1, 2]}, r"shape \(2,\).* 3 steps"),
        ({"n": 1}, r"shape \(\)"),
        ({"n": [1.5] * 3}, r"'n' of float64\[\], where .* 'n' of int64"),
        ({"n": [[1]] * 3}, r"'n' of int64\[1\]"),
        ({}, "nothing, where"),
        ({"n": [1] * 3, "__keep__": [0, 1, 2]}, "one bool for each step"),
    ],
)
def test_a_bad_result_names_the_episode(robot, result, message):
    with pytest.raises(tfd.SchemaError, match=f"record 0 of .*00001-of-00002.*{message}"):
        tfd.TFDSDataset(robot).map_steps(lambda s: result if s["id"] == 4 else odd(s), ["action", "id"])


def test_an_exception_names_the_episode(robot):
    with pytest.raises(KeyError, match="seen/image") as raised:
        tfd.TFDSDataset(robot).map_steps(lambda steps: steps["seen/image"], "action")
    assert "record 1 of" in raised.value.__notes__[0]


@pytest.mark.parametrize(("reads", "message"), [("seen/image", "only small"), ("acton", "steps/action")])
def test_bad_reads(robot, reads, message):
    with pytest.raises(tfd.SchemaError, match=message):
        tfd.TFDSDataset(robot).map_steps(odd, reads)


@pytest.mark.parametrize("offsets", [[[0, 1], [0]], [[0.5]], ["0"]])
def test_bad_nested_offsets(robot, offsets):
    with pytest.raises(tfd.SchemaError, match="equally long lists"):
        tfd.TFDSDataset(robot).steps({"action": offsets})


def test_nothing_kept(robot):
    nothing = tfd.TFDSDataset(robot).map_steps(lambda s: odd(s) | {"__keep__": numbers(s) < 0}, "action")
    assert len(nothing) == len(nothing.map_steps(odd, "action").steps({"n": [0, 1]}).column("n")) == 0


@pytest.mark.parametrize(
    "view",
    [
        lambda ds: ds,
        lambda ds: ds.steps(),
        lambda ds: ds[1:].steps(),
        lambda ds: ds.select([1, 0]).steps(),
        lambda ds: tfd.concat([ds[1:], ds[:1]]),
        lambda ds: ds.map_steps(lambda steps: {}, []).steps(),
    ],
)
@pytest.mark.parametrize("split", ["train", "train+test"])
def test_a_state_is_refused_if_other_steps_are_kept(robot, view, split):
    def sampler(dropped):
        episodes = tfd.TFDSDataset(robot, split).map_steps(
            lambda steps: {"__keep__": numbers(steps) != dropped}, "action"
        )
        return tfd.Sampler(view(episodes), 1)

    state = sampler(41).state_dict() | {"position": 1}
    (same := sampler(41)).load_state_dict(state)
    assert same.state_dict() == state
    with pytest.raises(tfd.InputError, match="map_steps keeps"):
        sampler(42).load_state_dict(state)


def test_a_changed_function_gives_new_values(robot):
    episodes = tfd.TFDSDataset(robot, "test", features=["steps/action"])
    for factor in (2, 3):
        mapped = episodes.map_steps(lambda steps, k=factor: {"action": steps["action"] * k}, "action")
        assert mapped.steps().column("action")[:, 1].tolist() == [-factor] * 2
        assert mapped[0]["steps"]["action"][:, 1].tolist() == [-factor] * 2


def test_packing_follows_a_changed_function(robot):
    for width in (2, 3, 1):
        steps = tfd.TFDSDataset(robot).map_steps(
            lambda steps, n=width: {"ids": numbers(steps)[:, None].repeat(n, 1)}, "action"
        )
        rows = tfd.pack(steps.steps({"ids": 0}), "ids", 6)
        assert sum(np.count_nonzero(row["ids"]) for row in rows) == 13 * width


def test_a_mix_of_different_robots_has_one_shape(robot):
    def padded(steps):
        return {"action": np.pad(steps["action"], [(0, 0), (0, 1)]), "task": steps["seen/text"]} | odd(steps)

    each = [
        tfd.TFDSDataset(robot, split).map_steps(padded, ["action", "seen"]) for split in ("train", "test")
    ]
    mixed = tfd.mix([one.steps({"action": NESTED["action"], "task": 0, "n": 0}) for one in each], [1, 1])
    for batch in tfd.Loader(mixed, 3):
        count = len(batch["n"])
        assert (batch["action"].shape, batch["__valid__"]["action"].shape) == (
            (count, 2, 3, 3),
            (count, 2, 3),
        )
        assert batch["action"][:, 1, 0, 0].tolist() == (batch["n"] + 0.5).tolist()
        assert batch["task"].tolist() == [b"text %d" % n for n in batch["n"]]


def test_mapped_and_stored_episodes_together_are_a_plain_dataset(robot):
    episodes = tfd.TFDSDataset(robot)
    assert type(episodes._of(tfd.concat([episodes, episodes.map_steps(odd, "action")])._view)) is tfd.Dataset


def overwrite(steps):
    steps._view.computed["steps/n"].values.array[0] = -1


@pytest.mark.slow
def test_a_spawned_worker_has_the_same_memory(robot):
    steps = tfd.TFDSDataset(robot).map_steps(lambda steps: odd(steps), "action").steps({"n": 0})
    worker = multiprocessing.get_context("spawn").Process(target=overwrite, args=(steps,))
    worker.start()
    worker.join()
    assert steps.column("n").tolist() == [-1, 13, 41, 51, 53]


def test_every_spelling_of_a_path_names_one_feature(robot):
    def change(steps):
        assert "seen/state" in steps and "seen/other" not in steps and steps.get("seen/other") is None
        steps["seen/state"] = steps.get("seen/state") + 100
        steps["seen"]["state"] += 1
        steps["copy"] = steps["seen/state"]
        return {**steps, "steps/action": steps["action"] * 2}

    episodes = tfd.TFDSDataset(robot)
    before = episodes.steps().columns(["action", "seen/state"])
    after = episodes.map_steps(change, ["steps/action", "seen/state"]).steps()
    assert plain(after.column("action")) == plain(before["action"] * 2)
    assert (
        plain(after.column("seen/state")) == plain(after.column("copy")) == plain(before["seen/state"] + 101)
    )


def test_one_bool_keeps_or_drops_a_whole_episode(robot):
    episodes = tfd.TFDSDataset(robot)
    kept = episodes.map_steps(lambda steps: {"__keep__": len(steps["action"]) > 2}, "action")
    assert kept.lengths("steps").tolist() == [n for n in episodes.lengths("steps").tolist() if n > 2]
    with pytest.raises(tfd.SchemaError, match="starts with __"):
        episodes.map_steps(lambda steps: {"seen": {"__keep__": numbers(steps) > 0}}, "action")
