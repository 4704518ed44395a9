"""The nodes that a Dataset is made of: files at the leaves, and views over them. Private."""
