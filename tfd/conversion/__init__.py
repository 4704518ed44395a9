"""Converts tar archives to TFRecord files."""

from tfd.conversion.archive import Converted
from tfd.conversion.batch import convert

__all__ = ["Converted", "convert"]
