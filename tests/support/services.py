"""Checks that hold for every service that is tested with its real client library."""

import pytest

import tfd
from tests.support import keyed
from tests.support.remote import KEYS, SPEC, archive, keys_of, shard
from tfd._storage.locate import locate


def check_listings(service):
    """Folders and globs find what is there now."""
    how = {"storage_options": service.options}
    for number in range(8):
        service.put(f"set/s-{number}.tfrecord", shard(KEYS[5 * number :][:5]))
    for name in ("set", "set/", "set/*.tfrecord", "**/s-?.tfrecord"):
        assert keys_of([tfd.Dataset(service.url(name), SPEC, **how).get_batch(range(40))]) == KEYS
    grown = locate(service.put("set/s-0.tfrecord", shard()), options=service.options)
    assert grown.stat().size == len(shard())
    assert locate(service.put("set/t.tfrecord", shard()), options=service.options).kind() == "file"
    assert len(list(tfd.read_records(service.url("set/t.tfrecord"), **how))) == 40
    assert len(tfd.Dataset(service.url("set"), **how)) == 115
    with pytest.raises(FileNotFoundError, match="absent"):
        tfd.Dataset(service.url("set/absent.tfrecord"), **how)


def check_listed_tars(service):
    """A listing gives the version that a read finds."""
    for number in range(2):
        service.put(f"tars/{number}.tar", archive(KEYS[20 * number :][:20]))
    dataset = tfd.Dataset(service.url("tars"), storage_options=service.options)
    assert [sample["__key__"] for sample in dataset] == KEYS


def write_set(service, keys):
    with tfd.ShardedWriter(service.url("out/t"), max_records=4, storage_options=service.options) as writer:
        for key in keys:
            writer.write(keyed(key))


def read_set(service):
    return keys_of(tfd.read_tfrecords(service.url("out"), features=SPEC, storage_options=service.options))


def check_writing(service):
    """A set of shards replaces an older one."""
    for keys in (KEYS[:10], KEYS[10:16]):
        write_set(service, keys)
        assert read_set(service) == keys


def check_one_of_two_publishes(service, folder, monkeypatch):
    """Another job takes the name after this one has found it free."""
    (source := folder / "source").write_bytes(b"ours")
    target = locate(service.url("a.tfrecord"), options=service.options)
    is_file = type(target).is_file

    def overtaken(location):
        found = is_file(location)
        service.put("a.tfrecord", b"theirs")
        return found

    with monkeypatch.context() as patch:
        patch.setattr(type(target), "is_file", overtaken)
        with pytest.raises(FileExistsError, match="a.tfrecord"):
            target.store.put(str(source), target, replace=False)
    assert service.get("a.tfrecord") == b"theirs"
    target.store.put(str(source), target.sibling("b.tfrecord"), replace=False)
    assert service.get("b.tfrecord") == b"ours"
