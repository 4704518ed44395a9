"""Converts tar archives to TFRecord files, and compresses, decompresses or reshards those."""

from tfd._tools.convert.batch import convert
from tfd._tools.convert.transaction import Converted

__all__ = ["Converted", "convert"]
