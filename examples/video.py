"""Read one epoch of random clips from tar shards of "mp4" files. Needs tfd's video and image extras.

python examples/video.py videos/
"""

import sys

import tfd

clip = tfd.video.RandomClip(8, stride=2, op=tfd.image.RandomResizedCrop(112, flip=True))
clips = tfd.Dataset(sys.argv[1]).decode_video({"mp4": clip})
for batch in tfd.Loader(clips, batch_size=4):
    print(batch["mp4"].shape)  # batch, time, height, width, RGB
