"""What only a real process shows: pipes, locales and imports."""

import os
import subprocess
import sys

import pytest

from tests import support

COMMAND = [sys.executable, "-m", "tfd"]


@pytest.mark.parametrize("command", ["keys", "cat"])
def test_reader_that_stops_early(tmp_path, command):
    path = support.write_keyed(tmp_path / "a.tfrecord", [f"{i:0200}" for i in range(3000)])
    pipe = subprocess.PIPE
    with subprocess.Popen([*COMMAND, command, path], stdout=pipe, stderr=pipe, cwd=support.ROOT) as process:
        assert b"0" * 190 in process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
def test_full_disk(tmp_path):
    path = support.write_keyed(tmp_path / "a.tfrecord", "a")
    with open("/dev/full", "wb") as full:
        done = subprocess.run([*COMMAND, "cat", path], stdout=full, stderr=subprocess.PIPE, cwd=support.ROOT)
    assert (done.returncode, done.stderr) == (1, b"tfd: error: No space left on device\n")


def test_pipes_get_utf8_in_any_locale(tmp_path):
    path = support.write_keyed(tmp_path / "a.tfrecord", "猫")
    env = {**os.environ, "PYTHONIOENCODING": "ascii"}
    assert subprocess.check_output([*COMMAND, "keys", path], env=env, cwd=support.ROOT) == "猫\n".encode()


def test_looking_a_record_up_imports_little(tmp_path):
    code = """
        import sys
        from tfd.cli import main
        assert main(["extract", sys.argv[1], "a"]) == 0
        assert not {"google.protobuf", "tfd.cli._commands.records"} & set(sys.modules)
    """
    support.run_python(code, support.write_keyed(tmp_path / "a.tfrecord", "a"))
