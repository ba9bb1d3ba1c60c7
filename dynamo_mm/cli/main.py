"""Reads the command line and runs one command."""

import argparse
import logging
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

from dynamo_mm import logs
from dynamo_mm.cli.flags import read_flags
from dynamo_mm.config.flags import FLAGS
from dynamo_mm.errors import RequestError, StartupError

logger = logging.getLogger(__name__)

# Each names a module here that has `add_arguments(parser)` and `run(args)`, and may
# have `parse(words)`, which then leaves argparse only the help.
COMMANDS = {
    "serve": "serve a model, or those on this machine, behind an OpenAI-compatible API",
    "models": "list the models on this machine",
    "pull": "download a model from Hugging Face",
    "cache": "show or clear the KV and embeddings that are kept on disk",
    "chat": "ask a running server a question",
    "batch": "answer a file in OpenAI's batch format, or ask about each file of a folder",
    "convert": "turn PDFs, scans and Office files into Markdown, blocks or chunks",
    "transcribe": "write the words of recordings as text, subtitles or JSON",
    "encode": "write the embeddings of images, videos or audio to a file",
    "check": "try this installation on a small model, or the engine on a GPU",
    "verify": "compare a model's prompt tokens and logits with those of transformers",
    "bench": "measure any OpenAI-compatible server",
    "plan": "find how many workers a load needs, on hardware like this",
    "head": "start a cluster that other hosts can join",
    "join": "add this host to a cluster",
    "key": "make an API key, and add it to a file of keys",
    "status": "show the workers of a running server",
    "scale": "change how many workers a running server has",
    "deploy": "add a model to a running server, or replace one, without downtime",
    "remove": "take a model out of a running server",
}
_INTERRUPTED = 130
_LOG_FLAGS = FLAGS["log_level"], FLAGS["log_format"]


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="dynamo-mm", allow_abbrev=False)
    if not COMMANDS.keys() & argv[:1]:
        from importlib import metadata  # a tenth of a small command's start

        with suppress(metadata.PackageNotFoundError):  # a clone runs without an install
            version = metadata.version("dynamo-mm")
            parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    module: Any = None
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in argv[:1]:
            module = import_module(f"dynamo_mm.cli.{name}")
            module.add_arguments(command)
    logs.set_up()
    log_format = "text"
    try:
        parses = hasattr(module, "parse") and not {"-h", "--help"} & {*argv}
        args = module.parse(argv[1:]) if parses else parser.parse_args(argv)
        if "log_level" in args:
            given = read_flags(args, _LOG_FLAGS)
            log_format = given.get("log_format", log_format)
            logs.set_up(given.get("log_level", "info"), log_format)
        return module.run(args)
    except (StartupError, RequestError) as error:
        if log_format == "json":
            logger.error("%s", error)
        else:
            print(f"dynamo-mm: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
