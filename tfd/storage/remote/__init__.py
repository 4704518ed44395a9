"""Files behind URLs, through fsspec."""

from tfd.storage.remote.urls import Url, is_url

__all__ = ["Url", "is_url"]
