"""What `Dataset.decode_audio` can do to a recording."""

from tfd.audio._decoder import Decode, RandomCrop

__all__ = ["Decode", "RandomCrop"]
