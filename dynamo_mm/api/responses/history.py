"""A request's whole conversation: the stored items that it names, and its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

from pydantic import TypeAdapter

from dynamo_mm.api.common.parts import MAX_MESSAGES
from dynamo_mm.api.http.site import Site
from dynamo_mm.api.responses.body import ItemReference, MessageItem, ResponsesRequest, WholeItem
from dynamo_mm.config.frontend import MB
from dynamo_mm.errors import RequestError
from dynamo_mm.offload import offload
from dynamo_mm.serving.ask import TextAsk

_INLINE_ITEMS = 32
_INLINE_CHARACTERS = 128 * 1024


@dataclass(frozen=True)
class History:
    ask: TextAsk
    to_store: list[bytes] | None  # None if the response is not to be stored
    call_items: Mapping[str, Mapping[str, str]]  # by the name that the model calls

    @classmethod
    def of(
        cls, request: ResponsesRequest, items: Sequence[WholeItem], to_store: list[bytes] | None
    ) -> Self:
        offered = request.offers(items)
        call_items = {offer.function.name: offer.item for offer in offered}
        return cls(request.ask(items, offered), to_store, call_items)


async def find(
    site: Site, question: str, tenant: str, ids: Sequence[str], param: str, status: int = 404
) -> dict[str, Any]:
    """As `Journal.answer`, but an id that is not stored is refused."""
    found = await site.order("responses.answer", question, tenant, ids) if ids else {}
    for key in ids:
        if key not in found:
            raise RequestError(
                f"Nothing is stored as {key[:80]!r}. It may have been deleted, have expired or "
                "have made room for later responses. Send the whole conversation as input.",
                status,
                param=param,
            )
    return found


async def recall(site: Site, request: ResponsesRequest, tenant: str) -> History:
    entries: list[bytes | WholeItem] = []
    if previous := request.previous_response_id:
        found = await find(site, "items", tenant, [previous], "previous_response_id", 400)
        entries += found[previous]
    given = request.input
    own = [MessageItem(role="user", content=given)] if isinstance(given, str) else given
    ids = [item.id for item in own if isinstance(item, ItemReference)]
    named = await find(site, "item", tenant, ids, "input")
    entries += [named[item.id] if isinstance(item, ItemReference) else item for item in own]
    if not 0 < len(entries) <= MAX_MESSAGES:
        raise RequestError(f"A conversation must have 1 to {MAX_MESSAGES} items.", param="input")
    # One response may take half, so that it stays while others come.
    room = 0 if request.store is False else site.config.response_room / 2

    def build() -> History:
        stored = {entry for entry in entries if isinstance(entry, bytes)}
        read = {entry: _items().validate_json(entry) for entry in stored}
        items = [read[e] if isinstance(e, bytes) else e for e in entries]
        fits = characters < room
        encoded = [e if isinstance(e, bytes) else _encoded(e) for e in entries] if fits else []
        if fits and sum(map(len, encoded)) < room:
            return History.of(request, items, encoded)
        if request.store or request.background:
            raise RequestError(
                f"This server stores conversations of up to {room / MB:g} MB, half of its "
                "room for them (--response-store-mb). Set store and background to false.",
                param="store",
            )
        return History.of(request, items, None)

    characters = sum(map(_characters, entries[:_INLINE_ITEMS]))
    is_long = len(entries) > _INLINE_ITEMS or characters > _INLINE_CHARACTERS
    return await offload(is_long or bool(request.tools), build)


def restore(request: ResponsesRequest, items: Sequence[bytes]) -> History:
    """From what `recall` gave to store."""
    return History.of(request, [_items().validate_json(item) for item in items], list(items))


@cache
def _items() -> TypeAdapter[WholeItem]:
    return TypeAdapter(WholeItem)


def _encoded(item: WholeItem) -> bytes:
    return item.__pydantic_serializer__.to_json(item, exclude_none=True)


def _characters(value: object) -> int:
    """A lower bound on the length of its JSON, which spares a huge clip from being copied."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, list):
        return sum(map(_characters, value))
    return sum(map(_characters, getattr(value, "__dict__", {}).values()))
