"""What a frontend may ask of its supervisor, and both ends of the link that carries it.

Orders and outcomes are pickled, as Ray's calls are: the link's secret is known only through Ray.
"""

import asyncio
import io
import itertools
import logging
import pickle
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import closing, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, Protocol

from dynamo_mm.errors import RequestError
from dynamo_mm.offload import offload
from dynamo_mm.protocol.link import Address, Link

logger = logging.getLogger(__name__)

# The names of the supervisor's methods. Any other order is for one of its desks.
ADMINISTRATION = ("resize", "put_model", "remove_model", "load_adapter", "unload_adapter")
ON_DEMAND = ("load_model", "unload_expired")

_DESK_SECONDS = 30.0
_CHANGE_SECONDS = 3 * 3600.0  # it may have to download a model and drain another
_PIECE_BYTES = 1 << 20  # a conversation goes in pieces, so that no loop is held for long
_NO_ANSWER = "The supervisor did not answer."


class Order(Protocol):
    def __call__(self, name: str, /, *arguments: Any) -> Awaitable[Any]:
        """Raises `RequestError`. It is carried out whole, even if its caller stops waiting."""


class SupervisorLink:
    """Orders begin in the sequence in which they were given. It connects when it has to."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._link: Link | None = None
        self._turn = asyncio.Lock()
        self._numbers = itertools.count()
        self._outcomes: dict[int, asyncio.Queue[Any]] = {}

    def move_to(self, address: Address) -> None:
        self._address = address
        if self._link:  # a host that lost its power has closed nothing
            self._link.close()

    async def order(self, name: str, /, *arguments: Any) -> Any:
        outcome = await asyncio.shield(self._ask(next(self._numbers), name, arguments))
        if isinstance(outcome, RequestError):
            raise outcome
        return outcome

    async def _ask(self, number: int, name: str, arguments: tuple[Any, ...]) -> Any:
        try:
            is_change = name in (*ADMINISTRATION, *ON_DEMAND)
            async with asyncio.timeout(_CHANGE_SECONDS if is_change else _DESK_SECONDS):
                async with self._turn:
                    if self._link is None:
                        self._link = await Link.connect(*self._address)
                        self._hearing = asyncio.create_task(self._hear(self._link))
                    self._outcomes[number] = asyncio.Queue()
                    await _send(self._link, (number, name, arguments))
                return await self._outcomes[number].get()
        except OSError:
            return RequestError(_NO_ANSWER, 503)
        finally:
            self._outcomes.pop(number, None)

    async def _hear(self, link: Link) -> None:
        with closing(link), suppress(OSError):
            while True:
                number, outcome = await _receive(link)
                if number in self._outcomes:
                    self._outcomes[number].put_nowait(outcome)
        self._link = None
        for waiting in self._outcomes.values():
            waiting.put_nowait(RequestError(_NO_ANSWER, 503))


async def take_orders(
    obey: Order, begin: Callable[[Coroutine[Any, Any, None]], object], link: Link
) -> None:
    """The supervisor's end. `begin` runs each order as a task, which outlives the link."""
    turn = asyncio.Lock()

    async def carry_out(number: int, name: str, arguments: tuple[Any, ...]) -> None:
        try:
            outcome = await obey(name, *arguments)
        except RequestError as error:
            outcome = RequestError(str(error), error.status, param=error.param)
        except Exception:
            logger.exception("The supervisor has failed at an order")
            reason = "The supervisor failed to handle this. Its log has the cause."
            outcome = RequestError(reason, 500)
        with suppress(TimeoutError):
            async with turn, asyncio.timeout(_DESK_SECONDS):
                await _send(link, (number, outcome))

    while True:
        begin(carry_out(*await _receive(link)))


async def _send(link: Link, value: Any) -> None:
    parts: list[bytes] = []  # long strings of bytes are among them as they are, with no copy
    pickle.dump(value, SimpleNamespace(write=parts.append))
    rest = memoryview(await offload(len(parts) > 1, partial(b"".join, parts)))
    try:
        while len(rest) > _PIECE_BYTES:
            link.send((rest[:_PIECE_BYTES], False))
            rest = rest[_PIECE_BYTES:]
            await link.drain()
            await asyncio.sleep(0)
    except asyncio.CancelledError:  # nothing can follow half of a value
        link.close()
        raise
    link.send((rest, True))


async def _receive(link: Link) -> Any:
    data, is_last = _Received(), False
    while not is_last:
        async with asyncio.timeout(_CHANGE_SECONDS):
            piece, is_last = await link.receive()
        data.write(piece)
    size = data.tell()
    data.seek(0)
    return await offload(size > _PIECE_BYTES, partial(pickle.load, data))


class _Received(io.BytesIO):
    """Pickle keeps other threads waiting until it calls Python code, so it is read through some."""

    def read(self, size: int | None = -1) -> bytes:
        return super().read(size)

    def readinto(self, buffer: Any) -> int:
        fill, starts = super().readinto, range(0, len(buffer), _PIECE_BYTES)
        return sum(fill(buffer[start : start + _PIECE_BYTES]) for start in starts)
