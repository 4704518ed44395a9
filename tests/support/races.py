"""Lets a rival act at a chosen moment, which is told by a store's calls and by what is on the disk."""

import fcntl
import os

from tfd._storage.store import Location


def interpose(monkeypatch, store, name, action, after=False, when=lambda location: True):
    """Run `action` once, before or after a store's first such call whose location satisfies `when`."""
    original = getattr(store, name)

    def wrapper(*args, **options):
        if not when(next(each for each in args if isinstance(each, Location))):
            return original(*args, **options)
        monkeypatch.setattr(store, name, original)
        if not after:
            action()
        result = original(*args, **options)
        if after:
            action()
        return result

    monkeypatch.setattr(store, name, wrapper)


def is_writing(folder):
    return any(folder.glob(".*.tfd-tmp"))


def is_locked(path):
    if not path.exists():
        return False
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False


def is_marked(output):
    """Whether convert has left its mark, in either of its two forms."""
    attributes = os.listxattr(output) if hasattr(os, "listxattr") and output.exists() else []
    return "user.tfd.converted.1" in attributes or any(output.parent.glob(f".{output.name}.converted.1.json"))
