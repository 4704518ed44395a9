"""Finds the records that two datasets share, and those that differ."""
