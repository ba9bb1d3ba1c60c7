"""What a worker needs of an engine."""

from collections.abc import Collection
from typing import Protocol

from dynamo_mm.protocol.messages import Command, Report
from dynamo_mm.protocol.status import EngineInfo, WorkerStats


class Engine(Protocol):
    """Any thread may call `submit`, `advanced` and those that give keys. One calls the rest."""

    info: EngineInfo

    def submit(self, command: Command) -> None: ...

    def wait(self, timeout: float) -> bool:
        """Block until a step has something to do, and return whether it has."""

    def step(self) -> Report:
        """Do a bounded piece of work. A fault of one job is a `Failed` event, not an exception."""

    def stats(self) -> WorkerStats: ...

    def advanced(self) -> Collection[str]:
        """The jobs whose prompt or media is being worked on, or was since the last call."""

    def cached_keys(self) -> tuple[bytes, ...]:
        """Every block hash and tile key that is held, for a router that has just connected."""

    def disk_keys(self) -> tuple[bytes, ...]:
        """The same for its disk, if `info` names one."""

    def close(self) -> None: ...
