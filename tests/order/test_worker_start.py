"""Worker processes while they start: side by side, dying at once, and with a parent that is stopped."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support import ROOT
from tests.support.training import tars

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not Path("/proc").is_dir(), reason="needs /proc")]

# `{starting}` runs in each worker before it can serve, and `{loading}` as it handles a sample.
SCRIPT = """
import functools, glob, os, pathlib, sys, time

def arrive():
    pathlib.Path(f"worker-{{os.getpid()}}").touch()

def meet():
    arrive()
    while len(glob.glob("worker-*")) < 2:
        time.sleep(0.01)

def outlast():
    arrive()
    while not os.path.exists("stopped"):
        time.sleep(0.01)

def starting():
    {starting}

class Hook:
    def __reduce__(self):
        return starting, ()

def load(hook, ballast, sample):
    {loading}
    return 1

if __name__ == "__main__":
    import tfd
    kind, method = sys.argv[1:]
    if method == "fork":
        os.register_at_fork(after_in_child=starting)
    function = functools.partial(load, Hook(), bytes(1 << 20))  # More than a pipe holds.
    if kind == "Loader":
        loader = tfd.Loader(tfd.Dataset("s.tar").map(function), 1, workers=2, start_method=method)
    else:
        ds = tfd.wds.WebDataset(["s.tar"] * 2, shardshuffle=False).map(function)
        loader = tfd.wds.WebLoader(ds, None, num_workers=2, multiprocessing_context=method)
    try:
        print(len(list(loader)), flush=True)
    except KeyboardInterrupt:
        print("interrupted", flush=True)
        input()  # As in a notebook, the process and the traceback live on.
{everywhere}
"""


@pytest.fixture(params=["Loader", "WebLoader"])
def kind(request):
    if request.param == "WebLoader":
        pytest.importorskip("torch")
    return request.param


@pytest.fixture
def start(tmp_path, kind):
    @contextlib.contextmanager
    def started(method, starting="pass", loading="pass", everywhere=""):
        tars(tmp_path)
        script = SCRIPT.format(starting=starting, loading=loading, everywhere=everywhere)
        (tmp_path / "script.py").write_text(script)
        with subprocess.Popen(
            [sys.executable, "script.py", kind, method],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": str(ROOT)},
            text=True,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            **dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE),
        ) as parent:
            try:
                yield parent
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(parent.pid, signal.SIGKILL)

    return started


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def living(folder):
    pids = (path.name.removeprefix("worker-") for path in folder.glob("worker-*"))
    return [pid for pid in pids if os.path.lexists(f"/proc/{pid}/fd/2")]


METHODS = ["fork", "spawn", "forkserver"]


@pytest.mark.parametrize("method", METHODS)
def test_they_start_side_by_side(start, method):
    with start(method, "meet()") as parent:
        assert parent.communicate(timeout=60)[0] in ("43\n", "86\n")


@pytest.mark.parametrize("method", METHODS)
def test_one_that_dies_at_once_is_an_error(start, method):
    with start(method, "os._exit(3)") as parent:
        told = parent.communicate(timeout=60)[1]
    assert parent.returncode == 1 and ("exited with status 3" in told or "exited unexpectedly" in told)


@pytest.mark.parametrize("kind", ["Loader"])
@pytest.mark.parametrize("method", METHODS[1:])
def test_a_script_that_cannot_be_imported_is_explained(start, method):
    with start(method, everywhere="raise ValueError") as parent:
        told = parent.communicate(timeout=60)[1].splitlines()[-1]
    assert told.startswith("tfd.") and '__name__ == "__main__"' in told


@pytest.mark.parametrize(
    "when", [{"starting": "outlast()"}, {"loading": "arrive(); time.sleep(600)"}], ids=min
)
@pytest.mark.parametrize("method", METHODS)
def test_they_end_with_a_killed_parent(start, tmp_path, method, when):
    with start(method, **when) as parent:
        wait_until(lambda: len(living(tmp_path)) == 2)
        parent.kill()
        parent.wait()
        (tmp_path / "stopped").touch()
        wait_until(lambda: not living(tmp_path))


@pytest.mark.parametrize("method", METHODS[1:])
def test_they_end_on_ctrl_c(start, tmp_path, method):
    with start(method, "outlast()") as parent:
        wait_until(lambda: len(living(tmp_path)) == 2)
        os.killpg(parent.pid, signal.SIGINT)
        assert parent.stdout.readline() == "interrupted\n"
        wait_until(lambda: not living(tmp_path))
