"""Replays decode steps as CUDA graphs, which saves launching hundreds of kernels from Python."""

import bisect
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from dynamo_mm.kernels import AttentionBatch, CacheView
from dynamo_mm.kernels.batch import block_size_of
from dynamo_mm.models.interface import Decoder, ModelShape, Step

Capture = Callable[[Callable[[], None]], Callable[[], None]]


def cuda_capture() -> Capture:
    """Graphs that are captured by one such function share their scratch memory."""
    pool = torch.cuda.graph_pool_handle()

    def capture(forward: Callable[[], None]) -> Callable[[], None]:
        forward()  # Triton compiles on first use, which a capture cannot contain
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
            forward()
        return graph.replay

    return capture


class _Graph(NamedTuple):
    caches: list[CacheView]
    replay: Callable[[], None]


class DecodeGraphs:
    """A batch runs in the smallest graph that holds it. Its spare rows write no KV."""

    def __init__(
        self,
        decoder: Decoder,
        pools: Sequence[torch.Tensor],
        shape: ModelShape,
        batch_sizes: Sequence[int],
        max_seq_len: int,
        capture: Capture,
    ) -> None:
        self._sizes = sorted(set(batch_sizes))
        largest, device = self._sizes[-1], pools[0].device
        self._token_ids = torch.zeros(largest, dtype=torch.int64, device=device)
        self._positions = self._token_ids.repeat(shape.position_axes, 1)
        self._logits = torch.empty(largest, shape.vocab_size, device=device)
        rows = torch.arange(largest, device=device)

        def build(size: int) -> _Graph:
            caches = [
                CacheView(
                    pool, AttentionBatch.for_graph(size, max_seq_len, block_size_of(pool), device)
                )
                for pool in pools
            ]
            step = Step(
                self._token_ids[:size], self._positions[:, :size], None, caches, rows[:size]
            )

            def forward() -> None:
                self._logits[:size] = decoder.logits(decoder.forward(step))

            return _Graph(caches, capture(forward))

        # Largest first, so that the smaller graphs fit in its scratch memory.
        self._graphs = {size: build(size) for size in reversed(self._sizes)}

    def covers(self, count: int) -> bool:
        return count <= self._sizes[-1]

    def run(
        self,
        token_ids: torch.Tensor,
        positions: torch.Tensor,
        context_lens: Sequence[int],
        block_tables: Sequence[Sequence[Sequence[int]]],
    ) -> torch.Tensor:
        """`block_tables` are by cache group. The logits are valid until the next call."""
        count = len(context_lens)
        graph = self._graphs[self._sizes[bisect.bisect_left(self._sizes, count)]]
        self._token_ids[:count] = token_ids
        self._positions[:, :count] = positions
        for (_, batch), tables in zip(graph.caches, block_tables, strict=True):
            batch.refill(context_lens, tables)
        graph.replay()
        return self._logits[:count]
