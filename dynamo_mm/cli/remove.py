"""`dynamo-mm remove`: take a model out of a running server, once its requests have ended."""

import argparse

from dynamo_mm.cli import remote
from dynamo_mm.cli.worker_table import table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the name that it serves under")
    remote.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    print(table(remote.ask_workers(args, "DELETE", remote.model_path(args.name))))
    return 0
