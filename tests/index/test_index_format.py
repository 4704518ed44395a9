"""The stored format: the documented reader reads it, and frozen indexes still open."""

import re
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

import tfd
from tests.support.tar import write_tar
from tfd import _core
from tfd.pb2 import Example

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def documented():
    names = {}
    exec(
        re.search(r"```python\n(.*?)```", (ROOT / "docs/internals/index-format.md").read_text(), re.S)[1],
        names,
    )
    return names


def write_keys(path, keys):
    with tfd.TFRecordWriter(path) as writer:
        for key in keys:
            example = Example()
            example.features.feature["key"].bytes_list.value.append(key)
            writer.write(example)


def test_the_documented_hash_is_the_kernels(documented):
    for size in range(40):
        key = bytes(range(200, 200 + size))
        assert documented["hash_key"](key) == _core.hash_key(key)


def test_the_documented_reader_finds_keys_in_several_partitions(documented, tmp_path):
    write_keys(tmp_path / "a.tfrecord", (b"a%d" % i for i in range(70_000)))
    write_keys(tmp_path / "b.tfrecord", [b"", b"b", b"a5"])
    with pytest.warns(tfd.DataWarning):
        reader = tfd.TFRecordRandomAccess(tmp_path)
    index = documented["sections"](reader.index_file)
    assert len(index["partitions"]) == 3 * 8
    for key in [b"", b"b", b"a5", *(b"a%d" % i for i in range(0, 70_000, 997))]:
        row, entry = documented["find"](index, key), reader.index[key]
        assert reader.tfrecord_files[row["file"]] == entry["file"]
        assert (row["offset"], row["length"]) == (entry["offset"], entry["length"])
    assert documented["find"](index, b"absent") is None
    text = sum(len(b"a%d" % i) for i in range(70_000))
    assert Path(reader.index_file).stat().st_size <= 48 * 70_003 + text


def test_a_tar_slot_says_where_its_samples_first_header_is(documented, tmp_path):
    write_tar(tmp_path / "a.tar", "a.x", "a.y", "b.x", "c.x", size=700)
    index = documented["sections"](tfd.TarRandomAccess(tmp_path / "a.tar").index_file)
    slots = np.frombuffer(index["last_dot/slots"], _core.SLOT)
    with tarfile.open(tmp_path / "a.tar") as archive:
        starts = [archive.getmember(name).offset for name in ("a.x", "b.x", "c.x")]
    assert sorted(slots["place"][slots["entry"] > 0].tolist()) == starts


def test_a_version_1_index_opens(tmp_path):
    folder = shutil.copytree(ROOT / "tests/data/index-v1", tmp_path / "data")
    with pytest.warns(tfd.DataWarning, match="repeated"):
        reader = tfd.TFRecordRandomAccess(folder, build="never")
    assert reader.get_keys() == ["ant", "bee", "a key longer than sixteen bytes"]
    assert reader.index["ant"]["file"].endswith("1.tfrecord")
    assert [reader.get_feature(key, "key").decode() for key in reader] == reader.get_keys()
    assert len(tfd.Dataset(folder, build="never")) == 4


def test_an_index_from_a_newer_release_is_left_alone(tmp_path, monkeypatch):
    write_keys(tmp_path / "a.tfrecord", [b"a"])
    with monkeypatch.context() as patch:
        patch.setattr("tfd._index.container.VERSION", 2)
        tfd.Dataset(tmp_path)
    newer = (tmp_path / "a.index").read_bytes()
    assert tfd.Dataset(tmp_path).index_file != str(tmp_path / "a.index")
    assert (tmp_path / "a.index").read_bytes() == newer
    with pytest.raises(tfd.InputError, match="newer release"):
        tfd.Dataset(tmp_path, index_file=tmp_path / "a.index")
