"""Read tar shards with a WebDataset pipeline, and then with a Loader, which shuffles globally and resumes."""

import tempfile

import tfd
import tfd.wds as wds  # was: import webdataset as wds

with tempfile.TemporaryDirectory() as folder:
    with wds.ShardWriter(f"{folder}/train-%d.tar", maxcount=4) as writer:
        for n in range(8):
            writer.write({"__key__": f"sample{n}", "txt": f"caption {n}", "cls": n})
    shards = folder + "/train-{0..1}.tar"

    pipeline = wds.WebDataset(shards, shardshuffle=True).shuffle(100).decode().to_tuple("txt", "cls")
    print([label for _, label in pipeline])

    loader = tfd.Loader(tfd.Dataset(shards).map(wds.Decoder()), batch_size=4)
    print([label for batch in loader for label in batch["cls"].tolist()])
