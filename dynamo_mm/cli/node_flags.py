"""The flags that `head` and `join` share."""

import argparse
import ipaddress

from dynamo_mm.cli.serve_flags import FLAGS, Flag, read_flag
from dynamo_mm.config.node import HEAD_PORT, LAST_ACTOR_PORT, NodeConfig
from dynamo_mm.config.values import not_negative, refuse, whole


def _ip(text: str) -> str:
    try:
        address = ipaddress.ip_address(text.strip().strip("[]"))
    except ValueError:
        refuse(text, "an IP address of this host")
    return refuse(text, "one address of this host") if address.is_unspecified else str(address)


# fmt: off
_FLAGS = (
    Flag("node_ip", "IP", _ip, "this host's address on the cluster's private network "
         "(default: the one that leads to the head, or on a head to the default route)"),
    Flag("port", "PORT", whole(1024, 65535 - LAST_ACTOR_PORT),
         f"the first of this node's ports (default: {HEAD_PORT})"),
    Flag("cpus", "N", whole(0), "cores for workers; 0 keeps workers away (default: all)"),
    Flag("gpus", "N", whole(0), "GPUs for workers (default: all)"),
    Flag("drain_timeout", "SECONDS", not_negative, "how long a stop waits for this node's work "
         f"(default: {NodeConfig.drain_timeout:g})"),
)
# fmt: on


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for flag in _FLAGS:
        parser.add_argument(*flag.names, metavar=flag.metavar, help=flag.help)
    parser.add_argument(
        "--labels",
        action="append",
        default=[],
        metavar="KEY=VALUE[,...]",
        help="what `serve --labels` chooses nodes by; may be repeated",
    )


def node_config(args: argparse.Namespace, head_address: str | None) -> NodeConfig:
    given = {
        flag.field: read_flag(flag.names[0], flag.read, text)
        for flag in _FLAGS
        if (text := getattr(args, flag.field)) is not None
    }
    labels: dict[str, str] = {}
    for text in ",".join(args.labels).split(",") if args.labels else ():
        labels |= read_flag("--labels", FLAGS["labels"].read, text)
    return NodeConfig(head_address, labels=labels, **given)
