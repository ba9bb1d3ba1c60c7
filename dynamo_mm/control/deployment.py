"""A running deployment, for code that is not asynchronous. It has a thread of its own."""

from __future__ import annotations

import asyncio
import hashlib
import os
import socket
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Self

from platformdirs import user_state_path

from dynamo_mm.config.api_keys import read_api_keys
from dynamo_mm.config.deployment import DeploymentConfig
from dynamo_mm.config.trtllm import TrtllmConfig
from dynamo_mm.control.pinning import is_trtllm, with_models_pinned
from dynamo_mm.control.ray import network, runtime
from dynamo_mm.control.ray.worker_python import check_worker_python
from dynamo_mm.state.store import Store

if TYPE_CHECKING:
    from dynamo_mm.control.server_file import ServerFiles
    from dynamo_mm.control.supervisor import Supervisor

_TICK_SECONDS = 0.1


class Deployment:
    """Entering waits until it can serve, or raises `StartupError`. Leaving drains it."""

    def __init__(
        self,
        config: DeploymentConfig,
        *,
        on_demand: bool = False,
        starts_empty: bool = False,
        is_lasting: bool = False,
    ) -> None:
        """`on_demand` adds this machine's models. `starts_empty` leaves out those of `config`.

        One that `is_lasting` on a fixed port keeps its state even without --state-dir.
        """
        self._config = self._command = config
        self._state_dir = config.state_dir or (usual_state_dir(config) if is_lasting else None)
        self._on_demand, self._starts_empty, self._is_lasting = on_demand, starts_empty, is_lasting
        self._started: Future[Supervisor] = Future()
        self._draining = threading.Event()
        self._stopping = threading.Event()
        self._ended = threading.Event()

    @property
    def url(self) -> str:
        return self._started.result().frontends[0].url

    @property
    def modalities(self) -> set[str]:
        """The kinds of media that its first model's workers encode."""
        endpoints = [worker.endpoint for worker in list(self._started.result().models[0].workers)]
        return {kind for endpoint in endpoints if endpoint for kind in endpoint.engine.modalities}

    @property
    def model_names(self) -> list[str]:
        return [model.config.name for model in list(self._started.result().models)]

    @property
    def task(self) -> str:
        return self._started.result().models[0].task

    def __enter__(self) -> Self:
        config = self._config
        # The frontend would find the same fault, but only after downloads and loading.
        if config.ray_address is None:
            network.check_port(config.frontend.host, config.frontend.port, "--host")
            config.frontend.tls_context()
            if config.frontend.api_keys:
                read_api_keys(config.frontend.api_keys)
            for model in config.models:
                engine = next(iter(model.roles.values())).engine
                if isinstance(engine, TrtllmConfig):
                    check_worker_python(engine.runtime_env)
            self._config = config if self._starts_empty else with_models_pinned(config)
        threading.Thread(target=self._run, name="supervisor", daemon=True).start()
        try:
            self._started.result()
        except BaseException:
            self._stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        """An interrupt during the drain ends it at once."""
        self._draining.set()
        try:
            self._ended.wait()
        finally:
            self._stop()

    def scale(self, counts: Mapping[str, int]) -> None:
        """Raises `RequestError`."""
        resizing = self._started.result().resize(counts)
        asyncio.run_coroutine_threadsafe(resizing, self._loop).result()

    def follow(self, files: ServerFiles, config: DeploymentConfig) -> None:
        """`config` is what they said at the start."""
        self._loop.call_soon_threadsafe(self._started.result().follow, files, config)

    def _stop(self) -> None:
        self._stopping.set()
        self._ended.wait()

    def _run(self) -> None:
        try:
            # TensorRT-LLM brings its own torch, and may need a runtime environment.
            quickly = not any(map(is_trtllm, self._config.models))
            with ExitStack() as stack:
                store = stack.enter_context(Store(self._state_dir, self._config.frontend))
                address, identity = self._config.ray_address, self._identity(store)
                stack.enter_context(runtime.connected(address, quickly=quickly, identity=identity))
                # Only now, so that a wrong address or token is named before any download.
                if self._config.ray_address is not None:
                    self._config = with_models_pinned(self._config)
                asyncio.run(self._supervise(store))
        except BaseException as error:
            if self._started.done():
                raise
            self._started.set_exception(error)
        finally:
            self._ended.set()

    def _identity(self, store: Store) -> str:
        """By which the next `serve` finds its actors. A copy of its folder has another."""
        if not (self._is_lasting and store.folder):
            return ""
        if self._config.state_dir:
            place = store.folder.resolve() / store.run_now(lambda db: db.note("identity"))
        else:  # whatever its keys, so that a start with new ones ends frontends that lack them
            place = store.folder.parent / f"{socket.gethostname()}:{self._config.frontend.port}"
        return hashlib.sha256(os.fsencode(place)).hexdigest()[:32]

    async def _supervise(self, store: Store) -> None:
        from dynamo_mm.control.supervisor import Supervisor

        async def live() -> None:
            await supervisor.start(() if self._starts_empty else self._config.models)
            self._started.set_result(supervisor)
            await _until(self._draining)
            await supervisor.drain()

        self._loop = asyncio.get_running_loop()
        supervisor = Supervisor(self._config, self._command, store, self._on_demand)
        living, stopped = asyncio.create_task(live()), asyncio.create_task(_until(self._stopping))
        await asyncio.wait([living, stopped], return_when=asyncio.FIRST_COMPLETED)
        ended = not living.cancel()
        await supervisor.stop()
        if ended:
            living.result()


def usual_state_dir(config: DeploymentConfig) -> Path | None:
    """What was stored behind keys must not be open to a later server that has weaker ones."""
    frontend = config.frontend
    guard = "-keys" if frontend.api_keys else "-key" if frontend.api_key else ""
    return user_state_path("dynamo-mm") / f"port-{frontend.port}{guard}" if frontend.port else None


async def _until(event: threading.Event) -> None:
    while not event.is_set():  # noqa: ASYNC110
        await asyncio.sleep(_TICK_SECONDS)
