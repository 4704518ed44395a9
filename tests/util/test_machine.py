"""The limits of a process's cgroups, and a process without a home folder."""

import os
import pwd
import stat
import sys

import pytest

from tfd._util import machine as mounts
from tfd.cli import main

V1 = "4:memory:/job/step/task\n3:cpu,cpuacct:/job/step/task\n0::/\n"
V2 = "0::/job/step/task\n"
MOUNTS = {
    V1: "1 0 0:1 {top} {at}/m rw - cgroup cgroup rw,memory\n"
    "2 0 0:2 {top} {at}/c rw - cgroup cgroup rw,cpu,cpuacct\n",
    V2: "1 0 0:1 {top} {at}/u rw shared:4 - cgroup2 cgroup2 rw\n",
}


@pytest.fixture(autouse=True)
def forget():
    cached = [mounts.memory_bytes, mounts._cpu_quotas, mounts._private_folder]
    for function in cached:
        function.cache_clear()
    yield
    for function in cached:
        function.cache_clear()


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups are Linux's")
@pytest.mark.parametrize("groups", [V1, V2], ids=["v1", "v2"])
@pytest.mark.parametrize(
    "top, limited, unlimited",
    [
        ("/", "job/step/task", "job"),
        ("/", "job", "job/step/task"),
        ("/job", "step", ""),
        ("/job/step/task", "", "x"),
    ],
)
def test_the_limits_of_a_cgroup_and_its_ancestors(tmp_path, monkeypatch, groups, top, limited, unlimited):
    files = {"cgroup": groups, "mountinfo": MOUNTS[groups].format(top=top, at=tmp_path)}
    for folder, memory, quota in [(limited, 1 << 20, 150_000), (unlimited, None, None), ("other", 1, 1)]:
        files |= {
            f"u/{folder}/memory.max": memory or "max",
            f"u/{folder}/cpu.max": f"{quota or 'max'} 100000",
            f"m/{folder}/memory.limit_in_bytes": memory or 2**63 - 4096,
            f"c/{folder}/cpu.cfs_quota_us": quota or -1,
            f"c/{folder}/cpu.cfs_period_us": 100_000,
        }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    monkeypatch.setattr(mounts, "_PROC", str(tmp_path))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))
    assert (mounts.memory_bytes(), mounts.cpu_count()) == (1 << 20, 2)


@pytest.fixture
def homeless(tmp_path, monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME", "TFD_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("taken", [False, True])
def test_without_a_home_the_cache_is_a_private_temporary_folder(tmp_path, homeless, taken):
    usual = tmp_path / f"tfd-{os.getuid()}"
    if taken:
        usual.mkdir()
        usual.chmod(0o777)
    folder = mounts.cache_folder()
    assert (os.path.dirname(folder), folder == str(usual)) == (str(tmp_path), not taken)
    assert stat.S_IMODE(os.stat(folder).st_mode) == 0o700


def test_without_a_home_the_skill_is_not_installed(tmp_path, homeless):
    assert main(["install-skill"]) == 2
    assert not (tmp_path / "~").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="affinity is Linux's")
@pytest.mark.parametrize(
    "variables, own, share",
    [
        ({}, 96, 96),
        ({"LOCAL_WORLD_SIZE": "8"}, 96, 12),
        ({"LOCAL_WORLD_SIZE": "8"}, 12, 12),  # The launcher has bound it to its part already.
        ({"LOCAL_WORLD_SIZE": "8", "SLURM_STEP_TASKS_PER_NODE": "1(x4)"}, 96, 12),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),3"}, 96, 24),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "200"}, 96, 1),
        ({"LOCAL_WORLD_SIZE": "0"}, 96, 96),
    ],
)
def test_a_ranks_share_of_the_cpus(tmp_path, monkeypatch, variables, own, share):
    monkeypatch.setattr(mounts, "_PROC", str(tmp_path))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(96 if pid else own)))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert mounts.cpu_share() == share
