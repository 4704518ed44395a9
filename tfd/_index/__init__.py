"""The index, which every format shares. docs/internals/index-format.md describes its file."""
