"""`dynamo-mm chat`: stream one answer from a running server."""

import argparse
import base64
import json
import os
import re
import sys
import urllib.error
import urllib.request
from collections.abc import Iterable, Iterator
from functools import partial
from http.client import HTTPException
from pathlib import Path
from typing import Any

from dynamo_mm.cli.serve_flags import API_KEY_VARIABLE, api_key, read_flag
from dynamo_mm.errors import StartupError

# A request may queue and its video may decode for minutes before the first token.
_SILENCE_SECONDS = 1200
# A terminal would obey these, and a picture can make a model write them.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("question", nargs="+", metavar="QUESTION")
    for kind in ("image", "video", "audio"):
        add(
            f"--{kind}",
            dest="media",
            action="append",
            default=[],
            type=partial(_tagged, kind),
            metavar="FILE",
            help="a file or a link; may be repeated",
        )
    add("--url", default="http://127.0.0.1:8000", help="the server (default: %(default)s)")
    add("--api-key", metavar="KEY", help=f"(default: ${API_KEY_VARIABLE})")
    add("--detail", choices=("auto", "low", "high"), default="auto", help="low is the fastest")
    add("--max-tokens", type=int, metavar="N", help="(default: until the model ends)")
    add("--temperature", type=float, default=0.0, metavar="T", help="(default: %(default)s)")


def run(args: argparse.Namespace) -> int:
    content = [_part(kind, name, args.detail) for kind, name in args.media]
    content.append({"type": "text", "text": " ".join(args.question)})
    body = {
        "messages": [{"role": "user", "content": content}],
        "max_tokens": args.max_tokens,
        "temperature": args.temperature,
        "stream": True,
    }
    headers = {"Content-Type": "application/json"}
    if key := args.api_key or os.environ.get(API_KEY_VARIABLE):
        headers["Authorization"] = f"Bearer {read_flag('The API key', api_key, key)}"
    _print_answer(_choices(args.url, body, headers))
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
    if kind == "image":
        link["detail"] = detail
    return {"type": f"{kind}_url", f"{kind}_url": link}


def _choices(url: str, body: dict[str, Any], headers: dict[str, str]) -> Iterator[dict[str, Any]]:
    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    if not base.startswith(("http://", "https://")):
        raise StartupError(f"--url must be an http or https address: {url}")
    # A proxy that is set for downloads cannot reach a server on this machine.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        request = urllib.request.Request(
            f"{base}/v1/chat/completions", json.dumps(body).encode(), headers
        )
        with opener.open(request, timeout=_SILENCE_SECONDS) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    chunk = json.loads(line.removeprefix(b"data: "))
                    if "error" in chunk:
                        raise StartupError(_printable(chunk["error"]["message"]))
                    yield from chunk["choices"]
    except urllib.error.HTTPError as error:
        with error:
            raise StartupError(_refusal(error)) from None
    except urllib.error.URLError as error:
        reason = getattr(error.reason, "strerror", None) or error.reason
        raise StartupError(
            f"cannot talk to {base}: {reason}. Is `dynamo-mm serve` running there?"
        ) from None
    except (OSError, HTTPException, ValueError) as error:
        raise StartupError(f"the request to {base} failed: {_printable(str(error))}") from None


def _refusal(error: urllib.error.HTTPError) -> str:
    if error.code == 401:
        return f"the server needs its API key: give --api-key or set {API_KEY_VARIABLE}"
    try:
        return _printable(json.load(error)["error"]["message"])
    except (OSError, ValueError, LookupError, TypeError):
        return f"{error.url} answered with status {error.code}"


def _print_answer(choices: Iterable[dict[str, Any]]) -> None:
    """Reasoning and remarks go to stderr, so that a pipe gets only the answer."""
    started = thinking = False
    finish_reason = None
    try:
        for choice in choices:
            finish_reason = choice["finish_reason"]
            if thought := choice["delta"].get("reasoning_content"):
                thinking = True
                print(_printable(thought), end="", file=sys.stderr, flush=True)
            text = _printable(choice["delta"].get("content") or "")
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


def _printable(text: str) -> str:
    return _CONTROLS.sub("", text)
