"""What `prebuild` makes serves other machines and copies, and never a shard that was written again."""

import io
import json
import os
import random
import shutil

import numpy as np
import pytest

import tfd
from tests.support import example, frame, write_records
from tests.support.columns import plain, write_samples
from tests.support.rlds import robot_at
from tests.support.servers import Server
from tests.support.tfds_metadata import group, prepare, sequence, tensor
from tfd._read.columns import building


@pytest.fixture(params=["http", "s3"])
def server(request):
    """A server with `put(name, data)` and a log."""
    if request.param == "s3":
        yield request.getfixturevalue("s3")
        return
    with Server(writable=True) as http:
        http.put = http.add
        yield http


@pytest.fixture
def http():
    with Server() as server:
        yield server


@pytest.fixture
def new_machine(tmp_path_factory, monkeypatch):
    return lambda: monkeypatch.setenv("TFD_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


def shard_reads(server):
    """Return the requests for shards' bytes since the last call. Asking for 1 KiB gives the size and ETag."""
    reads = [
        r for r in server.requests if r.method == "GET" and (".tfrecord" in r.path or r.path.endswith(".tar"))
    ]
    server.requests.clear()
    return [r for r in reads if not r.path.endswith(".index") and r.headers.get("range") != "bytes=0-1023"]


def upload(put, folder):
    urls = [put(f"d/{path.name}", path.read_bytes()) for path in folder.iterdir()]
    return urls[0].rpartition("/")[0]


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def documents(count=20):
    notes = (json.dumps({"a": n, "b": n / 2, "ids": [n] * 3}) for n in range(count))
    records = [
        example(key=f"k{n}", label=n % 3, tokens=[n] * (1 + n % 4), json=j) for n, j in enumerate(notes)
    ]
    return b"".join(map(frame, records))


def test_a_new_machine_filters_and_packs_without_reading_a_shard(server, new_machine):
    url = server.put("d/a.tfrecord", documents())
    tfd.prebuild(url, columns=["label", "json:a"], lengths=["tokens"])
    assert shard_reads(server)
    new_machine()
    ds = tfd.Dataset(url, build="never")
    chosen = ds.select((ds.column("label") == 1) & (ds.column("json", item="a") < 9))
    assert chosen.column("json", item="b").tolist() == [0.5, 2, 3.5]
    rows = tfd.pack(chosen, "tokens", 8, seed=None)
    assert shard_reads(server) == []
    assert sorted(rows[0]["tokens"].tolist()) == [0, 1, 1, 4, 7, 7, 7, 7]


def test_arrays_in_a_tar_are_packed_without_reading_a_shard(server, new_machine, tmp_path):
    samples = [{"__key__": f"k{n}", "npy": npy(np.full((n, 2), n, "u2"))} for n in (1, 2, 3)]
    url = server.put("d/a.tar", write_samples(tmp_path / "a.tar", samples).read_bytes())
    tfd.prebuild(url, lengths=["npy"])
    new_machine()
    shard_reads(server)
    rows = tfd.pack(tfd.Dataset(url, build="never"), "npy", 6, mode="split", seed=None)
    assert shard_reads(server) == []
    np.testing.assert_array_equal(rows[0]["npy"], np.uint16([[1, 2, 2, 3, 3, 3]] * 2).T, strict=True)


def test_the_advice_builds_what_pack_needs(tmp_path, run):
    records = [example(raw=np.uint16([7, 8]).tobytes(), json=b'{"ids": [7, 8]}')]
    tfd.prebuild(path := write_records(tmp_path / "a.tfrecord", records))
    for name, how in [("raw", {"dtype": "uint16"}), ("json", {"item": "ids"})]:
        with pytest.raises(tfd.StaleIndexError, match="--lengths") as caught:
            tfd.pack(tfd.Dataset(path, build="never"), name, 2, **how)
        assert run("prebuild", path, "--lengths", str(caught.value).split()[-1].strip("'")).status == 0
        assert tfd.pack(tfd.Dataset(path, build="never"), name, 2, **how)[0][name].tolist() == [7, 8]
    assert "not a dtype" in run("prebuild", path, "--lengths", "raw=short words").err


def test_a_new_machine_samples_steps_without_reading_a_shard(server, new_machine, tmp_path):
    url = upload(server.put, robot_at(tmp_path))
    tfd.prebuild(url, columns=["action", "steps/grid", "id"])
    new_machine()
    shard_reads(server)
    episodes = tfd.TFDSDataset(url, build="never")
    steps = episodes.select(episodes.lengths("steps") > 1).steps({"action": range(2)}, metadata="id")
    columns = steps.columns(["action", "grid", "id"])
    assert shard_reads(server) == []
    batch = steps.get_batch(range(len(steps)))
    assert plain(columns["action"]) == plain(batch["action"][:, 0]) and len(steps) == 12
    assert plain(columns["id"]) == plain(batch["id"])


def test_every_column_of_steps_equals_their_batch(http, tmp_path):
    names = ["action", "code", "words", "grid", "depth"]
    for where in (upload(http.add, robot_at(tmp_path)), tmp_path):
        steps = tfd.TFDSDataset(where).steps()
        batch = steps.get_batch(range(len(steps)))
        assert plain(steps.columns(names)) == plain({name: batch[name] for name in names})


def test_a_column_of_steps_reads_only_its_values(http, tmp_path):
    step = group(action=tensor("float32", 2), image=tensor("string"), reward=tensor("float32"))
    episode = {"steps/action": [0.5] * 6, "steps/image": [bytes(20_000)] * 3, "steps/reward": [1.0] * 3}
    features = group(steps=sequence(step, "dataset_feature.Dataset"))
    steps = tfd.TFDSDataset(upload(http.add, prepare(tmp_path, features, {"train": [[episode] * 4]}))).steps()
    before = http.sent
    assert (steps.column("action").sum(), steps.column("reward").sum()) == (12, 12)
    assert http.sent - before < 3000


@pytest.mark.parametrize(
    "view", [lambda ds: ds, lambda ds: tfd.join(ds[::-1], ds)[::-1], lambda ds: tfd.concat([ds[:3], ds[3:]])]
)
def test_columns_and_further_items_take_one_pass(http, view):
    ds = view(tfd.Dataset(http.add("a.tfrecord", documents())))
    shard_reads(http)
    columns = ds.columns(["label", "key", "tokens"])
    assert list(columns) == ["label", "key", "tokens"] and columns["key"][3] == "k3"
    assert len(shard_reads(http)) == 1
    assert [ds.column("json", item=item)[4].tolist() for item in ("a", "b", "ids")] == [4, 2, [4] * 3]
    assert len(shard_reads(http)) == 1


def test_a_json_field_that_is_most_of_large_data_is_not_copied(tmp_path, monkeypatch):
    monkeypatch.setattr(building, "_JSON_BYTES", 100)
    (path := tmp_path / "a.tfrecord").write_bytes(documents())
    assert tfd.Dataset(path).column("json", item="a").tolist() == list(range(20))
    assert len(list(tmp_path.glob("*.column-*"))) == 1


def test_a_bad_column_spoils_no_other(tmp_path):
    ds = tfd.Dataset(write_records(tmp_path / "a.tfrecord", [example(a=1, b=1, c=2), example(a=2, b=0.5)]))
    with pytest.raises(tfd.SchemaError, match=r"record 1 .*'b' has .* float32, than the int64 of .*record 0"):
        ds.columns(["a", "b", "c"])
    assert plain(ds.columns(["a", "c"], default={"c": -1})) == {"a": [1, 2], "c": [2, -1]}


def labelled(label):
    """A shard whose size and ends do not depend on the label in its middle."""
    filler = frame(example(label=0, filler=random.Random(0).randbytes(40_000)))
    return filler + frame(example(label=label)) + filler


def overwrite(path, data):
    status = path.stat()
    while path.stat().st_ctime_ns == status.st_ctime_ns:  # The clock may be coarse.
        path.write_bytes(data)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def labels(where):
    return tfd.Dataset(where, build="never").column("label").tolist()


@pytest.fixture
def prebuilt(tmp_path):
    (folder := tmp_path / "data").mkdir()
    (folder / "a.tfrecord").write_bytes(labelled(1))
    tfd.prebuild(folder, columns=["label"])
    return folder


@pytest.mark.parametrize("copy", [shutil.copy, shutil.copy2])
def test_columns_move_with_the_data(prebuilt, tmp_path, log, copy):
    moved = shutil.copytree(prebuilt, tmp_path / "moved", copy_function=copy)
    assert labels(moved) == [0, 1, 0]
    assert tfd.prebuild(moved, prune=True)[0].pruned == () and log("scanning") == []


@pytest.mark.parametrize("is_copy", [False, True])
def test_a_shard_with_the_same_size_ends_and_time_is_noticed(prebuilt, tmp_path, is_copy):
    folder = shutil.copytree(prebuilt, tmp_path / "moved") if is_copy else prebuilt
    assert labels(folder) == [0, 1, 0]
    overwrite(folder / "a.tfrecord", labelled(2))
    with pytest.raises(tfd.StaleIndexError, match="a.tfrecord.*--force"):
        labels(folder)
    tfd.prebuild(folder, columns=["label"], force=True)
    assert labels(folder) == [0, 2, 0]


def test_pruning_notices_such_a_shard(prebuilt):
    overwrite(prebuilt / "a.tfrecord", labelled(2))
    assert [".column-" in path for path in tfd.prebuild(prebuilt, prune=True)[0].pruned] == [True]


def test_a_touched_shard_is_checked_once(prebuilt, log, new_machine):
    overwrite(prebuilt / "a.tfrecord", labelled(1))
    log("scanning")
    assert [(labels(prebuilt), len(log("scanning"))) for _ in range(2)] == [([0, 1, 0], 1), ([0, 1, 0], 0)]
    tfd.prebuild(prebuilt, columns=["label"])
    new_machine()
    assert (labels(prebuilt), log("scanning")) == ([0, 1, 0], [])


def test_uploaded_columns_serve_until_a_shard_is_replaced(prebuilt, server, new_machine, log):
    url = upload(server.put, prebuilt) + "/a.tfrecord"
    log("scanning")
    assert labels(url) == [0, 1, 0]
    tfd.prebuild(url, columns=["label"])
    assert log("scanning") == []
    server.put("d/a.tfrecord", labelled(2))
    new_machine()
    with pytest.raises(tfd.StaleIndexError, match="records have changed"):
        labels(url)


def test_a_tar_is_scanned_again_and_says_why(tmp_path, caplog):
    def archive(label):
        sample = {"__key__": "a", "head": bytes(40_000), "cls": label, "tail": bytes(40_000)}
        return write_samples(tmp_path / "new/a.tar", [sample]).read_bytes()

    (folder := tmp_path / "data").mkdir()
    (folder / "a.tar").write_bytes(archive(b"1"))
    tfd.prebuild(folder, columns=["cls"])
    moved = shutil.copytree(folder, tmp_path / "moved")
    assert tfd.Dataset(moved, build="never").column("cls").tolist() == [b"1"]
    overwrite(folder / "a.tar", archive(b"2"))
    with pytest.raises(tfd.StaleIndexError, match="tar has no checksums.*--column cls"):
        tfd.Dataset(folder, build="never").column("cls")
    assert tfd.Dataset(folder).column("cls").tolist() == [b"2"]
    assert "tar has no checksums" in caplog.text


def test_a_join_of_tars_scans_nothing_if_it_may_not_build(tmp_path):
    tfd.prebuild(path := write_samples(tmp_path / "a.tar", [{"__key__": "a", "cls": b"12"}]))
    ds = tfd.Dataset(path, build="never")
    assert ds.lengths("cls").tolist() == [2]
    with pytest.raises(tfd.StaleIndexError, match="--column cls"):
        tfd.join(ds, tfd.Dataset(path, build="never")).columns(["cls"])


def test_columns_are_named_as_prebuild_names_them(tmp_path, run):
    records = [example(json=json.dumps({"a": {"b": n}}), **{"json:c": -n}) for n in range(3)]
    path = write_records(tmp_path / "a.tfrecord", records)
    assert "Columns: json:a.b, json:c" in run("prebuild", path, "--column=json:a.b", "--column=json:c").lines
    columns = tfd.Dataset(path, build="never").columns(["json:a.b", "json:c"])
    assert plain(columns) == {"json:a.b": [0, 1, 2], "json:c": [0, -1, -2]}


def test_a_mistyped_column_fails_after_the_others_are_published(server, new_machine):
    url = server.put("d/a.tfrecord", documents(3))
    with pytest.raises(tfd.SchemaError, match="No record has 'lable' or 'tokns'"):
        tfd.prebuild(url, columns=["lable", "label"], lengths=["tokns"])
    new_machine()
    assert tfd.Dataset(url, build="never").column("label").tolist() == [0, 1, 2]


def test_the_advice_for_a_tfds_directory_builds_its_steps_too(http, tmp_path):
    url = upload(http.add, robot_at(tmp_path))
    with pytest.raises(tfd.StaleIndexError, match=f"none at {url}/.* tfd prebuild {url}/$"):
        tfd.TFDSDataset(url, build="never")


@pytest.mark.parametrize("option", ["columns", "lengths"])
def test_a_name_that_no_split_has(tmp_path, option):
    robot = robot_at(tmp_path / "robot")
    with pytest.raises(tfd.SchemaError, match="No record of .*robot.* has 'acton'. 'tfd info'"):
        tfd.prebuild(robot, **{option: ["acton", "action", "id"]})
    assert len(tfd.TFDSDataset(robot, "test", build="never").steps()) == 2


def test_a_name_that_only_one_split_has(tmp_path):
    splits = {"train": [[{"id": [1], "extra": [5]}]], "test": [[{"id": [2]}]]}
    folder = prepare(tmp_path / "toy", group(id=tensor("int64")), splits)
    assert len(tfd.prebuild(folder, columns=["extra"])) == 2


def test_lengths_of_serialized_tensors_are_prebuilt(server, new_machine):
    records = [example(t=tfd.io.serialize_tensor(np.arange(n))) for n in (3, 5)]
    url = server.put("d/a.tfrecord", b"".join(map(frame, records)))
    tfd.prebuild(url, lengths=["t=tensor"])
    assert shard_reads(server)
    new_machine()
    ds = tfd.Dataset(url, {"t": tfd.TensorFeature([None], "int64")}, build="never")
    assert ds.lengths("t").tolist() == [3, 5] and not shard_reads(server)
