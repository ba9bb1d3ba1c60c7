"""A page of a worker with several ranks is rank 0's part, followed by each other rank's."""

import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from multiprocessing.connection import Connection

import numpy as np
import torch

from dynamo_mm.engine.tiers.page_bytes import PageBytes, Parts
from dynamo_mm.engine.tiers.source import Page
from dynamo_mm.protocol import codec
from dynamo_mm.transfer.interface import EMBEDDINGS


class GatheredPages(PageBytes):
    """It has connections of its own, so that no step waits behind a page."""

    def __init__(self, regions: Mapping[str, torch.Tensor], others: Sequence[Connection]) -> None:
        super().__init__(regions)
        self._others = others
        self._turn = threading.Lock()

    def get(self, page: Page) -> Parts:
        if page.region == EMBEDDINGS:
            return super().get(page)
        answers = self._ask(page, [None] * len(self._others))
        return [*super().get(page), *(np.frombuffer(answer, np.uint8) for answer in answers)]

    def fill(self, page: Page, load: Callable[[Parts], bool]) -> bool:
        if page.region == EMBEDDINGS:
            return super().fill(page, load)
        theirs = [np.empty(page.nbytes, np.uint8) for _ in self._others]
        if is_whole := super().fill(page, lambda own: load([*own, *theirs])):
            self._ask(page, theirs)
        return is_whole

    def _ask(self, page: Page, contents: Sequence[np.ndarray | None]) -> list[bytes]:
        with self._turn:
            for connection, content in zip(self._others, contents, strict=True):
                connection.send_bytes(codec.encode((tuple(page), content)))
            return [connection.recv_bytes() for connection in self._others]


def serve_pages(memory: PageBytes, leader: Connection) -> None:
    """On another rank: give or fill its part of each page, until rank 0 hangs up."""
    with leader, contextlib.suppress(EOFError, OSError):
        while True:
            fields, content = codec.decode(leader.recv_bytes())
            if content is None:
                leader.send_bytes(memory.get(Page(*fields))[0].data)
            else:
                memory.fill(Page(*fields), partial(_copy, content))
                leader.send_bytes(b"")


def _copy(content: np.ndarray, parts: Parts) -> bool:
    parts[0][:] = content
    return True
