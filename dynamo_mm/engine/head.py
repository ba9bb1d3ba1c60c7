"""Takes a step's hidden states through the head: to sample from, and to inspect prompts."""

from collections.abc import Iterator
from collections.abc import Sequence as Many

import numpy as np
import torch

from dynamo_mm.engine.sequence import Chunk, Sequence
from dynamo_mm.kernels.staging import to_device
from dynamo_mm.models.interface import Decoder
from dynamo_mm.protocol.request import Scores

# The logits of a whole chunk would take gigabytes.
_ROWS_AT_ONCE = 256


def logits_in_slices(decoder: Decoder, hidden: torch.Tensor) -> Iterator[torch.Tensor]:
    """Every rank of a group must cut alike, since they exchange each slice."""
    return map(decoder.logits, hidden.split(_ROWS_AT_ONCE))


class HeadPlan:
    """`wanted` has, for each chunk, the tokens that are inspected and then those it samples at."""

    def __init__(self, chunks: Many[Chunk]) -> None:
        self.wanted: list[int] = []
        self.ends: list[int] = []  # these are places in `wanted`
        self._inspected: list[tuple[Sequence, int, range]] = []
        at = 0
        for sequence, start, end, _, draft in chunks:
            inspector = sequence.inspector
            if inspector and (rows := inspector.places(start, end)):
                self._inspected.append((sequence, len(self.wanted), rows))
                self.wanted += (inspector.tokens[rows.start : rows.stop] + at - start).tolist()
            at += end - start
            if end >= sequence.known and not sequence.pools:
                self.ends += range(len(self.wanted), len(self.wanted) + 1 + len(draft))
                self.wanted += range(at - 1 - len(draft), at)

    def run(self, decoder: Decoder, hidden: torch.Tensor) -> torch.Tensor:
        """The logits of the chunks that end their sequences. Others go to the inspectors."""
        kept, first, ends = [], 0, np.array(self.ends, np.int64)
        for logits in logits_in_slices(decoder, hidden):
            last = first + len(logits)
            for sequence, place, rows in self._inspected:
                low, high = max(place, first), min(place + len(rows), last)
                if low < high:
                    _inspect(sequence, rows[low - place], logits[low - first : high - first])
            if self._inspected:
                own = ends[(first <= ends) & (ends < last)] - first
                logits = logits[to_device(own, logits.device)]
            kept.append(logits)
            first = last
        return kept[0] if len(kept) == 1 else torch.cat(kept)


def _inspect(sequence: Sequence, first_row: int, logits: torch.Tensor) -> None:
    inspector, rows = sequence.inspector, slice(first_row, first_row + len(logits))
    assert inspector is not None
    if not isinstance(inspector.findings, Scores):
        inspector.add_states(first_row, logits.cpu().numpy())
        return
    scores = inspector.findings
    token_ids = sequence.layout.token_ids[inspector.tokens[rows] + 1].astype(np.int64)
    logprobs = logits.log_softmax(-1)
    own = logprobs.gather(1, to_device(token_ids[:, None], logits.device))
    best, ids = logprobs.topk(scores.alternative_ids.shape[1])
    scores.logprobs[rows] = torch.cat([own, best], 1).cpu().numpy()
    scores.alternative_ids[rows] = ids.cpu().numpy()
    scores.ranks[rows] = (logprobs > own).sum(1).cpu().numpy() + 1
    if np.isnan(scores.logprobs[rows]).any():
        raise FloatingPointError("the prompt's scores are not numbers")
