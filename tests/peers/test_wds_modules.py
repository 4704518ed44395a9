"""The submodules against webdataset's: names, signatures, and pipelines built from their parts."""

import gzip
import importlib
import inspect
import io
import itertools
import random
import re
from pathlib import Path

import lmdb
import numpy as np
import pytest
import webdataset
from torch.utils.data import DataLoader, IterableDataset

import tfd
import tfd.wds as wds
from tests.support.wds import all_keys, keys, write_shards

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

MODULES = "autodecode cache compat extradatasets filters gopen handlers mix pipeline shardlists tariterators"
MODULES += " tenbin utils writer"

LEFT_OUT = {
    "runs a shell unasked": "get_filetype",
    "hides a command's failure": "set_options",
    "runs code that a string names": "safe_eval lookup_sym",
    "unpickles unasked": "decode_pickle",
}
OTHER_SIGNATURE = {
    "ObsoleteException": "an exception, which has no signature",
    "Decoder": "more handlers may follow the first; its positional options are tested below",
    "ShardWriter": "start_shard is None, which also starts at 0, but says that no writer shares the pattern",
    "extradatasets.repeatedly": "the function of utils, not a class",
}


def defined_in(module):
    return {name: v for name, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__}


def parameters(thing):
    return inspect.signature(thing).parameters


def test_every_top_level_name():
    missing = {name for name in dir(webdataset) if name[0] != "_" and not hasattr(wds, name)}
    assert missing <= {"multi", "typecheck"}
    assert wds.__version__ == webdataset.__version__
    for name in "IterableDataset", "DataLoader", "TorchTensor":
        assert getattr(wds.pytorch, name) is getattr(webdataset.pytorch, name)


@pytest.mark.parametrize("module", MODULES.split())
def test_only_webdatasets_names_are_public(module):
    theirs, ours = (importlib.import_module(f"{top}.{module}") for top in ("webdataset", "tfd.wds"))
    assigned = re.findall(r"(?m)^(\w+)(?::.*)? = ", inspect.getsource(ours))
    public = {name for name in [*defined_in(ours), *assigned] if name[0] != "_"}
    assert public - {*dir(theirs), *wds.__all__} == set()


@pytest.mark.parametrize("module", MODULES.split())
def test_names_and_signatures(module):
    theirs, ours = (importlib.import_module(f"{top}.{module}") for top in ("webdataset", "tfd.wds"))
    left_out, faults = " ".join(LEFT_OUT.values()).split(), []
    for name, thing in defined_in(theirs).items():
        if hasattr(ours, name) == (name in left_out):
            faults.append(f"{name} is missing, or listed in vain")
        if (
            not hasattr(ours, name)
            or {name, f"{module}.{name}"} & OTHER_SIGNATURE.keys()
            or not callable(thing)
        ):
            continue
        expected, found = list(parameters(thing).values()), parameters(getattr(ours, name))
        if isinstance(thing, webdataset.filters.RestCurried) and name not in ("slice",):
            expected = list(parameters(thing.f).values())[1:]
            found = dict(list(found.items())[hasattr(getattr(ours, name), "__wrapped__") :])
        for at, wanted in enumerate(expected):
            if wanted.kind in (wanted.VAR_POSITIONAL, wanted.VAR_KEYWORD):
                continue
            got = found.get(wanted.name)
            in_place = got and (wanted.kind == wanted.KEYWORD_ONLY or list(found).index(wanted.name) == at)
            is_plain = isinstance(wanted.default, (bool, int, float, str, type(None)))
            if not in_place or (is_plain and got.default != wanted.default):
                faults.append(f"{name}({wanted})")
    assert faults == []


def test_names_split_alike():
    for size in range(7):
        for name in map("".join, itertools.product("a./", repeat=size)):
            assert wds.tariterators.base_plus_ext(name) == webdataset.tariterators.base_plus_ext(name), name


def own_samples(w, shards, **options):
    """Group without failing at a repeated field, and with no thought of end-of-shard markers."""
    tar, sample = w.tariterators, None
    for member in tar.tar_file_expander(tar.url_opener(shards), **options):
        key, field = tar.base_plus_ext(member["fname"])
        if key is not None:
            if sample is None or key != sample["__key__"] or field in sample:
                yield from [sample] * tar.valid_sample(sample)
                sample = {"__key__": key, "__url__": member["__url__"]}
            sample[field] = member["data"]
    yield from [sample] * tar.valid_sample(sample)


class OwnResampler(IterableDataset):
    def __init__(self, w, pattern):
        self.w, self.urls = w, w.shardlists.expand_urls(pattern)

    def __iter__(self):
        rng = random.Random(self.w.utils.pytorch_worker_seed())
        return ({"url": rng.choice(self.urls)} for _ in itertools.count())


def test_an_own_pipeline_with_resampled_shards_ranks_and_workers(tmp_path, monkeypatch):
    pattern, by_rank = write_shards(tmp_path), []

    def epoch(w, loader, **options):
        ds = w.DataPipeline(
            OwnResampler(w, pattern),
            lambda shards: own_samples(w, shards, **options),
            lambda samples: w.filters._shuffle(samples, 9, 4, rng=random.Random(1)),
            w.decode(),
        )
        return list(loader(ds.with_epoch(30), batch_size=None, num_workers=2))

    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        by_rank.append(epoch(webdataset, DataLoader, eof_value=None))
        assert epoch(wds, wds.WebLoader) == by_rank[-1]
        assert len(by_rank[-1]) == 60 and keys(by_rank[-1][::2]) != keys(by_rank[-1][1::2])
    assert by_rank[0] != by_rank[1]


def test_an_own_pipeline_over_our_resampled_shards(tmp_path, monkeypatch):
    pattern, drawn = write_shards(tmp_path), []
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        ds = wds.DataPipeline(
            wds.ResampledShards(pattern, 6, deterministic=True), lambda s: own_samples(wds, s)
        )
        found = list(wds.WebLoader(ds, batch_size=None, num_workers=2))
        for samples in found[::2], found[1::2]:
            drawn.append([{"url": sample["__url__"]} for sample in samples[::3]])
            assert samples == list(own_samples(webdataset, drawn[-1], eof_value=None))
    assert len(set(map(str, drawn))) == 4 and set(keys(found)) <= set(all_keys())


SAMPLE = {"__key__": "k", "__url__": "u", "a.jpg": b"1", "txt": b"2", "b.bin": b"3"}


def printed(w, **options):
    list(w.info(stream=(out := io.StringIO()), **options)([SAMPLE] * 7))
    return out.getvalue()


def epochs(w):
    stage = w.detshuffle(9, 4, seed=3)
    ds, found = w.DataPipeline(lambda: iter(range(30)), stage), [stage.epoch]
    for value in None, None, 7, None, 0:
        if value is not None:
            stage.epoch = value
        found += [list(ds), stage.epoch]
    shards = w.ResampledShards("a", 2)
    return found, shards.epoch, list(shards), shards.epoch


def members(w, pattern):
    return w.tariterators.tar_file_expander(w.cache.StreamingOpen()(w.tariterators.shardlist(pattern)))


def ten(w, path):
    w.tenbin.save(path, np.arange(3), np.ones((2, 2), "f2"), infos=["a", "b"])
    with open(path, "rb") as file:
        return repr((w.tenbin.read(file, 1), w.tenbin.read(file), w.tenbin.load(path, infos=True)))


def ten_parts(t):
    arrays, file = [np.arange(6, dtype="i2").reshape(2, 3), np.ones(40)], io.BytesIO()
    payloads = t.encode_list(arrays, ["a", "b"])
    t.write_chunk(file, b"ab")
    file.seek(0)
    shape, dtype, info = t.decode_header(t.encode_header(arrays[0], "name"))
    return [
        [bytes(payload) for payload in t.decode_chunks(t.encode_chunks(payloads))],
        repr(t.decode_list(payloads, True)),
        (list(shape), dtype, info, file.getvalue(), t.read_chunk(file), t.read_chunk(file)),
        (t.magic, t.str64("ab"), t.unstr64(25185), t.roundup(65), t.roundup(5, 4), t.long_to_short["int8"]),
        (t.bytelen(arrays[0]), bytes(t.bytedata(arrays[0])), t.check_infos(1, ["a"], True)),
    ]


def file_types(w, pattern):
    folder = Path(pattern).parent
    (folder / "a.gz").write_bytes(gzip.compress(b"a"))
    (folder / "empty").touch()
    return [w.cache.magic_filetype(str(path)) for path in sorted(folder.iterdir())]


class Five:
    size = 5


CASES = {
    "tenbin's parts": lambda w, p: ten_parts(w.tenbin),
    "file types": file_types,
    "tuples": lambda w, p: [w.filters.tuple2dict((5, 6)), w.filters.dict2tuple({1: "b", 0: "a"})],
    "length": lambda w, p: len(importlib.import_module(f"{w.__name__}.pipeline").add_length_method(Five())),
    "MSSource": lambda w, p: vars(w.shardlists.MSSource("a")),
    "claims": lambda w, p: [
        (w.shardlists.without_last_extension(name), w.shardlists.get_pid_from_filename(name))
        for name in ("a.tar._12_", "a.tar.gz", "a", "a._x_", "a._5_.b")
    ],
    "members": lambda w, p: list(members(w, p)),
    "groups": lambda w, p: list(w.tariterators.group_by_keys(members(w, p), suffixes={"cls"})),
    "extract_keys": lambda w, p: list(
        w.extract_keys("*.jpg;*.png", ".txt", "q", ignore_missing=True)([SAMPLE])
    ),
    "rename_keys": lambda w, p: list(w.rename_keys(("i", "*.jpg"), t="txt", keep_unselected=True)([SAMPLE])),
    "xdecode": lambda w, p: list(w.xdecode(("*.txt", lambda s: 7), jpg=lambda s: s.read() * 2)([SAMPLE])),
    "info": lambda w, p: [printed(w, n=1, every=3, name="N"), printed(w, fmt="{txt}")],
    "epoch": lambda w, p: epochs(w),
    "Decoder": lambda w, p: [w.Decoder([], *more)(SAMPLE) for more in [([], []), (None, None, "txt", True)]],
    "repeatedly": lambda w, p: list(w.repeatedly([([1, 2],)] * 2, nsamples=5)),
    "seeds": lambda w, p: [w.utils.make_seed(5, -7, 2**40), w.utils.pytorch_worker_info()],
    "encoder": lambda w, p: w.writer.make_encoder(True)({"__key__": "a", "cls": 1, "json": [1], "txt": "é"}),
    "tenbin": lambda w, p: ten(w, p.rpartition("/")[0] + "/a.ten"),
    "combine_values": lambda w, p: [repr(w.filters.combine_values(b)) for b in ([1, 2], ["a"], [np.ones(2)])],
    "RestCurried": lambda w, p: list(w.filters.RestCurried(itertools.islice)(2)("abc")),
    "mix": lambda w, p: list(w.mix.round_robin_longest(iter("abc"), iter("d"))),
    "cache names": lambda w, p: [
        w.cache.url_to_cache_name(u, 1) for u in ("s3://b/k/l/m.tar", "pipe:cat a/b")
    ],
}


@pytest.mark.parametrize("case", CASES)
def test_equal_results(case, tmp_path):
    pattern = write_shards(tmp_path, 2)
    assert CASES[case](wds, pattern) == CASES[case](webdataset, pattern)


@pytest.mark.parametrize("w", [wds, webdataset])
def test_deprecated_and_obsolete(w, monkeypatch):
    monkeypatch.delenv("ALLOW_OBSOLETE", raising=False)
    for marked, text in (w.utils.deprecated(abs), "abs"), (w.utils.deprecated("why")(abs), "why"):
        with pytest.warns(DeprecationWarning, match=text):
            assert marked(-3) == 3
    for marked, text in (w.utils.obsolete(abs), "abs"), (w.utils.obsolete(reason="why")(abs), "why"):
        with pytest.raises(w.utils.ObsoleteException, match=text):
            marked(-3)
    monkeypatch.setenv("ALLOW_OBSOLETE", "1")
    assert marked(-3) == 3


def test_ten_checks_do_what_webdataset_documents():
    """Its own refuse what they should accept."""
    wds.tenbin.check_acceptable_input_type([np.ones(1, "i2")], False)
    wds.tenbin.check_acceptable_input_type([np.ones(1, "f8")], True)
    for dtype, allow64 in ("f8", False), ("?", True):
        with pytest.raises(ValueError, match=np.dtype(dtype).name):
            wds.tenbin.check_acceptable_input_type([np.ones(1, dtype)], allow64)
    assert wds.tenbin.check_infos(1, ["a"], ("a",)) == 1
    with pytest.raises(ValueError, match="infos"):
        wds.tenbin.check_infos(1, ["a"], ["b"])


@pytest.mark.parametrize("workers", [0, 2])
def test_lmdb_keeps_only_whole_passes(tmp_path, workers):
    def loader():
        return wds.WebLoader(
            wds.WebDataset(pattern).lmdb_cached(tmp_path / "db", chunksize=2), None, num_workers=workers
        )

    pattern = write_shards(tmp_path)
    assert len(list(itertools.islice(loader(), 5))) == 5
    first = list(loader())
    for path in tmp_path.glob("*.tar"):
        path.unlink()
    assert list(loader()) == first and sorted(keys(first)) == all_keys()


def test_lmdb_leaves_another_database_alone(tmp_path):
    with lmdb.open(str(tmp_path)) as database, database.begin(write=True) as writing:
        writing.put(b"0", b"mine")
    with pytest.raises(tfd.InputError, match="holds other data"):
        list(wds.LMDBCached(tmp_path).run([1]))
    with lmdb.open(str(tmp_path)) as database, database.begin() as reading:
        assert list(reading.cursor()) == [(b"0", b"mine")]
