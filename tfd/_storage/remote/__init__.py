"""Files behind URLs, through fsspec."""

from tfd._storage.remote.urls import Url, is_url

__all__ = ["Url", "is_url"]
