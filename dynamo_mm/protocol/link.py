"""The connection from a frontend to a worker or its supervisor: length-prefixed messages over TCP.

Tokens don't travel as Ray calls, which cost ten times as much CPU on cores that the model needs.
A closed socket also reports a worker's death at once. The caller opens with the listener's secret,
which it learns through Ray; nothing is decoded before that has matched.
"""

import asyncio
import hmac
import secrets
import threading
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from typing import Any

from dynamo_mm.protocol import codec

HEARTBEAT_SECONDS = 1.0
_HEADER_BYTES = 8
_GREETING_SECONDS = 10.0
_READ_BUFFER_BYTES = 4 * 1024 * 1024

Address = tuple[str, int, bytes]  # a listener's host, port and secret


class Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self.silent_beats = 0

    @property
    def is_local(self) -> bool:
        own, other = (self._writer.get_extra_info(end) for end in ("sockname", "peername"))
        return bool(own and other) and own[0] == other[0]

    @classmethod
    async def connect(cls, host: str, port: int, secret: bytes) -> "Link":
        async with asyncio.timeout(_GREETING_SECONDS):
            reader, writer = await asyncio.open_connection(host, port, limit=_READ_BUFFER_BYTES)
        writer.write(secret)
        return cls(reader, writer)

    def send(self, value: Any) -> None:
        """Never blocks or fails: a broken link shows in `receive`."""
        if not self._writer.is_closing():
            self._writer.write(_frame(value))

    async def drain(self) -> None:
        """Wait until most of what was sent has left, or the link has ended."""
        with suppress(OSError):
            await self._writer.drain()

    async def receive(self) -> Any:
        """Raises `ConnectionError` once the link has ended."""
        try:
            size = int.from_bytes(await self._reader.readexactly(_HEADER_BYTES), "little")
            body = await self._reader.readexactly(size)
        except (OSError, EOFError) as error:
            raise ConnectionError("the link has ended") from error
        self.silent_beats = 0
        return codec.decode(body)

    def beat(self, heartbeat: Any, silence_limit: float) -> None:
        """Call once per `HEARTBEAT_SECONDS`. Ends the link when the peer has long said nothing.

        Silence is counted in our own beats, so a pause of this process is not blamed on the peer.
        """
        self.silent_beats += 1
        if self.silent_beats * HEARTBEAT_SECONDS > silence_limit:
            self.close()
        else:
            self.send(heartbeat)

    def close(self) -> None:
        self._writer.transport.abort()


class SharedLink(Link):
    """Any thread may send. A message leaves at once, and not when the loop gets the GIL."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        super().__init__(reader, writer)
        self._loop = asyncio.get_running_loop()
        # The loop may close its own descriptor at any time, and the number is then reused.
        self._socket = writer.get_extra_info("socket").dup()
        self._socket.setblocking(False)
        self._turn = threading.Lock()
        self._unsent: list[bytes] = []

    def send(self, value: Any) -> None:
        frame = _frame(value)
        with self._turn:
            if self._writer.is_closing():
                return
            if not (self._unsent or self._writer.transport.get_write_buffer_size()):
                with suppress(OSError):
                    frame = frame[self._socket.send(frame) :]
            if frame:
                self._unsent.append(frame)
                self._loop.call_soon_threadsafe(self._flush)

    def close(self) -> None:
        with self._turn:
            super().close()
            self._socket.close()

    def _flush(self) -> None:
        with self._turn:
            if not self._writer.is_closing():
                self._writer.write(b"".join(self._unsent))
            self._unsent.clear()


def _frame(value: Any) -> bytes:
    body = codec.encode(value)
    return len(body).to_bytes(_HEADER_BYTES, "little") + body


async def listen(
    host: str, talk: Callable[[Link], Awaitable[None]], kind: type[Link] = Link
) -> tuple[asyncio.Server, Address]:
    """`talk` gets each link that opens with the secret. The link is closed when it ends."""
    secret = secrets.token_bytes(32)

    async def greet(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # asyncio would log the cancellation that a closing loop brings.
        ends = suppress(OSError, EOFError, asyncio.CancelledError)
        with ends, closing(kind(reader, writer)) as link:
            given = await asyncio.wait_for(reader.readexactly(len(secret)), _GREETING_SECONDS)
            if hmac.compare_digest(given, secret):
                await talk(link)

    server = await asyncio.start_server(greet, host, 0, limit=_READ_BUFFER_BYTES)
    return server, (host, server.sockets[0].getsockname()[1], secret)
