"""`dynamo-mm batch`: answer a file of requests or a folder of media, from where it last stopped."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from dynamo_mm.cli.flags import add_deployment_flags
from dynamo_mm.cli.long_run import Server, add_server_flags, interruptible
from dynamo_mm.config.values import not_negative, read_value, whole
from dynamo_mm.errors import StartupError

if TYPE_CHECKING:
    from dynamo_mm.client.batch.results import ResultFile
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
        help="if it exists, the answers that still hold are kept and the other lines are run",
    )
    add_server_flags(parser, 512)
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

    server = Server(args)
    job = _folder_job(args, server) if args.input.is_dir() else _file_job(args)
    with interruptible(), job as (source, results):
        try:
            server.run(lambda connection, most: Runner(connection, source, results, most).run())
        finally:
            _summarize(source, results, args.output)
    return int(results.failed > 0)


@contextmanager
def _file_job(args: argparse.Namespace) -> Iterator[tuple["Source", "ResultFile"]]:
    from dynamo_mm.client.batch.requests import RequestFile
    from dynamo_mm.client.batch.results import open_results

    for name in _FOLDER_FLAGS:
        if getattr(args, name) is not None:
            raise StartupError(
                f"--{name.replace('_', '-')} is for a folder, which {args.input} is not"
            )
    if args.url and args.model:
        raise StartupError("--model is for starting a server or for a folder: a line names its own")
    source = RequestFile(args.input)
    names = {request.custom_id for request in source.requests()} if args.output.exists() else ()
    with open_results(args.output, set(source.ids), names) as results:
        yield source, results


@contextmanager
def _folder_job(
    args: argparse.Namespace, server: Server
) -> Iterator[tuple["Source", "ResultFile"]]:
    from dynamo_mm.client.batch.folder import Folder, Question, read_schema
    from dynamo_mm.client.batch.results import open_results
    from dynamo_mm.client.batch.table import journal_of, write_table

    if not (args.prompt or "").strip():
        raise StartupError("a folder needs --prompt, the question about each of its files")
    temperature = read_value("--temperature", not_negative, args.temperature or "0")
    max_tokens = read_value("--max-tokens", whole(1), args.max_tokens or _MAX_TOKENS)
    schema = args.schema and read_schema(args.schema)
    model = server.config.model if server.config else server.asked_model or ""
    question = Question(args.prompt, schema, args.detail or "auto", temperature, model)
    journal = journal_of(args.output)
    folder = Folder(args.input, args.output, question, max_tokens, server.asked_model)
    with open_results(journal, set(folder.ids), shared=True) as results:
        try:
            yield folder, results
        finally:
            if results.answered or results.failed:
                write_table(args.output, folder, results, schema)


def _summarize(source: "Source", results: "ResultFile", output: Path) -> None:
    if not (results.answered or results.failed):
        return
    total, units = len(source.ids), f"{source.unit}s"
    summary = f"{results.answered} of {total} {units} are answered in {output}."
    if results.failed:
        summary += f" {results.failed} failed, and have their errors there."
    if results.answered < total:
        summary += f" The same command runs the {units} that have no answer."
    print(summary, file=sys.stderr)
