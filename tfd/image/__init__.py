"""What `Dataset.decode_images` can do to an image."""

from tfd.image._ops import CenterCrop, Decode, RandomResizedCrop, Resize

__all__ = ["CenterCrop", "Decode", "RandomResizedCrop", "Resize"]
