"""Store a text and a PNG image as bytes features, and read them back. Needs `pip install pillow`."""

import argparse
import io
import tempfile
from pathlib import Path

from PIL import Image

import tfd

CAPTION = "A gradient from black to white, 64 × 48"
FEATURES = {"caption": tfd.FixedLenFeature([], "string"), "image": tfd.FixedLenFeature([], "bytes")}


def round_trip(path: Path) -> None:
    png = io.BytesIO()
    Image.linear_gradient("L").resize((64, 48)).save(png, "PNG")

    # Text is stored as UTF-8. An image stays in its file format: as an array, it would be a list of integers.
    with tfd.TFRecordWriter(path) as writer:
        writer.write({"caption": CAPTION, "image": png.getvalue()})

    for record in tfd.read_records(path):
        sample = tfd.parse_single_example(record, FEATURES)
        image = Image.open(io.BytesIO(sample["image"]))
        print("Caption:", sample["caption"].decode())
        print(f"Image: {image.format}, {image.width} by {image.height} pixels")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", nargs="?", type=Path, help="keep the TFRecord file here")
    with tempfile.TemporaryDirectory() as folder:
        round_trip(parser.parse_args().output or Path(folder, "text_and_image.tfrecord"))
