"""tfd deletes or replaces only what it wrote, or has just proved to be copied, also in a race."""

import errno
import functools
import gzip
import os
import subprocess
import sys
import threading
import warnings

import pytest

import tfd
from tests import support
from tests.support.convert import records, tar_bytes, write_tar
from tests.support.races import interpose, is_locked, is_marked, is_writing
from tfd._storage import outputs
from tfd._storage.atomic import AtomicFile
from tfd._storage.local import LocalStore, local
from tfd._storage.remote.stores import FsspecStore
from tfd.cli import main

PNG = b"\x89PNG\r\n\x1a\n"
FRAMES = b"".join(support.frame(support.keyed(key)) for key in "abcdef")


def unsupported(*args, **options):
    raise OSError(errno.ENOTSUP, "Not supported")


@pytest.fixture(params=["full", "no attributes or links"])
def file_system(request, monkeypatch):
    if request.param != "full":
        for name in ("setxattr", "link"):
            monkeypatch.setattr(os, name, unsupported, raising=False)


def archives_for_one_output(folder, names="ab"):
    return [write_tar(folder / name / "0.tar", {f"{name}.txt": b"1"}) for name in names]


def convert(archive, delete=True):
    """Convert one of `archives_for_one_output`, without the warning that it replaced a file."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tfd.DataWarning)
        return tfd.convert(archive, archive.parent.parent, delete)[0]


def assert_one_winner(folder, archives):
    (gone,) = [archive for archive in archives if not archive.exists()]
    assert [record["key"].decode() for record in records(folder / "0.tfrecord")] == [gone.parent.name]


def is_output(location):
    return location.name == "0.tfrecord"


def test_publishing_without_replacing(tmp_path, file_system):
    first, second = (AtomicFile(tmp_path / "a", replace=False) for _ in range(2))
    first.file.write(b"first")
    first.commit()
    with pytest.raises(FileExistsError):
        second.commit()
    assert os.listdir(tmp_path) == ["a"] and (tmp_path / "a").read_bytes() == b"first"


@pytest.mark.parametrize("stale", [False, True])
@pytest.mark.parametrize("moment", ["writing", "published", "compared"])
def test_of_two_jobs_for_one_output_one_keeps_its_archive(tmp_path, monkeypatch, file_system, stale, moment):
    first, second = archives = archives_for_one_output(tmp_path)
    if stale:
        convert(archives_for_one_output(tmp_path, "c")[0], delete=False)
    call, when = {
        "writing": ("open", lambda _: is_writing(tmp_path)),
        "published": ("put", lambda _: True),
        "compared": ("open", is_output),  # The reader keeps the file that it has opened.
    }[moment]
    interpose(monkeypatch, LocalStore, call, lambda: convert(second), after=True, when=when)
    with pytest.raises(tfd.Error, match="other process"):
        convert(first)
    assert_one_winner(tmp_path, archives)


def test_a_slow_job_does_not_unmark_an_only_copy(tmp_path, monkeypatch):
    slow, quick = archives_for_one_output(tmp_path)
    interpose(monkeypatch, LocalStore, "put", lambda: convert(quick), after=True)
    convert(slow, delete=False)
    with pytest.raises(tfd.InputError, match="only copy"):
        convert(slow)


@pytest.mark.parametrize("call", ["stat", "remove"], ids=["before the mark", "after it"])
def test_an_output_cannot_be_replaced_between_its_mark_and_the_deletion(tmp_path, monkeypatch, call):
    archives, failures = archives_for_one_output(tmp_path), []

    def rival():
        try:
            convert(archives[1])
        except tfd.Error as error:
            failures.append(error)

    def race():
        thread.start()
        thread.join(0.1)

    thread = threading.Thread(target=rival)
    interpose(monkeypatch, LocalStore, call, race, when=lambda _: is_locked(tmp_path / "0.tfrecord"))
    convert(archives[0])
    thread.join()
    assert len(failures) == 1
    assert_one_winner(tmp_path, archives)


def test_commands_that_race_for_one_output(tmp_path):
    archives = archives_for_one_output(tmp_path, "abc")
    code = "import sys, tfd; convert = tfd.convert; print(flush=True); input(); convert(*sys.argv[1:], True)"
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    children = [subprocess.Popen([sys.executable, "-c", code, path, tmp_path], **pipes) for path in archives]
    for child in children:
        child.stdout.readline()
    for child in children:
        os.write(child.stdin.fileno(), b"\n")
    for child in children:
        child.communicate()
    assert sorted(child.returncode for child in children) == [0, 1, 1]
    assert_one_winner(tmp_path, archives)


def test_two_jobs_with_the_same_data_both_succeed(tmp_path, monkeypatch):
    archive = archives_for_one_output(tmp_path)[0]
    interpose(monkeypatch, LocalStore, "put", lambda: convert(archive, delete=False))
    assert convert(archive, delete=False).skipped


@pytest.mark.parametrize("victim", ["0.tfrecord", "a/0.tar"])
def test_a_file_replaced_after_the_proof_stops_the_deletion(tmp_path, monkeypatch, victim):
    archive = archives_for_one_output(tmp_path)[0]
    (tmp_path / "new").write_bytes(FRAMES)
    replace = functools.partial(os.replace, tmp_path / "new", tmp_path / victim)
    interpose(monkeypatch, LocalStore, "stat", replace, when=lambda _: is_marked(tmp_path / "0.tfrecord"))
    with pytest.raises(tfd.Error, match=r"another process|changed while"):
        convert(archive)
    assert archive.exists()


def test_an_only_copy_is_guarded_on_any_file_system(tmp_path, file_system):
    first, second = archives = archives_for_one_output(tmp_path)
    convert(first)
    with pytest.raises(tfd.InputError, match="only copy"):
        convert(second)
    assert_one_winner(tmp_path, archives)
    (tmp_path / "0.tfrecord").unlink()
    convert(second, delete=False)
    assert convert(archives_for_one_output(tmp_path)[0]).replaced


def test_an_archive_is_kept_if_its_output_cannot_be_marked(tmp_path, monkeypatch):
    archive = archives_for_one_output(tmp_path)[0]
    monkeypatch.setattr(os, "setxattr", unsupported, raising=False)
    interpose(monkeypatch, LocalStore, "put", unsupported, when=lambda path: path.name.endswith(".json"))
    with pytest.raises(OSError, match="Not supported"):
        convert(archive)
    assert archive.exists()


def test_an_output_is_no_only_copy_if_its_archive_cannot_be_deleted(tmp_path, monkeypatch, file_system):
    first, second = archives_for_one_output(tmp_path)
    interpose(monkeypatch, LocalStore, "remove", unsupported)
    with pytest.raises(OSError, match="Not supported"):
        convert(first)
    assert first.exists() and convert(second).replaced


@pytest.mark.parametrize("moment", ["written", "compared"])
def test_two_jobs_for_one_remote_output(tmp_path, monkeypatch, moment):
    pytest.importorskip("fsspec")
    a, b = archives_for_one_output(tmp_path)
    folder = f"memory://{tmp_path.name}"
    rival = functools.partial(tfd.convert, b, folder, delete=True)
    if moment == "written":
        interpose(monkeypatch, FsspecStore, "put", rival)
    else:
        opened = []  # The next `stat` after the output has been read comes before its mark.
        interpose(monkeypatch, FsspecStore, "open", lambda: opened.append(1), after=True, when=is_output)
        interpose(monkeypatch, FsspecStore, "stat", rival, when=lambda _: opened)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tfd.DataWarning)
        with pytest.raises(tfd.Error, match="another process"):
            tfd.convert(a, folder, delete=True)
    assert a.exists() and tfd.Dataset(f"{folder}/0.tfrecord")[0]["key"] == [b"b"]


def test_convert_backs_up_a_file_that_it_did_not_write(tmp_path):
    source = write_tar(tmp_path / "s.tar", {"x.txt": b"1"})
    (tmp_path / "s.tfrecord").write_bytes(FRAMES)
    with pytest.warns(tfd.DataWarning, match="replaced. The old file is now"):
        (result,) = tfd.convert(source)
    assert (tmp_path / result.backup).read_bytes() == FRAMES
    assert len(list(tfd.read_records(tmp_path))) == 1


WHOLE = tar_bytes({f"{n}.bin": b"x" * 4608 for n in range(8)})  # 5120 bytes for each member.
DOUBTFUL = {
    "half downloaded": WHOLE[:12_000].ljust(len(WHOLE), b"\0"),
    "not downloaded": bytes(len(WHOLE)),
    "zeroed members": WHOLE[:5120] + bytes(5120) + WHOLE[10240:],
    "empty": b"",
}


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("data", DOUBTFUL.values(), ids=DOUBTFUL)
def test_an_archive_that_verify_warns_of_is_kept(tmp_path, data, pack):
    (source := tmp_path / "s.tar").write_bytes(pack(data))
    with pytest.warns(tfd.DataWarning, match="zeros|is empty") as caught:
        assert tfd.verify(source).ok
    assert len(caught) == 1
    for _ in range(2):
        with pytest.warns(tfd.DataWarning, match="is kept"):
            assert not tfd.convert(source, delete=True)[0].deleted
    assert source.exists()


def test_half_a_download_gets_a_warning_without_delete(tmp_path):
    (source := tmp_path / "s.tar").write_bytes(DOUBTFUL["half downloaded"])
    with pytest.warns(tfd.DataWarning, match="unfinished download"):
        tfd.convert(source)


def test_an_archive_that_lost_indexed_members_is_kept(tmp_path):
    source = write_tar(tmp_path / "s.tar", {"a.txt": b"1", "b.txt": b"2"})
    tfd.Dataset(source)
    source.write_bytes(source.read_bytes()[:1024].ljust(10240, b"\0"))
    with pytest.warns(tfd.DataWarning, match="is kept.*its index"):
        tfd.convert(source, delete=True)
    assert source.exists()


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("a.tfrecord.gz", "a.tfrecord"),
        ("a.tfrecords.GZ-00000-of-00001", "a.tfrecords-00000-of-00001"),
        ("part-0.gz", "part-0.tfrecord"),
    ],
)
@pytest.mark.filterwarnings("error::tfd.DataWarning")
@pytest.mark.parametrize("given", ["file", "folder"])
def test_a_compressed_tfrecord_file_converts_to_a_plain_one(tmp_path, name, output, given):
    (tmp_path / name).write_bytes(gzip.compress(FRAMES))
    word = str(tmp_path / name if given == "file" else tmp_path)
    assert main(["convert", word]) == 0
    assert (tmp_path / output).read_bytes() == FRAMES
    (result,) = tfd.convert(word, delete=True)
    assert result.skipped and result.records == 6 and os.listdir(tmp_path) == [output]


@pytest.mark.parametrize(
    "data", [gzip.compress(FRAMES)[:-4], gzip.compress(FRAMES[:-1]), gzip.compress(FRAMES)[:-8] + bytes(8)]
)
def test_a_damaged_compressed_tfrecord_file_is_kept(tmp_path, data):
    (tmp_path / "a.tfrecord.gz").write_bytes(data)
    with pytest.raises(tfd.CorruptDataError, match="tfd repair") as caught:
        tfd.convert(tmp_path / "a.tfrecord.gz", delete=True)
    assert "on_corrupt" not in str(caught.value) and os.listdir(tmp_path) == ["a.tfrecord.gz"]


def test_a_compressed_file_with_a_plain_name_is_not_its_own_output(tmp_path):
    (source := tmp_path / "a.tfrecord").write_bytes(gzip.compress(FRAMES))
    with pytest.raises(tfd.InputError, match="replace"):
        tfd.convert(source, delete=True)
    assert tfd.convert(source, tmp_path / "out")[0].records == 6


def test_repair_does_not_replace_a_file_that_appears_meanwhile(tmp_path, monkeypatch):
    (tmp_path / "a.tfrecord").write_bytes(FRAMES)
    interpose(monkeypatch, LocalStore, "put", lambda: (tmp_path / "out").write_bytes(b"theirs"))
    with pytest.raises(tfd.InputError, match="exists"):
        tfd.repair(tmp_path / "a.tfrecord", tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == b"theirs"


@pytest.mark.parametrize(
    ("name", "data", "truncated"),
    [
        ("a.tfrecord", FRAMES[:-3], True),
        ("a.tfrecord", FRAMES + FRAMES[:5], True),
        ("a.tfrecord", FRAMES[:-3] + b"bad", False),
        ("a.tfrecord.gz", gzip.compress(FRAMES)[:-8] + bytes(8), False),
        ("a.tar", WHOLE[:6144], True),
        ("a.tar", WHOLE[:5200], True),
        ("a.tar", WHOLE[:5120] + b"truncated" + WHOLE[5129:], False),
    ],
    ids=range(7),
)
def test_repair_reports_a_cut(tmp_path, name, data, truncated):
    (tmp_path / name).write_bytes(data)
    report = tfd.repair(tmp_path / name, tmp_path / "out")
    assert not report.ok and report.truncated == truncated


@pytest.mark.parametrize("command", ["show", "repair"])
@pytest.mark.parametrize("output", ["/dev/stdout", "/dev/fd/1"])
def test_output_to_a_descriptor_appends(tmp_path, command, output):
    (source := tmp_path / "a.tfrecord").write_bytes(FRAMES)
    (log := tmp_path / "log").write_bytes(b"earlier")
    with log.open("ab") as file:
        subprocess.run([sys.executable, "-m", "tfd", command, source, "-o", output], stdout=file, check=True)
    assert log.read_bytes().startswith(b"earlier") and log.stat().st_size > len(FRAMES)


def test_a_writer_appends_to_a_descriptor(tmp_path):
    (log := tmp_path / "log").write_bytes(FRAMES)
    with log.open("ab") as file, tfd.TFRecordWriter(f"/dev/fd/{file.fileno()}") as writer:
        writer.write(b"new")
    assert log.read_bytes() == FRAMES + support.frame(b"new")


def test_a_file_behind_a_descriptor_is_never_renamed_over(tmp_path):
    with (tmp_path / "log").open("ab") as file, pytest.raises(OSError, match="regular file"):
        AtomicFile(f"/dev/fd/{file.fileno()}")


def test_extract_backs_up_another_image_of_the_same_name(tmp_path, capsys):
    source = support.write_records(tmp_path / "a.tfrecord", [support.example(key=b"k", image=PNG)])
    (folder := tmp_path / "out").mkdir()
    (folder / "k_image_0.png").write_bytes(b"mine")
    for warned in (True, False):
        assert main(["extract", str(source), "k", "-o", str(folder)]) == 0
        assert ("held other data" in capsys.readouterr().err) == warned
    assert [path.read_bytes() for path in sorted(folder.iterdir())] == [b"mine", PNG]


def test_running_out_of_memory_is_one_line(monkeypatch, capsys):
    def exhaust(*args, **options):
        raise MemoryError

    monkeypatch.setattr(tfd, "verify", exhaust)
    assert main(["verify", "a.tfrecord"]) == 1
    assert capsys.readouterr().err == "tfd: error: Out of memory. Allow the process more.\n"


def test_sharded_writers_publish_one_at_a_time(tmp_path):
    writer = tfd.ShardedWriter(tmp_path / "s", index=False)
    thread = threading.Thread(target=writer.close)
    with outputs.locked(local(tmp_path)):
        thread.start()
        thread.join(0.2)
        assert not writer.paths
    thread.join()
    assert writer.paths


UNCLOSED = """
import concurrent.futures as futures, gc, multiprocessing, sys, threading, tfd
def work(kind, path, fail):
    gc.collect()
    writer = getattr(tfd, kind)(path)
    writer.write(b"new")
    if fail:
        error = KeyError()  # The frame and the exception then refer to each other.
        raise error if fail == "cycle" else KeyError()
tasks = [(kind, f"{sys.argv[1]}/{kind}-{fail}/s.tfrecord", fail)
         for kind in ("ShardedWriter", "TFRecordWriter") for fail in ("plain", "cycle", "")]
fork = multiprocessing.get_context("fork")
if sys.argv[2] == "thread":
    for task in tasks:
        thread = threading.Thread(target=work, args=task)
        thread.start()
        thread.join()
elif sys.argv[2] == "Pool":
    pool = fork.Pool(1)
    for task in tasks:
        pool.apply_async(work, task)
    pool.close()
    pool.join()
else:
    threads = sys.argv[2] == "threads"
    with futures.ThreadPoolExecutor(1) if threads else futures.ProcessPoolExecutor(1, fork) as pool:
        for task in tasks:
            pool.submit(work, *task)
"""


@pytest.mark.parametrize("runner", ["thread", "threads", "processes", "Pool"])
def test_an_unclosed_writer_of_a_task_keeps_the_older_data(tmp_path, runner):
    cases = [(kind, fail) for kind in ("ShardedWriter", "TFRecordWriter") for fail in ("plain", "cycle", "")]
    for kind, fail in cases:
        (tmp_path / f"{kind}-{fail}").mkdir()
        with getattr(tfd, kind)(tmp_path / f"{kind}-{fail}" / "s.tfrecord") as writer:
            writer.write(b"old")
    stderr = support.run_python(UNCLOSED, tmp_path, runner).stderr
    for kind, fail in cases:
        folder = tmp_path / f"{kind}-{fail}"
        assert list(tfd.read_records(folder)) == [b"old"]
        (kept,) = folder.glob(".s.*")
        assert str(kept) in stderr
        assert (kept / "00000.tfd-tmp" if kept.is_dir() else kept).read_bytes() == support.frame(b"new")
