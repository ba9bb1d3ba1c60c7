"""`python -m tests.control.team.kills KILLS [SEED]`: all of a server is killed under load.

The same command starts it again. What a client was told must then be there, exactly once.
"""

import random
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx2
import openai
import psutil

from tests.api.batches.jobs import ENDED, answers, begin, chat_body
from tests.api.client import Client, data_url, image_part, picture, text_part, user
from tests.support.lora import write_adapter
from tests.support.server import PROGRAM, is_alive, running
from tests.support.tiny_models import build_tiny
from tests.support.waiting import wait_until

CUT_OFF = (openai.APIConnectionError, httpx2.TransportError)
ENGINE = {"dtype": "float32", "threads": "1", "kv-cache-memory-bytes": "16M"}
SAMPLED = {"temperature": 1.0, "seed": 5, "ignore_eos": True}
SHORT = {"max_output_tokens": 6, "extra_body": SAMPLED}
LONG = {"max_output_tokens": 400, "extra_body": SAMPLED}
LINE, LINES = SAMPLED | {"max_tokens": 30}, 300
MODELS = ("vision", "tuned", "text")
LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


def free_ports():
    """The first of two in a row, below those that the system hands out."""
    while True:
        port = random.SystemRandom().randrange(20_000, 30_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            socket.create_server(("127.0.0.1", port + 1)).close()
            return port


def opening(model):
    look = [{"type": "input_image", "image_url": data_url(picture(3))}] * (model != "text")
    return {"model": model, "input": user([*look, {"type": "input_text", "text": "Well?"}])}


class Kills:
    def __init__(self, vision, text, folder, seed=0):
        self.text, self.folder, self.rng = text, folder, random.Random(seed)
        write_adapter(vision, folder / "adapters" / "tuned", 0, "every linear layer")
        first = free_ports()
        self.urls = [f"http://127.0.0.1:{port}" for port in (first, first + 1)]
        self.command = [PROGRAM, "serve", vision, "--served-model-name", "vision", "--port", first]
        self.command += ["--frontends", 2, "--allowed-lora-path", folder / "adapters"]
        self.command += [f"--{name}={value}" for name, value in ENGINE.items()]
        self.stored, self.deleted, self.streams, self.uuids = {}, [], [], {}
        self.counts, self.right, self.batches = Counter(), {}, []
        self.killed = threading.Event()

    def run(self, kills):
        for life in range(kills + 1):
            with ExitStack() as stack:
                state = self.folder / "state"
                server = stack.enter_context(running(self.command, XDG_STATE_HOME=state))
                self.clients = [stack.enter_context(Client(url)) for url in self.urls]
                if life == 0:
                    self._set_up()
                self._check(server)
                print(f"Checked: {dict(self.counts)}", flush=True)
                if life < kills:
                    self._work_until_killed(server)
                else:
                    self._finish()
        return self.counts

    def _order(self, method, path, body):
        assert self.clients[0].raw(path, body, method=method).status == 200

    def _set_up(self):
        self._order("PUT", "/models/text", {"model": str(self.text)} | ENGINE)
        self._order("POST", "/v1/load_lora_adapter", {"lora_name": "tuned", "lora_path": "tuned"})
        self._order("POST", "/scale", {"model": "vision", "workers": 2})
        for file in (self.folder / "adapters" / "tuned").iterdir():
            file.unlink()
        responses = self.clients[0].openai.responses
        for model in MODELS:
            first = responses.create(**opening(model), **SHORT)
            self.stored[first.id] = first
            self.right[model] = (
                first,
                self._go_on(responses, first),
                responses.create(**opening(model), **LONG).output_text,
            )
        assert len({long for *_, long in self.right.values()}) == len(MODELS)

    def _go_on(self, responses, first):
        later = {"model": first.model, "input": "And?", "previous_response_id": first.id}
        reply = responses.create(**later, **SHORT)
        return reply.output_text, reply.usage.input_tokens

    def _check(self, server):
        assert Counter(row["model"] for row in server.workers()) == {"vision": 2, "text": 1}
        for client in self.clients:
            assert [card.id for card in client.openai.models.list()] == [*MODELS]
        responses = self.rng.choice(self.clients).openai.responses
        for key, reply in self.stored.items():
            assert responses.retrieve(key).model_dump() == reply.model_dump()
        for key in self.deleted:
            assert self.clients[1].raw(f"/v1/responses/{key}").status == 404
        for first, later, _ in self.right.values():
            assert self._go_on(responses, first) == later
        for uuid, answer in list(self.uuids.items())[-4:]:
            assert self._look(self.clients[1], {"type": "image_url", "uuid": uuid}) == answer

    def _work_until_killed(self, server):
        self.killed.clear()
        client = self.clients[0].openai
        if not self.batches or client.batches.retrieve(self.batches[-1].id).status in ENDED:
            bodies = [chat_body(**LINE | {"model": MODELS[n % 3]}) for n in range(LINES)]
            self.batches.append(begin(client, bodies))
        jobs = (self._store, self._store, self._name_media, self._follow, self._follow)
        with ThreadPoolExecutor(len(jobs)) as pool:
            before, self.unread = self.counts.copy(), list(self.streams)
            working = [pool.submit(self._repeat, job, self.rng.random()) for job in jobs]
            try:
                wait_until(
                    lambda: (
                        any(each.done() for each in working)
                        or all(
                            self.counts[n] > before[n] + 2 for n in ("stored", "uuids", "events")
                        )
                    )
                )
                time.sleep(self.rng.random())
                status = client.batches.retrieve(self.batches[-1].id).status
                self.counts.update(batches_cut=status not in ENDED)
            finally:
                processes = server.processes()
                self.rng.shuffle(processes)
                self.killed.set()
                for process in processes:  # or some would tell their clients of the others' death
                    with suppress(psutil.NoSuchProcess):
                        process.suspend()
                for process in processes:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
            for each in working:
                each.result()
        wait_until(lambda: not any(map(is_alive, processes)))
        self.counts.update(kills=1, streams_cut=len(self.streams))

    def _repeat(self, job, seed):
        rng = random.Random(seed)
        try:
            while not self.killed.is_set():
                job(rng, rng.choice(self.clients))
        except (*CUT_OFF, openai.APIError):
            if not self.killed.is_set():
                raise

    def _store(self, rng, client):
        responses, model = client.openai.responses, rng.choice(MODELS)
        reply = responses.create(**opening(model), **SHORT)
        assert reply.output_text == self.right[model][0].output_text
        if not reply.store:
            assert self.killed.is_set()
        elif rng.random() < 0.2:
            responses.delete(reply.id)
            self.deleted.append(reply.id)
        else:
            self.stored[reply.id] = reply
            self.counts.update(stored=1)

    def _look(self, client, part):
        asked = {"model": "vision", "messages": user([part, text_part("?")]), "max_tokens": 2}
        reply = client.openai.chat.completions.create(**asked, temperature=0, logprobs=True)
        return [round(each.logprob, 4) for each in reply.choices[0].logprobs.content]

    def _name_media(self, rng, client):
        seed = rng.randrange(10**6)
        answer = self._look(client, image_part(picture(seed)) | {"uuid": str(seed)})
        if not self.killed.is_set():
            self.uuids[str(seed)] = answer
            self.counts.update(uuids=1)

    def _follow(self, rng, client):
        """Goes on with a background response where its stream was cut, or begins one."""
        responses = client.openai.responses
        try:
            events = self.unread.pop()
            after = {"stream": True, "starting_after": events[-1].sequence_number}
            stream = responses.retrieve(events[0].response.id, **after)
        except IndexError:
            model = rng.choice(MODELS)
            stream = responses.create(**opening(model), **LONG, background=True, stream=True)
            self.streams.append(events := [next(stream)])
        with stream:
            for event in stream:
                events.append(event)
                self.counts.update(events=event.type == "response.output_text.delta")
        if events[-1].type not in LAST_EVENTS:
            assert self.killed.is_set()
            return
        self.streams.remove(events)
        final = events[-1].response
        assert [event.sequence_number for event in events] == list(range(len(events)))
        text = "".join(e.delta for e in events if e.type == "response.output_text.delta")
        assert text == final.output_text == self.right[final.model][2]
        assert final.usage.output_tokens == LONG["max_output_tokens"]
        self.stored[final.id] = final
        self.counts.update(background=1)
        assert list(responses.retrieve(final.id, stream=True)) == events

    def _finish(self):
        self.killed.clear()
        self.unread = list(self.streams)
        while self.unread:
            self._follow(self.rng, self.clients[0])
        client = self.clients[1].openai
        asked = (chat_body(**LINE | {"model": model}) for model in MODELS)
        replies = (self.clients[0].raw("/v1/chat/completions", body).json() for body in asked)
        right = [reply["choices"] for reply in replies]
        for batch in self.batches:
            assert [body["choices"] for body in answers(client, batch)] == right * (LINES // 3)
            used = client.batches.retrieve(batch.id).usage.output_tokens
            assert used == LINES * LINE["max_tokens"]
            self.counts.update(lines=LINES)


def main(kills, seed=0):
    with tempfile.TemporaryDirectory() as folder:
        models = [build_tiny(family, Path(folder, family)) for family in ("qwen2_5_vl", "llama")]
        print(dict(Kills(*models, Path(folder), seed).run(kills)))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
