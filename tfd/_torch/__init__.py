"""The parts of `tfd.torch`."""
