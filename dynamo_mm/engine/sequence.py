"""One job's progress through its tokens."""

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dynamo_mm.config.engine import MOST_DRAFTS
from dynamo_mm.engine.token_layout import TokenLayout
from dynamo_mm.protocol.blocks import BlockHashes
from dynamo_mm.protocol.messages import Compute
from dynamo_mm.protocol.request import Findings, Sampling

if TYPE_CHECKING:
    from dynamo_mm.engine.bad_words import BadWords
    from dynamo_mm.engine.grammar import Grammar


@dataclass(slots=True)
class Table:
    """A sequence's blocks in one cache group."""

    blocks: list[int]
    published: int  # leading blocks that came from the prefix cache, or were offered to it
    first: int = 0  # it has given up those before
    claim: int = 0

    def block_for(self, index: int) -> int:
        """Just after admission, the one that stands for this place in the chain of hashes."""
        return self.blocks[index]


class Inspector(ABC):
    """Finds what a task wants to know about its prompt, while the chunks are computed."""

    first = 0  # from this token on, cached KV is of no use
    tokens = np.empty(0, np.int64)  # those whose logits it needs, rising

    def take(self, sequence: "Sequence", place: int, rows: Any) -> None:  # noqa: B027
        """The logits of `tokens` from that place on. After a fault, the same may come again."""

    @abstractmethod
    def conclude(self, sequence: "Sequence") -> Findings: ...


class Sequence:
    """
    0 ............ computed ............ known
    |  KV exists      |   still to run     |  the last known token's logits give the next one
    """

    def __init__(
        self,
        command: Compute,
        block_size: int,
        two_way_tokens: Collection[int] = (),
        *,
        share_blocks: bool,
    ) -> None:
        self.job = command.job
        self.prompt_length = command.prompt.length
        self.prompt = command.prompt  # before pruning, so alike on every worker
        self.layout = TokenLayout(command.prompt, two_way_tokens)
        self.output = list(command.output)
        self.adapter = command.prompt.adapter
        self.standing = command.prompt.standing
        self.party = self.standing.party
        # In the stores, for later requests. A speech model's KV is little work from its tile.
        self.keeps_blocks = share_blocks and command.prompt.sound is None
        # The choices of one request share their prompt's blocks even when requests don't.
        scope = "" if share_blocks else command.request
        self.hashes = BlockHashes(command.prompt, block_size, scope)
        self.grammar: Grammar | None = None
        self.bad_words: BadWords | None = None
        self.is_cornered = False  # they leave it no next token, so it ends
        # Its task sets these.
        self.sampling: Sampling | None = None
        self.inspector: Inspector | None = None  # until its findings have been reported
        self.exports = self.awaits_kv = False
        self.arrived = time.monotonic()

        self.started = self.ended = False
        self.has_displaced = False  # another one, to make room for itself
        self.is_pinned = False  # while its KV is on its way to or from another worker
        self.holds_tiles = False
        self.fetch: object = None  # the reads from its sources, while it waits for them
        self.fetched = Counter[str]()  # what they brought, by the names in `FETCHED`
        self.cached_tiles = 0
        self.unread = 0  # tokens that a launched step samples, which `output` does not have yet
        self.computed = 0
        self.replays = 0  # drafts that were right, in a step whose recurrent state was not
        self.tables: list[Table] = []  # by cache group, while it holds blocks
        self.resume_points: list[int] = []  # rising; a chunk ends at each, to leave a snapshot
        self.arena_rows: np.ndarray | None = None  # where each of the layout's rows is stored

    @property
    def known(self) -> int:
        return self.prompt_length + len(self.output) + self.unread

    @cached_property
    def allowed_ids(self) -> np.ndarray:
        return np.array(self.sampling.allowed_token_ids if self.sampling else (), np.int64)

    @property
    def is_decoding(self) -> bool:
        return self.sampling is not None and self.known - self.computed == 1 + self.replays

    @property
    def is_streaming(self) -> bool:
        return bool(self.output and self.sampling and self.sampling.is_paced and self.is_decoding)

    @property
    def is_at_limit(self) -> bool:
        generated = len(self.output) + self.unread
        return self.sampling is not None and generated >= self.sampling.max_tokens


class Chunk(NamedTuple):
    """The tokens of one sequence that one step computes."""

    sequence: Sequence
    start: int
    end: int
    samples: bool
    draft: tuple[int, ...] = ()  # its last tokens, beyond those that are known

    @property
    def is_prefill(self) -> bool:
        count = self.end - self.start
        return count > (1 + MOST_DRAFTS if self.start >= self.sequence.prompt_length else 1)

    def without_draft(self) -> "Chunk":
        return Chunk(self.sequence, self.start, self.end - len(self.draft), self.samples)
