"""What rank 0 and the other ranks say to each other, over a socket each.

Only shapes and block tables go this way. Tensors follow in a broadcast, because on a GPU the
previous step may not have produced them yet. Orders are obeyed in turn, so a lease is revoked on
every rank before a step or a read reuses its blocks.
"""

import contextlib
import secrets
import socket
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener

import numpy as np

from dynamo_mm.engine.parallel.collectives import Collectives
from dynamo_mm.protocol import codec
from dynamo_mm.protocol.request import LowRank
from dynamo_mm.transfer.interface import PageRead


@codec.message
class RunStep:
    tables: tuple[np.ndarray, ...]  # of each cache group's `AttentionBatch`
    has_visible_ends: bool
    media_rows: int | None
    wanted: int
    adapters: tuple[tuple[bytes, int], ...]


@codec.message
class ChangeAdapter:
    key: bytes
    layers: tuple[LowRank, ...] | None  # None drops it


@codec.message
class ReplayStep:
    context_lens: tuple[int, ...]
    block_tables: tuple[tuple[tuple[int, ...], ...], ...]


@codec.message
class OfferBlocks:
    """Answered with the offer, as bytes."""

    lease: str
    region: str
    blocks: tuple[int, ...]


@codec.message
class RevokeBlocks:
    lease: str


@codec.message
class ReadBlocks:
    number: int
    read: PageRead


@codec.message
class ReadEnded:
    number: int
    succeeded: bool


def connect_ranks(ranks: Collectives, purpose: str = "orders") -> list[Connection]:
    """For rank 0, a connection to each other rank in order. For those, the one to rank 0."""
    if ranks.rank:
        host, port, secret = codec.decode(ranks.store.get(purpose))
        connection = _without_delay(Client((host, port), authkey=secret))
        connection.send_bytes(codec.encode(ranks.rank))
        return [connection]
    secret = secrets.token_bytes(32)
    connections: dict[int, Connection] = {}
    with Listener((ranks.address, 0), backlog=ranks.size, authkey=secret) as listener:
        ranks.store.set(purpose, codec.encode((*listener.address, secret)))  # type: ignore[arg-type]
        while len(connections) < ranks.size - 1:
            with contextlib.suppress(AuthenticationError, EOFError, ConnectionError):
                connection = _without_delay(listener.accept())
                connections[codec.decode(connection.recv_bytes())] = connection
    return [connections[rank] for rank in sorted(connections)]


def hang_up(connection: Connection) -> None:
    """Closing alone would not wake the threads that wait on it, at either end."""
    with contextlib.suppress(OSError), _as_socket(connection) as duplicate:
        duplicate.shutdown(socket.SHUT_RDWR)


def _without_delay(connection: Connection) -> Connection:
    with _as_socket(connection) as duplicate:
        duplicate.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _as_socket(connection: Connection) -> socket.socket:
    return socket.fromfd(connection.fileno(), socket.AF_INET, socket.SOCK_STREAM)
