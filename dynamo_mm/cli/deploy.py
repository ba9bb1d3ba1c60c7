"""`dynamo-mm deploy`: add a model to a running server, or replace the one of that name."""

import argparse

from dynamo_mm.cli import remote
from dynamo_mm.cli.flags import add_flags
from dynamo_mm.cli.worker_table import table
from dynamo_mm.config.flags import FLAGS
from dynamo_mm.config.models import SERVER_WIDE

_SETTINGS = [each for name, each in FLAGS.items() if name not in {*SERVER_WIDE, "model"}]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [flags]"
    parser.add_argument("model", metavar="MODEL", help="a Hub name, or a folder on the server")
    remote.add_arguments(parser)
    add_flags(parser.add_argument_group("its settings, as for serve"), _SETTINGS)


def run(args: argparse.Namespace) -> int:
    if args.chat_template:  # the file is on this machine
        args.chat_template = FLAGS["chat_template"].read(args.chat_template)
    settings = {each.flag[2:]: getattr(args, each.name) for each in _SETTINGS}
    path = remote.model_path(args.served_model_name or args.model)
    print(table(remote.ask_workers(args, "PUT", path, {"model": args.model, **settings})))
    return 0
