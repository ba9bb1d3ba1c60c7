"""Gathers every model's metrics, with the figures that workers and caches keep themselves."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from itertools import chain

from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, Sample

from dynamo_mm.protocol.status import GAUGES, WorkerStats
from dynamo_mm.serving.caller import Caller
from dynamo_mm.serving.catalog import Catalog
from dynamo_mm.serving.metrics import OTHER_TENANTS, PREFIX
from dynamo_mm.serving.service import Service

_READY = "1 when a request can be served"
_STATES = ("starting", "ready", "unreachable", "draining", "dead")


@dataclass(frozen=True)
class Snapshot:
    """Made on the event loop. Any thread may collect it."""

    families: list[Metric]
    registries: list[CollectorRegistry]  # they grow with the tenants
    reader: Caller | None

    def collect(self) -> list[Metric]:
        merged: dict[str, Metric] = {}
        for family in chain(self.families, *(each.collect() for each in self.registries)):
            if any("tenant" in sample.labels for sample in family.samples):
                family.samples = self._as_the_reader_may_see(family.samples)
            if (first := merged.setdefault(family.name, family)) is not family:
                first.samples += family.samples
        return list(merged.values())

    def _as_the_reader_may_see(self, samples: list[Sample]) -> list[Sample]:
        shown: dict[tuple[str, ...], Sample] = {}
        for sample in samples:
            if not (self.reader and self.reader.may_see(sample.labels["tenant"])):
                sample = sample._replace(labels=sample.labels | {"tenant": OTHER_TENANTS})
            key = sample.name, *sample.labels.values()
            if earlier := shown.get(key):
                combine = sum if sample.name.endswith("_total") else min  # or it is `_created`
                sample = sample._replace(value=combine((earlier.value, sample.value)))
            shown[key] = sample
        return list(shown.values())


def take_snapshot(catalog: Catalog, reader: Caller | None) -> Snapshot:
    """`reader` is None where the server has keys, and the request has none of them."""
    families = [family for service in catalog.services for family in _of_workers(service)]
    families += [family for service in catalog.serving for family in _of_model(service)]
    families += [family for each in catalog.reported.values() for family in each.output.collect()]
    if catalog.library and not catalog.serving:  # or it would look as if nothing could be served
        families.append(ready := GaugeMetricFamily(PREFIX + "ready", _READY, labels=["model"]))
        ready.add_metric([""], 1)
    return Snapshot(families, [each.registry for each in catalog.reported.values()], reader)


def _of_workers(service: Service) -> Iterator[Metric]:
    workers, labels = service.backend.workers(), ["worker", "role"]
    for name in (field.name for field in fields(WorkerStats)):
        kind = GaugeMetricFamily if name in GAUGES else CounterMetricFamily
        family = kind(f"dynamo_worker_{name}", name.replace("_", " "), labels=labels)
        for worker in workers:
            family.add_metric([worker.id, worker.role], getattr(worker.stats, name))
        yield family
    states = GaugeMetricFamily("dynamo_worker_state", "1 for its state", labels=[*labels, "state"])
    for worker in workers:
        for state in _STATES:
            states.add_metric([worker.id, worker.role, state], worker.state == state)
    yield states
    models = GaugeMetricFamily("dynamo_worker_model", "1 for its model", labels=[*labels, "model"])
    for worker in workers:
        models.add_metric([worker.id, worker.role, service.name], 1)
    yield models


def _of_model(service: Service) -> Iterator[Metric]:
    backend, media = service.backend, service.media
    blocks = sum(each.stats.kv_blocks_total for each in backend.workers() if each.state == "ready")
    for kind, name, text, value in (
        (GaugeMetricFamily, "ready", _READY, backend.ready),
        (GaugeMetricFamily, "model_total_kv_blocks", "KV blocks of ready workers", blocks),
        (GaugeMetricFamily, "media_cache_bytes", "Processed media held", media.cache_bytes),
        (CounterMetricFamily, "pages_drawn", "Pages of documents", media.pages_drawn),
        (CounterMetricFamily, "media_cache_hits", "Media found", media.cache_hits),
        (CounterMetricFamily, "media_cache_misses", "Media processed", media.cache_misses),
    ):
        family = kind(PREFIX + name, text, labels=["model"])
        family.add_metric([service.name], value)
        yield family
