"""Building large indexes: spilling, restarting, full disks, large offsets and many shards."""

import errno
import gzip
import os
import re
import signal
import subprocess
import sys
import tarfile

import pytest

import tfd
from tests import support
from tests.support import assert_holds, keyed, run_python, write_keyed, write_shards
from tests.support.tar import write_tar
from tfd._formats import format, tfrecord_format
from tfd._index import build, hashing, journal

KINDS = [".tfrecord", ".tfrecord.gz", ".tar", ".tar.gz"]

# Builds on one thread, and sends itself a signal as it starts on the shard whose name has the given text.
INTERRUPTED = """
    import logging, os, signal, sys, time, tfd
    folder, shard, number = sys.argv[1:]
    signal.signal(signal.SIGINT, signal.default_int_handler)
    def watch(record):
        if record.getMessage().startswith("scanning") and shard in record.getMessage():
            os.kill(os.getpid(), int(number))
            time.sleep(10)
    logging.getLogger("tfd").setLevel("DEBUG")
    logging.getLogger("tfd").addFilter(watch)
    tfd.Dataset(folder, max_workers=1)
"""


def write_shard(folder, number, kind, prefix="k"):
    path, keys = folder / f"s-{number}{kind}", [f"{prefix}{number}-{i}" for i in range(50)]
    plain = path.with_name(path.name.removesuffix(".gz"))
    if ".tar" in kind:
        write_tar(plain, *(f"{key}.txt" for key in keys))
    else:
        write_keyed(plain, keys)
    if plain != path:
        path.write_bytes(gzip.compress(plain.read_bytes()))
        plain.unlink()
    return str(path)


def interrupt(folder, shard, number=signal.SIGKILL):
    done = run_python(INTERRUPTED, folder, f"/s-{shard}.", int(number), check=False)
    assert done.returncode == -number, done.stderr
    assert not list(folder.glob("*index"))


def hidden(folder):
    return [path for path in folder.iterdir() if path.name.startswith(".") or path.suffix == ".lock"]


def take_index(folder, **options):
    """Builds the index, and returns its bytes. No index is left."""
    tfd.Dataset(folder, **options).close()
    (path,) = folder.glob("*index")
    data = path.read_bytes()
    path.unlink()
    assert not hidden(folder)
    return data


def spill_everything(monkeypatch):
    monkeypatch.setattr(journal, "_KEPT_BYTES", 0)
    monkeypatch.setattr(format, "_PIECE_BYTES", 1)
    monkeypatch.setattr(build, "_COPY_ROWS", 7)
    monkeypatch.setattr(hashing, "_ROWS_IN_MEMORY", 0)
    monkeypatch.setattr(hashing, "_BAND_ROWS", 50)
    monkeypatch.setattr(hashing, "_SHORTEST_RUN", 33)


@pytest.mark.parametrize("kind", KINDS)
def test_spilling_gives_the_same_index(tmp_path, monkeypatch, kind):
    for number in range(5):
        write_shard(tmp_path, number, kind)
    monkeypatch.setattr(hashing, "_PARTITION_ROWS", 16)
    in_memory = take_index(tmp_path)
    spill_everything(monkeypatch)
    assert take_index(tmp_path) == in_memory


def test_threads_that_share_one_file_give_the_same_index(tmp_path, monkeypatch):
    write_shards(tmp_path, 1, 2000)
    whole = take_index(tmp_path)
    spill_everything(monkeypatch)
    monkeypatch.setattr(tfrecord_format, "_THREAD_BYTES", 1000)
    monkeypatch.setattr("tfd._storage.window.BLOCK_BYTES", 1000)
    monkeypatch.setattr("tfd._index.scanning.cpu_count", lambda: 4)
    assert take_index(tmp_path, max_workers=4) == whole
    monkeypatch.setattr(tfrecord_format, "_MAX_KEY_TEXT", 5000)
    with pytest.raises(tfd.InputError, match="add up to more than"):
        take_index(tmp_path, max_workers=4)


@pytest.mark.filterwarnings("ignore")
def test_a_much_repeated_key(tmp_path, monkeypatch):
    others = [f"k{i}" for i in range(300)]
    records = [support.example(key="same", value=i) for i in range(5000)]
    support.write_records(tmp_path / "a.tfrecord", [*records, *map(keyed, others), keyed("same")])
    monkeypatch.setattr(hashing, "_PARTITION_ROWS", 16)
    in_memory = take_index(tmp_path)
    spill_everything(monkeypatch)
    assert take_index(tmp_path) == in_memory
    with tfd.TFRecordRandomAccess(tmp_path) as reader:
        assert_holds(reader, [*others, "same"])


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.parametrize("kind", KINDS)
def test_a_restart_scans_only_unfinished_shards(tmp_path, log, kind, number):
    paths = [write_shard(tmp_path, shard, kind) for shard in range(4)]
    whole = take_index(tmp_path)
    interrupt(tmp_path, 2, number)
    log("scanning")
    assert take_index(tmp_path) == whole
    assert sorted(log("scanning")) == paths[2:]


def test_two_interruptions_add_up(tmp_path, log):
    paths = [write_shard(tmp_path, shard, ".tfrecord") for shard in range(4)]
    interrupt(tmp_path, 1)
    interrupt(tmp_path, 3)
    resumed = take_index(tmp_path)
    assert log("scanning") == paths[3:]
    assert resumed == take_index(tmp_path)


@pytest.mark.parametrize("damage, sound", [("cut", 2), ("flip", 1)])
def test_a_torn_journal_serves_as_far_as_it_is_sound(tmp_path, log, damage, sound):
    paths = [write_shard(tmp_path, shard, ".tfrecord") for shard in range(4)]
    interrupt(tmp_path, 3)
    (path,) = tmp_path.glob(".*.journal-*")
    if damage == "cut":
        support.cut(path, 5)
    else:
        support.flip(path, path.read_bytes().index(b"k1-7"))
    resumed = take_index(tmp_path)
    assert sorted(log("scanning")) == paths[sound:]
    assert resumed == take_index(tmp_path)


def test_a_shard_changed_after_an_interruption_is_scanned_again(tmp_path, log):
    paths = [write_shard(tmp_path, shard, ".tfrecord") for shard in range(3)]
    interrupt(tmp_path, 2)
    before = os.stat(paths[0])
    write_shard(tmp_path, 0, ".tfrecord", prefix="x")
    os.utime(paths[0], ns=(before.st_atime_ns, before.st_mtime_ns))
    resumed = take_index(tmp_path)
    assert sorted(log("scanning")) == [paths[0], paths[2]]
    assert resumed == take_index(tmp_path)


@pytest.mark.parametrize("kind", KINDS)
def test_adding_a_shard_scans_only_that_shard(tmp_path, monkeypatch, log, kind):
    spill_everything(monkeypatch)
    for shard in (0, 1, 3):
        write_shard(tmp_path, shard, kind)
    tfd.Dataset(tmp_path).close()
    log("scanning")
    added = write_shard(tmp_path, 2, kind)
    with tfd.Dataset(tmp_path) as dataset:
        assert list(dataset.positions(["k1-0", "k2-0", "k3-49"])) == [50, 100, 199]
    assert log("scanning") == [added]


def test_a_terminal_shows_bytes_rate_and_time_left(tmp_path):
    write_shards(tmp_path, 3, 100)
    code = """
        import logging, os, sys, termios, fcntl, struct, time, tfd
        screen, terminal = os.openpty()
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
        os.dup2(terminal, 2)
        logging.getLogger("tfd").setLevel("DEBUG")
        logging.getLogger("tfd").addFilter(lambda record: time.sleep(0.2))
        tfd.Dataset(sys.argv[1], max_workers=1)
        os.write(2, b"end")
        shown = b""
        while not shown.endswith(b"end"):
            shown += os.read(screen, 65536)
        print(ascii(shown))
    """
    shown = run_python(code, tmp_path).stdout
    assert re.search(r"indexing: .*[\d.]+k/[\d.]+k \[\d\d:\d\d<\d\d:\d\d, [\d.]+kB/s\]", shown), shown


# Tries ever more room, and prints the stage at which each build failed.
FULL_DISK = """
    import os, resource, sys, traceback, tfd
    from tfd._index import hashing
    data, disk, limit = sys.argv[1:]
    hashing._ROWS_IN_MEMORY = 0
    index, filler = disk + "/data.index", disk + "/filler"
    for room in range(0, 1 << 20, 8192):
        if limit == "file":
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, -1))
        else:
            with open(filler, "wb") as file:
                file.write(bytes((1 << 20) - room))
        try:
            dataset = tfd.Dataset(data, index_file=index)
            break
        except OSError as error:
            assert set(os.listdir(disk)) <= {"filler"}, os.listdir(disk)
            assert index in str(error) and (not room or "Free some space" in str(error)), error
            frames = traceback.extract_tb((error.__context__ or error).__traceback__)
            print(error.errno, *{os.path.basename(frame.filename) for frame in frames})
    assert list(dataset.positions(["k001-0999"])) == [1999]
"""


def test_a_file_size_limit_leaves_nothing(tmp_path):
    write_shards(tmp_path / "data", 2, 1000)
    (tmp_path / "disk").mkdir()
    words = run_python(FULL_DISK, tmp_path / "data", tmp_path / "disk", "file").stdout.split()
    assert {str(errno.EFBIG), "journal.py", "container.py"} <= set(words)


@pytest.mark.skipif(sys.platform != "linux", reason="mounts a tmpfs")
def test_a_disk_that_fills_at_any_stage_leaves_nothing(tmp_path):
    write_shards(tmp_path / "data", 2, 1000)
    disk = tmp_path / "disk"
    disk.mkdir()
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=1m tmpfs "$0" && exec "$@"', disk]
    if subprocess.run(["env", *mounted, "true"], capture_output=True).returncode:
        pytest.skip("mounting is not allowed")
    command, env = support._python(FULL_DISK, [tmp_path / "data", disk, "disk"], None)
    done = subprocess.run([*mounted, *command], env=env, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    assert {str(errno.ENOSPC), "journal.py", "hashing.py", "container.py"} <= set(done.stdout.split())


def test_tar_offsets_past_4_gib(tmp_path, io):
    path, large, last = tmp_path / "a.tar", tarfile.TarInfo("large.bin"), tarfile.TarInfo("last.txt")
    large.size, last.size = 5 << 30, 3
    with open(path, "wb") as file:
        file.write(large.tobuf())
        file.seek(large.size, os.SEEK_CUR)
        file.write(last.tobuf() + b"end".ljust(1536, b"\0"))
    with tfd.TarRandomAccess(path, io=io) as reader:
        assert reader["last"] == {"txt": b"end"}


@pytest.mark.slow
def test_tfrecord_offsets_past_4_gib(tmp_path):
    path, size = tmp_path / "a.tfrecord", 1 << 20
    start = support.example(key="filler") + support.varint(15 << 3 | 2) + support.varint(size)
    framed = support.frame(start + bytes(size))
    with open(path, "wb") as file:
        for _ in range(4100):
            file.write(framed[: 12 + len(start)])
            file.seek(size, os.SEEK_CUR)
            file.write(framed[-4:])
        file.write(support.frame(keyed("last")))
    for io in ("mmap", "pread"):
        with tfd.Dataset(path, io=io) as dataset:
            assert list(dataset.positions(["last"])) == [4100]
            assert dataset.raw(4100) == keyed("last")
    path.unlink()


@pytest.mark.parametrize("count", [10_000, pytest.param(66_000, marks=pytest.mark.slow)])
def test_many_shards_with_few_descriptors(tmp_path, count):
    for shard in range(count):
        with open(f"{tmp_path}/{shard:05d}.tfrecord", "wb") as file:
            file.write(support.frame(keyed(str(shard))))
    code = """
        import resource, sys, tfd
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        keys = [str(shard) for shard in range(int(sys.argv[2]))]
        values = [f"value of {key}".encode() for key in keys]
        for io in ("mmap", "pread"):
            with tfd.TFRecordRandomAccess(sys.argv[1], io=io, check_fresh=False) as reader:
                assert [reader.get_feature(key, "value") for key in keys] == values
                batch = reader.get_batch(keys, {"value": tfd.FixedLenFeature((), bytes)})
                assert list(batch["value"]) == values
    """
    run_python(code, tmp_path, count)


@pytest.mark.parametrize("reader", [tfd.Dataset, tfd.TFRecordRandomAccess])
def test_an_unchecked_open_touches_no_shard(tmp_path, monkeypatch, reader):
    paths, keys = write_shards(tmp_path, 40)
    reader(tmp_path).close()
    for path in paths:
        os.truncate(path, 0)
    touched = []

    def spy(function):
        return lambda path, *args, **options: touched.append(str(path)) or function(path, *args, **options)

    for name in ("stat", "lstat", "open"):
        monkeypatch.setattr(os, name, spy(getattr(os, name)))
    with reader(tmp_path, check_fresh=False) as opened:
        assert len(opened) == len(keys)
    assert not set(touched) & set(map(str, paths))
    with pytest.raises(tfd.CorruptDataError, match="is empty"):
        reader(tmp_path)
    assert set(touched) >= set(map(str, paths))


def test_an_unchecked_open_touches_no_listed_shard(tmp_path):
    paths, keys = write_shards(tmp_path, 40)
    tfd.Dataset(paths).close()
    for path in paths:
        path.unlink()
    with tfd.Dataset(paths, check_fresh=False) as opened:
        assert len(opened) == len(keys)


def test_a_shard_added_after_an_interruption_costs_no_finished_work(tmp_path, log):
    paths = [write_shard(tmp_path, number, ".tfrecord") for number in range(4)]
    interrupt(tmp_path, 3)
    paths.append(write_shard(tmp_path, 4, ".tfrecord"))
    assert len(tfd.Dataset(tmp_path)) == 250
    assert sorted(log("scanning")) == paths[3:]
    assert not [path for path in hidden(tmp_path) if "journal" in path.name]


def test_a_build_outlives_the_removal_of_its_journal(tmp_path, monkeypatch):
    for number in range(3):
        write_shard(tmp_path, number, ".tfrecord")
    expected, write = take_index(tmp_path), build._write

    def remove_then_write(*arguments):
        (path,) = tmp_path.glob(".*.journal-*")
        path.unlink()
        write(*arguments)

    spill_everything(monkeypatch)
    monkeypatch.setattr(build, "_write", remove_then_write)
    assert take_index(tmp_path) == expected
