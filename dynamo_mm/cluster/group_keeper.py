"""Keeps a worker of several ranks. They share a placement group, and live and die with it."""

import asyncio
import logging
from dataclasses import replace
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from dynamo_mm.cluster.worker_keeper import WorkerKeeper
from dynamo_mm.hosting import Placement
from dynamo_mm.protocol.status import Endpoint
from dynamo_mm.workers.rank_actors import FollowerActor, LeaderActor

logger = logging.getLogger(__name__)

# Ray refuses an empty bundle, and a private cluster has no CPUs to hand out.
_TOKEN_BUNDLE = {"memory": 1.0}


class GroupKeeper(WorkerKeeper):
    _group: Any = None
    _other_placements: tuple[Placement, ...] = ()

    @property
    def placements(self) -> list[Placement | None]:
        others = self._other_placements or [None] * (self._config.ranks - 1)
        return [self.placement, *others]

    def _actor_class(self) -> tuple[type, dict[str, Any]]:
        config = self._config
        on_gpus = config.devices is None and self._gpus_wanted() > 0
        self._gpus = float(on_gpus)
        bundle = {"GPU": 1.0} if on_gpus else _TOKEN_BUNDLE
        cpus = {"CPU": self._cpus_wanted()} if self._cpus_wanted() else {}
        self._group = ray.util.placement_group(
            [bundle | cpus] * config.ranks,
            # Listed devices are those of one host.
            strategy="STRICT_PACK" if config.devices else "PACK",
            bundle_label_selector=[dict(config.labels)] * config.ranks if config.labels else None,
        )
        return LeaderActor, self._in_bundle(0)

    def _describe_wants(self, options: dict[str, Any]) -> str:
        config = self._config
        return f"{config.ranks} times {self._gpus:g} GPUs, with the labels {dict(config.labels)}"

    async def _start_engine(self) -> tuple[Endpoint, int]:
        names = [f"{self.actor_name}.{rank}" for rank in range(1, self._config.ranks)]
        followers = [
            ray.remote(FollowerActor)
            .options(name=name, num_cpus=0, **self._in_bundle(rank))
            .remote(f"{self.name}.{rank}", logger.getEffectiveLevel())
            for rank, name in enumerate(names, 1)
        ]
        placing = (follower.locate.remote() for follower in followers)
        self._other_placements = tuple(await asyncio.gather(*placing))
        leading, *following = [
            replace(await self._spec(rank), actor_name=name, rank=rank, group=self.actor_name)
            for rank, name in enumerate([self.actor_name, *names])
        ]
        started, *_ = await asyncio.gather(
            self.actor.start.remote(leading),
            *(each.follow.remote(spec) for each, spec in zip(followers, following, strict=True)),
        )
        await self.actor.watch.remote(followers)
        return started

    def _release(self) -> None:
        """Ray ends every actor of a group that is removed."""
        if self._group is not None:
            ray.util.remove_placement_group(self._group)
        self._group, self._other_placements = None, ()

    def _in_bundle(self, rank: int) -> dict[str, Any]:
        strategy = PlacementGroupSchedulingStrategy(self._group, rank)
        return {"num_gpus": self._gpus, "scheduling_strategy": strategy}
