"""Audio as PyTorch tensors."""

import numpy as np
import pytest

import tfd
import tfd.torch
from tests.support.audio import muxed, noise, recording
from tests.support.tar import member, store
from tfd import wds

torch = pytest.importorskip("torch")


def test_torch_audio_gives_channels_first_and_the_rate():
    stereo, decode = noise(500, 2), wds.Decoder([wds.torch_audio])
    m4a = muxed(noise(4096), 8000, "mp4", "aac")
    found = decode({"a.FLAC": recording(stereo, 44_100), "m4a": m4a, "cls": b"1"})
    waveform, rate = found["a.FLAC"]
    assert waveform.dtype == torch.float32 and waveform.is_contiguous() and rate == 44_100
    np.testing.assert_array_equal(waveform, stereo.T)
    assert (found["m4a"][0].shape, found["m4a"][1], found["cls"]) == ((1, 4096), 8000, 1)
    with pytest.raises(wds.DecodingError, match="'wav' of the sample 'k'.*truncated"):
        decode({"__key__": "k", "wav": recording(stereo, kind="WAV")[:-9]})


def test_a_batch_of_tensors_is_padded_with_a_mask(tmp_path):
    store(
        tmp_path / "a.tar", b"".join(member(f"{n}.flac", recording(noise(n))) for n in (1, 3)) + bytes(1024)
    )
    ds = tfd.Dataset(tmp_path / "a.tar").decode_audio({"flac": tfd.audio.Decode(16_000)})
    (batch,) = tfd.torch.DataLoader(ds, 2, shuffle=False)
    padded, mask = batch["flac"].to_padded(mask=True)
    assert padded.tolist() == [[*noise(1), 0, 0], [*noise(3)]]
    assert mask.dtype == torch.bool and mask.tolist() == [[True, False, False], [True] * 3]
