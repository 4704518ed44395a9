"""Records in order, with no index. Private; `tfd` exports the public names."""
