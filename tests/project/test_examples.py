import ast
import itertools
import json
import re
from pathlib import Path

import tfd
from tests.support import entry, feature, field, run_example, write_records

ROOT = Path(__file__).resolve().parents[2]


def test_demo_reads_back_what_it_wrote_and_leaves_nothing(tmp_path):
    output = run_example("demo.py", tmp_path, "--records", "1001")
    assert "Indexed 1,001 keys" in output
    assert re.findall(r"^By (\w+): [\d.]+ µs", output, re.MULTILINE) == ["key", "position"]
    assert not list(tmp_path.iterdir())


def test_weather_comes_back_in_batches_of_two(tmp_path):
    assert list(map(ast.literal_eval, run_example("weather.py", tmp_path).splitlines())) == [
        {"temperature_c": [21.5, 16.0], "rainfall_mm": [0.0, 4.25], "will_rain": [0, 1]},
        {"temperature_c": [12.75], "rainfall_mm": [11.5], "will_rain": [1]},
    ]
    assert not list(tmp_path.iterdir())


def test_text_and_image_come_back(tmp_path):
    assert run_example("text_and_image.py", tmp_path).splitlines() == [
        "Caption: A gradient from black to white, 64 × 48",
        "Image: PNG, 64 by 48 pixels",
    ]
    assert not list(tmp_path.iterdir())


def test_drop_leaks_keeps_what_the_test_set_lacks(tmp_path):
    for name, texts in {"train": ["cat", "owl", "dog", "owl"], "test": ["owl", "eel"]}.items():
        with tfd.ShardedWriter(tmp_path / name / "data") as writer:
            writer.write_batch({"key": [f"{name}{n}" for n in range(len(texts))], "text": texts})
    output = run_example("drop_leaks.py", tmp_path, "train", "test", "text", "clean/train")
    assert output == "Kept 2 samples and dropped 2\n"
    assert list(tfd.TFRecordRandomAccess(tmp_path / "clean")) == ["train0", "train2"]


def test_the_wds_pipeline_and_the_loader_give_every_sample(tmp_path):
    lines = run_example("wds_pipeline.py", tmp_path).splitlines()
    assert [sorted(json.loads(line)) for line in lines] == [list(range(8))] * 2
    assert not list(tmp_path.iterdir())


def test_a_packed_mix_stops_on_four_ranks_and_resumes_on_three(tmp_path, monkeypatch):
    # Each token is another number. The sizes give 60 and 20 full rows, so an epoch is all of both corpora.
    numbers = itertools.count(1)
    for name, repeats in (("web", 12), ("code", 4)):
        sizes = [99, 155, 0, 254, 600, 166] * repeats
        write_records(
            tmp_path / f"{name}.tfrecord", [tokens(list(itertools.islice(numbers, n))) for n in sizes]
        )
    seen = []
    for world_size, steps in ((4, ["2"]), (3, [])):
        for rank in reversed(range(world_size)):  # Rank 0 saves the state, so it goes last.
            monkeypatch.setenv("RANK", str(rank))
            monkeypatch.setenv("WORLD_SIZE", str(world_size))
            output = run_example(
                "packed_mix.py", tmp_path, "web.tfrecord", "code.tfrecord", "state.json", *steps
            )
            assert len(output.splitlines()) == (2 if steps else 4)
            seen += [token for line in output.splitlines() for token in json.loads(line)["tokens"]]
    assert sorted(seen) == [0] * 6 * 16 + list(range(1, next(numbers)))


def tokens(values):
    return field(1, entry("tokens", feature(values) or field(3, b"")))
