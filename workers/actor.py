"""The Ray actor around a worker. The supervisor imports it too, so torch is imported late."""

from __future__ import annotations

import asyncio
import gc
import ipaddress
import logging
import os
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import ray

from dynamo_mm.config.threads import shorten_spinning
from dynamo_mm.errors import StartupError
from dynamo_mm.hosting import (
    BaseActor,
    importing,
    return_freed_memory,
    session_folder,
    usable_cores,
)
from dynamo_mm.models.voices import is_voice, open_voice
from dynamo_mm.protocol.status import WorkerAddress, WorkerStats
from dynamo_mm.workers.network import choose_nccl_interface, network_in_use
from dynamo_mm.workers.spec import WorkerSpec, parts_for

if TYPE_CHECKING:
    import torch

    from dynamo_mm.engine.interface import Engine
    from dynamo_mm.engine.loading import Loaded, Needs
    from dynamo_mm.models.registry import Model
    from dynamo_mm.transfer.interface import Transport
    from dynamo_mm.workers.cores import CoreShare

logger = logging.getLogger(__name__)


class WorkerActor(BaseActor):
    async def start(self, spec: WorkerSpec) -> tuple[WorkerAddress, int]:
        """Load the engine. Returns how to reach it, and the most threads that it will use."""
        self._cores = self._prepare(spec)

        from dynamo_mm.workers.server import WorkerServer

        self._server = WorkerServer(self._load, self._cores)
        endpoint = await self._server.start(ray.util.get_node_ip_address())
        self.announce_readiness(lambda: not self._server.broken.is_set())
        return_freed_memory()
        # A full collection would otherwise walk all that was imported, in the middle of a stream.
        gc.freeze()
        if endpoint.engine.transport:
            endpoint = replace(endpoint, network=network_in_use(endpoint.engine.transport))
            if endpoint.network == "tcp" and endpoint.engine.on_gpu and not self._is_alone:
                logger.warning("No RDMA device is in use, so KV goes between hosts over TCP")
        return endpoint, self._threads

    async def probe(self) -> tuple[WorkerStats, int]:
        """Its figures, and how many routers are connected."""
        if self._server.broken.is_set():
            raise StartupError("its engine has stopped")
        return self._server.stats, self._server.routers

    async def finish_writing(self, seconds: float) -> None:
        """Give the disk the pages that still wait, before the worker is stopped."""
        deadline = time.monotonic() + seconds
        while self._server.stats.pages_unwritten and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.02)

    async def offered(self, token: str) -> list[Any]:
        return self._object_store.offered(token)

    def _prepare(self, spec: WorkerSpec) -> CoreShare | None:
        """Call this before torch is imported or, in a forked process, used."""
        self._spec = spec
        self._is_alone = ipaddress.ip_address(address := ray.util.get_node_ip_address()).is_loopback
        choose_nccl_interface(address)
        if self._is_alone:
            # UCX has no authentication, and would otherwise listen on every interface.
            os.environ["UCX_NET_DEVICES"] = "lo"
        if spec.devices is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = spec.devices
        self._threads = spec.threads or usable_cores()
        os.environ["OMP_NUM_THREADS"] = str(self._threads)
        shorten_spinning(os.environ)

        with importing():
            from dynamo_mm.workers.cores import CoreShare

        return None if spec.threads else CoreShare(session_folder() / "cores", self._threads)

    def _load(self) -> Engine:
        if is_voice(self._spec.model):
            from dynamo_mm.engine.voice import VoiceEngine

            return VoiceEngine(open_voice(self._spec.model, self._spec.revision), self._threads)

        from dynamo_mm.engine.loading import load
        from dynamo_mm.engine.torch_engine import TorchEngine
        from dynamo_mm.transfer.sharded import ShardedTransport

        model, needs, device = self._open()
        loaded = load(model, self._spec.engine, needs, device)
        # Its peers may have several ranks.
        connect = partial(ShardedTransport, self._connect)
        return TorchEngine(loaded, connect, **self._sharing(loaded))

    def _open(self) -> tuple[Model, Needs, torch.device]:
        import torch

        from dynamo_mm.engine.loading import Needs
        from dynamo_mm.engine.tiers.opening import stamp
        from dynamo_mm.models.download import fetch_model
        from dynamo_mm.models.registry import open_model
        from dynamo_mm.workers.device import choose_device

        spec = self._spec
        torch.set_num_threads(self._threads)
        device = choose_device(spec.gpu_share)
        model = open_model(fetch_model(spec.model, spec.revision, spec.mmproj), task=spec.task)
        self._stamps = stamp(model)
        decoder, tower = parts_for(spec.role, spec.roles)
        if not decoder and not model.modalities:
            raise StartupError("this model takes only text, so it has no use for encode workers")
        samples = spec.role != "prefill" and not spec.rank
        tower &= not spec.text_only
        return model, Needs(decoder, tower, samples, spec.host_bytes, spec.gpu_share), device

    def _sharing(self, loaded: Loaded) -> dict[str, Any]:
        from dynamo_mm.engine.tiers.opening import open_stores

        shares = self._spec.has_neighbours and not (loaded.on_gpu or self._spec.threads)
        tiers = {"stores": open_stores(loaded, self._stamps), "lends_by": self._transport_name()}
        return {"shares_cores": shares, "cores": self._cores, **tiers}

    def _transport_name(self) -> str:
        from dynamo_mm.transfer.interface import nixl_package

        wants_nixl = self._spec.engine.transfer_backend != "RAY"
        return "nixl" if wants_nixl and find_spec(nixl_package()) else "ray"

    def _connect(self, regions: Mapping[str, torch.Tensor]) -> Transport:
        from dynamo_mm.transfer.interface import LateTransport

        is_needed = self._spec.roles != ("aggregated",)
        start = partial(self._start_transport, regions)
        return start() if is_needed else LateTransport(start)

    def _start_transport(self, regions: Mapping[str, torch.Tensor]) -> Transport:
        from dynamo_mm.transfer.interface import nixl_package
        from dynamo_mm.transfer.object_store import ObjectStoreTransport

        if self._transport_name() == "nixl":
            from dynamo_mm.transfer.nixl import NixlTransport

            return NixlTransport(regions)
        backend, package = self._spec.engine.transfer_backend, nixl_package()
        if backend == "NIXL":
            raise StartupError(f"cache_transceiver_config.backend needs: pip install {package}")
        if backend != "RAY":
            logger.warning("Without %s, transfers go through Ray's object store, slower", package)
        self._object_store = ObjectStoreTransport(regions, self._spec.actor_name)
        return self._object_store
