"""`dynamo-mm serve` as a process with an empty home, and clients that keep it busy."""

import json
import os
import re
import subprocess
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import openai

from tests.hosts.network import Program

COMMAND = str(Path(sys.executable).with_name("dynamo-mm"))


class Server(Program):
    def __init__(self, process, log):
        super().__init__(process, log)
        self.pid = process.pid
        self.home = log.parent
        self.wait_to_say("Ready in")
        self.url = re.search(r"Ready in .* at (\S+)", self.output)[1]
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=180
        )

    def workers(self):
        with urllib.request.urlopen(f"{self.url}/workers", timeout=60) as response:
            return {worker["id"]: worker for worker in json.load(response)["workers"]}

    def states(self):
        return {name: worker["state"] for name, worker in self.workers().items()}


@contextmanager
def serving(model, home, flags):
    common = "--served-model-name test --port 0 --dtype float32 --threads 1 --gpus 0"
    command = [COMMAND, "serve", "--model", model, *common.split(), *flags.split()]
    environment = {"PATH": os.environ["PATH"], "HOME": home, "HF_HUB_OFFLINE": "1"}
    log = home / "log"
    with log.open("w") as file:
        process = subprocess.Popen(command, env=environment, stdout=file, stderr=file)
    try:
        server = Server(process, log)
        with server.client:
            yield server
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(60)
        process.kill()
        print(log.read_text()[-10_000:])


@contextmanager
def busy(clients, request, pause=0.0):
    """Each client repeats `request(its number)`. Yields the list that the results are added to."""
    results, done = [], threading.Event()

    def repeat(number):
        while not done.wait(pause):
            results.append(request(number))

    with ThreadPoolExecutor(clients) as pool:
        futures = [pool.submit(repeat, number) for number in range(clients)]
        try:
            yield results
        finally:
            done.set()
            for future in futures:
                future.result()
