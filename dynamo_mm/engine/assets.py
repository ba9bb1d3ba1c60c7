"""The tiles and adapters that a worker lacks, and asks its routers for."""

from collections.abc import Collection

from dynamo_mm.engine.reporter import Reporter
from dynamo_mm.protocol.messages import NeedAssets


class MissingAssets:
    """Each is asked for through one job that needs it, and through another if that one leaves."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._wanted: dict[bytes, tuple[Collection[str], str | None]] = {}

    def __contains__(self, key: bytes) -> bool:
        return key in self._wanted

    def want(self, key: bytes, jobs: Collection[str]) -> None:
        """The caller keeps `jobs` up to date, and calls `drop` once there are none."""
        self._wanted.setdefault(key, (jobs, None))

    def drop(self, key: bytes) -> bool:
        """Returns whether it was still wanted."""
        return self._wanted.pop(key, None) is not None

    def ask(self) -> bool:
        """Returns whether there was anything to ask for."""
        keys: dict[str, list[bytes]] = {}
        for key, (jobs, asker) in self._wanted.items():
            if asker not in jobs:
                self._wanted[key] = jobs, (asker := next(iter(jobs)))
                keys.setdefault(asker, []).append(key)
        self._reporter.events += [NeedAssets(job, tuple(own)) for job, own in keys.items()]
        return bool(keys)
