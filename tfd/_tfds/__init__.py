"""Prepared TensorFlow Datasets directories, without TensorFlow. Private; `tfd` exports the public names."""
