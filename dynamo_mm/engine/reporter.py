"""Collects what the engine's parts have to tell the routers, until the step's report is taken."""

from collections import Counter

from dynamo_mm.protocol.messages import JobEvent, Report


class Reporter:
    def __init__(self) -> None:
        self.events: list[JobEvent] = []
        self.counters: Counter[str] = Counter()  # by the names of `WorkerStats`' fields
        self.transfer_seconds = 0.0
        self.cache_changes: dict[bytes, bool] = {}  # whether each key is now held
        self.disk_changes: dict[bytes, bool] = {}
        self.read_costs: tuple[tuple[str, float], ...] = ()
        self.working: set[str] = set()  # the jobs whose prompt or media this step works on
        self.worked: set[str] = set()

    def take_advanced(self) -> set[str]:
        """Any thread may ask, also in the middle of a long step."""
        worked, self.worked = self.worked, set()
        return worked | self.working

    def take_report(self) -> Report:
        self.worked.update(self.working)
        self.working.clear()
        changes, on_disk = self.cache_changes, self.disk_changes
        report = Report(
            tuple(self.events),
            stored=tuple(key for key, held in changes.items() if held),
            evicted=tuple(key for key, held in changes.items() if not held),
            disk_stored=tuple(key for key, held in on_disk.items() if held),
            disk_evicted=tuple(key for key, held in on_disk.items() if not held),
            read_costs=self.read_costs,
        )
        self.events.clear()
        changes.clear()
        on_disk.clear()
        self.read_costs = ()
        return report
