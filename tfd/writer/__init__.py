"""Writes datasets."""

from tfd.writer.tf_writer import TFRecordWriter

__all__ = ["TFRecordWriter"]
