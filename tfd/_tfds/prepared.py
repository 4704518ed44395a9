"""Finds a prepared directory, by its path or by `name[/config][:version]`, and reads its metadata."""

from __future__ import annotations

import codecs
import contextlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tfd._formats import TFRECORD
from tfd._formats.sniff import open_window
from tfd._formats.tfrecord import OVERHEAD
from tfd._read.scan.reader import miscount, missing_shard
from tfd._storage.locate import PathLike, locate_absolute
from tfd._storage.store import Location
from tfd._storage.urls import is_url
from tfd._storage.window import FileStream, Window
from tfd._tfds.schema import Feature, Path, Schema, json_field, json_integer, parse_node, rewritten
from tfd._tfds.splits import Instruction, Slice, Split, select
from tfd._util.messages import warn
from tfd.errors import InputError, SchemaError

INFO_FILE = "dataset_info.json"

_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_METADATA_BYTES = 256 << 20
_ORDINARY_COUNT = 1_000_000  # Of the examples in one shard.
_MAX_COMPRESSION_RATIO = 1 << 15

_NAME = re.compile(r"([A-Za-z]\w*)(?:/([\w+.-]+))?(?::((?:\d+|\*)(?:\.(?:\d+|\*)){2}))?")
_VERSION = re.compile(r"\d+\.\d+\.\d+")


def _child(directory: Location, name: str) -> Location:
    """Return a file in a directory, or refuse a name from the metadata that no local file can have."""
    path = directory.child(name)
    try:
        if path.store.is_mounted and b"\0" in os.fsencode(path.path):
            raise InputError(f"{path!r} cannot be a file's name. Restore the dataset's metadata.")
    except UnicodeEncodeError as error:
        raise InputError(
            f"{path!r} cannot be a file's name in {error.encoding}. Use a UTF-8 locale, or set PYTHONUTF8=1."
        ) from None
    return path


def read_text(path: Location) -> str | None:
    """Read a metadata file, or return None if there is none."""
    try:
        with Window(FileStream(path.open())) as window:
            if window.need(_METADATA_BYTES):
                raise InputError(f"{path} is too large to be a dataset's metadata.")
            data = bytes(window.data)
    except (FileNotFoundError, NotADirectoryError):
        return None
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encoding = json.detect_encoding(data) if is_utf16 or path.name.endswith(".json") else "utf-8-sig"
    return data.decode(encoding, "replace")


def read_json(path: Location) -> dict[str, Any] | None:
    text = read_text(path)
    try:
        found = None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        hint = "Run `git lfs pull`" if str(text).startswith("version https://git-lfs") else "Restore the file"
        raise InputError(f"{path} is not valid JSON: {error}. {hint}.") from None
    if text is not None and not isinstance(found, dict):
        raise InputError(f"{path} does not hold a JSON object. Restore the file.")
    return found


class Prepared:
    """The metadata of one version of a dataset. `schema` is None where there is no features.json."""

    def __init__(self, directory: Location) -> None:
        self.directory = directory
        path = _child(directory, INFO_FILE)
        info = read_json(path)
        if info is None:
            raise InputError(
                f"{directory} is not a prepared TFDS directory: it has no {INFO_FILE}. Give the folder of "
                "one version, such as <data_dir>/mnist/3.0.1."
            )
        formats = [json_field(info, "fileFormat") or "tfrecord"]
        formats += others if isinstance(others := json_field(info, "alternativeFileFormats"), list) else []
        if "tfrecord" not in formats:
            raise InputError(
                f"{directory} is in the {formats[0]} format, and tfd reads only tfrecord. Prepare it with "
                "file_format='tfrecord'."
            )
        try:
            self.name, self.version = str(info["name"]), str(json_field(info, "version", ""))
            self.config: str | None = json_field(info, "configName")
            self.splits = {split["name"]: self._split(split) for split in json_field(info, "splits", ())}
        except InputError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            why = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise InputError(f"{path} cannot be read: {why}. Restore the file.") from None
        self.supervised_keys: Any = json_field(info, "supervisedKeys")
        self.schema = self._schema()

    def _split(self, split: Mapping[str, Any]) -> Split:
        listed = json_field(split, "shardLengths", [])
        if not isinstance(listed, list):
            raise ValueError(f"the shardLengths of the split {split['name']!r} are not a list")
        lengths = [json_integer(length) for length in listed]
        if min(lengths, default=0) < 0 or (not lengths and json_integer(json_field(split, "numShards", 0))):
            raise ValueError(f"the split {split['name']!r} has no usable shardLengths")
        width = max(5, len(str(len(lengths))))
        fields = {"DATASET": self.name, "SPLIT": split["name"], "FILEFORMAT": "tfrecord"}
        fields["NUM_SHARDS"] = f"{len(lengths):0{width}}"
        template = json_field(split, "filepathTemplate") or _TEMPLATE
        paths = []
        for shard in range(len(lengths)):
            fields["SHARD_INDEX"] = f"{shard:0{width}}"
            fields["SHARD_X_OF_Y"] = f"{fields['SHARD_INDEX']}-of-{fields['NUM_SHARDS']}"
            name = re.sub(r"\{(\w+)\}", lambda field: fields[field[1]], template)
            if name.startswith("/") or ".." in name.split("/"):
                raise ValueError(f"it names the file {name!r}, which is outside the directory")
            paths.append(_child(self.directory, name))
        if len(set(paths)) < len(paths):
            raise ValueError(f"the split {split['name']!r} gives several shards one name")
        return Split(split["name"], paths, lengths, json_integer(json_field(split, "numBytes", 0)))

    def _schema(self) -> Schema | None:
        path = _child(self.directory, "features.json")
        node = read_json(path)
        if node is None:
            warn(
                f"{self.directory} has no features.json, so features are given as they are stored, undecoded."
            )
            return None
        try:
            return rewritten(parse_node(node), self._with_class_names)
        except SchemaError as error:
            raise SchemaError(f"{path}: {error}") from None

    def _with_class_names(self, path: Path, feature: Feature) -> Feature:
        if feature.kind not in ("ClassLabel", "LabeledImage"):
            return feature
        stem = "-".join(name.replace("/", ".") for name in path)
        labels, text = _child(self.directory, f"{stem}.labels.txt"), ""
        with labels.optional():
            text = read_text(labels) or ""
        names = tuple(name for line in re.split("[\r\n]", text) if (name := line.strip()))
        if names and feature.num_classes not in (None, len(names)):
            raise SchemaError(
                f"it lists {feature.num_classes} classes, and {labels.name} names {len(names)}. Restore the "
                "labels file, or remove it to read without class names."
            )
        return replace(feature, names=names, num_classes=len(names)) if names else feature

    def select(self, split: str | Instruction) -> list[Slice]:
        slices = select(split, self.splits, self.directory.text)
        if not slices:
            raise InputError(
                f"{_child(self.directory, INFO_FILE)} lists no splits. Finish preparing the dataset."
            )
        for part in slices:
            self.require_lengths(part.split)
        return slices

    def require_lengths(self, split: Split) -> None:
        """Refuse a split that lists no shards, which would otherwise read as empty."""
        if not split.lengths:
            raise InputError(
                f"{_child(self.directory, INFO_FILE)} has no shardLengths for the split {split.name!r}. "
                "Finish preparing the dataset, or read the split's files with tfd.Dataset."
            )

    def check(self) -> None:
        """Raise if any split lists no shards, or more examples than its largest shard can hold."""
        for split in self.splits.values():
            self.require_lengths(split)
            listed, path = max(zip(split.lengths, split.paths, strict=True))
            if listed > _ORDINARY_COUNT and path.is_file():
                check_count(path, listed)


def check_count(path: Location, listed: int) -> None:
    """Raise if a shard is too small for a very large listed count. Ordinary counts cost no I/O."""
    if listed <= _ORDINARY_COUNT:
        return
    try:
        with open_window(path, TFRECORD) as window:
            compressed = not isinstance(window.stream, FileStream)
    except FileNotFoundError:
        raise missing_shard(path) from None
    most = path.stat().size * (_MAX_COMPRESSION_RATIO if compressed else 1) // OVERHEAD
    if listed > most:
        raise miscount(path, f"at most {most}", listed)


def _is_prepared(path: Location) -> bool:
    if path.store.is_mounted:
        return path.child(INFO_FILE).is_file()
    if any(mark in path.name for mark in ("*", "{", "@", ".tfrec", ".tar")):
        return False
    with contextlib.suppress(OSError, InputError):  # Reading it as data gives the better error.
        return read_text(_child(locate_absolute(path), INFO_FILE)) is not None
    return False


def prepared_in(paths: Sequence[Location]) -> list[Prepared]:
    """Return the directories if every path is a prepared one, and otherwise none."""
    return [Prepared(locate_absolute(path)) for path in paths] if all(map(_is_prepared, paths)) else []


class NotPrepared(InputError):
    """No directory under `data_dir` answers to the name."""


def _is_name(given: PathLike, fs: Any, data_dir: PathLike | None) -> bool:
    """Return whether an input is to be looked up under `data_dir`, and is not itself a directory."""
    if not isinstance(given, str) or is_url(given) or not _NAME.fullmatch(given):
        return False
    if fs is not None:
        return data_dir is not None
    return not os.path.isfile(os.path.join(given, INFO_FILE))


def _entries(folder: Location) -> list[str]:
    try:
        folders = folder.store.list(folder).folders
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted({each.text.rstrip("/").rpartition("/")[2] for each in folders})


def _versions(folder: Location) -> list[str]:
    """List the versions in a folder, highest first."""
    names = filter(_VERSION.fullmatch, _entries(folder))
    return sorted(names, key=lambda name: tuple(map(int, name.split("."))), reverse=True)


def _configs(folder: Location) -> list[str]:
    names = [name for name in _entries(folder) if not name.startswith(".") and not _VERSION.fullmatch(name)]
    return [name for name in names if _versions(_child(folder, name))]


def _default_config(folder: Location) -> str | None:
    metadata, default = _child(folder, ".config/metadata.json"), None
    with metadata.optional():
        default = (read_json(metadata) or {}).get("default_config_name")
    if isinstance(default, str) and default:
        return default
    configs = []
    with folder.optional():  # A name with a version can be read without the right to list.
        configs = [] if _versions(folder) else _configs(folder)
    if len(configs) > 1:
        raise NotPrepared(
            f"{folder} has no default config. Choose one as name/config, or with config=: "
            f"{', '.join(configs)}."
        )
    return next(iter(configs), None)


def _with_config(text: str, config: str | None) -> str:
    """Put the config into a dataset's name."""
    name, colon, version = text.partition(":")
    name, _, own = name.partition("/")
    if own and config not in (None, own):
        raise InputError(f"{text!r} names one config, and config={config!r} another. Give only one.")
    return text if own or config is None else f"{name}/{config}{colon}{version}"


def _find(text: str, root: Location) -> Location:
    """Return the directory of the highest version that fits the name."""
    name, _, pattern = text.partition(":")
    name, _, config = name.partition("/")
    top = _child(root, name)
    config = config or _default_config(top) or ""
    folder = _child(top, config) if config else top
    exact = _VERSION.fullmatch(pattern)  # It needs no listing, which a web server may not give.
    fits = re.compile((pattern or "*.*.*").replace(".", r"\.").replace("*", r"\d+")).fullmatch
    for version in [pattern] if exact else filter(fits, _versions(folder)):
        if read_text(_child(folder, f"{version}/{INFO_FILE}")) is not None:
            return _child(folder, version)
    others = ""
    with folder.optional():
        what, present = ("versions", found) if (found := _versions(folder)) else ("configs", _configs(top))
        others = f" Its {what} there are: {', '.join(present)}." if present else ""
    raise NotPrepared(
        f"{text!r} is not a folder with a {INFO_FILE}, nor a dataset prepared under {root}.{others} "
        "Check the name and data_dir, or pass download=True to read_tfds."
    )


def find_directory(
    given: PathLike,
    config: str | None,
    data_dir: PathLike | None,
    download: bool,
    fs: Any,
    storage_options: Mapping[str, Any] | None,
) -> Location:
    """Return the directory that a path, a URL or a dataset's name stands for."""
    if not isinstance(given, (str, bytes, os.PathLike, Location)):
        raise InputError(f"input is a directory, a dataset's name, or a list of them, not {given!r}")
    if not _is_name(given, fs, data_dir):
        directory = locate_absolute(given, fs, storage_options)
        if config is not None or data_dir is not None or download:
            raise InputError(
                f"config, data_dir and download go with a dataset's name, and {directory} is a directory. "
                "Leave them out."
            )
        return directory
    name = _with_config(str(given), config)
    default = os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    root = locate_absolute(default if data_dir is None else data_dir, fs, storage_options)
    try:
        return _find(name, root)
    except NotPrepared:
        if not download:
            raise
    from tfd._tfds.handover import prepare  # Here, so that the command does not load the decoders.

    return locate_absolute(prepare(name, root), fs, storage_options)
