"""Clips equal the frames of a full decode, and cost only their own bytes."""

import io
import itertools
import re
import socket
import struct
import threading
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import tfd
from tests.support import example, run_example, write_records
from tests.support.servers import Server
from tests.support.tar import member, store
from tfd import wds
from tfd._read.tables.tar import TarTable
from tfd.video import EvenFrames, RandomClip

av = pytest.importorskip("av")

from tests.support.video import played, video  # noqa: E402

UNEVEN = np.cumsum(np.random.default_rng(0).choice([20, 50, 130], 40))
OPEN = "keyint=10:min-keyint=10:scenecut=0:bframes=3:b-adapt=0:open-gop=1"
INDEXED = {
    "B-frames, index last": {},
    "index first": {"muxer": {"index_first": True}},
    "no B-frames": {"coder": {"x264-params": "keyint=10:bframes=0"}},
    "only keyframes": {"coder": {"x264-params": "keyint=1"}},
    "open groups": {"coder": {"x264-params": OPEN}},
    "variable rate": {"stamps": UNEVEN},
    "late start": {"stamps": 7000 + 50 * np.arange(40)},
    "trimmed by an edit list": {"stamps": 50 * np.arange(-13, 27)},
    "no edit list": {"muxer": {"use_editlist": "0"}},
    "negative offsets": {"muxer": {"movflags": "negative_cts_offsets"}},
    "with sound": {"audio": True},
    "MOV": {"kind": "mov", "codec": "mpeg4", "coder": {"bf": "2"}},
    # The encoder overruns its buffers on smaller frames.
    "HEVC": {
        "codec": "hevc",
        "size": (128, 128),
        "coder": {"x265-params": "log-level=none:pools=none:keyint=10:scenecut=0"},
    },
}
OTHERS = {
    "fragments": {"muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "fragments after the first": {"muxer": {"movflags": "frag_keyframe"}},
    "Matroska": {"kind": "matroska", "stamps": UNEVEN + 3000, "audio": False, "coder": {"x264-params": OPEN}},
    "WebM": {"kind": "webm", "codec": "libvpx-vp9", "coder": {"deadline": "realtime"}},
    "MPEG-TS": {"kind": "mpegts"},
    "intra refresh": {"coder": {"x264-params": "keyint=10:intra-refresh=1"}},
    "AVI": {"kind": "avi"},
    "bare": {"kind": "h264"},
}


def archive(files):
    members = (member(f"{n}.mp4", file) + member(f"{n}.cls", b"%d" % n) for n, file in enumerate(files))
    return b"".join(members) + bytes(1024)


def tar_of(folder, files, features=None):
    store(folder / "a.tar", archive(files))
    return tfd.Dataset(folder / "a.tar", features)


def clips(ds, clip, seed=0):
    return ds.decode_video({"mp4": clip}, seed).get_batch(np.arange(len(ds)))["mp4"]


def numbers(clip, frames):
    known = {frame.tobytes(): number for number, frame in enumerate(frames)}
    assert len(known) == len(frames)
    return [known[frame.tobytes()] for frame in clip]


@pytest.fixture
def in_ranges(monkeypatch):
    """Read small files as large ones are read."""
    monkeypatch.setattr("tfd._read.tables.member._SMALL", 0)
    monkeypatch.setattr("tfd._read.tables.member._BLOCK", 512)
    monkeypatch.setattr("tfd._read.columns.headers._END", 512)


@pytest.fixture(scope="module")
def large():
    return video(400, size=(64, 64), noise=60, coder={"preset": "ultrafast", "crf": "10"})


@pytest.mark.parametrize("name", INDEXED | OTHERS)
def test_frames_equal_those_of_a_full_decode(tmp_path, monkeypatch, in_ranges, name):
    file = video(**(INDEXED | OTHERS)[name])
    frames, times = played(file)
    times = np.arange(len(frames)) / 20 if name in ("AVI", "bare") else np.array(times)
    if name in INDEXED:
        monkeypatch.delattr("tfd.video._packets._from_all")
    ds, count = tar_of(tmp_path, [file]), len(frames)
    assert numbers(clips(ds, EvenFrames(count))[0], frames) == list(range(count))
    assert numbers(clips(ds, EvenFrames(2))[0], frames) == [count // 4, 3 * count // 4]
    for start in range(count - 4):
        draw = (start + 0.5) / (count - 4)
        monkeypatch.setattr("tfd._read.views.decoding.random_numbers", lambda *_, draw=draw: [draw])
        assert numbers(clips(ds, RandomClip(3, stride=2))[0], frames) == [start, start + 2, start + 4]
        if start % 3 == 0:
            found = numbers(clips(ds, RandomClip(4, fps=8))[0], frames)
            wanted = times[found[0]] + np.arange(4) / 8 + 1e-3
            assert found == (np.searchsorted(times, wanted, "right") - 1).tolist()


@pytest.mark.parametrize(
    ("rotation", "hflip"), [(90, False), (180, False), (-90, False), (0, True), (90, True)]
)
def test_a_video_is_turned_upright(tmp_path, rotation, hflip):
    file = video(4, rotation=rotation, hflip=hflip)
    expected = np.rot90(played(file)[0], rotation // 90, (1, 2))[:, :, :: -1 if hflip else 1]
    ds = tar_of(tmp_path, [file])
    np.testing.assert_array_equal(clips(ds, EvenFrames(4))[0], expected)
    crop = tfd.image.CenterCrop(expected.shape[1:3])
    np.testing.assert_array_equal(clips(ds, EvenFrames(4, op=crop))[0], expected)


def test_a_short_video_repeats_frames(tmp_path):
    file = video(5)
    ds, frames = tar_of(tmp_path, [file]), played(file)[0]
    assert numbers(clips(ds, RandomClip(4, stride=3))[0], frames) == [0, 3, 4, 4]
    assert numbers(clips(ds, RandomClip(4, fps=10))[0], frames) == [0, 2, 4, 4]
    assert numbers(clips(ds, EvenFrames(7))[0], frames) == [0, 1, 1, 2, 3, 3, 4]


def test_the_draws_are_frozen_and_alike_on_both_formats(tmp_path):
    file = video()
    write_records(tmp_path / "a.tfrecord", [example(key=[b"%d" % n], mp4=[file]) for n in range(4)])
    for ds in tar_of(tmp_path, [file] * 4), tfd.Dataset(tmp_path / "a.tfrecord"):
        for clip, starts in (
            (RandomClip(4, stride=3), [15, 22, 14, 15]),
            (RandomClip(4, fps=5), [14, 20, 13, 14]),
        ):
            assert [numbers(found, played(file)[0])[0] for found in clips(ds, clip, seed=3)] == starts


def test_covers_boxes_and_missing_videos(tmp_path):
    store(
        tmp_path / "a.tar",
        member("a.mp4", video(4)) + member("b.mp4", b"") + member("c.cls", b"1") + bytes(1024),
    )
    cover = tfd.image.Cover([(16, 8), (8, 16)], box="box", missing="zeros")
    batch = (
        tfd.Dataset(tmp_path / "a.tar").decode_video({"mp4": EvenFrames(2, op=cover)}).get_batch([0, 1, 2])
    )
    assert batch["mp4"].shape == (3, 2, 8, 16, 3) and batch["mp4"][0].any() and not batch["mp4"][1:].any()
    assert batch["box"].tolist() == [[32, 48, 4, 0, 24, 48, 0], [0] * 7, [0] * 7]


def test_one_crop_and_flip_for_all_frames(tmp_path):
    ramp = np.broadcast_to(np.arange(48, dtype=np.uint8)[:, None], (6, 32, 48, 3))
    ds = tar_of(tmp_path, [b""] * 4).map(lambda _: {"mp4": ramp})
    found = clips(ds, RandomClip(3, op=tfd.image.RandomResizedCrop(8, flip=True)))
    assert found.shape == (4, 3, 8, 8, 3) and (found == found[:, :1]).all()
    assert found[:, 0, 0, [0, -1], 0].tolist() == [[44, 32], [4, 27], [34, 9], [43, 17]]  # Frozen.


@pytest.mark.parametrize("features", [None, ["webm;mp4", "cls"]])
@pytest.mark.parametrize("how", ["plain", "workers", "mapped after", "joined and mixed"])
def test_a_loader_fetches_only_a_part_from_a_bucket(tmp_path, large, features, how):
    clip, field = RandomClip(4, op=tfd.image.Resize((8, 8))), "webm;mp4"

    def epoch(ds):
        if how == "joined and mixed":
            joined = tfd.join(ds, {"key": list("0123"), "x": np.arange(4)})
            ds = tfd.mix([joined[:1], joined[1:]], length=4)
        view = ds.decode_video({field: clip})
        with tfd.Loader(
            view.map(dict) if how == "mapped after" else view, 2, workers=int(how == "workers")
        ) as loader:
            return [(batch["webm"].tobytes(), list(batch["cls"])) for batch in loader]

    with Server({"a.tar": archive([large] * 4)}) as server:
        ds = tfd.Dataset(server.url("a.tar"), features, index_file=tmp_path / "remote.index")
        server.sent = 0
        found = epoch(ds)
        assert 0 < server.sent < 4 * len(large) / 6
    assert found == epoch(tar_of(tmp_path, [large] * 4, features))


def test_a_local_clip_reads_only_a_part(tmp_path, large):
    with tfd.Loader(tar_of(tmp_path, [large]).decode_video({"mp4": RandomClip(4)}), 1) as loader:
        (batch,) = loader
        assert 0 < loader.stats()["bytes_read"] < len(large) / 6
    assert np.diff(numbers(batch["mp4"][0], played(large)[0])).tolist() == [1, 1, 1]


@pytest.mark.parametrize("mapped", [False, True])
def test_a_batchs_requests_overlap(tmp_path, monkeypatch, large, mapped):
    barrier, read_ranges = threading.Barrier(4, timeout=10), TarTable.read_ranges

    def together(table, name, positions, starts, *rest):
        if not starts[0]:
            barrier.wait()
        return read_ranges(table, name, positions, starts, *rest)

    monkeypatch.setattr(TarTable, "read_ranges", together)
    with Server({"a.tar": archive([large] * 4)}) as server:
        ds = tfd.Dataset(server.url("a.tar"), index_file=tmp_path / "i")
        view = ds.decode_video({"mp4": RandomClip(2)})
        assert len((view.map(dict) if mapped else view).get_batch([0, 1, 2, 3])["mp4"]) == 4


def test_a_map_gets_bytes_and_a_compressed_tar_works(tmp_path, large):
    ds, clip = tar_of(tmp_path, [large]), RandomClip(3)
    store(tmp_path / "b.tar.gz", archive([large]))
    for other in ds.map(lambda sample: {"mp4": sample["mp4"] + b""}), tfd.Dataset(tmp_path / "b.tar.gz"):
        np.testing.assert_array_equal(clips(other, clip)[0], clips(ds, clip)[0])


def test_failing_storage_is_not_a_bad_sample(tmp_path, large):
    with Server({"a.tar": archive([large])}) as server:
        ds = tfd.Dataset(server.url("a.tar"), ["mp4"], index_file=tmp_path / "i")
        server.requests.clear()
        clips(ds, RandomClip(3))
        for answered in range(len(server.requests)):
            server.statuses, server.requests = [], []

            def refuse(answered=answered):
                if len(server.requests) >= answered:
                    server.statuses = [403] * 9

            server.fault = refuse
            refuse()
            with pytest.raises(PermissionError):
                clips(ds, RandomClip(3))


def sound_only():
    with av.open(out := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream("aac", 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 2048), np.float32), "fltp", "mono")
        frame.sample_rate = 8000
        container.mux([*stream.encode(frame), *stream.encode()])
    return out.getvalue()


def patched(file, box, offset, value):
    at = file.rindex(box) + 4 + offset
    return file[:at] + struct.pack(">I", value) + file[at + 4 :]


BAD = {
    "empty": (lambda: b"", "is empty"),
    "text": (lambda: b"<html>" * 200, "not audio or video"),
    "cut before its index": (lambda: video()[:3000], "damaged"),
    "cut after its index": (lambda: video(muxer={"index_first": True})[:-900], "truncated"),
    "cut Matroska": (lambda: (file := video(kind="matroska"))[: len(file) // 2], "truncated"),
    "cut fragment": (lambda: video(**OTHERS["fragments"])[:-400], "truncated"),
    "huge packet": (
        lambda: patched(video(**OTHERS["fragments"]), b"trun", 16, 2**31 - 9),
        "damaged|truncated",
    ),
    "no video": (sound_only, "no video stream"),
    "all edited out": (lambda: patched(video(), b"elst", 12, 2**30), "no frames"),
    "huge count": (lambda: patched(video(), b"stsz", 8, 2**31 - 1), "damaged|truncated"),
    "zeroed": (lambda: (file := video())[:1500] + bytes(1500) + file[3000:], "damaged|Invalid data"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named_and_can_be_skipped(tmp_path, in_ranges, name):
    make, why = BAD[name]
    view = tar_of(tmp_path, [video(), make(), video()]).decode_video({"mp4": EvenFrames(40)})
    with pytest.raises(tfd.SchemaError, match=f"'mp4' in .*'1' of .*a.tar: .*({why})"):
        view.get_batch([0, 1, 2])
    with pytest.warns(tfd.DataWarning, match="'1' of"):
        (batch,) = tfd.Loader(view, 3, shuffle=False, on_error="skip")
    assert list(batch["cls"][batch["__mask__"]]) == [b"0", b"2"]


CUT = {
    "fragments": {"muxer": {"movflags": "frag_keyframe+empty_moov"}, "audio": True},
    "Matroska": {"kind": "matroska", "audio": True},
    "live Matroska": {"kind": "matroska", "muxer": {"live": "1"}},
    "a browser's WebM": {"kind": "webm", "codec": "libvpx", "muxer": {"live": "1"}},
    "MPEG-TS": {"kind": "mpegts", "audio": True},
    "192-byte packets": {"kind": "mpegts", "muxer": {"mpegts_m2ts_mode": "1"}},
    "204-byte packets": {"kind": "mpegts"},
    "AVI": {"kind": "avi", "audio": True},
    "FLV": {"kind": "flv", "audio": True},
    "ASF": {"kind": "asf", "codec": "wmv2"},
    "MPEG-PS": {"kind": "vob", "codec": "mpeg2video"},
    "Ogg": {"kind": "ogg", "codec": "libvpx"},
    "IVF": {"kind": "ivf", "codec": "libvpx"},
    "NUT": {"kind": "nut"},
    "Y4M": {"kind": "yuv4mpegpipe", "codec": "rawvideo"},
}


@pytest.mark.parametrize("name", CUT)
def test_a_cut_file_is_not_a_shorter_one(tmp_path, in_ranges, name):
    file = video(**CUT[name])
    if name == "204-byte packets":
        file = b"".join(file[at : at + 188] + bytes(16) for at in range(0, len(file), 188))
    if name == "a browser's WebM":  # Its clusters have no size either.
        file, count = re.subn(rb"(?s)(\x1fC\xb6u)[\x40-\x7f].", lambda found: found[1] + b"\x7f\xff", file)
        assert count
    ds = tar_of(tmp_path, [file, *(file[: len(file) * tenths // 10 - 1] for tenths in (5, 7, 9))])
    assert numbers(clips(ds[:1], EvenFrames(2))[0], played(file)[0]) == [10, 30]
    assert ds.column("mp4", header="frames", default=0).tolist() == [40, 0, 0, 0]
    views = [ds.decode_video({"mp4": EvenFrames(1)})]
    if "audio" in CUT[name] and find_spec("soundfile") and find_spec("soxr"):
        views.append(ds.decode_audio({"mp4": tfd.audio.Decode(8000)}))
        assert len(views[1][0]["mp4"]) >= 16000
    for view, at in itertools.product(views, (1, 2, 3)):
        with pytest.raises(tfd.SchemaError, match="truncated"):
            view[at]


@pytest.mark.parametrize(
    "kind, codec, pixels",
    [("mxf", "mpeg2video", "yuv420p"), ("gif", "gif", "rgb8"), ("apng", "apng", "rgb24")],
)
def test_a_cut_animation_or_mxf_is_refused(tmp_path, kind, codec, pixels):
    with av.open(out := io.BytesIO(), "w", format=kind) as container:
        stream = container.add_stream(codec, 25)
        coder = stream.codec_context
        coder.width, coder.height, coder.pix_fmt = 64, 64, pixels
        for frame in np.random.default_rng(0).integers(0, 256, (10, 64, 64, 3), np.uint8):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    file = out.getvalue()
    view = tar_of(tmp_path, [file, file[: len(file) * 3 // 4]]).decode_video({"mp4": EvenFrames(2)})
    assert view[0]["mp4"].shape == (2, 64, 64, 3)
    with pytest.raises(tfd.SchemaError, match="truncated"):
        view[1]


def test_declared_lengths_are_not_believed(tmp_path):
    file = video()
    ds = tar_of(tmp_path, [file, patched(patched(file, b"mdhd", 16, 2**31), b"mvhd", 16, 2**31)])
    for clip in EvenFrames(4), RandomClip(4, fps=1):
        np.testing.assert_array_equal(*clips(ds, clip))
    with pytest.raises(tfd.SchemaError, match="48×32 pixels, and max_pixels is 100"):
        clips(ds, EvenFrames(1, op=tfd.image.Decode(max_pixels=100)))


def test_a_member_opens_no_file_and_no_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mp4").write_bytes(video())
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = b"http://127.0.0.1:%d/a.ts" % server.getsockname()[1]
        lists = [
            b"ffconcat version 1.0\nfile other.mp4\n",
            b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n%s\n#EXT-X-ENDLIST\n" % url,
        ]
        view = tar_of(tmp_path, lists).decode_video({"mp4": EvenFrames(1)})
        for position, file in enumerate(lists):
            with pytest.raises(tfd.SchemaError, match="not audio or video"):
                view[position]
            if find_spec("torch"):
                with pytest.raises(ValueError, match="not audio or video"):
                    wds.torch_video("mp4", file)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    "options", [{"stride": 0}, {"fps": 0}, {"fps": "8"}, {"stride": 1, "fps": 8}, {"op": 224}]
)
def test_wrong_arguments(options):
    with pytest.raises(tfd.InputError, match=next(iter(options))):
        RandomClip(4, **options)


def test_the_example(tmp_path):
    store(tmp_path / "videos/a.tar", archive([video(8)] * 8))
    assert run_example("video.py", tmp_path, "videos").splitlines() == ["(4, 8, 112, 112, 3)"] * 2


def test_the_manuals_sample(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/guides/speech-and-video.md").read_text()
    store(tmp_path / "videos/a.tar", archive([video(8)] * 8))
    monkeypatch.chdir(tmp_path)
    exec(page.partition("\n## Video")[2].split("```")[1].removeprefix("python"), names := {"tfd": tfd})
    assert names["batch"]["mp4"].shape == (8, 16, 224, 224, 3)
