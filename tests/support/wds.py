"""Small shards whose keys tell where each sample came from."""

import os
import signal
import time

from tests.support.tar import member


def write_shards(folder, count=8, each=3):
    """The brace pattern of `count` shards. Sample `s-i` has the class `s * each + i`."""
    for shard in range(count):
        members = (
            member(f"{shard}-{i}.cls", b"%d" % (shard * each + i)) + member(f"{shard}-{i}.txt", b"text")
            for i in range(each)
        )
        (folder / f"{shard}.tar").write_bytes(b"".join(members) + bytes(1024))
    return f"{folder}/{{0..{count - 1}}}.tar"


def keys(samples):
    return [sample["__key__"] for sample in samples]


def all_keys(count=8, each=3):
    return [f"{shard}-{i}" for shard in range(count) for i in range(each)]


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def raises_in_forked_child(function, error):
    """Whether `function` raises `error` in a forked child, which is killed if it hangs."""
    if (pid := os.fork()) == 0:
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            function()
        except error:
            status = 0
        finally:
            os._exit(status)
    return os.waitpid(pid, 0)[1] == 0
