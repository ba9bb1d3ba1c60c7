"""`dynamo-mm key`: make an API key, and list its hash in a file of keys."""

import argparse
import secrets
import sys
from pathlib import Path

from dynamo_mm.config.api_keys import add_api_key
from dynamo_mm.errors import StartupError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("tenant", nargs="?", metavar="TENANT", help="whose it is; without one, it is only printed")
    add("--api-keys", type=Path, metavar="FILE", help="where to list it (default: keys.yaml)")
    add("--admin", action="store_true", help="it may scale, and change models and adapters")


def run(args: argparse.Namespace) -> int:
    key = "sk-" + secrets.token_hex(32)
    if args.tenant is not None:
        file = args.api_keys or Path("keys.yaml")
        add_api_key(file.expanduser(), key, args.tenant, admin=args.admin)
        print(f"{file} holds only this key's hash, so keep the key now.", file=sys.stderr)
    elif args.admin or args.api_keys:
        raise StartupError("name the key's tenant, as in `dynamo-mm key operators --admin`")
    print(key)
    return 0
