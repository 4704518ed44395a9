"""Tar archives that are cut, damaged, beyond a limit, or changed under an open reader."""

import os
import random
import warnings

import pytest

import tfd
from tests.support import cut, flip, run_python
from tests.support.tar import (
    END,
    SPARSE_FORMATS,
    base256,
    by_key,
    by_position,
    content,
    hardlink,
    header,
    long_name,
    member,
    members,
    padded,
    parsed,
    pax,
    record,
    sample,
    sparse,
    store,
    write_tar,
)

pytestmark = pytest.mark.filterwarnings("error::tfd.DataWarning")

# Four samples of two members; a member takes 1024 bytes.
BODY = members(*(f"{key}.{field}" for key in "abcd" for field in "xy"))
WHOLE = [sample(key, "x", "y") for key in "abcd"]


@pytest.fixture(params=[".tar", ".tar.gz"])
def path(request, tmp_path):
    return tmp_path / f"a{request.param}"


@pytest.fixture(params=[by_key, by_position])
def read(request):
    return request.param


def flipped(data, offset):
    return data[:offset] + bytes([data[offset] ^ 0x11]) + data[offset + 1 :]


def skipping(read, path):
    with pytest.warns(tfd.DataWarning, match="(?i)skipped"):
        return read(path, on_corrupt="skip")


def refused(path, match=None):
    """The parser and the index both refuse the file, and name it."""
    for read in (parsed, by_key):
        with pytest.raises(tfd.CorruptDataError, match=match) as caught:
            read(path)
        assert caught.value.path == str(path) and str(path) in str(caught.value)
    return caught.value


# Damage found by the scan


@pytest.mark.parametrize("into", [1, 100, 511, 512, 515, 1023])
@pytest.mark.parametrize("number", [4, 5])
def test_a_cut_inside_a_member(path, number, into):
    store(path, BODY[: 1024 * number + into])
    assert refused(path, "truncated").offset == 1024 * number
    assert skipping(by_key, path) in (WHOLE[:1], WHOLE[:2])


@pytest.mark.parametrize("blocks", [long_name("b.x"), pax({"path": "b.x"})], ids=["gnu", "pax"])
@pytest.mark.parametrize("end", [b"", END], ids=["cut", "ended"])
def test_an_extended_header_without_its_member(path, blocks, end):
    assert refused(store(path, members("a.x") + blocks + end)).offset >= 1024


@pytest.mark.parametrize("field", [0, 130, 150, 156, 511])
@pytest.mark.parametrize("number", [2, 3, 7])
def test_a_bad_header(path, number, field):
    store(path, flipped(BODY, 1024 * number + field) + END)
    assert refused(path).offset == 1024 * number


@pytest.mark.parametrize("number", range(12))
def test_skipping_never_gives_half_a_sample(path, read, number):
    keys = "abcdef"
    body = members(*(f"{key}.{field}" for key in keys for field in "xy"))
    found = skipping(read, store(path, flipped(body, 1024 * number) + END))
    whole = [sample(key, "x", "y") for key in keys]
    assert [one for one in found if one not in whole] == []
    assert all(one in found for at, one in enumerate(whole) if abs(at - number // 2) > 1)


def test_skipping_never_gives_half_of_a_scattered_sample(path, read):
    body = members(*(f"{key}.{field}" for field in "xy" for key in "abcdef"))
    found = skipping(read, store(path, flipped(body, 1024 * 8) + END))
    assert [one for one in found if one != sample(one["__key__"], "x", "y")] == []


def test_skipping_when_every_sample_has_lost_a_member(path, read):
    body = members("a.x", "a.y", "b.x", "b.y")
    assert skipping(read, store(path, flipped(flipped(body, 1024), 2048) + END)) == []


def test_skipping_when_the_damaged_sample_had_more_fields_than_the_others(path, read):
    body = members("a.x", "b.x", "b.y", "c.x", "d.x")
    found = skipping(read, store(path, flipped(body, 2048) + END))
    assert sample("b", "x") not in found and sample("d", "x") in found


EXTENDED = {
    "gnu": long_name("n" * 120 + ".x") + member("n" * 98 + ".x", b"1"),
    "pax": pax({"path": "é.x"}) + member("?.x", b"1"),
    "pax, as Go shortens names": pax({"path": "né.x"}) + member("n.x", b"1"),
    **{f"sparse {f}": sparse(f, "b.x", 9000, [(1024, b"r" * 512)]) for f in SPARSE_FORMATS},
}


@pytest.mark.parametrize("case", EXTENDED)
def test_skipping_drops_a_member_whose_extended_header_is_lost(tmp_path, case):
    body = members("a.x") + flipped(EXTENDED[case], 101) + members("c.x", "d.x")
    found = skipping(by_key, store(tmp_path / "a.tar", body + END))
    assert [one for one in found if one not in [sample(key, "x") for key in "acd"]] == []
    assert sample("d", "x") in found


def test_skipping_does_not_open_a_tar_inside_the_tar(tmp_path):
    body = (
        members("a.x") + flipped(member("b.x", members("inner.x", "a.x2") + END), 0) + members("c.x", "d.x")
    )
    found = skipping(by_key, store(tmp_path / "a.tar", body + END))
    assert [one for one in found if one not in [sample(key, "x") for key in "acd"]] == []


def test_skipping_is_counted_and_not_passed_on(path):
    store(path, flipped(BODY, 2048) + END)
    for reader in (tfd.TarRandomAccess, tfd.Dataset):
        with pytest.warns(tfd.DataWarning):
            skipped = reader(path, on_corrupt="skip").skipped
        assert skipped.records >= 1 and skipped.bytes >= 1024
        with pytest.raises(tfd.CorruptDataError):
            reader(path)


def test_a_cut_gzip_stream(tmp_path, read):
    path = write_tar(tmp_path / "a.tar.gz", *(f"{key}.{field}" for key in range(200) for field in "xy"))
    cut(path, path.stat().st_size // 2)
    refused(path, "truncated")
    found = skipping(read, path)
    assert 50 < len(found) < 150
    assert found == [sample(str(key), "x", "y") for key in range(len(found))]


@pytest.mark.parametrize("offset", [-1, -6])
def test_a_bad_gzip_trailer_after_the_end_blocks(tmp_path, offset):
    path = store(tmp_path / "a.tar.gz", BODY + bytes(10240))
    flip(path, offset)
    assert refused(path).offset is not None


def test_no_end_blocks(path, read):
    with pytest.warns(tfd.DataWarning, match=path.name) as caught:
        assert read(store(path, BODY)) == WHOLE
    assert len(caught) == 1


@pytest.mark.parametrize("junk", [b"x", b"junk" * 128, bytes(5000) + b"x"], ids=len)
def test_junk_after_the_end(path, junk):
    assert refused(store(path, BODY + END + junk)).offset >= len(BODY)


def test_a_lone_zero_block(path):
    assert refused(store(path, BODY[:2048] + bytes(512) + BODY[2048:] + END)).offset in (2048, 2560)


BAD_HEADERS = {
    "size is not a number": header("b.x", b"0000000zzzz"),
    "size has a 9": header("b.x", b"00000000009") + bytes(512),
    "negative size": header("b.x", b"\xff" * 12),
    **{f"size {n:#x}": header("b.x", base256(n)) for n in (2**40, 2**63 - 1, 2**64 - 512, 2**64, 2**87)},
    **{f"pax size {n}": pax({"size": n}) + header("b.x") for n in (-1, "x", 2**63 - 1, 2**64, 10**40)},
    **{
        f"pax record {text!r}": member("PaxHeader", text, type=b"x") + members("b.x")
        for text in [b"0 a=b\n", b"99 a=b\n", b"x a=b\n", b"6 abc\n", b"6 a=bc", b"1", b"9" * 30 + b" a=b\n"]
    },
}

BAD_SPARSE_MAPS = {
    **{f"sparse {f} past its size": sparse(f, "b.x", 600, [(512, b"r" * 512)]) for f in SPARSE_FORMATS},
    "sparse map beyond its data": pax({"GNU.sparse.size": 9000, "GNU.sparse.map": "0,8000"}) + members("b.x"),
    "sparse map without an end": (
        pax({"GNU.sparse.major": 1, "GNU.sparse.minor": 0, "GNU.sparse.realsize": 9})
        + member("b.x", padded(b"999999999999\n0\n1\n"))
    ),
}


@pytest.mark.parametrize("case", BAD_HEADERS)
def test_nonsense_under_a_right_checksum(path, case):
    store(path, members("a.x") + BAD_HEADERS[case] + BODY[4096:] + END)
    assert refused(path).offset >= 1024
    assert all(one in [sample("a", "x"), *WHOLE[2:]] for one in skipping(by_key, path))


@pytest.mark.parametrize("case", BAD_SPARSE_MAPS)
def test_a_bad_sparse_map(path, case):
    assert refused(store(path, members("a.x") + BAD_SPARSE_MAPS[case] + END), "sparse").offset == 1024


@pytest.mark.parametrize("seed", range(4))
def test_random_damage_gives_only_errors_of_ours(tmp_path, seed):
    rng, runs = random.Random(seed), [(1024 * run, b"r" * 512) for run in range(6)]
    good = members("a.x") + long_name("n" * 200 + ".x") + members("n") + hardlink("h.x", "a.x")
    good += b"".join(sparse(format, f"s{at}.x", 9000, runs) for at, format in enumerate(SPARSE_FORMATS))
    telling = [at for at, byte in enumerate(good) if byte not in b"\0r"]
    outcomes = set()
    for round in range(60):
        data = bytearray(good)
        for at in rng.sample(telling, 2):
            data[at] = rng.choice(b"0179 \n\0,=LKSxg\x80\xff")
            start = at - at % 512
            if good[start + 257 : start + 262] == b"ustar":
                data[start + 148 : start + 156] = b" " * 8
                data[start + 148 : start + 155] = b"%06o\0" % sum(data[start : start + 512])
        path = store(tmp_path / f"{round}.tar", data + END)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                outcomes.add(len(tfd.Dataset(path)) > 0)
            except tfd.CorruptDataError:
                outcomes.add("refused")
                assert len(tfd.Dataset(path, on_corrupt="skip")) <= 8
    assert outcomes == {True, "refused"}


# Limits


@pytest.mark.parametrize("extend", [long_name, lambda name: pax({"path": name})], ids=["gnu", "pax"])
def test_the_limit_on_a_name(path, extend):
    key = "n" * (65_535 - 2)
    assert by_key(store(path, extend(f"{key}.x") + member("n", b"1") + END)) == [{"__key__": key, "x": b"1"}]
    error = refused(store(path, extend(f"n{key}.x") + member("n", b"1") + END), "65,?535")
    assert len(str(error)) < 2000


def test_the_limit_on_a_members_headers(path):
    nine = pax({"comment": b"c" * (9 << 20)})
    assert by_key(store(path, nine + members("a.x") + nine + members("a.y") + END)) == WHOLE[:1]
    refused(store(path, nine + nine + members("a.x") + END), "16 MiB")


@pytest.mark.parametrize("type", [b"x", b"g", b"L", b"K"])
def test_a_huge_extended_header_is_refused_unread(path, type):
    assert (
        refused(store(path, members("a.x") + header("h", 2**32, type) + BODY + END), "16 MiB").offset == 1024
    )


@pytest.mark.parametrize("format", SPARSE_FORMATS)
def test_the_limit_on_a_sparse_member(path, format):
    assert (
        refused(store(path, sparse(format, "a.x", 2**32 + 1, [(0, b"r" * 512)]) + END), "4 GiB").offset == 0
    )


def test_the_limit_on_an_inflated_member(tmp_path):
    path = store(tmp_path / "a.tar.gz", members("a.x") + header("b.x", 2**32 + 1) + bytes(1 << 20))
    assert refused(path, "4 GiB").offset == 1024


# Changes under an open reader


def test_a_header_is_checked_at_each_read(tmp_path, io):
    path = store(tmp_path / "a.tar", BODY + END)
    reader, dataset = tfd.TarRandomAccess(path, io=io), tfd.Dataset(path, io=io)
    for offset in range(3072, 3072 + 512, 7):
        assert reader["b"] == record("b", "x", "y")
        flip(path, offset)
        for attempt in (lambda: reader["b"], lambda: reader.get_feature("b", "y"), lambda: dataset[1]):
            with pytest.raises((tfd.CorruptDataError, tfd.StaleIndexError), match="a.tar"):
                attempt()
        flip(path, offset)


def right_or_refused(reader, key, field, value):
    try:
        return reader.get_feature(key, field) == value
    except (tfd.CorruptDataError, tfd.StaleIndexError):
        return True


@pytest.mark.parametrize("how", ["in place", "replaced", "replaced while closed"])
@pytest.mark.parametrize("style", ["short", "gnu", "pax", "prefix"])
def test_members_that_change_places(path, io, how, style):
    # Only extended headers tell the long names apart; "12" and "21" have the same checksum.
    stem = "" if style == "short" else "n" * 120
    keys = [f"{stem}{number}{'/a' * (style == 'prefix')}" for number in (12, 21)]

    def archive(keys):
        forms = {
            "short": lambda name: header(name, 200),
            "gnu": lambda name: long_name(name) + header(name[:100], 200),
            "pax": lambda name: pax({"path": name}) + header(name[:100], 200),
            "prefix": lambda name: header("a.x", 200, tail=name[:-4].encode()),
        }
        return b"".join(forms[style](f"{key}.x") + padded(content(key, 200)) for key in keys) + END

    reader = tfd.TarRandomAccess(store(path, archive(keys)), io=io)
    assert reader[keys[0]] == {"x": content(keys[0], 200)}
    if how == "in place":
        store(path, archive(keys[::-1]))
    else:
        os.replace(store(path.with_name("new" + path.name), archive(keys[::-1])), path)
    if how == "replaced while closed":
        reader.close()
    assert all(right_or_refused(reader, key, "x", content(key, 200)) for key in keys)


def test_a_link_that_is_pointed_elsewhere(tmp_path, io):
    path = store(tmp_path / "a.tar", members("a.x", "b.x") + hardlink("c.x", "a.x") + END)
    reader = tfd.TarRandomAccess(path, io=io)
    assert reader["c"] == record("a", "x")
    store(path, members("b.x", "a.x") + hardlink("c.x", "a.x") + END)
    assert right_or_refused(reader, "c", "x", content("a.x"))


# The rest of a mapped file's last page reads as zeros, and raises no signal.
SHRINK = """
    import os, sys, tfd
    from tests.support.tar import record, write_tar

    folder, io, size = sys.argv[1], sys.argv[2], int(sys.argv[3])
    keys, step = "abcdef", 512 + size + -size % 512
    start = 4 * step
    places = [0, 1, 300, 511, 512, 513, 512 + size // 2, 511 + size, 512 + size]
    page = -start % 4096
    for at in sorted({*places, *(place for place in (page - 1, page, page + 1) if 0 <= place < step)}):
        path = write_tar(f"{folder}/{at}.tar", *(f"{key}.x" for key in keys), size=size)
        reader, other, dataset = (kind(path, io=io) for kind in [tfd.TarRandomAccess] * 2 + [tfd.Dataset])
        reads = [
            lambda key: reader.get_feature(key, "x"),
            lambda key: other[key]["x"],
            lambda key: dataset[keys.index(key)]["x"],
        ]
        assert all(read(key) == record(key, "x", size=size)["x"] for read in reads for key in keys)
        os.truncate(path, start + at)
        for read in reads:
            for key in "efd":
                try:
                    value = read(key)
                except (tfd.CorruptDataError, tfd.StaleIndexError):
                    continue
                assert value == record(key, "x", size=size)["x"], f"{key}, cut at {at}: {value[-20:]}"
"""


@pytest.mark.parametrize("size", [100, 512, 9000, 300_000])
def test_an_archive_that_shrinks_under_a_reader(tmp_path, io, size):
    run_python(SHRINK, tmp_path, io, size)
