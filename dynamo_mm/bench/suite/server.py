"""A server whose processes the benchmark owns, and so can weigh, restart and harm."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from string import Template
from typing import Any

import psutil
import uvloop

from dynamo_mm.bench.client import HttpServer
from dynamo_mm.bench.plan import LoadPlan, TimedReply
from dynamo_mm.bench.suite.file import SuiteServer
from dynamo_mm.client.connection import Connection, HttpReply
from dynamo_mm.client.terminal import printable
from dynamo_mm.engine.tiers.folder import FOLDER_VARIABLE
from dynamo_mm.errors import RequestError, StartupError
from dynamo_mm.models.config import cache_folder

_STOP_SECONDS = 30
_POLL_SECONDS = 0.05
_LOG_SHOWN = 2000


class OwnedServer:
    is_baseline = False

    def __init__(self, label: str, spec: SuiteServer, folder: Path, timeout_s: float) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        known = {"PORT": self._port, "SUITE": folder}
        self.command = [Template(word).safe_substitute(known) for word in spec.command]
        self._env = {name: Template(text).safe_substitute(known) for name, text in spec.env.items()}
        # Two servers get the same content, and neither may find the other's work.
        cache_folder().mkdir(parents=True, exist_ok=True)
        self._home = tempfile.TemporaryDirectory(prefix="bench-", dir=cache_folder())
        self._env = dict.fromkeys((FOLDER_VARIABLE, "XDG_STATE_HOME"), self._home.name) | self._env
        self._label, self._model, self._timeout_s = label, spec.model, timeout_s
        self._url = f"http://127.0.0.1:{self._port}"
        self._process: psutil.Popen | None = None

    def start(self) -> None:
        with tempfile.TemporaryFile("a+", errors="replace") as log:
            try:
                self._process = psutil.Popen(
                    self.command,
                    env=os.environ | self._env,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )
                # A server that has no such route is ready once it answers.
                self._wait(lambda: self._get("/health").status < 500)
                self._http = HttpServer(
                    self._label, self._url, model=self._model, api_key="", timeout_s=self._timeout_s
                )
            except (OSError, StartupError) as error:
                self.stop()
                log.seek(0)
                print(printable(log.read()[-_LOG_SHOWN:]), file=sys.stderr)
                raise StartupError(f"{self._label} did not start: {error}") from None
        self.info, self._http.weigh = self._http.info, self._private_memory

    def stop(self) -> None:
        processes = self._processes()
        try:
            with suppress(psutil.Error):
                for main in processes[:1]:
                    main.terminate()
                    main.wait(_STOP_SECONDS)
        finally:  # also after an interrupt
            for process in processes:
                with suppress(psutil.Error):
                    process.kill()
            self._process = None

    def run(self, plan: LoadPlan, on_reply: Callable[[], None]) -> list[TimedReply]:
        try:
            replies = self._upset(plan, on_reply) if plan.upset else self._weigh(plan, on_reply)
        except (StartupError, RequestError, psutil.Error) as error:
            return [TimedReply(0, error=str(error))]
        if any(reply.finished - reply.sent >= self._timeout_s for reply in replies):
            self.stop()  # or each of its later runs would wait as long
        return replies

    def _weigh(self, plan: LoadPlan, on_reply: Callable[[], None]) -> list[TimedReply]:
        before = self._frontend_seconds()
        replies = self._http.run(plan, on_reply)
        if tokens := sum(reply.output_tokens for reply in replies):
            replies[0].figures["frontend_us"] = (self._frontend_seconds() - before) / tokens * 1e6
        replies[0].figures["memory_gb"] = self._memory() / 1e9
        return replies

    def _upset(self, plan: LoadPlan, on_reply: Callable[[], None]) -> list[TimedReply]:
        if plan.upset in ("restart", "reopen"):
            self.stop()
            started = time.perf_counter()
            self.start()
            (reply,) = self._http.run(plan, on_reply)
            reply.sent = started if plan.upset == "restart" else reply.sent
            return [reply]
        harmed: set[int] = set()

        def harm() -> None:
            busy = {worker["pid"] for worker in self._workers() if worker["running"]}
            for process in self._processes():
                if process.pid in busy:
                    process.kill() if plan.upset == "kill" else process.suspend()
                    harmed.add(process.pid)

        self._http.midway = harm
        replies = self._http.run(plan, on_reply)
        self._http.midway = lambda: None
        if not harmed:
            raise StartupError("none of its workers was seen to run the stream")
        self._wait(
            lambda: all(w["state"] == "ready" and w["pid"] not in harmed for w in self._workers())
        )
        return replies

    def _processes(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            if self._process:
                return [self._process, *self._process.children(recursive=True)]
        return []

    def _frontend_seconds(self) -> float:
        """The CPU time of the processes that listen on its port."""
        seconds = 0.0
        for process in self._processes():
            with suppress(psutil.Error):
                if any(each.laddr[1] == self._port for each in process.net_connections("tcp")):
                    seconds += sum(process.cpu_times()[:2])
        return seconds

    def _memory(self) -> int:
        """PSS, but a mapped file counts whole and once, because the other server may share it."""
        sizes = Counter[str]()
        for process in self._processes():
            with suppress(psutil.Error):
                for part in process.memory_maps():
                    so_far, is_file = sizes[part.path], part.path.startswith("/")
                    sizes[part.path] = max(so_far, part.rss) if is_file else so_far + part.pss
        return sizes.total()

    def _private_memory(self) -> int:
        """Quick enough to be read during a run."""
        total = 0
        for process in self._processes():
            with suppress(psutil.Error):
                total += (held := process.memory_info()).rss - held.shared
        return total

    def _wait(self, is_ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + self._timeout_s
        while self._process and self._process.poll() is None:
            with suppress(RequestError):
                if is_ready():
                    return
            if time.monotonic() > deadline:
                raise StartupError(f"it was not ready after {self._timeout_s:g} s")
            time.sleep(_POLL_SECONDS)
        raise StartupError("its process ended")

    def _workers(self) -> list[dict[str, Any]]:
        return self._get("/workers").checked()["workers"]

    def _get(self, path: str) -> HttpReply:
        async def get() -> HttpReply:
            async with Connection(self._url, None) as connection:
                return await connection.call(path)

        return uvloop.run(get())
