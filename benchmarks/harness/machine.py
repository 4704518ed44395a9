"""The hardware and the versions that results are published with."""

import os
import platform
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

import tfd
from tfd._util.machine import cpu_count


def describe() -> str:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    system = f"{platform.system()} {platform.release().split('-')[0]} on {platform.machine()}"
    return f"{_cpu_model()}, {cpu_count()} CPUs, {memory / 2**30:.0f} GiB of memory, {system}"


def versions(packages: Iterable[str]) -> dict[str, str]:
    """Python, tfd, and those of `packages` that are installed."""
    found = {"Python": platform.python_version(), "tfd": tfd.__version__}
    for package in packages:
        for distribution in metadata.distributions(name=package):
            found.setdefault(package, distribution.version)
    return found


def _cpu_model() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or "unknown CPU"
