"""The listening socket, and the limit on its connections."""

import asyncio
import os
import socket
from typing import Any

from aiohttp import web

from dynamo_mm.api.http.faults import error_body
from dynamo_mm.api.http.wire import CLIENT_TIMEOUT_SECONDS
from dynamo_mm.api.http.wording import dumps
from dynamo_mm.config.frontend import FrontendConfig
from dynamo_mm.errors import RequestError, StartupError

_BACKLOG = 4096
_REFUSAL_SECONDS = 1.0


class _TurnedAway(asyncio.Protocol):
    def __init__(self, limit: int) -> None:
        reason = f"The server has {limit} connections open (--max-connections)."
        self._body = dumps(error_body(RequestError(reason, 503))).encode()

    def connection_made(self, transport: Any) -> None:
        transport.write(
            b"HTTP/1.1 503 Service Unavailable\r\nRetry-After: 1\r\nConnection: close\r\n"
            b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%b"
            % (len(self._body), self._body)
        )
        # Closing before the request has been read would reset the connection, reply and all.
        asyncio.get_running_loop().call_later(_REFUSAL_SECONDS, transport.close)


async def listen(config: FrontendConfig, server: web.Server) -> asyncio.Server:
    def accept() -> asyncio.BaseProtocol:
        limit = config.max_connections
        return server() if len(server.connections) < limit else _TurnedAway(limit)

    tls = config.tls_context()
    return await asyncio.get_running_loop().create_server(
        accept, sock=_bind(config.host, config.port), ssl=tls, backlog=_BACKLOG
    )


def _bind(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
        raise StartupError(f"Cannot listen on {host}, port {port}: {reason.lower()}.") from None
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Connections inherit this, which ends those whose client has stopped reading.
        milliseconds = CLIENT_TIMEOUT_SECONDS * 1000
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    return listener
