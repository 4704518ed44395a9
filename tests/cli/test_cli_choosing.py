"""Choosing records, features and keys; standard input; and help with typing a command."""

import gzip
import json
import os
import shutil
import subprocess

import pytest

from tests import support
from tests.support import entry, example, feature, field, write_keyed, write_records
from tests.support.convert import tar_bytes, write_tar
from tfd.cli._parser import COMMANDS

FRAMES = b"".join(support.frame(example(key=key)) for key in "abcde")


def keys(result):
    return "".join(json.loads(line)["key"][0] for line in result.lines)


@pytest.fixture
def piped(run):
    """Runs a command line with some bytes in a pipe on its standard input."""

    def piped(data, *argv):
        saved, (reading, writing) = os.dup(0), os.pipe()
        os.write(writing, data)
        os.close(writing)
        os.dup2(reading, 0)
        try:
            return run(*argv)
        finally:
            os.dup2(saved, 0)
            os.close(saved)
            os.close(reading)

    return piped


@pytest.mark.parametrize(
    "at, wanted",
    {
        "0": "a",
        "4": "e",
        "1:4": "bcd",
        "3:": "de",
        ":2": "ab",
        "3:99": "de",
        "4:2": "",
        "-1": "e",
        "-3:-1": "cd",
    }.items(),
)
def test_at(run, piped, at, wanted):
    paths = [write_keyed("z.tfrecord", "ab"), write_keyed("a.tfrecord", "cde")]
    assert keys(run("cat", *paths, f"--at={at}")) == wanted
    from_pipe = piped(FRAMES, "cat", "-", f"--at={at}")
    assert from_pipe.status == 2 if "-" in at else keys(from_pipe) == wanted


def test_at_with_a_bad_position(run, piped):
    path = write_keyed("a.tfrecord", "abcde")
    for result in (
        run("cat", path, "--at", 5),
        run("cat", path, "--at", -6),
        piped(FRAMES, "cat", "-", "--at", 5),
    ):
        assert result.status == 1 and "There is no record" in result.err
    assert {run("cat", path, "--at", at).status for at in ("", "x", "1:2:3", "9" * 30)} == {2}


@pytest.mark.parametrize("rule", ["last_dot", "first_dot"])
def test_at_prints_tar_samples_as_a_scan_does(run, tmp_path, rule):
    path = write_tar(tmp_path / "s.tar", {"b.x": b"1", "a.y.z": b"\xff", "b.w": b"", "c.__key__": b"3"})
    assert (
        run("cat", path, "--key-rule", rule, "--at", ":").lines == run("cat", path, "--key-rule", rule).lines
    )


def test_features(run):
    episode = example(key="e", n=1) + field(2, entry("reward", field(1, feature(3))))
    path = write_records("a.tfrecord", [episode, example(key="f"), b"\xff"])
    result = run("cat", path, "--features", "n,reward", "--features", "lable")
    assert list(map(json.loads, result.lines)) == [{"n": [1], "__feature_lists__": {"reward": [[3]]}}, {}, {}]
    assert "no record printed has 'lable'" in result.err


def test_duplicate_keys(run, tmp_path):
    assert run("keys", write_keyed("a.tfrecord", "abcdefghij"), "--duplicates").lines == []
    write_keyed("b.tfrecord", "jxbjxk")
    result = run("keys", "*.tfrecord", "--duplicates")
    assert (result.lines, result.err) == (["j", "b", "x"], "")
    archives = [write_tar(tmp_path / f"{n}.tar", {f"{n}.a": b"", "s.a": b"", "s.b": b""}) for n in range(2)]
    assert run("keys", *archives, "--duplicates", "-0").data == b"s\0"


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_standard_input(piped, pack):
    assert keys(piped(pack(FRAMES), "cat", "-")) == "abcde"
    assert "(key: a)" in piped(pack(FRAMES), "list", "-").lines[0]
    assert b"&lt;stdin&gt;" in piped(pack(FRAMES), "show", "-").data
    assert piped(pack(b""), "cat", "-").lines == []
    assert "Save it to a file" in piped(pack(tar_bytes({"a.b": b""})), "cat", "-").err
    result = piped(pack(FRAMES[:-1]), "cat", "-")
    assert result.status == 1 and "<stdin>" in result.err and "truncated" in result.err
    assert keys(piped(pack(FRAMES[:-1]), "cat", "-", "--on-corrupt", "skip")) == "abcd"
    assert os.listdir() == []


@pytest.mark.parametrize(
    "line",
    ["keys -", "info -", "prebuild -", "verify -", "convert -", "extract - a", "repair - -o x", "cat - a"],
)
def test_standard_input_where_it_cannot_work(piped, line):
    result = piped(FRAMES, *line.split())
    assert result.status == 2 and "tandard input (-)" in result.err and os.listdir() == []


@pytest.mark.parametrize("typed, meant", [("prebiuld", "prebuild"), ("key", "keys"), ("CAT", "cat")])
def test_a_mistyped_command(run, typed, meant):
    result = run(typed, "a")
    assert result.status == 2 and f"Did you mean '{meant}'?" in result.err


def test_a_command_like_no_other(run):
    result = run("zzz")
    assert result.status == 2 and "Did you mean" not in result.err and "prebuild" in result.err


@pytest.mark.skipif(not shutil.which("bash"), reason="bash is not installed")
@pytest.mark.parametrize(
    "line, offered",
    [
        ("", [*COMMANDS]),
        ("--", ["--help", "--version"]),
        ("co", ["convert", "completion"]),
        ("convert a --sh", ["--shards", "--shuffle"]),
        ("convert --compression z", ["zlib", "zstd"]),
        ("cat --on-corrupt = s", ["skip"]),
        ("cat --on-corrupt =", ["raise", "skip"]),
        ("completion ", ["bash", "zsh"]),
        ("cat -n ", []),
        ("cat a", []),
    ],
)
def test_completion_in_bash(run, line, offered):
    ask = 'COMP_WORDS=(tfd "$@"); COMP_CWORD=$#; _tfd; echo "${COMPREPLY[@]}"'
    command = ["bash", "-c", run("completion", "bash").data.decode() + ask, "bash", *line.split(" ")]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (done.stdout.split(), done.stderr) == (offered, "")


TYPING = r"""
zmodload zsh/zpty
zpty shell "$1"
zpty -w shell "$2"
zpty -w shell 'tfd() { echo "$*" >> typed; }'
for line in "${@:3}"; do zpty -w shell "tfd $line"; done
zpty -w shell exit
zpty -r shell > /dev/null
"""
ZSH_START = "autoload compinit; compinit -u -D"


@pytest.mark.skipif(not shutil.which("zsh"), reason="zsh is not installed")
@pytest.mark.parametrize(
    "shell, setup",
    [
        ("zsh -f", f'{ZSH_START}; eval "$(<_tfd)"'),
        ("zsh -f", f"{ZSH_START}; source ./_tfd"),
        ("zsh -f", f"fpath+=($PWD); {ZSH_START}"),
        ("bash --norc", "unset HISTFILE; . ./_tfd"),
    ],
)
def test_the_tab_key_in_a_terminal(run, tmp_path, shell, setup):
    (tmp_path / "_tfd").write_bytes(run("completion", shell.split()[0]).data)
    (tmp_path / "sample.tfrecord").touch()
    lines = {
        "preb\t": "prebuild",
        "convert sam\t --shu\t --compression gz\t": "convert sample.tfrecord --shuffle --compression gzip",
        "cat --on-corrupt=s\t --index-file sam\t": "cat --on-corrupt=skip --index-file sample.tfrecord",
        "cat sam\t -n 3 sam\t sam\t": "cat sample.tfrecord -n 3 sample.tfrecord sample.tfrecord",
        "completion z\t": "completion zsh",
        **{f"{name} --he\t": f"{name} --help" for name in COMMANDS},
    }
    command = ["zsh", "-fc", TYPING, "zsh", shell, setup, *lines]
    subprocess.run(command, env={**os.environ, "TERM": "xterm"}, timeout=30)
    assert (tmp_path / "typed").read_text().splitlines() == list(lines.values())
