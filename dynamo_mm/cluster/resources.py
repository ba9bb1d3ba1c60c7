"""What a worker asks Ray for: its actors, and their GPUs, CPUs and labels."""

import math
from collections.abc import Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from dynamo_mm.cluster.restarter import ActorPlan
from dynamo_mm.config.deployment import DeploymentConfig, RoleConfig
from dynamo_mm.config.trtllm import TrtllmConfig
from dynamo_mm.workers.actor import WorkerActor
from dynamo_mm.workers.rank_actors import FollowerActor, LeaderActor
from dynamo_mm.workers.trtllm_actor import TrtllmActor

# Enough to keep a worker off a node that offers no CPUs.
_TOKEN_CPUS = 0.01
# Ray refuses an empty bundle, and a private cluster has no CPUs to hand out.
_TOKEN_BUNDLE = {"memory": 1.0}


def count_actors(role: RoleConfig) -> int:
    """TensorRT-LLM starts its own ranks, so one actor has all of its GPUs."""
    return 1 if isinstance(role.engine, TrtllmConfig) else role.ranks


def plan_worker(models: Sequence[DeploymentConfig], role: RoleConfig) -> ActorPlan:
    gpus = 0.0 if role.devices is not None else _gpus_wanted(models, role)
    # Ray's autoscaler adds a node only for an actor that asks for more than is free.
    cpus = (role.threads or _TOKEN_CPUS) if models[0].ray_address else 0
    if count_actors(role) > 1:
        return _plan_ranks(role, float(gpus > 0), cpus)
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
    # TensorRT-LLM cannot run without them, so it waits for a node that has them.
    if isinstance(role.engine, TrtllmConfig) or (available and role.ranks > 1):
        return role.ranks
    # Ranks cannot share a GPU, so the other workers divide what is left.
    roles = [each for model in models for each in model.roles.values()]
    groups = [each for each in roles if each.ranks > 1 and each.gpus != 0]
    taken = sum(each.largest_count * each.ranks for each in groups)
    available = max(available - taken, available > 0)
    workers = sum(each.largest_count for each in roles if each.ranks == 1)
    # Ray counts in ten-thousandths, and a third that is rounded up would not fit three times.
    return math.floor(1e4 / math.ceil(workers / available)) / 1e4 if available else 0.0
