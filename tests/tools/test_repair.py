"""`tfd.repair` and `tfd repair`."""

import gzip
import json
import os
import random
import subprocess
import sys
import warnings

import pytest

import tfd
from tests.support import cut, example, flip, frame, keyed, offsets, unframe, write_keyed, write_records
from tests.support.tar import (
    END,
    content,
    hardlink,
    header,
    long_name,
    member,
    members,
    pax,
    reference,
    sparse,
    store,
    symlink,
    write_tar,
)

STARTS = offsets(map(keyed, "abcdef"))
NAMES = [f"{key}.{field}" for key in "abcdef" for field in ("jpg", "cls")]  # 1024 bytes each.


@pytest.fixture
def path(tmp_path):
    return write_keyed(tmp_path / "d.tfrecord", "abcdef")


@pytest.fixture
def repaired(tmp_path):
    """Gives the output's bytes and the report, once the output proves sound and the input unchanged."""

    def repaired(path, name="out"):
        before, output = path.read_bytes(), tmp_path / name
        report = tfd.repair(path, output, overwrite=True)
        check = tfd.verify(output)
        assert check.ok and check.records == report.records and path.read_bytes() == before
        return output.read_bytes(), report

    return repaired


def names(data):
    return [name.decode() for name, *_ in reference(data)]


def test_a_sound_file_is_copied(path, repaired):
    data, report = repaired(path)
    assert report.ok and data == path.read_bytes()
    assert gzip.decompress(repaired(path, "out.gz")[0]) == data


def test_several_places_with_their_keys(path, repaired):
    tfd.Dataset(path).close()
    flip(path, 0)
    flip(path, STARTS[2] + 20)
    cut(path, 1)
    data, report = repaired(path)
    assert unframe(data) == list(map(keyed, "bde"))
    assert [(p.offset, p.key) for p in report.problems] == [(0, "a"), (STARTS[2], "c"), (STARTS[5], "f")]
    assert sum(problem.size for problem in report.problems) == path.stat().st_size - len(data)


@pytest.mark.parametrize("extra", [0, 5])
def test_an_index_tells_of_records_that_were_cut_off_whole(path, repaired, extra):
    tar = write_tar(path.with_suffix(".tar"), *NAMES)
    for source, size in [(path, STARTS[4]), (tar, 8 * 1024)]:
        tfd.Dataset(source).close()
        assert repaired(source)[1].ok
        os.truncate(source, size + extra)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", tfd.DataWarning)
            report = repaired(source)[1]
        assert {key for problem in report.problems for key in problem.keys} == {"e", "f"}


def test_bytes_changed_lost_or_added_cost_only_the_records_they_touch(tmp_path, repaired):
    rng = random.Random(0)
    for _ in range(100):
        payloads = [rng.randbytes(rng.randrange(40, 200)) for _ in range(8)]
        frames, hit = list(map(frame, payloads)), rng.randrange(8)
        at = rng.randrange(1, len(frames[hit]) - 12)
        gone, added = rng.choice([(8, 8), (8, 0), (0, 8)])
        frames[hit] = frames[hit][:at] + rng.randbytes(added) + frames[hit][at + gone :]
        data, _ = repaired(store(tmp_path / "d.tfrecord", b"".join(frames)))
        assert unframe(data) == payloads[:hit] + payloads[hit + 1 :]


@pytest.mark.parametrize("within", [0, 9, 13, -1])
def test_records_nested_in_a_damaged_one_are_not_saved(tmp_path, repaired, within):
    outer = b"start" + frame(keyed("x")) + frame(keyed("y"))
    path = write_records(tmp_path / "d.tfrecord", [keyed("a"), outer, keyed("b")])
    flip(path, STARTS[1] + within % len(frame(outer)))
    assert unframe(repaired(path)[0]) == [keyed("a"), keyed("b")]


@pytest.mark.parametrize("harm", [lambda path: flip(path, -6), lambda path: cut(path, 3)])
def test_records_outlive_a_bad_gzip_trailer(path, repaired, harm):
    packed = store(path.with_suffix(".gz"), path.read_bytes())
    harm(packed)
    data, report = repaired(packed)
    assert data == path.read_bytes() and not report.ok


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
def test_every_kind_of_tar_entry_is_copied(tmp_path, repaired, suffix):
    data = b"".join(
        [
            header("d/", type=b"5") + members("d/a.jpg", "README"),
            hardlink("d/b.jpg", "d/a.jpg") + symlink("d/c.jpg", "a.jpg") + symlink("out.jpg", "/elsewhere"),
            long_name("n" * 200 + ".jpg") + member("short", b"1"),
            pax({"path": "é.jpg"}) + member("short", b"2"),
            sparse("1.0", "s.bin", 5000, [(1000, b"run")]) + END,
        ]
    )
    copy, report = repaired(store(tmp_path / f"d{suffix}", data))
    assert report.ok and copy.rstrip(b"\0") == data.rstrip(b"\0")


def test_joined_archives_stay_apart(tmp_path, repaired):
    data = members("a.jpg") + END + members("a.jpg") + END
    with pytest.warns(tfd.DataWarning, match="zeros in place of members at offset 1024"):
        assert repaired(store(tmp_path / "d.tar", data))[1].records == 2


def test_no_part_of_a_damaged_sample_is_saved(tmp_path, repaired):
    path = write_tar(tmp_path / "d.tar", *NAMES)
    tfd.Dataset(path).close()
    flip(path, 101)
    flip(path, 5 * 1024 + 101)
    os.truncate(path, 11 * 1024 + 515)
    data, report = repaired(path)
    assert reference(data) == reference(members(*(name for name in NAMES if name[0] in "bde")) + END)
    assert {key for problem in report.problems for key in problem.keys} == set("acf")
    assert [problem.offset for problem in report.problems] == sorted(p.offset for p in report.problems)


def test_links_to_what_is_lost_go_with_their_samples(tmp_path, repaired):
    linked = hardlink("b.jpg", "a.jpg") + members("b.cls") + symlink("c.jpg", "a.cls") + members("c.cls")
    kept = members("d.jpg", "d.cls") + hardlink("e.jpg", "d.jpg") + members("e.cls")
    path = store(tmp_path / "d.tar", members("a.jpg", "a.cls") + linked + kept + END)
    flip(path, 101)
    assert names(repaired(path, "out.tar")[0]) == ["d.jpg", "d.cls", "e.jpg", "e.cls"]
    assert tfd.Dataset(tmp_path / "out.tar")[1]["jpg"] == content("d.jpg")


def test_a_member_is_not_saved_under_its_stand_in_name(tmp_path, repaired):
    data = members("a.jpg") + long_name("n" * 200 + ".jpg") + members("short.jpg", "z.jpg") + END
    path = store(tmp_path / "d.tar", data)
    flip(path, 1024 + 101)
    assert names(repaired(path)[0]) == ["a.jpg", "z.jpg"]


def test_members_nested_in_a_damaged_one_are_not_saved(tmp_path, repaired):
    data = members("a.bin") + member("b.bin", members("inner.bin") + END) + members("c.bin") + END
    path = store(tmp_path / "d.tar", data)
    flip(path, 1024 + 101)
    assert names(repaired(path)[0]) == ["a.bin", "c.bin"]


def test_tar_members_under_a_failed_gzip_check_are_not_saved(tmp_path, repaired):
    path = tmp_path / "d.tar.gz"
    path.write_bytes(gzip.compress(members(*NAMES[:4])) + gzip.compress(members(*NAMES[4:]) + END))
    flip(path, -6)
    data, report = repaired(path)
    assert names(data) == NAMES[:4] and not report.ok


def test_a_tar_without_its_end_gives_a_warning(tmp_path, repaired):
    with pytest.warns(tfd.DataWarning, match="truncated"):
        assert names(repaired(store(tmp_path / "d.tar", members(*NAMES)))[0]) == NAMES


def test_the_input_is_never_the_output(path, tmp_path):
    (tmp_path / "soft").symlink_to(path)
    os.link(path, tmp_path / "hard")
    for output in (path, tmp_path / "soft", tmp_path / "hard"):
        with pytest.raises(tfd.InputError, match="never changes"):
            tfd.repair(path, output, overwrite=True)


def test_one_file_at_a_time(path, tmp_path):
    write_keyed(tmp_path / "e.tfrecord", "x")
    with pytest.raises(tfd.InputError, match="2 files"):
        tfd.repair(tmp_path, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_command(run, path, tmp_path):
    assert run("repair", path, "-o", "out").lines == ["Saved 6 records; nothing was lost."]
    flip(path, STARTS[1] + 20)
    refused = run("repair", path, "-o", "out")
    assert refused.status == 1 and "--force" in refused.err
    assert len(unframe((tmp_path / "out").read_bytes())) == 6
    place, total = run("repair", path, "-o", "out", "--force").lines
    assert f"offset {STARTS[1]}" in place and total == f"Saved 5 records; lost {STARTS[1]} bytes in 1 place."
    facts = json.loads(run("repair", path, "-o", "other", "--json").data)
    assert (facts["records"], facts["problems"][0]["offset"]) == (5, STARTS[1])
    assert run("repair", path).status == 2


def test_the_command_counts_the_samples_that_are_not_whole(run, tmp_path):
    path = write_tar(tmp_path / "d.tar", *NAMES)
    flip(path, 101)
    total = run("repair", path, "-o", "out").lines[-1]
    assert total == "Saved 5 records; lost 1,024 bytes in 1 place, and left out 1 more member."


@pytest.mark.parametrize("name", ["d.tfrecord", "d"])
def test_a_tfrecord_file_that_starts_with_zeros_is_no_tar(tmp_path, repaired, name):
    payloads = [bytes([i + 1]) * 1000 for i in range(20)]
    path = store(tmp_path / name, bytes(4096) + b"".join(map(frame, payloads))[4096:])
    assert unframe(repaired(path)[0]) == payloads[5:]
    with pytest.warns(tfd.DataWarning, match="Skipped"):
        assert list(tfd.read_records(path, on_corrupt="skip")) == payloads[5:]


def test_a_tar_without_a_suffix_is_known_by_its_later_headers(tmp_path, repaired):
    path = store(tmp_path / "d", members(*NAMES) + END)
    flip(path, 101)
    assert names(repaired(path)[0]) == NAMES[2:]


@pytest.mark.parametrize("size", [0, 5, 700])
def test_a_damaged_size_costs_only_its_own_member(tmp_path, repaired, size):
    every = [f"s{i}.txt" for i in range(80)]
    entries = [member(name, b"x" * size) for name in every]
    for digit in range(128, 135):
        for bit in (1, 2, 4):
            data = bytearray(b"".join(entries) + END)
            data[3 * len(entries[0]) + digit] ^= bit
            assert names(repaired(store(tmp_path / "d.tar", data))[0]) == every[:3] + every[4:]


@pytest.mark.parametrize(("before", "after"), [(b"", b""), (b"x" * 1024, END)])
def test_an_inner_archive_needs_no_end_and_may_start_late(tmp_path, repaired, before, after):
    inner = before + members("inner.bin") + after
    path = store(tmp_path / "d.tar", members("a.bin") + member("b.bin", inner) + members("c.bin") + END)
    flip(path, 1024 + 101)
    assert names(repaired(path)[0]) == ["a.bin", "c.bin"]


def test_a_pipe_is_refused(tmp_path):
    os.mkfifo(pipe := tmp_path / "d.tfrecord")
    for call in (lambda: tfd.repair(pipe, tmp_path / "out"), lambda: tfd.verify(pipe)):
        with pytest.raises(tfd.InputError, match="Save it to a file"):
            call()


@pytest.mark.parametrize(("start", "stop", "kept"), [(3, 5, "adef"), (0, 3, "cdef"), (9, 12, "abcd")])
def test_an_index_tells_of_members_that_became_zeros(tmp_path, repaired, start, stop, kept):
    path = store(tmp_path / "d.tar", data := members(*NAMES) + END)
    tfd.Dataset(path).close()
    path.write_bytes(data[: start * 1024] + bytes((stop - start) * 1024) + data[stop * 1024 :])
    copy, report = repaired(path)
    assert names(copy) == [name for name in NAMES if name[0] in kept]
    assert {key for problem in report.problems for key in problem.keys} == set("abcdef") - set(kept)


@pytest.mark.parametrize("files", [1, 3])
def test_keys_come_from_any_index_beside_the_file(tmp_path, repaired, files):
    paths = [
        write_records(tmp_path / f"{i}.tfrecord", [example(id=f"{i}{key}") for key in "ab"])
        for i in range(files)
    ]
    tfd.TFRecordRandomAccess(paths, "id").close()
    os.truncate(paths[-1], paths[-1].stat().st_size // 2)
    assert [problem.keys for problem in repaired(paths[-1])[1].problems] == [(f"{files - 1}b",)]


@pytest.mark.parametrize("output", ["-", "/dev/stdout"])
def test_stdout_gets_only_the_records(path, tmp_path, output):
    command = [sys.executable, "-m", "tfd", "repair", path, "-o", output]
    done = subprocess.run(command, capture_output=True, check=True)
    assert done.stdout == path.read_bytes() and b"Saved 6 records" in done.stderr
    for copies, force in enumerate([[], [], ["--force"]], 1):
        with open(tmp_path / "out", "ab") as file:
            subprocess.run([*command, *force], stdout=file, stderr=subprocess.DEVNULL, check=True)
        assert (tmp_path / "out").read_bytes() == path.read_bytes() * copies


def test_the_command_says_that_a_cut_loses_more_than_it_can_count(run, path):
    cut(packed := store(path.with_suffix(".gz"), path.read_bytes()), 30)
    assert run("repair", packed, "-o", "out").lines[-1].endswith("What followed the cut is lost too.")


def test_a_terminal_gets_no_records(run, path, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    status, out, err = run("repair", path, "-o", "-")
    assert (status, out) == (2, b"") and "not for a terminal" in err
