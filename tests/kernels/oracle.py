"""Inputs that every dtype holds exactly, and answers computed the long way in float32."""

import os

import torch

from dynamo_mm.kernels import AttentionBatch, Norm, Weight
from dynamo_mm.kernels.backend import Kernels
from dynamo_mm.kernels.ggml import BLOCK_TYPES, block_weight
from dynamo_mm.kernels.reference import normalize, rotate
from dynamo_mm.kernels.weight import LARGEST_INT16, pack_nibbles

REFERENCE = Kernels(torch.device("cpu"), torch.float32, "reference")
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
# Enough tokens to cross the kernels' tiles. Triton's are narrower, and its interpreter is slow.
LONG = 67 if INTERPRETED else 291
RELATIVE_ERROR = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def randn(*shape, scale=1.0):
    return (torch.randn(*shape) * scale).bfloat16().float()


def place(kernels, x):
    return x.to(kernels.device, kernels.dtype, copy=True)


def random_norm(width, kind):
    if kind is None:
        return None
    return Norm(1 + randn(width, scale=0.2), randn(width) if kind == "layer" else None, 1e-5, kind)


def random_weight(format, outputs, inputs, group, has_zeros=False, shuffled=False):
    count = 16 if format == "int4" else 256
    shape = (outputs, -(-inputs // group))
    data = torch.randint(count, (outputs, inputs), dtype=torch.uint8)
    if format == "int16":
        data, count = torch.randint(-LARGEST_INT16, LARGEST_INT16, data.shape).short(), 1 << 15
    if format == "fp8":
        data = (64 * torch.randn(outputs, inputs)).to(torch.float8_e4m3fn).view(torch.uint8)
    return Weight(
        format,
        pack_nibbles(data) if format == "int4" else data,
        inputs,
        (0.5 + torch.rand(shape)) * 3 / count / inputs**0.5,
        torch.randint(min(count, 256), shape, dtype=torch.uint8) if has_zeros else None,
        group,
        torch.randperm(inputs) if shuffled else None,
    )


def random_blocks(type, outputs, inputs, near=1):
    """Random bytes, with scales that are finite and leave the products `near` a size."""
    weights, size, _ = BLOCK_TYPES[type]
    blocks = torch.randint(256, (outputs, inputs // weights, size), dtype=torch.uint8)
    if type == "MXFP4":
        blocks[..., 0] = blocks[..., 0] % 3 + 120
        return block_weight(blocks.flatten(1), type)
    at = 208 if type == "Q6_K" else 0
    count = 2 if type in ("Q4_1", "Q5_1", "Q4_K", "Q5_K") else 1
    shape = (*blocks.shape[:2], count)
    scales = (0.5 + torch.rand(shape)) * torch.randn(shape).sign()
    blocks[..., at : at + 2 * count] = scales.half().view(torch.uint8)
    typical = block_weight(blocks.flatten(1), type).dense(torch.float32).std() * inputs**0.5
    blocks[..., at : at + 2 * count] = (near * scales / typical).half().view(torch.uint8)
    return block_weight(blocks.flatten(1), type)


def random_rotary(tokens, head_dim):
    angles = 3 * torch.randn(tokens, head_dim // 2)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def assert_close(actual, expected, tolerance=None):
    """Compares against the size of a typical value, since sums cancel."""
    tolerance = tolerance or RELATIVE_ERROR[actual.dtype]
    typical = float(expected.square().mean().sqrt()) if expected.numel() else 0.0
    torch.testing.assert_close(
        actual.cpu().float(), expected, rtol=tolerance, atol=2 * tolerance * typical
    )


def plain_attention(qkv, rotary, heads, kv_heads, scale, causal, q_norm=None, k_norm=None):
    by_head = qkv.unflatten(1, (heads + 2 * kv_heads, -1))
    q, k, v = by_head.split([heads, kv_heads, kv_heads], dim=1)
    q, k = rotate(normalize(q, q_norm), rotary), rotate(normalize(k, k_norm), rotary)
    k, v = (part.repeat_interleave(heads // kv_heads, dim=1) for part in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * scale
    if causal:
        scores += torch.full_like(scores, -torch.inf).triu(1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1)


class Sequences:
    """Random sequences, fed through layer 1 of a pool that starts as NaN."""

    def __init__(self, kernels, lengths, heads, kv_heads, head_dim, block_size, norm=None):
        self.kernels, self.block_size = kernels, block_size
        self.qkv = [randn(n, (heads + 2 * kv_heads) * head_dim) for n in lengths]
        self.rotary = [random_rotary(n, head_dim) for n in lengths]
        norms = random_norm(head_dim, norm), random_norm(head_dim, norm)
        scale = head_dim**-0.5
        self.attention = kernels.attention(heads, kv_heads, head_dim, scale, *norms)
        self.expected = [
            plain_attention(qkv, rotary, heads, kv_heads, scale, True, *norms)
            for qkv, rotary in zip(self.qkv, self.rotary, strict=True)
        ]
        counts = [n // block_size + 2 for n in lengths]
        self.tables = [part.tolist() for part in torch.randperm(sum(counts)).split(counts)]
        shape = (sum(counts), 2, 2, kv_heads, block_size, head_dim)
        self.pool = place(kernels, torch.full(shape, torch.nan))

    def narrowed(self):
        """With a pool of 8 bits, whose unwritten scales are NaN."""
        *cells, head_dim = self.pool.shape
        self.pool = torch.empty(*cells, head_dim + 4, dtype=torch.int8)
        return self

    def run(self, *steps):
        """Starts afresh. A step gives each sequence's new tokens. Returns each one's outputs."""
        self.pool.fill_(torch.nan if self.pool.is_floating_point() else -1)
        done, outputs = [0] * len(self.qkv), [[] for _ in self.qkv]
        for step in steps:
            spans = {i: slice(done[i], done[i] + n) for i, n in enumerate(step) if n}
            query_lens = [n for n in step if n]
            batch = AttentionBatch.build(
                query_lens,
                [span.stop for span in spans.values()],
                [self.tables[i] for i in spans],
                self.block_size,
                self.kernels.device,
            )
            qkv = place(self.kernels, torch.cat([self.qkv[i][span] for i, span in spans.items()]))
            rotary = torch.cat([self.rotary[i][span] for i, span in spans.items()])
            out = self.attention(qkv, rotary.to(qkv.device), self.pool, 1, batch)
            for i, part in zip(spans, out.split(query_lens), strict=True):
                outputs[i].append(part)
                done[i] += len(part)
        return [torch.cat(parts) for parts in outputs if parts]
