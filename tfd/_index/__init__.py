"""The index: its file format, name, freshness, build and lock. Private; see docs/internals/index-format.md."""

from tfd._index.prebuild import Summary, prebuild, summarize
from tfd._index.scanning import default_workers

__all__ = ["Summary", "default_workers", "prebuild", "summarize"]
