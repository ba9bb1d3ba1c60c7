"""Computes a conversation's prompt as it grows, and drops the frames that are not worth that."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

import torch
import torch.nn.functional as F

from dynamo_mm.api.http.endpoint import GENERATE
from dynamo_mm.api.realtime.body import LiveSettings
from dynamo_mm.api.realtime.conversation import Conversation, LiveItem
from dynamo_mm.api.realtime.line import LiveLine
from dynamo_mm.errors import RequestError
from dynamo_mm.media.parts import PreparedMedia
from dynamo_mm.protocol.request import TileData

_CELLS = 32  # along each side
_LEAST_CHANGE = 8  # of 255, in the mean colour of any one cell
_STALE_SECONDS = 1.0


def glance(media: PreparedMedia) -> torch.Tensor | None:
    tile = media.data[0]
    if not isinstance(tile, TileData) or tile.pixels is None or tile.pixels.ndim != 4:
        return None
    return F.adaptive_avg_pool2d(torch.from_numpy(tile.pixels[0].astype("f")), _CELLS)


class Camera:
    def __init__(
        self, line: LiveLine, conversation: Conversation, settings: Callable[[], LiveSettings]
    ) -> None:
        self._line, self._conversation, self._settings = line, conversation, settings
        self._waiting: dict[LiveItem, float] = {}  # frames, by when they came
        self._last: tuple[LiveItem, torch.Tensor] | None = None
        self._task: asyncio.Task[None] | None = None
        self._is_behind = False
        self._paid = 0  # tokens of the prompt that the key has been charged for
        self._paid_for: list[object] = []  # the settings and items that made that prompt

    def see(self, frame: LiveItem, look: torch.Tensor | None) -> None:
        """For an item that has just been added."""
        if look is not None:
            earlier, seen = self._last or (None, look)
            if earlier in self._conversation.items and (look - seen).abs().max() < _LEAST_CHANGE:
                self._conversation.remove(frame, "unchanged")
                return
            self._last = frame, look
        self._waiting[frame] = time.monotonic()
        self._drop_stale()
        self.catch_up()

    def catch_up(self) -> None:
        self._is_behind = True
        if self._task is None or self._task.done():
            self._task = self._line.begin(self._compute())

    def hand_over(self) -> None:
        """To an answer, which sees the frames that still wait."""
        self._drop_stale()
        self._waiting.clear()

    def _drop_stale(self) -> None:
        for frame, arrived in list(self._waiting.items())[:-1]:
            if time.monotonic() - arrived > _STALE_SECONDS:
                del self._waiting[frame]
                if frame in self._conversation.items:
                    self._conversation.remove(frame, "behind")

    async def _compute(self) -> None:
        conversation = self._conversation
        while self._is_behind or self._waiting:
            self._is_behind = False
            self._drop_stale()
            # One frame at a time, so that the later ones can still be dropped.
            if frame := next(iter(self._waiting), None):
                del self._waiting[frame]
            held = (at for at, item in enumerate(conversation.items) if item in self._waiting)
            items, settings = conversation.items[: next(held, None)], self._settings()
            # An answer would meet the same refusal, and then tell the client.
            with suppress(RequestError):
                async with self._line.running(settings.model, GENERATE, is_counted=False) as work:
                    made_of = [settings, *items]
                    has_only_grown = made_of[: len(self._paid_for)] == self._paid_for
                    work[1].paid_tokens = self._paid * has_only_grown
                    events = await conversation.start(*work, settings, items, answers=False)
                    self._is_behind |= not set(conversation.items).issuperset(items)
                    self._paid, self._paid_for = work[1].prompt_tokens, made_of
                    async for _ in events:
                        pass
