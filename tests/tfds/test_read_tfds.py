"""`read_tfds`, and the commands on prepared directories."""

import io
import json
import pickle
import random
import re
import shutil
import sys
import tempfile
import threading
import types

import numpy as np
import pytest
from PIL import Image

import tfd
from tests.support import flip
from tests.support.flat_tfds import make
from tests.support.rlds import FEATURES, episode, picture, robot_at
from tests.support.servers import Server
from tests.support.tfds_metadata import edit, flat, plain, prepare
from tfd import _core
from tfd._tfds import leaf_decoding
from tfd.cli import main


def ids(batches):
    return [i for batch in batches for i in batch["id"].tolist()]


@pytest.fixture
def toy(tmp_path):
    return make(tmp_path / "toy")


@pytest.fixture
def bridge(samples, tmp_path):
    source = samples / "tfds/bridge_dataset/1.0.0"
    folder = shutil.copytree(source, tmp_path / "bridge", copy_function=shutil.copyfile)
    folder.chmod(0o755)
    return folder


def test_columns_arrow_and_class_names(toy):
    before = set(toy.iterdir())
    scan = pickle.loads(pickle.dumps(tfd.read_tfds(toy, batch_size=8)))
    assert [len(batch["id"]) for batch in scan] == [8, 8, 4]
    assert next(iter(scan))["meta"]["text"][7] == b"t7"
    assert scan.class_names == {"label": ["even", "odd"]}
    assert scan.to_arrow().read_all().to_pylist()[3] == {"id": 3, "label": 1, "meta": {"text": b"t3"}}
    assert list(next(iter(tfd.read_tfds(toy, features=["id"])))) == ["id"]
    pairs = tfd.read_tfds(toy, as_supervised=True)
    assert pairs.to_arrow().read_all().to_pylist()[1] == {"input": {"text": b"t1"}, "target": 1}
    assert set(toy.iterdir()) == before


def test_shards_cover_any_selection_exactly(toy):
    rng = random.Random(0)
    for _ in range(40):
        start = rng.randrange(20)
        stop, size, count = rng.randint(start + 1, 20), rng.randint(1, 9), rng.choice([None, 1, 3, 50])
        options = {"examples_per_shard": size, "num_shards": count, "batch_size": rng.randint(1, 6)}
        scan = tfd.read_tfds(toy, split=f"train[{start}:{stop}]+test", **options)
        wanted = [*range(start, stop), *range(20, 24)]
        total = len(wanted)
        cuts = [i * total // count for i in range(count)] if count else range(0, total, size)
        cuts = sorted({*cuts, total})
        parts = [ids(scan.read_shard(pickle.loads(pickle.dumps(shard)))) for shard in scan.list_shards()]
        assert parts == [wanted[a:b] for a, b in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
        assert ids(scan) == wanted


@pytest.mark.parametrize("pad", [3000, 40_000])
def test_skipped_records_are_not_checksummed_nor_walked_twice(tmp_path, monkeypatch, pad):
    count = 12_000_000 // pad
    folder = make(tmp_path / "big", pad=pad, train=[count])
    path = next(folder.glob("*.tfrecord-*"))
    with path.open("r+b") as file:
        file.seek(pad // 2)
        file.write(b"!")
    with pytest.raises(tfd.CorruptDataError, match=path.name):
        list(tfd.read_tfds(folder))
    walked, split_frames = [], _core.split_frames

    def counting(data, verify=True):
        found = split_frames(data, verify)
        walked.append(0 if verify else len(found[0]) or 1)
        return found

    monkeypatch.setattr(_core, "split_frames", counting)
    scan = tfd.read_tfds(folder, split="train[1:]", num_shards=12)
    parts = [ids(pickle.loads(pickle.dumps(scan)).read_shard(shard)) for shard in scan.list_shards()[::-1]]
    assert [i for part in parts[::-1] for i in part] == list(range(1, count))
    assert sum(walked) < 4 * count  # From the file's start each time, it would be six times the count.


def test_shuffle_files(tmp_path):
    folder = make(tmp_path / "d", train=[2] * 12)
    orders = [ids(tfd.read_tfds(folder, shuffle_files=True, seed=seed)) for seed in (1, 1, 2, None)]
    assert orders[0] == orders[1] != orders[2] != orders[3]
    assert all(sorted(order) == list(range(24)) for order in orders)
    assert orders[0][1::2] == [i + 1 for i in orders[0][::2]]


def test_lists_of_directories(toy, tmp_path):
    scan = tfd.read_tfds([toy, make(tmp_path / "b", 100, train=[3])], num_shards=1)
    assert [ids([batch]) for batch in scan] == [list(range(20)), [100, 101, 102]]
    other = make(tmp_path / "c", dtype="int32")
    with pytest.raises(tfd.SchemaError, match="'id' is Tensor int64.*int32"):
        tfd.read_tfds([toy, other])
    assert tfd.read_tfds([toy, other], features=["label"]).num_examples == 40


def test_names(tmp_path, monkeypatch):
    for first, place in enumerate(["a/1.9.0", "a/1.10.0", "a/2.0.0", "b/1.0.0"]):
        make(tmp_path / "toy" / place, first, train=[1])
    (tmp_path / "toy/a/3.0.0").mkdir()
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    for name, first in {"toy/a": 2, "toy/a:1.*.*": 1, "toy/a:1.9.0": 0, "toy/b": 3}.items():
        assert ids(tfd.read_tfds(name)) == [first]
    assert ids(tfd.read_tfds("toy:1.*.*", config="a", data_dir=tmp_path, download=True)) == [1]
    for name, message in {"toy": "config=: a, b", "toy/c": "are: a, b", "toy/b:4.0.0": "are: 1.0.0"}.items():
        with pytest.raises(tfd.InputError, match=message):
            tfd.read_tfds(name)
    (tmp_path / "toy/.config").mkdir()
    (tmp_path / "toy/.config/metadata.json").write_text('{"default_config_name": "b"}')
    assert ids(tfd.read_tfds("toy")) == [3]


@pytest.mark.parametrize(
    "options",
    [
        {"split": "nope"},
        {"batch_size": 0},
        {"num_shards": 0},
        {"fps": 0},
        {"config": "a"},
        {"videos": "a/b"},
        {"features": ["nope"]},
        {"as_supervised": True, "features": ["id"]},
    ],
)
def test_bad_arguments(toy, options):
    with pytest.raises((tfd.InputError, tfd.SchemaError)):
        tfd.read_tfds(toy, **options)


@pytest.mark.parametrize(("shard", "listed"), [(2, 9), (2, 11), (2, 0), (1, 1)])
def test_a_wrong_count_names_the_file(toy, shard, listed):
    info = json.loads((toy / "dataset_info.json").read_text())
    info["splits"][0]["shardLengths"][shard] = str(listed)
    (toy / "dataset_info.json").write_text(json.dumps(info))
    with pytest.raises(tfd.CorruptDataError, match=f"{shard}-of-00004 has .* says {listed}"):
        list(tfd.read_tfds(toy, examples_per_shard=4))


def test_a_missing_file_is_named(toy):
    (toy / "toy-train.tfrecord-00003-of-00004").unlink()
    with pytest.raises(tfd.InputError, match="00003-of-00004 is listed"):
        list(tfd.read_tfds(toy))


def test_handing_over_names_the_package(toy, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    for options in {"read_config": object()}, {"decoders": {"id": object()}}:
        with pytest.raises(ImportError, match="pip install 'tensorflow-datasets>="):
            tfd.read_tfds(toy, **options)
    with pytest.raises(ImportError, match="pip install 'tensorflow-datasets>="):
        tfd.read_tfds("absent", data_dir=tmp_path, download=True)


def test_without_a_schema(samples):
    with pytest.warns(tfd.DataWarning, match="features.json"):
        scan = tfd.read_tfds(samples / "tfds/c4/2.3.0")
    assert scan.to_arrow().read_all()["text"].to_pylist() == next(iter(scan))["text"].to_list()


def test_a_remote_shard_requests_only_its_files(toy):
    with Server({f"toy/1.0.0/{path.name}": path.read_bytes() for path in toy.iterdir()}) as server:
        scan = tfd.read_tfds(server.url("toy/1.0.0"), examples_per_shard=4)
        assert not [request for request in server.requests if "tfrecord" in request.path]
        server.requests.clear()
        assert ids(pickle.loads(pickle.dumps(scan)).read_shard(scan.list_shards()[3])) == [12, 13, 14, 15]
        assert {request.path[-14:] for request in server.requests} == {"00002-of-00004"}
        assert ids(tfd.read_tfds("toy:1.0.0", data_dir=server.url())) == list(range(20))
        del server.files["toy/1.0.0/toy-train.tfrecord-00003-of-00004"]
        with pytest.raises(tfd.InputError, match="00003-of-00004 is listed"):
            list(scan)


def test_a_file_system(toy, tmp_path):
    import fsspec

    fs, root = fsspec.filesystem("memory"), f"/{tmp_path.name}"
    for path in toy.iterdir():
        fs.pipe(f"{root}/toy/a/1.0.0/{path.name}", path.read_bytes())
    assert ids(tfd.read_tfds("toy", data_dir=root, fs=fs)) == list(range(20))
    assert ids(tfd.read_tfds(f"{root}/toy/a/1.0.0", fs=fs, split="train[9:11]")) == [9, 10]
    fs.rm(root, recursive=True)


def test_episodes_and_videos(bridge, tmp_path):
    av = pytest.importorskip("av")
    path = "steps/observation/image_0"
    options = {"split": "train[:2]", "features": [path, "steps/action"]}
    decoded = list(tfd.read_tfds(bridge, **options))
    stored = next(iter(tfd.read_tfds(bridge, decoders={path: tfd.SkipDecoding()}, **options)))
    images = decoded[0]["steps"]["observation"]["image_0"]
    assert len(decoded) == 2 and decoded[0]["steps"]["action"].shape == (len(images), 7)
    assert np.array_equal(Image.open(io.BytesIO(stored["steps"]["observation"]["image_0"][1])), images[1])

    scan = tfd.read_tfds(bridge, split="train[:2]", features=["steps/action"], videos={"front": path}, fps=10)
    first = pickle.loads(pickle.dumps(next(iter(scan))))
    video = first["videos"]["front"]
    assert first["steps"]["observation"] == {}
    assert (video.frame_count, video.duration_s) == (len(images), len(images) / 10)
    assert np.array_equal(list(video.iter_frame_arrays()), images)
    assert np.array_equal(list(video.clipped(from_timestamp_s=0.15, to_timestamp_s=0.3)), images[1:3])
    frames = scan.to_arrow().read_all().to_pylist()[0]["videos"]["front"]
    assert frames == stored["steps"]["observation"]["image_0"].tolist()
    with pytest.raises(ValueError, match="Cannot clip"):
        video.clipped(0, video.duration_s + 1)
    with pytest.raises(tfd.SchemaError, match=path):
        tfd.read_tfds(bridge, videos="steps/action")

    video[:4].write_mp4(tmp_path / "a.mp4", crf=10)
    with av.open(str(tmp_path / "a.mp4")) as container:
        assert container.streams.video[0].average_rate == 10
        again = np.array([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    assert np.abs(again.astype(int) - images[:4]).mean() < 5


def test_an_abandoned_pass_leaves_no_threads(bridge):
    episodes = iter(tfd.read_tfds(bridge, features=["steps/observation/image_0"], num_parallel_calls=2))
    next(episodes)
    episodes.close()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("tfd_")]


def test_odd_frames(tmp_path):
    pytest.importorskip("av")
    video = tfd.VideoFrameSequence(np.full((3, 15, 17, 1), 300.0), 29.97)
    assert video[-1].shape == (15, 17, 3) and (video[0] == 255).all()
    assert [frame.pts for frame in video.iter_frames()] == [0, 1, 2]
    video.write_mp4(tmp_path / "odd.mp4")
    with pytest.raises(tfd.SchemaError, match="frame 1"):
        tfd.VideoFrameSequence([video[0], b"not an image"]).write_mp4(tmp_path / "bad.mp4")
    assert [path.name for path in tmp_path.iterdir()] == ["odd.mp4"]


def test_info_builds_no_index(toy, capsys, cache_dir):
    before = set(toy.iterdir())
    assert main(["info", str(toy)]) == 0
    assert "train  20 examples in 4 files" in capsys.readouterr().out
    assert main(["info", str(toy), "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert facts["splits"]["test"]["records"] == 4
    assert facts["schema"]["label"]["class_names"] == ["even", "odd"]
    assert set(toy.iterdir()) == before and not list(cache_dir.iterdir())


def test_prebuild_serves_every_split_and_its_steps(bridge, capsys):
    with pytest.raises(tfd.StaleIndexError):
        tfd.TFDSDataset(bridge, build="never")
    assert main(["prebuild", str(bridge)]) == 0
    out = capsys.readouterr().out
    for split in "train", "val":
        steps = tfd.TFDSDataset(bridge, split, build="never").steps({"action": [0, 1]})
        assert f"steps={len(steps)}" in out and steps[0]["action"].shape == (2, 7)
    assert main(["prebuild", str(bridge), "--index-file", str(bridge / "one.index")]) == 2


def test_info_shows_the_schema(toy, capsys):
    assert main(["info", str(toy)]) == 0
    out = capsys.readouterr().out
    assert re.search(r"meta/text +Text string", out) and re.search(r"label +ClassLabel int64.*2 classes", out)


def with_supervised_keys(folder, keys):
    edit(folder / "dataset_info.json", lambda info: info.update(supervisedKeys=keys))
    return folder


def items(*nodes):
    return {"tuple": {"items": list(nodes)}}


ID, LABEL, TEXT = ({"featureKey": key} for key in ("id", "label", "meta/text"))


@pytest.mark.parametrize(
    ("keys", "want"),
    [
        ({"input": "id", "output": "label"}, {"input": 3, "target": 1}),
        (items(TEXT, LABEL, ID), {"input": b"t3", "target": 1, "sample_weight": 3}),
        (
            items({"dict": {"dict": {"a": ID, "b": items(TEXT, ID)}}}, LABEL),
            {"input": {"a": 3, "b": {"0": b"t3", "1": 3}}, "target": 1},
        ),
    ],
)
def test_every_form_of_supervised_keys(toy, keys, want):
    scan = tfd.read_tfds(with_supervised_keys(toy, keys), split="train[3:4]", as_supervised=True)
    assert scan.to_arrow().read_all().to_pylist() == [want]
    assert flat(plain(next(iter(scan)))) == {key: [value] for key, value in flat(want).items()}


def test_supervised_keys_that_are_absent_or_differ(toy, tmp_path):
    other = with_supervised_keys(make(tmp_path / "other"), items(LABEL, ID))
    with pytest.raises(tfd.SchemaError, match="differ in supervisedKeys"):
        tfd.read_tfds([toy, other], as_supervised=True)
    with pytest.raises(tfd.InputError, match="no usable supervisedKeys"):
        tfd.read_tfds(with_supervised_keys(toy, None), as_supervised=True)


def test_verify_can_be_turned_off(toy):
    path = toy / "toy-test.tfrecord-00000-of-00001"
    flip(path, path.stat().st_size - 1)
    with pytest.raises(tfd.CorruptDataError, match=path.name):
        list(tfd.read_tfds(toy, split="test"))
    assert ids(tfd.read_tfds(toy, split="test", verify=False)) == [20, 21, 22, 23]


def test_video_frames_are_decoded_on_use(tmp_path, monkeypatch):
    seen, decode = [], leaf_decoding.decode_pixels
    monkeypatch.setattr(leaf_decoding, "decode_pixels", lambda *a: seen.append(bytes(a[0])) or decode(*a))
    episodes = list(tfd.read_tfds(robot_at(tmp_path), videos={"front": "steps/seen/image"}, fps=2))
    clip = episodes[1]["videos"]["front"].clipped(1, 2)
    assert (clip.frame_count, clip.duration_s, seen) == (2, 1, [])
    assert clip[1][0, 0].tolist() == [13, 1, 2]
    assert seen == [picture(13)]


@pytest.mark.parametrize("threads", [1, 3])
def test_the_episodes_before_an_undecodable_one_are_given(tmp_path, threads):
    shard = [episode(0, 1), episode(1, 1), episode(2, 1) | {"steps/seen/image": [b"no image"]}]
    episodes = iter(
        tfd.read_tfds(prepare(tmp_path, FEATURES, {"train": [shard]}), num_parallel_calls=threads)
    )
    assert [next(episodes)["id"] for _ in range(2)] == [0, 1]
    with pytest.raises(tfd.SchemaError, match=r"record 2 .*steps/seen/image"):
        next(episodes)


def test_a_remote_shard_leaves_no_local_copy(toy, tmp_path, cache_dir, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))

    def copies():
        return [*scratch.iterdir(), *cache_dir.iterdir()]

    with Server({path.name: path.read_bytes() for path in toy.iterdir()}) as server:
        scan = tfd.read_tfds(server.url(), batch_size=2)
        (shard,) = scan.list_shards()
        assert ids(scan.read_shard(shard)) == list(range(20)) and not copies()
        abandoned = scan.read_shard(shard)
        next(abandoned)
        abandoned.close()
        assert not copies()
        name = "toy-train.tfrecord-00002-of-00004"
        server.files[name] = server.files[name][:-5]
        with pytest.raises(tfd.CorruptDataError, match=name):
            list(scan.read_shard(shard))
        assert not copies()


@pytest.mark.parametrize("given", ["fs", "storage_options"])
def test_tfds_is_not_handed_a_file_system_that_it_would_ignore(given, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", types.SimpleNamespace(builder=None))
    options = {"fs": pytest.importorskip("fsspec").filesystem("memory"), "storage_options": {"a": 1}}
    with pytest.raises(tfd.InputError, match="cannot use fs or storage_options"):
        tfd.read_tfds("absent", data_dir="memory://no-tfds", download=True, **{given: options[given]})


def test_a_new_remote_version_is_found_despite_a_listing_cache(toy):
    memory = pytest.importorskip("fsspec.implementations.memory")

    class Caching(memory.MemoryFileSystem):
        cachable = False

        def ls(self, path, detail=True, **options):
            if (path, detail) not in listings:
                listings[path, detail] = super().ls(path, detail, **options)
            return listings[path, detail]

        def invalidate_cache(self, path=None):
            if path is None:
                listings.clear()

    listings, fs = {}, Caching()
    fs.put(str(toy), "/versions/toy/1.0.0", recursive=True)
    tfd.read_tfds("toy", data_dir="/versions", fs=fs)
    fs.put(str(toy), "/versions/toy/2.0.0", recursive=True)
    fs.rm("/versions/toy/1.0.0/dataset_info.json")
    found, expected = tfd.read_tfds("toy", data_dir="/versions", fs=fs), tfd.read_tfds(toy)
    assert [batch["id"].tolist() for batch in found] == [batch["id"].tolist() for batch in expected]
