"""Which frames `Dataset.decode_video` takes from a video."""

from tfd.video._clips import EvenFrames, RandomClip

__all__ = ["EvenFrames", "RandomClip"]
