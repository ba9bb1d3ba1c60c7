"""Takes a step's hidden states through the head: to sample from, and to inspect prompts."""

from collections.abc import Iterator
from collections.abc import Sequence as Many

import numpy as np
import torch

from dynamo_mm.engine.sequence import Chunk, Inspector, Sequence
from dynamo_mm.kernels.staging import to_device
from dynamo_mm.models.interface import Decoder

# The logits of a whole chunk would take gigabytes.
_ROWS_AT_ONCE = 256


def logits_in_slices(decoder: Decoder, hidden: torch.Tensor) -> Iterator[torch.Tensor]:
    """Every rank of a group must cut alike, since they exchange each slice."""
    slices = hidden.split(_ROWS_AT_ONCE) if hidden.shape[0] > _ROWS_AT_ONCE else [hidden]
    return map(decoder.logits, slices)


class HeadPlan:
    """`wanted` has, for each chunk, the tokens that are inspected and then those it samples at."""

    def __init__(self, chunks: Many[Chunk]) -> None:
        self.wanted: list[int] = []
        self.ends: list[int] = []  # these are places in `wanted`
        self._inspected: list[tuple[Inspector, Sequence, int, range]] = []
        at = 0
        for sequence, start, end, _, draft in chunks:
            inspector = sequence.inspector
            if inspector and (rows := range(*inspector.tokens.searchsorted([start, end]).tolist())):
                self._inspected.append((inspector, sequence, len(self.wanted), rows))
                self.wanted += (inspector.tokens[rows.start : rows.stop] + at - start).tolist()
            at += end - start
            if end >= sequence.known and (sequence.sampling or sequence.exports):
                self.ends += range(len(self.wanted), len(self.wanted) + 1 + len(draft))
                self.wanted += range(at - 1 - len(draft), at)

    def run(self, decoder: Decoder, hidden: torch.Tensor) -> torch.Tensor:
        """The logits of the chunks that end their sequences. Others go to the inspectors."""
        kept, first, ends = [], 0, np.array(self.ends, np.int64)
        for logits in logits_in_slices(decoder, hidden):
            last = first + len(logits)
            for inspector, sequence, place, rows in self._inspected:
                low, high = max(place, first), min(place + len(rows), last)
                if low < high:
                    inspector.take(sequence, rows[low - place], logits[low - first : high - first])
            if self._inspected:
                own = ends[(first <= ends) & (ends < last)] - first
                logits = logits[to_device(own, logits.device)]
            kept.append(logits)
            first = last
        return kept[0] if len(kept) == 1 else torch.cat(kept)
