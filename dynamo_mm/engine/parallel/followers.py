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
from dynamo_mm.transfer.interface import EMBEDDINGS, PageRead, Transport
from dynamo_mm.transfer.sharded import ShardedOffer, when_all

_ANSWER_SECONDS = 600.0


class Followers:
    """Also the worker's transport: all ranks move their caches, and rank 0 alone the embeddings.

    After any fault the ranks may be out of step, so `fault` is final.
    """

    def __init__(self, connections: Sequence[Connection]) -> None:
        self.fault: Exception | None = None
        self._connections = list(connections)
        self._offers: dict[Any, queue.SimpleQueue[bytes | None]] = {
            connection: queue.SimpleQueue() for connection in connections
        }
        self._reads: dict[tuple[Any, int], Callable[[bool], None]] = {}
        self._read_numbers = itertools.count()
        threading.Thread(target=self._listen, name="ranks", daemon=True).start()

    def beside(self, own: Transport) -> Transport:
        self._own, self.name = own, own.name
        return self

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

    def offer(self, lease: str, region: str, pages: Sequence[int]) -> bytes:
        offers = [self._own.offer(lease, region, pages)]
        if region == EMBEDDINGS:
            return offers[0]
        self.tell(orders.OfferBlocks(lease, region, tuple(pages)))
        with self.in_step():
            for answers in self._offers.values():
                if (offer := answers.get(timeout=_ANSWER_SECONDS)) is None:
                    raise EOFError
                offers.append(offer)
        return codec.encode(ShardedOffer(tuple(offers)))

    def revoke(self, lease: str) -> None:
        self._own.revoke(lease)
        if self.fault is None:
            self.tell(orders.RevokeBlocks(lease))

    def read(self, read: PageRead, done: Callable[[bool], None]) -> None:
        if read.region != EMBEDDINGS and read.offer:
            done = when_all(1 + len(self._connections), done)
            number = next(self._read_numbers)
            self._reads |= {(connection, number): done for connection in self._connections}
            self.tell(orders.ReadBlocks(number, read))
        self._own.read(read, done)

    def close(self) -> None:
        for connection in self._connections:
            orders.hang_up(connection)
        self._own.close()

    def _listen(self) -> None:
        try:
            while True:
                connection: Any
                for connection in wait(self._connections):
                    answer = codec.decode(connection.recv_bytes())
                    if isinstance(answer, orders.ReadEnded):
                        self._reads.pop((connection, answer.number))(answer.succeeded)
                    else:
                        self._offers[connection].put(answer)
        except (EOFError, OSError):
            self.fault = self.fault or ConnectionError("a rank has ended")
            for answers in self._offers.values():
                answers.put(None)
