"""Small audio files."""

import io

import numpy as np
import pytest


def noise(*shape, seed=0):
    """Samples that 16 bits hold exactly."""
    return (np.random.default_rng(seed).integers(-8000, 8000, shape) / 32768).astype(np.float32)


def recording(samples, rate=16_000, kind="FLAC", subtype=None, **options):
    """A file as libsndfile writes it."""
    file = io.BytesIO()
    whole = np.round(samples * 32768).astype(np.int16)
    pytest.importorskip("soundfile").write(file, whole, rate, subtype, format=kind, **options)
    return file.getvalue()


def muxed(samples, rate, container, codec, **options):
    """A mono file as FFmpeg writes it."""
    av, file = pytest.importorskip("av"), io.BytesIO()
    with av.open(file, "w", container, options) as out:
        stream = out.add_stream(codec, rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.sample_rate, frame.pts = rate, 0
        out.mux([*stream.encode(frame), *stream.encode(None)])
    return with_true_delay(file.getvalue()) if container == "mp3" else file.getvalue()


def with_true_delay(mp3):
    """LAME delays by 576 samples. PyAV 19 declares 47, so that every decoder finds 529 more."""
    data = bytearray(mp3)
    if (info := data.find(b"Info")) >= 0:
        data[info + 141 : info + 143] = (576 << 4 | data[info + 142] & 15).to_bytes(2, "big")
    return bytes(data)
