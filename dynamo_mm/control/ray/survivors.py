"""The actors that a killed `serve` has left on a cluster. Each holds a note of what it is."""

import logging
import pickle
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

import ray
from ray.exceptions import RayError

from dynamo_mm.control.ray import runtime
from dynamo_mm.hosting import Placement
from dynamo_mm.protocol.codec import PROTOCOL_VERSION

logger = logging.getLogger(__name__)

_ANSWER_SECONDS = 20.0


@dataclass(frozen=True, eq=False)
class Survivor:
    """A frontend, or a worker with all of its ranks."""

    name: str
    actor_names: Sequence[str]
    placements: Sequence[Placement]
    placement_group: Any
    details: Any  # its owner's
    job: str = field(default_factory=lambda: ray.get_runtime_context().get_job_id())


def lifetime() -> str | None:
    """Ray's word for whether what we start outlives us."""
    return "detached" if _namespace().startswith(runtime.LASTING) else None


def group_name(unique: str) -> str:
    """Ray lists the placement groups of all namespaces together, by their names alone."""
    return f"{_namespace()}-{unique}"


async def leave_note(actor: Any, note: Survivor) -> None:
    if lifetime():
        await actor.keep_note.remote((_build(), pickle.dumps(note)))


def find_survivors() -> list[Survivor]:
    """Those that had become ready, still answer, and run this version."""
    asked, found = [], []
    for name in ray.util.list_named_actors() if lifetime() else ():
        with suppress(RayError, ValueError, AttributeError):
            asked.append(ray.get_actor(name).note.remote())
    for answer in (
        ray.wait(asked, num_returns=len(asked), timeout=_ANSWER_SECONDS)[0] if asked else ()
    ):
        # Another state of the same version's source may have other classes.
        with suppress(RayError, ImportError, AttributeError, TypeError):
            build, note = ray.get(answer)
            if build == _build():
                found.append(pickle.loads(note))
    return found


def handles(survivor: Survivor) -> list[Any]:
    """Of its actors that still live."""
    found = []
    for name in survivor.actor_names:
        with suppress(ValueError):
            found.append(ray.get_actor(name))
    return found


def end_all_but(adopted: Collection[Survivor]) -> None:
    """Call it before anything is started."""
    if not lifetime():
        return
    runtime.hear_logs_of({each.job for each in adopted})
    kept = {name for each in adopted for name in each.actor_names}
    for name in {*ray.util.list_named_actors()} - kept:
        logger.info("%s was left by the last server and cannot be adopted, so it ends", name)
        with suppress(ValueError):
            ray.kill(ray.get_actor(name))
    groups = {each.placement_group.id.hex() for each in adopted if each.placement_group}
    for key, group in ray.util.placement_group_table().items():
        if group["name"].startswith(group_name("")) and key not in groups:
            with suppress(ValueError):
                ray.util.remove_placement_group(ray.util.get_placement_group(group["name"]))


def _namespace() -> str:
    return ray.get_runtime_context().namespace


def _build() -> tuple[str, int]:
    return version("dynamo-mm"), PROTOCOL_VERSION
