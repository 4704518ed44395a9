"""How `tfd extract` and `tfd get` present a feature: images as files, the rest as lines."""

from __future__ import annotations

import hashlib
import re

from tfd._storage.atomic import AtomicFile
from tfd._storage.local import local
from tfd._storage.outputs import back_up
from tfd._storage.store import Location
from tfd.cli import _console as console
from tfd.cli._records import Feature, as_text, image_format

_UNSAFE_IN_NAME = re.compile(r"[/\\\x00-\x1f\x7f-\x9f\udc80-\udcff]|^\.(?=\.?/)")
_LONGEST_STEM = 245  # bytes; file systems allow 255 with the extension


def _safe_stem(stem: str) -> str:
    """Make `stem` one path component. Percent escapes keep the keys `a/b` and `a_b` apart."""
    stem = _UNSAFE_IN_NAME.sub(
        lambda found: "".join(f"%{byte:02X}" for byte in found[0].encode("utf-8", "surrogateescape")), stem
    )
    encoded = stem.encode()
    if len(encoded) <= _LONGEST_STEM:
        return stem
    digest = hashlib.sha256(encoded).hexdigest()[:12]
    return f"{encoded[: _LONGEST_STEM - len(digest) - 1].decode(errors='ignore')}-{digest}"


class Display:
    """Presents the features of the record with one key."""

    def __init__(self, key: str, output_dir: Location | None) -> None:
        self._key = key
        self._output_dir = output_dir or local("")
        self._stems: set[str] = set()

    def feature(self, name: str, feature: Feature, step: int | None = None) -> None:
        """Show one feature, or one step of a feature list."""
        kind, values = feature
        label = name if step is None else f"{name}[{step}]"
        if kind != "bytes" or not values:
            console.line(f"Feature '{label}' ({kind or 'empty'}): {list(values)}")
            return
        for i, value in enumerate(values):
            extension = image_format(value)
            if extension in ("jpeg", "png", "gif"):
                path = self._save(f"{name}_{i}" if step is None else f"{name}_{step}_{i}", extension, value)
                console.line(f"Saved image content from feature '{label}' to {path}")
            elif (text := as_text(value)) is not None:
                print(console.shown(f"Feature '{label}[{i}]' (text):"), console.shown(text, keep="\n\t"))
            else:
                console.line(f"Feature '{label}[{i}]' (binary): {len(value)} bytes")

    def _save(self, name: str, extension: str, data: bytes) -> Location:
        stem = _safe_stem(f"{self._key}_{name}")
        while stem in self._stems:  # feature `a_0` and step 0 of feature list `a`
            stem += "_"
        self._stems.add(stem)
        if self._output_dir.path:
            self._output_dir.store.make_folder(self._output_dir)
        path = self._output_dir.child(f"{stem}.{extension}")
        existed = path.is_file()
        if existed and _holds(path, data):
            return path
        with AtomicFile(path, replace=existed) as output:
            output.file.write(data)
            if existed:  # The name comes from the data, so the user has not asked to lose this file.
                console.warn(f"{path} held other data, which is now in {back_up(path)}")
        return path


def _holds(path: Location, data: bytes) -> bool:
    with path.open() as file:
        return file.size == len(data) and file.read_at(0, len(data)) == data
