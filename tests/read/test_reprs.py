"""What a Dataset and a Loader show at a prompt and in a notebook."""

import html
import re

import numpy as np
import pytest

import tfd


@pytest.fixture
def ds(tmp_path):
    with tfd.TFRecordWriter(path := str(tmp_path / "a.tfrecord")) as writer:
        for i in range(8):
            writer.write({"key": f"k{i}", "<i>\x1b": "<script>"})
    return tfd.Dataset(path)


def test_a_dataset_shows_files_features_and_views(ds):
    assert f"<Dataset: 8 samples; 1 file: {ds.files[0]}; features include: <i>\\x1b, key; " in repr(ds)
    view = tfd.concat([ds[:2].map(lambda _: 1 / 0), ds])
    assert "10 samples" in repr(view) and "views: slice, map, concat;" in repr(view)


def test_a_loader_shows_settings_and_position(ds):
    loader = tfd.Loader(ds, 2, seed=7, threads=0)
    for number, _ in enumerate(loader):
        assert f"epoch 0, position {2 * number + 2}; {ds!r}" in repr(loader)
    assert repr(loader).startswith("<Loader: batch_size=2, shuffle=True, seed=7,")


def test_a_notebook_shows_the_first_samples_as_text(ds):
    def page(view):
        return html.unescape(
            re.fullmatch(r'<iframe sandbox [^<>]*srcdoc="([^"<>]*)"></iframe>', view._repr_html_())[1]
        )

    assert "k2" in page(ds) and "k3" not in page(ds)
    assert "&lt;script&gt;" in page(ds) and "<script" not in page(ds) and "<i>" not in page(ds)
    assert page(ds[:1].map(lambda _: np.zeros((2, 4, 4, 3), np.uint8))).count("<img ") == 2
    assert "0 samples shown" in page(ds[:0])
    odd = page(ds.map(lambda _: {"a": ("<b>", None, 1.5, np.array(["é"])), 3: {"c": {"<u>"}}}))
    assert all(part in odd for part in ("&lt;b&gt;", "None", "1.5", "é", "3/c", "&lt;u&gt;"))


def test_a_notebook_shows_the_repr_of_records_that_are_not_examples(tmp_path):
    with tfd.TFRecordWriter(path := tmp_path / "a.tfrecord") as writer:
        writer.write(b"\xff\xff")
    assert tfd.Dataset(path)._repr_html_() is None
