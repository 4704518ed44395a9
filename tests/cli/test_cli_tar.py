"""Each subcommand on tar and on compressed input, and `tfd convert`."""

import gzip
import json
import os
import zlib

import pytest

from tests import support
from tests.support import PNG
from tests.support.compression import COMPRESS
from tests.support.convert import PACKERS, Link, records, tar_bytes, write_tar

APART = {"0.txt": b"zero", "1.txt": b"one", "0.png": PNG, "1.cls": b"7"}
DOTTED = {"a.jpg": b"1", "a.seg.png": b"2"}


@pytest.fixture(params=PACKERS)
def shard(request, tmp_path):
    return write_tar(tmp_path / f"s.{request.param}", APART).name


def test_list_and_cat_show_whole_samples_without_an_index(run, shard, tmp_path, cache_dir):
    lines = run("list", shard).lines
    assert lines[0] == "Features in the first record (key: 0):"
    assert [line.split()[0] for line in lines[4:-1]] == ["__key__", "txt", "png"]
    first, second = map(json.loads, run("cat", shard).lines)
    assert list(first) == ["__key__", "txt", "png"]
    assert second == {"__key__": ["1"], "txt": ["one"], "cls": ["7"]}
    assert len(run("cat", shard, "-n", 1).lines) == 1
    assert os.listdir(tmp_path) == [shard] and not os.listdir(cache_dir)


def test_commands_by_key(run, shard, tmp_path):
    assert run("keys", shard).lines == ["0", "1"]
    assert run("get", f"{shard}:0:png", "--raw").data == PNG
    assert "Feature 'txt[0]' (text): zero" in run("extract", shard, "0").lines
    assert (tmp_path / "0_png_0.png").read_bytes() == PNG
    assert run("extract", shard, "2").status == run("get", f"{shard}:0:cls").status == 1


def test_prebuild_and_info(run, shard):
    assert "records=2" in run("prebuild", shard).lines[2]
    assert "already up to date" in run("prebuild", shard).lines[3]
    lines = run("prebuild", shard, "--force").lines
    assert lines[3].endswith(".tar_index") and "given" not in lines[4]
    facts = json.loads(run("info", shard, "--json").data)
    assert (facts["format"], facts["records"], facts["distinct_keys"]) == ("tar", 2, 2)
    assert (facts["files"][0]["compression"] is None) == (shard == "s.tar")


def test_key_rule(run, tmp_path):
    write_tar(tmp_path / "s.tar", DOTTED)
    rule = ["--key-rule", "first_dot"]
    default = run("keys", "s.tar")
    assert default.lines == ["a", "a.seg"] and "--key-rule first_dot" in default.err
    assert run("keys", "s.tar", *rule).lines == ["a"]
    assert run("get", "s.tar:a:seg.png", "--raw", *rule).data == b"2"
    assert len(run("cat", "s.tar").lines) == 2 and len(run("cat", "s.tar", *rule).lines) == 1
    assert "seg.png" in run("list", "s.tar", *rule).lines[-2]
    assert [json.loads(run("info", "s.tar", "--json", *r).data)["records"] for r in ([], rule)] == [2, 1]
    assert "  Wrote 1 records." in run("convert", "s.tar", *rule).lines
    assert "ignoring --key-rule" in run("keys", "s.tfrecord", *rule).err
    assert "ignoring --key:" in run("prebuild", "s.tar", "--key", "id").err


@pytest.mark.parametrize("pack", [gzip.compress, zlib.compress])
def test_compressed_tfrecord(run, tmp_path, pack):
    (tmp_path / "z.tfrecord").write_bytes(pack(support.frame(support.example(key="a", n=3))))
    assert "(key: a)" in run("list", "z.tfrecord").lines[0]
    assert run("cat", "z.tfrecord").lines == ['{"key": ["a"], "n": [3]}']
    assert "records=1" in run("prebuild", "z.tfrecord").lines[2]
    assert run("keys", "z.tfrecord").lines == ["a"]
    assert run("get", "z.tfrecord:a:n", "--raw").lines == ["3"]
    assert "Feature 'n' (int64): [3]" in run("extract", "z.tfrecord", "a").lines
    assert f"Compression: {pack.__module__}" in run("info", "z.tfrecord").lines


@pytest.mark.parametrize("command", ["list", "cat", "keys", "info", "prebuild"])
def test_damage_names_a_flag_that_works(run, tmp_path, command):
    (tmp_path / "s.tar").write_bytes(tar_bytes({"0.a": b"0", "1.a": b"1", "2.a": bytes(5000)})[:4000])
    result = run(command, "s.tar")
    assert result.status == 1 and "--on-corrupt skip" in result.err and "on_corrupt" not in result.err
    result = run(command, "s.tar", "--on-corrupt", "skip")
    assert result.status == 0 and "warning" in result.err


def test_convert_and_again(run, tmp_path):
    for name in ("d/a.tar", "d/b.tar.gz"):
        write_tar(tmp_path / name, APART)
    assert run("convert", "d", "-w", 2).lines == [
        "Found 2 tar file(s) to convert.",
        "Using 2 worker processes for 2 file(s)...",
        "  [1/2] a.tar -> 2 records",
        "  [2/2] b.tar.gz -> 2 records",
        "",
        "Done: 2/2 converted.",
    ]
    assert records(tmp_path / "d/b.tfrecord")[0] == {"key": b"0", "txt": b"zero", "png": PNG}
    both = run("list", "d")
    assert both.lines[4].startswith("key") and "only the TFRecord files" in both.err
    assert run("convert", *(tmp_path / "d").iterdir(), "-d").lines[-1].endswith("2 already finished.")
    assert sorted(os.listdir(tmp_path / "d")) == ["a.tfrecord", "b.tfrecord"]


def test_convert_says_why_an_archive_is_kept(run, tmp_path):
    source = write_tar(tmp_path / "s.tar", {"a.jpg": b"A", "b.jpg": Link("a.jpg"), "LICENSE": b"L"})
    result = run("convert", "s.tar", "--delete", "-o", "new/folder")
    assert result.status == 0 and "is kept" in result.err and "LICENSE" in result.err and source.exists()
    assert records(tmp_path / "new/folder/s.tfrecord")[1] == {"key": b"b", "jpg": b"A"}


def test_convert_exits_1_after_a_bad_archive(run, tmp_path):
    (tmp_path / "a.tar").write_text("<html>not found</html>")
    (tmp_path / "b.tar").write_bytes(tar_bytes({"0.a": bytes(5000)})[:3000])
    write_tar(tmp_path / "c.tar", APART)
    result = run("convert", ".")
    assert result.status == 1 and b"Done: 1/3 converted." in result.data
    assert "HTML" in result.err and "2 file(s) failed" in result.err
    assert "corrupt" not in result.err.replace(str(tmp_path), "")  # It has no such flag.
    assert sorted(os.listdir(tmp_path)) == ["a.tar", "b.tar", "c.tar", "c.tfrecord"]
    assert run("convert", "nothing*").status == 1
    assert run("convert", ".", "-w", 0).status == 2


def test_convert_takes_a_glob_and_the_long_options(run, tmp_path):
    for name in ("a1.tar", "a2.tar.xz", "b.tar"):
        write_tar(tmp_path / name, APART)
    lines = run("convert", "a*", "--output-dir", "out", "--workers", 1, "--delete").lines
    assert lines[-1] == "Done: 2/2 converted."
    assert sorted(os.listdir(tmp_path)) == ["b.tar", "out"]
    assert sorted(os.listdir(tmp_path / "out")) == ["a1.tfrecord", "a2.tfrecord"]


@pytest.mark.parametrize("compression", COMPRESS)
@pytest.mark.parametrize("format", ["tar", "tfrecord"])
def test_every_command_on_every_compression(run, tmp_path, format, compression):
    plain = {
        "tar": tar_bytes({"a.txt": b"zebra"}),
        "tfrecord": support.frame(support.example(key="a", txt="zebra")),
    }
    name = f"s.{format}"
    (tmp_path / name).write_bytes(COMPRESS[compression](plain[format]))
    assert "(key: a)" in run("list", name).lines[0]
    assert json.loads(run("cat", name).data)["txt"] == ["zebra"]
    assert "records=1" in run("prebuild", name).lines[2]
    assert f"Compression: {compression}" in run("info", name).lines
    assert run("keys", name).lines == ["a"]
    assert run("get", f"{name}:a:txt", "--raw").data == b"zebra"
    assert "Feature 'txt[0]' (text): zebra" in run("extract", name, "a").lines
    assert run("show", name, "-o", "page.html").status == 0
    assert "zebra" in (tmp_path / "page.html").read_text(encoding="utf-8")
    assert run("verify", name).lines[0].startswith("OK: 1 intact record")
    assert run("repair", name, "-o", "copy").status == 0
    assert (tmp_path / "copy").read_bytes() == plain[format]
    if format == "tar":
        assert "  Wrote 1 records." in run("convert", name).lines
        assert records(tmp_path / "s.tfrecord") == [{"key": b"a", "txt": b"zebra"}]
