"""The loops behind the stages that change or drop one sample at a time."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from tfd.errors import SchemaError
from tfd.wds.handlers import Handler

Function = Callable[[Any], Any]


def alternatives(spec: str | Iterable[str]) -> tuple[str, ...]:
    return tuple(spec.split(";") if isinstance(spec, str) else spec)


def _lacks(sample: Mapping[str, Any], names: Sequence[str], what: str = "no field") -> SchemaError:
    if not isinstance(sample, Mapping):
        return SchemaError(f"Field {';'.join(names)!r} was asked of a {type(sample).__name__}, not a dict.")
    return SchemaError(
        f"Sample {sample.get('__key__')!r} of {sample.get('__url__')} has {what} {';'.join(names)!r}. Its "
        f"fields are {list(sample)}. Filter with select(), or pass handler=wds.warn_and_continue."
    )


def getfirst(
    a: Mapping[str, Any], keys: str | Iterable[str], default: Any = None, missing_is_error: bool = True
) -> Any:
    """The value of the first of `keys` ("jpg;png", or a list) that the sample has."""
    names = alternatives(keys)
    for name in names:
        if name in a:
            return a[name]
    if missing_is_error:
        raise _lacks(a, names)
    return default


def transform_with(sample: Sequence[Any], transformers: Sequence[Function | None] | None) -> list[Any]:
    """Apply functions by position. None, or no function, leaves a value as it is."""
    values = list(sample)
    for at, function in enumerate((transformers or ())[: len(values)]):
        if function is not None:
            values[at] = function(values[at])
    return values


def applied(data: Iterable[Any], function: Function, handler: Handler) -> Iterator[Any]:
    for sample in data:
        try:
            result = function(sample)
        except Exception as error:
            if handler(error):
                continue
            return
        yield result


def mapped(data: Iterable[Any], function: Function, handler: Handler) -> Iterator[Any]:
    for sample in data:
        try:
            result = function(sample)
        except Exception as error:
            if handler(error):
                continue
            return
        if result is not None:
            if isinstance(result, dict) and isinstance(sample, dict) and "__key__" in sample:
                result["__key__"] = sample["__key__"]
            yield result


def tuples(
    data: Iterable[Any],
    fields: Sequence[Sequence[str]],
    handler: Handler,
    missing_is_error: bool,
    none_is_error: bool,
) -> Iterator[Any]:
    def pick(sample: Any) -> tuple[Any, ...]:
        values = []
        for names in fields:
            for name in names:
                if name in sample:
                    value = sample[name]
                    break
            else:
                if missing_is_error or none_is_error:
                    raise _lacks(sample, names)
                value = None
            if value is None and none_is_error:
                raise _lacks(sample, names, "None in")
            values.append(value)
        return tuple(values)

    return applied(data, pick, handler)


def renamed(
    data: Iterable[Any], fields: Mapping[str, Sequence[str]], keep: bool, handler: Handler
) -> Iterator[Any]:
    old = {name for names in fields.values() for name in names}

    def change(sample: Any) -> dict[str, Any]:
        result = {name: value for name, value in sample.items() if name not in old} if keep else {}
        for new, names in fields.items():
            for name in names:
                if name in sample:
                    result[new] = sample[name]
                    break
            else:
                raise _lacks(sample, names)
        return result

    return applied(data, change, handler)


def mapped_dicts(data: Iterable[Any], functions: Mapping[str, Function], handler: Handler) -> Iterator[Any]:
    def change(sample: Any) -> Any:
        for name, function in functions.items():
            if name not in sample:
                raise _lacks(sample, [name])
            sample[name] = function(sample[name])
        return sample

    return applied(data, change, handler)


def mapped_tuples(
    data: Iterable[Any], functions: Sequence[Function | None], handler: Handler
) -> Iterator[Any]:
    def change(sample: Any) -> tuple[Any, ...]:
        if isinstance(sample, dict):
            raise SchemaError("map_tuple() was given a dict. Put to_tuple() before it, or use map_dict().")
        return tuple(transform_with(sample, functions))

    return applied(data, change, handler)


def selected(data: Iterable[Any], predicate: Function) -> Iterator[Any]:
    return (sample for sample in data if predicate(sample))


def thinned(data: Iterable[Any], p: float) -> Iterator[Any]:
    return (sample for sample in data if random.random() < p)


def associated(data: Iterable[Any], associator: Function | Mapping[str, Any]) -> Iterator[Any]:
    for sample in data:
        key = sample["__key__"]
        sample.update(associator(key) if callable(associator) else associator.get(key, {}))
        yield sample


def shuffled(data: Iterable[Any], size: int, initial: int, rng: random.Random | None) -> Iterator[Any]:
    """The buffer grows by one item for each that leaves it, so output starts after `initial` items."""
    data, end = iter(data), object()
    if size < 1:
        yield from data
        return
    # `randrange` gives webdataset's order for a seed. Without one, the faster draw will do.
    uniform = random.Random().random
    draw: Callable[[int], int] = rng.randrange if rng else lambda count: int(uniform() * count)
    buffer: list[Any] = []
    initial = min(initial, size)
    for item in data:
        buffer.append(item)
        if len(buffer) < size and (item := next(data, end)) is not end:
            buffer.append(item)
        if len(buffer) >= initial:
            at = draw(len(buffer))
            buffer[at], buffer[-1] = buffer[-1], buffer[at]
            yield buffer.pop()
    while buffer:
        at = draw(len(buffer))
        buffer[at], buffer[-1] = buffer[-1], buffer[at]
        yield buffer.pop()
