"""Reads the feature that is packed, as tokens: numbers, or frames of several, such as one per codebook."""

from __future__ import annotations

import json
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd._features import exact
from tfd._features.ragged import Ragged, unchecked_ragged
from tfd._read.columns.reading import Query
from tfd._read.views.presence import listed
from tfd._read.views.tracing import describe
from tfd._read.views.view import PLAIN, Context, View, evenly
from tfd.errors import InputError, SchemaError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tfd._read.views.view import Positions


class Tokens:
    """One feature of a view's documents. `shape` is that of a token; None takes it from a few documents."""

    def __init__(self, view: View, query: Query, shape: tuple[int, ...] | None, pad: Any, eos: Any) -> None:
        self.query, self.name, self._is_inferred = query, query.name, shape is None
        self._refuse_text(view, context := Context(opened={}))
        lengths = self._lengths(view)
        if not (longest := lengths.max(initial=0)):
            raise InputError(f"There is nothing to pack: no sample has values in {query.label}.")
        # Empty documents cannot tell the type. `argmax` would copy the lengths, which are mapped.
        filled = evenly(len(lengths), 8) if lengths.min() else (lengths > 0).nonzero()[0]
        filled = np.append(filled[evenly(len(filled), 8)], (lengths == longest).argmax())
        documents = [
            np.atleast_1d(view.column(query._replace(blank=True), one, context)[0]) for one in filled[:, None]
        ]
        self.shape = self._shape_of(documents) if shape is None else shape
        self.width, self._counted = math.prod(self.shape), documents[0].size // int(lengths[filled[0]])
        self.dtype = dtype = documents[0].dtype
        if dtype.kind == "c" or not exact.is_numeric(dtype):
            raise SchemaError(
                f'{query.label} holds text or bytes. For raw numbers, pass their type, as in dtype="uint16".'
            )
        given = [pad] if eos is None else [pad, eos]
        fillers = np.stack([np.broadcast_to(value, self.shape) for value in given])
        if not exact.holds(dtype, fillers):
            raise InputError(f"{self.name!r} is {dtype}, which cannot hold the pad and eos {given}.")
        self.pad, self.eos = fillers[:1].astype(dtype).tobytes(), fillers[1:].astype(dtype).tobytes()

    @property
    def form(self) -> tuple[Any, ...]:
        """All that `read` and the filling of rows depend on."""
        return self.query, self.shape, self._is_inferred, self.dtype, self.pad, self.eos

    def _refuse_text(self, view: View, context: Context) -> None:
        """As raw values, the characters of JSON would be the tokens. Only a model of bytes wants that."""
        if self.query.is_json or self.query.dtype in ("npy", "|u1") or not view.length:
            return
        first = np.atleast_1d(
            view.column(Query(self.name, cached=False, blank=True), np.zeros(1, np.int64), context)[0]
        )
        try:
            value = json.loads(first[0]) if first.dtype == object and len(first) else None
        except ValueError:
            return
        if isinstance(value, (dict, list)):
            advice = 'dtype="json"' if isinstance(value, list) else f"item= with one of: {listed(set(value))}"
            raise SchemaError(f"{self.name!r} holds JSON. To pack the numbers in it, pass {advice}.")

    def _shape_of(self, documents: list[NDArray[Any]]) -> tuple[int, ...]:
        if all(document.ndim == 2 and len(document) == 1 for document in documents):
            return ()  # As a tokenizer gives them, in a batch of one.
        if len({document.shape[1:] for document in documents}) > 1:
            raise self._uneven()
        return documents[0].shape[1:]

    def _uneven(self) -> SchemaError:
        return SchemaError(
            f"The arrays in {self.name!r} differ in more than their first axis, which is the one that is "
            "packed. Store them with time first, or pass shape=() to pack their values one by one."
        )

    def _lengths(self, view: View) -> Positions:
        return np.ascontiguousarray(
            view.column(self.query._replace(measure="lengths", cached=True), None), np.int64
        )

    def counts(self, view: View) -> Positions:
        """Return how many tokens each document has."""
        if self._counted == self.width:
            return self._lengths(view)
        counts, rest = np.divmod(self._lengths(view) * self._counted, self.width)
        for at in np.flatnonzero(rest)[:1].tolist():
            raise SchemaError(
                f"{self.name!r} in {describe(view, at, PLAIN)} is not a whole number of tokens of shape "
                f"{self.shape}. Check shape=."
            )
        return np.asarray(counts)

    def read(self, view: View, documents: Positions, context: Context) -> Ragged | None:
        """Return the documents' flat values, with offsets that count tokens. None if a value would change."""
        values, offsets = view.column(self.query, documents, context), np.arange(len(documents) + 1)
        while isinstance(values, Ragged):
            values, offsets = values.values, values.offsets[offsets]
        if (
            self._is_inferred
            and self.shape
            and len(values)
            and values.shape[-len(self.shape) :] != self.shape
        ):
            raise self._uneven()
        offsets = offsets.astype(np.int64) * math.prod(values.shape[1:]) // self.width
        converted = np.ascontiguousarray(values, self.dtype) if values.dtype != object else values[:0]
        # Another source of a join or a concat may have integers of another width.
        is_other = values.dtype != self.dtype and len(values)
        if is_other and not (
            {values.dtype.kind, self.dtype.kind} <= set("iu") and np.array_equal(converted, values)
        ):
            return None
        return unchecked_ragged(converted.reshape(-1), offsets)
