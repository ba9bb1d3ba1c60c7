"""Turns settings into flags. Values stay text, so that a mistake is reported without the usage."""

import argparse
from collections.abc import Iterable
from typing import Any

from dynamo_mm.config.flags import GROUPS
from dynamo_mm.config.node import NodeConfig
from dynamo_mm.config.setting import Setting, settings_of
from dynamo_mm.config.values import Reader


def add_flags(parser: Any, settings: Iterable[Setting], values_at_once: int | str = "+") -> None:
    for each in settings:
        options: dict[str, Any] = {"metavar": "[ROLE:]" * each.per_role + each.form}
        if each.is_switch:
            options = {"action": "store_const", "const": "true"}
        elif each.repeats or each.per_role:
            options |= {"action": "extend", "nargs": values_at_once}
        help = each.help
        if type(each.default) in (str, int, float):
            help += f" (default: {str(each.default).removesuffix('.0')})"
        if each.flags:
            parser.add_argument(*each.flags, dest=each.name, help=help, **options)
        if each.flags and each.is_switch:
            help = f"turn {each.flag} off" if each.default else argparse.SUPPRESS
            off = [f"--no-{flag[2:]}" for flag in each.flags]
            parser.add_argument(*off, dest=each.name, help=help, **options | {"const": "false"})


def read_flags(args: argparse.Namespace, settings: Iterable[Setting]) -> dict[str, Any]:
    """The values of those that were given."""
    texts = vars(args)
    return {s.name: s.read(texts[s.name]) for s in settings if texts[s.name] is not None}


def add_deployment_flags(parser: argparse.ArgumentParser) -> None:
    for title, config in GROUPS.items():
        add_flags(parser.add_argument_group(title), settings_of(config))


def add_node_flags(parser: argparse.ArgumentParser) -> None:
    # One value at a time, or a flag would swallow the address that follows it.
    add_flags(parser, settings_of(NodeConfig), 1)


def read_node(args: argparse.Namespace, head_address: str | None) -> NodeConfig:
    return NodeConfig(head_address, **read_flags(args, settings_of(NodeConfig)))


def argument_type(read: Reader) -> Reader:
    """For argparse, which would replace the reader's message with one of its own."""

    def parse(text: str) -> Any:
        try:
            return read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse
