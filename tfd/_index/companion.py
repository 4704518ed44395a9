"""A further table about an index's data, built on demand and kept in a file beside the index."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import logging
import os
import shlex
from collections.abc import Callable

from tfd import _core
from tfd._index import naming
from tfd._index.container import Container, ContainerWriter, ForeignFile, replacement
from tfd._index.layout import Index
from tfd._index.lock import try_lock
from tfd._index.opening import NO_WRITING
from tfd._index.request import Request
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
    """`recipe` is all that the table depends on beside the data. `verify` checks every block now."""
    meta = f"{topic} {index.content} {recipe}".encode()
    digest = hashlib.blake2b(f"{topic} {recipe}".encode(), digest_size=4).hexdigest()
    plain = f"{naming.companion_stem(index.path)}.{topic}-{digest}.index"
    name = plain if plain.startswith("_") else naming.prefix(request) + plain
    folders = dict.fromkeys([os.path.dirname(index.path), naming.cache_for(request).rstrip("/")])
    places = [os.path.join(folder, name) for folder in folders]
    read_only = [os.path.join(folder, plain) for folder in folders if plain != name]

    def usable(path: str) -> Container | None:
        with contextlib.suppress(OSError, _core.IndexFault):
            try:
                found = Container(path)
            except ForeignFile:
                if path in places:
                    places.remove(path)
                return None
            if found.array("recipe", "u1").tobytes() == meta and (not verify or found.is_valid()):
                return found
        return None

    while True:
        if found := next(filter(None, map(usable, places + read_only)), None):
            return found
        if request.build == "never":
            raise StaleIndexError(
                f'No usable index of {topic} at {name}, and build="never". Build it with: '
                f"tfd prebuild {shlex.quote(request.root)}"
            )
        if not places:
            raise OSError(
                errno.EACCES, "Cannot write the index. Set TFD_CACHE_DIR to a writable folder", name
            )
        path = places[0]
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with try_lock(path) as mine:
                if mine and usable(path) is None and path in places:
                    _log.info("building %s", path)
                    with replacement(path) as file:
                        out = ContainerWriter(file.file)
                        write(out)
                        out.add("recipe", [meta])
                        out.finish()
                    return Container(path)
        except OSError as error:
            if error.errno not in NO_WRITING or error.filename in request.texts:
                raise
            places.remove(path)
