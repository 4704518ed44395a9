"""Write three rows of weather data, and read them back in batches of two."""

import argparse
import tempfile
from pathlib import Path

import tfd

ROWS = [
    {"temperature_c": 21.5, "rainfall_mm": 0.0, "will_rain": 0},
    {"temperature_c": 16.0, "rainfall_mm": 4.25, "will_rain": 1},
    {"temperature_c": 12.75, "rainfall_mm": 11.5, "will_rain": 1},
]
FEATURES = {
    "temperature_c": tfd.FixedLenFeature([], "float32"),
    "rainfall_mm": tfd.FixedLenFeature([], "float32"),
    "will_rain": tfd.FixedLenFeature([], "int64"),
}


def round_trip(path: Path) -> None:
    with tfd.TFRecordWriter(path) as writer:
        for row in ROWS:
            writer.write(row)

    for batch in tfd.read_tfrecords(path, features=FEATURES, batch_size=2):
        print({name: batch[name].tolist() for name in FEATURES})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", nargs="?", type=Path, help="keep the TFRecord file here")
    with tempfile.TemporaryDirectory() as folder:
        round_trip(parser.parse_args().output or Path(folder, "weather.tfrecord"))
