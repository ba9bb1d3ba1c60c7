"""A start that goes on from the last one: with its changes and, on a cluster, with its actors."""

import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from dynamo_mm.config.deployment import DeploymentConfig
from dynamo_mm.config.models import check_names, read_requested_model, within
from dynamo_mm.control.adapter_files import AdapterFiles
from dynamo_mm.control.changes import Changes, ModelChange
from dynamo_mm.control.frontends import FrontendNote
from dynamo_mm.control.pinning import with_models_pinned
from dynamo_mm.control.ray import network, survivors
from dynamo_mm.control.ray.survivors import Survivor
from dynamo_mm.control.served_model import ServedModel
from dynamo_mm.control.workers import WorkerNote
from dynamo_mm.errors import RequestError, StartupError

logger = logging.getLogger(__name__)


class Restoration:
    """Its steps come in the order of its methods. A change that fails never stops the start."""

    def __init__(
        self,
        server: DeploymentConfig,
        listed: Sequence[DeploymentConfig],
        changes: Changes,
        on_demand: bool,
    ) -> None:
        self.frontends: dict[int, Survivor] = {}
        self._server, self._changes, self._on_demand = server, changes, on_demand
        self._listed = {config.name: config for config in listed}
        self._wanted = {n: c for n, c in self._listed.items() if not changes.of(n).is_removed}
        self._workers: dict[str, list[Survivor]] = {}  # by model

    @property
    def is_needed(self) -> bool:
        """Whether stored work must wait for the end of the start, or might miss its model."""
        is_changed = any(change != ModelChange() for change in self._changes.models.values())
        return (is_changed or self._on_demand) and not self.frontends

    def survey(self) -> None:
        """It blocks. Raises `StartupError`."""
        for name, change in self._changes.models.items():
            if change.settings is not None:
                with _forgiving(f"The model {name!r}"):
                    config = read_requested_model(name, change.settings, self._server)
                    self._wanted[name] = with_models_pinned(config)
        found = survivors.find_survivors()
        for each in found:
            note = each.details
            is_alike = isinstance(note, FrontendNote) and note.on_demand == self._on_demand
            if is_alike and within(self._server, note.server) == note.server:
                self.frontends[note.number] = each
        workers = [each for each in found if isinstance(each.details, WorkerNote)]
        for name, config in self._wanted.items():
            # A kill in the middle of a replacement may have left two starts of one model.
            starts = Counter(w.details.model_number for w in workers if w.details.model == config)
            for number, _ in starts.most_common(1):
                self._workers[name] = [w for w in workers if w.details.model_number == number]
        if self._server.ray_address and len(found) == len(workers):
            network.check_port(self._server.frontend.host, self._server.frontend.port, "--host")

    def first_models(self) -> Iterator[tuple[DeploymentConfig, int]]:
        """Those that run, each with its number, and those that start as the command lists them."""
        for name, config in self._wanted.items():
            if name in self._workers:
                yield config, self._workers[name][0].details.model_number
            elif config is self._listed.get(name):
                yield config, 0

    def clear_the_way(self) -> None:
        """It blocks."""
        workers = (worker for own in self._workers.values() for worker in own)
        survivors.end_all_but([*self.frontends.values(), *workers])

    def adopt_for(self, model: ServedModel) -> ServedModel:
        own, roles = self._workers.get(name := model.config.name, ()), [*model.config.roles]
        for survivor in sorted(own, key=lambda w: (roles.index(w.details.role), w.details.number)):
            model.adopt(survivor)
        if model.workers:  # its frontends must not lack an adapter for a moment
            model.adapters = self._changes.adapters(name, model.adapters)
        return model

    async def finish(
        self,
        models: list[ServedModel],
        add: Callable[[DeploymentConfig], Awaitable[ServedModel]],
        set_adapters: Callable[[ServedModel, dict[str, AdapterFiles]], Awaitable[None]],
    ) -> None:
        """Once the first models serve."""
        for model in models:  # before a deployed model takes the name of one
            own = self._changes.of(model.config.name).adapters
            model.adapters = {n: f for n, f in model.adapters.items() if own.get(n, n)}
        for name, config in self._wanted.items():
            if all(model.config.name != name for model in models):
                with _forgiving(f"The model {name!r}"):
                    await add(config)
        present = {model.config.name for model in models}
        for name, config in self._listed.items():
            if name not in present and (name in self._wanted or not present):
                await add(config)
        order = [*self._listed, *self._wanted]
        models.sort(key=lambda model: order.index(model.config.name))
        for model in models:
            name, config = model.config.name, model.config
            if (adapters := self._changes.adapters(name, model.adapters)) != model.adapters:
                with _forgiving(f"The adapters of {name!r}"):
                    others = (n for each in models if each is not model for n in each.names)
                    check_names([*others, *config.frontend.model_names, *adapters])
                    await set_adapters(model, adapters)
            counts = self._changes.of(name).counts or {r: c.count for r, c in config.roles.items()}
            if counts != model.counts and not config.is_planned:
                with _forgiving(f"The scale of {name!r}"):
                    await model.resize(counts)
        if changed := [n for n, change in self._changes.models.items() if change != ModelChange()]:
            logger.info("Earlier changes apply again to %s", ", ".join(changed))
        with suppress(RequestError):  # without what an edit of the command has ended
            await self._changes.save()


@contextmanager
def _forgiving(subject: str) -> Iterator[None]:
    try:
        yield
    except (StartupError, RequestError) as error:
        logger.error("%s cannot be brought back. The next start tries again: %s", subject, error)
