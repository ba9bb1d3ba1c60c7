"""`dynamo-mm serve` as a process of its own, on real Ray."""

import json
import os
import re
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import openai
import psutil

from tests.support.local import HELD
from tests.support.waiting import Program, wait_until

PROGRAM = Path(sys.executable).with_name("dynamo-mm")
START_SECONDS = 240


def serve_command(model, *flags):
    fixed = ["--served-model-name", "test", "--port", "0", "--dtype", "float32"]
    return [PROGRAM, "serve", "--model", model, *fixed, *flags]


class Server(Program):
    def wait_ready(self):
        self.wait_to_say("Ready in", START_SECONDS)
        found = re.search(r"Ready in \d+ s at (\S+:(\d+))", self.output)
        self.url, self.port = found[1], int(found[2])
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def health(self):
        """The status, or None while nothing listens."""
        try:
            return urllib.request.urlopen(f"{self.url}/health", timeout=30).status
        except urllib.error.HTTPError as error:
            return error.code
        except OSError:
            return None

    def workers(self, role=None):
        headers = {"X-Api-Key": self.client.api_key}
        request = urllib.request.Request(f"{self.url}/workers", headers=headers)
        with urllib.request.urlopen(request, timeout=30) as response:
            return [row for row in json.load(response)["workers"] if role in (None, row["role"])]

    def by_id(self):
        return {row["id"]: row for row in self.workers()}

    def processes(self):
        own = psutil.Process(self.process.pid)
        return [own, *own.children(recursive=True)]

    def frontend(self):
        (process,) = [p for p in self.processes() if p.name().startswith("ray::Frontend")]
        return process

    def wait_all_ready(self, without=()):
        """`without` holds the ids of processes that must have been replaced."""
        wait_until(
            lambda: all(w["state"] == "ready" and w["pid"] not in without for w in self.workers()),
            START_SECONDS,
        )

    def wait_drained(self):
        wait_until(lambda: not any(row[name] for row in self.workers() for name in HELD), 60)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def running(command, cwd=None, **variables):
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        # Servers that a test compares must not share their work.
        variables.setdefault("DYNAMO_MM_DISK_CACHE_DIR", folder)
        with log.open("w") as file:
            process = subprocess.Popen(
                list(map(str, command)),
                cwd=cwd or folder,
                env=os.environ | {name: str(value) for name, value in variables.items()},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )
        server = Server(process, log)
        try:
            server.wait_ready()
            with server.client:
                yield server
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()
                print(server.output[-5000:], file=sys.stderr)
