"""Dataset.drop and Dataset.write."""

import errno
import json
import os
import signal
import subprocess
import sys
import tarfile

import numpy as np
import pytest
import tqdm

import tfd
import tfd.image
from tfd._features.encoding import encode_example
from tfd.writer._sink import Sink

UNKNOWN = b"\x78\x07"  # Field 15, which no Example has.


@pytest.fixture
def ds(tmp_path):
    with tfd.ShardedWriter(tmp_path / "v1/train", max_records=8) as writer:
        for n in range(20):
            sample = {"key": f"k{n % 18}", "n": n, "text": f"secret{n}", "ids": [n] * 3}
            writer.write(encode_example(sample | ({"rare": 1.5} if n == 7 else {})) + UNKNOWN)
    return tfd.Dataset(writer.paths, on_duplicate="last")


def raws(ds):
    return [ds.raw(n) for n in range(len(ds))]


def opened(paths):
    return tfd.Dataset(paths, build="never", on_duplicate="last")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_drop_takes_every_record_of_a_key(ds):
    assert ds.drop({"k1", "k5"}).column("n").tolist() == [n for n in range(20) if n not in (1, 5, 19)]
    assert len(tfd.concat([ds, ds]).drop(["k0"])) == 36
    assert len(ds.drop([])) == len(ds.drop(["other"], on_missing="skip")) == 20
    with pytest.raises(KeyError, match="other"):
        ds.drop(["other"])


@pytest.mark.parametrize("options", [{}, {"max_records": 3}, {"max_bytes": 1}, {"compression": "gzip"}])
def test_untouched_records_are_copied(ds, tmp_path, options):
    view = tfd.concat([tfd.Dataset(ds.files, ["n"], on_duplicate="last")[::-2], ds.drop(["k1"])])
    paths = view.write(tmp_path / "v2/train", **options)
    assert raws(opened(paths)) == raws(view)
    with tfd.ShardedWriter(tmp_path / "v3/train", **options) as writer:
        for record in raws(view):
            writer.write(record)
    assert list(map(os.path.basename, paths)) == list(map(os.path.basename, writer.paths))


def test_a_join_adds_and_replaces(ds, tmp_path):
    table = {"key": ["k2", "k7"], "text": ["", "clean"], "score": [0.5, 2.0]}
    saved = opened(tfd.join(ds, table, on_missing="keep").write(tmp_path / "out"))
    assert saved.raw(3) == ds.raw(3)
    assert [saved[7][name][0] for name in ("text", "score", "rare")] == [b"clean", 2, 1.5]
    assert UNKNOWN in saved.raw(7) and b"secret" not in saved.raw(7)


@pytest.mark.parametrize("shape", [[], [2, 2], [2, None]])
def test_a_join_keeps_arrays_as_they_were_stored(ds, tmp_path, shape):
    array = np.random.default_rng(0).random([2] * len(shape))
    stored = {"raw": array.tobytes(), "tensor": tfd.io.serialize_tensor(array)}
    with tfd.ShardedWriter(tmp_path / "arrays/a") as writer:
        writer.write({"key": "k2", **stored})
    spec = {"raw": tfd.RawFeature(shape, "float64"), "tensor": tfd.TensorFeature(shape, "float64")}
    paths = tfd.join(ds[2:3], tfd.Dataset(writer.paths, spec)[::-1]).write(tmp_path / "out")
    assert {name: opened(paths)[0][name][0] for name in stored} == stored


def noisy(sample, rng):
    return {"key": sample["key"], "a": {"b": rng.integers(1 << 40)}, "none": None}


def test_workers_give_the_samples_of_iterating(ds, tmp_path):
    view = tfd.concat([ds] * 8).random_map(noisy)
    view.set_epoch(3)
    first, second = (opened(view.write(tmp_path / f"{n}/out", workers=n)) for n in (0, 2))
    assert raws(first) == raws(second)
    assert [sample["a/b"][0] for sample in first] == [sample["a"]["b"] for sample in view]


def test_packed_rows(ds, tmp_path):
    view = tfd.pack(ds, "ids", 8)
    assert [s["ids"].tolist() for s in opened(view.write(tmp_path / "out"))] == [
        s["ids"].tolist() for s in view
    ]


def test_tar(ds, tmp_path):
    view = ds[:18].map(lambda s: {"txt": s["text"], "label": s["n"], "ids.npy": s["ids"], "json": {"a": 1}})
    tar = opened(paths := view.write(tmp_path / "a/out", format="tar", max_records=5))
    with tarfile.open(paths[0]) as archive:
        assert [archive.extractfile(f"k2.{n}").read() for n in ("label", "json")] == [b"2", b'{"a": 1}']
    for count in 4, 9:
        again = tfd.Dataset(paths, ["txt"]).drop(["k0"]).write(tmp_path / "b/out", max_records=count)
    assert list(opened(again)) == list(tar)[1:]
    assert len(list((tmp_path / "b").glob("*.tar_index"))) == 1
    assert opened(tar.write(tmp_path / "c/out", format="tfrecord")).key(4) == "k4"
    for repeating in tar.select([4, 4]), tar.select([4, 5, 4]), tfd.mix([tar[:2], tar[2:]], [1, 1]):
        with pytest.raises(tfd.SchemaError, match="two samples have the key"):
            repeating.write(tmp_path / "d/out")
    apart = tar.select([4, 5, 6, 4])  # In two shards, a key gives two samples.
    assert list(opened(apart.write(tmp_path / "e/out", max_records=2))) == list(apart)
    with pytest.raises(tfd.SchemaError, match="ids.npy"):
        ds.write(tmp_path / "d/out", format="tar")


def test_records_beside_tar_samples_keep_their_types(ds, tmp_path):
    tar = opened(ds[:2].map(lambda s: {"txt": s["text"]}).write(tmp_path / "a/out", format="tar"))
    both = opened(tfd.concat([tar, ds[2:5]]).write(tmp_path / "b/out"))
    assert both[0] == {"key": [b"k0"], "txt": [b"secret0"]} and raws(both)[2:] == raws(ds)[2:5]
    assert tfd.join(tar, opened(ds.files).map(lambda s: {"n": 1})).write(tmp_path / "c/out")[0][-4:] == ".tar"


def test_tar_keys_with_dots(tmp_path):
    with tarfile.open(tmp_path / "nemo.tar", "w") as archive:
        for name in "a.1.wav", "a.2.wav", "b.1.wav", "c.wav":
            archive.addfile(tarfile.TarInfo(name))
    speech = tfd.Dataset(tmp_path / "nemo.tar", key_rule="last_dot").drop(["b.1"])
    keys = ["a.1", "a.2", "c"]
    paths = tfd.join(speech, {"key": keys, "ok": [True, False, True]}).write(tmp_path / "a/out")
    assert list(tfd.Dataset(paths, key_rule="last_dot")) == [
        {"__key__": key, "wav": b"", "ok": ok} for key, ok in zip(keys, [b"1", b"0", b"1"], strict=True)
    ]
    with pytest.raises(tfd.SchemaError, match="would not read back"):
        tfd.join(speech, {"key": keys, "x.npy": [1, 2, 3]}).write(tmp_path / "b/out")


def test_never_over_its_input(ds, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "v1")
    before = contents(tmp_path / "v1")
    for prefix in "v1/train", "link/train", "v1/../v1//train":
        for spelled in f"{tmp_path}/{prefix}", f"file://{tmp_path}/{prefix}":
            with pytest.raises(tfd.InputError, match="own input"):
                ds[:3].write(spelled)
    assert contents(tmp_path / "v1") == before and len(os.listdir(tmp_path / "v1")) == len(before)


def test_urls(ds, tmp_path):
    remote = opened(ds.write(f"memory://{tmp_path.name}/v1/train", max_records=7))
    assert raws(opened(remote[2:].write(f"memory://{tmp_path.name}/v2/train"))) == raws(ds)[2:]
    with pytest.raises(tfd.InputError, match="own input"):
        remote[2:].write(f"memory:///{tmp_path.name}/v1/train")


def test_s3(ds, s3):
    options = {"storage_options": s3.options}
    ds.write(s3.url("v1/train"), max_records=10, **options)
    remote = tfd.Dataset(ds.drop(["k1"]).write(s3.url("v1/train"), **options), build="never", **options)
    assert raws(remote) == raws(ds)[:1] + raws(ds)[2:19]
    before = {key: s3.get(key) for key in s3.keys()}  # noqa: SIM118
    assert list(before) == ["v1/train-00000-of-00001.index", "v1/train-00000-of-00001.tfrecord"]
    with pytest.raises(tfd.InputError, match="own input"):
        remote[2:].write(s3.url("v1/train"), **options)
    with pytest.raises(ZeroDivisionError):
        ds.map(lambda s: {"x": 1 // (19 - int(s["n"][0]))}).write(s3.url("v1/train"), **options)
    assert {key: s3.get(key) for key in s3.keys()} == before  # noqa: SIM118


@pytest.mark.parametrize("view", [lambda ds: ds[2:], lambda ds: ds[2:].map(dict)], ids=["copied", "mapped"])
def test_progress_shows_on_a_terminal_only(ds, tmp_path, monkeypatch, capsys, view):
    bar = tqdm.tqdm
    monkeypatch.setattr(tqdm, "tqdm", lambda **options: bar(**options | {"delay": 0, "mininterval": 0}))
    view(ds).write(tmp_path / "quiet/out")
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    view(ds).write(tmp_path / "shown/out")
    out, err = capsys.readouterr()
    assert not out and "Writing: 100%" in err and "18.0/18.0" in err


def test_failures_leave_older_data(ds, tmp_path, monkeypatch):
    assert len(opened(ds[:0].write(tmp_path / "empty/out"))) == 0
    ds.write(prefix := tmp_path / "v2/out")
    before = contents(tmp_path / "v2")
    with pytest.raises(tfd.InputError, match="no records"):
        ds[:0].write(prefix)
    with pytest.raises(ZeroDivisionError):
        ds.map(lambda s: {"x": 1 // (19 - int(s["n"][0]))}).write(prefix)

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Sink, "_write", full)
    with pytest.raises(OSError, match="No space"):
        ds[:5].write(prefix)
    assert contents(tmp_path / "v2") == before and len(os.listdir(tmp_path / "v2")) == len(before)


@pytest.mark.slow
def test_a_kill_leaves_older_data(ds, tmp_path):
    ds.write(tmp_path / "v2/out")
    code = """if True:
        import itertools, os, sys, tfd
        calls = itertools.count()
        view = tfd.concat([tfd.Dataset(sys.argv[1] + "/v1")] * 20)
        view = view.map(lambda s: s if next(calls) < 300 else os.kill(os.getpid(), 9))
        view.write(sys.argv[1] + "/v2/out", max_records=9)"""
    assert subprocess.run([sys.executable, "-c", code, tmp_path]).returncode == -signal.SIGKILL
    assert raws(opened(tmp_path / "v2")) == raws(ds)


def test_other_keys_and_other_records(ds, tmp_path):
    paths = tfd.Dataset(ds.files, key="text").drop(["secret3"]).write(tmp_path / "a/out")
    assert tfd.Dataset(paths, key="text", build="never").key(3) == "secret4"
    paths = ds.map(lambda sample: b"\xff no Example").write(tmp_path / "b/out")
    again = tfd.Dataset(paths, bytes)[:2].write(tmp_path / "c/out")
    assert list(tfd.Dataset(again, bytes, build="never")) == [b"\xff no Example"] * 2


def test_decoded_images_and_mixes(ds, tmp_path):
    pixels = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)
    tar = opened(ds[:3].map(lambda _: {"png": pixels}).write(tmp_path / "a/out", format="tar"))
    saved = opened(tar.decode_images({"png": tfd.image.Decode()}).write(tmp_path / "b/out"))
    assert (saved.key(2), saved[2]["png"].tolist()) == ("k2", list(range(48)))
    mixed = tfd.mix([ds[:5], ds[5:]], [1, 1], source_column="source")
    mixed.set_epoch(2)
    saved = tfd.Dataset(mixed.write(tmp_path / "c/out"), on_duplicate="last")
    for name in "n", "source":
        assert saved.column(name).tolist() == [sample[name].item() for sample in mixed]


def test_convert_points_to_write(ds):
    with pytest.raises(tfd.InputError, match=r"ds\.write"):
        tfd.convert(ds[:3])


@pytest.mark.parametrize(
    "wrap",
    [float, np.float64, np.array, lambda x: [[0.5, x]], lambda x: tfd.Ragged(np.array([x]), np.arange(2))],
)
def test_a_float_keeps_its_whole_part_or_is_refused(ds, tmp_path, wrap):
    with pytest.raises(tfd.SchemaError, match=r"'ts'.*1700000001\.25.*integer.*RawFeature.*cast"):
        ds.map(lambda s: {"ts": wrap(1700000001.25)}).write(tmp_path / "o/d")
    fine = [0.1, 1 - 1e-12, 1700000000.25, np.inf, np.float32(1700000001.25)]
    assert opened(ds.map(lambda s: {"x": fine}).write(tmp_path / "o/d"))[0]["x"].tolist() == [
        np.float32(x) for x in fine
    ]


def test_a_joined_float_keeps_its_whole_part_or_is_refused(ds, tmp_path):
    joined = tfd.join(ds[5:6], {"key": ["k5"], "ts": [1700000001.25]})
    with pytest.raises(tfd.SchemaError, match="whole part"):
        joined.write(tmp_path / "o/d")


@pytest.mark.parametrize("steps", [[[b"a"], [b"b"]], [[b"a", b"b"], [b"c"]], [[], [b"a"]]])
def test_feature_lists_of_bytes_keep_their_steps(tmp_path, steps):
    with tfd.ShardedWriter(tmp_path / "a/d") as writer:
        writer.write({"flat": [b"x", b"y"]}, {"w": steps, "n": [[1], [2, 3]]})
    ds = opened(writer.paths)
    sample = opened(ds.map(lambda s: s).write(tmp_path / "b/d"))[0]
    assert (sample["w"], sample["flat"]) == (steps, [b"x", b"y"])
    assert [list(step) for step in sample["n"]] == [[1], [2, 3]]


def test_uneven_numbers_name_what_works(ds, tmp_path):
    with pytest.raises(tfd.SchemaError, match=r"tfd\.Ragged"):
        ds.map(lambda s: {"w": [[1, 2], [3]]}).write(tmp_path / "o/d")


@pytest.mark.parametrize("format", ["tfrecord", "tar"])
def test_two_values_of_one_flat_name_are_refused(ds, tmp_path, format):
    with pytest.raises(tfd.SchemaError, match="'a/b': two values"):
        ds.map(lambda s: {"a/b": 1, "a": {"b": 2}}).write(tmp_path / "o/d", format=format)


def test_stats_and_diff_split_names_as_their_functions_do(tmp_path, capfd):
    from tfd.cli import main

    path = str(tmp_path / "t.tar")
    with tarfile.open(path, "w") as tar:
        for name in "a.txt", "a.seg.txt":
            tar.addfile(tarfile.TarInfo(name))
    for rule, count in ([], 1), (["--key-rule", "last_dot"], 2):
        main(["stats", path, "--json", *rule])
        assert json.loads(capfd.readouterr().out)["records"] == count
        main(["diff", path, path, "--json", *rule])
        assert json.loads(capfd.readouterr().out)["same"] == count
    assert tfd.stats(path)["records"] == 1


@pytest.mark.parametrize("features", [None, {"words": tfd.VarLenFeature("string")}])
@pytest.mark.parametrize("how", ["write", "rows", "objects", "view"])
def test_samples_that_were_read_keep_their_steps(tmp_path, features, how):
    lists = [[[b"a"], [b"b"]], [[b"a", b"b"], [], [b"c"]], []]
    with tfd.TFRecordWriter(source := tmp_path / "in.tfrecord") as writer:
        for steps in lists:
            writer.write({}, feature_lists={"words": steps})
    ds = tfd.Dataset(source, features)
    if how == "view":
        ds.map(dict).write(tmp_path / "out" / "a")
    else:
        with tfd.ShardedWriter(tmp_path / "out" / "a") as writer:
            if how == "write":
                for n in range(3):
                    writer.write(ds[n])
            elif how == "rows":
                writer.write_batch({"words": [sample["words"] for sample in ds]})
            else:
                writer.write_batch(ds.map(dict, objects="words").get_batch([0, 1, 2]))
    assert [sample["words"] for sample in tfd.Dataset(tmp_path / "out")] == lists
    assert tfd.diff(source, tmp_path / "out", by="content").same == 3


def test_plain_nested_lists_of_bytes_are_flattened(tmp_path):
    with tfd.TFRecordWriter(path := tmp_path / "a.tfrecord") as writer:
        writer.write({"grid": [[b"a"], [b"b"]]})
    shaped = tfd.Dataset(path, {"grid": tfd.FixedLenFeature([2, 1], "string")})
    assert encode_example(next(iter(shaped))) == encode_example({"grid": [b"a", b"b"]})


def test_tar_samples_are_named_by_the_dataset_s_key(tmp_path):
    with tfd.TFRecordWriter(tmp_path / "a.tfrecord") as writer:
        writer.write({"id": "first", "key": "C major"})
    saved = tfd.Dataset(tfd.Dataset(tmp_path / "a.tfrecord", key="id").write(tmp_path / "b/a", format="tar"))
    assert (saved[0]["__key__"], saved[0]["key"]) == ("first", b"C major")
