"""AsyncWebDataset: the same samples, a free event loop, and nothing left behind."""

import asyncio
import contextlib
import contextvars
import gzip
import io
import os
import pickle
import threading

import pytest

import tfd
import tfd.wds as wds
from tests.support.servers import Server
from tests.support.tar import END, members, store, write_tars
from tests.support.wds import wait_until

KEYS = [f"{n:02d}" for n in range(40)]
SHARD = members(*(f"{key}.{field}" for key in KEYS for field in ("txt", "x"))) + END


def run(coroutine):
    """Run to the end, and see that no thread or task outlives it."""

    async def main():
        result = await asyncio.wait_for(coroutine, 20)
        assert asyncio.all_tasks() == {asyncio.current_task()}
        return result

    before = set(threading.enumerate())
    result = asyncio.run(main())
    for thread in set(threading.enumerate()) - before:
        if thread.name == "tfd":
            thread.join(2)
            assert not thread.is_alive()
    return result


async def gather(dataset):
    return [item async for item in dataset]


def keys(dataset):
    return [sample["__key__"] for sample in run(gather(dataset))]


class Reader:
    def __init__(self, data, stall=False):
        self.file, self.stall, self.closed = io.BytesIO(data), stall, False

    async def read(self, size):
        data = self.file.read(min(size, 7000))
        await asyncio.sleep(60 if self.stall and not data else 0)
        return data

    async def aclose(self):
        await asyncio.sleep(0.1 if self.stall else 0)
        self.closed = True


async def chunks(data, error=None):
    buffer = bytearray()
    for at in range(0, len(data), 5000):
        buffer[:] = data[at : at + 5000]
        yield buffer
        yield b""
    if error:
        raise error


def test_the_same_items_as_webdataset_in_every_epoch(tmp_path):
    # The order depends on the paths, so with few shards two epochs can be equal by chance.
    paths, _ = write_tars(tmp_path, shards=12, count=4)

    def make(kind):
        return kind(paths, shardshuffle=10, seed=1).shuffle(5, seed=2).to_tuple("__key__", "jpg").batched(3)

    plain, ours = make(wds.WebDataset), pickle.loads(pickle.dumps(make(wds.AsyncWebDataset)))
    epochs = [run(gather(ours)) for _ in range(2)]
    assert epochs == [list(plain), list(plain)]
    assert epochs[0] != epochs[1]


def test_readers_and_urls_together(tmp_path):
    reader = Reader(gzip.compress(SHARD))
    assert keys(wds.AsyncWebDataset([reader, store(tmp_path / "0.tar", SHARD), chunks(SHARD)])) == 3 * KEYS
    assert not reader.closed


def test_an_asyncio_stream(tmp_path):
    async def main():
        process = await asyncio.create_subprocess_exec("cat", store(tmp_path / "0", SHARD), stdout=-1)
        texts = await gather(wds.AsyncWebDataset(process.stdout).decode().to_tuple("txt"))
        await process.wait()
        return texts

    assert run(main()) == [(f"content of {key}.txt",) for key in KEYS]


@pytest.mark.parametrize("style", ["plain", "async", "context"])
def test_an_opener_serves_every_epoch_and_its_readers_are_closed(style):
    opened = []

    def plain(url):
        opened.append(Reader(SHARD))
        return opened[-1]

    async def awaited(url):
        return plain(url)

    opener = {"plain": plain, "async": awaited, "context": lambda url: contextlib.aclosing(plain(url))}[style]
    assert keys(wds.AsyncWebDataset("s-{0..1}", opener=opener, empty_check=False).repeat(2)) == 4 * KEYS
    assert [reader.closed for reader in opened] == 4 * [True]


def test_an_async_map():
    async def loop_of(sample):
        await asyncio.sleep(0)
        return threading.current_thread()

    assert set(run(gather(wds.AsyncWebDataset(Reader(SHARD)).map(loop_of)))) == {threading.main_thread()}


def test_failures_reach_the_handler_or_the_caller():
    with pytest.raises(ConnectionResetError):
        keys(wds.AsyncWebDataset(chunks(SHARD[:5120], ConnectionResetError())))
    with pytest.raises(tfd.CorruptDataError, match="<reader 0>"):
        keys(wds.AsyncWebDataset(Reader(SHARD[:5700])))
    with pytest.raises(tfd.InputError, match="no async reader"):
        keys(wds.AsyncWebDataset(io.BytesIO(SHARD)))
    with pytest.raises(tfd.InputError, match="async for"):
        list(wds.AsyncWebDataset(Reader(SHARD)))
    sources = [chunks(SHARD[:5120], ConnectionResetError()), Reader(b"<html>" * 20_000), Reader(SHARD)]
    assert keys(wds.AsyncWebDataset(sources, wds.ignore_and_continue)) == KEYS[:2] + KEYS


def test_the_loop_runs_while_a_stage_blocks():
    entered, released = threading.Event(), threading.Event()

    def block(sample):
        entered.set()
        return released.wait(5)

    async def main(url):
        reading = asyncio.ensure_future(gather(wds.AsyncWebDataset(url).slice(1).map(block)))
        while not entered.is_set():
            await asyncio.sleep(0.005)
        released.set()
        return await reading

    with Server(drops=[30_000]) as server:
        assert run(main(server.add("0.tar", SHARD))) == [True]


def test_reading_stays_a_bounded_way_ahead():
    made = []

    async def main():
        dataset = wds.AsyncWebDataset(Reader(SHARD), prefetch=3).map(lambda s: made.append(s) or s)
        async with contextlib.aclosing(aiter(dataset)) as items:
            await anext(items)
            await asyncio.to_thread(wait_until, lambda: len(made) >= 5)
            await asyncio.sleep(0.1)

    run(main())
    assert len(made) == 5  # One taken, three queued, and one that waits for room.


async def cancel_after_first(dataset):
    started = asyncio.Event()

    async def consume():
        async for _ in dataset:
            started.set()

    task = asyncio.ensure_future(consume())
    await started.wait()
    await asyncio.sleep(0.1)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


def test_cancelling_ends_a_silent_command(tmp_path):
    url = f"pipe:echo $$ > {tmp_path}/pid; cat {store(tmp_path / '0.tar', SHARD)}; exec sleep 60"

    async def main():
        await cancel_after_first(wds.AsyncWebDataset(url, wds.ignore_and_continue).repeat())
        with pytest.raises(ProcessLookupError):
            os.kill(int((tmp_path / "pid").read_text()), 0)

    run(main())


def test_cancelling_closes_a_silent_reader():
    reader = Reader(SHARD, stall=True)
    run(cancel_after_first(wds.AsyncWebDataset("0.tar", opener=lambda url: reader)))
    assert reader.closed


def test_a_break_closes_the_reader():
    reader = Reader(SHARD, stall=True)

    async def main():
        async for _ in wds.AsyncWebDataset("0.tar", opener=lambda url: reader):
            break
        for _ in range(500):
            if reader.closed:
                return True
            await asyncio.sleep(0.01)

    assert asyncio.run(main())


def test_stages_see_the_caller_s_context_variables():
    variable = contextvars.ContextVar("variable")
    variable.set("set")
    assert set(run(gather(wds.AsyncWebDataset(Reader(SHARD)).map(lambda _: variable.get())))) == {"set"}


def test_closing_the_loop_ends_an_abandoned_iteration(tmp_path):
    dataset = wds.AsyncWebDataset(store(tmp_path / "0.tar", SHARD), prefetch=1)
    items, loop = aiter(dataset.map(lambda _: threading.current_thread())), asyncio.new_event_loop()

    async def first():
        return await anext(items)

    thread = loop.run_until_complete(first())
    loop.close()
    thread.join(5)
    assert not thread.is_alive()
