"""Write a sample dataset, index it, look records up by key and by position, and print the latency."""

import argparse
import random
import tempfile
import time
from pathlib import Path

import tfd
from tfd.pb2 import Example

SHARDS = 4


def key_of(number: int) -> str:
    return f"sample-{number:07d}"


def caption_of(number: int) -> bytes:
    return f"This is the caption of sample {number}.".encode()


def serialize(number: int) -> bytes:
    example = Example()
    features = example.features.feature
    features["key"].bytes_list.value.append(key_of(number).encode())
    features["label"].int64_list.value.append(number % 10)
    features["caption"].bytes_list.value.append(caption_of(number))
    return example.SerializeToString()


def write_dataset(folder: Path, count: int) -> None:
    for shard in range(SHARDS):
        with tfd.TFRecordWriter(folder / f"demo-{shard:05d}-of-{SHARDS:05d}.tfrecord") as writer:
            for number in range(count * shard // SHARDS, count * (shard + 1) // SHARDS):
                writer.write(serialize(number))


def look_up_by_key(folder: Path, numbers: list[int]) -> None:
    start = time.perf_counter()
    with tfd.TFRecordRandomAccess(folder) as reader:  # builds the index, beside the shards
        print(f"Indexed {len(reader):,} keys in {(time.perf_counter() - start) * 1e3:.0f} ms")

    start = time.perf_counter()
    with tfd.TFRecordRandomAccess(folder) as reader:  # finds the index and maps it
        print(f"Opened again in {(time.perf_counter() - start) * 1e3:.1f} ms")
        keys = [key_of(number) for number in numbers]
        print(f"\nreader.get_feature({keys[0]!r}, 'caption')\n  {reader.get_feature(keys[0], 'caption')!r}\n")

        for key, number in zip(keys, numbers, strict=True):
            if reader.get_feature(key, "caption") != caption_of(number):
                raise SystemExit(f"{key} has the wrong caption")

        start = time.perf_counter()
        for key in keys:
            reader.get_feature(key, "caption")
        print_latency("By key", start, len(keys))


def look_up_by_position(folder: Path, numbers: list[int]) -> None:
    dataset = tfd.Dataset(folder)  # the same index serves both readers
    for number in numbers:
        if Example.FromString(dataset.raw(number)) != Example.FromString(serialize(number)):
            raise SystemExit(f"position {number} has the wrong record")

    start = time.perf_counter()
    for number in numbers:
        dataset.raw(number)
    print_latency("By position", start, len(numbers))


def print_latency(how: str, start: float, count: int) -> None:
    microseconds = (time.perf_counter() - start) / count * 1e6
    print(f"{how}: {microseconds:.2f} µs a lookup ({count:,} at random, CRCs checked, all correct)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=200_000, help="how many to write (default: 200000)")
    count = parser.parse_args().records
    if count < SHARDS:
        parser.error(f"--records must be at least {SHARDS}")

    with tempfile.TemporaryDirectory(prefix="tfd-demo-") as name:
        folder = Path(name)
        write_dataset(folder, count)
        size = sum(path.stat().st_size for path in folder.iterdir())
        print(f"Wrote {count:,} records to {SHARDS} TFRecord files ({size / 1e6:.1f} MB)")
        numbers = random.Random(0).sample(range(count), min(count, 50_000))
        look_up_by_key(folder, numbers)
        look_up_by_position(folder, numbers)


if __name__ == "__main__":
    main()
