"""`dynamo-mm batch`: answer a file of requests, and go on from where an earlier run stopped."""

import argparse
import asyncio
import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from dynamo_mm.cli.flags import add_deployment_flags
from dynamo_mm.config.deployment import DeploymentConfig, RoleConfig
from dynamo_mm.config.flags import FLAGS, read_deployment
from dynamo_mm.config.frontend import find_api_key
from dynamo_mm.config.values import positive, read_value, whole
from dynamo_mm.errors import StartupError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s IN.jsonl -o OUT.jsonl [--url URL | the flags of serve]"
    add = parser.add_argument
    add("input", type=Path, metavar="IN.jsonl", help="one request on each line")
    add(
        "-o",
        "--output",
        required=True,
        type=Path,
        metavar="OUT.jsonl",
        help="if it exists, its answers are kept and the other lines are run",
    )
    add("--url", help="a running server (default: start one, with the flags below)")
    add(
        "--concurrency", default="512", metavar="N", help="the most requests at once (default: 512)"
    )
    add("--timeout", default="3600", metavar="SECONDS", help="for one request (default: 3600)")
    add_deployment_flags(parser)


def run(args: argparse.Namespace) -> int:
    """Returns 1 if any line failed."""
    from dynamo_mm.client.batch.requests import survey
    from dynamo_mm.client.batch.results import open_results
    from dynamo_mm.client.batch.runner import Runner
    from dynamo_mm.client.connection import Connection

    concurrency = read_value("--concurrency", whole(1), args.concurrency)
    timeout = read_value("--timeout", positive, args.timeout)
    api_key = find_api_key(args.api_key)
    config = _own_deployment(args)
    ids = survey(args.input)

    async def answer(url: str) -> None:
        connection = Connection(url, api_key, timeout)
        try:
            await Runner(connection, results, concurrency).run(args.input, len(ids))
        finally:
            await connection.close()

    with _interruptible(), open_results(args.output, set(ids)) as results, ExitStack() as stack:
        if results.kept:
            print(f"Keeping {len(results.kept)} answers in {args.output}", file=sys.stderr)
        try:
            if results.answered < len(ids):
                asyncio.run(answer(_start(config, stack) if config else args.url))
        finally:
            _summarize(results.answered, results.failed, len(ids), args.output)
    return int(results.failed > 0)


def _own_deployment(args: argparse.Namespace) -> DeploymentConfig | None:
    if args.url is None:
        args.port = args.port or "0"
        args.queue_timeout = args.queue_timeout or args.timeout
        config = read_deployment(vars(args))
        if args.token_gap_target_ms is not None:
            return config
        return replace(config, roles={name: _unpaced(role) for name, role in config.roles.items()})
    for name, each in FLAGS.items():
        if name != "api_key" and getattr(args, name) is not None:
            raise StartupError(f"{each.flag} is for starting a server, so it cannot go with --url")
    return None


def _unpaced(role: RoleConfig) -> RoleConfig:
    """Nobody watches these answers come, and long steps get more done."""
    return replace(role, engine=replace(role.engine, token_gap_target_ms=0))


def _start(config: DeploymentConfig, stack: ExitStack) -> str:
    from dynamo_mm.cluster.deployment import Deployment

    # Actors take this level, and a line for each request would bury the progress bar.
    logging.getLogger("dynamo_mm").setLevel(logging.WARNING)
    print(f"Starting {config.model}", file=sys.stderr)
    return stack.enter_context(Deployment(config)).url


@contextmanager
def _interruptible() -> Iterator[None]:
    """SIGTERM is passed on as SIGINT, which asyncio turns into an orderly cancellation."""
    interrupt = signal.signal(signal.SIGINT, signal.default_int_handler)
    terminate = signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, interrupt)
        signal.signal(signal.SIGTERM, terminate)


def _summarize(answered: int, failed: int, total: int, output: Path) -> None:
    if not (answered or failed):
        return
    summary = f"{answered} of {total} lines are answered in {output}."
    if failed:
        summary += f" {failed} failed, and have their errors there."
    if answered < total:
        summary += " The same command runs the lines that have no answer."
    print(summary, file=sys.stderr)
