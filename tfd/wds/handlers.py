"""Error handlers. Given an exception, one raises it, returns true to skip the item, or false to stop."""

from __future__ import annotations

import warnings


def reraise_exception(exn: Exception) -> bool:
    """Let the exception through. This is every stage's default."""
    raise exn


def ignore_and_continue(exn: Exception) -> bool:
    """Skip the item silently."""
    return True


def ignore_and_stop(exn: Exception) -> bool:
    """End the stage silently."""
    return False


def warn_and_continue(exn: Exception) -> bool:
    """Warn, and skip the item."""
    warnings.warn(f"{type(exn).__name__}: {exn}", stacklevel=2)
    return True


def warn_and_stop(exn: Exception) -> bool:
    """Warn, and end the stage."""
    warnings.warn(f"{type(exn).__name__}: {exn}", stacklevel=2)
    return False
