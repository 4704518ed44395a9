"""The index: its file format, name, freshness, build and lock. Private; see docs/index-format.md."""

from tfd.index.scanning import default_workers
from tfd.index.summary import Summary, prebuild, summarize

__all__ = ["Summary", "default_workers", "prebuild", "summarize"]
