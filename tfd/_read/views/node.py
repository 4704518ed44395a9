"""What every dataset and view can do."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tfd._features.collate import Declared, collate
from tfd._features.parser import Parser
from tfd._order.stream import RUN_BYTES
from tfd._read.columns.reading import Query
from tfd._read.table import Table
from tfd._storage.damage import damage_of
from tfd.errors import CorruptDataError, Error, InputError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tfd._read.requests import Extents

    Positions = NDArray[np.int64]

STEP_BITS = 22


class EpochSeed(NamedTuple):
    """What a read's randomness depends on, beside the position.

    Under weights, `draws` has a number for each of the positions that are read, which tells the draws of one
    sample apart. A node that passes on only some of its positions, or reorders them, does the same to these.
    """

    seed: int = 0
    epoch: int = 0
    draws: Positions | None = None

    def take(self, chosen: Any) -> EpochSeed:
        """Return the seed for `positions[chosen]`."""
        return self if self.draws is None else self._replace(draws=self.draws[chosen])

    def split(self, sizes: Sequence[int], slots: Positions) -> list[EpochSeed]:
        """Return a seed for each group of positions. `slots` is where each is, with the groups end to end."""
        if self.draws is None or not sizes:
            return [self] * len(sizes)
        return [self.take(chosen) for chosen in np.split(np.argsort(slots), np.cumsum(sizes)[:-1])]

    def each_draw(self, count: int) -> list[int]:
        """Return the draws of so many positions, which are 0 without weights."""
        return [0] * count if self.draws is None else self.draws.tolist()


class SeededPositions(np.ndarray[Any, np.dtype[np.int64]]):
    """Positions that carry their seed and epoch, even to a worker process that outlives the epoch."""

    epoch_seed: EpochSeed | None = None
    load: Callable[[], Any] | None = None  # Gives the finished batch, where a loader is reading it ahead.

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return with_epoch_seed, (self.view(np.ndarray), self.epoch_seed)

    def __array_finalize__(self, origin: Any) -> None:
        self.epoch_seed = getattr(origin, "epoch_seed", None)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """What is computed from positions is plain NumPy."""
        plain = array.view(np.ndarray)
        return plain[()] if plain.ndim == 0 else plain

    def __repr__(self) -> str:
        return repr(self.view(np.ndarray))


class _DrawnPositions(SeededPositions):
    """Positions of which any part keeps its own draws."""

    def __array_finalize__(self, origin: Any) -> None:
        seed = getattr(origin, "epoch_seed", None)
        if seed is not None and seed.draws.shape != self.shape:
            seed = seed._replace(draws=np.resize(seed.draws, self.shape))
        self.epoch_seed = seed

    def __getitem__(self, item: Any) -> Any:
        part = super().__getitem__(item)
        if isinstance(part, SeededPositions) and self.epoch_seed is not None:
            part.epoch_seed = self.epoch_seed.take(item)
        return part


def with_epoch_seed(positions: Positions, epoch_seed: EpochSeed | None) -> Positions:
    is_drawn = epoch_seed is not None and epoch_seed.draws is not None
    drawn = positions.view(_DrawnPositions if is_drawn else SeededPositions)
    drawn.epoch_seed = epoch_seed
    return drawn


class Renamed(str):
    """An identity that older saved states know by another name, which is costly to work out."""

    # In order, how each identity that leads to this one was made: from parts, or by a function of its own.
    history: dict[str, tuple[object, ...] | Callable[[], str]]

    def former(self) -> str:
        names: dict[object, str] = {}
        for name, made in self.history.items():
            names[name] = made() if callable(made) else digest(*(names.get(str(p), p) for p in made))
        return names[self]


def digest(*parts: object, former: Callable[[], str] | None = None) -> str:
    name = hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()
    history = {key: made for p in parts if isinstance(p, Renamed) for key, made in p.history.items()}
    if not history and former is None:
        return name
    renamed = Renamed(name)
    renamed.history = history | {name: former or tuple(str(p) if type(p) is Renamed else p for p in parts)}
    return renamed


class Node:
    """Positions given to a node are contiguous int64, in range and not negative; Dataset sees to that."""

    length: int
    children: Sequence[Node] = ()  # The nodes that its keys come from.
    settings = ""  # The arguments that its identity depends on, for the error about another run's state.
    shortest_run = 1  # Shorter runs of its samples read much that they do not use.

    def sample(self, position: int, epoch_seed: EpochSeed) -> Any:
        return next(iter(self.samples(np.array([position], np.int64), epoch_seed)))

    def samples(self, positions: Positions, epoch_seed: EpochSeed) -> Iterable[Any]:
        """Reads now. A user's function may be left to run as the samples are taken."""
        raise NotImplementedError

    def batch(self, positions: Positions, epoch_seed: EpochSeed) -> Any:
        return collate(list(self.samples(positions, epoch_seed)), self.declared())

    def raw(self, position: int) -> bytes:
        raise NotImplementedError

    def column(self, query: Query, positions: Positions | None) -> Any:
        """Return one stored feature of some samples or of all, as an array or a Ragged."""
        raise InputError(
            f"Cannot take {query.name!r} from this view: its samples are computed, not stored. Ask the "
            "dataset underneath, and apply the map or the view afterwards."
        )

    def stores(self, name: str) -> bool:
        """Return whether the samples have this feature."""
        return any(child.stores(name) for child in self.children) or not self.children

    def has(self, query: Query) -> bool:
        """Return whether any record underneath has what the query asks for."""
        return any(child.has(query) for child in self.children) if self.children else self.stores(query.name)

    def random_stream(self) -> Hashable:
        """For a node that draws random numbers: return what they depend on, beside position and epoch."""
        return None

    def shared_parser(self) -> Parser | None:
        """Return the parser whose columns of `raw` are a batch, if there is one and the files are local."""
        return None

    def extents(
        self, positions: Positions, steps: Positions, epoch_seed: EpochSeed
    ) -> Iterator[tuple[Table, Extents]]:
        """Yield the byte ranges of these samples, each with its sample's step, which fits in STEP_BITS."""
        raise NotImplementedError

    def sample_bytes(self) -> int:
        """Return the mean stored size of a sample, in the source where that is largest."""
        return record_bytes(self)

    def key(self, position: int) -> str:
        return self.keys(np.array([position], np.int64))[0]

    def keys(self, positions: Positions) -> list[str]:
        raise NotImplementedError

    def find(self, keys: list[Any]) -> Positions:
        """Return each key's position, or -1."""
        raise NotImplementedError

    def repeats_keys(self) -> bool:
        """Return whether this node, apart from its children, may have a key at more than one position."""
        return any(table.counts["keyed"] > table.counts["distinct"] for table in self.tables())

    def tables(self) -> list[Table]:
        """Return the indexed files underneath."""
        raise NotImplementedError

    def origins(self, position: int) -> list[tuple[str, str]]:
        """Return each file that a sample is read from, and the place in it, for messages."""
        return []

    def identity(self) -> str:
        """Return a digest of the records and their order, wherever the files are. Saved state has it."""
        raise NotImplementedError

    def is_mapped(self) -> bool:
        """Return whether some of the samples have been through a user's function."""
        return False

    def random_layers(self) -> int:
        return 0

    def repeats_samples(self) -> bool:
        """Return whether a mix underneath gives a sample at several positions without being told to."""
        return False

    def splits(self) -> dict[Hashable, tuple[float, float]]:
        """For each hash by which all of its samples were split off: the range that theirs are in."""
        return {}

    def paddings(self) -> dict[str, Any]:
        """Return the value that each padded column is padded with."""
        return {}

    def holds_list(self, name: str) -> bool:
        """For a leaf: return whether its spec or schema gives each sample a list of this field's values."""
        return False

    def undecoded(self, names: set[str]) -> Node:
        """For a leaf that decodes images by itself: return a copy that gives these fields as files."""
        return self

    def declared(self) -> Declared:
        """Return the fields that are not stacked when samples are collated."""
        return {}


class Traits(NamedTuple):
    """What a view remembers of the nodes underneath, so that it never has to walk them."""

    tables: list[Table]
    mapped: bool
    random_layers: int
    paddings: dict[str, Any]
    sample_bytes: int
    declared: Declared
    splits: dict[Hashable, tuple[float, float]]
    repeats_samples: bool = False


def traits_of(nodes: Sequence[Node]) -> Traits:
    """Return the traits of some nodes together."""
    each = [
        node.traits
        if isinstance(node, View)
        else Traits(
            node.tables(),
            node.is_mapped(),
            node.random_layers(),
            node.paddings(),
            node.sample_bytes(),
            {},
            {},
        )
        for node in nodes
    ]
    if len(each) == 1:
        return each[0]
    lists = {id(traits.tables): traits.tables for traits in each}.values()
    return Traits(
        list(dict.fromkeys(table for tables in lists for table in tables)),
        any(traits.mapped for traits in each),
        max(traits.random_layers for traits in each),
        {name: value for traits in each for name, value in traits.paddings.items()},
        max(traits.sample_bytes for traits in each),
        {name: kind for traits in each for name, kind in traits.declared.items()},
        {
            key: (min(t.splits[key][0] for t in each), max(t.splits[key][1] for t in each))
            for key in each[0].splits
            if all(key in traits.splits for traits in each)
        },
        any(traits.repeats_samples for traits in each),
    )


class View(Node):
    """A node made of others. Views share their children, so a walk must visit each of them only once."""

    def __init__(self, children: Sequence[Node], length: int, identity: str) -> None:
        self.children = list(children)
        self.length = length
        self.traits = traits_of(children)
        self._identity = identity

    def replacing(self, other: View) -> View:
        """Give this new view the identity and traits of another, and return it."""
        self.traits, self._identity = other.traits, other._identity
        return self

    def locate(self, find_in: Callable[[Node], Positions]) -> Positions:
        """`find`, given a function that looks the keys up in a child."""
        raise NotImplementedError

    def find(self, keys: list[Any]) -> Positions:
        return _Search(keys).find_in(self)

    def repeats_keys(self) -> bool:
        return False

    def identity(self) -> str:
        return self._identity

    def tables(self) -> list[Table]:
        return self.traits.tables

    def is_mapped(self) -> bool:
        return self.traits.mapped

    def random_layers(self) -> int:
        return self.traits.random_layers

    def paddings(self) -> dict[str, Any]:
        return self.traits.paddings

    def declared(self) -> Declared:
        return self.traits.declared

    def repeats_samples(self) -> bool:
        return self.traits.repeats_samples

    def splits(self) -> dict[Hashable, tuple[float, float]]:
        return self.traits.splits

    def sample_bytes(self) -> int:
        return self.traits.sample_bytes


class _Search:
    """Looks some keys up, at most once in each node."""

    def __init__(self, keys: list[Any]) -> None:
        self._keys = keys
        self._found: dict[Node, Positions] = {}

    def find_in(self, node: Node) -> Positions:
        if node not in self._found:
            self._found[node] = node.locate(self.find_in) if isinstance(node, View) else node.find(self._keys)
        return self._found[node]


def walk(node: Node, joined: bool = False) -> Iterator[Node]:
    """Yield a node and all that its keys come from, each once. `joined` adds the second sides of joins."""
    waiting, seen = [node], {node}
    while waiting:
        yield (node := waiting.pop())
        sources = {*node.children, *([node.other] if joined and hasattr(node, "other") else [])}
        waiting += sources - seen
        seen |= sources


def settings_of(node: Node) -> list[str]:
    """Name the arguments that the identities of the views depend on."""
    found = {each.settings for each in walk(node)} - {""}
    if node.splits():
        found.add("the fractions and seed of split (in tfd 0.2, a split of a part had rescale=False)")
    return sorted(found)


def stream_sample_bytes(node: Node) -> int:
    """Return the size of a sample by which the stream order chooses its run length."""
    return min(node.sample_bytes(), RUN_BYTES // max(each.shortest_run for each in walk(node)))


def may_repeat_keys(node: Node) -> bool:
    """Return whether a key may be at more positions than the one that `find` gives."""
    return any(each.repeats_keys() for each in walk(node))


def in_chunks(length: int, size: int = 1 << 14) -> Iterator[Positions]:
    """Yield all the positions of a node, some at a time."""
    for start in range(0, length, size):
        yield np.arange(start, min(length, start + size), dtype=np.int64)


class Wrapper(View):
    """A node with its parent's positions and keys."""

    def __init__(self, parent: Node) -> None:
        self.parent = parent  # First, so that pickling a long chain of views recurses less deeply.
        super().__init__([parent], parent.length, parent.identity())

    def extents(
        self, positions: Positions, steps: Positions, epoch_seed: EpochSeed
    ) -> Iterator[tuple[Table, Extents]]:
        return self.parent.extents(positions, steps, epoch_seed)

    def raw(self, position: int) -> bytes:
        return self.parent.raw(position)

    def column(self, query: Query, positions: Positions | None) -> Any:
        return self.parent.column(query, positions)

    def keys(self, positions: Positions) -> list[str]:
        return self.parent.keys(positions)

    def locate(self, find_in: Callable[[Node], Positions]) -> Positions:
        return find_in(self.parent)

    def origins(self, position: int) -> list[tuple[str, str]]:
        return self.parent.origins(position)


_BATCH_BYTES = 2 << 20
_BATCH_SAMPLES = 256


def record_bytes(node: Node) -> int:
    """Return the mean size of a record, in the table where that is largest."""
    return max([1, *(table.stored_bytes // max(1, len(table)) for table in node.tables())])


def iterate(node: Node, epoch_seed: EpochSeed) -> Iterator[Any]:
    step = max(1, min(_BATCH_SAMPLES, _BATCH_BYTES // record_bytes(node)))
    for start in range(0, node.length, step):
        stop = min(node.length, start + step)
        try:
            samples = node.samples(np.arange(start, stop, dtype=np.int64), epoch_seed)
        except Error:
            # One at a time, the samples before the bad one still arrive.
            samples = _one_by_one(node, range(start, stop), epoch_seed)
        yield from samples


def _one_by_one(node: Node, positions: range, epoch_seed: EpochSeed) -> Iterator[Any]:
    for position in positions:
        try:
            sample = node.sample(position, epoch_seed)
        except CorruptDataError as error:
            owner = next((table for table in node.tables() if error.path in table.request.texts), None)
            if owner is None or owner.request.on_corrupt != "skip":
                raise
            owner.skipped.count(damage_of(error))
        else:
            yield sample
