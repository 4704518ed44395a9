"""From ImageNet-style TFRecord shards to a training step. Stop it at any time, and run it again to resume.

python examples/imagenet.py 'imagenet/train-*' checkpoint.pt
"""

import os
import sys
from pathlib import Path

import torch
from torch import nn

import tfd
from tfd.torch import DataLoader

shards, checkpoint = sys.argv[1], Path(sys.argv[2])
features = {
    "image/encoded": tfd.FixedLenFeature([], "string"),
    "image/class/label": tfd.FixedLenFeature([], "int64"),
}
ds = tfd.Dataset(shards, features)
ds = ds.decode_images({"image/encoded": tfd.image.RandomResizedCrop(224, flip=True)})
loader = DataLoader(ds, 32, shuffle=True, on_error="skip")  # From a bucket, use shuffle="stream".

torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(3, 16, 16, 16), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 14 * 14, 1001))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
parts = {"model": model, "optimizer": optimizer, "loader": loader}
if checkpoint.exists():
    for name, state in torch.load(checkpoint).items():
        parts[name].load_state_dict(state)

for epoch in range(loader.epoch, 2):
    for batch in loader:
        images = batch["image/encoded"].permute(0, 3, 1, 2) / 255
        losses = nn.functional.cross_entropy(model(images), batch["image/class/label"], reduction="none")
        loss = (losses * batch["__mask__"]).mean()  # The mask is false for a file that could not be decoded.
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        # A real run saves less often. The rename keeps the model and the position in the data together.
        torch.save({name: part.state_dict() for name, part in parts.items()}, f"{checkpoint}.partial")
        os.replace(f"{checkpoint}.partial", checkpoint)
        print(f"Epoch {epoch}: loss {loss.item():.4f}", flush=True)
