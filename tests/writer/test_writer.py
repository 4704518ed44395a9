import array
import contextlib
import gc
import gzip
import os
import pickle
import random
import struct
import subprocess
import sys
import textwrap
import types
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from google.protobuf.wrappers_pb2 import StringValue

import tfd
from tests.support import ROOT, frame, unframe
from tfd.errors import InputError, SchemaError
from tfd.pb2 import Example
from tfd.writer import TFRecordWriter, tf_writer

INFLATE = {None: bytes, "gzip": gzip.decompress, "zlib": zlib.decompress}


def framed(*records):
    return b"".join(map(frame, records))


def write(path, records, **options):
    with TFRecordWriter(path, **options) as writer:
        for record in records:
            writer.write(record)
    return path.read_bytes()


def run(code, path, *flags):
    """Run `code` as a script, with `path` defined."""
    header = "import os, sys\nfrom tfd.writer import TFRecordWriter\npath = sys.argv[1]\n"
    script = path.parent.with_suffix(".py")
    script.write_text(header + textwrap.dedent(code))
    return subprocess.run(
        [sys.executable, "-W", "always::ResourceWarning", *flags, script, path],
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        input=b"",
        capture_output=True,
        timeout=60,
    )


@pytest.fixture
def path(tmp_path):
    """A destination that holds an older file, alone in its folder."""
    path = tmp_path / "out" / "data.tfrecord"
    path.parent.mkdir()
    path.write_bytes(b"old")
    return path


def content(path):
    assert os.listdir(path.parent) == [path.name]
    return path.read_bytes()


def test_known_bytes(path):
    expected = "0000000000000000 29039807 d8ea82a2  0300000000000000 b099490e 616263 6e57f121"
    assert write(path, [b"", b"abc"]) == bytes.fromhex(expected)


@pytest.mark.parametrize("compression", INFLATE)
@pytest.mark.parametrize("count", [0, 60])
def test_records_of_many_sizes(path, compression, count):
    path.unlink()
    rng = random.Random(0)
    records = [rng.randbytes(rng.randrange(2 ** rng.randrange(21))) for _ in range(count)]
    assert INFLATE[compression](write(path, records, compression=compression)) == framed(*records)


def test_bytes_likes_and_messages(path):
    grid = np.arange(6, dtype="<u2").reshape(2, 3)
    example = Example()
    example.features.feature["a"].int64_list.value.append(1)
    cases = [
        (bytearray(b"ab"), b"ab"),
        (memoryview(b"abcd")[::2], b"ac"),
        (array.array("B", [1, 2]), b"\1\2"),
        (np.bytes_(b"ab"), b"ab"),
        (grid, grid.tobytes()),
        (grid.T, grid.T.tobytes()),
        (grid[:0], b""),
        (example, example.SerializeToString()),
        (StringValue(value="x"), b"\n\1x"),
    ]
    assert write(path, [given for given, _ in cases]) == framed(*[payload for _, payload in cases])


@pytest.mark.parametrize("record", ["text", np.str_("text"), 3, None, [b"a"], np.array([b"a"], dtype=object)])
def test_wrong_type_is_refused_and_costs_nothing(path, record):
    with TFRecordWriter(path) as writer:
        with pytest.raises(TypeError, match=f"data.tfrecord.*not {type(record).__name__}"):
            writer.write(record)
        writer.write(b"a")
    assert content(path) == framed(b"a")


def test_tfd_utils_spelling(path):
    with tf_writer.TFRecordWriter(data_path=str(path)) as writer:
        writer.write(b"a")
    assert content(path) == framed(b"a")
    assert TFRecordWriter.masked_crc(b"abc") == bytes.fromhex("6e57f121")
    for arguments in ({}, {"path": path, "data_path": path}):
        with pytest.raises(TypeError, match="one file name"):
            TFRecordWriter(**arguments)


@pytest.mark.parametrize(
    ("name", "option", "compression"),
    [
        ("a.tfrecord.gz", "auto", "gzip"),
        ("a.GZ", "auto", "gzip"),
        ("a.zlib", "auto", "zlib"),
        ("a.zz", "auto", "zlib"),
        ("a.gz.tfrecord", "auto", None),
        ("a.gz", None, None),
        ("a.gz", "", None),
        ("a", "GZIP", "gzip"),
    ],
)
def test_choice_of_compression(tmp_path, name, option, compression):
    assert INFLATE[compression](write(tmp_path / name, [b"a"], compression=option)) == framed(b"a")


@pytest.mark.parametrize(
    ("name", "options"), [("a", {"compression": "lz4"}), ("a.br", {}), ("a.gz", {"compression_level": 10})]
)
def test_unknown_compression_creates_nothing(tmp_path, name, options):
    with pytest.raises(InputError, match="compression"):
        TFRecordWriter(tmp_path / name, **options)
    assert os.listdir(tmp_path) == []


def test_gzip_holds_no_name_or_time(tmp_path):
    first = write(tmp_path / "a.gz", [b"a"])
    assert first == write(tmp_path / "b.gz", [b"a"])
    assert first[3:8] == bytes(5)


def test_compression_level(tmp_path):
    stored, packed = (write(tmp_path / "a.gz", [bytes(9000)], compression_level=n) for n in (0, 9))
    assert len(packed) < 9000 < len(stored)


def test_file_appears_only_at_close(path):
    with TFRecordWriter(path, sync=True) as writer:
        writer.write(b"a")
        writer.flush()
        assert path.read_bytes() == b"old"
    assert content(path) == framed(b"a")


def test_exception_keeps_the_old_file(path):
    with pytest.raises(KeyboardInterrupt), TFRecordWriter(path) as writer:
        writer.write(bytes(1_000_000))
        raise KeyboardInterrupt
    writer.close()
    assert content(path) == b"old"


def test_closed_writer_refuses(path):
    writer = TFRecordWriter(path)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(writer)
    writer.write(b"a")
    writer.close()
    writer.close()
    assert writer.closed
    for action in (writer.flush, lambda: writer.write(b"a"), writer.flush):
        with pytest.raises(ValueError, match="data.tfrecord: the writer is closed"):
            action()
    assert content(path) == framed(b"a")


def test_missing_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="no/data'"):
        TFRecordWriter(tmp_path / "no" / "data")


@pytest.mark.parametrize("compression", INFLATE)
def test_in_place_flush_is_readable_and_survives_an_exception(path, compression):
    with pytest.raises(KeyError), TFRecordWriter(path, compression, atomic=False) as writer:
        writer.write(b"a")
        writer.flush()
        seen = content(path)
        writer.write(b"b")
        raise KeyError
    assert (zlib.decompressobj(47).decompress(seen) if compression else seen) == framed(b"a")
    assert INFLATE[compression](content(path)) == framed(b"a", b"b")


@pytest.mark.parametrize("compression", ["gzip", "zlib"])
@pytest.mark.parametrize("size", [1, 100_000])
def test_an_open_compressed_file_is_truncated_but_has_every_flushed_record(path, compression, size):
    records = [random.Random(n).randbytes(size) for n in range(3)]
    with TFRecordWriter(path, compression, atomic=False) as writer:
        for count, record in enumerate(records, 1):
            writer.write(record)
            writer.flush()
            with pytest.raises(tfd.CorruptDataError, match="truncated"):
                list(tfd.read_records(path))
            with pytest.warns(tfd.DataWarning):
                assert list(tfd.read_records(path, on_corrupt="skip")) == records[:count]
            with pytest.warns(tfd.DataWarning):
                ds = tfd.Dataset(path, on_corrupt="skip")
                assert [ds.raw(n) for n in range(len(ds))] == records[:count]


@pytest.mark.parametrize("atomic", [True, False])
def test_pipe_is_fed_not_replaced(tmp_path, atomic):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(pipe.read_bytes)
        with TFRecordWriter(pipe, atomic=atomic, sync=True) as writer:
            writer.write(b"a")
    assert received.result() == framed(b"a")
    assert pipe.is_fifo()


def test_standard_output(path):
    result = run("with TFRecordWriter('/dev/stdout') as w: w.write(b'a')", path)
    assert result.stdout == framed(b"a")


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_threads_keep_every_record_in_order(path, compression):
    def work(thread):
        for n in range(2000):
            writer.write(struct.pack("<II", thread, n) * 32)

    with TFRecordWriter(path, compression) as writer, ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    data = INFLATE[compression](content(path))
    tags = [struct.unpack_from("<II", data, at + 12) for at in range(0, len(data), 272)]
    assert data == framed(*[struct.pack("<II", *tag) * 32 for tag in tags])
    assert sorted(tags, key=lambda tag: tag[0]) == [(thread, n) for thread in range(4) for n in range(2000)]


def test_close_during_writes_keeps_each_accepted_record(path):
    def work():
        accepted = 0
        with pytest.raises(ValueError, match="closed"):
            while True:
                writer.write(bytes(100))
                accepted += 1
        return accepted

    with ThreadPoolExecutor(3) as pool, TFRecordWriter(path) as writer:
        counts = [pool.submit(work) for _ in range(3)]
    assert content(path) == framed(bytes(100)) * sum(count.result() for count in counts)


@pytest.mark.parametrize("size", [2000, 1_000_000], ids=["at close", "at write"])
def test_full_disk_never_publishes(path, size):
    code = f"""
        import pytest, resource
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        writer = TFRecordWriter(path)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        with pytest.raises(OSError, match="data.tfrecord'") as caught:
            writer.write(bytes({size}))
            writer.close()
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        with pytest.raises(OSError, match="data.tfrecord'"):
            writer.write(b"a")
        if not writer.closed:
            with pytest.raises(OSError, match="data.tfrecord'"):
                writer.close()
        writer.close()
    """
    result = run(code, path)
    assert (result.returncode, result.stderr) == (0, b"")
    assert content(path) == b"old"


def test_kill_keeps_the_old_file(path):
    result = run("w = TFRecordWriter(path); w.write(bytes(1_000_000)); os.kill(os.getpid(), 9)", path)
    assert result.returncode == -9
    assert path.read_bytes() == b"old"


def test_dropped_writer_takes_a_free_name(path, capsys):
    path.unlink()
    writer = TFRecordWriter(path)
    writer.write(b"a")
    del writer
    assert f"unclosed TFRecordWriter for {path}" in capsys.readouterr().err
    assert content(path) == framed(b"a")


def test_closed_writer_is_dropped_in_silence(path, capsys):
    write(path, [b"a"])
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("ending", ["pass", "sys.exit('bad input')", "raise KeyboardInterrupt"])
@pytest.mark.parametrize("process", ["main", "fork", "spawn"])
def test_unclosed_writers_replace_nothing(path, ending, process):
    code = f"""
        import multiprocessing
        def work():
            global lasting
            lasting, writer = TFRecordWriter(path), TFRecordWriter(path)
            lasting.write(b"a")
            writer.write(b"a")
            {ending}
        if {process == "main"}:
            work()
        elif __name__ == "__main__":
            multiprocessing.get_context({process!r}).Process(target=work).start()
    """
    stderr, kept = run(code, path, "-W", "ignore").stderr.decode(), list(path.parent.glob(".*"))
    assert path.read_bytes() == b"old"
    assert [(str(file) in stderr, file.read_bytes()) for file in kept] == [(True, framed(b"a"))] * 2


@pytest.mark.parametrize(("ending", "published"), [("pass", True), ("1 / 0", False)])
def test_unclosed_writer_takes_a_free_name_unless_the_process_crashes(path, ending, published):
    path.unlink()
    stderr = run(f"w = TFRecordWriter(path); w.write(b'a'); {ending}", path).stderr.decode()
    (file,) = path.parent.iterdir()
    assert (file == path, str(file) in stderr, file.read_bytes()) == (published, True, framed(b"a"))


@pytest.mark.parametrize("atomic", [True, False])
@pytest.mark.parametrize("action", ["writer.close()", "writer.abort()", "pass"])
def test_forked_child_leaves_the_file_alone(path, atomic, action):
    code = f"""
        writer = TFRecordWriter(path, atomic={atomic})
        writer.write(b"a")
        if os.fork() == 0:
            try:
                writer.write(b"child")
            except ValueError as error:
                print(error)
            {action}
            sys.exit()
        assert os.wait()[1] == 0
        assert os.path.getsize(path) == {3 if atomic else 0}
        writer.write(b"b")
        writer.close()
    """
    result = run(code, path)
    assert (result.returncode, result.stderr) == (0, b"")
    assert b"belongs to the parent process" in result.stdout
    assert content(path) == framed(b"a", b"b")


@pytest.mark.parametrize(("method", "record"), [("add", b"one"), ("add_example", {"n": 1})])
def test_a_signal_handlers_error_surfaces_and_does_not_repeat_the_record(tmp_path, method, record):
    with TFRecordWriter(tmp_path / "a.tfrecord") as writer:
        add = getattr(writer._frames, method)

        def interrupted(*arguments):
            add(*arguments)
            raise ValueError("time is up")

        writer._frames = types.SimpleNamespace(closed=False, **{method: interrupted})
        with pytest.raises(ValueError, match="time is up"):
            writer.write(record)
    assert len(unframe((tmp_path / "a.tfrecord").read_bytes())) == 1


@pytest.mark.parametrize("more", [{}, {"bad": None}])
def test_a_dicts_values_are_let_go_when_write_returns(tmp_path, more):
    value, buffer = bytes(range(50)), bytearray(b"abc")
    before = sys.getrefcount(value)
    with TFRecordWriter(tmp_path / "a.tfrecord") as writer:
        for _ in range(3):
            with pytest.raises(SchemaError) if more else contextlib.nullcontext():
                writer.write({"one": value, "many": [value, value], "buffer": buffer, **more})
            gc.collect()
            assert sys.getrefcount(value) == before
            buffer += b"!"  # A buffer that is still borrowed cannot grow.
