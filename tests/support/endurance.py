"""Long trials, each in its own process: `python -m tests.support.endurance TRIAL FOLDER [ARGUMENT...]`."""

import errno
import gc
import os
import random
import resource
import shutil
import signal
import sys
import threading
import time
import traceback
from collections import Counter
from pathlib import Path

import tfd
from tests import support
from tests.support import convert as convert_support
from tests.support import tar as tar_support
from tfd.cli import main


def visible(folder):
    """The files that carry a final name."""
    return {path.name for path in folder.iterdir() if not path.name.endswith((".tfd-tmp", ".lock"))}


# Jobs. `check` asserts that nothing is lost or partial, and says whether the job got to its end.


class Writer:
    """Replaces an older file."""

    def __init__(self, folder):
        self.folder, self.path = folder, folder / "d.tfrecord"
        self.records = [bytes([i]) * 4000 for i in range(200)]
        self.old, self.new = support.frame(b"old"), b"".join(map(support.frame, self.records))

    def prepare(self):
        self.path.write_bytes(self.old)

    def run(self):
        with tfd.TFRecordWriter(self.path) as writer:
            for record in self.records:
                writer.write(record)

    def check(self):
        assert visible(self.folder) == {self.path.name}
        assert self.path.read_bytes() in (self.old, self.new)
        return self.path.read_bytes() == self.new


class Converter:
    """`tfd convert --delete` of three archives."""

    def __init__(self, folder):
        self.folder = folder
        self.members = {s: {f"{s}{i}.x": bytes([i]) * 8000 for i in range(10)} for s in "abc"}
        self.tars = {stem: convert_support.tar_bytes(members) for stem, members in self.members.items()}

    def prepare(self):
        for stem, data in self.tars.items():
            (self.folder / f"{stem}.tar").write_bytes(data)

    def run(self):
        if sources := sorted(map(str, self.folder.glob("*.tar"))):
            return main(["convert", *sources, "--delete", "-w", "2"])
        return 0

    def check(self):
        names = visible(self.folder)
        assert names <= {stem + suffix for stem in self.tars for suffix in (".tar", ".tfrecord")}
        for stem, members in self.members.items():
            source, output = self.folder / f"{stem}.tar", self.folder / f"{stem}.tfrecord"
            assert source.name in names or output.name in names
            if source.name in names:
                assert source.read_bytes() == self.tars[stem]
            if output.name in names:
                expected = [{"key": name[:-2].encode(), "x": data} for name, data in members.items()]
                assert convert_support.records(output) == expected
        return not any(name.endswith(".tar") for name in names)


class Builder:
    """Indexes four shards."""

    def __init__(self, folder):
        self.folder, self.index = folder, folder / "built.index"
        paths, self.keys = support.write_shards(folder, 4, 500)
        self.shards = {path: path.read_bytes() for path in paths}

    def prepare(self):
        for path, data in self.shards.items():
            path.write_bytes(data)

    def run(self):
        tfd.TFRecordRandomAccess(list(self.shards), index_file=self.index).close()

    def check(self):
        assert visible(self.folder) <= {path.name for path in [*self.shards, self.index]}
        assert all(path.read_bytes() == data for path, data in self.shards.items())
        if not self.index.exists():
            return False
        report = tfd.verify(list(self.shards), index_file=self.index)
        assert report.ok and report.records == len(self.keys), report
        return True


JOBS = {"writer": Writer, "convert": Converter, "index": Builder}


def reset(job):
    for path in job.folder.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    job.prepare()


def forked(job, kill_after=None, file_limit=None):
    """Run a job in a fork; gives its exit status, once its workers have ended too."""
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        status = 99
        try:
            os.setpgid(0, 0)
            os.write(writing, b"!")
            if file_limit is not None:
                resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
            status = job.run() or 0
        except BaseException as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EFBIG):
                status = 1
            else:
                traceback.print_exc()
        finally:
            os._exit(status)
    os.close(writing)
    os.read(reading, 1)
    if kill_after is not None:
        time.sleep(kill_after)
        os.killpg(pid, signal.SIGKILL)
    os.read(reading, 1)  # Returns when the last process that holds the pipe is gone.
    os.close(reading)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def kills(folder, name):
    job, rng, seen = JOBS[name](folder), random.Random(0), Counter()
    reset(job)
    job.run()  # Forks then find everything imported.
    span = 0.02  # Follows the job's duration, so that kills keep landing all over it.
    while seen["killed"] < 100:
        reset(job)
        status = forked(job, kill_after=rng.uniform(0, span))
        assert status in (0, -signal.SIGKILL), status
        done = job.check()
        assert done or status
        span *= 0.8 if done else 1.07
        seen["killed"] += status != 0
        if len(os.listdir(folder)) > len(visible(folder)):
            seen["midway"] += 1
            if seen["midway"] % 4 == 1:  # What a kill leaves does not hinder the next run.
                assert not job.run() and job.check()
    assert seen["midway"] >= 5, seen


def full_disk(folder, name, limit):
    """With the limit "disk", `folder` is a small file system. Room grows until the job succeeds."""
    job, filler = JOBS[name](folder), folder / ".filler.tfd-tmp"
    reset(job)
    job.run()
    room = 0
    while True:
        reset(job)
        if limit == "disk":
            assert shutil.disk_usage(folder).total <= 4 << 20
            filler.write_bytes(bytes(shutil.disk_usage(folder).free - room))
        status = forked(job, file_limit=None if limit == "disk" else room)
        filler.unlink(missing_ok=True)
        assert status == (0 if job.check() else 1), (room, status)
        assert set(os.listdir(folder)) == visible(folder), (room, os.listdir(folder))
        if status == 0:
            break
        room += max(4096, room // 4)
    assert room > 50_000


# Leaks


def holdings():
    gc.collect()
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return Counter(
        memory=int(status["RssAnon"].split()[0]) * 1024,
        objects=sys.getallocatedblocks(),
        descriptors=len(os.listdir("/proc/self/fd")),
        mappings=len(Path("/proc/self/maps").read_text().splitlines()),
        threads=threading.active_count(),
    )


def assert_no_growth(step, warm_up, count):
    for i in range(warm_up):
        step(i)
    before = holdings()
    for i in range(count):
        step(i)
    # The allocators keep a little. One object or mapping lost in each call of one kind would be far more.
    allowed = Counter(memory=1 << 20, objects=300, mappings=8)
    assert not holdings() - before - allowed, (before, holdings())


def lookups(folder):
    paths, keys = support.write_shards(folder, 4, 250)
    tars, _ = tar_support.write_tars(folder, 4, 250)
    mapped, read = (tfd.TFRecordRandomAccess(paths, io=io) for io in ("mmap", "pread"))
    dataset, tar = tfd.Dataset(paths), tfd.TarRandomAccess(tars)
    spec = {"value": tfd.FixedLenFeature([], "bytes")}  # New ones would fill the bounded cache of parsers.

    def step(_):  # 10,000 lookups
        for position, key in enumerate(keys):
            value = mapped.get_feature(key, "value")
            assert [value] == mapped.get_feature_list(key, "value") and value == read.get_feature(
                key, "value"
            )
            assert mapped.get_raw(key) == dataset.raw(position) and key in mapped
            assert tar.get_feature(key, "jpg") and mapped.get_feature(key, "absent") is None
            assert mapped.get_raw(key + "?") is None
        assert len(mapped.get_batch(keys, spec)["value"]) == 1000

    assert_no_growth(step, 20, 1000)


def opens(folder):
    paths, keys = support.write_shards(folder, 2, 4)
    tars, _ = tar_support.write_tars(folder, 1, 4)
    packed = tar_support.store(folder / "packed.tfrecord.gz", paths[0].read_bytes())
    kinds = [
        (lambda: tfd.TFRecordRandomAccess(paths, io="mmap"), lambda r: r.get_raw(keys[0])),
        (lambda: tfd.TFRecordRandomAccess(paths, io="pread"), lambda r: r.get_raw(keys[-1])),
        (lambda: tfd.TFRecordRandomAccess(packed), lambda r: r.get_raw(keys[0])),
        (lambda: tfd.TarRandomAccess(tars), lambda r: r[keys[0]]),
        (lambda: tfd.Dataset(paths), lambda r: r.get_batch([7, 0])),
    ]

    def step(i):
        make, use = kinds[i % len(kinds)]
        with make() as reader:
            assert use(reader)

    assert_no_growth(step, 500, 10_000)


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
