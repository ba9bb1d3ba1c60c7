"""`dynamo-mm join`: add this host to a cluster."""

import argparse

from dynamo_mm.cli import node_flags
from dynamo_mm.cli.serve_flags import read_flag
from dynamo_mm.cluster.ray.node import run_node
from dynamo_mm.config.values import word


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("address", metavar="HOST[:PORT]", help="the head")
    node_flags.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    return run_node(node_flags.node_config(args, read_flag("The address", word, args.address)))
