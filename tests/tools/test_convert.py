"""Conversion gives whole samples, and never loses a file."""

import gzip
import os
import pickle
import random
import sys
import tarfile
import tracemalloc
from unittest import mock

import pytest
import tqdm

import tfd
from tests import support
from tests.support.convert import PACKERS, Link, records, tar_bytes, write_tar
from tfd import tar_converter
from tfd._storage.local import local
from tfd._tools.convert import archive, batch
from tfd._tools.convert.archive import Job, convert_archive
from tfd._tools.convert.batch import worker_count

MEMBERS = {"d": None, "./d/a.jpg": b"A", "./d/a.json": b"{}", "b.jpg": b""}
RECORDS = [{"key": b"d/a", "jpg": b"A", "json": b"{}"}, {"key": b"b", "jpg": b""}]


@pytest.fixture
def source(tmp_path):
    return write_tar(tmp_path / "s.tar", MEMBERS)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "s.tfrecord"


@pytest.fixture
def marks(source, monkeypatch):
    """Lets a mark vouch for an archive that has only just been written."""
    try:
        os.setxattr(source, "user.test", b"")
    except (AttributeError, OSError):
        pytest.skip("no extended attributes here")
    monkeypatch.setattr(archive, "_TIME_RESOLUTION_NS", -(10**9))


@pytest.mark.parametrize("mishap", ["touched", "interrupted"])
def test_only_copy_stays_marked(source, output, marks, monkeypatch, mishap):
    def remove_and_stop(path):
        os.unlink(path)
        raise KeyboardInterrupt

    if mishap == "touched":
        tfd.convert(source, delete=True)
        os.utime(output, (1, 1))
    else:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(os, "remove", remove_and_stop)
            tfd.convert(source, delete=True)
    with pytest.raises(tfd.InputError, match="only copy"):
        tfd.convert(write_tar(source, {"other.jpg": b"B"}))
    assert records(output) == RECORDS


@pytest.mark.parametrize("suffix", PACKERS)
def test_one_record_for_each_sample(tmp_path, output, suffix):
    (result,) = tfd.convert(write_tar(tmp_path / f"s.{suffix}", MEMBERS))
    assert (result.output, result.records, result.skipped, result.losses) == (str(output), 2, False, ())
    assert records(output) == RECORDS
    assert sorted(os.listdir(tmp_path)) == [f"s.{suffix}", "s.tfrecord"]
    assert tfd.TFRecordRandomAccess(output).get_feature("d/a", "json") == b"{}"


def test_output_bytes_are_fixed(source, output):
    tfd.convert(source)
    assert output.read_bytes() == b"".join(support.frame(support.example(record)) for record in RECORDS)


@pytest.mark.parametrize(
    "name, stem",
    [
        ("a.tgz", "a"),
        ("a.b.TAR.zst", "a.b"),
        ("a.tar-01-of-02", "a-01-of-02"),
        ("a.001", "a.001"),
        ("a", "a"),
    ],
)
def test_output_name(name, stem):
    assert batch.output_name(local(f"x/{name}")) == f"{stem}.tfrecord"


def test_key_rules(tmp_path, output):
    source = write_tar(tmp_path / "s.tar", {"a.jpg": b"1", "a.seg.png": b"2"})
    with pytest.warns(tfd.DataWarning, match="first_dot"):
        tfd.convert(source)
    assert records(output) == [{"key": b"a", "jpg": b"1"}, {"key": b"a.seg", "png": b"2"}]
    with pytest.warns(tfd.DataWarning, match="replaced"):
        tfd.convert(source, key_rule="first_dot")
    assert records(output) == [{"key": b"a", "jpg": b"1", "seg.png": b"2"}]
    with pytest.raises(tfd.InputError, match="key_rule"):
        tfd.convert(source, key_rule="middle")


@pytest.mark.parametrize("suffix", ["tar", "tar.gz"])
@pytest.mark.parametrize("seed", range(8))
def test_members_in_any_order_with_links(tmp_path, output, suffix, seed):
    rng = random.Random(seed)
    names = [f"{key}.{field}" for key in range(40) for field in "abc" if rng.random() < 0.8]
    if seed:
        rng.shuffle(names)
    members, content, wanted = {}, {}, {}
    for name in names:
        if content and rng.random() < 0.2:
            target = rng.choice(list(content))
            members[name] = Link(target, rng.choice([tarfile.LNKTYPE, tarfile.SYMTYPE]))
            value = content[target]
        else:
            value = members[name] = content[name] = rng.randbytes(
                rng.choice([0, 127, 128, 512, 16384, 99_000])
            )
        key, field = name.split(".")
        wanted.setdefault(key, {"key": key.encode()})[field] = value
    tfd.convert(write_tar(tmp_path / f"s.{suffix}", members), delete=True)
    assert records(output) == list(wanted.values())
    assert os.listdir(tmp_path) == ["s.tfrecord"]


@pytest.mark.parametrize("pack", [bytes, lambda data: gzip.compress(data, 1)], ids=["plain", "gzip"])
def test_memory_is_bounded_when_no_sample_is_adjacent(tmp_path, pack):
    members = {f"{key}.{field}": bytes(100_000) for field in "ab" for key in range(300)}
    (tmp_path / "s.tar").write_bytes(pack(tar_bytes(members)))
    tracemalloc.start()
    try:
        (result,) = tfd.convert(tmp_path / "s.tar")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.records == 300
    assert peak < 15e6


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
def test_joined_archives_give_every_sample(tmp_path, output, pack):
    parts = [{"0.jpg": b"1"}, {}, {"0.jpg": b"2", "1.jpg": b"3"}]
    (tmp_path / "s.tar").write_bytes(b"".join(pack(tar_bytes(part)) for part in parts))
    tfd.convert(tmp_path / "s.tar")
    assert [(record["key"], record["jpg"]) for record in records(output)] == [
        (b"0", b"1"),
        (b"0", b"2"),
        (b"1", b"3"),
    ]


@pytest.mark.parametrize("data", [b"", gzip.compress(b""), tar_bytes({})], ids=["plain", "gzip", "ended"])
def test_an_empty_archive_gives_an_empty_output(source, output, data):
    source.write_bytes(data)
    assert tfd.convert(source)[0].records == 0 and output.read_bytes() == b""


def test_a_bad_header_gives_no_output(source, output):
    support.flip(source, 1536)
    with pytest.raises(tfd.CorruptDataError, match="header"):
        tfd.convert(source, delete=True)
    assert source.exists() and not output.exists()


def test_one_hint_of_the_key_rule_for_many_archives(tmp_path):
    for name in "ab":
        write_tar(tmp_path / f"{name}.tar", {"a.jpg": b"1", "a.seg.png": b"2"})
    with pytest.warns(tfd.DataWarning, match="first_dot") as caught:
        tfd.convert(tmp_path, workers=1)
    assert len(caught) == 1


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("suffix", ["tar", "tar.gz"])
def test_progress_moves_within_an_archive_on_a_terminal(tmp_path, monkeypatch, suffix, workers):
    members = {f"{key}.bin": random.Random(key).randbytes(100_000) for key in range(40)}
    sizes = [write_tar(tmp_path / f"{name}.{suffix}", members).stat().st_size for name in "ab"]
    bar = mock.Mock()
    monkeypatch.setattr(tqdm, "tqdm", bar)
    tfd.convert(tmp_path, tmp_path / "quiet", workers=workers)
    assert not bar.called
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    tfd.convert(tmp_path, workers=workers)
    steps = [call.args[0] for call in bar.return_value.update.call_args_list]
    assert bar.call_args.kwargs["total"] == sum(steps) == sum(sizes)
    assert min(steps) >= 0 and max(steps) < sizes[0] / 2
    assert bar.return_value.close.called


def test_key_that_is_not_utf8(tmp_path, output):
    tfd.convert(write_tar(tmp_path / "s.tar", {"caf\udce9.é": b"1"}), delete=True)
    assert records(output) == [{"key": b"caf\xe9", "é": b"1"}]


@pytest.mark.parametrize(
    "name, content",
    [("LICENSE", b"x"), ("._a.jpg", b"x"), ("c.jpg", Link("/etc/x", tarfile.SYMTYPE)), ("c.\udce9", b"x")],
    ids=["no extension", "macOS", "dangling", "not UTF-8"],
)
def test_delete_keeps_an_archive_with_a_file_left_out(tmp_path, output, name, content):
    source = write_tar(tmp_path / "s.tar", {"a.jpg": b"A", "b.jpg": Link("a.jpg"), name: content})
    for skipped in (False, True):
        with pytest.warns(tfd.DataWarning, match=f"is kept.*{name} was left out"):
            (result,) = tfd.convert(source, delete=True)
        assert source.exists() and not result.deleted and result.skipped == skipped
        assert records(output) == [{"key": b"a", "jpg": b"A"}, {"key": b"b", "jpg": b"A"}]


def test_delete_keeps_an_archive_with_two_versions_of_a_file(tmp_path, output):
    source = write_tar(tmp_path / "s.tar", [("a.jpg", b"old"), ("a.jpg", b"new")])
    with pytest.warns(tfd.DataWarning, match="is kept"):
        tfd.convert(source, delete=True)
    assert source.exists() and records(output) == [{"key": b"a", "jpg": b"new"}]


def test_delete_keeps_an_archive_cut_between_members(source):
    source.write_bytes(source.read_bytes()[:1536])
    with pytest.warns(tfd.DataWarning, match="is kept.*truncated"):
        tfd.convert(source, delete=True)
    assert source.exists()


@pytest.mark.parametrize("finished", [False, True])
def test_delete_syncs_first(source, output, monkeypatch, finished):
    if finished:
        tfd.convert(source)
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, source.exists())))
    (result,) = tfd.convert(source, delete=True)
    assert result.skipped == finished and result.deleted and not source.exists()
    assert {(output.stat().st_ino, True), (output.parent.stat().st_ino, True)} <= set(synced)


def test_delete_notices_a_wrong_output(source, monkeypatch):
    monkeypatch.setattr(
        "tfd.writer._records.encode_example", lambda features: support.example(key=features["key"])
    )
    with pytest.raises(tfd.Error, match="does not read back"):
        tfd.convert(source, delete=True)
    assert source.exists()


def test_finished_output_is_left_alone(source, output):
    tfd.convert(source)
    before = output.stat()
    os.utime(source)
    (result,) = tfd.convert(source)
    assert result.skipped and result.records == 2
    assert (output.stat().st_ino, output.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


SPOILERS = {
    "empty": lambda data: b"",
    "foreign": lambda data: b"<html>not found</html>",
    "cut": lambda data: data[:-3],
    "short": lambda data: support.frame(support.unframe(data)[0]),
    "long": lambda data: data + data,
    "damaged": lambda data: data.replace(b"{}", b"[]"),
    "stale": lambda data: b"".join(support.frame(p.replace(b"{}", b"[]")) for p in support.unframe(data)),
}


@pytest.mark.parametrize("delete", [False, True])
@pytest.mark.parametrize("spoil", SPOILERS.values(), ids=SPOILERS)
def test_other_file_of_that_name_is_not_trusted(source, output, spoil, delete):
    tfd.convert(source)
    output.write_bytes(spoil(output.read_bytes()))
    with pytest.warns(tfd.DataWarning, match="replaced"):
        (result,) = tfd.convert(source, delete=delete)
    assert not result.skipped and records(output) == RECORDS and source.exists() != delete


def test_mark_spares_the_reading_but_not_under_delete(source, output, marks):
    tfd.convert(source)
    before = output.stat()
    support.flip(output, 20)
    os.utime(output, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert tfd.convert(source)[0].skipped
    with pytest.warns(tfd.DataWarning, match="replaced"):
        tfd.convert(source, delete=True)
    assert records(output) == RECORDS


@pytest.mark.filterwarnings("ignore:.*was replaced")
def test_mark_lapses_when_anything_changes(source, output, marks):
    tfd.convert(source)
    output.write_bytes(b"")
    assert not tfd.convert(source)[0].skipped
    write_tar(source, {"c.d.jpg": b"C"})
    os.utime(source, (0, 0))
    assert not tfd.convert(source)[0].skipped
    tfd.convert(source, key_rule="first_dot")
    assert records(output) == [{"key": b"c", "d.jpg": b"C"}]


def test_only_copy_is_not_replaced(source, output, marks):
    tfd.convert(source, delete=True)
    write_tar(source, {"other.jpg": b"O"})
    with pytest.raises(tfd.InputError, match="only copy"):
        tfd.convert(source, delete=True)
    assert source.exists() and records(output) == RECORDS


@pytest.mark.parametrize("change_at, published", [(1, False), (2, True)], ids=["writing", "comparing"])
def test_source_that_changes_meanwhile(tmp_path, output, change_at, published):
    source, calls = write_tar(tmp_path / "s.tar", {"a.jpg": b"A"}), []

    def progress(size):
        calls.append(size)
        if size and len(calls) - calls.count(0) == change_at:
            with source.open("ab") as file:
                file.write(tar_bytes({"late.jpg": b"L"}))

    with pytest.raises(tfd.Error, match="changed while"):
        convert_archive(Job(local(source), local(output), delete=True), progress)
    assert source.exists() and output.exists() == published


@pytest.mark.parametrize("workers", [1, 3])
def test_carries_on_past_bad_archives(tmp_path, workers):
    (tmp_path / "a.tar").write_bytes(tar_bytes({"0.jpg": b"0", "1.jpg": bytes(5000)})[:3000])
    (tmp_path / "a.tfrecord").write_bytes(b"older")
    write_tar(tmp_path / "b.tar", {"0.jpg": b"0", "0.key": b"k"})
    write_tar(tmp_path / "c.tar", MEMBERS)
    with (
        pytest.warns(tfd.DataWarning, match="0.key has the extension 'key'"),
        pytest.raises(tfd.CorruptDataError),
    ):
        tfd.convert(tmp_path, delete=True, workers=workers)
    assert sorted(os.listdir(tmp_path)) == ["a.tar", "a.tfrecord", "b.tar", "c.tfrecord"]
    assert (tmp_path / "a.tfrecord").read_bytes() == b"older"


def test_sample_too_large_for_an_example(tmp_path):
    info = tarfile.TarInfo("a.bin")
    info.size = 2**31
    with (tmp_path / "s.tar").open("wb") as file:
        file.write(info.tobuf())
        file.truncate(2**31 + 2048)
    with pytest.raises(tfd.SchemaError, match="2 GiB"):
        tfd.convert(tmp_path / "s.tar")


@pytest.mark.parametrize("other", ["x/s.tar", "s.tar.gz"])
def test_same_output_name_is_refused_at_once(tmp_path, source, other):
    with pytest.raises(tfd.InputError, match="same output"):
        tfd.convert([source, write_tar(tmp_path / other, MEMBERS)], tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_output_never_replaces_its_source(source, output):
    output.symlink_to(source)
    with pytest.raises(tfd.InputError, match="replace"):
        tfd.convert(source)
    with pytest.raises(tfd.InputError, match="replace"):
        tar_converter.convert_tar_to_tfrecord(source, source)
    assert source.read_bytes() == tar_bytes(MEMBERS)


def test_unit_of_work_pickles(source, output):
    function, job = pickle.loads(pickle.dumps((convert_archive, Job(local(source), local(output)))))
    assert pickle.loads(pickle.dumps(function(job))).records == 2


@pytest.mark.filterwarnings("ignore::tfd.DataWarning")
def test_archives_of_other_producers(samples, tmp_path):
    for path in sorted((samples / "tar").iterdir()):
        reader = tfd.TarRandomAccess(path, index_file=tmp_path / f"{path.name}.tar_index")
        (result,) = tfd.convert(path, tmp_path)
        found = records(tmp_path / result.output)
        by_key = {record.pop("key").decode(errors="surrogateescape"): record for record in found}
        assert by_key == {key: reader[key] for key in reader}, path.name


def test_tfd_utils_functions(tmp_path, source, output, capsys, monkeypatch):
    assert tar_converter.convert_tar_to_tfrecord(str(source), str(tmp_path / "x.tfrecord")) == 2
    monkeypatch.chdir(tmp_path)
    assert tar_converter.resolve_input_paths(str(tmp_path)) == [str(source)]
    assert tar_converter.resolve_input_paths("*.tar") == ["s.tar"]
    assert tar_converter.resolve_input_paths("nothing") == []

    tar_converter.convert_tars(["s.tar", "gone.tar"], None, True, workers=1)
    lines = capsys.readouterr().out.splitlines()
    assert lines[:3] == [f"Converting s.tar -> {output} ...", "  Wrote 2 records.", f"  Deleted {source}"]
    assert lines[4].startswith("  ERROR: ")
    assert lines[5:] == ["", "Done: 1/2 converted.", "1 file(s) failed:", f"  {tmp_path / 'gone.tar'}"]


@pytest.mark.skipif(sys.platform != "linux", reason="workers are threads here")
def test_killed_worker_fails_only_its_archive(tmp_path):
    for name in "abcd":
        write_tar(tmp_path / f"{name}.tar", {f"{name}.jpg": b"1"})
    code = """
import os, sys
from tfd.cli import main
from tfd._storage.local import LocalStore
put = LocalStore.put
LocalStore.put = lambda *args: os._exit(9) if args[2].name == "a.tfrecord" else put(*args)
sys.exit(main(["convert", sys.argv[1], "-d", "-w", "2"]))
"""
    done = support.run_python(code, tmp_path, check=False)
    assert done.returncode == 1 and "a.tar was killed" in done.stderr
    left = sorted(name for name in os.listdir(tmp_path) if not name.startswith("."))
    assert left == ["a.tar", "b.tfrecord", "c.tfrecord", "d.tfrecord"]


STOPPED = """
import os, signal, sys, time, tfd
from tfd._formats.tar.archive import Archive
samples, parent = Archive.samples, os.getpid()
def slowly(archive, scratch):
    if archive.path.endswith("b.tar"):
        os.kill(parent, getattr(signal, sys.argv[2]))
    for _ in range(1000):
        archive._progress(0)
        time.sleep(0.01)
    yield from samples(archive, scratch)
Archive.samples = slowly
signal.signal(signal.SIGINT, signal.default_int_handler)
tfd.convert(sys.argv[1], delete=True, workers=2)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="workers are threads here")
@pytest.mark.parametrize("signal", ["SIGINT", "SIGKILL"])
def test_workers_stop_with_their_parent_and_leave_no_file(tmp_path, signal):
    for name in "ab":
        write_tar(tmp_path / f"{name}.tar", MEMBERS)
    # This waits for the workers too, since they hold its pipes.
    assert support.run_python(STOPPED, tmp_path, signal, check=False).returncode < 0
    assert sorted(os.listdir(tmp_path)) == ["a.tar", "b.tar"]


def test_a_daemon_process_can_convert_with_workers(tmp_path):
    for name in "ab":
        write_tar(tmp_path / f"{name}.tar", MEMBERS)
    code = """
        import multiprocessing, sys, tfd
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(tfd.convert, (sys.argv[1], None, True, 2))
    """
    support.run_python(code, tmp_path)
    assert records(tmp_path / "a.tfrecord") == records(tmp_path / "b.tfrecord") == RECORDS


def test_a_pipe_is_refused(tmp_path, output):
    os.mkfifo(tmp_path / "s.tar")
    with open(tmp_path / "s.tar", "r+b", buffering=0), pytest.raises(tfd.InputError, match="read twice"):
        tfd.convert(tmp_path / "s.tar")
    assert not output.exists()


@pytest.mark.skipif(sys.platform != "linux", reason="needs CPU affinity")
def test_the_default_workers_are_the_cpus_that_the_process_may_use(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 2})
    assert worker_count(None, jobs=100) == 3
