"""A session's items, the chat that they make, and how the oldest leave."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from dynamo_mm.api.realtime.body import LiveSettings, Retention
from dynamo_mm.api.realtime.line import LiveLine, new_id
from dynamo_mm.config.frontend import MB
from dynamo_mm.errors import RequestError
from dynamo_mm.media.parts import MediaPart
from dynamo_mm.serving.ask import Call, Chat, TextAsk, Utterance
from dynamo_mm.serving.options import SamplingOptions
from dynamo_mm.serving.run import Events, Run
from dynamo_mm.serving.service import Service

MOST_BYTES, _MOST_ITEMS = 64 * MB, 2048
_USUAL_TOKENS = 32_768  # a longer context would make every answer slower than the last
_OVERFLOWS = ("maximum context length", "--limit-mm-per-prompt", "--max-decoded-media-mb")


@dataclass(eq=False)
class LiveItem:
    fields: dict[str, Any]  # as the client is told them, without media
    media: dict[int, MediaPart] = field(default_factory=dict)  # by their places in its content
    hearings: list[asyncio.Task[None]] = field(default_factory=list)  # they fill in transcripts
    spoken: list[tuple[float, int]] = field(default_factory=list)  # clauses' ends, in ms and text

    def __post_init__(self) -> None:
        own = {"id": self.fields.get("id") or new_id("item"), "object": "realtime.item"}
        self.fields = {"status": "completed"} | self.fields | own
        self.id: str = self.fields["id"]
        self.role: str | None = self.fields.get("role")

    @property
    def parts(self) -> list[str | MediaPart]:
        content = enumerate(self.fields.get("content", ()))
        given = (self.media.get(n) or p.get("text") or p.get("transcript") for n, p in content)
        return list(filter(None, given))

    @property
    def size(self) -> int:
        texts = (part if isinstance(part, str) else part.source or "" for part in self.parts)
        return sum(map(len, (*texts, *(self.fields.get(n, "") for n in ("arguments", "output")))))


class Conversation:
    def __init__(self, line: LiveLine) -> None:
        self.id = new_id("conv")
        self.items: list[LiveItem] = []
        self._line = line

    def find(self, id_: str, param: str = "item_id") -> LiveItem:
        for item in self.items:
            if item.id == id_:
                return item
        raise RequestError(f"The conversation has no item {id_!r}.", param=param)

    def place_for(self, item: LiveItem, after: str | None) -> int:
        if any(each.id == item.id for each in self.items):
            raise RequestError(
                f"The conversation already has an item {item.id!r}.", param="item.id"
            )
        if after in (None, "root"):
            return 0 if after else len(self.items)
        return self.items.index(self.find(str(after), "previous_item_id")) + 1

    def add(self, item: LiveItem, after: str | None = None) -> None:
        self.items.insert(self.place_for(item, after), item)
        self.announce(item, "added")
        if item.fields["status"] != "in_progress":
            self.announce(item, "done")

    def announce(self, item: LiveItem, news: str) -> None:
        if item in self.items:
            before = self.items[at - 1].id if (at := self.items.index(item)) else None
            self._line.send(f"conversation.item.{news}", item=item.fields, previous_item_id=before)

    def remove(self, item: LiveItem, reason: str | None = None) -> None:
        self.items.remove(item)
        why = {"reason": reason} if reason else {}
        self._line.send("conversation.item.deleted", item_id=item.id, **why)

    def make_room(self, settings: LiveSettings, size: int) -> None:
        if size > MOST_BYTES:
            raise RequestError(f"An item may have {MOST_BYTES // MB} MB.", 413)
        while len(self.items) >= _MOST_ITEMS or self.size + size > MOST_BYTES:
            if not self._shorten(settings, 0):
                limit = f"{_MOST_ITEMS:,} items and {MOST_BYTES // MB} MB"
                raise RequestError(f"A conversation may have {limit}. Delete some items.", 413)

    @property
    def size(self) -> int:
        return sum(item.size for item in self.items)

    async def start(
        self,
        service: Service,
        run: Run,
        settings: LiveSettings,
        items: Sequence[LiveItem],
        *,
        answers: bool = True,
        is_aside: bool = False,
    ) -> Events:
        """Without `answers`, it only has the prompt computed. Old items go if they must.

        A request that `is_aside` has chosen its own items, so its length says nothing of ours.
        """
        wanted, own = settings.max_output_tokens, set(self.items)
        most = (None if wanted == "inf" else wanted) if answers else 0
        sampling = SamplingOptions.model_validate({"temperature": settings.temperature})
        while True:
            kept = set(self.items)
            present = [item for item in items if item in kept or item not in own]
            chat = Chat(_messages(settings, present), tools=settings.offered())
            try:
                events = await service.start(run, TextAsk(chat, sampling, most, up_to_context=True))
                break
            except RequestError as error:
                is_over = any(words in str(error) for words in _OVERFLOWS)
                if is_aside or not (is_over and self._shorten(settings)):
                    raise
        # Ahead of need, so that the next question finds the shorter chat computed.
        asked = _retention(settings).token_limits.post_instructions
        limit = min(asked or _USUAL_TOKENS, service.max_tokens * 7 // 8)
        if run.prompt_tokens > limit and not is_aside:
            self._shorten(settings)
        return events

    def _shorten(self, settings: LiveSettings, least: int = 1) -> bool:
        """Many go at once, because all that stays must then be computed again."""
        loose = [item for item in self.items if item.role != "system"]
        if settings.truncation == "disabled" or len(loose) <= least:
            return False
        ratio = _retention(settings).retention_ratio
        cut = min(max(1, len(loose) - int(len(loose) * ratio)), len(loose) - least)
        # A chat must go on from a user's turn, and not from an answer or a call's result.
        starts = [at for at, item in enumerate(loose) if item.role == "user" and at]
        starts += [len(loose)] * (not least)
        for item in loose[: min(starts, key=lambda at: (at < cut, abs(at - cut)), default=0)]:
            self.remove(item, "truncated")
        return bool(starts)


def _retention(settings: LiveSettings) -> Retention:
    return settings.truncation if isinstance(settings.truncation, Retention) else Retention()


def _messages(settings: LiveSettings, items: Sequence[LiveItem]) -> list[Utterance]:
    """A user's items in a row make one message, whose prompt then only ever grows at its end."""
    messages = [Utterance("system", settings.instructions)] if settings.instructions else []
    for item in items:
        fields, last = item.fields, messages[-1] if messages else Utterance("")
        if fields["type"] == "function_call_output":
            messages.append(Utterance("tool", fields["output"], call_id=fields["call_id"]))
        elif fields["type"] == "function_call":
            caller = messages.pop() if last.role == "assistant" else Utterance("assistant")
            call = Call(fields["call_id"], fields["name"], fields["arguments"])
            messages.append(replace(caller, calls=[*caller.calls, call]))
        elif parts := item.parts:
            if item.role == last.role == "user":
                if isinstance(parts[0], str) and isinstance(last.content[-1], str):
                    parts[0] = "\n" + parts[0]
                parts = [*messages.pop().content, *parts]
            messages.append(Utterance(fields["role"], parts))
    if not messages:
        raise RequestError("The conversation is empty, so there is nothing to answer.")
    return messages
