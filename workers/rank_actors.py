"""The Ray actors of a worker that has several ranks. As in actor.py, torch is imported late."""

from __future__ import annotations

import asyncio
import logging
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import ray

from dynamo_mm.errors import StartupError
from dynamo_mm.hosting import return_freed_memory
from dynamo_mm.protocol.status import WorkerStats
from dynamo_mm.workers.actor import WorkerActor
from dynamo_mm.workers.spec import WorkerSpec

if TYPE_CHECKING:
    from dynamo_mm.engine.interface import Engine
    from dynamo_mm.engine.loading import Loaded
    from dynamo_mm.engine.parallel.collectives import Collectives
    from dynamo_mm.workers.cores import CoreShare

logger = logging.getLogger(__name__)

# A rank counts as busy across the gaps between steps, or rank 0 would take its cores.
_BUSY_AFTER_ORDER_SECONDS = 0.1


class _RankActor(WorkerActor):
    def _load_shard(self) -> tuple[Loaded, Collectives]:
        from dynamo_mm.engine.loading import load
        from dynamo_mm.engine.parallel.collectives import Collectives
        from dynamo_mm.workers.rendezvous import RayStore

        spec = self._spec
        model, needs, device = self._open()
        address = ray.util.get_node_ip_address()
        size = spec.engine.tensor_parallel_size
        ranks = Collectives(RayStore(spec.group), spec.rank, size, device, address)
        config, needs = spec.engine, replace(needs, agree=ranks.least)
        if spec.rank:
            config, needs = replace(config, embedding_cache_gb=0), replace(needs, tower=False)
        return load(model.shard(ranks), config, needs, device), ranks


class LeaderActor(_RankActor):
    _followers: Sequence[Any] = ()

    async def watch(self, followers: Sequence[Any]) -> None:
        self._followers = followers

    async def probe(self) -> tuple[WorkerStats, int]:
        """It fails, or is silent, if any rank's is."""
        for rank, follower in enumerate(self._followers, 1):
            try:
                await follower.alive.remote()
            except ray.exceptions.RayError:
                raise StartupError(f"its rank {rank} has ended") from None
        return await super().probe()

    def _load(self) -> Engine:
        from dynamo_mm.engine.parallel.leader import LeaderEngine

        loaded, ranks = self._load_shard()
        return LeaderEngine(loaded, ranks, self._connect, **self._sharing(loaded))


class FollowerActor(_RankActor):
    async def follow(self, spec: WorkerSpec) -> None:
        """Load the shard, and return once rank 0 has been reached."""
        ready: Future[None] = Future()
        cores = self._prepare(spec)
        self._thread = threading.Thread(target=self._work, args=(cores, ready), daemon=True)
        self._thread.start()
        await asyncio.wrap_future(ready)
        self.announce_readiness(self._thread.is_alive)
        return_freed_memory()

    async def alive(self) -> None:
        if not self._thread.is_alive():
            raise StartupError("its engine has stopped")

    def _work(self, cores: CoreShare | None, ready: Future[None]) -> None:
        from dynamo_mm.engine.parallel.follower import Follower

        try:
            follower = Follower(*self._load_shard(), self._connect)
        except Exception as error:
            ready.set_exception(error)
            return
        ready.set_result(None)
        try:
            while True:
                if cores and not follower.wait(_BUSY_AFTER_ORDER_SECONDS):
                    cores.release()
                follower.wait(None)
                if cores:
                    cores.claim()
                follower.obey()
        except (EOFError, ConnectionError):
            pass
        except Exception:
            logger.exception("The rank has crashed")
        finally:
            follower.close()
