"""A loopback OpenAI-compatible server whose streams are written by the test."""

import argparse
import asyncio
import json
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

from aiohttp import web

from dynamo_mm.cli import bench

ROLE = {"choices": [{"delta": {"role": "assistant", "content": ""}}]}


def token(text="a"):
    return {"choices": [{"delta": {"content": text}, "finish_reason": None}]}


def finish(reason="length"):
    return {"choices": [{"delta": {}, "finish_reason": reason}]}


def usage(output_tokens, prompt_tokens=10):
    counts = {"prompt_tokens": prompt_tokens, "completion_tokens": output_tokens}
    return {"choices": [], "usage": counts}


def event(chunk):
    return f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n".encode()


def full_answer(body):
    count = body["max_tokens"]
    return [ROLE, 0.01, *[token()] * count, finish(), usage(count)]


@contextmanager
def scripted_server(script=full_answer, api_key=None, port=0):
    """`script(body)` gives a whole response, or a list of chunks and of seconds to pause.

    None in the list cuts the connection.
    """
    server = SimpleNamespace(bodies=[], spans=[], active=0, most_active=0)

    async def models(request):
        if api_key and request.headers.get("Authorization") != f"Bearer {api_key}":
            return web.Response(status=401, text="no key")
        return web.json_response({"data": [{"id": "scripted"}]})

    async def chat(request):
        body = await request.json()
        server.bodies.append(body)
        steps = script(body)
        if isinstance(steps, web.Response):
            return steps
        started = time.perf_counter()
        server.active += 1
        server.most_active = max(server.most_active, server.active)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for step in steps:
            if step is None:
                request.transport.abort()
                return response
            await (response.write(event(step)) if isinstance(step, dict) else asyncio.sleep(step))
        server.active -= 1
        server.spans.append((started, time.perf_counter()))
        await response.write(b"data: [DONE]\n\n")
        return response

    async def transcribe(request):
        server.bodies.append((await request.post())["file"].file.read())
        return web.json_response({"text": " One, too; THREE."})

    app = web.Application(client_max_size=2**26)
    app.add_routes([web.post("/v1/audio/transcriptions", transcribe)])
    app.add_routes([web.get("/v1/models", models), web.post("/v1/chat/completions", chat)])
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=1)
    loop = asyncio.new_event_loop()
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", port, backlog=512).start())
    server.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield server
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.run_until_complete(runner.cleanup())
        loop.close()


def run_bench(*arguments):
    parser = argparse.ArgumentParser()
    bench.add_arguments(parser)
    return bench.run(parser.parse_args([str(argument) for argument in arguments]))
