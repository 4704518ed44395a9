"""The recipes in docs/guides/writing.md, run as they stand."""

import json
import re
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet

import tfd

PAGE = Path(__file__).parents[2] / "docs/guides/writing.md"


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(prefix):
    """Run the recipe that writes this prefix, and return the rows of its shards."""
    blocks = re.findall(r"(?ms)^```python\n(.*?)^```", PAGE.read_text())
    (code,) = [block for block in blocks if f'"{prefix}"' in block]
    exec(code, {})
    features = tfd.infer_features("shards", arrow_nulls=True)
    scan = tfd.read_tfrecords("shards", features=features, file_path_column=None, arrow_nulls=True)
    return scan.to_arrow().read_all().to_pylist()


def test_images():
    names = ["cat/1.jpg", "cat/more/1.PNG", "dog/1.jpg"]
    for name in [*names, "dog/notes.txt", "README"]:
        Path("images", name).parent.mkdir(parents=True, exist_ok=True)
        Path("images", name).write_bytes(name.encode() * 2)
    assert run("shards/images") == [
        {"key": name.encode(), "label": label, "image": name.encode() * 2}
        for name, label in zip(names, [0, 0, 1], strict=True)
    ]
    assert tfd.TFRecordRandomAccess("shards").get_feature("dog/1.jpg", "label") == 1


def test_json_lines():
    lines = [{"key": "2020-01-01", "score": 1, "tokens": [1, 2]}, {"key": "b", "tokens": []}]
    lines += [{"key": "c", "score": 0.5, "tokens": None}]
    # The padding puts the lines in more than one block.
    Path("text.jsonl").write_text("".join(json.dumps(line) + " " * (2 << 20) + "\n" for line in lines))
    assert run("shards/text") == [{"score": None, **line, "key": line["key"].encode()} for line in lines]


def test_parquet():
    rows = [
        {"key": b"%d" % n, "n": n % 3 or None, "image": {"bytes": b"x" * (n % 4)} if n % 5 else None}
        for n in range(2500)
    ]
    Path("tables").mkdir()
    parquet.write_table(pa.Table.from_pylist(rows[:2200]), "tables/0.parquet", row_group_size=1500)
    parquet.write_table(pa.Table.from_pylist(rows[2200:]), "tables/1.parquet")
    assert run("shards/table") == pa.Table.from_pylist(rows).flatten().to_pylist()
