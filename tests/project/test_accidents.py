"""Random sequences of everyday accidents, against a plain dict of what the files hold."""

import contextlib
import functools
import os
import pickle
import random
import shutil

import pytest

import tfd
from tfd import wds

pytestmark = pytest.mark.filterwarnings("ignore::tfd.DataWarning")

NAMES = 4
BYTES = tfd.FixedLenFeature([], "bytes")


class Reader:
    """A reader, and the versions of the dataset that it may be showing."""

    def __init__(self, reader, folder, versions):
        self.reader, self.folder, self.versions = reader, folder, versions

    @property
    def by_key(self):
        return not isinstance(self.reader, tfd.Dataset)

    def read(self, key, batched):
        if self.by_key and not batched:
            return self.reader.get_feature(key, "v")
        try:
            if self.by_key:
                return self.reader.get_batch([key], {"v": BYTES})["v"][0]
            positions = self.reader.positions([key])
        except KeyError:
            return None
        return self.reader.get_batch(positions)["v"][0] if batched else self.reader[positions[0]]["v"]


class World:
    def __init__(self, root, format, seed):
        self.root, self.format, self.rng = root, format, random.Random(seed)
        self.folder, self.out = root / "data0", root / "out"
        self.folder.mkdir()
        self.folders = {self.folder: {}}  # Folder -> shard name -> key -> value.
        self.readers, self.deleted, self.values_read = [], {}, 0
        self.disturbed = set()  # The readers that have a reason to refuse a read.
        self.size = self.rng.choice([8, 3000, 30_000])

    @property
    def shards(self):
        return self.folders[self.folder]

    def version(self, folder):
        return {key: value for shard in self.folders[folder].values() for key, value in shard.items()}

    def store(self, name, keys):
        samples = {key: self.rng.randbytes(self.size) for key in keys}
        in_place = self.rng.random() < 0.5
        path = self.root / f"new-{name}" if in_place else self.folder / name
        with (wds.TarWriter if self.format == "tar" else tfd.TFRecordWriter)(path) as writer:
            for key, value in samples.items():
                writer.write({"__key__" if self.format == "tar" else "key": key, "v": value})
        if in_place:
            shutil.copyfile(path, self.folder / name)
        self.shards[name] = samples

    def write(self):
        """Add a shard, or write one with other keys."""
        number = self.rng.randrange(NAMES)
        keys = self.rng.sample(range(6), self.rng.randint(1, 5))
        self.store(f"{number}.{self.format}", [f"k{number}{key}" for key in keys])

    def rewrite(self):
        """The same keys and sizes with other values, and perhaps the same mtime."""
        name = self.rng.choice(sorted(self.shards))
        before = os.stat(self.folder / name)
        self.store(name, list(self.shards[name]))
        if self.rng.random() < 0.5:
            os.utime(self.folder / name, ns=(before.st_atime_ns, before.st_mtime_ns))

    def remove(self):
        name = self.rng.choice(sorted(self.shards))
        os.remove(self.folder / name)
        del self.shards[name]

    def copy(self):
        target = self.root / f"data{len(self.folders)}"
        shutil.copytree(self.folder, target, copy_function=self.rng.choice([shutil.copy, shutil.copy2]))
        self.folders[target], self.folder = dict(self.shards), target

    def open(self):
        by_key = tfd.TarRandomAccess if self.format == "tar" else tfd.TFRecordRandomAccess
        by_position = functools.partial(tfd.Dataset, features={"v": BYTES})
        reader = self.rng.choice([by_key, by_position])(self.folder, io=self.rng.choice(["mmap", "pread"]))
        version = self.version(self.folder)
        assert len(reader) == len(version)
        self.readers = [*self.readers[-3:], Reader(reader, self.folder, [version])]

    def pickle(self):
        old = self.rng.choice(self.readers)
        with contextlib.suppress(tfd.Error):
            new = Reader(pickle.loads(pickle.dumps(old.reader)), old.folder, list(old.versions))
            if new.by_key:  # It opens its files anew, and has no positions to keep.
                names = map(os.path.basename, getattr(new.reader, f"{self.format}_files"))
                now = self.folders[old.folder]
                new.versions.append({k: v for name in names for k, v in now.get(name, {}).items()})
            self.readers.append(new)

    def read(self):
        reader = self.rng.choice(self.readers)
        for key in [
            *self.rng.choices(sorted(reader.versions[0]) or ["k"], k=5),
            f"k{self.rng.randrange(NAMES)}0",
        ]:
            try:
                value = reader.read(key, batched=self.rng.random() < 0.5)
            except tfd.Error:
                assert reader in self.disturbed
                continue
            reader.versions = [version for version in reader.versions if version.get(key) == value]
            assert reader.versions, f"{key} is not of the version that the reader opened"
            self.values_read += value is not None

    def convert(self):
        if self.format != "tar":
            return
        name = self.rng.choice(sorted(self.shards))
        with contextlib.suppress(tfd.Error):
            tfd.convert(self.folder / name, self.out, delete=True)
        if not (self.folder / name).exists():
            self.deleted |= {value: key for key, value in self.shards.pop(name).items()}
        outputs = tfd.Dataset(self.out, {"key": BYTES, "v": BYTES}) if self.out.exists() else []
        assert self.deleted.items() <= {(sample["v"], sample["key"].decode()) for sample in outputs}

    def run(self, steps):
        changes = [self.write, self.write, self.rewrite, self.rewrite, self.remove, self.convert]
        for _ in range(steps):
            if not self.shards:
                step = self.write
            elif not self.readers:
                step = self.open
            else:
                step = self.rng.choice([*changes, self.copy, *[self.open] * 3, self.pickle, *[self.read] * 8])
            step()
            if step in changes or step == self.pickle:
                self.disturbed.update(self.readers)


@pytest.mark.parametrize("format", ["tfrecord", "tar"])
@pytest.mark.parametrize("seed", range(12))
def test_reads_give_the_opened_version_or_an_error_and_no_sample_is_lost(tmp_path, format, seed):
    world = World(tmp_path, format, seed)
    world.run(120)
    assert world.values_read > 10
