"""Whom the running task works for, so that no call on the way to a decoder has to say."""

import sys
from contextvars import ContextVar
from dataclasses import dataclass, field

from dynamo_mm.media.memory import Claim, MemoryBudget
from dynamo_mm.protocol.fairness import Standing


@dataclass
class Requester:
    standing: Standing = field(default_factory=Standing)
    claim: Claim = field(default_factory=lambda: Claim(MemoryBudget(sys.maxsize), Standing()))
    origin: dict[str, str] = field(default_factory=dict)  # as in protocol/origin.py


REQUESTER: ContextVar[Requester] = ContextVar("requester")


def requester() -> Requester:
    return REQUESTER.get(None) or Requester()
