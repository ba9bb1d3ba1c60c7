"""Attention with windows, chunks, spans, gates, soft caps, a partial rotary and shared KV."""

import pytest
import torch

from dynamo_mm.kernels import AttentionBatch, Reach
from dynamo_mm.kernels.reference import normalize, rotate
from tests.kernels.oracle import LONG, assert_close, place, randn, random_norm, random_rotary

HEADS, KV_HEADS = 4, 2
SPANS = (range(3, 30), range(36, 50))
STEPS = ([33, 30], [LONG - 35, 20], [1, 1], [1, 1])
CASES = {
    "window": {"reach": Reach(window=21)},
    "window of one": {"reach": Reach(window=1)},
    "chunk": {"reach": Reach(chunk=25)},
    "spans": {"reach": Reach(two_way=True)},
    "spans in a window": {"reach": Reach(window=9, two_way=True)},
    "gates and a cap": {"gated": True, "soft_cap": 1.5},
    "shared": {"reach": Reach(window=40), "writes": False, "gated": True},
}


class Subject:
    """Two sequences in a pool that starts as NaN, and whose blocks out of reach are taken away."""

    def __init__(self, kernels, head_dim, block_size, options):
        self.kernels, self.block_size, self.options = kernels, block_size, options
        self.reach = options.get("reach", Reach())
        self.norms = [random_norm(head_dim, "rms") for _ in "qkv"]
        self.settings = HEADS, KV_HEADS, head_dim, head_dim**-0.5, *self.norms
        self.queries = randn(2, LONG, HEADS, 1 + options.get("gated", 0), head_dim)
        self.fresh = randn(2, LONG, 2, KV_HEADS, head_dim)
        self.rotary = random_rotary(LONG, head_dim // 4)
        self.ends = torch.arange(1, LONG + 1, dtype=torch.int32)
        for span in SPANS:
            self.ends[span.start : span.stop] = span.stop

    def expected(self, sequence):
        q, (k, v) = self.queries[sequence, :, :, 0], self.fresh[sequence].unbind(1)
        q, k, v = (normalize(x, norm) for x, norm in zip((q, k, v), self.norms, strict=True))
        k, v = (x.repeat_interleave(HEADS // KV_HEADS, 1) for x in (rotate(k, self.rotary), v))
        scores = torch.einsum("qhd,khd->hqk", rotate(q, self.rotary), k) * self.settings[3]
        if cap := self.options.get("soft_cap"):
            scores = cap * torch.tanh(scores / cap)
        query, key, reach = torch.arange(LONG)[:, None], torch.arange(LONG), self.reach
        seen = key < self.ends[:, None] if reach.two_way else key <= query
        if reach.window:
            seen &= query - key < reach.window
        if reach.chunk:
            seen &= query // reach.chunk == key // reach.chunk
        out = torch.einsum("hqk,khd->qhd", scores.masked_fill(~seen, -torch.inf).softmax(-1), v)
        if self.options.get("gated"):
            out *= self.queries[sequence, :, :, 1].sigmoid()
        return out.flatten(1)

    def run(self, steps):
        kernels, size, count = self.kernels, self.block_size, LONG // self.block_size + 1
        shape = (2 * count, 1, 2, KV_HEADS, size, self.settings[2])
        pool = place(kernels, torch.full(shape, torch.nan))
        tables = torch.randperm(2 * count).view(2, -1).tolist()
        attend = kernels.attention(*self.settings, **self.options)
        write = kernels.attention(*self.settings, reads=False)
        done, outputs = [0, 0], ([], [])
        for step in steps:
            own = [(i, slice(done[i], done[i] + n)) for i, n in enumerate(step) if n]
            for i, part in own:
                for index in range(self.reach.first_key(part.start) // size):
                    if tables[i][index] >= 0:
                        pool[tables[i][index]], tables[i][index] = torch.nan, -1
                done[i] = part.stop
            q, kv = (
                place(kernels, torch.cat([x[i, part].flatten(1) for i, part in own]))
                for x in (self.queries, self.fresh)
            )
            rotary, ends = (
                torch.cat([x[part] for _, part in own]).to(kernels.device)
                for x in (self.rotary, self.ends)
            )
            counts = [n for n in step if n]
            where = [part.stop for _, part in own], [tables[i] for i, _ in own], size
            batch = AttentionBatch.build(counts, *where, kernels.device, ends)
            if not attend.writes:
                write.reach = attend.reach
                write(kv, rotary, pool, 0, batch)
            out = attend(torch.cat([q, kv], 1) if attend.writes else q, rotary, pool, 0, batch)
            for (i, _), part in zip(own, out.split(counts), strict=True):
                outputs[i].append(part)
        return [torch.cat(parts) for parts in outputs if parts]


@pytest.mark.parametrize(("head_dim", "block_size"), [(32, 16), (24, 5)])
@pytest.mark.parametrize("case", CASES)
def test_each_query_sees_its_reach_and_no_freed_block(kernels, case, head_dim, block_size):
    subject = Subject(kernels, head_dim, block_size, CASES[case])
    for sequence, actual in enumerate(subject.run(STEPS)):
        assert_close(actual, subject.expected(sequence)[: len(actual)])


@pytest.mark.parametrize(("head_dim", "block_size"), [(32, 16), (24, 5)])
@pytest.mark.parametrize("case", ["window", "chunk", "gates and a cap"])
def test_the_native_bits_ignore_chunking(native, set_threads, case, head_dim, block_size):
    subject = Subject(native, head_dim, block_size, CASES[case])
    set_threads(1)
    (whole,) = subject.run([[LONG, 0]])
    set_threads(2)
    for steps in ([[1, 0]] * LONG, STEPS):
        assert torch.equal(subject.run(steps)[0], whole)
