"""Writes datasets."""

from tfd.writer.sharded import ShardedWriter
from tfd.writer.tf_writer import TFRecordWriter

__all__ = ["ShardedWriter", "TFRecordWriter"]
