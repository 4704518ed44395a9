"""`column(header=)`, against what a whole decode gives."""

import gzip
import io
import json
import re
from pathlib import Path

import numpy as np
import pytest

import tfd
from tests.support import example, write_records
from tests.support.audio import with_true_delay
from tests.support.images import picture
from tests.support.servers import Server
from tests.support.tar import member
from tfd._read.columns import headers
from tfd._read.tables.tar import TarTable
from tfd.cli import main

av, soundfile, Image = map(pytest.importorskip, ["av", "soundfile", "PIL.Image"])


def noise(count, channels=1):
    samples = np.random.default_rng(count).uniform(-0.3, 0.3, (count, channels)).astype("f4")
    samples[: count // 3] = 0  # So that a variable bit rate varies.
    return samples


def sound(count=8000, kind="FLAC", rate=16000, channels=1, **options):
    soundfile.write(out := io.BytesIO(), noise(count, channels), rate, format=kind, **options)
    return out.getvalue()


def muxed(kind, codec, count=8000, rate=16000, **options):
    with av.open(out := io.BytesIO(), "w", format=kind, options=options) as container:
        stream = container.add_stream(codec, rate=rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(noise(count).T, format="flt", layout="mono")
        frame.rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return with_true_delay(out.getvalue()) if kind == "mp3" else out.getvalue()


def video(path, frames=12, rotation=0, side=32, **options):
    random = np.random.default_rng(0)
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream("libx264", rate=24, width=2 * side, height=side)
        stream.codec_context.options = {"preset": "ultrafast", "bf": "2"}
        if rotation:
            pytest.importorskip("av", "18.1")
            stream.set_display_rotation(rotation)
        for _ in range(frames):
            pixels = random.integers(0, 256, (side, 2 * side, 3), np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode(None))
    return path.read_bytes()


def archive(samples):
    files = (member(f"k{n}.{name}", data) for n, row in enumerate(samples) for name, data in row.items())
    return b"".join(files) + bytes(1024)


def dataset(folder, samples, kind="tar"):
    path = folder / f"a.{kind}"
    if kind == "tfrecord":
        write_records(path, [example({"key": b"k%d" % n, **row}) for n, row in enumerate(samples)])
    else:
        path.write_bytes(gzip.compress(archive(samples), 1) if kind == "tar.gz" else archive(samples))
    return tfd.Dataset(path)


@pytest.mark.parametrize("kind", ["tar", "tar.gz", "tfrecord"])
def test_alternatives_and_several_headers_from_one_pass(tmp_path, monkeypatch, kind):
    samples = [{"flac": sound(4000)}, {"wav": sound(6000, "WAV", 8000, 2)}, {"flac": sound(800, "WAV")}]
    ds, calls, read = dataset(tmp_path, samples, kind), [], headers.read_headers
    monkeypatch.setattr(headers, "read_headers", lambda *args: calls.append(1) or read(*args))
    found = ds.columns([f"flac;wav={name}" for name in ("duration", "sample_rate", "channels")])
    assert [c.tolist() for c in found.values()] == [[0.25, 0.75, 0.05], [16000, 8000, 16000], [1, 2, 1]]
    assert [c.dtype for c in found.values()] == ["f8", "i8", "i8"]
    joined = tfd.join(ds, {"key": ["k0", "k1", "k2"], "n": [0, 1, 2]})
    view = tfd.concat([joined.select([2, 0]), joined[1:2]])
    assert view.column("flac;wav", header="duration").tolist() == [0.05, 0.25, 0.75]
    write_records(keys := tmp_path / "keys.tfrecord", [example(key=b"k1"), example(key=b"k0")])
    assert tfd.join(tfd.Dataset(keys), ds).column("flac;wav", header="channels").tolist() == [2, 1]
    assert len(calls) == 3


def test_durations_equal_those_of_decode_audio(tmp_path):
    files = [sound(kind="MP3"), sound(kind="OGG"), sound(kind="OGG", subtype="OPUS"), muxed("mp3", "mp3")]
    files += [
        muxed("ogg", "libopus"),
        muxed("webm", "libopus"),
        muxed("wav", "pcm_s16le"),
        muxed("mp4", "alac"),
    ]
    files += [
        muxed("mp4", "aac"),
        muxed("mp4", "aac", movflags="frag_keyframe+empty_moov"),
        muxed("adts", "aac"),
    ]
    files += [muxed("mp3", "mp3", write_xing="0"), files[0] * 2, files[1] + sound(4000, "OGG")]
    variable = sound(48000, "MP3", bitrate_mode="VARIABLE", compression_level=0.5)
    files += [variable[variable.index(variable[:2], 4) :]]  # Without the frame that has the length.
    ds = dataset(tmp_path, [{"a": data} for data in files])
    lengths = [len(sample["a"]) for sample in ds.decode_audio({"a": tfd.audio.Decode(16000)})]
    assert lengths[:8] == [8000] * 8
    assert (ds.column("a", header="duration") * 16000).round().tolist() == lengths


def test_videos(tmp_path):
    files = [
        video(tmp_path / "end.mp4"),
        video(tmp_path / "start.mp4", 6, movflags="faststart"),
        video(tmp_path / "turned.mp4", rotation=90),
        video(tmp_path / "parts.mp4", movflags="frag_keyframe+empty_moov"),
        video(tmp_path / "a.mkv", 18),
    ]
    ds = dataset(tmp_path, [{"mp4": data} for data in files])
    found = ds.columns([f"mp4={name}" for name in ("width", "height", "frames", "fps", "duration")])
    assert [column.tolist() for column in found.values()] == [
        [64, 64, 32, 64, 64],
        [32, 32, 64, 32, 32],
        [12, 6, 12, 12, 18],
        [24] * 5,
        [0.5, 0.25, 0.5, 0.5, 0.75],
    ]
    clips = ds.decode_video({"mp4": tfd.video.EvenFrames(2)})
    assert [row["mp4"].shape[1:3] for row in clips] == list(
        zip(found["mp4=height"], found["mp4=width"], strict=True)
    )
    with pytest.raises(tfd.SchemaError, match="sample 'k0': a readable 'channels' in 'mp4' is missing"):
        ds.column("mp4", header="channels")


def test_image_sizes_are_those_of_decode_images(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    files = [picture(20 + n, kind=kind, exif=exif) for n, kind in enumerate(["JPEG", "PNG", "WEBP", "TIFF"])]
    ds = dataset(tmp_path, [{"jpg": data} for data in files])
    shapes = [sample["jpg"].shape[:2] for sample in ds.decode_images({"jpg": tfd.image.Decode()})]
    assert list(zip(*ds.columns(["jpg=height", "jpg=width"]).values(), strict=True)) == shapes


def test_a_list_of_files_gives_a_value_for_each(tmp_path):
    with tfd.TFRecordWriter(path := tmp_path / "a.tfrecord") as writer:
        writer.write({"frames": [picture(8), picture(9)], "n": 1})
        writer.write({"frames": [picture(7)], "n": 2})
    ds = tfd.Dataset(path)
    assert [row.tolist() for row in ds.column("frames", header="height")] == [[8, 9], [7]]
    with pytest.raises(tfd.SchemaError, match="holds numbers"):
        ds.column("n", header="height")
    with pytest.raises(tfd.InputError, match="duration"):
        ds.column("frames", header="seconds")


@pytest.mark.parametrize("kind", ["tar", "tfrecord"])
def test_bad_files_are_named_or_get_the_default(tmp_path, kind):
    whole = [sound(), sound(kind="MP3"), muxed("mp4", "aac"), video(tmp_path / "a.mp4", movflags="faststart")]
    whole += [sound(kind="WAV"), sound(48000, "OGG"), muxed("webm", "libopus", 48000)]
    whole += [video(tmp_path / "a.mkv", 72)]
    bad = [b"", b"some text", picture(), sound()[:20], *(data[: len(data) * 2 // 3] for data in whole)]
    ds = dataset(tmp_path, [{"a": sound()}, *({"a": data} for data in bad), {"b": b""}], kind)
    with pytest.raises(tfd.SchemaError, match=r"(sample 'k1'|record 1).*empty, cut"):
        ds.column("a", header="duration")
    assert ds.column("a", header="duration", default=-1).tolist() == [0.5] + [-1] * (len(bad) + 1)
    assert ds[:1].column("a", header="duration").tolist() == [0.5]
    with pytest.raises(tfd.SchemaError, match="No sample has"):
        ds.column("b", header="fps", default=0)


def test_a_failed_read_is_not_cached_as_a_bad_file(tmp_path, monkeypatch):
    ds, read = dataset(tmp_path, [{"a": sound(160_000, "CAF")}]), TarTable.read_ranges

    def failing(table, name, positions, starts, *rest):
        if 0 < starts[0] < 100_000:
            raise OSError("the disk failed")
        return read(table, name, positions, starts, *rest)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="the disk failed"):
        patch.setattr(TarTable, "read_ranges", failing)
        ds.column("a", header="duration", default=0)
    assert ds.column("a", header="duration")[0] == 10


def test_a_bucket_sends_only_the_ends_of_members(tmp_path):
    files = [sound(400_000), sound(400_000, "WAV"), video(tmp_path / "a.mp4", 96, side=96)] * 2
    with Server() as server:
        ds = tfd.Dataset(server.add("a.tar", data := archive([{"a": each} for each in files])))
        sent, requests = server.sent, len(server.requests)
        assert ds.column("a", header="duration").tolist() == [25, 25, 4] * 2
        assert server.sent - sent < len(data) / 8 and len(server.requests) - requests <= 2 * len(files) + 4


def test_prebuild_makes_what_readers_use(tmp_path, monkeypatch):
    dataset(tmp_path, [{"flac": sound()}])
    assert main(["prebuild", str(tmp_path / "a.tar"), "--column", "flac;mp3=duration"]) == 0
    monkeypatch.delattr(headers, "read_headers")
    assert tfd.Dataset(tmp_path / "a.tar").column("flac;mp3", header="duration").tolist() == [0.5]


def test_the_guide_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("speech").mkdir()
    rows = [{"audio_filepath": f"_data_{n}.flac", "duration": n / 4, "text": f"ça {n}"} for n in range(1, 9)]
    files = [member(row["audio_filepath"], sound(int(row["duration"] * 16000))) for row in rows]
    Path("speech/audio_0.tar").write_bytes(b"".join(files) + bytes(1024))
    Path("speech/tarred_audio_manifest.json").write_text("\n".join(map(json.dumps, rows[::-1])))
    page, names = (Path(__file__).parents[2] / "docs/guides/speech-and-video.md").read_text(), {}
    for code in re.findall(
        r"^```python\n(.*?)^```", page.partition("\n## Video")[0], re.DOTALL | re.MULTILINE
    ):
        exec(code, names)
    assert names["seconds"].tolist() == names["usable"].column("flac;mp3", header="duration").tolist()
    assert sorted(names["mask"].sum(axis=1)) == [4000 * n for n in range(1, 9)]
    assert names["speech"][2]["text"] == "ça 3".encode()


def test_a_join_takes_the_second_file_where_there_is_one(tmp_path):
    first = dataset(tmp_path, [{"flac": sound(4000)}] * 3)
    second = dataset(tmp_path, [{"flac": sound(8000)}, {"txt": b"a"}], "tfrecord")
    joined = tfd.join(first, second, on_missing="keep")
    assert joined.column("flac;wav", header="duration").tolist() == [0.5, 0.25, 0.25]
    with pytest.raises(tfd.InputError, match="header="):
        tfd.join(first, {"key": ["k0", "k1", "k2"], "wav": [b""] * 3}).column("flac;wav", header="duration")


def test_only_a_new_shard_is_read(tmp_path, monkeypatch):
    dataset(tmp_path, [{"flac": sound(4000)}] * 2)
    tfd.Dataset(tmp_path).column("flac", header="duration")
    (tmp_path / "b.tar").write_bytes(member("new.flac", sound()) + bytes(1024))
    calls, read = [], headers.read_headers
    monkeypatch.setattr(headers, "read_headers", lambda *args: calls.append(1) or read(*args))
    assert tfd.Dataset(tmp_path).column("flac", header="duration").tolist() == [0.25, 0.25, 0.5]
    assert len(calls) == 1


def test_tfds_images(tmp_path):
    from tests.support.rlds import robot_at  # It needs Pillow.

    episodes = tfd.TFDSDataset(robot_at(tmp_path / "robot"), split="train")
    widths = episodes.column("steps/seen/image", header="width", default=0)
    assert [row.tolist() for row in widths] == [[2] * n or [0] for n in (0, 5, 1, 0, 3, 4, 0)]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_upright_sizes_give_the_buckets_of_turned_photos(tmp_path, kind):
    members = []
    for orientation in range(1, 9):
        (exif := Image.Exif())[0x0112] = orientation
        Image.new("RGB", (40, 24)).save(out := io.BytesIO(), kind, exif=exif)
        members.append(member(f"{orientation}.jpg", out.getvalue()))
    (tmp_path / "a.tar").write_bytes(b"".join(members) + bytes(1024))
    ds, cover = tfd.Dataset(tmp_path / "a.tar"), tfd.image.Cover([(6, 10), (10, 6)], exif_rotate=True)
    widths, heights = (ds.column("jpg", header=f"upright_{side}") for side in ("width", "height"))
    assert widths.tolist() == heights.tolist()[::-1] == [40] * 4 + [24] * 4
    assert ds.column("jpg", header="width").tolist() == [40] * 8
    images = ds.decode_images({"jpg": cover})
    batches = tfd.Loader(images, 4, buckets=cover.bucket(widths, heights))
    assert sorted(batch["jpg"].shape for batch in batches) == [(4, 6, 10, 3), (4, 10, 6, 3)]
    with pytest.raises(tfd.InputError, match='header="upright_width"'):
        list(tfd.Loader(images, 8))


@pytest.mark.parametrize("subtype", ["VORBIS", "OPUS"])
def test_an_ogg_file_cut_in_its_last_page_is_refused(tmp_path, subtype):
    file = sound(48000, "OGG", subtype=subtype)
    cuts = [file[: file.rfind(b"OggS") + kept] for kept in (5, 20, 30)] + [file[:-1]]
    members = [member(f"{n}.ogg", each) for n, each in enumerate([file, file + b"TAG" + bytes(125), *cuts])]
    (tmp_path / "a.tar").write_bytes(b"".join(members) + bytes(1024))
    ds = tfd.Dataset(tmp_path / "a.tar")
    assert ds.column("ogg", header="duration", default=0).tolist() == [3, 3, 0, 0, 0, 0]
    for at in range(2, 6):
        with pytest.raises(tfd.SchemaError, match="truncated"):
            ds.decode_audio({"ogg": tfd.audio.Decode(16_000)})[at]


def test_a_served_folder_with_a_local_column_is_scanned_once(tmp_path, caplog):
    (tmp_path / "a.tar").write_bytes(member("k.flac", sound()) + bytes(1024))
    tfd.Dataset(tmp_path / "a.tar").column("flac", header="duration")
    with Server({p.name: p.read_bytes() for p in tmp_path.glob("a*") if p.is_file()}) as server:
        for scans in (1, 0):
            caplog.clear()
            assert tfd.Dataset(server.url("a.tar")).column("flac", header="duration").tolist() == [0.5]
            assert caplog.text.count("Scanning again") == scans
