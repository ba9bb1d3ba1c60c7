"""Decides how many workers each role should have. It has no clock and does no I/O.

A role grows only when a target is missed through its queues. What one of its workers got done at
that time is remembered as its capacity, and the role never shrinks to a size that would need as
much from each again. So there is nothing to profile, and no size that it would have to undo.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from dynamo_mm.config.deployment import DeploymentConfig

CALM_WINDOWS = 8
_UTILIZATION = 0.8
_LARGEST_STEP = 2.0
_SMALLEST_SAVING = 0.1
# A backlog that will be gone after this many windows needs no more workers.
_RECOVERY_WINDOWS = 4
# With fewer jobs per worker a role is mostly idle, whatever its capacity was for other requests.
_IDLE_JOBS = 0.5


@dataclass(frozen=True)
class RoleLoad:
    """All workers of one role, over one window. An encoder's jobs are tiles."""

    ready: int  # the fewest at any time
    work: float  # tiles and tokens per second
    jobs: float  # running and waiting, on average
    waiting: float  # on average
    first_jobs: int
    last_jobs: int
    served: int  # jobs that got their tile or first token


@dataclass(frozen=True)
class Window:
    """Times are means, in seconds, over the tokens of the window."""

    seconds: float
    roles: Mapping[str, RoleLoad]
    first_token: float
    encoding: float  # the part of `first_token` that was a wait for embeddings
    computing: float  # its other parts on workers: queue, prefill and transfer
    token_gap: float


@dataclass(frozen=True)
class RolePlan:
    size: int
    capacity: float = 0.0  # `work` per worker
    enough: tuple[int, ...] = ()  # the size that each of the last calm windows needed


def plan(
    config: DeploymentConfig, plans: Mapping[str, RolePlan], window: Window
) -> dict[str, RolePlan]:
    """The next plans. A role stays between the size that it started with and `max_workers`."""
    late = _late_roles(window, config.planner_first_token_ms / 1000)
    gap_ratio = window.token_gap / (config.planner_token_gap_ms / 1000)
    result = {}
    for role, current in plans.items():
        load, bounds = window.roles[role], config.roles[role]
        overshoot = gap_ratio if role in ("decode", "aggregated") else 0.0
        # More workers cannot help a job that has a worker to itself.
        crowded = load.jobs > load.ready > 0
        if crowded and (role in late or overshoot > 1):
            result[role] = _after_miss(current, load, overshoot, bounds.largest_count)
        else:
            result[role] = _after_calm(current, load, bounds.count)
    return result


def _late_roles(window: Window, target: float) -> set[str]:
    """The roles that make first tokens miss their target."""
    # By Little's law. Unlike measured times, it counts requests that are still waiting.
    queued = {
        role: load.waiting * window.seconds / max(load.served, 1)
        for role, load in window.roles.items()
    }
    delays = dict(queued)
    rest = window.computing - queued.get("decode", 0.0)
    if "encode" in delays:
        delays["encode"] = window.encoding
    else:
        rest += window.encoding
    prompts = "prefill" if "prefill" in delays else "aggregated"
    delays[prompts] = max(delays[prompts], rest)
    # No worker speeds up a download. Where those eat the target, workers get half of it.
    fetching = window.first_token - window.encoding - window.computing
    if sum(delays.values()) <= max(target - fetching, target / 2):
        return set()
    encoders = window.roles.get("encode")
    if encoders and delays["encode"] > target and encoders.jobs > encoders.ready:
        delays[prompts] = 0.0  # its queue may be no more than the encoders' backlog
    return {role for role, delay in delays.items() if delay > max(delays.values()) / 3}


def _after_miss(current: RolePlan, load: RoleLoad, gap_ratio: float, largest: int) -> RolePlan:
    if load.ready < current.size:  # first see what the new workers achieve
        return replace(current, enough=())
    # Batches that are too large for the gap target get more done than one can count on.
    capacity = load.work / load.ready / min(max(gap_ratio, 1.0), 1 / _UTILIZATION)
    change = load.last_jobs - load.first_jobs
    if load.last_jobs + _RECOVERY_WINDOWS * change < 0:
        return RolePlan(current.size, current.capacity or capacity)
    arrived_per_served = 1 + max(change, 0) / max(load.served, 1)
    factor = min(arrived_per_served / _UTILIZATION, _LARGEST_STEP)
    return RolePlan(min(math.ceil(current.size * factor), largest), capacity)


def _after_calm(current: RolePlan, load: RoleLoad, smallest: int) -> RolePlan:
    capacity = max(current.capacity, load.work / max(load.ready, 1))
    needed = load.jobs / _IDLE_JOBS
    if capacity:
        needed = min(needed, load.work / capacity / _UTILIZATION)
    enough = (*current.enough, math.ceil(needed))[-CALM_WINDOWS:]
    size = max(*enough, smallest, math.ceil(current.size / _LARGEST_STEP))
    if len(enough) < CALM_WINDOWS or size > current.size * (1 - _SMALLEST_SAVING):
        return RolePlan(current.size, capacity, enough)
    return RolePlan(size, capacity)
