"""TFRecord framing, tar, and telling them apart by content."""
