"""Cuts a step's sequences at fixed token counts, for layers that work span by span."""

from collections.abc import Iterator

import numpy as np

from dynamo_mm.errors import StartupError
from dynamo_mm.kernels import AttentionBatch
from dynamo_mm.kernels.batch import HEADER_COLUMNS


def cut(batch: AttentionBatch, span: int) -> Iterator[tuple[int, range, np.ndarray]]:
    """Each run of tokens within one span: its first row, its positions, its sequence's blocks."""
    for entry in batch.host_table:
        row, count, end = entry[:HEADER_COLUMNS].tolist()
        start = end - count
        while start < end:
            positions = range(start, min(end, start - start % span + span))
            yield row, positions, entry[HEADER_COLUMNS:]
            row, start = row + len(positions), positions.stop


def within_spans(batch: AttentionBatch, span: int) -> AttentionBatch:
    """The same tokens, with each span a sequence of its own that sees no earlier one."""
    size = batch.block_size
    if span % size:
        raise StartupError(
            f"kv_cache_config.tokens_per_block is {size}, but it must divide the model's "
            f"attention_chunk_size of {span}"
        )
    if batch.host_table[:, HEADER_COLUMNS - 1].max() <= span:
        return batch
    counts, contexts, tables = [], [], []
    for _, positions, blocks in cut(batch, span):
        first = positions.start - positions.start % span
        counts.append(len(positions))
        contexts.append(positions.stop - first)
        tables.append(blocks[first // size : (first + span) // size].tolist())
    return AttentionBatch.build(counts, contexts, tables, size, batch.table.device)
