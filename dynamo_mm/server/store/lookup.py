"""Finds what was stored, in this frontend, in another one, or in the journal."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from dynamo_mm.config.frontend import MB, FrontendConfig
from dynamo_mm.errors import RequestError
from dynamo_mm.server.store.shelf import Shelf

# Puts the question of `Shelf.answer` to another frontend.
Sibling = Callable[[str, str, Sequence[str]], Awaitable[dict[str, Any]]]

_ANSWER_SECONDS = 20.0


class Store:
    def __init__(self, config: FrontendConfig, journal: Sibling) -> None:
        self.shelf = Shelf(int(config.response_store_mb * MB), config.response_store_seconds)
        self.siblings: Sequence[Sibling] = ()
        self._journal = journal

    async def find(
        self, question: str, tenant: str, ids: Sequence[str], param: str, status: int = 404
    ) -> dict[str, Any]:
        """As `Shelf.answer`, but an id that no frontend has is refused."""
        found = self.shelf.answer(question, tenant, ids)
        if missing := [key for key in ids if key not in found]:
            others = (self._journal, *self.siblings)
            asks = [asyncio.ensure_future(ask(question, tenant, missing)) for ask in others]
            try:
                for answer in asyncio.as_completed(asks, timeout=_ANSWER_SECONDS):
                    found |= await answer
                    if found.keys() >= {*missing}:
                        break
            except TimeoutError:
                raise RequestError("A frontend that may hold this did not answer.", 503) from None
            finally:
                for each in asks:
                    each.cancel()
        for key in ids:
            if key not in found:
                raise RequestError(
                    f"Nothing is stored as {key[:80]!r}. It may have been deleted, have expired or "
                    "have made room for later responses. Send the whole conversation as input.",
                    status,
                    param=param,
                )
        return found
