"""`WDS_SECURE`, the switch that forbids whatever lets a URL or a shard run code."""

from __future__ import annotations

import os

from tfd.errors import InputError


def refuse_if_secure(what: str) -> None:
    if os.environ.get("WDS_SECURE", "0") not in ("", "0"):
        raise InputError(f"WDS_SECURE is set, which forbids {what}. Unset it to allow that.")
