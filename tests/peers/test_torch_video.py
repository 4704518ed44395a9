"""Video as PyTorch tensors."""

import numpy as np
import pytest

from tfd import wds

torch = pytest.importorskip("torch")
made = pytest.importorskip("tests.support.video")


@pytest.mark.parametrize("kind", ["mp4", "mov", "avi", "h264"])
def test_torch_video_gives_every_frame(kind):
    file = made.video(25, kind=kind)
    found = wds.Decoder([wds.torch_video])({kind: file, "cls": b"1"})
    frames, audio, rates = found[kind]
    assert frames.dtype == torch.uint8 and audio.shape == (1, 0) and found["cls"] == 1
    assert list(rates) == ["video_fps"] and (kind == "h264" or rates["video_fps"] == 20)
    np.testing.assert_array_equal(frames, made.played(file)[0])


def test_torch_video_gives_the_sound():
    frames, audio, rates = wds.torch_video("a.MP4", made.video(20, audio=True))
    assert len(frames) == 20 and rates == {"video_fps": 20, "audio_fps": 8000}
    assert audio.dtype == torch.float32 and audio.shape[0] == 1 and 8000 <= audio.shape[1] <= 8192
    np.testing.assert_allclose(audio[0, 2000:6000], np.sin(np.arange(2000, 6000) / 5) / 2, atol=0.05)


def test_a_cut_video_is_named():
    with pytest.raises(wds.DecodingError, match="'mp4' of the sample 'k'.*truncated"):
        wds.Decoder([wds.torch_video])({"__key__": "k", "mp4": made.video(muxer={"index_first": True})[:-9]})
