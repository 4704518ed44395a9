"""The file formats. `format.py` says what one provides."""

from tfd._formats.format import Format
from tfd._formats.tar_format import TAR
from tfd._formats.tfrecord_format import TFRECORD

__all__ = ["FORMATS", "TAR", "TFRECORD", "Format"]

FORMATS: tuple[Format, ...] = (TFRECORD, TAR)  # In the order that a file is tested for them.
