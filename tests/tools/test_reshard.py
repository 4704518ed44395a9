"""Converting TFRecord files: compressing, resharding and shuffling, and the care for their sources."""

import gzip
import os
import random
import threading
import tracemalloc
from pathlib import Path

import pytest

import tfd
from tests import support
from tests.support.convert import records, write_tar
from tests.support.races import interpose, is_locked, is_writing
from tfd._storage.local import LocalStore, local
from tfd._tools.convert.archive import Job, convert_archive
from tfd._tools.convert.mark import read_mark

PAYLOADS = [b"", b"same", b"same", *(b"\xff%d" % n for n in range(20))]  # None is an Example.


@pytest.fixture
def data(tmp_path):
    (folder := tmp_path / "in").mkdir()
    support.write_records(folder / "a.tfrecord", PAYLOADS[:5])
    support.write_records(folder / "b.tfrecord", PAYLOADS[5:])
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def shards_in(folder):
    """Each shard's records, read without tfd."""
    paths = sorted(Path(folder).glob("[!.]*"))
    return [support.unframe((gzip.decompress if p.suffix == ".gz" else bytes)(p.read_bytes())) for p in paths]


def records_in(folder):
    return [record for shard in shards_in(folder) for record in shard]


@pytest.mark.parametrize("compression", ["gzip", "zlib", "bzip2", "xz"])
def test_there_and_back(data, compression):
    before = {path.name: path.read_bytes() for path in data.iterdir()}
    assert [result.records for result in tfd.convert(data, compression=compression)] == [5, 18]
    assert all(
        each.skipped and each.deleted for each in tfd.convert(data, None, True, compression=compression)
    )
    assert list(tfd.read_records(data)) == PAYLOADS and not set(before) & set(os.listdir(data))
    with pytest.raises(tfd.InputError, match=f"{compression} TFRecord already"):
        tfd.convert(data, compression=compression)
    tfd.convert(data, delete=True)
    assert {path.name: path.read_bytes() for path in data.glob("[!.]*")} == before


def test_a_new_folder_gets_the_files_that_were_compressed_already(run, data, out):
    tfd.convert(data / "a.tfrecord", delete=True, compression="gzip")
    assert run("convert", *sorted(data.glob("[!.]*")), "-o", out, "--compression", "gzip").status == 0
    assert shards_in(out) == [PAYLOADS[:5], PAYLOADS[5:]]


def test_an_output_that_only_has_the_name_of_its_compression_is_replaced(data):
    (data / "a.tfrecord.gz").write_bytes((data / "a.tfrecord").read_bytes())
    with pytest.warns(tfd.DataWarning, match="replaced"):
        tfd.convert(data / "a.tfrecord", compression="gzip")
    assert gzip.decompress((data / "a.tfrecord.gz").read_bytes()) == (data / "a.tfrecord").read_bytes()


def test_jobs_in_opposite_directions_leave_a_copy(data, monkeypatch):
    plain, packed = data / "a.tfrecord", data / "a.tfrecord.gz"
    tfd.convert(plain, compression="gzip")
    failures = []

    def rival():
        try:
            tfd.convert(packed, delete=True)
        except (tfd.Error, OSError) as error:
            failures.append(error)

    thread = threading.Thread(target=rival)
    interpose(monkeypatch, LocalStore, "remove", lambda: (thread.start(), thread.join(0.3)))
    tfd.convert(plain, delete=True, compression="gzip")
    thread.join()
    assert len(failures) == 1 and list(tfd.read_records(packed)) == PAYLOADS[:5]


@pytest.mark.parametrize("seed", range(12))
def test_each_record_is_written_once(tmp_path, out, seed):
    rng, wanted, paths = random.Random(seed), [], []
    for number in range(rng.randint(1, 4), 0, -1):  # Not in the order of their names.
        payloads = [rng.randbytes(rng.choice([0, 1, 300])) for _ in range(rng.randint(1, 30))]
        pack = gzip.compress if seed % 3 == 0 and rng.random() < 0.7 else bytes
        paths.append(tmp_path / f"{number}.tfrecord")
        paths[-1].write_bytes(pack(b"".join(map(support.frame, payloads))))
        wanted += payloads
    count, shuffle = rng.randint(1, min(9, len(wanted))), seed % 4 > 0
    options = {"shards": count, "shuffle": shuffle, "seed": seed, "compression": rng.choice([None, "gzip"])}
    results = tfd.convert(paths, out, delete=True, **options)
    sizes = list(map(len, shards_in(out)))
    assert len(sizes) == count and max(sizes) - min(sizes) <= 1
    order = [p for batch in tfd.Sampler(len(wanted), 1, shuffle=shuffle, seed=seed) for p in batch]
    assert records_in(out) == list(tfd.read_records(results[0].output)) == [wanted[p] for p in order]
    assert os.listdir(tmp_path) == ["out"] and sum(result.records for result in results) == len(wanted)


def test_the_command(run, data, out):
    line = ["convert", data, "-o", out, "--shuffle", "--seed", 3, "--name", "train"]
    assert run(*line).lines == [f"Wrote 23 records from 2 files to {out}/train-*-of-00002.tfrecord"]
    assert sorted(os.listdir(out)) == [f"train-0000{n}-of-00002.tfrecord" for n in range(2)]
    assert records_in(out) != PAYLOADS and sorted(records_in(out)) == sorted(PAYLOADS)
    assert sorted(os.listdir(data)) == ["a.tfrecord", "b.tfrecord"]
    assert run(*line, "--delete").lines[0].startswith("Already converted") and not os.listdir(data)


@pytest.mark.parametrize(
    "line, status, message",
    [
        ("--shards 2", 2, "need -o DIR"),
        ("--seed 2", 2, "--shuffle"),
        ("--name x", 2, "--shards"),
        ("", 1, "plain TFRecord already. Ask for another compression with --compression"),
        ("--shards 2 -o in/", 1, "each record twice"),
        ("--shards 24 -o out", 1, "23 records cannot fill 24 shards"),
        ("--shards 2 -o out --name ../in/x", 1, "cannot start the name"),
    ],
)
def test_refusals(run, data, out, line, status, message):
    result = run("convert", data, "--delete", *line.split())
    assert result.status == status and message in result.err
    assert records_in(data) == PAYLOADS and not out.exists()


def test_a_folder_of_plain_files_is_copied(run, data, out):
    assert run("convert", data, "-o", out).status == 0
    assert records_in(out) == records_in(data) == PAYLOADS
    assert "plain TFRecord already" in run("convert", data, "-o", data, "--delete").err
    assert records_in(data) == PAYLOADS


def test_tar_input_with_a_loss_is_kept(tmp_path, out):
    write_tar(tmp_path / "0.tar", {"a.txt": b"1", "b.txt": b"2"})
    write_tar(tmp_path / "1.tar.gz", {"c.txt": b"3", "README": b"!"})
    with pytest.warns(tfd.DataWarning, match="1.tar.gz is kept"):
        results = tfd.convert(tmp_path, out, delete=True, shards=1, shuffle=True)
    assert [result.deleted for result in results] == [True, False]
    assert sorted(row["txt"] for row in records(out / "data-00000-of-00001.tfrecord")) == [b"1", b"2", b"3"]


def test_a_file_that_is_shorter_than_its_index_is_kept(data, out):
    tfd.prebuild(data)
    support.write_records(data / "b.tfrecord", PAYLOADS[5:9])
    with pytest.warns(tfd.DataWarning, match="fewer records than its index"):
        assert [each.deleted for each in tfd.convert(data, out, True, shards=2)] == [True, False]


def test_remote(data):
    fsspec = pytest.importorskip("fsspec")
    url = f"memory://{data.parent.name}"
    try:
        tfd.convert(data, f"{url}/a", delete=True, shards=3, compression="gzip")
        tfd.convert(f"{url}/a", f"{url}/b", delete=True, shards=2, shuffle=True)
        assert sorted(tfd.read_records(f"{url}/b")) == sorted(PAYLOADS)
        assert not fsspec.filesystem("memory").glob(f"{url}/a/data*")
    finally:
        fsspec.filesystem("memory").rm(url, recursive=True)


@pytest.mark.parametrize("other", [{"shards": 3}, {"shuffle": True}, {"compression": "gzip"}])
def test_another_set_is_never_replaced(data, out, other):
    tfd.convert(data, out, shards=2)
    with pytest.raises(tfd.InputError, match="in the way"):
        tfd.convert(data, out, delete=True, **{"shards": 2, **other})
    assert records_in(out) == records_in(data) == PAYLOADS and len(os.listdir(out)) == 2


@pytest.mark.parametrize("delete", [False, True])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("fault", ["moved record", "damage", "other kind"])
def test_a_wrong_shard_of_the_right_name_is_in_the_way(data, out, fault, shuffle, delete):
    tfd.convert(data, out, shards=2, shuffle=shuffle)
    (first, second), written = sorted(out.iterdir()), records_in(out)
    if fault == "moved record":
        support.write_records(first, written[:5])
        support.write_records(second, written[5:])
    elif fault == "damage":
        support.flip(second, -2)
    else:
        second.write_text("<html>not found</html>")
    before = [path.read_bytes() for path in sorted(out.iterdir())]
    with pytest.raises(tfd.InputError, match="in the way"):
        tfd.convert(data, out, delete, shards=2, shuffle=shuffle)
    assert records_in(data) == PAYLOADS and [path.read_bytes() for path in sorted(out.iterdir())] == before


def test_damage_stops_it_before_anything_is_written(data, out):
    support.flip(data / "b.tfrecord", -2)
    with pytest.raises(tfd.CorruptDataError, match=r"b\.tfrecord"):
        tfd.convert(data, out, delete=True, shards=2)
    assert len(os.listdir(data)) == 2 and not out.exists()


def interpose_at(monkeypatch, moment, data, out, action):
    call, when = {
        "counted": ("make_folder", lambda _: True),
        "writing": ("open", lambda _: is_writing(out)),
        "published": ("open", lambda _: len(list(out.glob("data*"))) == 2),
        "compared": ("stat", lambda _: is_locked(data)),
    }[moment]
    interpose(monkeypatch, LocalStore, call, action, when=when)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("moment", ["counted", "published", "compared"])
@pytest.mark.parametrize("payloads", [PAYLOADS[5:9], PAYLOADS[4:]])
def test_an_input_that_changes_is_kept(data, out, monkeypatch, shuffle, moment, payloads):
    interpose_at(monkeypatch, moment, data, out, lambda: support.write_records(data / "b.tfrecord", payloads))
    with pytest.raises(tfd.Error, match=r"changed while|does not read back"):
        tfd.convert(data, out, delete=True, shards=2, shuffle=shuffle)
    assert len(os.listdir(data)) == 2 and len(os.listdir(out)) == (0 if moment == "counted" else 2)


@pytest.mark.parametrize("moment", ["writing", "published", "compared"])
def test_inputs_are_kept_if_another_process_writes_a_shard(data, out, monkeypatch, moment):
    theirs, payloads = out / "data-00000-of-00002.tfrecord", PAYLOADS[:12][::-1]
    interpose_at(monkeypatch, moment, data, out, lambda: support.write_records(theirs, payloads))
    with pytest.raises(tfd.Error, match="inputs are kept"):
        tfd.convert(data, out, delete=True, shards=2)
    assert records_in(data) == PAYLOADS and shards_in(out)[0] == payloads


@pytest.mark.parametrize("step", ["put", "remove"])
def test_a_kill_loses_nothing(data, out, step):
    code = """
        import os, sys, tfd
        from tfd._storage.local import LocalStore
        step = getattr(LocalStore, sys.argv[3])
        setattr(LocalStore, sys.argv[3], lambda *args, **options: (step(*args, **options), os._exit(9)))
        tfd.convert(*sys.argv[1:3], delete=True, shards=3)
    """
    assert support.run_python(code, data, out, step, check=False).returncode == 9
    if step == "put":
        assert len(list(out.glob(".*.tfd-tmp"))) >= 3
        assert all(result.deleted for result in tfd.convert(data, out, delete=True, shards=3))
        assert not list(out.glob(".*.tfd-tmp"))
    else:
        with pytest.raises(tfd.InputError, match="in the way"):
            tfd.convert(data, out, delete=True, shards=3)
    assert records_in(out) == PAYLOADS
    assert all(read_mark(local(path)).only_copy for path in out.glob("data*"))


def test_a_run_leaves_the_scratch_of_a_live_one(data, out, monkeypatch):
    started = []

    def run_another():
        if not started:
            started.append(True)
            tfd.convert(data, out, shards=1, name="other")

    interpose_at(monkeypatch, "writing", data, out, run_another)
    tfd.convert(data, out, shards=2, shuffle=True)
    assert sorted(records_in(out)) == sorted(PAYLOADS * 2)


def test_linked_inputs_are_all_deleted(data, out):
    os.link(data / "a.tfrecord", data / "c.tfrecord")
    tfd.convert(data, out, delete=True, shards=2)
    assert records_in(out) == PAYLOADS + PAYLOADS[:5] and not os.listdir(data)


def test_a_shuffle_holds_little_in_memory(tmp_path, out):
    with tfd.TFRecordWriter(tmp_path / "a.tfrecord.gz", compression_level=1) as writer:
        for _ in range(800):
            writer.write(bytes(100_000))
    convert = tfd.convert
    tracemalloc.start()
    try:
        assert convert(tmp_path / "a.tfrecord.gz", out, shards=2, shuffle=True)[0].records == 800
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()


def test_a_shard_that_is_a_link_to_the_input_is_no_copy(data, out):
    out.mkdir()
    (out / "data-00000-of-00001.tfrecord").symlink_to(data / "a.tfrecord")
    with pytest.warns(tfd.DataWarning, match="this very file"):
        tfd.convert(data / "a.tfrecord", out, delete=True, shards=1)
    assert records_in(out) == PAYLOADS[:5]


def test_the_input_on_another_mount_is_no_copy(data, out, monkeypatch):
    out.symlink_to(data)
    monkeypatch.setattr(os.path, "samefile", lambda *_: False)
    job = Job(local(data / "a.tfrecord"), local(out / "a.tfrecord"), delete=True)
    (reason,) = convert_archive(job).losses
    assert reason == "an output that was there already may be this very file under another path"
    assert records_in(data) == PAYLOADS


def test_plain_files_that_a_new_folder_would_lack_are_copied(run, data, out):
    tfd.convert(data / "a.tfrecord", delete=True, compression="gzip")
    tfd.convert(data, out / "folder")
    run("convert", *sorted(data.glob("[!.]*")), "-o", out / "listed")
    assert records_in(out / "folder") == records_in(out / "listed") == PAYLOADS
