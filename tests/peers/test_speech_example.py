"""examples/speech.py, from a server on loopback."""

import json
import runpy
import sys

import pytest

from tests.read.test_headers import archive, sound
from tests.support import ROOT
from tests.support.servers import Server

transformers = pytest.importorskip("transformers")


@pytest.fixture
def train(tmp_path, monkeypatch, capsys):
    samples = [{"flac": sound(8000 + 900 * n), "txt": b"it's " + b"ab"[: n % 3]} for n in range(12)]
    samples += [{"wav": sound(8000, "WAV", 8000, 2), "txt": b"stereo"}, {"flac": b"", "txt": b"empty"}]

    def run(checkpoint, steps, *more):
        options = ["--steps", str(steps), "--batch-seconds", "3", "--learning-rate", "0.02", *more]
        monkeypatch.setattr(sys, "argv", ["speech.py", url, str(tmp_path / checkpoint), *options])
        runpy.run_path(str(ROOT / "examples/speech.py"), run_name="__main__")
        return list(map(json.loads, capsys.readouterr().out.splitlines()))

    with Server() as server:
        url = server.add("speech.tar", archive(samples))
        yield run


def test_a_stopped_run_goes_on_with_the_same_losses(train):
    whole = train("whole.pt", 12)
    assert train("parts.pt", 2) + train("parts.pt", 7) + train("parts.pt", 12) == whole
    assert [line["step"] for line in whole] == list(range(1, 13))
    assert all(rows * samples <= 3 * 16000 for rows, samples in (line["shape"] for line in whole))
    per_row = [line["loss"] / line["shape"][0] for line in whole]
    assert sum(per_row[-4:]) < sum(per_row[:4]) / 2


def test_a_saved_model_is_fine_tuned(train, tmp_path):
    example = runpy.run_path(str(ROOT / "examples/speech.py"))
    letters = {letter.replace(" ", "|"): n for n, letter in enumerate(example["LETTERS"])}
    (vocabulary := tmp_path / "vocab.json").write_text(json.dumps(letters))
    transformers.Wav2Vec2CTCTokenizer(str(vocabulary), pad_token="_").save_pretrained(tmp_path / "model")
    example["load_model"](None)[0].save_pretrained(tmp_path / "model")
    assert all(line["loss"] > 0 for line in train("run.pt", 2, "--model", str(tmp_path / "model")))
