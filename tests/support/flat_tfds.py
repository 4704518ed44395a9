"""A small flat TFDS dataset."""

import json

import tfd

CLASSES = "tensorflow_datasets.core.features."


def node(kind, **body):
    return {"pythonClassName": CLASSES + kind, **body}


def make(folder, first=0, dtype="int64", pad=0, **splits):
    """Examples whose ids count up from `first`, through all splits."""
    folder.mkdir(parents=True)
    features = {
        "id": node("Tensor", tensor={"shape": {}, "dtype": dtype}),
        "label": node("ClassLabel", classLabel={"numClasses": "2"}),
        "meta": node("FeaturesDict", featuresDict={"features": {"text": node("Text", text={})}}),
    }
    splits = splits or {"train": [7, 0, 10, 3], "test": [4]}
    info = {
        "name": "toy",
        "version": "1.0.0",
        "splits": [{"name": name, "shardLengths": list(map(str, sizes))} for name, sizes in splits.items()],
        "supervisedKeys": {"tuple": {"items": [{"featureKey": "meta"}, {"featureKey": "label"}]}},
    }
    (folder / "features.json").write_text(
        json.dumps(node("FeaturesDict", featuresDict={"features": features}))
    )
    (folder / "dataset_info.json").write_text(json.dumps(info))
    (folder / "label.labels.txt").write_text("even\nodd\n")
    for name, sizes in splits.items():
        for number, size in enumerate(sizes):
            with tfd.TFRecordWriter(folder / f"toy-{name}.tfrecord-{number:05}-of-{len(sizes):05}") as out:
                for i in range(first, first + size):
                    out.write({"id": i, "label": i % 2, "meta/text": b"t%d" % i + b" " * pad})
            first += size
    return folder
