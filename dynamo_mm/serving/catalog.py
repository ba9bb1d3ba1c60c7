"""The models of a frontend, by the names that requests use."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from dynamo_mm.errors import RequestError
from dynamo_mm.media.pipeline import MediaCommons
from dynamo_mm.media.requester import requester
from dynamo_mm.serving.adapters import Adapter
from dynamo_mm.serving.caller import Caller
from dynamo_mm.serving.metrics import Metrics
from dynamo_mm.serving.options import ModelRequest
from dynamo_mm.serving.run import Run
from dynamo_mm.serving.service import Service

if TYPE_CHECKING:
    from dynamo_mm.serving.tracing import Tracer

_ROUTES = {
    "generate": "/v1/chat/completions, /v1/responses, /v1/messages and /v1/completions",
    "transcribe": "/v1/audio/transcriptions and /v1/audio/translations",
    "embed": "/v1/embeddings, /v1/rerank and /score",
    "rerank": "/v1/rerank and /score",
}
_MOST_NAMED = 20


class Target(NamedTuple):
    service: Service
    name: str  # that replies give
    adapter: Adapter | None = None


class Catalog:
    def __init__(self) -> None:
        self.tracer: Tracer | None = None
        self.media = MediaCommons()
        self.services: list[Service] = []  # with those that are starting or being replaced
        self.serving: list[Service] = []
        self._metrics: dict[str, Metrics] = {}

    def set_services(self, services: Sequence[Service], serving: Sequence[Service]) -> None:
        """A name keeps its metrics when its model is replaced."""
        self.services, self.serving = list(services), list(serving)
        names = dict.fromkeys(service.name for service in (*serving, *services))
        self._metrics = {name: self._metrics.get(name) or Metrics(name) for name in names}

    def metrics(self, service: Service | None = None) -> Metrics:
        """Requests count under the first model until they have named theirs."""
        return self._metrics[service.name] if service else next(iter(self._metrics.values()))

    def targets(self, caller: Caller) -> Iterator[tuple[str, Target]]:
        for service in self.serving:
            if caller.may_use(names := service.config.model_names):
                yield from ((name, Target(service, service.name)) for name in names)
            for name, adapter in service.adapters.items():
                if caller.may_use([name]):
                    yield name, Target(service, name, adapter)

    def begin(self, caller: Caller, endpoint: str, id_prefix: str = "", client_id: str = "") -> Run:
        run = Run(caller, endpoint, id_prefix, client_id, self.metrics())
        if self.tracer:
            run.held.callback(self.tracer.send, run)
        return run

    def assign(self, run: Run, request: ModelRequest, tasks: Sequence[str]) -> Service:
        """The run keeps this model and adapter, even if their names are given to others."""
        service, name, adapter = self.choose(run.caller, request.model, tasks)
        run.held.enter_context(service.activity.running())
        run.bind(name, adapter, self.metrics(service), request.priority)
        requester().origin["model"] = service.fingerprint(adapter)
        return service

    def choose(self, caller: Caller, name: str | None, tasks: Sequence[str] = ()) -> Target:
        """Without a name, the first model of the earliest of the tasks. With no tasks, any does."""
        named = [target for each, target in self.targets(caller) if each == name or not name]
        if named and not tasks:
            return named[0]
        if able := [target for target in named if target.service.task in tasks]:
            return min(able, key=lambda target: tasks.index(target.service.task))
        if named:
            routes = _ROUTES[named[0].service.task]
            raise RequestError(f"This model cannot serve this route. It serves {routes}.")
        if not self.serving:
            raise RequestError("The server is still starting.", 503)
        names = [repr(each) for each, _ in self.targets(caller)]
        served = ", ".join(names[:_MOST_NAMED] + ["more"] * (len(names) > _MOST_NAMED))
        raise RequestError(
            f"The model {name!r} does not exist. This server has {served or 'none for this key'}.",
            404,
            param="model",
        )
