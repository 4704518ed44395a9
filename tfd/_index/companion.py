"""A further table about an index's data, built on demand and kept in a file beside the index."""

from __future__ import annotations

import hashlib
import logging
import os
import shlex
from collections.abc import Callable

from tfd import _core
from tfd._index import naming
from tfd._index.container import Container, ContainerWriter, ForeignFile, replacement
from tfd._index.layout import Index
from tfd._index.opening import build_locked
from tfd._index.request import Request, cache_of
from tfd.errors import StaleIndexError

_log = logging.getLogger("tfd")


def open_companion(
    request: Request,
    index: Index,
    topic: str,
    recipe: str,
    write: Callable[[ContainerWriter], None],
    verify: bool = False,
) -> Container:
    """Open the table on `topic`, or have `write` build it. `verify` checks every block now.

    `recipe` is all that the table depends on beside the data.
    """
    meta = f"{topic} {index.content} {recipe}".encode()
    digest = hashlib.blake2b(f"{topic} {recipe}".encode(), digest_size=4).hexdigest()
    plain = f"{naming.companion_stem(index.path)}.{topic}-{digest}.index"
    name = plain if plain.startswith("_") else naming.prefix(request) + plain
    folders = dict.fromkeys([os.path.dirname(index.path), cache_of(request.paths[0].folder).rstrip("/")])
    paths = [os.path.join(folder, name) for folder in folders]
    read_only = [os.path.join(folder, plain) for folder in folders if plain != name]
    foreign = set()

    def usable(path: str) -> Container | None:
        try:
            found = Container(path)
            if found.array("recipe", "u1").tobytes() == meta and (not verify or found.is_valid()):
                return found
        except ForeignFile:
            foreign.add(path)
        except (OSError, _core.IndexFault):
            pass
        return None

    def build(path: str) -> Container | None:
        if usable(path) or path in foreign:
            return None
        _log.info("building %s", path)
        with replacement(path) as file:
            out = ContainerWriter(file.file)
            write(out)
            out.add("recipe", [meta])
            out.finish()
        return Container(path)

    while not (table := next(filter(None, map(usable, paths + read_only)), None)):
        if request.build == "never":
            raise StaleIndexError(
                f'No usable index of {topic} at {name}, and build="never". Build it with: '
                f"tfd prebuild {shlex.quote(request.root)}"
            )
        free = [path for path in paths if path not in foreign]
        if table := build_locked(request, free, build, name, "Set TFD_CACHE_DIR to a writable folder"):
            break
    return table
