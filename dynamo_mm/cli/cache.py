"""`dynamo-mm cache`: show or clear the KV and embeddings that this machine keeps on disk."""

import argparse
import math
import time

from dynamo_mm.cli.flags import add_flags, read_flags
from dynamo_mm.client.terminal import printable
from dynamo_mm.config.flags import FLAGS
from dynamo_mm.engine.tiers.folder import PageFolder
from dynamo_mm.errors import StartupError

_FLAGS = (FLAGS["disk_cache_dir"],)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action", nargs="?", choices=("show", "clear"), default="show", help="(default: show)"
    )
    add_flags(parser, _FLAGS)
    parser.epilog = "Servers may be running. They keep what they have in memory."


def run(args: argparse.Namespace) -> int:
    folder = PageFolder(read_flags(args, _FLAGS).get("disk_cache_dir"), None, math.inf)
    where = printable(str(folder.path))
    try:
        files = folder.files() if folder.path.exists() else []
        if args.action == "clear" and folder.path.exists():
            folder.clear()
        held = sum(file.nbytes for file in files)
        usual_cap = folder.capacity(held) if files else 0
    except OSError as error:
        raise StartupError(f"cannot {args.action} {where}: {error.strerror or error}") from None
    size = f"{len(files):,} pages of KV and embeddings, {held / 2**30:.2f} GiB"
    if not files:
        print(f"{where} is empty.")
    elif args.action == "clear":
        print(f"Removed {size}, from {where}.")
    else:
        oldest, newest = (time.strftime("%F %R", time.localtime(files[i].used_at)) for i in (0, -1))
        print(f"{where} holds {size}.", f"They were last used from {oldest} to {newest}.", sep="\n")
        print(f"Without --disk-cache-gb, a server keeps it within {usual_cap / 2**30:.1f} GiB.")
    return 0
