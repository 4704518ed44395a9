"""Coverage-guided fuzzing of the parsers. `make fuzz` runs it."""
