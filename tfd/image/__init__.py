"""What `Dataset.decode_images` can do to an image."""

from tfd.image._masks import Mask
from tfd.image._ops import CenterCrop, Cover, Decode, RandomResizedCrop, Resize

__all__ = ["CenterCrop", "Cover", "Decode", "Mask", "RandomResizedCrop", "Resize"]
