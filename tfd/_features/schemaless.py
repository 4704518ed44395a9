"""Parsing without a spec, and inferring one, from what a batch of records turns out to hold."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from tfd import _core
from tfd._features.nested import Nested
from tfd._features.parser import DTYPES, Locate, Parser, cached_parser, not_an_example
from tfd._features.specs import FixedLenFeature, FixedLenSequenceFeature, Spec, VarLenFeature
from tfd.errors import SchemaError

# What `features=` may be: a spec, a list of names, or None for everything.
Features = Mapping[str, Any] | Sequence[str] | None

# The kinds found, the number of records that have the feature, and its fewest and most values.
_FeatureStats = tuple[list[str | None], int, int, int]


def _survey(batch: _core.Batch, lists: bool, locate: Locate) -> dict[str, _FeatureStats]:
    try:
        return _core.survey(batch, lists)
    except _core.MalformedMessage as error:
        raise not_an_example(locate(error.args[0])) from None


def _dtype(stats: _FeatureStats) -> str:
    """Return the dtype of the first kind found. If there are others, parsing finds a record with one."""
    return next((DTYPES[kind] for kind in stats[0] if kind), "string")


@functools.lru_cache(256)
def _parser(
    features: tuple[tuple[str, str], ...], lists: tuple[tuple[str, str], ...], require: bool
) -> Parser:
    specs = [{name: VarLenFeature(dtype) for name, dtype in pairs} for pairs in (features, lists)]
    return Parser(specs[0], specs[1], required={*specs[0], *specs[1]} if require else ())


def _mixed_kinds(parser: Parser, failure: tuple[Any, ...], locate: Locate) -> SchemaError:
    _, record, column, _, kind, _ = failure
    name, spec = [*parser.specs.items(), *parser.list_specs.items()][column]
    return SchemaError(
        f"{locate(record)}: feature {name!r} is {DTYPES[kind]} here but {spec.dtype} elsewhere, and a column "
        "has one type. Write it with one type (1.0, not 1, among floats), leave it out with features=[...], "
        "or read one record at a time with ds[i]."
    )


def feature_names(features: Sequence[str]) -> list[str]:
    names: list[Any] = [features] if isinstance(features, str) or callable(features) else list(features)
    if not all(isinstance(name, str) for name in names):
        raise SchemaError(f"features is a dict of specs, a list of names, or None, not {features!r}")
    return list(dict.fromkeys(names))


class Schemaless:
    """Reads each feature as values of any number: all features, or the named ones, which must be present."""

    prepared = None

    def __init__(self, names: Sequence[str] | None) -> None:
        self.names = None if names is None else feature_names(names)

    def parse(self, batch: _core.Batch, locate: Locate, bytes_as: str = "bytes") -> dict[str, Nested]:
        return self._parse(
            batch, _survey(batch, False, locate), _survey(batch, True, locate), locate, bytes_as
        )

    def parse_if_dense(self, batch: _core.Batch, locate: Locate, bytes_as: str) -> dict[str, Nested] | None:
        """Parse, or return None if most rows would be empty, as when each record has its own names."""
        features, lists = _survey(batch, False, locate), _survey(batch, True, locate)
        counts = [stats[1] for stats in (*features.values(), *lists.values())]
        if self.names is None and 2 * sum(counts) < len(counts) * batch.count:
            return None
        return self._parse(batch, features, lists, locate, bytes_as)

    def _parse(
        self,
        batch: _core.Batch,
        features: dict[str, _FeatureStats],
        lists: dict[str, _FeatureStats],
        locate: Locate,
        bytes_as: str,
    ) -> dict[str, Nested]:
        names = [*features, *lists] if self.names is None else self.names
        for name in features.keys() & lists.keys() & set(names):
            raise SchemaError(
                f"{locate(0)}: {name!r} names both a feature and a feature list. Use parse_sequence_example."
            )
        absent: _FeatureStats = [], 0, 0, 0
        parser = _parser(
            tuple((name, _dtype(features.get(name, absent))) for name in names if name not in lists),
            tuple((name, _dtype(lists[name])) for name in names if name in lists),
            self.names is not None,
        )
        parsed = parser.kernel.parse([batch])[0]
        if (failure := parsed.failure) and failure[0] == "missing":
            name = [*parser.specs, *parser.list_specs][failure[2]]
            raise SchemaError(
                f"{locate(failure[1])}: feature {name!r} is missing. Check its name, or use a spec with a "
                f"default. Features found: {', '.join(sorted([*features, *lists])) or 'none'}."
            )
        if failure and failure[0] == "kind":
            raise _mixed_kinds(parser, failure, locate)
        plain, feature_lists = parser.finish(parsed, locate, bytes_as)
        return plain | feature_lists


def parser_for(features: Features) -> Parser | Schemaless:
    """Return the parser for a reader's `features` argument."""
    if not isinstance(features, (dict, Mapping)):  # A dict is the quicker test.
        return Schemaless(features)
    if not features:
        raise SchemaError("features is empty. Name at least one feature, or pass None for all of them.")
    return cached_parser(features, None, False, frozenset())


def infer(batch: _core.Batch, lists: bool, locate: Locate, nulls: bool) -> dict[str, Spec]:
    """Return the strictest specs that parse these records; with `nulls`, where a feature may be absent."""
    specs: dict[str, Spec] = {}
    for name, stats in sorted(_survey(batch, lists, locate).items()):
        kinds, records, fewest, most = stats
        dtype, shape = _dtype(stats), () if most == 1 else (most,)
        if len(set(kinds) - {None}) > 1:
            pairs = ((name, dtype),)
            parser = _parser((), pairs, False) if lists else _parser(pairs, (), False)
            if failure := parser.kernel.parse([batch])[0].failure:
                raise _mixed_kinds(parser, failure, locate)
        if fewest != most or not most or None in kinds or (records < batch.count and not lists and not nulls):
            specs[name] = VarLenFeature(dtype)
        elif lists:
            specs[name] = FixedLenSequenceFeature(shape, dtype, allow_missing=records < batch.count)
        else:
            specs[name] = FixedLenFeature(shape, dtype)
    return specs
