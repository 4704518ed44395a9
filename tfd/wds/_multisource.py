"""Shard lists that draw on several sources, as a YAML file or a dict describes them."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tfd._util.imports import require_extra
from tfd.errors import InputError
from tfd.wds._base import Source
from tfd.wds._epochs import Turn
from tfd.wds._opening import shown
from tfd.wds.shardlists import SimpleShardList, expanded

Spec = str | os.PathLike[str] | Mapping[str, Any]


class _Part(NamedTuple):
    urls: list[str]
    choose: int | None
    resample: int | None


def is_spec(urls: object) -> bool:
    if isinstance(urls, (str, os.PathLike)):
        name = os.fspath(urls).lower()
        return name.endswith((".yaml", ".yml")) and not name.startswith("pipe:")
    return isinstance(urls, Mapping)


def _load(path: str) -> Any:
    yaml = require_extra("yaml", "pyyaml", "Reading a YAML list of shards")

    def mapping(loader: Any, node: Any) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise InputError(f"{path}, line {key.start_mark.line + 1}: {key.value!r} is given twice.")
            seen.add(str(key.value))
        return loader.construct_mapping(node, deep=True)

    # Scalars stay as they were typed: a bucket may be called 010, no or 2024-01-01.
    loader: Any = type("Loader", (yaml.SafeLoader,), {})
    for kind in ("int", "float", "bool", "timestamp"):
        loader.add_constructor(f"tag:yaml.org,2002:{kind}", yaml.SafeLoader.construct_scalar)
    loader.add_constructor("tag:yaml.org,2002:map", mapping)
    with open(path, "rb") as file:
        try:
            return yaml.load(file, loader)
        except yaml.YAMLError as error:
            raise InputError(
                f"{path} is not valid YAML: {error}\nSave it as UTF-8, use plain spaces (no tabs or "
                "no-break spaces), and put quotes around names that hold braces."
            ) from None


def _entries(value: Any, where: str, required: str, *optional: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise InputError(f"{where} must be a mapping with the key {required!r}.")
    for key in value:
        if key != required and key not in optional:
            raise InputError(f"{where} has the unknown key {key!r}. Use {', '.join([required, *optional])}.")
    if not value.get(required):
        raise InputError(f"{where} lists no {required}.")
    return value


def _texts(value: Any, where: str, most: int | None = None) -> list[str]:
    values = [] if value is None else list(value) if isinstance(value, (list, tuple)) else [value]
    if not all(isinstance(text, (str, os.PathLike)) for text in values):
        raise InputError(
            f"{where} must be text, not {shown(repr(value))}. Put quotes around names that hold braces."
        )
    if most is not None and len(values) > most:
        raise InputError(f"{where} takes one value, but has {len(values)}.")
    texts = [os.path.expanduser(os.path.expandvars(os.fspath(text).rstrip("\n"))) for text in values]
    for text in texts:
        if unset := re.search(r"\$\{(\w+)\}", text):
            raise InputError(f"{where} uses {unset[0]}. Set the environment variable {unset[1]}.")
    return texts


def _count(value: Any, where: str) -> int | None:
    if str(value) == "-1":
        return None
    if not re.fullmatch(r"\+?\d+(_\d+)*", str(value).strip()) or not int(value):
        raise InputError(f"{where} must be a whole number above 0, not {value!r}. Omit it to take all.")
    return int(value)


def _part(entry: Any, where: str, prefix: str, buckets: Any, allow_pipe: bool) -> _Part:
    entry = _entries(entry, where, "shards", "name", "buckets", "choose", "resample")
    bucket = "".join(_texts(entry.get("buckets", buckets), f"{where}: buckets", 1))
    patterns = _texts(entry["shards"], f"{where}: shards")
    if not all(patterns) or any("\n" in pattern for pattern in patterns):
        raise InputError(f"{where}: shards has an empty name, or one of several lines. Write a YAML list.")
    urls = [prefix + posixpath.join(bucket, name) for text in patterns for name in expanded(text)]
    # Looked for in the finished URL, which a prefix, a bucket, braces and variables all have a hand in.
    if not allow_pipe and (command := next((u for u in urls if u.lstrip().lower().startswith("pipe:")), "")):
        raise InputError(
            f"{where} would run a command: {shown(command)!r}. If you trust it, pass allow_pipe=True."
        )
    choose, resample = (_count(entry.get(key, -1), f"{where}: {key}") for key in ("choose", "resample"))
    if choose and resample:
        raise InputError(f"{where} has both choose and resample. Keep one.")
    if choose and choose > len(urls):
        raise InputError(f"{where} cannot choose {choose} of {len(urls)} shards. Use resample.")
    return _Part(urls, choose, resample)


class MultiShardSample(Source):
    """Each epoch draws shards from every source of a spec and shuffles them, alike on all ranks."""

    def __init__(self, fname: Spec, *, seed: int = 0, allow_pipe: bool = False) -> None:
        super().__init__()
        where = "The spec" if isinstance(fname, Mapping) else os.fspath(fname)
        spec = fname if isinstance(fname, Mapping) else _load(where)
        spec = _entries(spec, where, "datasets", "prefix", "buckets")
        if not isinstance(spec["datasets"], (list, tuple)):
            raise InputError(f"{where}: datasets must be a list. Start each entry with '- '.")
        prefix = "".join(_texts(spec.get("prefix"), f"{where}: prefix", 1))
        self.seed = seed
        self._parts = [
            _part(entry, f"{where}, dataset {number}", prefix, spec.get("buckets"), allow_pipe)
            for number, entry in enumerate(spec["datasets"], 1)
        ]

    def _iterate(self, turn: Turn) -> Iterator[Any]:
        rng, drawn = turn.rng(self.seed), []
        for urls, choose, resample in self._parts:
            drawn += rng.choices(urls, k=resample) if resample else rng.sample(urls, choose or len(urls))
        rng.shuffle(drawn)
        return ({"url": url} for url in drawn)


def shardspec(spec: Spec, *, allow_pipe: bool = False) -> Source:
    """The shard list for a YAML file, a dict or a string of URLs."""
    if isinstance(spec, Mapping) or is_spec(spec):
        return MultiShardSample(spec, allow_pipe=allow_pipe)
    return SimpleShardList(spec)
