"""`dynamo-mm head`: start a cluster that other hosts can join."""

import argparse

from dynamo_mm.cli import node_flags
from dynamo_mm.cluster.ray.node import run_node


def add_arguments(parser: argparse.ArgumentParser) -> None:
    node_flags.add_arguments(parser)
    parser.add_argument(
        "program",
        nargs="*",
        metavar="-- COMMAND",
        help="run this, usually `dynamo-mm serve`, once the head is up; the two end together",
    )


def run(args: argparse.Namespace) -> int:
    return run_node(node_flags.node_config(args, None), args.program)
