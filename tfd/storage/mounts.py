"""What kind of storage a path is on, and how much memory there is to cache it in."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import subprocess
import sys

_LOCAL = frozenset(
    "apfs bcachefs btrfs erofs exfat ext2 ext3 ext4 f2fs hfs jfs ntfs3 overlay ramfs rootfs squashfs "  # noqa: SIM905
    "tmpfs vfat xfs zfs".split()
)


def _mounts() -> list[tuple[str, str]]:
    """(mount point, file system type), in the order of mounting."""
    if sys.platform == "darwin":
        listing = subprocess.run(["/sbin/mount"], capture_output=True, check=False).stdout
        return re.findall(r" on (.*) \((\w+)", os.fsdecode(listing))
    with open("/proc/self/mounts", "rb") as table:
        rows = [line.split() for line in table]
    return [
        (os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda m: bytes([int(m[1], 8)]), row[1])), row[2].decode())
        for row in rows
    ]


_local_devices: dict[int, bool] = {}


def is_local_disk(path: str) -> bool:
    """False for network and FUSE mounts, and whenever it cannot be told."""
    try:
        device = os.stat(path).st_dev
        if device not in _local_devices:
            real = os.path.realpath(path) + "/"
            above = [mount for mount in reversed(_mounts()) if real.startswith(mount[0].rstrip("/") + "/")]
            _local_devices[device] = bool(above) and max(above, key=lambda mount: len(mount[0]))[1] in _LOCAL
    except OSError:
        return False
    return _local_devices[device]


@functools.cache
def memory_bytes() -> int:
    """The machine's memory, or the container's limit if that is less."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError), open(limit) as file:
            total = min(total, int(file.read()))
    return total


def cpu_count() -> int:
    """The CPUs that this process may run on."""
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def cache_folder() -> str:
    if chosen := os.environ.get("TFD_CACHE_DIR"):
        return os.path.abspath(os.path.expanduser(chosen))
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(usual), "tfd")
