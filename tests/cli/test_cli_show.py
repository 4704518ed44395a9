"""The page of `tfd show`, and what every command prints to a terminal."""

import base64
import io
import re
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tfd
from tests.support import example, flip, write_records
from tests.support import tfds_metadata as meta
from tests.support.servers import Server
from tests.support.tar import member
from tfd import _page
from tfd.cli import main

MARKUP = "\"'><script>alert(1)<script><img src=x>&amp;"
CONTROLS = "a\x1b[31m\x07\x9b\u202e\rb"
TAGS = "html head meta title style body h1 h2 p section table tr th td div code ul li img bdi"


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.size, self.text, self.images = len(source), "", []
        self.feed(source.decode())

    def handle_starttag(self, tag, attributes):
        assert tag in TAGS.split()
        if tag == "img":
            data = re.fullmatch(r"data:image/\w+;base64,(.*)", dict(attributes)["src"])[1]
            self.images.append(base64.b64decode(data))

    def handle_data(self, data):
        self.text += data + " "


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def show(*words):
    assert main(["show", *map(str, words), "-o", "page.html"]) == 0
    return Page(Path("page.html").read_bytes())


def png(width, height):
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    Image.fromarray(pixels).save(output := io.BytesIO(), "png")
    return output.getvalue()


def write(*records, **options):
    with tfd.TFRecordWriter("a.tfrecord") as writer:
        for record in records:
            writer.write(record, **options)
    return "a.tfrecord"


def tar(*members):
    Path("a.tar").write_bytes(b"".join(member(*entry) for entry in members) + bytes(1024))
    return "a.tar"


def test_values_and_limit(tmp_path):
    first = {"key": "cat", "image": png(400, 200), "x": [0.5, np.nan], "id": 2**63 - 1, "blob": b"\xfe\0"}
    page = show(write(first, {"key": "dog", "bad": png(9, 9)[:60]}, {"key": "eel"}), "-n", 2)
    for part in ("400×200 PNG", "0.5, nan", str(2**63 - 1), "fe 00", "in 1 of 2", "cannot be decoded", "dog"):
        assert part in page.text
    assert "eel" not in page.text
    assert [Image.open(io.BytesIO(data)).size for data in page.images] == [(192, 96)]
    assert not list(tmp_path.glob("*.index"))


@pytest.mark.parametrize("kind", ["tfrecord", "tar", "tfds"])
def test_text_stays_text(tmp_path, kind):
    text = MARKUP + CONTROLS
    if kind == "tfds":
        splits = {"test": [[{text: text.encode()}]]}
        path = meta.prepare(tmp_path / "d", meta.group(**{text: meta.tensor("string")}), splits, version=text)
    else:
        path = (
            tar((f"{MARKUP}.{text[:40]}", text.encode()))
            if kind == "tar"
            else write({"key": text, text: text})
        )
    page = show(path)
    assert MARKUP + r"a\x1b[31m\x07\x9b\u202e\rb" in page.text and not page.images


def test_huge_values_are_cut():
    record = {"t": "€" * 10**6, "n": np.arange(10**5), "many": [str(i) for i in range(10**4)], "k" * 10**5: 1}
    page = show(write(record, feature_lists={"frames": [[png(8, 8 + i % 2)] for i in range(40)] * 50}))
    assert page.size < 30_000 and len(page.images) == 8
    assert "€€€" in page.text and "from 0 to 99999" in page.text and "[1999]" in page.text


def test_a_full_page_ends(monkeypatch, capsys):
    monkeypatch.setattr(_page, "_PAGE_BYTES", 20_000)
    page = show(write(*[{f"f{i}": "x" * 1000 for i in range(30)}] * 50), "-n", 50)
    assert page.size < 30_000 and "more features" in page.text and "full" in capsys.readouterr().err


def test_without_pillow(monkeypatch):
    small = png(8, 8)
    path = tar(("a.png", small), ("b.png", png(400, 400)))
    monkeypatch.setattr("tfd._page.pillow", lambda: __import__("absent_pillow"))
    page = show(path)
    assert page.images == [small] and "pillow>=" in page.text


def test_every_sample_file(samples, expected):
    paths = [*samples.glob("tfds/*/*"), *samples.glob("tfrecord/*"), *samples.glob("tar/webdataset*")]
    for path in paths:
        empty = expected.get(str(path.relative_to(samples)), {}).get("records") == 0
        assert ("0 samples shown" if empty else "#0") in show(path, "-n", 1).text, path


def test_episodes_and_class_names(tmp_path):
    steps = meta.group(image=meta.node("image_feature.Image", "image"), action=meta.tensor("float32", 2))
    label = meta.node("class_label_feature.ClassLabel", "classLabel", numClasses="2")
    features = meta.group(steps=meta.sequence(steps, "dataset_feature.Dataset"), label=label)
    episode = {"steps/image": [png(4, 4), png(5, 5)] * 150, "steps/action": [0.25] * 600, "label": 1}
    path = meta.prepare(tmp_path / "d", features, {"train": [[episode] * 3]})
    (path / "label.labels.txt").write_text("no\n<yes>\n")
    page = show(path, "--split", "train[1:]")
    assert len(page.images) == 16 and "1 (<yes>)" in page.text and "shape (300, 2)" in page.text


def test_url_to_stdout(capsysbinary):
    with Server() as server:
        url = server.add("a.tfrecord", Path(write({"key": "remote"}, b"\xff\xfe")).read_bytes())
        assert main(["show", url + "?token=hidden"]) == 0
    text = Page(capsysbinary.readouterr().out).text
    assert "remote" in text and "not an Example" in text and "hidden" not in text


def test_failures_write_nothing():
    path = Path(write({"key": "a"}))
    before = path.read_bytes()
    assert main(["show", str(path), "-o", str(path)]) == 2 and path.read_bytes() == before
    flip(path, 14)
    assert main(["show", str(path), "-o", "page.html"]) == 1 and not Path("page.html").exists()


@pytest.mark.parametrize(
    "line",
    [
        "list R",
        "list T",
        "cat R",
        "cat T",
        "keys R",
        "keys T",
        "info R",
        "info T",
        "info D",
        "info R --json",
        "extract R K",
        "extract T K",
        "extract R xK",
        "get R:K:K",
        "get R:K:K --raw",
        "get R:K:x",
        "prebuild R",
        "prebuild D",
        "convert T",
        "verify B",
        "verify B --json",
        "repair B -o K",
        "show R",
        "show R -o K",
        "show R -o -",
        "cat B",
        "cat R K",
        "install-skill --dir K",
        "repair B K -o x",
        "list R --K",
    ],
)
def test_terminals_get_no_controls(tmp_path, monkeypatch, capsys, line):
    monkeypatch.setenv("PYTHON_COLORS", "0")  # From Python 3.14, argparse colours its own words.
    key = "k" + CONTROLS
    names = {"K": key, "R": f"{key}.tfrecord", "B": f"{key}-bad.tfrecord", "T": f"{key}.tar", "D": f"{key}.d"}
    for name in "RB":
        write_records(Path(names[name]), [example({"key": key.encode(), key: key.encode()})])
    flip(Path(names["B"]), 14)
    Path(tar((f"{key}.{key}", key.encode()))).rename(names["T"])
    meta.prepare(tmp_path / names["D"], meta.group(**{key: meta.tensor("int64")}), {"train": [[{key: 1}]]})
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    try:
        main([re.sub("[KRBTD]", lambda found: names[found[0]], word) for word in line.split()])
    except SystemExit as stop:
        assert stop.code == 2
    printed = "".join(capsys.readouterr())
    assert printed and not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]", printed)


@pytest.mark.parametrize(
    ("name", "output"), [("d.tfrecord", "d.tfrecord"), ("d", "d"), ("d.tfrecord", "absent/../d.tfrecord")]
)
def test_the_page_never_replaces_data_even_if_that_is_damaged(tmp_path, capsys, name, output):
    path = write_records(tmp_path / name, [example(key="a"), example(key="b")])
    flip(path, 9)
    before = path.read_bytes()
    assert main(["show", str(path), "--on-corrupt", "skip", "-o", f"{tmp_path}/{output}"]) == 2
    assert "holds data" in capsys.readouterr().err and path.read_bytes() == before
    for _ in range(2):
        assert main(["show", str(path), "--on-corrupt", "skip", "-o", f"{tmp_path}/page.html"]) == 0
