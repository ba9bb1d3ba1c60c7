"""`dynamo-mm join`: add this host to a cluster."""

import argparse

from dynamo_mm.cli.flags import add_node_flags, read_node
from dynamo_mm.config.values import read_value, word
from dynamo_mm.control.ray.node import run_node


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("address", metavar="HOST[:PORT]", help="the head")
    add_node_flags(parser)


def run(args: argparse.Namespace) -> int:
    return run_node(read_node(args, read_value("The address", word, args.address)))
