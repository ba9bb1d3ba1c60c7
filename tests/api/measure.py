"""The frontend's cost per token: `python -m tests.api.measure [STREAMS...]`.

It serves a tiny model with `dynamo-mm serve`, and reads the CPU time of the process that holds the
frontend and the router. The worker and this client share the machine with it.
"""

import asyncio
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import uvloop
from safetensors.torch import load_file, save_file

from tests.support.server import PROGRAM, running
from tests.support.tiny_models import build_tiny

TOKENS_PER_STREAM = 200
LEAST_TOKENS = 12_800
REPEATS = 3
_LETTERS_END = 94  # the tiny vocabulary starts with the visible ASCII characters


def build_model(folder):
    """Every token that it writes is a whole character, so each one costs a chunk."""
    file = build_tiny("llama", folder) / "model.safetensors"
    weights = load_file(file)
    weights["lm_head.weight"][_LETTERS_END:] = 0
    save_file(weights, file, {"format": "pt"})


async def read_stream(port, tokens):
    messages = [{"role": "user", "content": "Hi"}]
    options = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    body = json.dumps({"messages": messages, **options})
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nConnection: close\r\n"
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
    chunks = (await reader.read()).count(b'"delta":{"content":')
    writer.close()
    assert chunks == tokens, f"{chunks} of {tokens} tokens came"


async def load(port, frontend, streams):
    """Tokens per second, and the frontend's microseconds per token, requests' costs included."""
    rounds = -(-LEAST_TOKENS // (streams * TOKENS_PER_STREAM)) if streams > 1 else 8
    started, used = time.perf_counter(), sum(frontend.cpu_times()[:2])
    for _ in range(rounds):
        await asyncio.gather(*(read_stream(port, TOKENS_PER_STREAM) for _ in range(streams)))
    tokens = rounds * streams * TOKENS_PER_STREAM
    used = sum(frontend.cpu_times()[:2]) - used
    return tokens / (time.perf_counter() - started), used / tokens * 1e6


def report(port, frontend, counts):
    uvloop.run(read_stream(port, TOKENS_PER_STREAM))
    print("| Streams | Tokens/s | Frontend CPU per token |\n|---|---|---|")
    for streams in counts:
        runs = [uvloop.run(load(port, frontend, streams)) for _ in range(REPEATS)]
        rate, cost = map(statistics.median, zip(*runs, strict=True))
        print(f"| {streams} | {rate:,.0f} | {cost:.0f} µs |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        build_model(Path(directory))
        with running([PROGRAM, "serve", "--model", directory, "--port", 0]) as server:
            counts = [int(count) for count in sys.argv[1:]] or [1, 16, 64, 256]
            report(server.port, server.frontend(), counts)
