"""`dynamo-mm chat`: stream one answer from a running server."""

import argparse
import asyncio
import base64
import json
import sys
from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import Any

from dynamo_mm.cli import remote
from dynamo_mm.client.terminal import printable
from dynamo_mm.errors import StartupError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("question", nargs="+", metavar="QUESTION")
    for kind in ("image", "video", "audio", "file"):
        add(
            f"--{kind}",
            dest="media",
            action="append",
            default=[],
            type=partial(_tagged, kind),
            metavar="FILE",
            help="a document or any media"
            if kind == "file"
            else "a file or a link; may be repeated",
        )
    remote.add_arguments(parser)
    add("--model", metavar="NAME", help="a model or an adapter (default: the server's first)")
    add("--detail", choices=("auto", "low", "high"), default="auto", help="low is the fastest")
    add("--pages", metavar="1-3,7", help="of each document (default: all)")
    add("--max-tokens", type=int, metavar="N", help="(default: until the model ends)")
    add("--temperature", type=float, default=0.0, metavar="T", help="(default: %(default)s)")


def run(args: argparse.Namespace) -> int:
    content = [_part(kind, name, args.detail) for kind, name in args.media]
    content.append({"type": "text", "text": " ".join(args.question)})
    body = {
        "messages": [{"role": "user", "content": content}],
        "model": args.model,
        "max_tokens": args.max_tokens,
        "temperature": args.temperature,
        "stream": True,
        "media_io_kwargs": args.pages and {"document": {"pages": args.pages}},
    }
    asyncio.run(_ask(args, json.dumps(body).encode()))
    return 0


def _tagged(kind: str, name: str) -> tuple[str, str]:
    return kind, name


def _part(kind: str, name: str, detail: str) -> dict[str, Any]:
    link = {"url": name}
    if "://" not in name:
        try:
            content = Path(name).expanduser().read_bytes()
        except OSError as error:
            raise StartupError(f"cannot read {name}: {error.strerror}") from None
        # The server goes by the content, not by the media type.
        link["url"] = "data:application/octet-stream;base64," + base64.b64encode(content).decode()
    if kind == "file":
        return {"type": "file", "file": {"file_data": link["url"], "detail": detail}}
    if kind == "image":
        link["detail"] = detail
    return {"type": f"{kind}_url", f"{kind}_url": link}


async def _ask(args: argparse.Namespace, body: bytes) -> None:
    async with (
        remote.connected(args) as connection,
        aclosing(connection.events("/v1/chat/completions", body)) as events,
    ):
        await _print_answer(choice async for event in events for choice in event["choices"])


async def _print_answer(choices: AsyncIterator[dict[str, Any]]) -> None:
    """Reasoning and remarks go to stderr, so that a pipe gets only the answer."""
    started = thinking = False
    finish_reason = None
    try:
        async for choice in choices:
            finish_reason = choice["finish_reason"]
            if thought := choice["delta"].get("reasoning_content"):
                thinking = True
                print(printable(thought), end="", file=sys.stderr, flush=True)
            text = printable(choice["delta"].get("content") or "")
            if text := text if started else text.lstrip():
                if thinking:
                    print("\n", file=sys.stderr)
                started, thinking = True, False
                print(text, end="", flush=True)
    finally:
        if started or thinking:
            print(file=sys.stdout if started else sys.stderr, flush=True)
    if finish_reason is None:
        raise StartupError("the answer was cut off")
    if finish_reason == "length":
        print("(The answer reached its token limit.)", file=sys.stderr)
