"""A prepared directory's examples by position."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd._index.config import Build
from tfd._read.table import Access, IoMode
from tfd._read.views.combining import Concatenated
from tfd._read.views.identity import digest
from tfd._read.views.selection import Runs, Selection, Sliced
from tfd._read.views.view import View
from tfd._storage.locate import PathLike
from tfd._tfds.choosing import selected, undecoded
from tfd._tfds.decoding import BatchDecoder
from tfd._tfds.episodes import Episodes
from tfd._tfds.examples import Examples
from tfd._tfds.goals import Goal
from tfd._tfds.opening import Slices
from tfd._tfds.prepared import Prepared, find_directory
from tfd._tfds.schema import Schema, class_names, describe, leaves
from tfd._tfds.splits import Instruction
from tfd._tfds.steps import KEPT, Steps, Windows
from tfd._tfds.transforming import transformed
from tfd._util.imports import import_late
from tfd.dataset import Dataset
from tfd.errors import SchemaError

if TYPE_CHECKING:
    from tfd._read.views.view import Positions


def _sources(view: View, positions: Positions) -> tuple[list[View], Positions, Positions]:
    """Return the views under slices and concatenations, and which of them each sample is from, and where."""
    if isinstance(view, Selection):
        return _sources(view.parent, view.many(positions))
    if not isinstance(view, Concatenated):
        return [view], np.zeros_like(positions), positions
    children, rows = view.route(positions)
    found: dict[View, int] = {}
    owners = np.empty_like(positions)
    for number in np.unique(children).tolist() or [0]:
        at = np.flatnonzero(children == number)
        views, which, rows[at] = _sources(view.children[number], rows[at])
        owners[at] = np.array([found.setdefault(each, len(found)) for each in views])[which]
    return list(found), owners, rows


def _chooses_from(view: View, decoder: BatchDecoder) -> bool:
    if isinstance(view, (Selection, Concatenated)):
        return all(_chooses_from(child, decoder) for child in set(view.children))
    return isinstance(view, (Examples, Episodes)) and view.decoder is decoder


class TFDSDataset(Dataset):
    """The examples of a prepared TFDS directory, in file order, decoded and nested as its schema is.

    Args:
        directory: The folder of one version, with its dataset_info.json; a path or a URL. Or a name, such
            as "mnist" or "c4/en:3.*.*".
        split: A name, slices such as "train[:10%]+test", or one of `tfds.even_splits`.
            Each split has an index of its own.
        features: The paths to read, such as ["image", "steps/action"]. By default, all.
        decoders: `SkipDecoding()` for the features to give as stored, by path or nested as the schema is.
        data_dir: Where a name is looked up. By default $TFDS_DATA_DIR, or ~/tensorflow_datasets.

    The other arguments are those of `Dataset`. `index_file` suits a selection from one split only, and
    always covers that whole split. Otherwise a slice needs only the shards that it touches.

    Slices, `select` and `split` give a TFDSDataset again. `column` gives decoded values, and `lengths` the
    size of their first axis: `lengths("steps")` is the length of each RLDS episode.

    Raises:
        InputError: The directory is not a prepared dataset, or lacks the split or one of its files.
        SchemaError: A feature is unknown, or features.json cannot be read.
        CorruptDataError: A file is damaged, or does not hold as many examples as the metadata lists.
    """

    def __init__(
        self,
        directory: PathLike,
        split: str | Instruction = "train",
        features: Any = None,
        decoders: Any = None,
        *,
        data_dir: PathLike | None = None,
        index_file: PathLike | None = None,
        io: IoMode = "auto",
        verify: bool = True,
        build: Build = "auto",
        check_fresh: bool = True,
        max_workers: int | None = None,
        fs: Any = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        prepared = Prepared(find_directory(directory, None, data_dir, False, fs, storage_options))
        self._schema = chosen_schema(prepared, features, decoders)
        slices = prepared.select(split)
        splits = {part.split.name: part.split for part in slices}
        if index_file is not None and len(splits) > 1:
            raise SchemaError(
                f"{prepared.directory}, split {split!r}: one index_file cannot serve several splits. "
                "Use concat."
            )
        self._origin = prepared, next(iter(splits)) if len(splits) == 1 else "train"
        options = {
            "index_file": index_file,
            "build": build,
            "check_fresh": check_fresh,
            "workers": max_workers,
        }
        chosen = Slices(slices, Access(io, verify), options)
        parts = chosen.open()
        self._decoder = decoder = BatchDecoder(self._schema)
        stored = prepared.schema
        known = None if stored is None else undecoded(stored, decoders)
        examples = {part.table: Examples(part.table, part.files, decoder, known, stored) for part in parts}
        views = [Sliced(examples[part.table], part.rows) for part in parts]
        self._view = view = views[0] if len(views) == 1 else Concatenated(views)
        identity, self._steps_identity = chosen.identities(parts)
        view.description = view.description._replace(identity=identity)

    def _of(self, view: View) -> Dataset:
        """A view that only chooses among these examples is a TFDSDataset too."""
        if not _chooses_from(view, self._decoder):
            return super()._of(view)
        dataset = TFDSDataset.__new__(TFDSDataset)
        dataset._view, dataset._context, dataset._origin = view, self._context, self._origin
        dataset._schema, dataset._decoder = self._schema, self._decoder
        is_same = (identity := view.description.identity) == self._view.description.identity
        dataset._steps_identity = self._steps_identity if is_same else digest("steps of", identity)
        return dataset

    @property
    def schema(self) -> dict[str, str]:
        """For the path of each stored feature that is read, its class, dtype and shape, as in `tfd info`."""
        return {leaf.key: describe(leaf) for leaf in leaves(self._schema or {})}

    @property
    def class_names(self) -> dict[str, list[str]]:
        """For the path of each ClassLabel whose names were saved, the names in order of label."""
        return class_names(self._schema)

    def write(
        self, prefix: PathLike, *, format: str | None = None, workers: int = 0, **options: Any
    ) -> list[str]:
        """Save the examples as a split of the prepared directory `prefix`, which TFDS opens too.

        `split=` names it: by default as the source's, or "train" for several. The directory's other splits
        stay. Examples keep all their stored features. With a `format`, this is `Dataset.write`.
        """
        if format is not None:
            return super().write(prefix, format=format, workers=workers, **options)
        source, split = self._origin[0], options.pop("split", self._origin[1])
        return list(import_late("tfd._tfds.saving").save(self, source, prefix, split, workers, options))

    def _episode_schema(self) -> Schema:
        if self._schema is None:
            raise SchemaError("Steps cannot be told apart without features.json. Restore that file.")
        return self._schema

    def map_steps(self, fn: Callable[[Any], Mapping[str, Any]], reads: str | Iterable[str]) -> TFDSDataset:
        """Return these RLDS episodes with features of their steps added or replaced, and steps dropped.

        `fn` runs now, once for each episode. Its results stay in memory, which workers share. They are never
        cached on disk, since a function may change unseen. The result can be sliced, and mapped again.

        Args:
            fn: Takes nested dicts of arrays over time, in which `steps["a/b"]` is `steps["a"]["b"]`. Returns
                a dict, nested or by path, with numbers or text for each step, of one dtype and shape in all
                episodes. Steps where its "__keep__" is false are dropped, and so is an episode with none
                left. Windows, goals, `__step__` and `__episode__` then count only what is kept.
            reads: The paths that `fn` gets: within the steps, or else of the episode's metadata. They are
                read as `column` reads them. Images are left out.

        Raises:
            SchemaError: `reads` names an image or no feature, or a result does not fit its episode. An
                exception from `fn` gains a note that names the episode.
        """
        if not len(self):
            return self
        paths = [reads] if isinstance(reads, str) else list(reads)
        sources = _sources(self._view, np.arange(len(self)))
        view, decoder, kept = transformed(*sources, self._episode_schema(), fn, paths)
        known = self._view.description.changed(KEPT, schema=view.description.schema)
        view.description = known._replace(identity=digest(known.identity, kept)) if kept else known
        dataset = TFDSDataset.__new__(TFDSDataset)
        dataset._view, dataset._context, dataset._origin = view, self._context, self._origin
        dataset._schema, dataset._decoder = decoder.schema, decoder
        dataset._steps_identity = digest(self._steps_identity, kept) if kept else self._steps_identity
        return dataset

    def steps(
        self,
        offsets: Mapping[str, int | Iterable[Any]] | None = None,
        *,
        metadata: str | Iterable[str] = (),
        goal: str | Iterable[str] = (),
        goal_within: int | None = None,
        seed: int = 0,
    ) -> Dataset:
        """Return a Dataset with a sample for each RLDS step, which reads and decodes only what it needs.

        `offsets` maps a path within the steps to the steps to take, counted from the sample's own: a list
        gives a time axis, nested lists an axis each, and a number none. By default it is every feature at 0.
        At an episode's ends the edge is repeated, and `sample["__valid__"][path]` is false there.
        `sample["__episode__"]` is the episode's position in this dataset, and `sample["__step__"]` the step's
        in its episode.

        `metadata` names features of the episode to add to each of its steps, under their own paths. They are
        read as `column` reads them.

        `goal` names features to take from one later step of the episode, as `sample["__goal__"]`. That step,
        `sample["__goal_step__"]`, is drawn uniformly, at most `goal_within` steps ahead, and is seeded as
        `random_map` is. An episode's last step is its own goal.

        The result's `column` has one value for each step, whatever the offsets are.

        The first call scans the split once for where each step's values are, and keeps that by the index.
        Raises SchemaError if the dataset has no steps, or `offsets` names no feature of them.
        """
        windows = Windows(self._episode_schema(), offsets)
        drawn = Goal.of(goal, goal_within, seed)
        if drawn is not None:
            windows.add_goal(drawn.paths)
        paths = [metadata] if isinstance(metadata, str) else list(metadata)
        sources, owners, rows = _sources(self._view, np.arange(len(self)))
        views: list[Steps] = []
        firsts, lengths, total = np.empty_like(rows), np.empty_like(rows), 0
        for number, source in enumerate(sources):
            assert isinstance(source, (Examples, Episodes))
            at = np.flatnonzero(owners == number)
            views.append(Steps(source, rows[at], at, windows, paths, drawn, self._steps_identity))
            firsts[at], lengths[at] = total + views[-1].starts[:-1], np.diff(views[-1].starts)
            total += views[-1].length
        if len(views) == 1:
            return Dataset._of(self, views[0])
        view = Runs(Concatenated(views), firsts, lengths)
        view.description = view.description._replace(identity=self._steps_identity)
        return Dataset._of(self, view)


def chosen_schema(prepared: Prepared, features: Any, decoders: Any) -> Schema | None:
    if prepared.schema is not None:
        return selected(undecoded(prepared.schema, decoders), features)
    if features is not None:
        raise SchemaError(
            f"{prepared.directory} has no features.json to choose from. Read it with tfd.Dataset."
        )
    return None
