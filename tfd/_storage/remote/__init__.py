"""The stores behind URLs, through fsspec."""
