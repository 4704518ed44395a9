"""The event loop's turns when many sockets are ready at once."""

import asyncio
import contextlib
import socket
import time

import pytest

pytest.importorskip("aiohttp")

from tfd._storage.remote.client import SilenceLimit, client


def run(test):
    """Run a coroutine function with a client, and 100 sockets that each have a byte to read."""

    async def main():
        with contextlib.ExitStack() as stack:
            pairs = [list(map(stack.enter_context, socket.socketpair())) for _ in range(100)]
            for _, theirs in pairs:
                theirs.send(b"x")
            async with client()._pooled, client()._unpooled:
                return await test(asyncio.get_running_loop(), [ours for ours, _ in pairs])

    return asyncio.run(main())


def test_what_was_read_is_used_before_much_more_is_read():
    async def test(loop, sockets):
        waiting, counts = [], []

        def read(each):
            waiting.append(each.recv(1))
            counts.append(len(waiting))
            loop.call_soon(waiting.pop)

        for each in sockets:
            loop.add_reader(each, read, each)
        while len(counts) < 100:
            await asyncio.sleep(0)
        return counts

    assert max(run(test)) == 8


def test_a_socket_that_is_replaced_before_its_turn_keeps_its_reader():
    async def test(loop, sockets):
        for each in sockets:
            loop.add_reader(each, each.recv, 1)
        await asyncio.sleep(0)
        done = loop.create_future()
        loop.remove_reader(sockets[-1])
        loop.add_reader(sockets[-1], lambda: done.set_result(sockets[-1].recv(1)))
        return await asyncio.wait_for(done, 5)

    assert run(test) == b"x"


def test_waiting_for_a_turn_is_no_silence_of_the_server():
    async def test(loop, sockets):
        done = loop.create_future()
        for each in sockets[:-1]:
            loop.add_reader(each, lambda each=each: (each.recv(1), time.sleep(0.004)))
        loop.add_reader(sockets[-1], lambda: done.set_result(sockets[-1].recv(1)))
        with SilenceLimit(0.1):
            return await done

    assert run(test) == b"x"
