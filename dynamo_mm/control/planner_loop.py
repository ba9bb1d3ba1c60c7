"""Measures a running deployment for the planner, and passes on what it decides."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from statistics import fmean

from dynamo_mm.control.planner import RoleLoad, RolePlan, WindowLoad, plan
from dynamo_mm.control.ray.restarter import PROBE_SECONDS
from dynamo_mm.control.workers import WorkerPool
from dynamo_mm.protocol.status import WorkerStats

logger = logging.getLogger(__name__)


class PlannerLoop:
    def __init__(self, pool: WorkerPool, aim: Callable[[str, int], None]) -> None:
        """`aim` sets a role's size, without waiting for workers to start or drain."""
        self._pool = pool
        self._aim = aim
        self._totals: dict[str, Mapping[str, float]] = {}  # as last read, by actor

    async def run(self) -> None:
        config = self._pool.config
        plans = {role: RolePlan(settings.count) for role, settings in config.roles.items()}
        while True:
            window = await self._measure()
            # A new worker that could not start has been dropped.
            sizes = Counter(each.role for each in self._pool.workers if not each.retiring)
            plans = {role: replace(each, size=sizes[role]) for role, each in plans.items()}
            plans = plan(config, plans, window)
            for role, decided in plans.items():
                if decided.size != sizes[role]:
                    logger.info(
                        "Planner: %s from %d to %d (%s: first token %.0f ms, token gap %.0f ms)",
                        *(role, sizes[role], decided.size, config.name),
                        *(window.first_token * 1000, window.token_gap * 1000),
                    )
                    self._aim(role, decided.size)

    async def _measure(self) -> WindowLoad:
        config, started = self._pool.config, time.monotonic()
        samples = [self._gauges()]
        count = max(1, round(config.planner_interval / PROBE_SECONDS))
        for _ in range(count):
            await asyncio.sleep(config.planner_interval / count)
            samples.append(self._gauges())
        seconds, added = time.monotonic() - started, await self._increases()
        firsts = max(added["first_tokens"], 1)
        roles = {}
        for role in config.roles:
            ready, jobs, waiting = zip(*(sample[role] for sample in samples), strict=True)
            roles[role] = RoleLoad(
                ready=min(ready),
                work=added[role] / seconds,
                jobs=fmean(jobs),
                waiting=fmean(waiting),
                first_jobs=jobs[0],
                last_jobs=jobs[-1],
                served=int(added["encode" if role == "encode" else "first_tokens"]),
            )
        return WindowLoad(
            seconds,
            roles,
            first_token=added["first_token"] / firsts,
            encoding=added["encode_stage"] / firsts,
            computing=added["other_stages"] / firsts,
            token_gap=added["token_gap"] / max(added["token_gaps"], 1),
        )

    def _gauges(self) -> dict[str, tuple[int, int, int]]:
        """By role: ready workers, their jobs, and the jobs that wait."""
        ready: dict[str, list[WorkerStats]] = {role: [] for role in self._pool.config.roles}
        for worker in self._pool.workers:
            if worker.state == "ready":
                ready[worker.role].append(worker.stats)
        return {
            role: (
                len(stats),
                sum(each.running + each.waiting for each in stats),
                sum(each.waiting for each in stats),
            )
            for role, stats in ready.items()
        }

    async def _increases(self) -> Mapping[str, float]:
        """Since the last call: the frontends' latency totals, and the work of each role."""
        frontends, model = self._pool.frontends(), self._pool.config.name
        latencies = await asyncio.gather(*(each.ask("latency_totals", model) for each in frontends))
        totals = {
            name: figures or self._totals.get(name, {})
            for frontend, figures in zip(frontends, latencies, strict=True)
            for name in frontend.actor_names
        }
        for worker in self._pool.workers:
            if worker.state in ("ready", "draining"):
                stats = worker.stats
                work = stats.tiles_encoded + stats.prompt_tokens_computed + stats.generated_tokens
                totals[worker.restarter.actor_names[0]] = {worker.role: work}
        added: Counter[str] = Counter()
        for actor, figures in totals.items():
            added += Counter(figures) - Counter(self._totals.get(actor, {}))
        self._totals = totals
        return added
