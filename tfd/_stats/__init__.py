"""`tfd.stats`: what a dataset holds, from a summary of each batch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._inputs.resolve import Inputs, as_list
from tfd._read.views.selection import Picked, Sliced
from tfd._read.views.view import Context, View, walk
from tfd._stats.columns import SHAPE, Column, image_sizes, read_columns
from tfd._stats.summaries import Feature, add_hashes, words_of
from tfd._storage.locate import locate_all
from tfd._tfds.dataset import TFDSDataset
from tfd._tfds.examples import Examples
from tfd._tfds.prepared import Prepared, prepared_in
from tfd._util.checks import at_least
from tfd._util.progress import Progress
from tfd.dataset import Dataset
from tfd.errors import SchemaError
from tfd.loader import in_order

if TYPE_CHECKING:
    from tfd._ray import Cluster

_BATCH_BYTES, _BATCH_SAMPLES, _COMPUTED_SAMPLES = 16 << 20, 40_000, 64
_TASK_BYTES = 256 << 20


class _Summary:
    def __init__(self) -> None:
        self.features: dict[str, Feature] = {}
        self.hashes: list[Any] = []  # For each batch, two rows: of the keys (0 for none), and of the rest.

    def merge(self, other: _Summary) -> None:
        self.hashes += other.hashes
        for name, feature in other.features.items():
            if self.features.setdefault(name, feature) is not feature:
                self.features[name].merge(feature)

    def repeats(self, chosen: Callable[[Any], Any]) -> int:
        """Count the hashes that equal an earlier one. A quarter is sorted at a time, to save memory."""
        count = 0
        for quarter in range(4 if self.hashes else 0):
            hashes = np.concatenate([h.compress(h & 3 == quarter) for h in map(chosen, self.hashes)])
            hashes.sort()
            count += int(np.count_nonzero(hashes[1:] == hashes[:-1]))
        return count


class _Summarized(View):
    """Gives a summary in place of each batch, so that a Loader's threads and read-ahead serve."""

    def __init__(self, parent: View, context: Context) -> None:
        super().__init__(parent.length, parent.description, [parent])
        configs = [table.config for table in parent.description.tables]
        self.key_names = {c.format.own_key or ("key" if c.key == "auto" else c.key) for c in configs}
        leaves = [leaf for v in walk(parent) if isinstance(v, Examples) for leaf in v.decoder.leaves]
        images = frozenset(leaf.key for leaf in leaves if leaf.feature.encoding == "image")
        self.context = context if parent.description.is_computed else context._replace(encoded=images)

    def parts(self, positions: Any, context: Context) -> Any:
        return super().parts(positions, self.context._replace(reads=context.reads))

    def read(self, positions: Any, context: Context) -> _Summary:
        view, _, context, _ = self.parts(positions, context)[0]
        summary, hashes = _Summary(), np.zeros((2, len(positions)), np.uint64)
        keys: list[Any] = []
        with contextlib.suppress(SchemaError):  # It has no keys.
            keys = view.keys(positions, strict=False)
            keyed = [key is not None for key in keys] if None in keys else slice(None)
            hashes[0, keyed] = _core.hash_keys([key for key in keys if key is not None])
        named: dict[str, list[Column]] = {}
        for stored in read_columns(view, positions, context):
            for column in [stored, *(image_sizes(stored) if stored.values.dtype == object else ())]:
                named.setdefault(column.name, []).append(column)
        for name, columns in named.items():
            words = [words_of(column.values) for column in columns]
            if not name.endswith(SHAPE):
                summary.features[name] = Feature(columns, words)
            if name not in self.key_names or not keys:  # A mix has no keys, but its samples may.
                add_hashes(hashes[int(name not in self.key_names)], columns, words)
        summary.hashes.append(hashes)
        return summary


def _merged(summaries: Iterable[_Summary], view: View) -> _Summary:
    total, size = _Summary(), view.description.sample_bytes
    with Progress("reading", view.length * size) as progress:
        for summary in summaries:
            total.merge(summary)
            progress.add(size * sum(each.shape[1] for each in summary.hashes))
    return total


def _summary(view: View, context: Context, threads: int | None = None) -> _Summary:
    dataset = Dataset.__new__(Dataset)
    dataset._view = _Summarized(view, context)
    most = _COMPUTED_SAMPLES if view.description.is_computed else _BATCH_SAMPLES
    size = view.description.batch_size(_BATCH_BYTES, most)
    with in_order(dataset, size, threads) as loader:
        return _merged(loader, view)


def of_tfds(prepared: Prepared, split: str | None) -> Dataset:
    """Open a split: by default "train", or else the first."""
    default = "train" if "train" in prepared.splits else next(iter(prepared.splits), "train")
    return TFDSDataset(prepared.directory, split or default)


def figures(ds: Dataset, sample: int | None, seed: int, cluster: Cluster | None) -> dict[str, Any]:
    view, context = ds._view, ds._context
    if sample is not None and at_least("sample", sample, 1) < len(ds):
        view = Picked(view, np.sort(np.random.default_rng(seed).choice(len(ds), sample, replace=False)))
    if not view.length:
        total = _Summary()
    elif cluster is None:
        total = _summary(view, context)
    else:
        rows = range(view.length)
        step = view.description.batch_size(_TASK_BYTES, -(-len(rows) // cluster.limit))
        tasks = ((Sliced(view, rows[start : start + step]), context, 0) for start in rows[::step])
        total = _merged(cluster.map(_summary, tasks), view)
    features = {name: total.features[name].figures(view.length) for name in sorted(total.features)}
    has_keys = not view.length or any(each[0].any() for each in total.hashes)
    return {
        "records": view.length,
        "sampled_from": len(ds) if view.length < len(ds) else None,
        "duplicate_keys": total.repeats(lambda h: h[0][h[0] != 0]) if has_keys else None,
        "duplicate_records": total.repeats(lambda h: h[0] + h[1]),
        "duplicate_contents": total.repeats(lambda h: h[1]),
        "sorted_by": [name for name, entry in features.items() if entry["sorted"]],
        "features": features,
    }


def stats(data: Dataset | Inputs, *, sample: int | None = None, seed: int = 0) -> dict[str, Any]:
    """Read every sample, and return what `tfd stats --json` prints.

    Args:
        data: Any view; or files, as for `Dataset`; or a TFDS directory, for its "train" or first split.
        sample: Read only so many samples, drawn uniformly by `seed`. Every figure is then of those alone.

    Returns:
        `records`, and `sampled_from` if they are a sample. How many repeat an earlier one's key
        (`duplicate_keys`), all but its key (`duplicate_contents`) or both (`duplicate_records`), by 64-bit
        hashes. The features that they are `sorted_by`. And under `features`, for each name:

        - `type`; the records in which it is `present` and `missing`; its `nan` and `inf` values.
        - `min`, `max`, `mean`, `std` and `quantiles` of its finite numbers. `lengths` has the same of each
            record's number of values, and `bytes` of each text's or file's size.
        - The number of `distinct` values, the most `common` ones, and a `histogram`.
        - `approximate`: the figures that are estimates, since there are over 32,768 different values.
            `common` counts may then be too low, and `distinct` is None.

        A JSON member's items are named as in "json:a.b", and an image's size as in "jpg=width".
    """
    if isinstance(data, Dataset):
        return figures(data, sample, seed, None)
    paths = locate_all(as_list(data))
    found = prepared_in(paths) if len(paths) == 1 else None
    with of_tfds(found[0], None) if found else Dataset(paths, on_duplicate="last") as ds:
        return figures(ds, sample, seed, None)
