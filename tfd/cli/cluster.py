"""The Ray cluster that `--ray` asks for."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tfd.ray import Cluster


@contextlib.contextmanager
def connected(args: argparse.Namespace) -> Iterator[Cluster | None]:
    """None without the option."""
    if args.ray is None:
        yield None
        return
    from tfd.ray import Cluster

    with Cluster(args.ray, args.workers) as cluster:
        yield cluster
