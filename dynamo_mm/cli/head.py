"""`dynamo-mm head`: start a cluster that other hosts can join."""

import argparse

from dynamo_mm.cli.flags import add_node_flags, read_node
from dynamo_mm.control.ray.node import run_node


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_node_flags(parser)
    parser.add_argument(
        "program",
        nargs="*",
        metavar="-- COMMAND",
        help="run this, usually `dynamo-mm serve`, once the head is up; the two end together",
    )


def run(args: argparse.Namespace) -> int:
    return run_node(read_node(args, None), args.program)
