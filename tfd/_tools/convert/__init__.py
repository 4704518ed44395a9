"""Converts tar archives to TFRecord files, and compresses, decompresses or reshards those."""

from tfd._tools.convert.archive import Converted
from tfd._tools.convert.batch import convert

__all__ = ["Converted", "convert"]
