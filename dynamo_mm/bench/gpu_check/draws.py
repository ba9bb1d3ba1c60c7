"""Checks sampled batches, on the device and at the model's real vocabulary."""

from collections.abc import Iterator
from dataclasses import replace

import torch
import transformers as tf

from dynamo_mm.bench.gpu_check import subject
from dynamo_mm.bench.gpu_check.runners import Ours
from dynamo_mm.engine.noise import Draw, Noise, select_noise
from dynamo_mm.protocol.request import Prompt, Sampling

USUAL = Sampling(1, temperature=0.8, top_k=50, top_p=0.9)
_KINDS = (
    USUAL,
    Sampling(1, temperature=1.0),
    Sampling(1, temperature=1.2, top_p=0.8),
    Sampling(1, temperature=0.7, min_p=0.05),
)
_BATCH = 32
# Sums in another order can move the edge of a nucleus by this much probability.
_EDGE_MASS = 1e-3
# With 3 degrees of freedom, a fair generator passes this once in a million runs.
_CHI_SQUARED_LIMIT = 31


@torch.inference_mode()
def faults(ours: Ours, device: torch.device, vocabulary: int) -> list[str]:
    noise = select_noise(device, vocabulary)
    logits = 3 * torch.randn(_BATCH, vocabulary, generator=torch.Generator().manual_seed(0))
    draws = [(replace(_KINDS[row % len(_KINDS)], seed=row), 7) for row in range(_BATCH)]
    return [
        *_filter_faults(noise, logits.to(device), draws),
        *_distribution_faults(noise, device, vocabulary),
        *_engine_faults(ours),
    ]


def _filter_faults(noise: Noise, logits: torch.Tensor, draws: list[Draw]) -> Iterator[str]:
    scores = noise(logits.clone(), draws)
    alone = [noise(row[None].clone(), [draw]) for row, draw in zip(logits, draws, strict=True)]
    if not torch.equal(scores, torch.cat(alone)):
        yield "a draw depends on its batch"
    rows = zip(logits.cpu(), scores.isfinite().cpu(), draws, strict=True)
    if any(_misjudged_mass(row, kept, draw[0]) > _EDGE_MASS for row, kept, draw in rows):
        yield "the filters keep other tokens than those of transformers"


def _misjudged_mass(logits: torch.Tensor, kept: torch.Tensor, sampling: Sampling) -> float:
    scaled = logits[None].double() / sampling.temperature
    filters = [
        tf.TopKLogitsWarper(sampling.top_k or len(logits)),
        tf.TopPLogitsWarper(sampling.top_p),
        tf.MinPLogitsWarper(sampling.min_p),
    ]
    expected = tf.LogitsProcessorList(filters)(None, scaled)[0].isfinite()
    return float(scaled[0].softmax(0)[kept != expected].sum())


def _distribution_faults(noise: Noise, device: torch.device, vocabulary: int) -> Iterator[str]:
    # Every token has its own noise, so each four of a row stand for one draw.
    four, copies = torch.tensor([0.0, 1.0, -1.0, 0.5]), vocabulary // 4
    logits = four.repeat(_BATCH, copies + 1)[:, :vocabulary].contiguous().to(device)
    sampling = Sampling(1, temperature=0.7)
    scores = noise(logits, [(replace(sampling, seed=row % 2), row // 2) for row in range(_BATCH)])
    drawn = scores[:, : 4 * copies].unflatten(1, (-1, 4)).argmax(2).cpu()
    expected = drawn.numel() * (four / sampling.temperature).softmax(0)
    counts = drawn.flatten().bincount(minlength=4)
    if ((counts - expected) ** 2 / expected).sum() > _CHI_SQUARED_LIMIT:
        yield "the draws do not follow the softmax"
    if len(drawn.unique(dim=0)) < _BATCH:
        yield "two seeds or positions give the same draws"


def _engine_faults(ours: Ours) -> Iterator[str]:
    sampling = Sampling(8, temperature=5.0, top_k=4, logprobs=4)
    tokens = ours.answer(Prompt(subject.plain_ids(16)), sampling, _BATCH)
    ranks = {sum(value > (t.logprob or 0) for _, value in t.top_logprobs) for t in tokens}
    if max(ranks) >= sampling.top_k:
        yield "the engine drew a token outside its top-k"
    if ranks == {0}:
        yield "the engine drew only the likeliest tokens"
