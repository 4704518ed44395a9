"""An HTTP server on loopback that answers late, as an object store does. It has a process of its own."""

import asyncio
import contextlib
import multiprocessing
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def serving(folder: Path, latency: float) -> Iterator[tuple[str, Callable[[], int]]]:
    """Gives the folder's URL, and a function that counts the bytes of all bodies sent so far."""
    spawn = multiprocessing.get_context("spawn")
    sent = spawn.RawValue("q", 0)
    receiver, sender = spawn.Pipe(duplex=False)
    process = spawn.Process(target=_run, args=(folder, latency, sent, sender), daemon=True)
    process.start()
    sender.close()
    try:
        yield f"http://127.0.0.1:{receiver.recv()}", lambda: int(sent.value)
    finally:
        process.kill()
        process.join()
        receiver.close()


def _answer(files: dict[bytes, bytes], request: bytes) -> tuple[bytes, bytes]:
    method, path, _ = request.split(b" ", 2)
    if (data := files.get(path)) is None:
        return b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n", b""
    head, start, stop = b"HTTP/1.1 200 OK\r\n", 0, len(data)
    if wanted := re.search(rb"(?i)\nrange: bytes=(\d+)-(\d*)", request):
        start, stop = int(wanted[1]), min(stop, int(wanted[2] or stop) + 1)
        head = b"HTTP/1.1 206 Partial\r\nContent-Range: bytes %d-%d/%d\r\n" % (start, stop - 1, len(data))
    head += b'ETag: "1"\r\nAccept-Ranges: bytes\r\nContent-Length: %d\r\n\r\n' % (stop - start)
    return head, b"" if method == b"HEAD" else data[start:stop]


def _run(folder: Path, latency: float, sent: Any, sender: Any) -> None:
    files = {f"/{path.name}".encode(): path.read_bytes() for path in folder.iterdir()}

    async def talk(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                head, body = _answer(files, await reader.readuntil(b"\r\n\r\n"))
                await asyncio.sleep(latency)
                sent.value += len(body)
                writer.write(head + body)

    async def listen() -> None:
        server = await asyncio.start_server(talk, "127.0.0.1", 0, backlog=1024)
        sender.send(server.sockets[0].getsockname()[1])
        await server.serve_forever()

    asyncio.run(listen())
