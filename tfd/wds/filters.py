"""The stages, each next to the loop that it runs.

A stage is a picklable function from an iterator to an iterator. Its `handler` argument, if it has one, gets
each exception that a sample causes: see `handlers`.
"""

from __future__ import annotations

import builtins
import functools
import io
import itertools
import os
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, BinaryIO, TextIO

import numpy as np

from tfd._features import exact
from tfd._util.checks import at_least
from tfd.errors import InputError, SchemaError
from tfd.wds._base import EpochAttribute, EpochStage, Function, Handler, MissingFieldError
from tfd.wds._base import PipelineStage as PipelineStage
from tfd.wds._epochs import EpochPass, current_worker, rank_and_world_size
from tfd.wds._memo import Cached as Cached
from tfd.wds._memo import LMDBCached as LMDBCached
from tfd.wds.autodecode import Decoder
from tfd.wds.handlers import reraise_exception as reraise_exception
from tfd.wds.utils import identity as identity


class FilterFunction:
    """A function of an iterator, with its other arguments filled in."""

    def __init__(self, f: Callable[..., Iterator[Any]], /, *args: Any, **kw: Any) -> None:
        self.f, self.args, self.kw = f, args, kw

    def __call__(self, data: Iterable[Any]) -> Iterator[Any]:
        return self.f(data, *self.args, **self.kw)

    def __repr__(self) -> str:
        return f"<stage {getattr(self.f, '__name__', self.f)}>"


def pipelinefilter(f: Callable[..., Iterator[Any]]) -> Callable[..., FilterFunction]:
    """Turn `f(data, *args)` into a stage factory, for use as `pipelinefilter(f)(*args)`."""
    return functools.update_wrapper(functools.partial(FilterFunction, f), f)


RestCurried = pipelinefilter


def compose2(f: Function, g: Function) -> Function:
    """Return the function that applies `f`, then `g`."""
    return compose(f, g)


def compose(*args: Function) -> Function:
    """Return the function that applies all of these, from left to right."""
    return lambda value: pipeline(value, *args)


def pipeline(source: Any, *args: Function) -> Any:
    """Pass `source` through the functions, from left to right."""
    return functools.reduce(lambda value, function: function(value), args, source)


def _check_callable(stage: str, *functions: object) -> None:
    for function in functions:
        if not callable(function):
            raise InputError(f"{stage}() takes functions, but was given {function!r}.")


def _alternatives(spec: str | Iterable[str]) -> tuple[str, ...]:
    return tuple(spec.split(";") if isinstance(spec, str) else spec)


def parse_field_spec(fields: str | Iterable[str]) -> list[list[str]]:
    """Split "jpg;png cls" into `[["jpg", "png"], ["cls"]]`."""
    return [list(_alternatives(spec)) for spec in (fields.split() if isinstance(fields, str) else fields)]


def _missing_field(
    sample: Mapping[str, Any],
    names: Sequence[str],
    what: str = "no field",
    advice: str = "Filter with select(), or pass handler=wds.warn_and_continue.",
) -> SchemaError:
    if not isinstance(sample, Mapping):
        return SchemaError(f"Field {';'.join(names)!r} was asked of a {type(sample).__name__}, not a dict.")
    return MissingFieldError(
        f"Sample {sample.get('__key__')!r} of {sample.get('__url__')} has {what} {';'.join(names)!r}. Its "
        f"fields are {list(sample)}. {advice}"
    )


def getfirst(
    a: Mapping[str, Any], keys: str | Iterable[str], default: Any = None, missing_is_error: bool = True
) -> Any:
    """Return the value of the first of `keys` ("jpg;png", or a list) that the sample `a` has.

    Raises:
        SchemaError: It has none of them. With `missing_is_error=False`, `default` is returned instead.
    """
    names = _alternatives(keys)
    for name in names:
        if name in a:
            return a[name]
    if missing_is_error:
        raise _missing_field(a, names)
    return default


def transform_with(sample: Sequence[Any], transformers: Sequence[Function | None] | None) -> list[Any]:
    """Return the values of `sample`, each passed through the function at its position, if there is one."""
    values = list(sample)
    for at, function in enumerate((transformers or ())[: len(values)]):
        if function is not None:
            values[at] = function(values[at])
    return values


def pick(buf: list[Any], rng: random.Random) -> Any:
    """Remove a random item from a list, and return it."""
    at = rng.randrange(len(buf))
    buf[at], buf[-1] = buf[-1], buf[at]
    return buf.pop()


def _shuffle(
    data: Iterable[Any],
    bufsize: int = 1000,
    initial: int = 100,
    rng: random.Random | None = None,
    seed: int | None = None,
    handler: Handler | None = None,
) -> Iterator[Any]:
    """Shuffle through a buffer, which grows by one item for each that leaves it until it is full."""
    data, end = iter(data), object()
    if bufsize < 1:
        yield from data
        return
    rng = rng if seed is None else random.Random(seed)
    # `randrange` gives webdataset's order for a seed. Without one, a faster method will do.
    uniform = random.Random().random
    random_below: Callable[[int], int] = rng.randrange if rng else lambda count: int(uniform() * count)
    buffer: list[Any] = []
    initial = min(initial, bufsize)
    for item in data:
        buffer.append(item)
        if len(buffer) < bufsize and (item := next(data, end)) is not end:
            buffer.append(item)
        if len(buffer) >= initial:
            at = random_below(len(buffer))
            buffer[at], buffer[-1] = buffer[-1], buffer[at]
            yield buffer.pop()
    while buffer:
        at = random_below(len(buffer))
        buffer[at], buffer[-1] = buffer[-1], buffer[at]
        yield buffer.pop()


def shuffle(
    bufsize: int = 1000,
    initial: int = 100,
    rng: random.Random | None = None,
    seed: int | None = None,
    handler: Handler | None = None,
) -> FilterFunction:
    """Shuffle through a buffer.

    Args:
        bufsize: How many items the buffer holds.
        initial: How many items are read before the first is yielded.
        rng: The generator to use, unless there is a `seed`.
        seed: Gives every epoch the same order. For a new one each epoch, see `detshuffle`.
        handler: Ignored.
    """
    return FilterFunction(_shuffle, bufsize, initial, rng, seed)


class detshuffle(EpochStage, EpochAttribute):
    """Shuffle like `shuffle`, in an order that depends only on `seed` and the epoch.

    `epoch` is the number of the epoch before the first.
    """

    def __init__(self, bufsize: int = 1000, initial: int = 100, seed: int = 0, epoch: int = -1) -> None:
        super().__init__()
        self.bufsize, self.initial, self.seed = bufsize, initial, seed
        self._shift = epoch + 1

    def _apply(self, src: Iterable[Any], epoch_pass: EpochPass) -> Iterator[Any]:
        return _shuffle(src, self.bufsize, self.initial, epoch_pass.rng(self.seed + self._shift))


def _apply_each(data: Iterable[Any], function: Function, handler: Handler) -> Iterator[Any]:
    for sample in data:
        try:
            result = function(sample)
        except Exception as error:
            if handler(error):
                continue
            return
        yield result


def _decode(
    data: Iterable[Any], *args: Any, handler: Handler = reraise_exception, **kw: Any
) -> Iterator[Any]:
    return decode(*args, handler=handler, **kw)(data)


def decode(*args: Any, handler: Handler = reraise_exception, **kw: Any) -> FilterFunction:
    """Decode fields by their extensions. The other arguments are `Decoder`'s."""
    return FilterFunction(_apply_each, Decoder(list(args), **kw), handler)


def _map(data: Iterable[Any], f: Function, handler: Handler = reraise_exception) -> Iterator[Any]:
    for sample in data:
        try:
            result = f(sample)
        except Exception as error:
            if handler(error):
                continue
            return
        if result is not None:
            if isinstance(result, dict) and isinstance(sample, dict) and "__key__" in sample:
                result["__key__"] = sample["__key__"]
            yield result


def map(f: Function, handler: Handler = reraise_exception) -> FilterFunction:
    """Apply `f` to each sample. A result of None drops the sample, and a dict keeps its `__key__`."""
    _check_callable("map", f)
    return FilterFunction(_map, f, handler)


def _map_dict(data: Iterable[Any], /, handler: Handler = reraise_exception, **kw: Function) -> Iterator[Any]:
    def change(sample: Any) -> Any:
        for name, function in kw.items():
            if name not in sample:
                raise _missing_field(sample, [name])
            sample[name] = function(sample[name])
        return sample

    return _apply_each(data, change, handler)


def map_dict(handler: Handler = reraise_exception, **kw: Function) -> FilterFunction:
    """Apply a function to each named field: `map_dict(cls=int)`. A missing field is a SchemaError."""
    _check_callable("map_dict", *kw.values())
    return FilterFunction(_map_dict, handler, **kw)


def _map_tuple(
    data: Iterable[Any], *args: Function | None, handler: Handler = reraise_exception
) -> Iterator[Any]:
    def change(sample: Any) -> tuple[Any, ...]:
        if isinstance(sample, dict):
            raise SchemaError("map_tuple() was given a dict. Put to_tuple() before it, or use map_dict().")
        return tuple(transform_with(sample, args))

    return _apply_each(data, change, handler)


def map_tuple(*args: Function | None, handler: Handler = reraise_exception) -> FilterFunction:
    """Apply a function to each position. None leaves one as it is."""
    _check_callable("map_tuple", *(function for function in args if function is not None))
    return FilterFunction(_map_tuple, *args, handler=handler)


def _to_tuple(
    data: Iterable[Any],
    *args: Any,
    handler: Handler = reraise_exception,
    missing_is_error: bool = True,
    none_is_error: bool | None = None,
) -> Iterator[Any]:
    fields = parse_field_spec(args[0] if len(args) == 1 and isinstance(args[0], str) else args)
    none_is_error = missing_is_error if none_is_error is None else none_is_error

    def convert(sample: Any) -> tuple[Any, ...]:
        values = []
        for names in fields:
            for name in names:
                if name in sample:
                    value = sample[name]
                    break
            else:
                if missing_is_error or none_is_error:
                    raise _missing_field(sample, names)
                value = None
            if value is None and none_is_error:
                raise _missing_field(sample, names, "None in")
            values.append(value)
        return tuple(values)

    return _apply_each(data, convert, handler)


def to_tuple(
    *args: str | Iterable[str],
    handler: Handler = reraise_exception,
    missing_is_error: bool = True,
    none_is_error: bool | None = None,
) -> FilterFunction:
    """Pick fields as a tuple: `to_tuple("jpg;png", "cls")` or `to_tuple("jpg;png cls")`.

    Args:
        missing_is_error: Whether a missing field is a SchemaError. Otherwise its value is None.
        none_is_error: Whether a value of None is a SchemaError. Defaults to `missing_is_error`.
    """
    return FilterFunction(
        _to_tuple, *args, handler=handler, missing_is_error=missing_is_error, none_is_error=none_is_error
    )


def _rename(
    data: Iterable[Any], /, handler: Handler = reraise_exception, keep: bool = True, **kw: str | Iterable[str]
) -> Iterator[Any]:
    fields = {new: _alternatives(old) for new, old in kw.items()}
    old = {name for names in fields.values() for name in names}

    def change(sample: Any) -> dict[str, Any]:
        result = {name: value for name, value in sample.items() if name not in old} if keep else {}
        for new, names in fields.items():
            for name in names:
                if name in sample:
                    result[new] = sample[name]
                    break
            else:
                raise _missing_field(sample, names)
        return result

    return _apply_each(data, change, handler)


def rename(
    handler: Handler = reraise_exception, keep: bool = True, **kw: str | Iterable[str]
) -> FilterFunction:
    """Rename fields: `rename(image="jpg;png")`. `keep=False` drops all other fields."""
    return FilterFunction(_rename, handler, keep, **{new: _alternatives(old) for new, old in kw.items()})


def _select(data: Iterable[Any], predicate: Function) -> Iterator[Any]:
    return (sample for sample in data if predicate(sample))


def select(predicate: Function) -> FilterFunction:
    """Keep the samples for which `predicate` is true."""
    _check_callable("select", predicate)
    return FilterFunction(_select, predicate)


def slice(*args: int | None) -> FilterFunction:
    """Keep the items that `itertools.islice` would."""
    return FilterFunction(itertools.islice, *args)


def _rsample(data: Iterable[Any], p: float = 0.5) -> Iterator[Any]:
    return (sample for sample in data if random.random() < p)


def rsample(p: float = 0.5) -> FilterFunction:
    """Keep each item with probability `p`."""
    if not 0 <= p <= 1:
        raise InputError(f"rsample() takes a probability from 0 to 1, not {p!r}.")
    return FilterFunction(_rsample, p)


def _associate(data: Iterable[Any], associator: Function | Mapping[str, Any]) -> Iterator[Any]:
    for sample in data:
        key = sample["__key__"]
        sample.update(associator(key) if callable(associator) else associator.get(key, {}))
        yield sample


def associate(associator: Function | Mapping[str, Any]) -> FilterFunction:
    """Add the fields that a function or a mapping gives for the sample's key."""
    return FilterFunction(_associate, associator)


def _column(values: Sequence[Any], name: object, combine_tensors: bool, combine_scalars: bool) -> Any:
    first = values[0]
    if isinstance(first, (int, float)):
        return exact.array_of(values, name) if combine_scalars else list(values)
    torch: Any = sys.modules.get("torch")
    if not (combine_tensors and isinstance(first, (np.ndarray, getattr(torch, "Tensor", np.ndarray)))):
        return list(values)
    shapes = {getattr(value, "shape", None) for value in values}
    if len(shapes) > 1:
        listed_shapes = sorted(str(shape) for shape in shapes)[:4]
        raise SchemaError(
            f"Field {name!r} cannot be stacked: its shapes in one batch are {listed_shapes}. "
            "Resize or pad before batched(), or use listed()."
        )
    if isinstance(first, np.ndarray):
        return np.array(exact.promoted(list(builtins.map(np.asarray, values)), name))
    return torch.stack(list(values))


def tuple2dict(l: Any) -> dict[Any, Any]:  # noqa: E741
    """Key a tuple's values by their positions. A dict is returned as it is."""
    return l if isinstance(l, dict) else dict(enumerate(l))


def dict2tuple(d: Mapping[int, Any]) -> tuple[Any, ...]:
    """Undo `tuple2dict`."""
    return tuple(d[at] for at in range(len(d)))


def combine_values(b: Sequence[Any], combine_tensors: bool = True, combine_scalars: bool = True) -> Any:
    """Make one column of a batch, as `default_collation_fn` does."""
    return _column(b, 0, combine_tensors, combine_scalars)


def default_collation_fn(
    samples: Sequence[Any], combine_tensors: bool = True, combine_scalars: bool = True
) -> Any:
    """Collate tuples into a tuple of columns, or dicts into a dict of columns.

    Args:
        combine_tensors: Whether to stack arrays and tensors. Otherwise their column is a list.
        combine_scalars: Whether to make an array of numbers.

    Raises:
        SchemaError: The samples differ in fields, length or shape.
    """
    first, options = samples[0], (combine_tensors, combine_scalars)
    if isinstance(first, dict):
        names = first.keys()
        for sample in samples:
            if sample.keys() != names:
                raise SchemaError(
                    f"Samples {first.get('__key__')!r} and {sample.get('__key__')!r} are in one batch, but "
                    f"only one has {sorted(sample.keys() ^ names)}. Pick fields with to_tuple() or rename()."
                )
        return {name: _column([sample[name] for sample in samples], name, *options) for name in names}
    if not isinstance(first, (tuple, list)):
        raise SchemaError(f"batched() takes tuples or dicts, not {type(first).__name__}. Use listed().")
    if len(set(builtins.map(len, samples))) > 1:
        raise SchemaError("The tuples in one batch differ in length. Use listed().")
    return tuple(_column(values, at, *options) for at, values in enumerate(zip(*samples, strict=True)))


def _batched(
    data: Iterable[Any],
    batchsize: int = 20,
    collation_fn: Function | None = default_collation_fn,
    partial: bool = True,
) -> Iterator[Any]:
    data = iter(data)
    while (batch := list(itertools.islice(data, batchsize))) and (partial or len(batch) == batchsize):
        yield batch if collation_fn is None else collation_fn(batch)


def batched(
    batchsize: int = 20, collation_fn: Function | None = default_collation_fn, partial: bool = True
) -> FilterFunction:
    """Pass every `batchsize` samples to `collation_fn`. `partial=False` drops a short last batch."""
    return FilterFunction(_batched, at_least("batchsize", batchsize, 1), collation_fn, partial)


def _unbatched(data: Iterable[Any]) -> Iterator[Any]:
    for batch in data:
        if not isinstance(batch, (dict, tuple, list)):
            raise SchemaError(f"unbatched() takes tuples or dicts of columns, not {type(batch).__name__}.")
        columns = list(batch.values()) if isinstance(batch, dict) else batch
        if len(set(builtins.map(len, columns))) > 1:
            raise SchemaError(
                f"A batch's columns differ in length: {list(builtins.map(len, columns))}. "
                "For lists of samples, use unlisted()."
            )
        rows = zip(*columns, strict=True)
        yield from (dict(zip(batch, row, strict=True)) for row in rows) if isinstance(batch, dict) else rows


def unbatched() -> FilterFunction:
    """Split each tuple or dict of columns into samples."""
    return FilterFunction(_unbatched)


def listed(batchsize: int = 20, partial: bool = True) -> FilterFunction:
    """Gather every `batchsize` samples in a list."""
    return batched(batchsize, None, partial)


def _unlisted(data: Iterable[Any]) -> Iterator[Any]:
    for items in data:
        yield from items


def unlisted() -> FilterFunction:
    """Yield the items of each list."""
    return FilterFunction(_unlisted)


def _ambiguous(sample: Mapping[str, Any], pattern: str) -> SchemaError:
    return SchemaError(
        f"Sample {sample.get('__key__')!r} of {sample.get('__url__')} has several fields for {pattern!r}, "
        f"among {list(sample)}. Narrow the pattern, or pass duplicate_is_error=False."
    )


def _extract_keys(
    source: Iterable[Any],
    *patterns: str | Iterable[str],
    duplicate_is_error: bool = True,
    ignore_missing: bool = False,
) -> Iterator[Any]:
    """Pick a tuple by globs: `extract_keys("*.jpg;*.png", "*.cls")`. "*.cls" also matches "cls"."""
    choices = [_alternatives(pattern) for pattern in patterns]
    for sample in source:
        values = []
        for globs in choices:
            names = [n for n in sample if any(fnmatchcase(f".{n}", g) or fnmatchcase(n, g) for g in globs)]
            if len(names) > 1 and duplicate_is_error:
                raise _ambiguous(sample, ";".join(globs))
            if names:
                values.append(sample[names[0]])
            elif not ignore_missing:
                raise _missing_field(sample, globs, advice="Pass ignore_missing=True to allow that.")
        yield tuple(values)


def _rename_keys(
    source: Iterable[Any],
    *args: tuple[str, str],
    keep_unselected: bool = False,
    must_match: bool = True,
    duplicate_is_error: bool = True,
    **kw: str,
) -> Iterator[Any]:
    """Rename fields by globs, given as `new="glob"` or `(new, glob)`. The last glob that matches wins."""
    rules = [*args, *kw.items()][::-1]
    for sample in source:
        result, unused = {}, {glob for _, glob in rules}
        for name, value in sample.items():
            last_part = name.rpartition("/")[2].lower()
            new, glob = next((rule for rule in rules if fnmatchcase(last_part, rule[1])), (name, ""))
            unused.discard(glob)
            if glob and new in result and duplicate_is_error:
                raise _ambiguous(sample, glob)
            if glob or keep_unselected:
                result[new] = value
        if unused and must_match:
            raise _missing_field(sample, sorted(unused), advice="Pass must_match=False to allow that.")
        yield result


def decode_bin(stream: BinaryIO) -> bytes:
    return stream.read()


def decode_text(stream: BinaryIO) -> str:
    return stream.read().decode()


default_decoders: list[tuple[str, Function]] = [("*.bin", decode_bin), ("*.txt", decode_text)]


def find_decoder(decoders: Sequence[tuple[str, Function]], path: str) -> Function | None:
    """Return the function of the last (glob, function) that matches a field. `__key__` and its like stay."""
    name = path.rpartition("/")[2].lower()
    if name.startswith("__"):
        return identity
    return next(
        (f for glob, f in reversed(decoders) if fnmatchcase(name, glob) or fnmatchcase(f".{name}", glob)),
        None,
    )


def _xdecode(
    source: Iterable[Any],
    *args: tuple[str, Function],
    must_decode: bool = True,
    defaults: Iterable[tuple[str, Function]] = default_decoders,
    **kw: Function,
) -> Iterator[Any]:
    """Decode fields with functions of a binary stream, given as `(glob, f)` or `extension=f`."""
    decoders = [*defaults, *args, *((f"*.{extension}", f) for extension, f in kw.items())]
    for sample in source:
        result = dict(sample)
        for name, value in sample.items():
            if (function := find_decoder(decoders, name)) is None:
                if must_decode:
                    raise _missing_field(
                        sample, [name], "no decoder for", "Add one, or pass must_decode=False."
                    )
            elif function is not identity:
                result[name] = function(io.BytesIO(value) if isinstance(value, bytes) else value)
        yield result


def _info(
    data: Iterable[Any],
    fmt: str | None = None,
    n: int = 3,
    every: int = -1,
    width: int = 50,
    stream: TextIO | None = None,
    name: str = "",
) -> Iterator[Any]:
    """Print the first `n` samples, and each `every`th, to `stream` or standard error."""
    for number, sample in enumerate(data, 1):
        if number <= n or (every > 0 and number % every == 0):
            lines = (f"{field} {value!r:.{width}}" for field, value in sample.items())
            text = "\n".join([f"--- {name}", *lines]) if fmt is None else fmt.format(**sample)
            print(text, file=stream or sys.stderr)
        yield sample


def _log_keys(data: Iterable[Any], logfile: str | os.PathLike[str] | None = None) -> Iterator[Any]:
    """Append each sample's number, worker, rank and key to `logfile`, separated by tabs."""
    if not logfile:
        yield from data
        return
    with open(logfile, "ab", buffering=0) as file:  # One write a line, so that workers' lines stay whole.
        reader = f"{current_worker().number}\t{rank_and_world_size()[0]}"
        for number, sample in enumerate(data):
            file.write(os.fsencode(f"{number}\t{reader}\t{sample.get('__key__')}\n"))
            yield sample


extract_keys = pipelinefilter(_extract_keys)
rename_keys = pipelinefilter(_rename_keys)
xdecode = pipelinefilter(_xdecode)
info = pipelinefilter(_info)
log_keys = pipelinefilter(_log_keys)
