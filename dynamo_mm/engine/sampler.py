"""Turns logits into tokens, on the device that holds them."""

import hashlib
import math
from collections.abc import Sequence as Many
from dataclasses import dataclass

import torch

from dynamo_mm.engine import transcript
from dynamo_mm.engine.sequence import Chunk, Sequence
from dynamo_mm.protocol.request import Sampling, Token

# Below this, dividing by the temperature overflows and the result is the argmax anyway.
_GREEDY_TEMPERATURE = 1e-5
# On a CPU, sorting the whole vocabulary takes milliseconds, and this many nearly always suffice.
_NUCLEUS_GUESS = 512


def needs_history(sequence: Sequence) -> bool:
    """Whether its next token cannot be sampled before its last one has been read."""
    return sequence.sampling is not None and (
        sequence.grammar is not None
        or sequence.sampling.transcript is not None
        or _has_penalties(sequence.sampling)
    )


def _has_penalties(sampling: Sampling) -> bool:
    return bool(
        sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
    )


@dataclass
class Sampled:
    """Results that may still be on their way from the device."""

    device_token_ids: torch.Tensor
    _token_ids: torch.Tensor
    _scores: torch.Tensor
    _logprobs: dict[int, tuple[torch.Tensor, ...]]

    def read(self) -> list[Token | None]:
        """None stands for a row in which no token has a finite score."""
        tokens: list[Token | None] = []
        pairs = zip(self._token_ids.tolist(), self._scores.tolist(), strict=True)
        for row, (token_id, score) in enumerate(pairs):
            if not math.isfinite(score):
                tokens.append(None)
            elif row in self._logprobs:
                chosen, values, ids = self._logprobs[row]
                top = tuple(zip(ids.tolist(), values.tolist(), strict=True))
                tokens.append(Token(token_id, None, chosen.item(), top))
            else:
                tokens.append(Token(token_id))
        return tokens


class Sampler:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._generator = torch.Generator(device)

    def sample(self, logits: torch.Tensor, chunks: Many[Chunk]) -> Sampled:
        """One row of `logits` per chunk; they are overwritten."""
        reported: dict[int, tuple[torch.Tensor, int]] = {}
        for row, (sequence, _, position, _) in enumerate(chunks):
            sampling = sequence.sampling
            assert sampling is not None
            if sampling.logprobs is not None:
                # Logprobs are the model's own, before any option changes them.
                reported[row] = logits[row].log_softmax(-1), sampling.logprobs
            self._adjust(logits, row, sequence, sampling, position)
            if sampling.temperature >= _GREEDY_TEMPERATURE:
                self._perturb(logits[row], sampling, position)

        scores, token_ids = _row_maxima(logits)
        logprobs = {
            row: tuple(map(_to_host, (values[token_ids[row, None]], *values.topk(count))))
            for row, (values, count) in reported.items()
        }
        return Sampled(token_ids, _to_host(token_ids), _to_host(scores), logprobs)

    def _adjust(
        self, logits: torch.Tensor, row: int, sequence: Sequence, sampling: Sampling, position: int
    ) -> None:
        if _has_penalties(sampling):
            self._penalize(logits[row], sequence, sampling)
        if sampling.logit_bias:
            token_ids, biases = zip(*sampling.logit_bias, strict=True)
            logits[row, self._tensor(token_ids)] += self._tensor(biases, torch.float32)
        if sampling.transcript is not None:
            transcript.follow(sampling.transcript, logits[row], sequence.output)
        may_stop = position - sequence.prompt_length >= sampling.min_tokens
        if sequence.grammar is not None:
            forbidden = sequence.grammar.forbidden()
            if not may_stop:
                complete = forbidden.copy()
                forbidden[list(sampling.stop_token_ids)] = True
                # A grammar that allows nothing more wins over `min_tokens`.
                forbidden = complete if forbidden.all() else forbidden
            mask = torch.from_numpy(forbidden[: logits.shape[1]]).to(self._device)
            logits[row].masked_fill_(mask, -math.inf)
        elif not may_stop:
            logits[row, self._tensor(sampling.stop_token_ids)] = -math.inf

    def _penalize(self, logits: torch.Tensor, sequence: Sequence, sampling: Sampling) -> None:
        output = self._tensor(sequence.output)
        if sampling.repetition_penalty != 1:
            seen = torch.cat([self._tensor(sequence.prompt_ids), output])
            values, penalty = logits[seen], sampling.repetition_penalty
            logits[seen] = torch.where(values > 0, values / penalty, values * penalty)
        token_ids, counts = output.unique(return_counts=True)
        logits[token_ids] -= sampling.presence_penalty + sampling.frequency_penalty * counts

    def _perturb(self, logits: torch.Tensor, sampling: Sampling, position: int) -> None:
        """Add Gumbel noise, after which the argmax is a sample.

        The noise depends on the seed and the position alone, so a moved request continues as it
        would have; and rounding changes the token only where two scores nearly tie.
        """
        logits.sub_(logits.max()).div_(sampling.temperature)
        if 0 < sampling.top_k < len(logits):
            _keep_from(logits, logits.topk(sampling.top_k).values[-1])
        if sampling.top_p < 1:
            _keep_from(logits, _nucleus_floor(logits, sampling.top_p))
        if sampling.min_p > 0:
            _keep_from(logits, math.log(sampling.min_p))
        seed = hashlib.sha256(f"{sampling.seed} {position}".encode()).digest()
        self._generator.manual_seed(int.from_bytes(seed[:8], "little"))
        uniform = torch.rand(len(logits), generator=self._generator, device=self._device)
        logits.sub_(uniform.clamp_(min=1e-20).log_().neg_().log_())

    def _tensor(self, values: object, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return torch.tensor(values, dtype=dtype).to(self._device, non_blocking=True)


def _keep_from(logits: torch.Tensor, floor: torch.Tensor | float) -> None:
    logits.masked_fill_(logits < floor, -math.inf)


def _nucleus_floor(logits: torch.Tensor, top_p: float) -> torch.Tensor:
    """The lowest logit among the fewest tokens whose probabilities reach `top_p`."""
    total = logits.logsumexp(-1)
    guess = len(logits) if logits.is_cuda else min(_NUCLEUS_GUESS, len(logits))
    for count in (guess, len(logits)):
        best = logits.topk(count).values
        mass = (best - total).exp().cumsum(-1)
        if count == len(logits) or mass[-1] >= top_p:
            break
    return best[(mass < top_p).sum(0, keepdim=True).clamp(max=count - 1)]


def _row_maxima(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if logits.is_cuda:
        scores, token_ids = logits.max(-1)
        return scores, token_ids
    # numpy's argmax is vectorised and torch's is not. Both take NaN for the largest value.
    token_ids = torch.from_numpy(logits.numpy().argmax(-1))
    return logits.gather(1, token_ids[:, None])[:, 0], token_ids


def _to_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to("cpu", non_blocking=True)
