"""What is particular to audio. test_decoders.py has what every decoder does."""

import gc
import io
import os
import pickle
import socket
import struct
import sys

import numpy as np
import pytest

import tfd
from tests.support import example, write_records
from tests.support.audio import muxed, noise, recording
from tests.support.tar import member, store
from tfd.audio import Decode, RandomCrop

soundfile, soxr, av = map(pytest.importorskip, ["soundfile", "soxr", "av"])


def tone(rate, seconds=1.0):
    time = np.arange(round(rate * seconds)) / rate
    return (0.3 * np.sin(2 * np.pi * (200 + 150 * time) * time)).astype(np.float32)


@pytest.fixture
def view(tmp_path):
    def make(files, op=None, seed=0):
        path = tmp_path / f"{len(list(tmp_path.glob('*.tar')))}.tar"  # Each is named .wav, whatever it is.
        store(path, b"".join(member(f"k{n}.wav", file) for n, file in enumerate(files)) + bytes(1024))
        return tfd.Dataset(path).decode_audio({"wav": op or Decode(16_000)}, seed)

    return make


FORMATS = {
    "wav": lambda x, rate: recording(x, rate, "WAV"),
    "wav-24": lambda x, rate: recording(x, rate, "WAV", "PCM_24"),
    "aiff": lambda x, rate: recording(x, rate, "AIFF"),
    "au": lambda x, rate: recording(x, rate, "AU"),
    "rf64": lambda x, rate: recording(x, rate, "RF64"),
    "w64": lambda x, rate: recording(x, rate, "W64"),
    "sphere": lambda x, rate: recording(x, rate, "NIST"),
    "flac": lambda x, rate: recording(x, rate),
    "mp3": lambda x, rate: recording(x, rate, "MP3"),
    "ffmpeg-mp3": lambda x, rate: muxed(x, rate, "mp3", "libmp3lame"),
    "vorbis": lambda x, rate: recording(x, rate, "OGG"),
    "opus": lambda x, rate: recording(x, rate, "OGG", "OPUS"),
    "m4a": lambda x, rate: muxed(x, rate, "mp4", "aac"),
    "webm": lambda x, rate: muxed(x, rate, "webm", "libopus"),
}


@pytest.mark.parametrize("kind", FORMATS)
def test_a_format_is_decoded_cropped_and_refused_if_cut(view, kind):
    file, expected = FORMATS[kind](tone(24_000, 2), 24_000), tone(16_000, 2)
    whole = view([file])[0]["wav"]
    assert whole.dtype == np.float32 and 0 <= len(whole) - 32_000 <= (700 if kind == "m4a" else 0)
    assert np.abs(whole[:32_000] - expected).mean() < 0.02
    # The crops of a ramp of the same length say where each one starts.
    ramp = recording((np.arange(len(whole)) / 32768).astype(np.float32))
    starts = view([ramp] * 3, RandomCrop(0.25, 16_000)).get_batch(range(3))["wav"][:, 0] * 32768
    crops = view([file] * 3, RandomCrop(0.25, 16_000)).get_batch(range(3))["wav"]
    np.testing.assert_allclose(crops, [whole[int(at) :][:4000] for at in starts], atol=1e-5)
    sizes = [3, 30, len(file) // 2, len(file) * 3 // 4]
    cut = view([file[:size] for size in sizes])
    for at in range(len(sizes)):
        with pytest.raises(tfd.SchemaError, match=f"'k{at}'.*(truncated|damaged|no audio)"):
            cut[at]


def test_mixed_rates_and_channels(view):
    forms = [(8000, 1), (16_000, 2), (44_100, 2), (22_050, 1), (48_000, 6)]
    sources = [noise(1001 + n, channels, seed=n) for n, (_, channels) in enumerate(forms)]
    files = [recording(x, rate) for x, (rate, _) in zip(sources, forms, strict=True)]
    expected = [soxr.resample(x, rate, 16_000) for x, (rate, _) in zip(sources, forms, strict=True)]
    for row, own in zip(view(files).get_batch(range(5))["wav"], expected, strict=True):
        np.testing.assert_allclose(row, own.mean(1), atol=1e-6)
    stereo = view(files, Decode(16_000, channels=2))
    for row, own in zip(stereo.get_batch(range(4))["wav"], expected[:4], strict=True):
        np.testing.assert_allclose(row, np.broadcast_to(own, (len(own), 2)), atol=1e-6)
    with pytest.raises(tfd.SchemaError, match="'k4'.*6 channels, not 2"):
        stereo[4]


@pytest.mark.parametrize("rate, target", [(44_100, 16_000), (8000, 22_050), (16_001, 16_000), (48_000, 8000)])
def test_a_resampled_crop_is_a_slice_of_the_whole(view, rate, target):
    file = recording(noise(rate + 7), rate)
    whole = view([file], Decode(target))[0]["wav"]
    for crop in view([file] * 4, RandomCrop(0.1, target)).get_batch(range(4))["wav"]:
        start = np.correlate(whole, crop[:200]).argmax()
        np.testing.assert_allclose(crop, whole[start : start + len(crop)], atol=1e-4)


def test_crop_draws_are_frozen(view):
    ramp = recording((np.arange(16_000) / 32768).astype(np.float32))
    loader = tfd.Loader(view([ramp] * 4, RandomCrop(0.1, 16_000), seed=3), 4, shuffle=False, seed=5, epochs=2)
    assert [(batch["wav"][:, 0] * 32768).astype(int).tolist() for batch in loader] == [
        [11302, 3260, 12823, 9243],
        [3707, 2556, 9802, 12842],
    ]


def test_a_short_recording_gets_zeros_and_a_crop_can_reach_both_ends(view):
    samples = noise(81)
    op = pickle.loads(pickle.dumps(RandomCrop(0.005, 16_000, channels=2)))
    crops = view([recording(samples[:30])] + [recording(samples)] * 20, op).get_batch(range(21))["wav"]
    assert crops.shape == (21, 80, 2)
    assert crops[0, :, 1].tolist() == [*samples[:30], *[0] * 50]
    assert {crop[:, 0].tobytes() for crop in crops[1:]} == {samples[:80].tobytes(), samples[1:].tobytes()}


def with_flac_length(file, frames):
    (word,) = struct.unpack_from(">Q", file, 18)
    return file[:18] + struct.pack(">Q", word >> 36 << 36 | frames) + file[26:]


def test_files_written_to_a_pipe_are_whole(view):
    samples = noise(5000)
    wav = recording(samples, kind="WAV")
    files = [wav[:40] + struct.pack("<I", size) + wav[44:] for size in (0, 0x7FFFF000, 0xFFFFFFFF)]
    files.append(with_flac_length(recording(samples), 0))
    assert view(files).get_batch(range(4))["wav"].to_list() == [samples.tolist()] * 4


def test_an_mp3_without_a_length_and_joined_streams_are_whole(view):
    # The first frames are the largest, so a guess from their size is too short.
    samples = np.concatenate([noise(4000), np.zeros(28_000, np.float32)])
    mp3 = recording(samples, kind="MP3", bitrate_mode="VARIABLE", compression_level=0.1)
    bare = mp3[mp3.index(mp3[:2], 100) :]
    assert b"Xing" in mp3 and b"Xing" not in bare
    chained = recording(tone(16_000), kind="OGG") + recording(tone(16_000), kind="OGG")
    lengths = view([bare, mp3 + mp3, chained]).get_batch(range(3))["wav"].lengths
    np.testing.assert_allclose(lengths, [32_000, 64_000, 32_000], atol=3000)


def end_tags():
    item = struct.pack("<II", 9000, 2) + b"Cover\0" + np.random.default_rng(0).bytes(9000)
    head, foot, alone = (
        b"APETAGEX" + struct.pack("<4I8x", 2000, len(item) + 32, 1, flags << 29) for flags in (5, 4, 0)
    )
    v1, v2 = b"TAG" + b"Title".ljust(125, b"\0"), b"\4\0\x10\0\0\1\0"
    lyrics = b"LYRICSBEGININD0000210000021LYRICS200"
    appended = b"ID3" + v2 + bytes(128) + b"3DI" + v2
    return [b"", v1, head + item + foot, item + alone, head + item + foot + v1, lyrics + v1, appended]


@pytest.mark.parametrize(
    "container, codec, rate, options",
    [
        ("mp3", "libmp3lame", 16_000, {"write_xing": "0"}),
        ("mp3", "libmp3lame", 44_100, {"write_xing": "0", "id3v2_version": "0"}),
        ("mp3", "libmp3lame", 44_100, {}),
        ("mp2", "mp2", 44_100, {}),
        ("adts", "aac", 16_000, {}),
        ("ac3", "ac3", 44_100, {}),
        ("eac3", "eac3", 48_000, {}),
    ],
)
def test_bare_frames_may_end_in_tags_but_not_within_a_frame(view, container, codec, rate, options):
    file, tags = muxed(noise(12_000), rate, container, codec, **options), end_tags()
    with av.open(io.BytesIO(file)) as source:
        last = [packet.size for packet in source.demux() if packet.size][-1]
    whole = view([file + tag for tag in tags], Decode(rate)).get_batch(range(len(tags)))["wav"]
    assert len(whole[0]) >= 12_000 and all(np.array_equal(row, whole[0]) for row in whole)
    lost = [1, last // 2, last - 8, last - 7, last - 4, last - 1]
    lost = lost[:4] if "ac3" in codec else lost  # Without a whole header, the cut is one between frames.
    cut = view([file[:-size] + tag for size in lost for tag in tags[:2]])
    for at in range(len(cut)):
        with pytest.raises(tfd.SchemaError, match=f"'k{at}'.*truncated"):
            cut[at]


def test_a_huge_declared_length_is_refused(view):
    flac = recording(noise(5000))
    for file, op, why in [
        (with_flac_length(flac, 2**36 - 1), None, "max_samples is 500000000"),
        (with_flac_length(flac, 10**8), None, "truncated"),
        (recording(noise(50_000), 1, "WAV"), None, "800000000 samples"),
        (flac, Decode(8000, max_samples=4999), "max_samples is 4999"),
        (muxed(tone(16_000), 16_000, "mp4", "aac"), Decode(100, max_samples=4999), "max_samples is 4999"),
    ]:
        with pytest.raises(tfd.SchemaError, match=f"'k0'.*{why}"):
            view([file], op)[0]


def test_a_file_without_audio_is_named_and_leaves_nothing_open(view, tmp_path):
    with av.open(str(tmp_path / "a.mp4"), "w") as out:
        stream = out.add_stream("mpeg4", 10, width=16, height=16)
        out.mux([*stream.encode(av.VideoFrame(16, 16, "yuv420p")), *stream.encode(None)])
    good, cut = recording(noise(100)), recording(noise(100), kind="WAV")[:-20]
    ds = view([good, (tmp_path / "a.mp4").read_bytes(), b"RIFF" + bytes(40), good] + [good, good, cut] * 20)
    with pytest.raises(tfd.SchemaError, match="'k1'.*no audio stream"):
        ds[1]
    before = len(os.listdir("/dev/fd"))
    with pytest.warns(tfd.DataWarning), tfd.Loader(ds, 64, on_error="skip", shuffle=False) as loader:
        (batch,) = loader
    assert batch["__mask__"].sum() == 42 and len(os.listdir("/dev/fd")) < before + 5


def test_a_playlist_opens_no_file_and_no_url(view, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mp3").write_bytes(recording(tone(16_000), kind="MP3"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        lists = [
            "ffconcat version 1.0\nfile {}\n",
            "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n",
        ]
        targets = ["other.mp3", tmp_path / "other.mp3", f"http://127.0.0.1:{server.getsockname()[1]}/a.mp3"]
        ds = view([text.format(target).encode() for text in lists for target in targets])
        for at in range(6):
            with pytest.raises(tfd.SchemaError, match=f"'k{at}'.*not audio"):
                ds[at]
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize("kind", ["FLAC", "MP3"])
def test_the_codec_never_calls_back_into_python(view, kind):
    def calls(seconds):
        ds, events = view([recording(tone(16_000, seconds), kind=kind)]), []
        ds[0]
        gc.collect(0)
        sys.setprofile(lambda frame, event, _: events.append(event))
        ds[0]
        sys.setprofile(None)
        return events.count("call")

    assert calls(5) <= calls(0.2) + 2


def test_a_flac_file_with_a_changed_byte_is_refused(view):
    file = bytearray(recording(noise(20_000)))
    file[len(file) // 2] ^= 1
    with pytest.raises(tfd.SchemaError, match="'k0'.*damaged"):
        view([bytes(file)])[0]


def test_wrong_arguments_and_samples_without_a_rate(view):
    for make in (
        lambda: Decode(0),
        lambda: Decode(16e3),
        lambda: RandomCrop("1", 8),
        lambda: RandomCrop(0, 8),
    ):
        with pytest.raises(tfd.InputError):
            make()
    with pytest.raises(tfd.SchemaError, match="'k0'.*sample rate is unknown"):
        view([recording(noise(99))]).decode_audio({"wav": Decode(8000)})[0]


@pytest.mark.parametrize("size", [2, 3000])
@pytest.mark.parametrize("length", [None, 1, 2500, 7000])
def test_padding_with_a_mask(size, length):
    rows = tfd.Ragged(noise(3 * size, 2), [0, size, size, 3 * size])
    padded, mask = rows.to_padded(length, 9, mask=True)
    assert mask.dtype == bool and mask.shape == (3, length or 2 * size) and (padded[~mask] == 9).all()
    assert [row[real].tolist() for row, real in zip(padded, mask, strict=True)] == [
        row[:length].tolist() for row in rows
    ]


def test_a_mask_has_each_ragged_axis():
    nested = tfd.Ragged(tfd.Ragged([0, 0, 0], [0, 1, 3]), [0, 2, 2])
    assert nested.to_padded(mask=True)[1].tolist() == [[[True, False], [True, True]], [[False] * 2] * 2]


@pytest.mark.parametrize(
    "container, codec, rate",
    [
        ("mp3", "libmp3lame", 44_100),
        ("mp3", "libmp3lame", 8000),
        ("ogg", "libopus", 48_000),
        ("flac", "flac", 16_000),
        ("wav", "pcm_mulaw", 8000),
        ("mp4", "alac", 16_000),
        ("sox", "pcm_s32le", 8000),
    ],
)
def test_whole_files_of_any_length_are_not_taken_for_cut(view, container, codec, rate):
    lengths = np.random.default_rng(0).integers(1200, 9000, 6).tolist()
    files = [muxed(noise(length), rate, container, codec) for length in lengths]
    if container == "mp3":
        # The encoder may leave some padding in the declared length.
        lengths = [sum(frame.samples for frame in av.open(io.BytesIO(f)).decode(audio=0)) for f in files]
        files[0] += b"TAG" + bytes(125)
    assert view(files, Decode(rate)).get_batch(range(6))["wav"].lengths.tolist() == lengths


def corpus(folder, field, count):
    store(folder / f"{field}.tar", member(f"k.{field}", recording(noise(count))) + bytes(1024))
    return tfd.Dataset(folder / f"{field}.tar")


@pytest.mark.parametrize("combine", [tfd.concat, lambda parts: tfd.mix(parts, weights=[1, 1])])
@pytest.mark.parametrize("other", ["wav", "audio"])
def test_combined_datasets_must_decode_to_one_name(tmp_path, combine, other):
    a, b, op = corpus(tmp_path, "flac", 5), corpus(tmp_path, "wav", 9), Decode(16_000)
    if other == "audio":
        write_records(tmp_path / "a.tfrecord", [example(key=b"k", audio=recording(noise(9)))])
        b = tfd.Dataset(tmp_path / "a.tfrecord")
    first = a.decode_audio({"flac": op})
    for second in (b.decode_audio({other: op}), b):
        for size in (1, 2):
            with pytest.raises(tfd.SchemaError, match="Only some .* decode .*'flac'.* one name"):
                list(tfd.Loader(combine([first, second]), size))
    names = {f"flac;{other}": op}
    after = combine([a, b]).decode_audio(names)
    mapped = after.map(lambda sample: {"flac": sample["flac"] / 2}, ragged=["flac"])
    for ds in (after, mapped, combine([first, b.decode_audio(names)])):
        (batch,) = tfd.Loader(ds, 2)
        assert sorted(batch["flac"].lengths) == [5, 9]


@pytest.mark.parametrize("kind", ["flac", "mp3", "vorbis", "opus"])
@pytest.mark.parametrize("rate", [16_000, 8_000])
def test_a_crop_of_a_cut_file_is_refused_or_is_that_of_the_whole_file(view, kind, rate):
    file, op, refused = FORMATS[kind](noise(48_000), 16_000), RandomCrop(0.25, rate), 0
    whole = view([file] * 8, op)
    for share in (0.5, 0.9, 0.9999):
        cut = view([file[: int(len(file) * share)]] * 8, op)
        for at in range(8):
            try:
                np.testing.assert_array_equal(cut[at]["wav"], whole[at]["wav"])
            except tfd.SchemaError:
                refused += 1
    assert refused


def test_a_tag_that_is_not_utf8_does_no_harm(view):
    file = muxed(tone(16_000), 16_000, "matroska", "pcm_s16le")
    assert b"Lavf" in file
    assert len(view([file.replace(b"Lavf", b"L\xe4vf")])[0]["wav"]) == 16_000


@pytest.mark.parametrize(
    "container, codec, options, extra",
    [
        ("mp3", "libmp3lame", {}, bytes(512)),
        ("mp3", "libmp3lame", {"write_xing": "0"}, bytes(512)),
        ("mp4", "aac", {}, b"TAG" + b"Title".ljust(125, b"a")),
        ("avi", "pcm_s16le", {}, b"TAG" + b"Title".ljust(125, b"a")),
    ],
    ids=["mp3", "mp3 of no length", "mp4", "avi"],
)
def test_padding_or_a_tag_after_a_whole_file_is_no_cut(view, container, codec, options, extra):
    file = muxed(tone(16_000), 16_000, container, codec, **options)
    np.testing.assert_array_equal(*view([file, file + extra]).get_batch(range(2))["wav"])


def test_mp3_in_wav_is_whole(view):
    file = muxed(tone(48_000), 48_000, "wav", "libmp3lame")
    expected = sum(frame.samples for frame in av.open(io.BytesIO(file)).decode(audio=0))
    assert len(view([file], Decode(48_000))[0]["wav"]) == expected


@pytest.mark.parametrize("subtype", ["ALAC_16", "PCM_16"])
def test_caf_keeps_its_last_samples(view, subtype):
    file = recording(tone(16_000, 0.4), 16_000, "CAF", subtype)
    ds = view([file, file[:-4], file[: len(file) // 2]])
    np.testing.assert_allclose(ds[0]["wav"], tone(16_000, 0.4), atol=1e-4)
    for at in (1, 2):
        with pytest.raises(tfd.SchemaError, match="truncated|damaged"):
            ds[at]
