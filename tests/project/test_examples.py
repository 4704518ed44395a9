import ast
import re
from pathlib import Path

from tests.support import run_example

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
