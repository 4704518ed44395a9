"""`TarWriter` and `ShardWriter`, read back with `tarfile`."""

import gc
import io
import os
import shlex
import tarfile
import time
from pathlib import Path

import fsspec
import numpy as np
import pytest
import zstandard

import tfd
from tfd import wds

SAMPLE = {"__key__": "a", "txt": "é", "cls": 3}
MEMBERS = {"a.cls": b"3", "a.txt": "é".encode()}


def written(*samples, **options):
    file = io.BytesIO()
    with wds.TarWriter(file, **options) as writer:
        for sample in samples:
            writer.write(sample)
    return file.getvalue()


def members(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def test_the_bytes_are_those_of_tarfile():
    rng, file, samples = np.random.default_rng(0), io.BytesIO(), []
    with tarfile.open(fileobj=file, mode="w", format=tarfile.USTAR_FORMAT, encoding="utf-8") as archive:
        for i, size in enumerate([0, 511, 512, 513, *rng.integers(9000, size=96).tolist()]):
            samples.append({"__key__": f"d.{'ÿ' * (i % 70)}/{i}", "bin": rng.bytes(size)})
            member = tarfile.TarInfo(samples[-1]["__key__"] + ".bin")
            member.size, member.mtime, member.mode, member.uname, member.gname = size, 5, 0o600, "u", "g"
            archive.addfile(member, io.BytesIO(samples[-1]["bin"]))
    assert written(*samples, user="u", group="g", mode=0o600, mtime=5.7) == file.getvalue()


@pytest.mark.parametrize("format, kind", [(None, b"x"), (tarfile.GNU_FORMAT, b"L")])
def test_only_a_long_name_gets_an_extra_header(format, kind):
    assert written({"__key__": "k" * 96, "txt": ""}, format=format)[156:157] == b"0"
    data = written({"__key__": "k" * 97, "txt": "x"}, format=format)
    assert (data[156:157], members(data)) == (kind, {"k" * 97 + ".txt": b"x"})


@pytest.mark.parametrize(
    "name, magic",
    [("a.tar", b"a.cls"), ("a.tgz", b"\x1f\x8b"), ("a.tar.bz2", b"BZh"), ("a.txz", b"\xfd7zXZ")],
)
def test_compression_by_name(tmp_path, name, magic):
    with wds.TarWriter(tmp_path / name) as writer:
        assert writer.write(SAMPLE) == 3
    data = (tmp_path / name).read_bytes()
    assert data.startswith(magic) and members(data) == MEMBERS


def test_zstd():
    inflated = zstandard.ZstdDecompressor().decompressobj().decompress(written(SAMPLE, compress="zst"))
    assert inflated == written(SAMPLE)


def test_values_read_back_and_files_do_not_depend_on_the_clock(monkeypatch):
    pixels = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    sample = {"__key__": "a", "json.gz": {"a": 1}, "mp": [1], "cbor": {"b": b""}, "cls": np.int64(2)}
    sample |= {"npy": pixels, "npz": {"file": pixels}, "ten": [pixels], "png": pixels}
    data = written(sample, compress=True)
    found = wds.Decoder("rgba8")({name[2:]: value for name, value in members(data).items()})
    np.testing.assert_equal({"__key__": "a", **found}, sample)
    monkeypatch.setattr(time, "time", lambda: 1e9)
    assert written(sample, compress=True) == data


def test_encoders_and_meta():
    sample = {"__key__": "a", "_note": "n", "x": 5}
    assert members(written(sample, encoder={"x": hex}, keep_meta=True)) == {"a._note": b"n", "a.x": b"0x5"}
    assert members(written(sample, encoder=lambda s: {**s, "x": b"y"})) == {"a.x": b"y"}
    assert members(written({"__key__": "a", "x.gz": b"raw"}, encoder=False)) == {"a.x.gz": b"raw"}


@pytest.mark.parametrize(
    "sample, problem",
    [
        *[({"__key__": k, "txt": ""}, "would not read back") for k in ("b.c", "", "d/", "__m__/b", "b\0")],
        ({"__key__": 1, "txt": ""}, "must be a str"),
        ({"txt": ""}, "'__key__'"),
        ({"__key__": "b"}, "no field"),
        ({"__key__": "b", "x/y": b""}, "cannot be a field"),
        ({"__key__": "b", "txt": "", "TXT": ""}, "clash"),
        ({"__key__": "a", "txt": ""}, "its own key"),
        ({"__key__": "b", "cls": 1, "what": 1}, "'what': no encoder"),
        ({"__key__": "b", "png": np.full((2, 2), 2.0)}, "within 0 to 1"),
    ],
)
def test_a_refused_sample_leaves_no_trace(tmp_path, sample, problem):
    with wds.TarWriter(tmp_path / "a.tar") as writer:
        writer.write(SAMPLE)
        with pytest.raises(tfd.SchemaError, match=f"a.tar: .*{problem}"):
            writer.write(sample)
    assert (tmp_path / "a.tar").read_bytes() == written(SAMPLE)


def test_a_buffer_may_be_reused_at_once():
    file, buffer = io.BytesIO(), bytearray(b"old")
    with wds.TarWriter(file) as writer:
        writer.write({"__key__": "a", "bin": buffer})
        buffer[:] = b"new"
    assert members(file.getvalue()) == {"a.bin": b"old"}
    with pytest.raises(ValueError, match="closed"):
        writer.write(SAMPLE)


@pytest.mark.parametrize("prefix", ["", "file://"])
def test_a_failure_keeps_the_older_file(tmp_path, prefix):
    (tmp_path / "a.tar").write_bytes(b"older")
    with pytest.raises(KeyError), wds.TarWriter(f"{prefix}{tmp_path}/a.tar") as writer:
        writer.write({"__key__": "a", "bin": bytes(1 << 20)})
        raise KeyError
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"older"]


@pytest.mark.parametrize(
    ("url", "name"),
    [("file://out/a.tar", "a.tar"), ("file:out/a.tar", "a.tar"), ("file:out/a%20b.tar", "a b.tar")],
)
def test_a_file_url_is_written_where_it_is_read(tmp_path, monkeypatch, url, name):
    monkeypatch.chdir(tmp_path)
    os.mkdir("out")
    with wds.TarWriter(url) as writer:
        writer.write(SAMPLE)
    assert os.listdir("out") == [name]
    with wds.gopen(url) as file:
        assert members(file.read()) == MEMBERS


def test_an_unclosed_writer_takes_a_free_name(tmp_path, capsys):
    wds.TarWriter(tmp_path / "a.tar").write(SAMPLE)
    gc.collect()
    assert "unclosed TarWriter" in capsys.readouterr().err
    assert members((tmp_path / "a.tar").read_bytes()) == MEMBERS


def test_commands_and_urls(tmp_path):
    for url in (f"pipe:cat > {shlex.quote(str(tmp_path / 'a'))}", "memory://writers/a.tar"):
        with wds.TarWriter(url) as writer:
            writer.write(SAMPLE)
    assert (
        (tmp_path / "a").read_bytes() == fsspec.filesystem("memory").cat("writers/a.tar") == written(SAMPLE)
    )
    with pytest.raises(OSError, match="3"), wds.TarWriter("pipe:cat > /dev/null; exit 3") as writer:
        writer.write(SAMPLE)


def test_a_failure_calls_the_command_off(tmp_path):
    url = f"pipe:cat > /dev/null && touch {shlex.quote(str(tmp_path / 'published'))}"
    with pytest.raises(KeyError), wds.TarWriter(url) as writer:
        writer.write(SAMPLE)
        raise KeyError
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("limit", [{"maxcount": 2}, {"maxsize": 4}])
@pytest.mark.parametrize("opener", [None, lambda name: open(name, "wb")])  # noqa: SIM115
def test_shards_roll_over(tmp_path, capsys, limit, opener):
    counts = {}

    def post(name):
        with tarfile.open(name, "r:gz") as archive:
            counts[os.path.basename(name)] = len(archive.getnames())

    with wds.ShardWriter(tmp_path / "%02d.tgz", post=post, start_shard=7, opener=opener, **limit) as writer:
        for i in range(5):
            writer.write({"__key__": f"{i}", "txt": "abc"})
    assert (counts, writer.total) == ({"07.tgz": 2, "08.tgz": 2, "09.tgz": 1}, 5)
    assert capsys.readouterr().out == ""
    with pytest.raises(ValueError, match="closed"):
        writer.write(SAMPLE)


def test_a_failure_discards_only_the_unfinished_shard(tmp_path):
    with pytest.raises(KeyError), wds.ShardWriter(tmp_path / "%d.tar", maxcount=1) as writer:
        writer.write(SAMPLE)
        writer.write(SAMPLE)
        raise KeyError
    assert os.listdir(tmp_path) == ["0.tar"]
    with pytest.raises(tfd.InputError, match="needs one number"):
        wds.ShardWriter(tmp_path / "a.tar")


def test_a_path_is_never_a_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with wds.ShardWriter(Path("pipe:touch x; cat > a%d.tar"), verbose=0) as writer:
        writer.write({"__key__": "a", "txt": "b"})
    assert [path.name for path in tmp_path.iterdir()] == ["pipe:touch x; cat > a0.tar"]
