"""Tar readers in threads, across fork, pickled, and short of descriptors."""

import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

import tfd
from tests.support import run_python
from tests.support.tar import record, sample, write_tar, write_tars


@pytest.fixture(params=[(".tar", "mmap"), (".tar", "pread"), (".tar.gz", "auto")], ids="-".join)
def mode(request):
    return request.param


def test_threads(tmp_path, mode):
    _, keys = write_tars(tmp_path, 6, 10, mode[0], size=20_000)
    reader = tfd.TarRandomAccess(tmp_path, io=mode[1], file_pool_size=2)
    dataset = tfd.Dataset(tmp_path, io=mode[1])

    def work(seed):
        for count, at in enumerate(random.Random(seed).choices(range(len(keys)), k=100)):
            assert reader[keys[at]] == record(keys[at], "jpg", "cls", size=20_000)
            assert dataset[at] == sample(keys[at], "jpg", "cls", size=20_000)
            if seed == 0 and count % 10 == 0:
                reader.close()
            if seed == 1 and count % 40 == 0:
                reader.rebuild_index()

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))


def test_fork_while_another_thread_reads(tmp_path, mode):
    write_tars(tmp_path, 4, 4, mode[0], size=100_000)
    code = """
        import os, signal, sys, threading, tfd
        from concurrent.futures import ThreadPoolExecutor
        from tests.support.tar import record

        sys.setswitchinterval(1e-4)
        reader, stop = tfd.TarRandomAccess(sys.argv[1], io=sys.argv[2], file_pool_size=2), threading.Event()
        records = {key: record(key, "jpg", "cls", size=100_000) for key in reader}

        def right():
            return all(reader[key] == records[key] for key in reversed(records))

        def work():
            while not stop.is_set():
                assert right()

        assert len(records) == 16 and right()
        with ThreadPoolExecutor(1) as pool:
            busy = pool.submit(work)
            try:
                for _ in range(10):
                    if not (child := os.fork()):
                        signal.alarm(20)
                        try:
                            os._exit(not right())
                        finally:
                            os._exit(2)
                    assert right() and os.waitpid(child, 0)[1] == 0
            finally:
                stop.set()
            busy.result()
    """
    run_python(code, tmp_path, mode[1])


def test_pickles_are_small_and_keep_the_key_rule(tmp_path, mode, log):
    names = [f"{key}.seg.png" for key in range(500)]
    path = write_tar(tmp_path / f"a{mode[0]}", *names)
    reader = tfd.TarRandomAccess(path, io=mode[1], key_rule="first_dot")
    view = tfd.Dataset(path, io=mode[1], key_rule="last_dot")[7:]
    assert reader["7"] == record("7", "seg.png")
    log("scanning")
    assert pickle.loads(pickle.dumps(reader))["7"] == record("7", "seg.png")
    assert pickle.loads(pickle.dumps(view))[0] == sample("7.seg", "png")
    assert max(len(pickle.dumps(reader)), len(pickle.dumps(view))) < 1000 + 3 * len(str(path))
    assert log("scanning") == []


def test_more_archives_than_descriptors(tmp_path, mode):
    write_tars(tmp_path, 150, 1, mode[0])
    code = """
        import resource, sys, tfd
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        reader = tfd.TarRandomAccess(sys.argv[1], io=sys.argv[2])
        print(sum(reader.get_feature(key, "cls") == f"content of {key}.cls".encode() for key in reader))
    """
    assert run_python(code, tmp_path, mode[1]).stdout == "150\n"
