"""The index, which every format shares. docs/internals/index-format.md describes its file."""

from tfd._index.prebuild import Summary, prebuild, summarize
from tfd._index.scanning import default_workers

__all__ = ["Summary", "default_workers", "prebuild", "summarize"]
