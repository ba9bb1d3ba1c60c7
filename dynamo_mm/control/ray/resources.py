"""What a worker asks Ray for: its actors, and their GPUs, CPUs and labels."""

import math
import uuid
from collections.abc import Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from dynamo_mm.config.deployment import DeploymentConfig, RoleConfig
from dynamo_mm.config.trtllm import TrtllmConfig
from dynamo_mm.control.ray import runtime, survivors
from dynamo_mm.control.ray.restarter import ActorPlan
from dynamo_mm.errors import ShortageError, StartupError
from dynamo_mm.workers.actor import WorkerActor
from dynamo_mm.workers.rank_actors import FollowerActor, LeaderActor
from dynamo_mm.workers.trtllm_actor import TrtllmActor

# Enough to keep a worker off a node that offers no CPUs.
_TOKEN_CPUS = 0.01
# Ray refuses an empty bundle, and a private cluster has no CPUs to hand out.
_TOKEN_BUNDLE = {"memory": 1.0}
_GPU_PARTS = 10_000  # in which Ray counts


def count_actors(role: RoleConfig) -> int:
    """TensorRT-LLM starts its own ranks, so one actor has all of its GPUs."""
    return 1 if isinstance(role.engine, TrtllmConfig) else role.ranks


def gpus_per_actor(models: Sequence[DeploymentConfig], role: RoleConfig) -> float:
    gpus = 0.0 if role.devices is not None else _gpus_wanted(models, role)
    return float(gpus > 0) if count_actors(role) > 1 else gpus


def check_own_host(role: RoleConfig, gpus: float, taken: Sequence[float]) -> None:
    """No node can join a private cluster, so what has no room at once would wait in vain.

    `taken` has the GPUs of each other actor. Raises `StartupError`.
    """
    if not runtime.has_node_with(role.labels):
        raise StartupError(
            "no host has its --labels: they choose among the hosts of a cluster at --ray-address"
        )
    asked, present = [gpus] * count_actors(role), int(ray.cluster_resources().get("GPU", 0))
    if not fits_on(present, [*taken, *asked]):
        others = f", where other workers take {sum(taken):g}" * any(taken)
        raise ShortageError(
            f"too few GPUs: it needs {sum(asked):g}, and this host has {present}{others}. "
            "Use fewer workers or a smaller --gpus, or more hosts with --ray-address"
        )


def fits_on(gpus: int, shares: Sequence[float]) -> bool:
    """A fraction must come from one GPU."""
    free = [_GPU_PARTS] * gpus
    pieces = [
        round(min(share, 1) * _GPU_PARTS) for share in shares for _ in range(math.ceil(share))
    ]
    for piece in sorted(pieces, reverse=True):
        tightest = min((room for room in free if room >= piece), default=None)
        if tightest is None:
            return False
        free[free.index(tightest)] -= piece
    return True


def plan_worker(config: DeploymentConfig, role: RoleConfig, gpus: float) -> ActorPlan:
    # Ray's autoscaler adds a node only for an actor that asks for more than is free.
    cpus = (role.threads or _TOKEN_CPUS) if config.ray_address else 0
    if count_actors(role) > 1:
        return _plan_ranks(role, gpus, cpus)
    options: dict[str, Any] = {"num_gpus": gpus, "num_cpus": cpus, "scheduling_strategy": "SPREAD"}
    options["label_selector"] = dict(role.labels)
    labels = "".join(f", the label {key}={value}" for key, value in role.labels.items())
    wants = f"{math.ceil(cpus)} CPUs and {gpus:g} GPUs free{labels}"
    if isinstance(role.engine, TrtllmConfig):
        options["runtime_env"] = dict(role.engine.runtime_env)
        return ActorPlan([(TrtllmActor, options)], wants)
    return ActorPlan([(WorkerActor, options)], wants)


def listed_devices(role: RoleConfig, number: int, actor: int) -> str | None:
    """The workers of a role, and their ranks, take the listed devices in turn."""
    if not role.devices:
        return role.devices
    listed, each = role.devices.split(","), role.ranks // count_actors(role)
    first = number * role.ranks + actor * each
    return ",".join(listed[index % len(listed)] for index in range(first, first + each))


def _plan_ranks(role: RoleConfig, gpus: float, cpus: float) -> ActorPlan:
    bundle = ({"GPU": gpus} if gpus else _TOKEN_BUNDLE) | ({"CPU": cpus} if cpus else {})
    group = ray.util.placement_group(
        [bundle] * role.ranks,
        # Listed devices are those of one host.
        strategy="STRICT_PACK" if role.devices else "PACK",
        name=survivors.group_name(uuid.uuid4().hex),
        lifetime=survivors.lifetime(),
        bundle_label_selector=[dict(role.labels)] * role.ranks if role.labels else None,
    )
    actors: list[tuple[type, dict[str, Any]]] = []
    for rank in range(role.ranks):
        strategy = PlacementGroupSchedulingStrategy(group, rank)
        options = {"num_gpus": gpus, "scheduling_strategy": strategy}
        actors.append((FollowerActor if rank else LeaderActor, options))
    wants = f"{role.ranks} times {gpus:g} GPUs, with the labels {dict(role.labels)}"
    return ActorPlan(actors, wants, group)


def _gpus_wanted(models: Sequence[DeploymentConfig], role: RoleConfig) -> float:
    if role.gpus is not None:
        return role.gpus
    available = ray.cluster_resources().get("GPU", 0)
    # TensorRT-LLM cannot run without them, so it asks even where there are none.
    if isinstance(role.engine, TrtllmConfig) or (available and role.ranks > 1):
        return role.ranks
    # Ranks cannot share a GPU, so the other workers divide what is left.
    roles = [each for model in models for each in model.roles.values()]
    groups = [each for each in roles if each.ranks > 1 and each.gpus != 0]
    taken = sum(each.largest_count * each.ranks for each in groups)
    available = max(available - taken, available > 0)
    workers = sum(each.largest_count for each in roles if each.ranks == 1)
    # A third that is rounded up would not fit three times.
    return _GPU_PARTS // math.ceil(workers / available) / _GPU_PARTS if available else 0.0
