"""`dynamo-mm batch`: answer a file of requests or a folder of media, from where it last stopped."""

import argparse
import asyncio
import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from dynamo_mm.cli.flags import add_deployment_flags
from dynamo_mm.config.deployment import DeploymentConfig, RoleConfig
from dynamo_mm.config.flags import FLAGS, for_own_client, read_deployment
from dynamo_mm.config.frontend import find_api_key
from dynamo_mm.config.values import not_negative, positive, read_value, whole
from dynamo_mm.errors import StartupError

if TYPE_CHECKING:
    from dynamo_mm.client.batch.results import Results
    from dynamo_mm.client.batch.source import Source

_MAX_TOKENS = "1024"
_FOLDER_FLAGS = ("prompt", "schema", "detail", "max_tokens", "temperature")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    server = "[--url URL | the flags of serve]"
    parser.usage = (
        f"%(prog)s IN.jsonl -o OUT.jsonl {server}\n"
        f"       %(prog)s FOLDER -o OUT.csv --prompt TEXT [--schema FILE] {server}"
    )
    add = parser.add_argument
    add("input", type=Path, metavar="IN.jsonl", help="one request on each line, or a folder")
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
    add = parser.add_argument_group("for a folder").add_argument
    add("--prompt", metavar="TEXT", help="the question about each file")
    add("--schema", type=Path, metavar="FILE", help="a JSON schema, whose fields become columns")
    add("--detail", choices=("auto", "low", "high"), help="of images (default: auto)")
    add("--max-tokens", metavar="N", help=f"of one answer (default: {_MAX_TOKENS})")
    add("--temperature", metavar="T", help="(default: 0)")
    add_deployment_flags(parser)


def run(args: argparse.Namespace) -> int:
    """Returns 1 if any line failed."""
    from dynamo_mm.client.batch.runner import Runner
    from dynamo_mm.client.connection import Connection

    concurrency = read_value("--concurrency", whole(1), args.concurrency)
    timeout = read_value("--timeout", positive, args.timeout)
    api_key = find_api_key(args.api_key)
    config = _own_deployment(args)

    async def answer(url: str) -> None:
        connection = Connection(url, api_key, timeout)
        try:
            await Runner(connection, source, results, concurrency).run()
        finally:
            await connection.close()

    job = _folder_job(args, config) if args.input.is_dir() else _file_job(args)
    with _interruptible(), job as (source, results), ExitStack() as stack:
        if results.kept:
            print(f"Keeping {len(results.kept)} answers in {args.output}", file=sys.stderr)
        try:
            if results.answered < len(source.ids):
                asyncio.run(answer(_start(config, stack) if config else args.url))
        finally:
            _summarize(source, results, args.output)
    return int(results.failed > 0)


@contextmanager
def _file_job(args: argparse.Namespace) -> Iterator[tuple["Source", "Results"]]:
    from dynamo_mm.client.batch.requests import RequestFile
    from dynamo_mm.client.batch.results import open_results

    for name in _FOLDER_FLAGS:
        if getattr(args, name) is not None:
            raise StartupError(
                f"--{name.replace('_', '-')} is for a folder, which {args.input} is not"
            )
    source = RequestFile(args.input)
    with open_results(args.output, set(source.ids)) as results:
        yield source, results


@contextmanager
def _folder_job(
    args: argparse.Namespace, config: DeploymentConfig | None
) -> Iterator[tuple["Source", "Results"]]:
    from dynamo_mm.client.batch.folder import Folder, Question, read_schema
    from dynamo_mm.client.batch.results import open_results
    from dynamo_mm.client.batch.table import journal_of, write_table

    if not (args.prompt or "").strip():
        raise StartupError("a folder needs --prompt, the question about each of its files")
    temperature = read_value("--temperature", not_negative, args.temperature or "0")
    max_tokens = read_value("--max-tokens", whole(1), args.max_tokens or _MAX_TOKENS)
    schema, model = args.schema and read_schema(args.schema), config.model if config else ""
    question = Question(args.prompt, schema, args.detail or "auto", temperature, model)
    journal, folder = journal_of(args.output), Folder(args.input, question, max_tokens)
    if folder.others:
        print(f"Passing over {folder.others} files that are not media", file=sys.stderr)
    with open_results(journal, set(folder.ids), shared=True) as results:
        try:
            yield folder, results
        finally:
            if results.answered or results.failed:
                write_table(args.output, folder, results.rows(), schema)


def _own_deployment(args: argparse.Namespace) -> DeploymentConfig | None:
    if args.url is None:
        args.port = args.port or "0"
        args.queue_timeout = args.queue_timeout or args.timeout
        config = for_own_client(read_deployment(vars(args)))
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


def _summarize(source: "Source", results: "Results", output: Path) -> None:
    if not (results.answered or results.failed):
        return
    total, units = len(source.ids), f"{source.unit}s"
    summary = f"{results.answered} of {total} {units} are answered in {output}."
    if results.failed:
        summary += f" {results.failed} failed, and have their errors there."
    if results.answered < total:
        summary += f" The same command runs the {units} that have no answer."
    print(summary, file=sys.stderr)
