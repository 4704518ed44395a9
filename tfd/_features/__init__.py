"""Records as features: specs, parsing and encoding. Private; `tfd` exports the public names."""
