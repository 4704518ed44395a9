"""One feature of all samples, read once and then kept in a companion of the index."""
