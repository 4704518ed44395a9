"""Bytes: from inputs to a list of files, and from a file to its ranges and records. Private."""
