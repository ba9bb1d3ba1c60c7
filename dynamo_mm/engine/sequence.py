"""One job's progress through its tokens."""

import time
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dynamo_mm.engine.token_layout import TokenLayout
from dynamo_mm.protocol.blocks import BlockHashes
from dynamo_mm.protocol.messages import Generate

if TYPE_CHECKING:
    from dynamo_mm.engine.grammar import Grammar


class Sequence:
    """
    0 ............ computed ............ known
    |  KV exists      |   still to run     |  the last known token's logits give the next one
    """

    def __init__(self, command: Generate, block_size: int, *, share_blocks: bool) -> None:
        self.job = command.job
        self.sampling = command.sampling
        self.prompt_length = command.prompt.length
        self.prompt_ids = command.prompt.token_ids  # before pruning, so alike on every worker
        self.layout = TokenLayout(command.prompt)
        self.output = list(command.output)
        # The choices of one request share their prompt's blocks even when requests don't.
        scope = "" if share_blocks else command.request
        self.hashes = BlockHashes(command.prompt, block_size, scope)
        self.grammar: Grammar | None = None
        self.arrived = time.monotonic()

        self.started = self.ended = False
        self.awaits_kv = command.expects_kv
        self.unread = 0  # tokens that a launched step samples, which `output` does not have yet
        self.computed = 0
        self.published = 0  # blocks
        self.suspect_until = 0  # tokens before this were part of a step that failed
        self.blocks: list[int] = []
        self.arena_rows: np.ndarray | None = None  # where each of the layout's rows is stored

    @property
    def known(self) -> int:
        return self.prompt_length + len(self.output) + self.unread

    @property
    def is_decoding(self) -> bool:
        return self.sampling is not None and self.known - self.computed == 1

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
