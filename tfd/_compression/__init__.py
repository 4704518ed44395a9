"""Compressed files: decoders, reading in order, seek points, and reading by offset. Private."""
