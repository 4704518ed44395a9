"""A media file is only ever data."""

import io
import socket
import wave

import pytest

from tfd._util.media import open_media

av = pytest.importorskip("av")


def wav():
    out = io.BytesIO()
    with wave.open(out, "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes(bytes(1600))
    return out.getvalue()


@pytest.mark.parametrize("wrap", [bytes, memoryview, io.BytesIO])
def test_opens_bytes_and_file_objects(wrap):
    with open_media(wrap(wav()), "Testing") as container:
        assert sum(frame.samples for frame in container.decode(audio=0)) == 800


@pytest.mark.parametrize(("data", "why"), [(b"", "is empty"), (b"hello\n" * 50, "not audio or video")])
def test_refuses_other_files(data, why):
    with pytest.raises(ValueError, match=why):
        open_media(data, "Testing")


def test_a_list_of_files_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.wav").write_bytes(wav())
    listing = b"ffconcat version 1.0\nfile other.wav\n"
    with av.open(io.BytesIO(listing)) as unguarded:
        assert next(unguarded.decode(audio=0)).samples
    with pytest.raises(ValueError, match="not audio or video"):
        open_media(listing, "Testing")


def test_a_playlist_makes_no_connection():
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        playlist = io.BytesIO(
            f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n".encode()
        )
        playlist.name = "list.m3u8"
        with pytest.raises(ValueError, match="not audio or video"):
            open_media(playlist, "Testing")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
