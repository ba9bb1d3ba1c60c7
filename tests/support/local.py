"""A whole deployment in this process: real engines, router, frontend and NIXL, but no Ray."""

import asyncio
import dataclasses
import os
import threading
from collections import Counter, defaultdict
from contextlib import contextmanager

import openai
import torch
import uvloop

from dynamo_mm.config.engine import EngineConfig
from dynamo_mm.config.frontend import FrontendConfig
from dynamo_mm.config.router import RouterConfig
from dynamo_mm.engine.loading import Needs, load
from dynamo_mm.engine.tiers.opening import open_stores, stamp
from dynamo_mm.engine.torch_engine import TorchEngine
from dynamo_mm.models.registry import open_model
from dynamo_mm.protocol.status import Member, WorkerStatus
from dynamo_mm.router.router import Router
from dynamo_mm.transfer.interface import LateTransport, NoTransport
from dynamo_mm.workers.server import WorkerServer
from dynamo_mm.workers.spec import parts_for
from tests.support.frontend import lone_frontend
from tests.support.waiting import wait_until

TOPOLOGIES = {
    "aggregated": {"aggregated": 1},
    "split": {"prefill": 1, "decode": 1},
    "epd": {"encode": 1, "prefill": 1, "decode": 1},
}
HELD = ("running", "waiting", "leases", "kv_blocks_used", "embedding_pages_used")
_ENGINE = {"dtype": "float32", "kv_max_tokens": 16384, "embedding_cache_gb": 1 / 32}


def nixl_transport(regions):
    os.environ["UCX_NET_DEVICES"] = "lo"
    from dynamo_mm.transfer.nixl import NixlTransport

    return NixlTransport(regions)


def tiers_of(loaded):
    """As a worker on Ray has them."""
    return {"stores": open_stores(loaded, stamp(loaded.model)), "lends_by": "nixl"}


def late_nixl(regions):
    return LateTransport(lambda: nixl_transport(regions))


def with_tiers(deployment, role):
    """A `load_engine` whose workers use the disk and each other's caches."""
    needs = Needs(*parts_for(role, deployment.counts))
    loaded = load(deployment.model, deployment.engine, needs, torch.device("cpu"))
    connect = late_nixl if role == "aggregated" else nixl_transport
    return TorchEngine(loaded, connect, **tiers_of(loaded))


class LocalWorker:
    def __init__(self, deployment, worker_id, role):
        self.id = worker_id
        self.role = role
        self.state = "ready"
        self._deployment = deployment
        self.server = WorkerServer(self._load)
        self.endpoint = deployment.call(self.server.start("127.0.0.1"))

    def kill(self):
        """Its connections break at once, as a dead process's would."""
        if self.state != "dead":
            self.state = "dead"
            self._deployment.call(self.server.close())

    def _load(self):
        deployment = self._deployment
        # Engines here share the test's two cores.
        torch.set_num_threads(deployment.threads)
        if deployment.load_engine:
            self.engine = deployment.load_engine(deployment, self.role)
            return self.engine
        needs = Needs(*parts_for(self.role, deployment.counts))
        loaded = load(deployment.model, deployment.engine, needs, torch.device("cpu"))
        alone = list(deployment.counts) == ["aggregated"]
        self.engine = TorchEngine(loaded, (lambda _: NoTransport()) if alone else nixl_transport)
        return self.engine


class LocalDeployment:
    load_engine = None

    def __init__(self, model_dir, counts, engine, threads):
        self.model = open_model(model_dir)
        self.counts = counts
        self.engine = engine
        self.threads = threads
        self.workers = {}
        self.loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()

    def call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(120)

    def add_worker(self, role):
        worker_id = f"{role}-{sum(worker.role == role for worker in self.workers.values())}"
        worker = self.workers[worker_id] = LocalWorker(self, worker_id, role)
        self.announce()
        wait_until(lambda: self._status(worker_id).state == "ready")
        return worker

    def announce(self):
        """Tell the router the workers' states, as the supervisor would."""
        members = [
            Member(WorkerStatus(w.id, w.role, w.state), w.endpoint if w.state != "dead" else None)
            for w in self.workers.values()
        ]
        self.call(_do(self.router.set_members, members))

    def stats(self):
        """By role, the sums of the workers' gauges and counters."""
        totals = defaultdict(Counter)
        for worker in self.workers.values():
            totals[worker.role].update(dataclasses.asdict(worker.server.stats))
        return totals

    def wait_drained(self):
        live = [worker.server for worker in self.workers.values() if worker.state != "dead"]
        wait_until(lambda: not any(getattr(s.stats, name) for s in live for name in HELD))

    def wait_written(self):
        self.wait_drained()
        live = [worker.server for worker in self.workers.values() if worker.state != "dead"]
        wait_until(lambda: not any(server.stats.pages_unwritten for server in live))

    def _status(self, worker_id):
        return next(row for row in self.call(_do(self.router.workers)) if row.id == worker_id)

    def _stop(self):
        self.call(self.router.close())
        for worker in self.workers.values():
            worker.kill()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()


async def _do(function, *arguments):
    return function(*arguments)


@contextmanager
def local_deployment(
    model_dir,
    topology="aggregated",
    *,
    engine=None,
    frontend=None,
    router=None,
    threads=1,
    load_engine=None,
):
    """`topology` is a name in TOPOLOGIES, or counts by role. The others are their configs' fields.

    Unless told otherwise it runs in float32, serves the name "test" and splits every request.
    It has `.url` and an OpenAI `.client`. On leaving, it checks that nothing is still held.
    `load_engine(deployment, role)` gives the workers another engine.
    """
    counts = TOPOLOGIES[topology] if isinstance(topology, str) else topology
    deployment = LocalDeployment(
        model_dir, counts, EngineConfig(**_ENGINE | (engine or {})), threads
    )
    deployment.load_engine = load_engine
    routing = RouterConfig(**{"disaggregation_strategy": "prefill_first"} | (router or {}))
    deployment.router = deployment.call(_do(Router, routing))
    try:
        for role, count in counts.items():
            for _ in range(count):
                deployment.add_worker(role)
        config = FrontendConfig(**{"served_model_name": "test", "port": 0} | (frontend or {}))
        server = deployment.frontend = deployment.call(
            _do(lone_frontend, config, deployment.model, deployment.router)
        )
        deployment.url = f"http://127.0.0.1:{deployment.call(server.start())}"
        try:
            with openai.OpenAI(
                base_url=f"{deployment.url}/v1", api_key=config.api_key or "none", max_retries=0
            ) as deployment.client:
                yield deployment
            deployment.wait_drained()
        finally:
            deployment.call(server.drain(0))
    finally:
        deployment._stop()
