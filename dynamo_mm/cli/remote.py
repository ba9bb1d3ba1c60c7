"""What the commands that talk to a running server share."""

import argparse
import asyncio
import json
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import quote

from dynamo_mm.client.connection import Connection
from dynamo_mm.client.terminal import printable
from dynamo_mm.config.frontend import API_KEY_VARIABLE, find_api_key
from dynamo_mm.errors import RequestError, StartupError

Worker = Mapping[str, Any]

# An answer may queue behind long clips. New workers may wait for a node, and then for a download.
_CALL_SECONDS = 2 * 3600.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--url", default="http://127.0.0.1:8000", help="the server (default: %(default)s)")
    add("--api-key", metavar="KEY", help=f"(default: ${API_KEY_VARIABLE})")


@asynccontextmanager
async def connected(args: argparse.Namespace) -> AsyncIterator[Connection]:
    """A refusal or a failure leaves as a `StartupError` that is safe to print."""
    try:
        async with Connection(args.url, find_api_key(args.api_key), _CALL_SECONDS) as connection:
            yield connection
    except RequestError as error:
        needs_key = f"the server needs its API key: give --api-key or set {API_KEY_VARIABLE}"
        raise StartupError(needs_key if error.status == 401 else printable(str(error))) from None


def ask_workers(
    args: argparse.Namespace, method: str = "", path: str = "/workers", body: Any = None
) -> list[Worker]:
    """The workers as they are, or as they are after the change that is asked for."""
    return ask_status(args, method, path, body)["workers"]


def ask_status(
    args: argparse.Namespace, method: str = "", path: str = "/workers", body: Any = None
) -> Mapping[str, Any]:
    async def ask() -> Mapping[str, Any]:
        async with connected(args) as connection:
            reply = await connection.call(path, body and json.dumps(body).encode(), method)
            if not isinstance(reply.checked().get("workers"), list):
                raise StartupError(f"{connection.url} is not a dynamo-mm server")
            return reply.body

    return asyncio.run(ask())


def model_path(name: str) -> str:
    return f"/models/{quote(name, safe='')}"
