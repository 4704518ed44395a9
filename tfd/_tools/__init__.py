"""Checking a dataset, and saving what is intact of a file. Private; `tfd` exports the public names."""
