"""A frontend over a backend that says what a test tells it to, for text no tiny model writes."""

import asyncio
import threading
from contextlib import contextmanager
from dataclasses import dataclass

from dynamo_mm.api.app import Frontend
from dynamo_mm.config.frontend import FrontendConfig
from dynamo_mm.engine.tasks import Scorer
from dynamo_mm.models.registry import open_model
from dynamo_mm.protocol.request import Score, Token
from dynamo_mm.protocol.status import WorkerStats, WorkerStatus
from dynamo_mm.router.interface import Trace
from tests.api.client import Client
from tests.support.frontend import lone_frontend

HANG = object()


class ScriptedGeneration:
    def __init__(self, backend, prompt, choices, inspection):
        self.trace = Trace("w0", "w0")
        self.findings = Scorer(prompt, inspection).scores if type(inspection) is Score else None
        self.prompt, self.choices = prompt, choices
        self.stopped = []
        self.closed = threading.Event()
        self._steps, self._batch, self._resume = backend.steps, backend.batch, backend.resume

    async def __aiter__(self):
        pairs = []
        for count, step in enumerate(self._steps, 1):
            if isinstance(step, Exception):
                raise step
            if step is HANG:
                await self._resume.wait()
                continue
            for index, sampling in enumerate(self.choices):
                reason = "length" if count in (sampling.max_tokens, len(self._steps)) else None
                reason = "stop" if step in sampling.stop_token_ids else reason
                pairs.append((index, Token(step, reason, -0.5)))
            if reason or count % self._batch == 0:
                yield pairs
                pairs = []
                await asyncio.sleep(0)
            if reason:
                return

    def stop(self, choice):
        self.stopped.append(choice)

    def close(self):
        self.closed.set()


class ScriptedBackend:
    max_seq_len = 4096
    towers_on_gpu = False

    def __init__(self, model):
        self.tokenizer = model.load_tokenizer()
        self._end = model.stop_token_ids(self.tokenizer)[0]
        self.say("ok")

    def say(self, *steps, batch=1):
        """Each step is text, a token id, an exception to raise, or HANG until `resume` is set."""
        self.steps = []
        for step in (*steps, self._end):
            is_text = isinstance(step, str)
            self.steps += (
                self.tokenizer.encode(step, add_special_tokens=False) if is_text else [step]
            )
        self.batch, self.ready, self.refusal = batch, True, None
        self.generations = []
        self.submitted = threading.Event()
        self.resume = asyncio.Event()

    def workers(self):
        return [WorkerStatus("w0", "aggregated", "ready", stats=WorkerStats(kv_blocks_total=7))]

    def submit(self, prompt, tiles, choices, written=(), inspection=None):
        if self.refusal:
            raise self.refusal
        self.generations.append(ScriptedGeneration(self, prompt, choices, inspection))
        self.submitted.set()
        return self.generations[-1]


@dataclass
class Scripted:
    backend: ScriptedBackend
    frontend: Frontend
    loop: asyncio.AbstractEventLoop
    client: Client

    def schedule(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def prompt_for(self, messages, **options):
        self.client.chat(messages, **options)
        return self.backend.generations[-1].prompt

    def prompt_text(self, messages, **options):
        return self.backend.tokenizer.decode(self.prompt_for(messages, **options).token_ids)


@contextmanager
def scripted_server(directory, administer=None, desks=None, **settings):
    model = open_model(directory)
    backend = ScriptedBackend(model)
    frontend = lone_frontend(
        FrontendConfig("tiny", **{"port": 0, **settings}), model, backend, administer, desks
    )
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        port = asyncio.run_coroutine_threadsafe(frontend.start(), loop).result(10)
        with Client(f"http://127.0.0.1:{port}", settings.get("api_key")) as client:
            yield Scripted(backend, frontend, loop, client)
    finally:
        asyncio.run_coroutine_threadsafe(frontend.drain(0), loop).result(10)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
