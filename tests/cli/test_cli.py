"""Each subcommand's output and exit status."""

import base64
import json
import math
import os
import shlex
import struct
import sys
from pathlib import Path

import pytest

import tfd
from tests import support
from tests.support import PNG, entry, example, feature, field, write_keyed, write_records, write_shards
from tfd.cli._parser import COMMANDS, parse

JPEG = b"\xff\xd8\xffpixels"
RULE = "-" * 40


@pytest.fixture
def pets(tmp_path):
    cat = example(key="cat", id=7, image=[PNG, JPEG], text="miaou é", blob=b"\xfe\0", score=[0.5, 2.0])
    return write_records(tmp_path / "pets.tfrecord", [cat, example(key="dog", id=8)]).name


@pytest.fixture
def episode(tmp_path):
    def steps(name, *values):
        return entry(name, b"".join(field(1, feature(value)) for value in values))

    payload = example(key="e") + field(2, steps("reward", [1, 2], 3) + steps("frame", PNG, PNG + b"2"))
    return write_records(tmp_path / "episode.tfrecord", [payload]).name


def test_list(run, pets):
    rows = [("key", "bytes"), ("id", "int64"), ("image", "bytes"), ("text", "bytes"), ("blob", "bytes")]
    assert run("list", pets).lines == [
        "Features in the first record (key: cat):",
        RULE,
        "Feature Name         Type      ",
        RULE,
        *(f"{name:<20} {kind:<10}" for name, kind in [*rows, ("score", "float")]),
        RULE,
    ]
    assert run("list", pets, "--key", "id").lines[0] == "Features in the first record (key: 7):"


def test_list_and_cat_read_no_further_than_asked_and_build_no_index(run, pets, cache_dir):
    support.flip(pets, -6)
    assert run("list", pets).status == 0
    assert len(run("cat", pets, "-n", 1).lines) == 1
    assert run("cat", pets, "-n", 0).lines == []
    assert (os.listdir(), os.listdir(cache_dir)) == ([pets], [])


def test_empty_file(run):
    path = write_records("empty.tfrecord", [])
    assert run("list", path).lines == ["No records found."]
    assert run("cat", path).lines == run("keys", path).lines == []
    assert json.loads(run("info", path, "--json").data)["records"] == 0


def test_records_without_keys(run):
    path = write_records("a.tfrecord", [example(label=1)])
    assert run("list", path).lines[0] == "Features in the first record:"
    assert "records=1" in run("prebuild", path).lines[2]
    assert "no record has the feature 'lable'" in run("prebuild", path, "--key", "lable").err
    assert "Keys:        none (name their feature with --key)" in run("info", path).lines
    status, data, err = run("keys", path)
    assert (status, data) == (1, b"")
    assert "label" in err


def test_extract(run, pets):
    assert run("extract", pets, "cat").lines == [
        "Feature 'key[0]' (text): cat",
        "Feature 'id' (int64): [7]",
        "Saved image content from feature 'image' to cat_image_0.png",
        "Saved image content from feature 'image' to cat_image_1.jpeg",
        "Feature 'text[0]' (text): miaou é",
        "Feature 'blob[0]' (binary): 2 bytes",
        "Feature 'score' (float): [0.5, 2.0]",
    ]
    assert (Path("cat_image_0.png").read_bytes(), Path("cat_image_1.jpeg").read_bytes()) == (PNG, JPEG)
    assert run("extract", pets, "cow") == (1, b"", "Record with key 'cow' not found.\n")


def test_several_paths_with_options_among_them(run):
    paths, keys = write_shards("data")
    value = support.value_of(keys[-1])
    assert run("extract", *paths, "-o", "out", keys[-1]).lines[1].endswith(value.decode())
    assert sorted(run("keys", *paths).lines) == keys
    address = f":{keys[-1]}:value"
    assert run("get", "--raw", *reversed(paths[1:]), f"{paths[0]}{address}").data == value
    assert run("get", "--raw", *(f"{path}{address}" for path in paths)).data == value
    assert run("get", "--raw", f"data/*.tfrecord{address}").data == value


@pytest.mark.parametrize("command", ["list", "cat", "keys", "info", "prebuild"])
def test_a_shell_glob_that_takes_in_the_index(run, command):
    write_shards("data")
    run("prebuild", "data")
    Path("data/README.md").write_text("About this dataset")
    status, data, err = run(command, *sorted(Path("data").iterdir()))
    assert (status, err) == (0, "tfd: warning: ignoring data/README.md, which is not a data file\n")
    assert data
    assert len(list(Path("data").glob("*.index"))) == 1
    Path("data/t-00000-of-00001").write_text("This was meant to be a shard")
    assert run(command, *sorted(Path("data").iterdir(), reverse=True)).status == 1


def test_saved_images_stay_in_the_output_directory(run, tmp_path):
    keys = ["../../x", f"{tmp_path}/x", "a/b", "a_b", "..", "-x", "a\nb", "é" * 300, "é" * 301]
    path = write_records(
        "a.tfrecord", [example({"key": key, "image/raw": PNG + key.encode()}) for key in keys]
    )
    for key in keys:
        assert run("extract", "-o", "out/in/here", "--", path, key).status == 0
    saved = list(tmp_path.rglob("*.png"))
    assert {file.parent for file in saved} == {tmp_path / "out/in/here"}
    assert {file.read_bytes() for file in saved} == {PNG + key.encode() for key in keys}
    assert Path("out/in/here/a%2Fb_image%2Fraw_0.png").exists()


def test_get(run, pets):
    assert run("get", f"{pets}:cat:id") == (0, b"Feature 'id' (int64): [7]\n", "")
    assert run("get", f"{pets}:cat:id", "--raw").data == b"7\n"
    assert run("get", f"{pets}:cat:blob", "--raw") == (0, b"\xfe\0", "")
    result = run("get", f"{pets}:cat:image", "-o", "out")
    assert result.lines == ["Saved image content from feature 'image' to out/cat_image_0.png"]
    assert "first of 2 values" in result.err


@pytest.mark.parametrize("key, name, hint", [("dog", "x", "has: key, id"), ("cow", "id", "'cow' not found")])
def test_get_says_what_is_missing(run, pets, key, name, hint):
    status, data, err = run("get", f"{pets}:{key}:{name}")
    assert (status, data) == (1, b"")
    assert err.startswith(f"Feature '{name}' not found for key '{key}'.\n")
    assert hint in err


@pytest.mark.parametrize("path", ["a.tfrecord", "12:30/a:b.tfrecord"])
@pytest.mark.parametrize("key", ["k", "http://host:80/x", "k:", "../../x"])
@pytest.mark.parametrize("name", ["f", "ns:f"])
def test_get_with_colons(run, path, key, name):
    write_records(path, [example({"key": key, name: "found"}), example(key=f"{key}:ns")])
    assert run("get", "--raw", f"{path}:{key}:{name}").data == b"found"
    assert run("get", "--raw", f"{path[:-3]}*:{key}:{name}").data == b"found"


def test_key_and_index_file_options(run, pets):
    options = ["--key", "id", "--index-file", "by-id"]
    assert "index_file='by-id' and the key feature 'id'" in run("prebuild", pets, *options).lines[-1]
    assert sorted(run("keys", pets, *options).lines) == ["7", "8"]
    assert run("get", f"{pets}:8:key", "--raw", *options).data == b"dog"
    assert run("extract", pets, 8, *options).lines[0].endswith("dog")
    assert json.loads(run("info", pets, "--json", *options).data)["key"] == "id"
    assert sorted(os.listdir()) == ["by-id", pets]


def test_prebuild(run):
    paths, keys = write_shards("data")
    lines = run("prebuild", "data", "-w", 3).lines
    assert lines[:2] == [
        "Pre-building TFRecord index for: data",
        "Using 3 worker threads (override with --workers / -w).",
    ]
    assert lines[2].endswith("s. files=3  records=12")
    with tfd.TFRecordRandomAccess("data", build="never") as reader:
        assert len(reader) == len(keys)
        assert lines[3] == f"Index: {reader.index_file}"
    assert run("prebuild", *paths).lines[3].endswith("(already up to date)")
    assert run("prebuild", *paths, "--force").lines[3] == lines[3]


def test_info(run):
    paths = [write_keyed("data/a.tfrecord", "abc").resolve(), write_keyed("data/b.tfrecord", "c").resolve()]
    facts = json.loads(run("info", "data", "--json").data)
    assert facts == {
        "other_records": False,
        "format": "tfrecord",
        "records": 4,
        "data_bytes": sum(map(os.path.getsize, paths)),
        "skipped_bytes": 0,
        "key": "key",
        "distinct_keys": 3,
        "index_file": facts["index_file"],
        "index_bytes": os.path.getsize(facts["index_file"]),
        "schema": {
            "features": {"key": {"dtype": "string", "shape": []}, "value": {"dtype": "string", "shape": []}},
            "feature_lists": {},
        },
        "files": [
            {"path": str(paths[0]), "records": 3, "compression": None},
            {"path": str(paths[1]), "records": 1, "compression": None},
        ],
    }
    assert "Records:     4 (1 to 3 in a file)" in run("info", "data").lines


def test_keys_reach_a_pipe_unchanged(run):
    keys = [b"a\nb", b"\xff\x1b", "é".encode()]
    path = write_records("a.tfrecord", [example(key=key) for key in keys])
    assert sorted(run("keys", "-0", path).data.split(b"\0")[:-1]) == sorted(keys)
    assert run("get", "--raw", f"{path}:{os.fsdecode(keys[1])}:key").data == keys[1]


def test_a_repeated_key_is_one_clean_warning(run):
    result = run("keys", write_keyed("a.tfrecord", "abab"))
    assert sorted(result.lines) == ["a", "b"]
    [warning] = result.err.splitlines()
    assert warning.startswith("tfd: warning: ")


def strict_json(line):
    return json.loads(line, parse_constant=pytest.fail)


def test_cat_loses_nothing(run):
    text = "é\n\x1b\x85\u2028\0"
    floats = [0.1, -0.0, math.nan, math.inf, -math.inf]
    payload = example(b=[text, b"\xff\0", b""], f=floats, i=[-(2**63), 2**63 - 1], none=None)
    [line] = run("cat", write_records("a.tfrecord", [payload])).lines
    [tenth] = struct.unpack("f", struct.pack("f", 0.1))
    assert strict_json(line) == {
        "b": [text, {"base64": "/wA="}, ""],
        "f": [tenth, -0.0, {"float": "NaN"}, {"float": "Infinity"}, {"float": "-Infinity"}],
        "i": [-(2**63), 2**63 - 1],
        "none": None,
    }
    assert "-0.0" in line


def test_cat_of_examples_without_values(run):
    path = write_records("a.tfrecord", [b"", example(), example(a=None)])
    assert run("cat", path).lines == ["{}", "{}", '{"a": null}']


@pytest.mark.parametrize("payload", [b"\xff\xfe", b"plain text", b"\x08\x01", field(1, field(7, b"x" * 50))])
def test_records_that_are_not_examples(run, payload):
    path = write_records("a.tfrecord", [payload])
    assert run("list", path).lines == [
        f"The first record ({len(payload)} bytes) is not an Example or a SequenceExample."
    ]
    for command in ("info", "list", "show"):
        result = run(command, path)
        assert result.status == 0 and "tfd.Dataset(files, YourMessage.FromString)" in str(result)
    assert "is not an Example" in run("info", path).data.decode()
    assert strict_json(run("info", path, "--json").data)["other_records"] is True
    value = strict_json(run("cat", path).data)["__raw__"]
    assert (value.encode() if isinstance(value, str) else base64.b64decode(value["base64"])) == payload


def test_sequence_example(run, episode):
    assert "reward               int64 (sequence of 2)" in run("list", episode).lines
    assert run("extract", episode, "e").lines[1:] == [
        "Feature 'reward[0]' (int64): [1, 2]",
        "Feature 'reward[1]' (int64): [3]",
        "Saved image content from feature 'frame[0]' to e_frame_0_0.png",
        "Saved image content from feature 'frame[1]' to e_frame_1_0.png",
    ]
    assert run("get", f"{episode}:e:frame", "--raw").data == PNG
    record = strict_json(run("cat", episode).data)
    assert (record["key"], record["__feature_lists__"]["reward"]) == (["e"], [[1, 2], [3]])


@pytest.mark.parametrize("command", ["prebuild", "info", "keys", "cat"])
def test_damage(run, command):
    path = write_keyed("a.tfrecord", "abc")
    support.flip(path, os.path.getsize(path) // 2)
    status, _, err = run(command, path)
    assert status == 1
    assert err.startswith("tfd: error: ") and "a.tfrecord" in err and err.count("\n") == 1
    status, _, err = run(command, path, "--on-corrupt", "skip")
    assert status == 0
    assert err.startswith("tfd: warning: ")


@pytest.mark.parametrize(
    "line",
    ["list gone", "cat gone", "keys gone", "info gone", "prebuild gone", "extract gone k", "get gone:k:1:f"],
)
def test_missing_input(run, line):
    status, data, err = run(*line.split())
    assert (status, data) == (1, b"")
    assert err.startswith("tfd: error: ") and "gone" in err and err.count("\n") == 1


def test_output_directory_that_is_a_file(run, pets):
    status, _, err = run("extract", pets, "cat", "-o", pets)
    assert (status, err) == (1, f"tfd: error: {pets}: File exists\n")


@pytest.mark.parametrize(
    "line",
    ["", "nope", "list", "extract a", "get a:b", "get :a:b", "cat a -n -1", "prebuild a -w 0", "keys a -z"],
)
def test_wrong_usage(run, line):
    status, data, err = run(*line.split())
    assert (status, data) == (2, b"")
    assert err


def test_version(run):
    assert run("--version").lines == [f"tfd {tfd.__version__}"]


@pytest.mark.parametrize("name", COMMANDS)
def test_help_and_its_examples(run, name):
    assert any(line.split()[:1] == [name] for line in run("--help").lines)
    for line in COMMANDS[name].examples.values():
        assert f"  {line}" in run(name, "--help").lines
        assert parse(shlex.split(line.split("|")[0].split(">")[0])[1:]).command == name


@pytest.mark.parametrize("line", ["list a", "keys a", "cat a", "extract a KEY", "get a:KEY:KEY --raw"])
def test_a_terminal_gets_no_control_characters(run, monkeypatch, line):
    text = "x\x1b[2J\x9b\r\u202e"
    write_records("a", [example({"key": text, text: text})])
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    result = run(*(word.replace("KEY", text) for word in line.split()))
    output = result.data.decode()
    assert result.status == 0
    assert output.replace("\n", "").isprintable()
    assert r"x\x1b[2J\x9b\r\u202e" in output or r"x\u001b[2J\u009b\r\u202e" in output


def test_files_from_other_producers(run, samples):
    for name in ["raccoon__test.record", "torchdata__sequence_example.tfrecord"]:
        path = samples / "tfrecord" / name
        records = [strict_json(line) for line in run("cat", path).lines]
        assert len(records) == len(support.unframe(path.read_bytes()))
        assert not any("__raw__" in record for record in records)
    for name in ["nucleus__test.sam.golden.tfrecord", "tfagents__events.out.tfevents.1599310762"]:
        path = samples / "tfrecord" / name
        values = [strict_json(line)["__raw__"] for line in run("cat", path).lines]
        payloads = [v.encode() if isinstance(v, str) else base64.b64decode(v["base64"]) for v in values]
        assert payloads == support.unframe(path.read_bytes())


def test_no_arguments_name_the_commands(run):
    result = run()
    assert result.status == 2
    assert all(name in result.err for name in COMMANDS)
