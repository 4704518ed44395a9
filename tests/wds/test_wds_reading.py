"""Grouping a tar stream into samples, whole or not at all."""

import bz2
import gzip
import io
import lzma
import random
import threading
import warnings

import pytest
import zstandard

import tfd
import tfd.wds as wds
from tests.support.tar import (
    END,
    content,
    hardlink,
    member,
    members,
    sample,
    sparse,
    store,
    symlink,
    write_tar,
    write_tars,
)
from tfd.errors import DataWarning
from tfd.wds._base import CorruptShardError

KEYS = "abcde"
FIVE = members(*(f"{key}.{field}" for key in KEYS for field in "xy"))  # Each member takes 1024 bytes.


@pytest.fixture(params=["all", "selected"])
def read(request):
    """Selecting members takes each of them through Python; otherwise the kernel groups them."""
    extra = {"select_files": lambda name: True} if request.param == "selected" else {}

    def read(*sources, **options):
        found = wds.tarfile_samples(sources, **{**extra, **options})
        return [{k: v for k, v in s.items() if k not in ("__url__", "__local_path__")} for s in found]

    return read


def noting(errors):
    return lambda error: errors.append(error) or True


def test_a_sample_says_where_it_is_from(tmp_path):
    path = write_tar(tmp_path / "0.tar", "d.x/A.Seg.PNG", "d.x/A.cls")
    fields = {"seg.png": content("d.x/A.Seg.PNG"), "cls": content("d.x/A.cls")}
    for url in (str(path), f"file://{path}", f"file:{path}?x=1"):
        wanted = {"__key__": "d.x/A", "__url__": url, "__local_path__": str(path), **fields}
        assert list(wds.tarfile_samples([{"url": url}])) == [wanted]


def test_only_neighbours_in_one_archive_share_a_sample(tmp_path, read):
    first = store(tmp_path / "0.tar", members("a.x", "b.x", "a.y") + END + members("a.z") + END)
    second = write_tar(tmp_path / "1.tar", "a.w")
    assert read(first, second) == [sample(*pair) for pair in ("ax", "bx", "ay", "az", "aw")]


def test_names_of_no_sample_do_not_split_one(tmp_path, read):
    names = "d/._x.jpg", "d/x.jpg", "d/.DS_Store", "README", "__meta__/a.txt", "d/._x.cls", "d/x.cls"
    assert read(write_tar(tmp_path / "0.tar", *names)) == [sample("d/x", "jpg", "cls")]


def test_renaming_comes_before_selecting(tmp_path, read):
    path = write_tar(tmp_path / "0.tar", "a_x", "a_y", "b_x")
    found = read(path, rename_files=lambda n: n.replace("_", "."), select_files=lambda n: n.endswith(".x"))
    assert found == [{"__key__": key, "x": content(f"{key}_x")} for key in "ab"]


def test_a_failing_selector_leaves_no_half_sample(tmp_path, read):
    errors, path = [], store(tmp_path / "0.tar", FIVE + END)
    found = read(path, select_files=lambda name: 1 / (name != "b.y"), handler=noting(errors))
    assert found == [sample(key, *"xy") for key in "ade"]
    assert [type(error) for error in errors] == [ZeroDivisionError]


def test_a_repeated_field(tmp_path, read):
    path = store(tmp_path / "0.tar", members("a.x") + member("a.X", b"again") + members("a.y") + END)
    with pytest.raises(ValueError, match=r"0\.tar, offset 1024.*'x' twice"):
        read(path)
    assert read(path, handler=wds.ignore_and_continue) == [sample("a", *"xy")]


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress, zstandard.compress])
def test_every_compression_in_several_parts(tmp_path, read, compress):
    data = FIVE + END
    path = store(tmp_path / "0.tar", b"".join(map(compress, (data[:2048], data[2048:2600], data[2600:]))))
    assert read(path) == [sample(key, *"xy") for key in KEYS]


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
def test_members_across_buffers(tmp_path, read, suffix):
    rng = random.Random(0)
    sizes = [3 << 20, *(rng.choice([0, 1, 512, 9000, 70_000]) for _ in range(150))]
    wanted = [{"__key__": str(n), "x": rng.randbytes(size), "y": b"1"} for n, size in enumerate(sizes)]
    data = b"".join(member(f"{s['__key__']}.{field}", s[field]) for s in wanted for field in "xy")
    assert read(store(tmp_path / f"0{suffix}", data + END)) == wanted


def test_leaving_early_ends_the_read_ahead(tmp_path):
    paths, _ = write_tars(tmp_path, shards=1, count=40, size=100_000)
    before = set(threading.enumerate())
    samples = wds.tarfile_samples(paths)
    for _ in range(3):
        next(samples)
    assert set(threading.enumerate()) - before
    samples.close()
    assert not set(threading.enumerate()) - before


def test_a_cut_anywhere_is_reported_and_leaves_whole_samples(tmp_path, read):
    for cut in [*range(0, len(FIVE), 256), *range(520, len(FIVE), 1024)]:
        errors = []
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            found = read(store(tmp_path / "0.tar", FIVE[:cut]), handler=noting(errors))
        assert found == [sample(key, *"xy") for key in KEYS[: len(found)]], cut
        assert len(found) >= (cut - 512) // 2048
        assert [type(error) for error in errors] == [CorruptShardError] or (warned and cut % 2048 == 0)


def test_missing_end_blocks_are_a_warning_if_the_last_sample_looks_whole(tmp_path, read):
    with pytest.warns(DataWarning, match="no end-of-archive"):
        assert len(read(store(tmp_path / "0.tar", FIVE))) == 5


@pytest.mark.parametrize("number", range(10))
def test_a_bad_header(tmp_path, read, number):
    data = bytearray(FIVE + END)
    data[1024 * number + 3] ^= 1
    path, other = store(tmp_path / "0.tar", data), write_tar(tmp_path / "1.tar", "z.x", "z.y")
    with pytest.raises(tfd.CorruptDataError, match=rf"0\.tar, offset {1024 * number}.*warn_and_continue"):
        read(path)
    lost = {(number - 1) // 2, (number + 1) // 2}
    whole = [sample(key, *"xy") for n, key in enumerate(KEYS) if n not in lost]
    assert read(path, other, handler=wds.ignore_and_continue) == [*whole, sample("z", *"xy")]
    assert read(path, other, handler=wds.ignore_and_stop) == whole[: max(0, (number - 1) // 2)]


def test_shards_that_cannot_be_read_reach_the_handler_once_each(tmp_path, read):
    errors, page = [], store(tmp_path / "0.tar", b"<html>Sign in</html>")
    found = read(page, tmp_path / "absent.tar", write_tar(tmp_path / "1.tar", "a.x"), handler=noting(errors))
    assert found == [sample("a", "x")]
    assert [type(error) for error in errors] == [tfd.InputError, FileNotFoundError]


def test_an_archive_with_no_members(tmp_path, read):
    assert read(store(tmp_path / "0.tar", END)) == []


@pytest.mark.parametrize("name", ["0.tar", "0.tar.gz"])
def test_links_and_sparse_files_have_their_content(tmp_path, read, name):
    data = members("a.x") + hardlink("b.x", "a.x") + symlink("b.y", "d/c.y") + members("d/c.y")
    path = store(tmp_path / name, data + sparse("1.0", "e.x", 4, [(2, b"!")]) + hardlink("f.x", "e.x") + END)
    linked = {"__key__": "b", "x": content("a.x"), "y": content("d/c.y")}
    holes = [{"__key__": key, "x": b"\0\0!\0"} for key in "ef"]
    assert read(path) == read(f"pipe:cat {path}") == [sample("a", "x"), linked, sample("d/c", "y"), *holes]


def test_a_link_that_cannot_be_followed_costs_its_sample(tmp_path, read):
    data = members("a.x", "b.x") + symlink("b.y", "/elsewhere") + members("b.z", "c.x") + END
    path = store(tmp_path / "0.tar", data)
    with pytest.raises(tfd.InputError, match=r"'b\.y': it leads to no file"):
        read(path)
    assert read(path, handler=wds.ignore_and_continue) == [sample("a", "x"), sample("c", "x")]
    assert len(read(path, select_files=lambda name: name != "b.y")) == 3
    with pytest.raises(tfd.InputError, match="only once"):
        read({"url": "once", "stream": io.BytesIO(members("a.x") + hardlink("b.x", "a.x") + END)})
