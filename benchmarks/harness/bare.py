"""The limit of the link: ranges that `http.client` fetches on threads, and that are thrown away."""

import contextlib
import http.client
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.harness.server import Endpoint
from benchmarks.harness.suite import check_same

LONG_RANGES = 1 << 20, 64  # bytes in a range, and ranges at once
RECORD_RANGES = 110_000, 256


def bytes_per_second(
    endpoint: Endpoint, paths: Sequence[Path], size: int, connections: int, seconds: float
) -> float:
    """Fetch random ranges of `size` bytes, and count those that end within `seconds`.

    All threads connect first, and then fetch for a quarter of that time before the clock starts.
    """
    files = [(endpoint.url(path).removeprefix(endpoint.address), path.stat().st_size) for path in paths]
    size = min(size, *(length for _, length in files))
    begin = end = 0.0

    def start_clock() -> None:
        nonlocal begin, end
        begin = time.perf_counter() + seconds / 4
        end = begin + seconds

    connected = threading.Barrier(connections, start_clock, timeout=60)

    def fetch(seed: int) -> list[float]:
        rng, buffer, finished = np.random.default_rng(seed), bytearray(size), [0.0]
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", endpoint.port)) as connection:
            connection.connect()
            connected.wait()
            while finished[-1] < end:
                target, length = files[rng.integers(len(files))]
                start = int(rng.integers(length - size + 1))
                connection.request("GET", target, headers={"Range": f"bytes={start}-{start + size - 1}"})
                response = connection.getresponse()
                check_same("a bare range", (206, size), (response.status, response.readinto(buffer)))
                finished.append(time.perf_counter())
        return finished

    with ThreadPoolExecutor(connections) as pool:
        times = np.concatenate(list(pool.map(fetch, range(connections))))
    return int(((begin <= times) & (times < end)).sum()) * size / seconds
