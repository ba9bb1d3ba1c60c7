"""What an answer depends on beside its request, and which earlier answers therefore still hold."""

import asyncio
import hashlib
import json
import sys
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from dynamo_mm.client.batch.requests import ROUTES
from dynamo_mm.client.batch.results import Results
from dynamo_mm.client.batch.source import Request, Source
from dynamo_mm.client.connection import Reply

_CHECKS_AT_ONCE = 16
_CAUSES = {"model": "the model or its settings changed", "media": "their media changed"}


class Origins:
    """An origin has a digest of the model and one of the media, or None where none is to be had."""

    def __init__(
        self, cards: Sequence[Mapping[str, Any]], ask: Callable[[str, bytes], Awaitable[Reply]]
    ) -> None:
        self._cards = cards
        self._ask = ask
        # A document's pages come together, and share one reading of it.
        self._of_file = lru_cache(64)(lambda path: asyncio.create_task(_file_digest(path)))

    async def of(self, request: Request) -> dict[str, Any]:
        card = self._card(request)
        media = [await self._digest(each, card) for each in request.media]
        # Another maker's server says at most where its weights are from.
        return {
            "model": card.get("fingerprint") or card.get("root") or card.get("id"),
            "media": media,
        }

    async def review(self, source: Source, results: Results) -> None:
        """Forgets the answers that no longer hold, and says what happens to all of them."""
        stale: dict[str, str] = {}
        unknown: set[str] = set()
        causes, names = Counter[str](), set(results.others.values())
        requests = source.requests() if results.kept or names else iter(())

        async def check() -> None:
            for request in requests:
                if request.id not in results.kept:
                    causes["their prompt, options or file changed"] += request.custom_id in names
                elif then := results.row(request.id).get("origin"):
                    now = await self.of(request)
                    if changed := _difference(then, now):
                        stale[request.id] = _CAUSES[changed]
                    elif None in (*then["media"], *now["media"]):
                        unknown.add(request.id)
                else:
                    unknown.add(request.id)

        await asyncio.gather(*(check() for _ in range(_CHECKS_AT_ONCE)))
        if _CAUSES["model"] in stale.values():  # so it is not the one that these were kept for
            unlabelled = (key for key in unknown if "origin" not in results.row(key))
            stale |= dict.fromkeys(unlabelled, _CAUSES["model"])
        aside = results.forget(stale)
        causes.update(stale.values())
        units = f"{source.unit}s"
        notes = [f"Redoing {n} of the {units}: {cause}." for cause, n in causes.items() if n]
        if aside:
            notes.append(f"Their earlier answers are now in {aside}.")
        if results.kept:
            notes.append(f"Keeping the answers to {len(results.kept)} of the {units}.")
        if count := len(unknown - stale.keys()):
            notes.append(
                f"For {count} of them, the model or the media cannot be checked. "
                f"To redo all, remove {results.path}."
            )
        print(*notes, sep="\n", end="\n" * bool(notes), file=sys.stderr)

    def _card(self, request: Request) -> Mapping[str, Any]:
        """As the server chooses."""
        if request.model:
            return next((card for card in self._cards if card.get("id") == request.model), {})
        tasks = ROUTES[request.route]
        able = (card for task in tasks for card in self._cards if card.get("task", task) == task)
        return next(able, {})

    async def _digest(self, media: Path | str, card: Mapping[str, Any]) -> str | None:
        if isinstance(media, Path):
            return await self._of_file(media)
        if "fingerprint" not in card:
            return None
        reply = await self._ask("/digest", json.dumps({"model": card["id"], "url": media}).encode())
        return None if reply.error else reply.body["digest"]


def _difference(then: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    if now["model"] and then["model"] != now["model"]:
        return "model"
    pairs = zip(then["media"], now["media"], strict=False)
    return "media" if any(old and new and old != new for old, new in pairs) else None


async def _file_digest(path: Path) -> str | None:
    def read() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]

    try:
        return await asyncio.to_thread(read)
    except OSError:
        return None
