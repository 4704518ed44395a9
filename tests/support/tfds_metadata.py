"""Writes small prepared TFDS directories without TFDS."""

import json

from tests.support import example, write_records

MODULE = "tensorflow_datasets.core.features."


def node(name, field, **body):
    return {"pythonClassName": MODULE + name, field: body}


def tensor(dtype, *shape, **more):
    sizes = {"dimensions": [str(size) for size in shape]}
    return node("tensor_feature.Tensor", "tensor", dtype=dtype, shape=sizes, **more)


def group(**features):
    return node("features_dict.FeaturesDict", "featuresDict", features=features)


def sequence(feature, name="sequence_feature.Sequence"):
    return node(name, "sequence", feature=feature, length="-1")


def prepare(folder, features, splits, **info):
    """`splits` has for each name a list of shards, each a list of stored examples."""
    folder.mkdir(parents=True, exist_ok=True)
    listed = []
    for name, shards in splits.items():
        listed.append({"name": name, "shardLengths": [str(len(shard)) for shard in shards]})
        for number, shard in enumerate(shards):
            path = folder / f"toy-{name}.tfrecord-{number:05}-of-{len(shards):05}"
            write_records(path, [example(stored) for stored in shard])
    (folder / "dataset_info.json").write_text(json.dumps({"name": "toy", "splits": listed} | info))
    (folder / "features.json").write_text(json.dumps(features))
    return folder


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def flat(tree, path=""):
    if not isinstance(tree, dict):
        return {path[1:]: tree}
    return {key: leaf for name in tree for key, leaf in flat(tree[name], f"{path}/{name}").items()}


def plain(value):
    """Python values alone, in dicts and lists."""
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if hasattr(value, "to_list"):
        return plain(value.to_list())
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    return [plain(item) for item in value] if isinstance(value, list) else value
