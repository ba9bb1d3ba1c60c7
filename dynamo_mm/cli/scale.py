"""`dynamo-mm scale`: resize a running server, and wait until that is done."""

import argparse

from dynamo_mm.cli import remote
from dynamo_mm.cli.worker_table import table
from dynamo_mm.config.values import read_value, whole
from dynamo_mm.errors import StartupError

# The flags are those of `serve`.
_ROLES = {"workers": "aggregated", "encode": "encode", "prefill": "prefill", "decode": "decode"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for flag, role in _ROLES.items():
        parser.add_argument(f"--{flag}", metavar="N", help=f"{role} workers (default: as now)")
    parser.add_argument("--model", metavar="NAME", help="which one, if the server has several")
    remote.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    counts = {
        role: read_value(f"--{flag}", whole(0), text)
        for flag, role in _ROLES.items()
        if (text := getattr(args, flag)) is not None
    }
    if not counts:
        raise StartupError("give a count with --workers, --encode, --prefill or --decode")
    print(table(remote.ask_workers(args, "POST", "/scale", {**counts, "model": args.model})))
    return 0
