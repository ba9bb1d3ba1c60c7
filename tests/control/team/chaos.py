"""`python -m tests.control.team.chaos REQUESTS [SEED]`: a team's server, harmed under load.

Every answer is compared with that of one undisturbed worker without drafts. Then all
of a server is killed twenty times.
"""

import base64
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import httpx2
import openai
import psutil
import pytest

from tests.control.team import kills
from tests.control.team.stage import ENGINE, SMALL, TENANTS, team_server
from tests.support.asking import question
from tests.support.local import HELD, local_deployment
from tests.support.lora import give_adapter
from tests.support.pdfs import coloured_pdf, pdf_bytes
from tests.support.tiny_models import build_tiny
from tests.support.waiting import wait_until

CLIENTS = 12
MOST_GROWTH_BYTES = 64 << 20
SAMPLED = {"temperature": 1.0, "top_p": 0.95, "seed": 5}
LETTERS = {"guided_regex": "[A-Z]{24}"}
# What a client sees when its frontend dies. It then asks the other one.
CUT_OFF = (openai.APIConnectionError, httpx2.TransportError)


class Case(NamedTuple):
    model: str
    messages: list
    options: dict


def _document(content):
    data = "data:application/pdf;base64," + base64.b64encode(content).decode()
    file = {"type": "file", "file": {"filename": "a.pdf", "file_data": data}}
    return [{"role": "user", "content": [file, {"type": "text", "text": "Read it."}]}]


_TEXTS = [question("Hi"), question("word " * 30)]
_MEDIA = [
    question("And?", 3),
    question("Which?", 4, 5),
    _document(coloured_pdf(2)),
    _document(pdf_bytes(lambda canvas: canvas.drawString(9, 50, "A TEXT LAYER"))),
]
CASES = [
    Case(model, messages, {"temperature": 0, "max_tokens": 12} | options)
    for model, asked in [("text", _TEXTS), ("vision", _TEXTS + _MEDIA), ("tuned", _TEXTS + _MEDIA)]
    for messages in asked
    for options in ({"max_tokens": 1}, SAMPLED, LETTERS | {"max_tokens": 30})
]
LASTING = {"input": "Go on.", "max_output_tokens": 60, "extra_body": SAMPLED | {"ignore_eos": True}}


def chat(client, case, **more):
    fields = case.options | {"logprobs": True} | more
    reply = client.chat.completions.create(
        model=case.model, messages=case.messages, extra_body=fields
    )
    choice = reply.choices[0]
    return reply, (choice.message.content, [entry.logprob for entry in choice.logprobs.content])


def undisturbed(stage):
    """The right answers to CASES, and by model to LASTING."""
    answers, lasting = {}, {}
    for name, folder in (("text", stage.text), ("vision", stage.vision)):
        engine = {"drafts": False, "enable_lora": name == "vision"}
        with local_deployment(folder, engine=engine, frontend={"served_model_name": name}) as alone:
            models = [name]
            if name == "vision":
                give_adapter(alone, "tuned", stage.folder / "adapters" / "tuned")
                models.append("tuned")
            for model in models:
                lasting[model] = alone.client.responses.create(model=model, **LASTING).output_text
            own = ((n, case) for n, case in enumerate(CASES) if case.model in models)
            answers |= {number: chat(alone.client, case)[1] for number, case in own}
    return answers, lasting


def follow(clients, model, drop_after=None, midway=None, asked=LASTING):
    """A background response's events. Whenever its stream breaks, the next client goes on."""
    events, turn = [], 0
    while not (events and events[-1].type in ("response.completed", "response.incomplete")):
        responses, turn = clients[turn % len(clients)].responses, turn + 1
        assert turn < 20, events[-1:]
        with suppress(*CUT_OFF):
            if events:
                after = events[-1].sequence_number
                stream = responses.retrieve(
                    events[0].response.id, stream=True, starting_after=after
                )
            else:
                stream = responses.create(model=model, background=True, stream=True, **asked)
            with stream:
                for event in stream:
                    events.append(event)
                    if len(events) == drop_after:
                        if midway:
                            midway()
                        break
    assert [event.sequence_number for event in events] == list(range(len(events)))
    text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    assert text == events[-1].response.output_text
    return events[-1].response


class Chaos:
    def __init__(self, stage, seed=0):
        self.stage, self.seed = stage, seed
        self.answers, self.lasting = undisturbed(stage)
        self.counts, self.victims, self.sizes = Counter(), [], []
        self._counting = threading.Lock()

    def run(self, requests, faults):
        stage, batch = self.stage, requests // len(faults)
        spared = [psutil.Process(stage.server.process.pid), stage.frontend(1)]
        spared.append(psutil.Process(self._rows("vision", "decode")[-1]["pid"]))
        with ThreadPoolExecutor(CLIENTS) as pool:
            for turn, (name, *arguments) in enumerate(faults):
                stage.wait_ready(without=[victim.pid for victim in self.victims])
                numbers = range(turn * batch, (turn + 1) * batch)
                sent = [pool.submit(self._request, number) for number in numbers]
                sent[CLIENTS].result()
                getattr(self, name)(*arguments)
                for each in sent:
                    each.result()
                self.sizes.append([process.memory_info().rss for process in spared])
        stage.wait_ready(without=[victim.pid for victim in self.victims])
        wait_until(lambda: not any(row[name] for row in stage.workers() for name in HELD))
        wait_until(lambda: not stage.admin.metric("dynamo_frontend_inflight_requests"))
        early = self.sizes[len(self.sizes) // 2]
        self.growth = [last - first for first, last in zip(early, self.sizes[-1], strict=True)]
        assert max(self.growth) < MOST_GROWTH_BYTES

    def harm_worker(self, model, role, harm):
        self.victims.append(psutil.Process(self._rows(model, role)[0]["pid"]))
        getattr(self.victims[-1], harm)()

    def harm_frontend(self, harm):
        self.victims.append(self.stage.frontend(0))
        getattr(self.victims[-1], harm)()

    def stall_frontend(self):
        """Long enough to lose its background responses, of which it then knows nothing."""
        (frontend := self.stage.frontend(0)).suspend()
        time.sleep(8)
        frontend.resume()

    def replace_model(self, topology):
        settings = {"model": str(self.stage.text)} | ENGINE | SMALL | topology
        assert self.stage.order("PUT", "/models/text", settings).status == 200

    def reload_adapter(self):
        body = {"lora_name": "tuned", "lora_path": "tuned", "load_inplace": True}
        assert self.stage.order("POST", "/v1/load_lora_adapter", body).status == 200

    def _rows(self, model, role):
        rows = (row for row in self.stage.workers(model) if role in (None, row["role"]))
        return sorted(rows, key=lambda row: row["id"])

    def _count(self, **counts):
        with self._counting:
            self.counts.update(counts)

    def _request(self, number):
        rng = random.Random(f"{self.seed} {number}")
        tenant, other = rng.sample(TENANTS, 2)
        clients = [self.stage.clients[tenant, frontend] for frontend in rng.sample(range(2), 2)]
        stranger, kind = self.stage.clients[other, 1], rng.random()
        self._count(requests=1)
        if kind < 0.06:
            model = rng.choice(list(self.lasting))
            response = follow(clients, model, rng.randrange(1, 40))
            assert response.output_text == self.lasting[model]
            with pytest.raises(openai.NotFoundError):
                stranger.responses.retrieve(response.id)
            self._count(background=1)
            return
        try:
            self._chat(rng.random(), clients[0], stranger, kind)
        except CUT_OFF as error:
            assert clients[0] is self.stage.clients[tenant, 0], "its frontend was not harmed"
            assert not isinstance(error, openai.APITimeoutError | httpx2.TimeoutException)
            self._count(asked_again=1)
            self._chat(rng.random(), clients[1], stranger, kind)

    def _chat(self, seed, client, stranger, kind):
        rng = random.Random(seed)
        case = CASES[number := rng.randrange(len(CASES))]
        if kind < 0.14:
            asked = {"model": case.model, "messages": case.messages, "max_tokens": 500}
            with client.chat.completions.create(stream=True, **asked) as stream:
                next(stream)
            self._count(hung_up=1)
            return
        text, logprobs = self.answers[number]
        more = {"nvext": {"extra_fields": ["timing"]}, "priority": rng.randint(-1, 1)}
        more["cache_salt"] = str(seed) if kind < 0.5 else "usual"
        if rng.random() < 0.5:
            more["prediction"] = {"type": "content", "content": f"{text[:9]}?{text[10:]}"}
        for each in (client, stranger) if kind < 0.2 else (client,):
            reply, answer = chat(each, case, **more)
            assert answer == (text, pytest.approx(logprobs, abs=2e-3)), case
            timing = reply.nvext["timing"]
            if each is stranger and not timing["migrations"]:
                assert not (timing["cached_tokens"] or timing["cached_tiles"])
            self._count(moves=timing["migrations"], accepted_drafts=timing["accepted_tokens"])


QUICK_FAULTS = [
    ("harm_worker", "vision", "decode", "kill"),
    ("harm_frontend", "kill"),
    ("replace_model", {"prefill": 1, "decode": 1}),
    ("harm_worker", "vision", "prefill", "suspend"),
    ("reload_adapter",),
    ("stall_frontend",),
]
ALL_FAULTS = [
    *QUICK_FAULTS,
    ("harm_worker", "text", None, "kill"),
    ("harm_worker", "vision", "decode", "suspend"),
    ("replace_model", {"workers": 2}),
    ("harm_worker", "vision", "prefill", "kill"),
    ("harm_worker", "text", None, "suspend"),
]


def main(requests, seed=0):
    faults = [*ALL_FAULTS * 3, *QUICK_FAULTS, ("harm_frontend", "suspend")]
    random.Random(seed).shuffle(faults)
    with tempfile.TemporaryDirectory() as folder:
        models = [build_tiny(family, Path(folder, family)) for family in ("qwen2_5_vl", "llama")]
        with team_server(*models, Path(folder)) as stage:
            chaos = Chaos(stage, seed)
            chaos.run(requests, faults)
    print(f"{len(faults)} faults: {dict(chaos.counts)}")
    print("MB of the supervisor, a frontend and a worker after each:")
    print(*([size >> 20 for size in sizes] for sizes in chaos.sizes))
    kills.main(20, seed)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
