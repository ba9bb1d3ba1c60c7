"""What an answer depends on beside its request, and which earlier answers therefore still hold."""

import asyncio
import hashlib
import json
import sys
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

from dynamo_mm.client.batch.results import ResultFile
from dynamo_mm.client.batch.source import Source
from dynamo_mm.client.connection import HttpReply
from dynamo_mm.errors import RequestError
from dynamo_mm.protocol.origin import DIGEST_DIGITS, link_key
from dynamo_mm.serving.batch.item import BatchRequest
from dynamo_mm.serving.batch.lines import ROUTES

_CHECKS_AT_ONCE = 16
_CAUSES = {"model": "the model or its settings changed", "media": "their media changed"}


def is_loaded(card: Mapping[str, Any]) -> bool:
    return card.get("loaded", True)


def card_path(card: Mapping[str, Any]) -> str:
    """Asking for it loads the model, without which its card has no fingerprint."""
    return f"/v1/models/{quote(card['id'], safe='')}"


class AnswerOrigins:
    """An origin has a digest of the model and one of the media, or None where none is to be had."""

    def __init__(
        self,
        cards: Sequence[Mapping[str, Any]],
        ask: Callable[[str, bytes | None], Awaitable[HttpReply]],
    ) -> None:
        self._cards = cards
        self._ask = ask
        self._used: dict[str, str] = {}  # fingerprints, by the model's name
        # A document's pages come together, and share one reading of it.
        self._digest = lru_cache(64)(lambda *what: asyncio.create_task(self._find_digest(*what)))

    async def expected(self, request: BatchRequest) -> dict[str, Any]:
        """Before it is sent, so that a file that changes meanwhile is taken for changed."""
        card = self._card(request)
        if not is_loaded(card):
            reply = await self._ask(card_path(card), None)
            card = card if reply.error else reply.body
            self._cards = [card if each["id"] == card["id"] else each for each in self._cards]
        if "fingerprint" in card:
            self._used[card["id"]] = card["fingerprint"]
        media = [await self._digest(m) if isinstance(m, Path) else None for m in request.media]
        # Another maker's server says at most where its weights are from.
        model = card.get("fingerprint") or card.get("root") or card.get("id")
        return {"model": model, "media": media} | ({"gist": request.gist} if request.gist else {})

    async def complete(
        self, origin: dict[str, Any], request: BatchRequest, header: str = "{}"
    ) -> None:
        """By the reply's header. Only a link that it leaves out is fetched for its digest."""
        card = self._card(request)
        if "fingerprint" in card:
            stated = json.loads(header)
            origin["model"] = stated.get("model", origin["model"])
            for at, link in enumerate(request.media):
                if isinstance(link, str):
                    digest = stated.get(link_key(link))
                    origin["media"][at] = digest or await self._digest(link, card["id"])

    def replaced(self, cards: Sequence[Mapping[str, Any]]) -> list[str]:
        """The models that the run has used, and that those cards show to have changed since."""
        now = {card.get("id"): card.get("fingerprint") for card in cards if is_loaded(card)}
        return [name for name, then in self._used.items() if now.get(name, then) != then]

    async def review(self, source: Source, results: ResultFile) -> None:
        """Forgets the answers that no longer hold, and says what happens to all of them."""
        stale: dict[str, str] = {}
        unknown: set[str] = set()
        causes, names = Counter[str](), set(results.others.values())
        by_gist = {results.row(key).get("origin", {}).get("gist"): key for key in results.others}
        by_gist.pop(None, None)
        requests = source.requests() if results.kept or names else iter(())

        async def check() -> None:
            for request in requests:
                key = request.id
                if key not in results.kept and request.gist in by_gist and self._card(request):
                    results.reuse(by_gist[request.gist], key)
                if key not in results.kept:
                    causes["their prompt, options or file changed"] += request.custom_id in names
                elif then := results.row(key).get("origin"):
                    await self.complete(now := await self.expected(request), request)
                    if changed := _difference(then, now):
                        stale[key] = _CAUSES[changed]
                    elif None in (*then["media"], *now["media"]):
                        unknown.add(key)
                else:
                    unknown.add(key)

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

    def _card(self, request: BatchRequest) -> Mapping[str, Any]:
        """As the server chooses."""
        if request.model:
            return next((card for card in self._cards if card.get("id") == request.model), {})
        tasks = ROUTES[request.route]
        able = (card for task in tasks for card in self._cards if card.get("task", task) == task)
        return next(able, {})

    async def _find_digest(self, media: Path | str, model: str = "") -> str | None:
        if isinstance(media, Path):
            return await asyncio.to_thread(_file_digest, media)
        with suppress(RequestError):
            reply = await self._ask("/digest", json.dumps({"model": model, "url": media}).encode())
            return None if reply.error else reply.body["digest"][:DIGEST_DIGITS]
        return None


def _difference(then: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    if now["model"] and then["model"] != now["model"]:
        return "model"
    pairs = zip(then["media"], now["media"], strict=False)
    return "media" if any(old and new and old != new for old, new in pairs) else None


def _file_digest(path: Path) -> str | None:
    with suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:DIGEST_DIGITS]
    return None
