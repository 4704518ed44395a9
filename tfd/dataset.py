"""Records by position."""

from __future__ import annotations

import contextlib
import math
import operator
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex, overload

import numpy as np

from tfd._features.collate import Field, Schema
from tfd._features.schemaless import Features, feature_names
from tfd._features.text import comparable
from tfd._formats import TFRECORD
from tfd._formats.tar.listing import KeyRule
from tfd._index.config import Build, IndexConfig
from tfd._inputs.numbering import short_of_tfds
from tfd._inputs.resolve import Inputs, resolve
from tfd._keyed import DEFAULT_ON_DUPLICATE, OnDuplicate, duplicate_policy
from tfd._order import torch_loader
from tfd._order.seeded import DeferredBatch
from tfd._read.columns.reading import Query
from tfd._read.keys import OnMissing, as_python, flatten_keys
from tfd._read.table import Access, IoMode
from tfd._read.tables import open_table
from tfd._read.views.arrow import ArrowStream
from tfd._read.views.copies import separate_repeats
from tfd._read.views.decoding import Decoded
from tfd._read.views.files import Payloads, Records, in_order_of
from tfd._read.views.flattening import picked, sliced
from tfd._read.views.keys import split, unique, without
from tfd._read.views.mapping import Mapped, Parsed
from tfd._read.views.mixing import refuse_overlap
from tfd._read.views.presence import checked_column, summary
from tfd._read.views.sources import Source
from tfd._read.views.tracing import key_of, raw_of
from tfd._read.views.view import Context, View, find, in_chunks
from tfd._storage.damage import OnCorrupt, Skipped, damage_of
from tfd._storage.locate import PathLike
from tfd._util.checks import at_least, check_choice
from tfd._util.imports import import_late
from tfd._util.messages import warn
from tfd._util.probing import HEADERS
from tfd._util.resources import Closing
from tfd._util.sharing import Shared
from tfd.errors import CorruptDataError, Error, InputError, SchemaError, StaleIndexError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from tfd._read.views.view import Positions
    from tfd.audio import Decode as AudioDecode
    from tfd.image import Decode, Mask
    from tfd.video._clips import Clip

__all__ = ["Dataset"]

_CHUNK_BYTES, _CHUNK_SAMPLES = 2 << 20, 256  # What iterating reads at once.
_SAMPLES_SHOWN = 3
_FEW_POSITIONS = 64  # Up to so many, Python's `min` and `max` are quicker than NumPy's.
_MASK_RANGES = {(0, 0), (0, 1), (1, 1), (-2, -2), (-2, -1), (-1, -1)}
_KEY_TYPES = (str, bytes, int, float, np.number)


class Dataset(Closing):
    """The records of a list of files, by position. Safe in many threads and across `fork`, and picklable.

    Chains of slices, selections and `concat` collapse into one view, as do chains of maps. Views of different
    kinds nest, and pickle fails at about 300 levels. A mapped view pickles if its function does.

    Args:
        inputs: A file, folder, pattern, or a list of them. A list keeps its order.
        features: A dict of specs; or a list of the names to read; or None for every feature. For
            TFRecord records of any kind: `bytes`, which gives them as they are, or a function of a record's
            bytes, which is applied as by `map`.
        key: The feature that holds the keys. "auto" is "key" if the first record has it; None is no keys.
        key_rule: Whether a tar member's name splits at its "first_dot" (the default) or its "last_dot".
        copy: False gives bytes values as read-only memoryviews.
        index_file: Where the index is kept. By default it lies beside the data.
        io: "mmap", "pread" or "auto". "auto" maps up to 4,096 shards on a local disk if they fit in three
            quarters of the memory and in 64 GiB; beyond that, each worker's page tables would grow large.
            A process maps at most 12,288 shards, and reads any others with `pread`.
        verify: Check both CRCs at every read. False still compares the record's length and stored CRC with
            the index, and lets a mapped read touch only the features that it needs.
        build: "never" raises StaleIndexError instead of building an index.
        check_fresh: False does not check the files for changes when opening.
        on_corrupt: "skip" leaves damaged records out of the index, with a warning.
        on_duplicate: A repeated key finds its last record, with a warning unless you pass "last". "error"
            refuses the files.
        max_workers: The threads that build the index.
        fs: An fsspec file system that the inputs are on.
        storage_options: What fsspec needs to open the inputs' URLs.

    Raises:
        FileNotFoundError: An input is missing.
        InputError: An option is invalid, or the inputs are not shards of one format.
        CorruptDataError: A file is damaged. Any later read can raise it too.
        StaleIndexError: `build` is "never" and the index is missing or stale. A read raises it if a file has
            changed since.
    """

    _view: View
    _context = Context(as_samples=True)  # It has the epoch of `set_epoch`.
    _shared_epoch: Shared | None = None  # That epoch and the process that set it, for PyTorch's workers.
    _arrow: ArrowStream | None = None  # Kept for its schema, which DuckDB asks for several times in a query.

    def __init__(
        self,
        inputs: Inputs,
        features: Features | Callable[[bytes], Any] = None,
        key: str | None = "auto",
        *,
        copy: bool = True,
        key_rule: KeyRule | None = None,
        index_file: PathLike | None = None,
        io: IoMode = "auto",
        verify: bool = True,
        build: Build = "auto",
        check_fresh: bool = True,
        on_corrupt: OnCorrupt = "raise",
        on_duplicate: OnDuplicate = DEFAULT_ON_DUPLICATE,
        max_workers: int | None = None,
        fs: Any = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        policy = duplicate_policy(on_duplicate)
        files = resolve(
            inputs, check_content=check_fresh, one_split=True, fs=fs, storage_options=storage_options
        )
        if callable(features) and files.format is not TFRECORD:
            raise InputError(
                f"{files.paths[0]} is a tar archive, whose samples have several members. A function or "
                "`bytes` in place of a spec is for TFRecord files. Use Dataset(files).map(function)."
            )
        config = IndexConfig.of(
            files,
            key,
            index_file,
            build=build,
            check_fresh=check_fresh,
            on_corrupt=on_corrupt,
            workers=max_workers,
        )
        access = Access(io, verify, key_rule=key_rule)
        try:
            table = open_table(config, access)
        except StaleIndexError:
            if (key, build) != ("auto", "never") or files.format.own_key:
                raise
            # No key was asked for, so an index that was built for another one serves, by position.
            table, key = open_table(replace(config, key=None), access), None
        if check_fresh and on_corrupt == "raise":
            for loss in short_of_tfds(table.config.paths, lambda n: len(table.index.piece("rows", n))):
                raise loss.error()
        if callable(features):
            view = in_order_of(Payloads(table, key, copy, policy), files.paths)
            self._view = view if features is bytes else Parsed(view, features, None, {})
        else:
            key = "auto" if files.format.own_key else key
            self._view = in_order_of(Records(table, key, features, copy, policy), files.paths)

    def _of(self, view: View) -> Dataset:
        dataset = Dataset.__new__(Dataset)
        dataset._view, dataset._context = view, self._context
        return dataset

    def _position(self, position: int) -> int:
        length, index = self._view.length, operator.index(position)
        if not -length <= index < length:
            raise IndexError(f"position {index} is outside a dataset of {length} samples")
        return index + length if index < 0 else index

    def _positions(self, positions: ArrayLike) -> Positions:
        array, length = np.asarray(positions), self._view.length
        if array.ndim != 1 or (array.dtype.kind not in "iu" and len(array)):
            raise TypeError(f"positions are a list of integers, not {array.dtype} of shape {array.shape}")
        if not len(array):
            return np.empty(0, np.int64)
        ends = array.tolist() if len(array) <= _FEW_POSITIONS else [int(array.min()), int(array.max())]
        lowest, highest = min(ends), max(ends)
        if lowest < 0 or highest >= length:
            self._position(lowest)
            self._position(highest)
        array = np.ascontiguousarray(array if array.flags.aligned else array.copy(), np.int64)
        return np.where(array < 0, array + length, array) if lowest < 0 else array

    def _context_now(self) -> Context:
        """PyTorch's DataLoader tells no epoch. Unless one was set, its generator gives new draws instead."""
        if not self._view.description.random_layers or not torch_loader.is_fetching():
            return self._context
        if self._shared_epoch is not None:
            return self._context._replace(epoch=int(self._shared_epoch.array[0]))
        if self._context.epoch:  # Its parent was told.
            return self._context
        seed, epoch = sys.modules["torch"].randint(1 << 62, [2], device="cpu").tolist()
        return self._context._replace(seed=seed, epoch=epoch >> 42)

    def _read(self, positions: Any, as_samples: bool) -> Any:
        """Read positions, under the seed and epoch that they bring from a Sampler, if any."""
        seed, epoch = getattr(positions, "seed_and_epoch", None) or self._context_now()[:2]
        context = Context(seed, epoch, getattr(positions, "draws", None), as_samples)
        return self._view.read(self._positions(positions), context)

    def __len__(self) -> int:
        return self._view.length

    @overload
    def __getitem__(self, item: slice) -> Dataset: ...
    @overload
    def __getitem__(self, item: SupportsIndex) -> Any: ...
    def __getitem__(self, item: Any) -> Any:
        view = self._view
        if type(item) is int and 0 <= item < view.length and not view.description.random_layers:
            return view.sample(item, self._context)
        if isinstance(item, slice):
            refuse_overlap(self._view, chosen := range(len(self))[item])
            return self._of(sliced(self._view, chosen))
        if isinstance(item, (str, list)) or getattr(item, "ndim", 0) > 0:
            raise TypeError("ds[...] takes a position or a slice. See get_batch, select and positions.")
        return view.sample(self._position(item), self._context_now())

    def __getitems__(self, positions: ArrayLike) -> list[Any]:
        """Return the samples at these positions, read together. PyTorch's DataLoader calls this."""
        if isinstance(positions, DeferredBatch):
            return positions
        return list(self._read(positions, True))

    def get_batch(self, positions: ArrayLike) -> Any:
        """Read some samples together.

        Args:
            positions: A list or array of integers. Negative ones count from the end.

        Returns:
            A dict with a column for each feature. After `map`, the collated samples.

        Raises:
            IndexError: A position is out of range.
            SchemaError: A record does not fit `features`.
        """
        return self._read(positions, False)

    def __iter__(self) -> Iterator[Any]:
        view, context = self._view, self._context
        for positions in in_chunks(view.length, view.description.batch_size(_CHUNK_BYTES, _CHUNK_SAMPLES)):
            try:
                samples = view.read(positions, context)
            except Error:  # One at a time, the samples before the bad one still arrive.
                samples = _one_by_one(view, positions, context)
            yield from samples

    def __contains__(self, item: object) -> bool:
        """Return whether a sample has this key, or if mapped samples are text or numbers, this value."""
        if getattr(item, "shape", None) == () or hasattr(item, "as_py"):
            item = as_python(item)
        if isinstance(item, _KEY_TYPES):
            first = self[0] if self._view.description.is_mapped and len(self) else None
            # Only bytes can equal bytes, so among those anything else is meant as a key.
            if not isinstance(first, _KEY_TYPES) or (type(first) is bytes and not isinstance(item, bytes)):
                return bool(find(self._view, [item])[0] >= 0)
        return item in iter(self)

    def select(self, positions: ArrayLike) -> Dataset:
        """Return a view of the samples at these positions, or of those where a boolean mask is true.

        A random view's sample that is selected again draws other random numbers.

        Raises:
            IndexError: A position is out of range, or the mask has another length.
            InputError: There is a 0 or a 1 for each sample, as when booleans were stored. That could be
                a mask or positions.
        """
        chosen = np.asarray(positions)
        if is_mask := chosen.dtype == bool:
            if chosen.shape != (len(self),):
                raise IndexError(f"a mask of shape {chosen.shape} does not fit {len(self)} samples")
            chosen = np.flatnonzero(chosen)
        elif _looks_like_mask(chosen, len(self)):
            raise InputError(
                "select got a 0 or a 1 for each sample, which is how booleans are stored. For a mask, pass "
                "column.astype(bool). If they are positions, select them from ds[:2]."
            )
        refuse_overlap(self._view, chosen := self._positions(chosen).copy())
        view = picked(self._view, chosen)
        return self._of(view if is_mask else separate_repeats(view, chosen))

    def column(
        self,
        name: str,
        *,
        item: str | Sequence[str | int] = (),
        header: str | None = None,
        default: Any = None,
    ) -> Any:
        """Return one stored feature of every sample. The first call scans the files, and caches the result.

        Args:
            name: A feature or a tar field, whether or not it is among the dataset's `features`.
            item: The feature is JSON, and this key of it is wanted. A list of keys goes deeper.
            header: The feature is a media file, and this is wanted of it: "duration" in seconds,
                "sample_rate", "channels", "width", "height", "upright_width" and "upright_height" (after EXIF
                rotation), "frames" or "fps". `name` may be "flac;mp3".
            default: Stands for an absent value or an unreadable header, in place of the spec's default.

        Returns:
            An array, which may be read-only, with a row for each sample. It has the shape of the spec or,
            without one, that of the values. If their number varies, it is a `Ragged`. Text is
            `bytes`, or from JSON `str`, and compares equal to both.

        Raises:
            SchemaError: A sample lacks the feature and there is no default, or all do, or one does not fit
                the spec.
            InputError: The samples come from a function.
        """
        path = (item,) if isinstance(item, (str, int)) else tuple(item)
        if header is not None:
            check_choice("header", header, *HEADERS)
            if path:
                raise InputError("item= reads JSON, and header= a media file. Pass only one.")
        return comparable(checked_column(self._view, Query(name, "values", path, header, default)))

    def columns(self, names: Sequence[str], *, default: Any = None) -> dict[str, Any]:
        """Return each feature's `column` by name, from one pass over the files. `default` may be by name.

        "json:a.b" stands for `column("json", item=["a", "b"])`, and "flac=duration" for
        `column("flac", header="duration")`, as they do for `tfd prebuild`.
        """
        names, known = feature_names(names), self._view.description
        own = set(known.schema)
        if any({":", "="} & set(name) and name not in own for name in names):
            own.update(name for table in known.tables if len(table) for name in table.fields(0) or ())
        defaults = default if isinstance(default, Mapping) else dict.fromkeys(names, default)
        asked = {name: Query.of(name, own)._replace(default=defaults.get(name)) for name in names}
        along = tuple(asked.values())
        return {n: comparable(checked_column(self._view, q._replace(along=along))) for n, q in asked.items()}

    def lengths(self, name: str, *, default: int | None = None) -> Positions:
        """Return how many values of a feature each sample has, or for tar how many bytes. See `column`."""
        return np.asarray(checked_column(self._view, Query(name, "lengths", default=default)))

    def unique(self) -> Dataset:
        """Return a view with one sample for each key: the one that `positions` finds. It reads no shard.

        Raises:
            SchemaError: Keys repeat, and some sample has none.
        """
        return self._of(unique(self._view))

    def drop(self, keys: Any, *, on_missing: Literal["raise", "skip"] = "raise") -> Dataset:
        """Return a view without these keys. Every sample of a repeated key goes. It reads no shard.

        Raises:
            KeyError: A key is missing, and `on_missing` is not "skip".
        """
        check_choice("on_missing", on_missing, "raise", "skip")
        listed = flatten_keys(list(keys) if isinstance(keys, (Set, Iterator)) else keys)[0]
        return self._of(without(self._view, listed, on_missing == "raise"))

    def write(
        self, prefix: PathLike, *, format: str | None = None, workers: int = 0, **options: Any
    ) -> list[str]:
        """Save the samples in order as indexed shards, as `ShardedWriter` does, and return their paths.

        A record that no function has touched is copied whole, whatever `features` names, and a join adds its
        features to it. In other samples, arrays become flat and lists of lists of strings keep their steps.
        TFRecord stores floats as float32. Nested dicts give names such as "a/b", and None is left out.

        Args:
            prefix: The folder or URL, and the start of each name.
            format: "tfrecord" or "tar". By default "tar" only for untouched tar samples. A tar member is
                bytes, text or a single number, unless its extension is json, npy or that of an image.
            workers: How many processes run the view's functions. The output is the same for any number.
            options: Those of `ShardedWriter`.

        Raises:
            InputError: The shards would replace this view's own files, or no sample would replace older ones.
            SchemaError: A value cannot be stored, such as a float64 whose whole part float32 would change.
        """
        return list(import_late("tfd.writer._saving").save(self, prefix, format, workers, options))

    def split(
        self, fractions: Mapping[str, float], seed: int = 0, *, on: str | None = None, rescale: bool = True
    ) -> dict[str, Dataset]:
        """Divide the samples into views by a hash of their keys, without reading a shard.

        A key stays in its part when samples are added, removed or reordered, so the sizes are approximate.

        Args:
            fractions: Each part's name and share, such as {"train": 0.98, "val": 0.02}. They add up to 1.
            seed: Selects the hash.
            on: A feature of one text or integer, read as by `column`, to hash in place of the key. Samples
                with the same value stay together.
            rescale: If this is a part of a split with the same seed, the fractions are shares of this part.
                False gives each key the part that it has in the whole data.

        Raises:
            SchemaError: A sample has no key, or no single value of `on`.
            InputError: The fractions are invalid, or the data was saved from a split with this seed.
        """
        names = sorted(fractions) if isinstance(fractions, Mapping) else []
        shares = [float(fractions[name]) for name in names]
        if not math.isclose(sum(shares), 1, abs_tol=1e-6) or min(shares) < 0:
            raise InputError(f"split takes a dict of fractions from 0 that add up to 1, not {fractions!r}")
        parts = dict(zip(names, split(self._view, shares, operator.index(seed), on, rescale), strict=True))
        if empty := [name for name in names if fractions[name] and not parts[name].length]:
            warn(f"The part {empty[0]!r} gets none of the {len(self):,} samples. Give it a larger fraction.")
        return {name: self._of(parts[name]) for name in fractions}

    def map(
        self, fn: Callable[[Any], Any], *, ragged: Iterable[str | int] = (), objects: Iterable[str | int] = ()
    ) -> Dataset:
        """Return a view whose samples are `fn(sample)`, computed at each read.

        In a batch, numbers and arrays are stacked, and it is an error if their shapes differ. Name such a
        field, or its number in a tuple, in `ragged` to get a `Ragged`, or in `objects` to get an object
        array. That holds after further maps too. An exception from `fn` gains a note that names the sample.
        """
        return self._of(Mapped(self._view, fn, None, _declared(ragged, objects)))

    def random_map(
        self,
        fn: Callable[[Any, np.random.Generator], Any],
        seed: int = 0,
        *,
        ragged: Iterable[str | int] = (),
        objects: Iterable[str | int] = (),
    ) -> Dataset:
        """Return a view whose samples are `fn(sample, rng)`, with `rng` seeded by (seed, epoch, position).

        A Loader, or a Sampler's batch of positions, brings its epoch and adds its own seed. Other reads use
        the epoch given to `set_epoch`. Without one, PyTorch's own DataLoader gets new numbers at each read.
        `ragged` and `objects` are as for `map`.
        """
        return self._of(Mapped(self._view, fn, operator.index(seed), _declared(ragged, objects)))

    def decode_audio(self, ops: Mapping[str, AudioDecode], seed: int = 0) -> Dataset:
        """Return a view with float32 samples in place of some fields' audio files, decoded at each read.

        A file's content decides its format: WAV, FLAC, MP3, Ogg, Opus, M4A and others. Of a video, the first
        audio stream is decoded.

        Args:
            ops: An operation of `tfd.audio` for each field. Fields are named as in `decode_images`.
            seed: As in `decode_images`.

        Raises:
            ImportError: soundfile, soxr or PyAV is not installed.
            SchemaError: At a read, a field is missing or cannot be decoded.
        """
        decoders = import_late("tfd.audio._decoder").audio_decoders(ops)
        return self._of(Decoded(self._view, decoders, operator.index(seed)))

    def decode_images(self, ops: Mapping[Any, Decode | Sequence[Decode] | Mask], seed: int = 0) -> Dataset:
        """Return a view with RGB pixels in place of some fields' image files, decoded at each read.

        Args:
            ops: An operation of `tfd.image` for each field. A field is a name, a path such as
                "observation/image", or alternatives such as "jpg;png". In a batch it becomes one uint8 array
                of shape [batch, height, width, 3], with a time axis after the first if it had one.
                A tuple of fields shares the first one's random draws, and a `box` describes that one.
                A missing field gets as many frames as the first, if both are in one group.
                Of steps, it otherwise gets as many as the other images of its group.
                A list of operations decodes the image once, and gives a tuple of columns.
            seed: Random crops depend on it and on the field's name, and otherwise are seeded as in
                `random_map`.

        Raises:
            ImportError: Pillow is not installed.
            SchemaError: At a read, a field is missing or cannot be decoded.
        """
        decoders, links = import_late("tfd.image._fields").image_decoders(ops)
        return self._of(Decoded(self._view, decoders, operator.index(seed), links))

    def decode_video(self, clips: Mapping[str, Clip], seed: int = 0) -> Dataset:
        """Return a view with RGB frames in place of some fields' video files, decoded at each read.

        Of an MP4 or MOV file in a plain tar, only the index and the clip's packets are read, unless a map
        comes first. Other files, and TFRecord records, are read whole.

        Args:
            clips: A `tfd.video.RandomClip` or `EvenFrames` for each field, which is named as in
                `decode_images`. It becomes uint8 of shape [batch, time, height, width, 3].
            seed: Random clips and crops depend on it, as in `decode_images`.

        Raises:
            ImportError: PyAV is not installed.
            SchemaError: At a read, a field is missing or cannot be decoded.
        """
        decoders, links = import_late("tfd.video._decoder").video_decoders(clips)
        return self._of(Decoded(self._view, decoders, operator.index(seed), links))

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch for random views and resampled mixes, when read without a Loader or Sampler."""
        self._context = Context(epoch=at_least("epoch", epoch, 0), as_samples=True)
        if self._view.description.random_layers:
            if self._shared_epoch is None or self._shared_epoch.array[1] != os.getpid():
                self._shared_epoch = Shared(np.array([0, os.getpid()]))
            self._shared_epoch.moved().array[0] = epoch

    def raw(self, position: int) -> bytes:
        """Return a TFRecord record's bytes, whether or not they are an Example. A mapped view has none."""
        view = self._view
        if type(position) is not int or not 0 <= position < view.length:
            position = self._position(position)
        return view.raw(position) if isinstance(view, Records) else raw_of(view, position)

    def key(self, position: int) -> str:
        """Return the key of the sample at a position. SchemaError means that it has none."""
        return key_of(self._view, self._position(position))

    def positions(self, keys: Any, *, on_missing: OnMissing = "raise") -> Positions:
        """Return the positions of these keys, as an int64 array of the same shape.

        Args:
            keys: A list, nested lists, an array, a tensor or an Arrow array.
            on_missing: "mask" gives -1 for a key that is absent. Take those out before you read: as a
                position, -1 is the last sample.

        Raises:
            KeyError: A key is missing.
        """
        check_choice("on_missing", on_missing, "raise", "mask")
        listed, shape = flatten_keys(keys)
        found = find(self._view, listed)
        if on_missing == "raise" and len(found) and found[first := int(found.argmin())] < 0:
            raise KeyError(listed[first])
        return found.reshape(shape)

    @property
    def files(self) -> list[str]:
        """The files underneath, in order. `Dataset(files)` opens the same data after shards were added."""
        configs = [table.config for table in self._view.description.tables]
        return list(dict.fromkeys(path for config in configs for path in config.listed or config.texts))

    @property
    def index_file(self) -> str:
        """Where the index in use is. For a view of several datasets, the first one's."""
        if not (tables := self._view.description.tables):
            raise InputError("This view has no index, since none of its samples come from files.")
        return tables[0].index_file

    @property
    def skipped(self) -> Skipped:
        """The damage that `on_corrupt="skip"` passed over."""
        counts = [table.skipped for table in self._view.description.tables]
        return Skipped(sum(count.records for count in counts), sum(count.bytes for count in counts))

    def close(self) -> None:
        """Release all files and mappings, which views share. A later read opens them again."""
        for table in self._view.description.tables:
            table.close()

    def __repr__(self) -> str:
        facts = "; ".join(summary(self._view))
        return f"<{type(self).__name__}: {facts}; {self._view.description.identity}>"

    def _repr_html_(self) -> str | None:
        """Show the first samples in a notebook. If they cannot be read, it shows the `repr`."""
        page, names = import_late("tfd._page"), getattr(self, "class_names", {})
        samples = (page.Sample(None, page.fields_of(self[at], names)) for at in range(len(self)))
        contents = page.PageContents(type(self).__name__, summary(self._view), samples)
        with contextlib.suppress(SchemaError):
            return str(page.in_notebook(contents, _SAMPLES_SHOWN))
        return None

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """Export the samples to DuckDB, Polars or pyarrow.

        Bytes are strings if all of a feature's are UTF-8. An absent feature is null. Without a spec, one that
        always has a single value is not a list. The first export reads the view once more to learn this; of
        mapped or decoded samples it tries 1,024, and a later one that does not fit is an error.
        """
        if self._arrow is None or self._arrow.context.epoch != self._context.epoch:
            self._arrow = ArrowStream(self._view, self._context)
        return self._arrow.reader().__arrow_c_stream__(requested_schema)


def _one_by_one(view: View, positions: Positions, context: Context) -> Iterator[Any]:
    for position in positions.tolist():
        try:
            sample = view.sample(position, context)
        except CorruptDataError as error:
            owner = next(
                (table for table in view.description.tables if error.path in table.config.texts), None
            )
            if owner is None or owner.config.on_corrupt != "skip":
                raise
            owner.skipped.count(damage_of(error))
        else:
            yield sample


def _declared(ragged: Iterable[str | int], objects: Iterable[str | int]) -> Schema:
    given: dict[Any, Iterable[str | int]] = {"ragged": ragged, "objects": objects}
    return {
        name: Field(collated=kind)
        for kind, names in given.items()
        for name in ([names] if isinstance(names, str) else names)
    }


def _looks_like_mask(values: Any, length: int) -> bool:
    """Return whether these are stored booleans, or `~` of them, or a row of one for each sample."""
    if length <= 2 or len(values.shape) == 0 or len(values) != length or values.dtype.kind not in "iu":
        return False
    return values.size == length and (int(values.min()), int(values.max())) in _MASK_RANGES


def as_dataset(source: Any, caller: str) -> Dataset:
    """Return a Dataset as it is, and a user's own source as a view."""
    if isinstance(source, Dataset):
        return source
    dataset = Dataset.__new__(Dataset)
    dataset._view = Source(source, caller)
    return dataset
