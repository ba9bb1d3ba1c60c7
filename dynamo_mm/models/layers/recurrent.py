"""What the mixers with a recurrent state share: taking states through a step, and a convolution."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from dynamo_mm.config.engine import STEPPED_TOKENS
from dynamo_mm.kernels import CacheView
from dynamo_mm.kernels.batch import HEADER_COLUMNS
from dynamo_mm.kernels.operations import Operation, Values
from dynamo_mm.kernels.staging import to_device

# It bounds the scratch memory, since each sequence's state is copied.
_SEQUENCES_AT_ONCE = 16

# Takes inputs [sequences, tokens, width] and float32 states [sequences, values], which are zeros
# at a sequence's start. It advances the states in place, and returns [sequences, tokens, width'].
Advance = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


@dataclass(eq=False)
class Scan(Operation):
    """Reads each state from one slot and writes it to another, so a step may be repeated."""

    advance: Advance
    longest_run: int  # the most tokens that `advance` takes at once
    source: str
    target: str
    width: int  # of the target
    group: int
    layer: int

    uses_cache = True

    def run(self, values: Values, caches: Sequence[CacheView]) -> None:
        x, (pool, batch) = values[self.source], caches[self.group]
        states, out = pool[:, self.layer], x.new_empty(len(x), self.width)
        singles = batch.table
        if batch.max_query_len > 1 or (x.is_cpu and len(x) == 1 and batch.host_table[0, 2]):
            is_single = (batch.host_table[:, 1] == 1) & (len(x) > 1)
            singles = singles[to_device(np.flatnonzero(is_single), x.device)]
            for first, count, _, source, target in batch.host_table[~is_single].tolist():
                state = (
                    states[target].zero_() if source < 0 else states[target].copy_(states[source])
                )
                length = 1 if x.is_cpu and count <= STEPPED_TOKENS else self.longest_run
                for start in range(first, first + count, length):
                    run = slice(start, min(start + length, first + count))
                    out[run] = self.advance(x[None, run], state[None])[0]
        for at in range(0, len(singles), _SEQUENCES_AT_ONCE):
            self._decode(singles[at : at + _SEQUENCES_AT_ONCE].long(), x, states, out)
        values[self.target] = out

    def _decode(
        self, table: torch.Tensor, x: torch.Tensor, states: torch.Tensor, out: torch.Tensor
    ) -> None:
        """It reads the table only on the device, so a CUDA graph can hold it."""
        rows, is_padding = table[:, 0], table[:, 2] == 0
        sources, targets = table[:, HEADER_COLUMNS:].T
        state = states.index_select(0, sources.clamp(min=0)).masked_fill_(sources[:, None] < 0, 0)
        result = self.advance(x.index_select(0, rows)[:, None], state)
        out.index_copy_(0, rows, result[:, 0].to(out.dtype))
        states.index_copy_(0, targets.masked_fill(is_padding, len(states) - 1), state)


def convolve(
    inputs: torch.Tensor, recent: torch.Tensor, taps: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    """A causal convolution of each channel, and SiLU, in float32.

    `inputs` is [sequences, tokens, width], and `taps` is [width, 1, kernel]. `recent` is the part
    of the states with the last `kernel - 1` inputs, and is advanced.
    """
    length, width = inputs.shape[1:]
    recent = recent.unflatten(1, (-1, width))
    window = torch.cat([recent, inputs.float()], dim=1)
    recent.copy_(window[:, length:])
    first, *rest = taps[:, 0].T.contiguous()
    total = window[:, :length] * first
    for shift, tap in enumerate(rest, 1):
        total.addcmul_(window[:, shift : shift + length], tap)
    return F.silu(total if bias is None else total.add_(bias))
