"""Running Ray where it cannot reach a network. Left alone, it probes for its address and for a cloud."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from benchmarks import ROOT

_WITH_LOOPBACK = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def namespace() -> list[str]:
    """The words that put a command in a network namespace with only loopback; none if that is not allowed."""
    for flags in ("-n", "-rn"):
        words = ["unshare", flags, *_WITH_LOOPBACK]
        with contextlib.suppress(FileNotFoundError):
            if subprocess.run([*words, "true"], capture_output=True).returncode == 0:
                return words
    return []


def run_python(*arguments: str, timeout: float, env: Mapping[str, str] | None = None) -> str:
    """The output of Python run in that namespace. It fails if it leaves a process behind, which is killed."""
    # Ray's sockets go in this folder, so its path must be short.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{deaf.getsockname()[1]}"  # Refuses what Ray asks a cloud's metadata.
        settings = {
            **{name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"},
            **dict.fromkeys(["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"], proxy),
            **dict.fromkeys(["no_proxy", "NO_PROXY"], "127.0.0.1,localhost"),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system: take 127.0.0.1, and do not probe.
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_TMPDIR": folder,
            **(env or {}),
        }
        command = [*namespace(), sys.executable, *arguments]
        with open(os.path.join(folder, "output"), "w+", errors="replace") as output:
            child = subprocess.Popen(
                command, cwd=ROOT, env=settings, stdout=output, stderr=output, start_new_session=True
            )
            # The child's session gets none of our signals, so a kill must let us tidy up.
            main = threading.current_thread() is threading.main_thread()
            before = signal.signal(signal.SIGTERM, partial(_end_with, child.pid)) if main else None
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(timeout)
            finally:
                status, left = child.poll(), _end_session(child.pid)
                child.wait()
                if before is not None:
                    signal.signal(signal.SIGTERM, before)
            output.seek(0)
            text = output.read()
    if status != 0 or left:
        raise RuntimeError(f"exit status {status}, processes left behind: {left}\n{text}")
    return text


def _members(session: int) -> Iterator[int]:
    listing = subprocess.run(["ps", "-A", "-o", "pid=,stat="], capture_output=True, text=True, check=True)
    for pid, state in map(str.split, listing.stdout.splitlines()):
        with contextlib.suppress(OSError):
            if not state.startswith("Z") and os.getsid(int(pid)) == session:
                yield int(pid)


def _end_with(session: int, number: int, frame: object) -> None:
    _end_session(session, patience=0)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def _end_session(session: int, patience: float = 5) -> list[int]:
    deadline = time.monotonic() + patience
    while (left := list(_members(session))) and time.monotonic() < deadline:
        time.sleep(0.1)
    for pid in left:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    return left


@contextlib.contextmanager
def local_ray(cpus: int | None = None) -> Iterator[Any]:
    """A new Ray instance on 127.0.0.1, for code that `run_python` runs. Gives what `ray.init` does."""
    import ray.data

    try:
        started = ray.init(
            "local",
            num_cpus=cpus,
            include_dashboard=False,
            object_store_memory=1 << 30,
            _node_ip_address="127.0.0.1",
        )
        ray.data.DataContext.get_current().enable_progress_bars = False
        ray.data.DataContext.get_current().execution_options.preserve_order = True
        yield started
    finally:
        ray.shutdown()
