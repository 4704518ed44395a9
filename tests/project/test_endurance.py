"""Kills, full disks and long use. The trials are in endurance.py."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT
from tests.support.endurance import JOBS

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")]


def trial(*arguments, under=()):
    command = [*under, sys.executable, "-m", "tests.support.endurance", *arguments]
    env = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize("job", JOBS)
def test_a_hundred_kills_lose_nothing_and_publish_nothing_partial(tmp_path, job):
    trial("kills", tmp_path, job)


@pytest.mark.parametrize("job", JOBS)
def test_a_file_size_limit_loses_nothing_and_leaves_nothing(tmp_path, job):
    trial("full_disk", tmp_path, job, "file")


@pytest.mark.parametrize("job", JOBS)
def test_a_full_disk_loses_nothing_and_leaves_nothing(tmp_path, job):
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=2m tmpfs "$0" && exec "$@"', tmp_path]
    if subprocess.run(["env", *mounted, "true"], capture_output=True).returncode:
        pytest.skip("mounting is not allowed")
    trial("full_disk", tmp_path, job, "disk", under=mounted)


def test_ten_million_lookups_leak_nothing(tmp_path):
    trial("lookups", tmp_path)


def test_ten_thousand_opens_leak_nothing(tmp_path):
    trial("opens", tmp_path)
