"""The tar parser against `tarfile`, GNU tar and other producers' files."""

import hashlib
import io
import os
import random
import shutil
import struct
import subprocess
import tarfile

import pytest

import tfd
from tests.support import sample_names
from tests.support.tar import (
    END,
    GNU,
    SPARSE_FORMATS,
    V7,
    base256,
    by_key,
    by_position,
    encoded,
    expanded,
    hardlink,
    header,
    long_name,
    member,
    members,
    padded,
    parsed,
    pax,
    reference,
    sparse,
    store,
)
from tfd import _core

FORMATS = {"ustar": tarfile.USTAR_FORMAT, "gnu": tarfile.GNU_FORMAT, "pax": tarfile.PAX_FORMAT}


def assert_reads(tmp_path, data, files):
    """The parser, `tarfile` and the index agree on an archive, whose regular members are `files`."""
    path = store(tmp_path / "a.tar", data)
    found = parsed(path)
    assert found == reference(data)
    assert {name: value for name, kind, _, value in found if kind == "file"} == {
        encoded(name): value for name, value in files.items()
    }
    with tfd.TarRandomAccess(path) as reader:
        assert {name: reader.get_feature(*name.rsplit(".", 1)) for name in files} == files


def random_name(rng):
    letters = rng.choice(["abc", "ab =\n", "aé語😀", "a\udce9\udcff"])
    lengths = [rng.choice([1, 2, 7, 30, 49, 92, 93, 94, 150]) for _ in range(rng.choice([1, 1, 2, 3, 8]))]
    return "/".join("".join(rng.choices(letters, k=length)) for length in lengths)


def random_archive(rng, format, count=40):
    """An archive with unique keys and links that resolve, and its fields by member name."""
    buffer, fields = io.BytesIO(), {}
    shared = {"comment": "for all"} if format == tarfile.PAX_FORMAT and rng.random() < 0.5 else None
    with tarfile.open(
        fileobj=buffer, mode="w", format=format, encoding="utf-8", pax_headers=shared
    ) as archive:
        for number in range(count):
            info, data = tarfile.TarInfo(f"{random_name(rng)}{number:03d}.bin"), None
            info.type = rng.choice([b"0"] * 6 + [b"\0", b"7", b"1", b"2", b"5", b"3", b"6"])
            if info.isreg():
                size = rng.choice([0, 1, 511, 512, 513, 1024, rng.randrange(5000), rng.randrange(200_000)])
                # Data that looks like headers or like the end must not be taken for either.
                data = rng.choice([rng.randbytes(size), bytes(size), members("inner.bin") + END])
                info.size = len(data)
            elif info.islnk() or info.issym():
                if not fields:
                    continue
                target = rng.choice(list(fields))
                info.linkname = "../" * info.name.count("/") * info.issym() + target
            if rng.random() < 0.2:
                info.pax_headers = {"SCHILY.xattr.user.note": "9 path=x\n" * rng.randrange(200)}
            try:
                archive.addfile(info, None if data is None else io.BytesIO(data))
            except ValueError:  # too long for ustar
                continue
            if info.isreg() or info.linkname:
                fields[info.name] = data if info.isreg() else fields[target]
    return buffer.getvalue(), fields


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("format", FORMATS)
def test_random_archives(tmp_path, format, seed):
    data, fields = random_archive(random.Random(seed), FORMATS[format], 100 if format == "ustar" else 40)
    path = store(tmp_path / ("a.tar.gz" if seed == 0 else "a.tar"), data)
    assert parsed(path) == reference(data)
    samples = [{"__key__": name.removesuffix(".bin"), "bin": value} for name, value in fields.items()]
    assert by_key(path, io="mmap") == samples
    assert by_position(path, io="pread") == samples


def test_headers_on_every_side_of_a_read_boundary(tmp_path):
    names = [f"{'n' * 700}{number}.bin" for number in range(3)]
    rest = long_name(names[0]) + member("x", b"0") + pax({"path": names[1]}) + member("x", b"1")
    rest += sparse("1.0", names[2], 3, [(2, b"2")])
    for blocks in range(len(rest) // 512 + 3):
        first = b"f" * ((1 << 20) - 512 * blocks)
        files = {"first.bin": first, names[0]: b"0", names[1]: b"1", names[2]: b"\0\x002"}
        assert_reads(tmp_path / str(blocks), member("first.bin", first) + rest + END, files)


HEADERS = {
    "v7": ("a.txt", member("a.txt", b"abc", type=b"\0", magic=V7)),
    "v7 folder": ("d/a.txt", header("d.x/", type=b"\0", magic=V7) + member("d/a.txt", b"abc", magic=V7)),
    "contiguous": ("a.txt", member("a.txt", b"abc", type=b"7")),
    "base-256 size": ("a.txt", header("a.txt", base256(3), magic=GNU) + padded(b"abc")),
    "size between spaces": ("a.txt", header("a.txt", b"          3 ") + padded(b"abc")),
    "size of twelve digits": ("a.txt", header("a.txt", b"000000000003") + padded(b"abc")),
    "pax size": ("a.txt", pax({"size": 3}) + header("a.txt", 0) + padded(b"abc")),
    "signed checksum": ("é.txt", member("é.txt", b"abc", signed=True)),
    "full name": ("n" * 96 + ".txt", member("n" * 96 + ".txt", b"abc")),
    "full prefix": ("p" * 155 + "/" + "n" * 96 + ".txt", member("n" * 96 + ".txt", b"abc", tail=b"p" * 155)),
    "bytes after the name": ("a.txt", member("a.txt\0junk", b"abc")),
    "latin-1": ("caf\udce9.txt", member(b"caf\xe9.txt", b"abc")),
    "long name": ("n" * 600 + ".txt", long_name("n" * 600 + ".txt") + member("n", b"abc")),
    "the last pax path": ("b.txt", pax([("path", "a.txt"), ("path", "b.txt")]) + member("n", b"abc")),
    "empty pax header": ("a.txt", pax({}) + member("a.txt", b"abc")),
    "unknown type": ("a.txt", member("b.txt", members("c.txt"), type=b"Z") + member("a.txt", b"abc")),
    "folder with a size": ("a.txt", header("d/", 512, b"5") + member("a.txt", b"abc")),
    "name like gzip": ("\x1f\udc8b\x08.txt", member(b"\x1f\x8b\x08.txt", b"abc")),
    "name like zlib": ("x^.txt", member("x^.txt", b"abc")),
    "name like bzip2": ("BZh91AY&SY.txt", member("BZh91AY&SY.txt", b"abc")),
}


@pytest.mark.parametrize("case", HEADERS)
def test_header_variants(tmp_path, case):
    name, blocks = HEADERS[case]
    assert_reads(tmp_path, blocks + member("z.txt", b"next") + END, {name: b"abc", "z.txt": b"next"})


def test_a_link_with_a_size_has_no_data(tmp_path):
    data = member("a.txt", b"abc") + header("b.txt", 3, b"1", "a.txt") + member("z.txt", b"next") + END
    assert_reads(tmp_path, data, {"a.txt": b"abc", "z.txt": b"next"})


def test_gnu_times_are_not_a_prefix(tmp_path):
    path = store(tmp_path / "a.tar", member("a.txt", b"abc", magic=GNU, tail=b"14000000000\0" * 2) + END)
    assert parsed(path) == [(b"a.txt", "file", None, b"abc")]


@pytest.mark.parametrize("count", [1, 4, 5, 25, 26, 90])
@pytest.mark.parametrize("format", SPARSE_FORMATS)
def test_sparse_members(tmp_path, format, count):
    rng = random.Random(count)
    runs = [(512 * block, rng.randbytes(512)) for block in sorted(rng.sample(range(200), count))]
    size = runs[-1][0] + 512 + rng.choice([0, 1, 5000])
    data = sparse(format, "a.bin", size, runs) + hardlink("b.bin", "a.bin") + member("z.txt", b"next") + END
    assert_reads(tmp_path, data, {"a.bin": expanded(size, runs), "z.txt": b"next"})
    found = by_position(store(tmp_path / "b.tar.gz", data))
    assert found[:2] == [{"__key__": key, "bin": expanded(size, runs)} for key in "ab"]


@pytest.mark.parametrize(
    "options",
    ["v7", "ustar", "oldgnu -S", "gnu -S", *(f"posix -S --sparse-version={v}" for v in SPARSE_FORMATS[1:])],
)
def test_what_gnu_tar_writes(tmp_path, options):
    tar = shutil.which("gtar") or shutil.which("tar")
    if not tar or b"GNU tar" not in subprocess.run([tar, "--version"], capture_output=True).stdout:
        pytest.skip("GNU tar is not installed")
    root = tmp_path / "tree"
    deep = root / ("d" if options == "v7" else "d" * 80 + "/" + "e" * 60)
    deep.mkdir(parents=True)
    (deep / "ünï.txt").write_bytes(b"deep")
    (root / "empty.txt").touch()
    with open(root / "holes.bin", "wb") as file:
        for run in range(30):
            file.seek(run * 16384 + 8192)
            file.write(b"run %d" % run)
        file.truncate(600_000)
    os.link(root / "holes.bin", root / "same.bin")
    os.symlink("holes.bin", root / "soft.bin")
    path = tmp_path / "a.tar"
    subprocess.run([tar, "-cf", path, "-C", root, "--format", *options.split(), "."], check=True)
    assert parsed(path) == reference(path.read_bytes())
    assert {f"{s['__key__']}.{f}": s[f] for s in by_key(path) for f in s.keys() - {"__key__"}} == {
        file.relative_to(root).as_posix(): file.read_bytes() for file in root.rglob("*.*")
    }


@pytest.mark.parametrize(
    "name, last_dot, first_dot",
    [
        ("a.jpg", ("a", "jpg"), ("a", "jpg")),
        ("a.seg.png", ("a.seg", "png"), ("a", "seg.png")),
        ("d.x/a.jpg", ("d.x/a", "jpg"), ("d.x/a", "jpg")),
        ("./subdir/foo.jpg", ("subdir/foo", "jpg"), ("./subdir/foo", "jpg")),
        ("A.JPG", ("A", "JPG"), ("A", "jpg")),
        ("__x__/a.txt", ("__x__/a", "txt"), None),
        *(
            (name, None, None)
            for name in ["", "README", "d.x/README", ".hidden", "._a.jpg", "d/._a.jpg", "d/.DS_Store"]
        ),
    ],
)
def test_names(name, last_dot, first_dot):
    for rule, parts in enumerate([last_dot, first_dot]):
        assert _core.split_name(name, bool(rule)) == parts


TARS = sample_names(lambda entry: entry["kind"] == "tar")


@pytest.mark.filterwarnings("ignore::tfd.DataWarning")
@pytest.mark.parametrize("name", TARS)
def test_members_of_other_producers(samples, expected, name):
    files = [(path, data) for path, kind, _, data in parsed(samples / name) if kind == "file"]
    digest = hashlib.sha256(
        b"".join(path + b"\0" + struct.pack("<Q", len(data)) + data for path, data in files)
    )
    assert len(files) == expected[name]["regular_members"]
    assert digest.hexdigest() == expected[name]["members_sha256"]


@pytest.mark.filterwarnings("ignore::tfd.DataWarning")
@pytest.mark.parametrize("name", TARS)
def test_samples_of_other_producers(samples, expected, tmp_path, io, name):
    found = by_position(samples / name, index_file=tmp_path / "index", io=io)
    if name == "tar/go__hardlink.tar":  # the expected count is webdataset's, which drops links
        assert found.pop() == {**found[0], "__key__": "hard"}
    assert len(found) == expected[name]["wds_samples"]
    assert [sample["__key__"] for sample in found[:3]] == expected[name]["wds_first_keys"]
    assert (
        sorted({field for sample in found for field in sample} - {"__key__"}) == expected[name]["wds_fields"]
    )
    files = {path: data for path, _, _, data in reference((samples / name).read_bytes())}
    for sample in found:
        key = sample.pop("__key__")
        assert sample == {field: files[encoded(f"{key}.{field}")] for field in sample}
