"""The models on this machine that a frontend may have loaded when a request names one."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from dynamo_mm.errors import RequestError, StartupError
from dynamo_mm.models.download import fetch_model, files_in_doubt
from dynamo_mm.models.registry import open_model
from dynamo_mm.protocol.status import WantedModel
from dynamo_mm.serving.facts import ModelFacts, read_facts
from dynamo_mm.serving.local_models import LocalModel, find_local_models, meant_by

logger = logging.getLogger(__name__)

_LOAD_SECONDS = 600.0


class Servable(NamedTuple):
    local: LocalModel
    folder: Path
    facts: ModelFacts


@lru_cache(4096)
def examine(local: LocalModel) -> Servable | str:
    """Or why it cannot be served. Slow the first time."""
    try:
        folder = fetch_model(local.source)
        return Servable(local, folder, read_facts(open_model(folder, settings_only=True)))
    except Exception as error:  # other programs wrote it, and it must not hide the rest
        logger.debug("%s cannot be served", local.name, exc_info=True)
        return str(error) if isinstance(error, StartupError) else repr(error)


class Library:
    def __init__(self, order_load: Callable[[WantedModel], Awaitable[None]]) -> None:
        self.awaited = Counter[str]()  # requests, by the model that they wait for
        self._order_load = order_load
        self._loads: dict[str, asyncio.Future[None]] = {}
        self._one_search = asyncio.Lock()  # or unknown names could take every thread

    async def search(self, name: str | None = None) -> dict[str, Servable | str]:
        """All of them, or the one of that name. Models may come and go at any time."""

        def search() -> dict[str, Servable | str]:
            found = find_local_models()
            wanted = found if name is None else filter(None, [meant_by(name, found)])
            return {each.name: examine(each) for each in wanted}

        async with self._one_search:
            return await asyncio.to_thread(search)

    async def load(self, model: Servable, *, may_download: bool) -> None:
        """Requests share one load, which goes on when they stop waiting."""
        name = model.local.name
        wanted = await asyncio.to_thread(_wanted, model, may_download)
        if name not in self._loads:
            self._loads[name] = load = asyncio.ensure_future(self._order_load(wanted))
            load.add_done_callback(lambda _: self._loads.pop(name))
            load.add_done_callback(lambda done: done.cancelled() or done.exception())
        self.awaited[name] += 1
        try:
            async with asyncio.timeout(_LOAD_SECONDS):
                await asyncio.shield(self._loads[name])
        except TimeoutError:
            raise RequestError(f"The model {name!r} is still loading. Try again.", 503) from None
        finally:
            self.awaited[name] -= 1


def _wanted(model: Servable, may_download: bool) -> WantedModel:
    (local, folder, facts), revision = model, None
    source = str(folder)
    if local.commit and (lacking := files_in_doubt(folder)):
        if not may_download:
            raise RequestError(
                f"The model {local.name!r} may lack {lacking[0]}. An admin can complete it with "
                f"`dynamo-mm pull {local.name}`.",
                409,
                param="model",
            )
        source, revision = local.name, local.commit
    return WantedModel(
        local.name, source, revision, facts.context, bool(facts.modalities), facts.size
    )
