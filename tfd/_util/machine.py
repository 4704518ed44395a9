"""What the machine offers: memory, CPUs, a cache folder, and the kind of disk that a path is on."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
import stat
import subprocess
import sys
import tempfile

_LOCAL = frozenset(
    "apfs bcachefs btrfs erofs exfat ext2 ext3 ext4 f2fs hfs jfs ntfs3 overlay ramfs rootfs squashfs "  # noqa: SIM905
    "tmpfs vfat xfs zfs".split()
)

_PROC = "/proc/self"
_LOCAL_WORLD_SIZES = (
    "LOCAL_WORLD_SIZE",
    "LOCAL_SIZE",
    "HOROVOD_LOCAL_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
)


def _unescaped(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda m: bytes([int(m[1], 8)]), field))


def _mounts() -> list[tuple[str, str]]:
    """List each mount point and its file system type, in the order of mounting."""
    if sys.platform == "darwin":
        listing = subprocess.run(["/sbin/mount"], capture_output=True, check=False).stdout
        return re.findall(r" on (.*) \((\w+)", os.fsdecode(listing))
    with open("/proc/self/mounts", "rb") as table:
        rows = [line.split() for line in table]
    return [(_unescaped(row[1]), row[2].decode()) for row in rows]


@functools.cache
def _local_devices() -> dict[int, bool]:
    return {}


def is_local_disk(path: str) -> bool:
    """Return whether `path` is known to be on a local disk, and so not on a network or FUSE mount."""
    try:
        device, known = os.stat(path).st_dev, _local_devices()
        if device not in known:
            real = os.path.realpath(path) + "/"
            above = [mount for mount in reversed(_mounts()) if real.startswith(mount[0].rstrip("/") + "/")]
            known[device] = bool(above) and max(above, key=lambda mount: len(mount[0]))[1] in _LOCAL
    except OSError:
        return False
    return known[device]


def _cgroups(controller: str) -> list[str]:
    """List the folders of this process's cgroup and its visible ancestors, under cgroup v1 and v2."""
    folders = []
    with (
        contextlib.suppress(OSError),
        open(f"{_PROC}/cgroup", "rb") as groups,
        open(f"{_PROC}/mountinfo", "rb") as table,
    ):
        rows = [os.fsdecode(line).rstrip("\n").split(":", 2) for line in groups]
        own = {name: path for _, names, path in rows for name in names.split(",")}  # v2's name is "".
        for row in (line.split() for line in table if b" - cgroup" in line):
            name = "" if b"cgroup2" in row else controller
            if name not in own or (name and name.encode() not in row[-1].split(b",")):
                continue
            # A container's mount starts part of the way down the hierarchy.
            top, mount, path = _unescaped(row[3]).rstrip("/") + "/", _unescaped(row[4]), own[name] + "/"
            steps = path[len(top) :].split("/") if path.startswith(top) else [""]
            folders += [os.path.join(mount, *steps[:depth]) for depth in range(len(steps))]
    return folders


def _numbers(folder: str, name: str) -> list[int]:
    """Read the numbers in a cgroup's file. There are none if it is absent or sets no limit."""
    with contextlib.suppress(OSError, ValueError), open(os.path.join(folder, name), "rb") as file:
        return [number for number in map(int, file.read().split()) if number > 0]
    return []


@functools.cache
def memory_bytes() -> int:
    """Return the machine's memory, or the lowest limit of this process's cgroups if that is less."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for folder in _cgroups("memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limits += _numbers(folder, name)
    return min(limits)


@functools.cache
def _cpu_quotas() -> list[int]:
    pairs = [
        _numbers(folder, "cpu.max")
        or _numbers(folder, "cpu.cfs_quota_us") + _numbers(folder, "cpu.cfs_period_us")
        for folder in _cgroups("cpu")
    ]
    return [math.ceil(pair[0] / pair[1]) for pair in pairs if len(pair) == 2]


def cpu_count() -> int:
    """Count the CPUs that this process may keep busy, given its affinity and its cgroups' quotas."""
    if sys.platform == "linux":
        return min([len(os.sched_getaffinity(0)), *_cpu_quotas()])
    return os.cpu_count() or 1


def local_world_size() -> int:
    """Count the job's ranks on this host, if the launcher says."""
    for name in _LOCAL_WORLD_SIZES:
        if found := re.match(r"[1-9][0-9]*", os.environ.get(name, "")):  # Slurm writes "8(x2),4".
            return int(found[0])
    return 1


def cpu_share() -> int:
    """Count this rank's part of the CPUs."""
    host = cpu_count()
    if sys.platform == "linux":  # A rank that is bound to its own CPUs must not divide those again.
        with contextlib.suppress(OSError):
            host = min([len(os.sched_getaffinity(0) | os.sched_getaffinity(os.getppid())), *_cpu_quotas()])
    return min(cpu_count(), math.ceil(host / local_world_size()))


@functools.cache
def _private_folder() -> str:
    """Make a temporary folder for this user alone. Its name is fixed if possible, so that runs share it."""
    path = os.path.join(os.path.abspath(os.environ.get("TMPDIR") or "/tmp"), f"tfd-{os.getuid()}")
    with contextlib.suppress(OSError):  # Most opens need no cache. One that does reports the failure.
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, 0o700)
        found = os.lstat(path)
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
            return tempfile.mkdtemp(prefix="tfd-")
    return path


def cache_folder() -> str:
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    chosen = os.environ.get("TFD_CACHE_DIR") or f"{os.environ.get('XDG_CACHE_HOME') or usual}/tfd"
    folder = os.path.expanduser(chosen)
    return _private_folder() if folder.startswith("~") else os.path.abspath(folder)


def nameless_file() -> int:
    """Return the descriptor of a file that processes can share and no kill can leave behind."""
    if hasattr(os, "memfd_create"):  # macOS and conda's Python lack it.
        return os.memfd_create("tfd")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
