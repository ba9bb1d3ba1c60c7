"""The models of a frontend, by the names that requests use."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from dynamo_mm.config.deployment import DEFAULT_MODEL
from dynamo_mm.errors import RequestError
from dynamo_mm.media.pipeline import MediaCommons
from dynamo_mm.media.requester import requester
from dynamo_mm.serving.adapters import Adapter
from dynamo_mm.serving.caller import Caller
from dynamo_mm.serving.facts import ModelFacts
from dynamo_mm.serving.library import Library, Servable
from dynamo_mm.serving.local_models import plain_name
from dynamo_mm.serving.metrics import Metrics
from dynamo_mm.serving.options import ModelRequest
from dynamo_mm.serving.run import Run
from dynamo_mm.serving.service import Service

if TYPE_CHECKING:
    from dynamo_mm.serving.tracing import Tracer

_ROUTES = {
    "generate": "/v1/chat/completions, /v1/responses, /v1/messages and /v1/completions",
    "transcribe": "/v1/audio/transcriptions and /v1/audio/translations",
    "speak": "/v1/audio/speech",
    "embed": "/v1/embeddings, /v1/rerank and /score",
    "rerank": "/v1/rerank and /score",
}
_MOST_NAMED = 20


class Target(NamedTuple):
    service: Service
    name: str  # that replies give
    adapter: Adapter | None = None


class Listed(NamedTuple):
    name: str
    facts: ModelFacts
    target: Target | None = None  # if it is loaded
    stored: Servable | None = None  # if it is in the library


class Catalog:
    def __init__(self, library: Library | None = None) -> None:
        self.library = library
        self.is_restoring = False  # models or adapters that it had before a restart are to come
        self.tracer: Tracer | None = None
        self.media = MediaCommons()
        self.services: list[Service] = []  # with those that are starting or being replaced
        self.serving: list[Service] = []
        self.reported: dict[str, Metrics] = {"": Metrics("")} if library else {}

    @property
    def can_serve(self) -> bool:
        """Once all have started, one model's trouble must not take the others out of service."""
        if self.is_restoring or any(s.is_awaited and not s.backend.ready for s in self.serving):
            return False
        return any(each.backend.ready for each in self.serving) or (
            self.library is not None and not self.serving
        )

    def set_services(self, services: Sequence[Service], serving: Sequence[Service]) -> None:
        """A name keeps its metrics when its model is replaced, or unloaded to make room."""
        self.services, self.serving = list(services), list(serving)
        names = dict.fromkeys(service.name for service in (*serving, *services))
        kept = self.reported if self.library else {}
        self.reported = kept | {name: self.reported.get(name) or Metrics(name) for name in names}
        self.reported = self.reported or {"": Metrics("")}

    def metrics(self, service: Service | None = None) -> Metrics:
        """Requests count under the first until they have named their model."""
        return self.reported[service.name] if service else next(iter(self.reported.values()))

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

    async def listing(self, caller: Caller) -> list[Listed]:
        """In the order in which a request without a name prefers them."""
        stored = await self._stored(caller)
        listed = {
            name: Listed(name, target.service.facts, target, stored.get(name))
            for name, target in self.targets(caller)
        }
        others = [
            Listed(n, each.facts, None, each) for n, each in stored.items() if n not in listed
        ]
        first = DEFAULT_MODEL if self.library else None
        return sorted([*listed.values(), *others], key=lambda each: each.name != first)

    async def find(self, caller: Caller, name: str) -> Listed | None:
        """Raises `RequestError` for one on this machine that cannot be served."""
        stored = None
        if not self._named(caller, name) and self.library:
            for own, stored in (await self.library.search(name)).items():
                if not caller.may_use([name := own]):
                    return None
                if isinstance(stored, str):
                    message = f"The model {name!r} cannot be served: {stored}"
                    raise RequestError(message, param="model")
        if named := self._named(caller, name):
            return Listed(name, named[0].service.facts, named[0])
        return Listed(name, stored.facts, None, stored) if isinstance(stored, Servable) else None

    async def describe(self, caller: Caller, name: str | None, tasks: Sequence[str] = ()) -> Listed:
        """Without a name, the first model of the earliest of the tasks. With no tasks, any does."""
        if name:
            named = list(filter(None, [await self.find(caller, name)]))
        elif self.library and tasks[:1] == ("generate",) and self._named(caller, DEFAULT_MODEL):
            return await self.describe(caller, DEFAULT_MODEL, tasks)  # which spares a search
        else:
            named = await self.listing(caller)
        if named:
            return named[_best([each.facts.task for each in named], tasks)]
        if self.is_restoring or not (self.serving or self.library):
            raise RequestError("The server is still starting.", 503)
        names = [repr(each.name) for each in await self.listing(caller)]
        served = ", ".join(names[:_MOST_NAMED] + ["more"] * (len(names) > _MOST_NAMED))
        lacking = f"The model {name!r} does not exist" if name else "There is no model"
        if caller.is_limited:
            message = f"{lacking} for this key, which may use {served or 'none that is served'}."
        else:
            message = f"{lacking}. This server has {served or 'none'}."
        raise RequestError(message, 404, param="model")

    async def reach(
        self, caller: Caller, name: str | None, tasks: Sequence[str], may_download: bool
    ) -> Target:
        """As `describe`, and loads it. It may be unloaded unless it is used with no pause."""
        name, _, target, stored = await self.describe(caller, name, tasks)
        if target is None:
            assert self.library and stored
            await self.library.load(stored, may_download=may_download)
            if (target := next(iter(self._named(caller, name)), None)) is None:
                raise RequestError(f"The model {name!r} has just been unloaded. Try again.", 503)
        return target

    def require_task(self, tasks: Sequence[str]) -> None:
        """Before a long upload that would be in vain."""
        if not (self.library or self.is_restoring) and (
            own := [each.facts.task for each in self.serving]
        ):
            _best(own, tasks)

    async def assign(
        self, run: Run, request: ModelRequest, tasks: Sequence[str], *, may_download: bool = False
    ) -> Service:
        """The run keeps this model and adapter, even if their names are given to others."""
        service, name, adapter = await self.reach(run.caller, request.model, tasks, may_download)
        run.held.enter_context(service.activity.running())
        run.bind(name, adapter, self.metrics(service), request.priority)
        if run.caller.standing.is_batch:  # no other is told
            requester().origin["model"] = service.fingerprint(adapter)
        return service

    def _named(self, caller: Caller, name: str) -> list[Target]:
        """An exact name comes first."""
        alike = [each for each in self.targets(caller) if plain_name(each[0]) == plain_name(name)]
        return [target for _, target in sorted(alike, key=lambda each: each[0] != name)]

    async def _stored(self, caller: Caller) -> dict[str, Servable]:
        found = await self.library.search() if self.library else {}
        return {
            n: each
            for n, each in found.items()
            if isinstance(each, Servable) and caller.may_use([n])
        }


def _best(own: Sequence[str], tasks: Sequence[str]) -> int:
    """Of models with those tasks of their own, the first that has the earliest of `tasks`."""
    for task in tasks or own:
        if task in own:
            return own.index(task)
    raise RequestError(f"This model cannot serve this route. It serves {_ROUTES[own[0]]}.")
