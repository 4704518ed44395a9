"""What every decoder must do: on each format, among other views, and when it fails. Add one to `codec`."""

from typing import NamedTuple

import numpy as np
import pytest

import tfd
from tests.support import example, write_records
from tests.support.audio import noise, recording
from tests.support.decoding import column, same
from tests.support.images import opened, picture
from tests.support.tar import member, store

pytestmark = pytest.mark.filterwarnings("ignore:decode_images is using only Pillow")

SPEC = {"file": tfd.FixedLenFeature([], "string"), "label": tfd.FixedLenFeature([], "int64")}


class Codec(NamedTuple):
    method: str  # Of Dataset.
    noun: str
    files: list  # Six, which differ. The first three are in three formats.
    arrays: np.ndarray  # The files, as another library decodes them.
    fixed: object  # An operation with a fixed shape, which gives `arrays`.
    unsized: object  # One that keeps each file's own size.
    random: object
    random_shape: tuple
    bad: dict  # For a pattern of the reason: a file. "truncated" is one.

    def decode(self, view, op=None, field="file", seed=0):
        return getattr(view, self.method)({field: op or self.fixed}, seed)


def images():
    files = [picture(seed=n, kind=kind) for n, kind in enumerate(["JPEG", "PNG", "WEBP"] + ["JPEG"] * 3)]
    return Codec(
        "decode_images",
        "image",
        files,
        np.stack([opened(file) for file in files]),
        tfd.image.CenterCrop((30, 40)),
        tfd.image.Decode(),
        tfd.image.RandomResizedCrop((8, 12), flip=True),
        (8, 12, 3),
        {
            "not an image": b"",
            "starts with b'<html>'": b"<html>",
            "truncated; allow_truncated": files[0][:-50],
            "truncated": files[1][:-500],
            "PostScript": picture(kind="EPS"),
        },
    )


def recordings():
    kinds = ["FLAC", "WAV", "AIFF"] + ["FLAC"] * 3
    files = [recording(noise(4000, seed=n), kind=kind) for n, kind in enumerate(kinds)]
    return Codec(
        "decode_audio",
        "recording",
        files,
        np.stack([noise(4000, seed=n) for n in range(6)]),
        tfd.audio.RandomCrop(0.25, 16_000),
        tfd.audio.Decode(16_000),
        tfd.audio.RandomCrop(0.01, 8000),
        (80,),
        {"empty": b"", "not audio": b"<html>", "truncated": files[1][:-500]},
    )


def videos():
    made = pytest.importorskip("tests.support.video")
    kinds = ["mp4", "matroska", "mpegts"] + ["mp4"] * 3
    files = [made.video(12, seed=n, kind=kind) for n, kind in enumerate(kinds)]
    return Codec(
        "decode_video",
        "video",
        files,
        np.stack([made.played(file)[0][2::4] for file in files]),
        tfd.video.EvenFrames(3, op=tfd.image.CenterCrop((32, 48))),
        tfd.video.EvenFrames(3),
        tfd.video.RandomClip(2, stride=2, op=tfd.image.RandomResizedCrop((8, 12), flip=True)),
        (2, 8, 12, 3),
        {
            "empty": b"",
            "not audio or video": b"<html>",
            "truncated": made.video(12, muxer={"index_first": True})[:-20],
        },
    )


@pytest.fixture(params=[recordings, images, videos], scope="module")
def codec(request):
    return request.param()


def dataset_of(path, files, features=None):
    lists = [file if isinstance(file, list) else [file] for file in files]
    write_records(path, [example(key=[b"k%d" % n], label=[n], file=own) for n, own in enumerate(lists)])
    return tfd.Dataset(path, features)


@pytest.fixture
def ds(codec, tmp_path):
    return dataset_of(tmp_path / "a.tfrecord", codec.files, SPEC)


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("features", [SPEC, None, ["file"]])
def test_tfrecord(codec, ds, tmp_path, features, copy):
    ds = tfd.Dataset(tmp_path / "a.tfrecord", features, copy=copy)
    same(column(codec.decode(ds)), codec.arrays)
    assert column(codec.decode(ds, codec.random)).shape == (6, *codec.random_shape)
    assert len(codec.decode(ds, codec.random).get_batch([]).get("file", ())) == 0


def test_lists_follow_the_spec(codec, tmp_path):
    def decoded(name, files, spec):
        return codec.decode(dataset_of(tmp_path / name, files, spec and {"file": spec}))

    ones = decoded("a.tfrecord", codec.files, tfd.FixedLenFeature([1], "string"))
    same(column(ones), codec.arrays[:, None])
    assert ones.get_batch([])["file"].shape == (0, 1, *codec.arrays.shape[1:])
    lists = [codec.files[:1], codec.files[1:]]
    ragged = column(decoded("b.tfrecord", lists, tfd.VarLenFeature("string")))
    assert ragged.lengths.tolist() == [1, 5]
    same(ragged.values, codec.arrays)
    with pytest.raises(tfd.SchemaError, match="'k1'.*5 values.*VarLenFeature"):
        decoded("c.tfrecord", lists, None).get_batch([0, 1])


@pytest.mark.parametrize("features, field", [(None, "x;y"), (["x;y"], "x"), (["x;y"], "x;y")])
def test_tar_alternatives(codec, tmp_path, features, field):
    members = map(member, ["a.x", "b.y", "c.x"], codec.files)
    store(tmp_path / "a.tar", b"".join(members) + bytes(1024))
    view = codec.decode(tfd.Dataset(tmp_path / "a.tar", features), field=field)
    same(column(view, "x"), codec.arrays[:3])
    assert set(view[1]) == set(view.get_batch([1])) == set(view.get_batch([0, 1])) == {"__key__", "x"}
    mapped = codec.decode(tfd.Dataset(tmp_path / "a.tar", features).map(dict), field=field)
    same(column(mapped, "x"), column(view, "x"))
    with pytest.raises(tfd.SchemaError, match="'b' of .*a.tar.*no such field"):
        codec.decode(tfd.Dataset(tmp_path / "a.tar"), field="x").get_batch([0, 1])


def in_a_group(sample):
    return {"a": {"xy"[sample["label"] % 2]: sample["file"], "label": sample["label"]}}


def test_alternatives_in_a_group_stay_in_it(codec, ds):
    view = codec.decode(ds.map(in_a_group), field="a/x;a/y")
    same(column(view, "a", "x"), codec.arrays)
    for found in (view[0], view[1], view.get_batch([1]), view.get_batch([0, 1])):
        assert {name: set(group) for name, group in found.items()} == {"a": {"x", "label"}}


def test_before_and_after_other_views(codec, ds, tmp_path):
    decoded, labels = codec.decode(ds), tfd.Dataset(tmp_path / "a.tfrecord", ["label"])
    once, twice = codec.arrays, np.concatenate([codec.arrays] * 2)
    same(column(codec.decode(ds.map(dict))), once)
    same(column(codec.decode(tfd.Dataset(tmp_path / "a.tfrecord").map(dict))), once)
    same(column(decoded.map(dict)), once)
    if codec.method != "decode_audio":  # Samples do not say their rate, so they are refused.
        same(column(codec.decode(decoded)), once)
    same(column(codec.decode(tfd.concat([ds, ds]))), twice)
    same(column(tfd.concat([decoded, decoded])), twice)
    same(column(tfd.concat([decoded, decoded.map(dict)])), twice)
    same(column(codec.decode(tfd.join(labels, ds))), once)
    same(column(tfd.join(labels, decoded)), once)
    for mixed in (codec.decode(tfd.mix([ds, ds[:2]])), tfd.mix([decoded, decoded[:2]])):
        same(column(mixed), once[column(mixed, "label")])
    assert decoded.key(2) == "k2" and "k5" in decoded


@pytest.mark.parametrize("op", ["fixed", "unsized"])
def test_a_maps_ragged_field_is_ragged_in_every_batch(codec, ds, op):
    def frames(sample):
        return {"a": {"frames": codec.files[: sample["label"]]}}

    view = codec.decode(ds.map(frames, ragged=["frames"]), getattr(codec, op), "a/frames")
    for lengths in ([0], [1, 1], [2, 2], [3, 0, 1]):
        found = view.get_batch(lengths)["a"]["frames"]
        assert found.lengths.tolist() == lengths
        expected = [array.tobytes() for length in lengths for array in codec.arrays[:length]]
        assert [array.tobytes() for array in found.values] == expected
    assert len(view[1]["a"]["frames"]) == 1
    with pytest.raises(tfd.SchemaError, match="'k3'.*`ragged`"):
        codec.decode(ds.map(frames), getattr(codec, op), "a/frames").get_batch([2, 3])


@pytest.mark.parametrize("mapped", [False, True])
def test_a_loader_skips_a_bad_file_alike_for_any_number_of_workers(codec, tmp_path, mapped):
    ds = dataset_of(
        tmp_path / "a.tfrecord", [*codec.files[:2], codec.bad["truncated"], *codec.files[3:]], SPEC
    )
    view = codec.decode(ds.map(dict) if mapped else ds, codec.random)

    def epoch(workers):
        with tfd.Loader(view, 3, on_error="skip", workers=workers) as loader:
            with pytest.warns(tfd.DataWarning, match="'k2' of .*a.tfrecord.*truncated") as caught:
                batches = list(loader)
            assert loader.skipped.records == 1 and not any("on_error" in str(w.message) for w in caught)
        return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}

    alone = epoch(0)
    assert sorted(alone["label"][alone["__mask__"]]) == [0, 1, 3, 4, 5]
    same(alone["file"], view.get_batch(alone["label"])["file"])
    np.testing.assert_equal(epoch(2), alone)


def test_a_mapped_functions_sample_is_not_changed(codec, ds):
    kept = {"a": {"file": codec.files[0]}, "frames": codec.files[:2]}
    view = getattr(ds.map(lambda _: kept), codec.method)({"a/file": codec.fixed, "frames": codec.fixed})
    same(view[0]["frames"], codec.arrays[:2])
    assert kept == {"a": {"file": codec.files[0]}, "frames": codec.files[:2]}


def test_a_samples_files_share_its_random_numbers_and_no_other_sample_does(codec, tmp_path):
    first, second = codec.files[:2]
    lists = [[first, first, second, first]] * 2
    ds = dataset_of(tmp_path / "a.tfrecord", lists, {"file": tfd.FixedLenFeature([4], "string")})
    found = [[array.tobytes() for array in row] for row in column(codec.decode(ds, codec.random))]
    assert [[row.index(array) for array in row] for row in found] == [[0, 0, 2, 0]] * 2
    assert found[0][0] != found[1][0]


def test_each_draw_of_a_mix_has_its_own_random_numbers_on_the_batch_path(codec, tmp_path):
    ds = dataset_of(tmp_path / "a.tfrecord", codec.files, SPEC | {"label": tfd.VarLenFeature("int64")})
    decoded = codec.decode(ds, codec.random)
    for mixed in (
        tfd.mix([decoded[:2], decoded[2:]], length=20),
        codec.decode(tfd.mix([ds], length=20), codec.random),
    ):
        assert len({array.tobytes() for array in column(mixed)}) == 20
        assert type(mixed.get_batch([0, 1])["label"]) is tfd.Ragged  # Collating samples would stack it.


def test_random_numbers_depend_on_the_seeds_the_epoch_and_the_field(codec, ds):
    def read(seed=0, epoch=0, loader_seed=0, field="file", **options):
        view = codec.decode(ds.map(lambda sample: {field: sample["file"]}), codec.random, field, seed)
        loader = tfd.Loader(view, options.pop("batch_size", 6), shuffle=False, seed=loader_seed, **options)
        loader.set_epoch(epoch)
        return b"".join(batch[field].tobytes() for batch in loader)

    assert read() == read(batch_size=2, threads=2) == column(codec.decode(ds, codec.random)).tobytes()
    assert len({read(), read(seed=1), read(epoch=1), read(loader_seed=1), read(field="other")}) == 5


def test_a_bad_file_is_named(codec, tmp_path):
    for number, (why, file) in enumerate(codec.bad.items()):
        ds = dataset_of(tmp_path / f"{number}.tfrecord", [codec.files[0], file, codec.files[1]])
        view = codec.decode(ds, codec.random)
        samples, pattern = iter(view), f"'file' in .*'k1' of .*{number}.tfrecord: .*{why}"
        assert next(samples)["file"].shape == codec.random_shape
        for read, argument in [(view.get_batch, [0, 1, 2]), (view.__getitem__, 1), (next, samples)]:
            with pytest.raises(tfd.SchemaError, match=pattern) as caught:
                read(argument)
            assert caught.value.__notes__[0].startswith("This was raised for the sample with key 'k1'")


def test_an_empty_list_is_named_with_a_step_that_helps(codec, tmp_path):
    ds = dataset_of(tmp_path / "a.tfrecord", [codec.files[0], []])
    lists = tfd.Dataset(tmp_path / "a.tfrecord", {"file": tfd.VarLenFeature("string")})
    for view, advice, advised in [
        (ds, "VarLenFeature", lists),
        (ds.map(dict), "ragged", ds.map(dict, ragged=["file"])),
    ]:
        with pytest.raises(tfd.SchemaError, match=f"'k1'.*holds no {codec.noun}.*{advice}"):
            codec.decode(view).get_batch([0, 1])
        assert codec.decode(advised).get_batch([0, 1])["file"].lengths.tolist() == [1, 0]


def test_wrong_fields_and_arguments(codec, ds):
    for view, field, why in [
        (ds, "other", "only file, label"),
        (ds, "label", "int64"),
        (ds.map(lambda sample: (sample["file"],)), "file", "not a dict"),
        (ds.map(in_a_group), "x", "only a/x, a/label"),
        (ds.map(in_a_group), "a", "holds dict"),
    ]:
        with pytest.raises(tfd.SchemaError, match=why):
            codec.decode(view, field=field).get_batch([0])
    for ops in ({}, codec.fixed, {"file": type(codec.fixed)}, {0: codec.fixed}):
        with pytest.raises(tfd.InputError, match="takes a dict"):
            getattr(ds, codec.method)(ops)
