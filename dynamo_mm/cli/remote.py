"""What `status` and `scale` share: asking a running server, and the table of its workers."""

import argparse
import asyncio
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from dynamo_mm.cli.serve_flags import API_KEY_VARIABLE
from dynamo_mm.cli.serve_options import given_api_key
from dynamo_mm.connection import Connection
from dynamo_mm.errors import StartupError

Worker = Mapping[str, Any]

# New workers may wait for a node, and then download a model.
_RESIZE_SECONDS = 2 * 3600.0
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_TEXT_COLUMNS = ("WORKER", "STATE", "NODE", "TRANSFER")
_NUMBER_COLUMNS = ("RUNNING", "WAITING", "KV USED", "PREFIX HITS", "TILES", "TOKENS")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--url", default="http://127.0.0.1:8000", help="the server (default: %(default)s)")
    add("--api-key", metavar="KEY", help=f"(default: ${API_KEY_VARIABLE})")


def ask_workers(args: argparse.Namespace, counts: Mapping[str, int] | None = None) -> list[Worker]:
    """The workers as they are, or as they are after a resize to `counts`."""
    return asyncio.run(_ask(args, counts))


def table(workers: Sequence[Worker], earlier: Sequence[Worker] = (), seconds: float = 0.0) -> str:
    """With the workers of `seconds` ago, it has a column of speeds too."""
    before = {(worker["id"], worker["pid"]): worker["generated_tokens"] for worker in earlier}
    rows = [[*_TEXT_COLUMNS, *_NUMBER_COLUMNS, *["TOKENS/S"] * bool(seconds)]]
    for worker in sorted(workers, key=_in_pipeline_order):
        cached, tokens = worker["prompt_tokens_cached"], worker["generated_tokens"]
        row = [
            *(worker[name] or "-" for name in ("id", "state", "node", "transport")),
            worker["running"],
            worker["waiting"],
            _share(worker["kv_blocks_used"], worker["kv_blocks_total"]),
            _share(cached, cached + worker["prompt_tokens_computed"]),
            worker["tiles_encoded"],
            tokens,
        ]
        if seconds:
            # An unreachable worker reports zeros, which are no base for a speed.
            base = before.get((worker["id"], worker["pid"])) or tokens
            row.append(round(max(0, tokens - base) / seconds))
        rows.append([_CONTROLS.sub("", str(cell)) for cell in row])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if column < len(_TEXT_COLUMNS) else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    )


async def _ask(args: argparse.Namespace, counts: Mapping[str, int] | None) -> list[Worker]:
    connection = Connection(args.url, given_api_key(args), _RESIZE_SECONDS)
    try:
        request = ("/scale", json.dumps(counts).encode()) if counts else ("/workers", None)
        reply = await connection.call(*request)
    finally:
        await connection.close()
    if reply.status == 401:
        raise StartupError(
            f"the server needs its API key: give --api-key or set {API_KEY_VARIABLE}"
        )
    if reply.error:
        raise StartupError(_CONTROLS.sub("", str(reply.error)))
    if not isinstance(reply.body.get("workers"), list):
        raise StartupError(f"{connection.url} is not a dynamo-mm server")
    return reply.body["workers"]


def _in_pipeline_order(worker: Worker) -> tuple[bool, bool, int, str]:
    return worker["role"] != "encode", worker["role"] != "prefill", len(worker["id"]), worker["id"]


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.0%}" if whole else "-"
