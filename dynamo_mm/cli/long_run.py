"""What the commands that work through many requests share: their server, and being stopped."""

import argparse
import asyncio
import signal
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TypeVar

from dynamo_mm import logs
from dynamo_mm.client.connection import Connection
from dynamo_mm.config.deployment import DeploymentConfig, RoleConfig
from dynamo_mm.config.flags import FLAGS, read_own_deployment
from dynamo_mm.config.frontend import find_api_key
from dynamo_mm.config.values import positive, read_value, whole
from dynamo_mm.errors import StartupError

_T = TypeVar("_T")


def add_server_flags(parser: argparse.ArgumentParser, concurrency: int) -> None:
    add, most = parser.add_argument, f"the most requests at once (default: {concurrency})"
    add("--url", help="a running server (default: start one, with the flags below)")
    add("--concurrency", default=str(concurrency), metavar="N", help=most)
    add("--timeout", default="3600", metavar="SECONDS", help="for one request (default: 3600)")


class Server:
    """The one at --url, or else one of its own, which `run` starts."""

    def __init__(self, args: argparse.Namespace, **defaults: str) -> None:
        """`defaults` are the texts of flags, for a server of its own."""
        self._concurrency = read_value("--concurrency", whole(1), args.concurrency)
        self._timeout = read_value("--timeout", positive, args.timeout)
        self._api_key = find_api_key(args.api_key)
        self._url = args.url
        self.asked_model: str | None = args.url and args.model  # of those that it has
        self.config = _own_deployment(args, defaults)

    def run(self, work: Callable[[Connection, int], Awaitable[_T]]) -> _T:
        """`work` also gets the concurrency."""

        async def connected(url: str) -> _T:
            async with Connection(url, self._api_key, self._timeout) as connection:
                return await work(connection, self._concurrency)

        with ExitStack() as stack:
            return asyncio.run(connected(_start(self.config, stack) if self.config else self._url))


def _own_deployment(args: argparse.Namespace, defaults: dict[str, str]) -> DeploymentConfig | None:
    if args.url is None:
        given = {name: text for name, text in vars(args).items() if text is not None}
        config = read_own_deployment({"queue_timeout": args.timeout, **defaults, **given})
        if args.token_gap_target_ms is not None:
            return config
        return replace(config, roles={name: _unpaced(role) for name, role in config.roles.items()})
    for name, each in FLAGS.items():
        if name not in ("api_key", "model") and getattr(args, name) is not None:
            raise StartupError(f"{each.flag} is for starting a server, so it cannot go with --url")
    return None


def _unpaced(role: RoleConfig) -> RoleConfig:
    """Nobody watches these answers come, and long steps get more done."""
    return replace(role, engine=replace(role.engine, token_gap_target_ms=0))


def _start(config: DeploymentConfig, stack: ExitStack) -> str:
    from dynamo_mm.control.deployment import Deployment

    # Actors take this level, and a line for each request would bury the progress bar.
    logs.set_up(config.log_level or "warning", config.log_format)
    print(f"Starting {config.model}", file=sys.stderr)
    return stack.enter_context(Deployment(config)).url


@contextmanager
def interruptible() -> Iterator[None]:
    """SIGTERM is passed on as SIGINT, which asyncio turns into an orderly cancellation."""
    interrupt = signal.signal(signal.SIGINT, signal.default_int_handler)
    terminate = signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, interrupt)
        signal.signal(signal.SIGTERM, terminate)
