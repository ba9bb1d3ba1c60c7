"""Decides how many workers each role should have. It has no clock and does no I/O.

A role grows only when a target is missed through its queues. What one of its workers got done at
that time is remembered as its capacity, and the role never shrinks to a size that would need as
much from each again, so there is nothing to profile. Where chance still makes it undo a shrink,
it waits longer before the next.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from dynamo_mm.config.deployment import DeploymentConfig

_CALM_WINDOWS = (8, 128)
_UTILIZATION = 0.8
_LARGEST_GROWTH = 4.0
_SMALLEST_SAVING = 0.1
# A backlog that will be gone after this many windows needs no more workers.
_RECOVERY_WINDOWS = 8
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
class WindowLoad:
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
    patience: int = _CALM_WINDOWS[0]  # the calm windows before a shrink
    shrank: bool = False  # at its last change


def plan(
    config: DeploymentConfig, plans: Mapping[str, RolePlan], window: WindowLoad
) -> dict[str, RolePlan]:
    """The next plans. A role stays between the size that it started with and `max_workers`."""
    streams = "decode" if "decode" in plans else "aggregated"
    gap_ratio = window.token_gap / (config.planner_token_gap_ms / 1000)
    late = _late_roles(window, config.planner_first_token_ms / 1000)
    late |= {streams} if gap_ratio > 1 else set()
    # More workers cannot help a job that has a worker to itself.
    late = {role for role in late if window.roles[role].jobs > window.roles[role].ready > 0}
    result = {}
    for role, current in plans.items():
        load, bounds = window.roles[role], config.roles[role]
        if role in late:
            # Requests wait for the encoders on the workers that compute their prompts.
            queue = window.roles[_prompts_role(window)] if role == "encode" else load
            overshoot = gap_ratio if role == streams else 0.0
            result[role] = _after_miss(current, load, queue, overshoot, bounds.largest_count)
        elif late:  # it may be idle only because another role holds its work back
            result[role] = replace(current, enough=())
        else:
            result[role] = _after_calm(current, load, bounds.count, streams=role == streams)
    return result


def _prompts_role(window: WindowLoad) -> str:
    return "prefill" if "prefill" in window.roles else "aggregated"


def _late_roles(window: WindowLoad, target: float) -> set[str]:
    """The roles that make first tokens miss their target."""
    # By Little's law. Unlike measured times, it counts requests that are still waiting.
    queued, stayed = {}, {}
    for role, load in window.roles.items():
        queued[role] = load.waiting * window.seconds / max(load.served, 1)
        stayed[role] = load.jobs * window.seconds / max(load.served, 1)
    prompts = _prompts_role(window)
    delays = dict(queued)
    delays[prompts] = max(queued[prompts], window.computing - queued.get("decode", 0.0))
    if encoders := window.roles.get("encode"):
        delays["encode"] = stayed["encode"]
    else:
        delays[prompts] += window.encoding
    # No worker speeds up a download. Where those eat the target, workers get half of it.
    fetching = window.first_token - window.encoding - window.computing
    if sum(delays.values()) <= max(target - fetching, target / 2):
        return set()
    if encoders and stayed["encode"] > target and encoders.jobs > encoders.ready:
        # The queue for prompts is the encoders' doing, unless admitted ones wait for more.
        admitted = stayed[prompts] - queued[prompts]
        if prompts == "aggregated" or admitted < 2 * stayed["encode"]:
            delays[prompts] = 0.0
    return {role for role, delay in delays.items() if delay > min(target, max(delays.values()) / 3)}


def _after_miss(
    current: RolePlan, load: RoleLoad, queue: RoleLoad, gap_ratio: float, largest: int
) -> RolePlan:
    change = queue.last_jobs - queue.first_jobs
    capacity, unserved = current.capacity, float(change)
    if load.ready >= current.size:  # otherwise workers are starting, and a backlog is expected
        # Batches that are too large for the gap target get more done than one can count on.
        capacity = load.work / load.ready / min(max(gap_ratio, 1.0), 1 / _UTILIZATION)
        # A queue at its limit no longer grows, so its length counts too.
        unserved = max(change, queue.waiting / _RECOVERY_WINDOWS)
    if queue.last_jobs + _RECOVERY_WINDOWS * change < 0:
        return replace(current, capacity=current.capacity or capacity, enough=())
    factor = min((1 + unserved / max(queue.served, 1)) / _UTILIZATION, _LARGEST_GROWTH)
    size = min(math.ceil(load.ready * factor), largest)
    if size <= current.size:
        return replace(current, capacity=capacity, enough=())
    patience = min(current.patience * (4 if current.shrank else 1), _CALM_WINDOWS[1])
    return RolePlan(size, capacity, patience=patience)


def _after_calm(current: RolePlan, load: RoleLoad, smallest: int, *, streams: bool) -> RolePlan:
    capacity = max(current.capacity, load.work / max(load.ready, 1))
    needed = load.work / capacity / _UTILIZATION if capacity else 0.0
    if streams:  # other jobs can come and go between two readings of a gauge
        needed = min(needed, load.jobs / _IDLE_JOBS)
    enough = (*current.enough, math.ceil(needed))[-current.patience :]
    size = max(*enough, smallest, math.ceil(current.size / 2))
    if len(enough) < current.patience or size > current.size * (1 - _SMALLEST_SAVING):
        return replace(current, capacity=capacity, enough=enough)
    patience = max(current.patience // (4 if current.shrank else 1), _CALM_WINDOWS[0])
    return RolePlan(size, capacity, patience=patience, shrank=True)
