"""Packing documents into rows of one length."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from tfd._features.schemaless import feature_names
from tfd._read.columns.reading import Query
from tfd._read.views.packing import Packed, Packing
from tfd._read.views.tokens import Tokens
from tfd._util.checks import at_least, check_choice
from tfd.dataset import Dataset
from tfd.errors import InputError

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

_LONGEST_ROW = 1 << 24


def pack(
    ds: Dataset,
    features: str | Sequence[str],
    length: int,
    *,
    mode: Literal["fit", "split"] = "fit",
    overlong: Literal["cut", "truncate", "drop"] = "cut",
    eos: float | Mapping[str, float] | None = None,
    pad: float | Mapping[str, float] = 0,
    seed: int | None = 0,
    dtype: DTypeLike | Mapping[str, DTypeLike] | None = None,
    item: str | Mapping[str, str | Sequence[str | int]] | None = None,
    shape: Sequence[int] | Mapping[str, Sequence[int]] | None = None,
) -> Dataset:
    """Return a view whose samples are rows of `length` tokens, filled with neighbouring documents.

    A row has the packed features, `segment_ids` (from 1; 0 is padding) and `positions` (from 0 in each
    segment). By default no token is lost or repeated. The rows are planned once, from `ds.lengths`, and
    the latest 16 plans are cached.

    Args:
        ds: The documents. Their tokens must be stored, not computed by a `map`.
        features: The feature to pack, or several that have equal lengths in each document.
        length: The tokens in a row.
        mode: "fit" keeps documents whole if they fit in a row. "split" joins the documents and cuts them
            wherever a row ends, so that only the last row has padding.
        overlong: In either mode, what happens to a document that, with its eos, is longer than a row. "cut"
            continues it in other rows. "truncate" keeps its first `length` tokens, and so not its eos.
            "drop" leaves it out. A `DataWarning` counts the documents and tokens that are affected.
        eos: Added after each document. With several features, it must be a dict by name, and those that it
            leaves out get their `pad`.
        pad: Fills the rest of a row. It too can be a dict by name.
        seed: Shuffles nearby documents before they are packed. None keeps their order.
        dtype: For tokens that are stored as raw bytes, their type; or a dict of such. Names that end in
            ".npy" need none. "json" reads a JSON list.
        item: The feature is JSON, and this key of it holds the tokens. It too can be a dict by name.
        shape: The shape of one token, such as [8] for 8 codebooks, which makes rows of [length, 8]. By
            default it is what follows the first axis in the spec, the schema or the .npy files.

    Raises:
        SchemaError: A document lacks a feature, or its features differ in length.
        InputError: An argument is invalid, or there are no tokens to keep.
    """
    if not isinstance(ds, Dataset):
        raise TypeError(f"pack takes a tfd.Dataset, not {type(ds).__name__}")
    check_choice("mode", mode, "fit", "split")
    check_choice("overlong", overlong, "cut", "truncate", "drop")
    if not (names := feature_names(features)) or at_least("length", length, 1) > _LONGEST_ROW:
        raise InputError(f"pack needs a feature's name, and a length of at most {_LONGEST_ROW:,}.")
    if len(names) > 1 and not (eos is None or isinstance(eos, Mapping)):
        raise InputError(
            f"With several features, say which get the eos: eos={dict.fromkeys(names, eos)}. One that is "
            "left out gets its pad there, which is wrong for labels."
        )
    pads = _by_name("pad", pad, names, [0] * len(names))
    ends = _by_name("eos", eos, names, pads)
    are_files = all(table.config.format.fields_are_files for table in ds._view.description.tables)
    # A converted or joined tar's fields are .npy files too. As raw values, their headers would be tokens.
    usual = ["npy" if f".{name}".endswith("npy" if are_files else ".npy") else None for name in names]
    kinds, items, shapes = (
        _by_name(option, value, names, [None] * len(names))
        for option, value in (("dtype", dtype), ("item", item), ("shape", shape))
    )
    packed = []
    for name, own, kind, path, frame, *fillers in zip(
        names, usual, kinds, items, shapes, pads, ends, strict=True
    ):
        kind = kind if kind is None or (isinstance(kind, str) and kind == "json") else np.dtype(kind).str
        path = (path,) if isinstance(path, str) else tuple(path or ())
        frame = None if frame is None else tuple(at_least("shape", size, 1) for size in frame)
        packed.append(
            Tokens(ds._view, Query(name, "values", path, own or kind, cached=False), frame, *fillers)
        )
    seed = None if seed is None else operator.index(seed)
    packing = Packing(tuple(packed), operator.index(length), mode, eos is not None, seed, overlong)
    return ds._of(Packed(ds._view, packing))


def _by_name(option: str, value: Any, names: list[str], defaults: Sequence[Any]) -> tuple[Any, ...]:
    given = value if isinstance(value, Mapping) else dict.fromkeys(names, value)
    if unknown := given.keys() - names:
        raise InputError(f"{option} names {min(unknown)!r}, which is not among the packed features {names}.")
    return tuple(given.get(name, default) for name, default in zip(names, defaults, strict=True))
