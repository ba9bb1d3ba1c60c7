"""Rank 0's hold on the other ranks."""

import itertools
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection, wait
from typing import Any

from dynamo_mm.engine.parallel import orders
from dynamo_mm.errors import RequestError
from dynamo_mm.protocol import codec

_ANSWER_SECONDS = 600.0


class Followers:
    """After any fault the ranks may be out of step, so `fault` is final."""

    def __init__(self, connections: Sequence[Connection]) -> None:
        self.fault: Exception | None = None
        self._connections = list(connections)
        self._offers: dict[Any, queue.SimpleQueue[bytes | None]] = {
            connection: queue.SimpleQueue() for connection in connections
        }
        self._reads: dict[int, Callable[[bool], None]] = {}
        self._read_numbers = itertools.count()
        threading.Thread(target=self._listen, name="ranks", daemon=True).start()

    def __len__(self) -> int:
        return len(self._connections)

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Wraps work that all ranks do together."""
        if self.fault is None:
            try:
                yield
                return
            except Exception as error:
                self.fault = self.fault or error
        raise RequestError("A worker was lost.", 503)

    def tell(self, order: object) -> None:
        data = codec.encode(order)
        with self.in_step():
            for connection in self._connections:
                connection.send_bytes(data)

    def offer(self, lease: str, region: str, blocks: Sequence[int]) -> list[bytes]:
        self.tell(orders.OfferBlocks(lease, region, tuple(blocks)))
        offers = []
        with self.in_step():
            for answers in self._offers.values():
                if (offer := answers.get(timeout=_ANSWER_SECONDS)) is None:
                    raise EOFError
                offers.append(offer)
        return offers

    def revoke(self, lease: str) -> None:
        if self.fault is None:
            self.tell(orders.RevokeBlocks(lease))

    def read(
        self,
        offer: bytes,
        region: str,
        first: int,
        blocks: Sequence[int],
        done: Callable[[bool], None],
    ) -> None:
        """Each follower calls `done` once."""
        for connection in self._connections:
            number = next(self._read_numbers)
            self._reads[number] = done
            order = orders.ReadBlocks(number, offer, region, first, tuple(blocks))
            with self.in_step():
                connection.send_bytes(codec.encode(order))

    def close(self) -> None:
        for connection in self._connections:
            orders.hang_up(connection)

    def _listen(self) -> None:
        try:
            while True:
                connection: Any
                for connection in wait(self._connections):
                    answer = codec.decode(connection.recv_bytes())
                    if isinstance(answer, orders.ReadEnded):
                        self._reads.pop(answer.number)(answer.succeeded)
                    else:
                        self._offers[connection].put(answer)
        except (EOFError, OSError):
            self.fault = self.fault or ConnectionError("a rank has ended")
            for answers in self._offers.values():
                answers.put(None)
