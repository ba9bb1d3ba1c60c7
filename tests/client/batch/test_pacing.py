"""Overload and outages, from a scripted server."""

import asyncio
import json
from collections import Counter

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from dynamo_mm.client.batch import runner
from dynamo_mm.client.batch.requests import RequestFile
from dynamo_mm.client.batch.results import open_results
from dynamo_mm.client.connection import Connection
from dynamo_mm.errors import StartupError
from dynamo_mm.serving.batch import window
from tests.client.batch.lines import request, rows, write


@pytest.fixture
def run(tmp_path):
    def run(texts, answer, *, concurrency=512, health=200, timeout=60):
        source = write(tmp_path / "in", [request(n, text) for n, text in enumerate(texts)])

        async def chat(call):
            text = json.loads(await call.read())["messages"][0]["content"]
            return web.json_response({}, status=await answer(text, call))

        async def probe(call):
            return web.json_response({}, status=health if call.path == "/health" else 200)

        async def main():
            app = web.Application()
            app.add_routes([web.post("/{_:.*}", chat), web.get("/{_:.*}", probe)])
            async with TestServer(app) as server:
                connection = Connection(str(server.make_url("")), None, timeout)
                try:
                    lines = RequestFile(source)
                    with open_results(tmp_path / "out", lines.ids) as results:
                        await runner.Runner(connection, lines, results, concurrency).run()
                finally:
                    await connection.close()

        asyncio.run(main())
        return {texts[row["custom_id"]]: row["error"] for row in rows(tmp_path / "out")}

    return run


@pytest.mark.parametrize(("concurrency", "size", "expected"), [(50, 1, 50), (50, 30_000, 3)])
def test_the_window_fills_up_to_its_count_or_its_bytes(
    run, monkeypatch, concurrency, size, expected
):
    monkeypatch.setattr(window, "_MAX_BYTES", 100_000)
    held, peaks, full = set(), [], asyncio.Event()

    async def answer(text, _):
        held.add(text)
        peaks.append(len(held))
        if len(held) == expected:
            asyncio.get_running_loop().call_later(0.1, full.set)
        if int(text) >= 40:  # the first are quick, which lets the window grow
            await full.wait()
        held.remove(text)
        return 200

    errors = run([str(n).ljust(size) for n in range(120)], answer, concurrency=concurrency)
    assert list(errors.values()) == [None] * 120
    assert max(peaks) == expected


def test_the_window_shrinks_when_requests_queue_for_long():
    pace = window.SendWindow(512)
    for _ in range(100):
        pace.answered(400)
    assert pace.size == 8


def test_passing_faults_are_retried_and_lasting_ones_fail_their_line(run):
    tries = Counter()

    async def answer(text, call):
        tries[text] += 1
        if text == "cut always" or (text == "cut once" and tries[text] == 1):
            call.transport.abort()
        script = {"full": [429] * 4, "moved": [503], "fatal": [503] * 9, "bad": [400] * 9}
        return [*script.get(text, []), 200, 200, 200][tries[text] - 1]

    errors = run(["full", "moved", "fatal", "bad", "cut once", "cut always"], answer)
    assert {text: error["code"] for text, error in errors.items() if error} == {
        "fatal": "request_failed",
        "bad": "request_failed",
        "cut always": "no_answer",
    }
    assert tries == {"full": 5, "moved": 2, "fatal": 3, "bad": 1, "cut once": 2, "cut always": 3}


def test_a_request_that_never_ends_fails_its_line(run):
    async def answer(*_):
        await asyncio.Event().wait()

    assert "No whole answer" in run(["stuck"], answer, timeout=0.2)["stuck"]["message"]


def test_a_lasting_outage_stops_the_run_and_blames_no_line(run, monkeypatch, tmp_path):
    monkeypatch.setattr(runner, "OUTAGE_SECONDS", 0.05)

    async def answer(text, _):
        return 200 if text == "first" else 503

    with pytest.raises(StartupError, match="has not been able to serve"):
        run(["first", "second", "third"], answer, concurrency=1, health=503)
    assert [row["custom_id"] for row in rows(tmp_path / "out")] == [0]
