"""`WDS_SECURE`, the switch that forbids whatever lets a URL or a shard run code."""

from __future__ import annotations

import os

from tfd.errors import InputError
from tfd.wds import utils


def refuse_if_secure(what: str) -> None:
    if os.environ.get("WDS_SECURE", "0") not in ("", "0"):
        raise InputError(f"WDS_SECURE is set, which forbids {what}. Unset it to allow that.")
    if utils.enforce_security:
        raise InputError(f"wds.utils.enforce_security is set, which forbids {what}. Unset it to allow that.")
