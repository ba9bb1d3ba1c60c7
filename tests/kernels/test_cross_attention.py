import pytest
import torch

from dynamo_mm.kernels import AttentionBatch, Reach
from tests.kernels.oracle import LONG, assert_close, place, randn


@pytest.mark.parametrize(("head_dim", "block_size"), [(64, 32), (8, 6)])
def test_queries_see_all_that_was_written_and_change_nothing(kernels, head_dim, block_size):
    heads, lengths = 2, [LONG, LONG]
    count = (LONG + 50) // block_size + 1
    tables = torch.randperm(2 * count).view(2, count).tolist()
    pool = place(kernels, torch.full((2 * count, 2, 2, heads, block_size, head_dim), torch.nan))
    shape = heads, heads, head_dim, head_dim**-0.5
    write = kernels.attention(*shape, reads=False)
    read = kernels.attention(*shape, writes=False, reach=Reach(stop=LONG))

    def batch(query_lens, context_lens):
        return AttentionBatch.build(query_lens, context_lens, tables, block_size, kernels.device)

    first, second = (randn(length, 2 * heads * head_dim) for length in lengths)
    early, late = torch.cat([first[:35], second[:8]]), torch.cat([first[35:], second[8:]])
    write(place(kernels, early), None, pool, 1, batch([35, 8], [35, 8]))
    write(place(kernels, late), None, pool, 1, batch([LONG - 35, LONG - 8], lengths))
    written = pool.nan_to_num(7)

    for query_lens in ([1, 1], [40, 3]):
        queries = randn(sum(query_lens), heads * head_dim)
        out = read(place(kernels, queries), None, pool, 1, batch(query_lens, [LONG + 50, LONG + 3]))
        parts = zip(out.split(query_lens), queries.split(query_lens), (first, second), strict=True)
        for actual, q, rows in parts:
            k, v = rows.unflatten(1, (2, heads, -1)).unbind(1)
            scores = torch.einsum("qhd,khd->hqk", q.unflatten(1, (heads, -1)), k) * head_dim**-0.5
            assert_close(actual, torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1))
    assert torch.equal(pool.nan_to_num(7), written)
