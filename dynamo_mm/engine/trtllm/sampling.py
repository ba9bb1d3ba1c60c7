"""From `Sampling` to `SamplingParams`, and from TensorRT-LLM's results to tokens."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from tensorrt_llm import SamplingParams
from tensorrt_llm.llmapi import GuidedDecodingParams

from dynamo_mm.errors import RequestError
from dynamo_mm.protocol.messages import Compute
from dynamo_mm.protocol.request import Sampling, Token

_NO_TOKEN = -1


def check(command: Compute, sampling: Sampling, arguments: Mapping[str, Any]) -> None:
    """Refuse what it would accept and then ignore. `arguments` are those of `LLM`."""
    refused = {
        "logit_bias": bool(sampling.logit_bias),
        "allowed_token_ids": bool(sampling.allowed_token_ids),
        "bad_words": bool(sampling.bad_words),
        "video_pruning_rate": any(item.dropped_rows for item in command.prompt.items),
    }
    _refuse(refused, "")
    if arguments["sampler_type"] == "TRTLLMSampler" and not arguments.get("speculative_config"):
        _refuse({"top_logprobs": bool(sampling.logprobs)}, " unless sampler_type is TorchSampler")
    else:
        refused = {
            "presence_penalty": sampling.presence_penalty != 0,
            "frequency_penalty": sampling.frequency_penalty != 0,
            "repetition_penalty": sampling.repetition_penalty != 1,
            "min_p": sampling.min_p != 0,
            "seed": sampling.seed_given and sampling.temperature > 0,
        }
        _refuse(refused, " unless sampler_type is TRTLLMSampler, without speculative decoding")
    if sampling.grammar is None:
        return
    if arguments["guided_decoding_backend"] != "llguidance":
        raise RequestError(
            "TensorRT-LLM cannot honour response_format, guided options or tools unless "
            "guided_decoding_backend is llguidance, which version 1.2 has only for models of text."
        )
    if command.output:
        raise RequestError("A worker was lost, and a structured answer cannot be resumed.", 500)


def _refuse(asked: Mapping[str, bool], condition: str) -> None:
    for name in filter(asked.__getitem__, asked):
        raise RequestError(f"TensorRT-LLM cannot honour {name}{condition}.", param=name)


def sampling_params(command: Compute, sampling: Sampling) -> SamplingParams:
    """A new object each time, since `generate_async` changes it."""
    done = len(command.output)
    stops, min_tokens = list(sampling.stop_token_ids), sampling.min_tokens - done
    # It holds back only `end_id` for min_tokens, but can leave that one out of the answer.
    holds_back = min_tokens > 0 and bool(stops)
    return SamplingParams(
        max_tokens=sampling.max_tokens - done,
        min_tokens=min_tokens if holds_back else None,
        end_id=stops[0] if holds_back else _NO_TOKEN,
        pad_id=0,
        stop_token_ids=None if holds_back else stops or None,
        include_stop_str_in_output=True,
        detokenize=False,
        temperature=sampling.temperature or None,
        top_k=sampling.top_k if sampling.temperature else 1,
        top_p=sampling.top_p if sampling.temperature else None,
        min_p=sampling.min_p or None,
        seed=sampling.seed % 2**64,
        presence_penalty=sampling.presence_penalty or None,
        frequency_penalty=sampling.frequency_penalty or None,
        repetition_penalty=sampling.repetition_penalty,
        prompt_ignore_length=command.prompt.length,  # OpenAI's penalties count only the answer
        logprobs=None if sampling.logprobs is None else max(sampling.logprobs, 1),
        guided_decoding=sampling.grammar and GuidedDecodingParams(grammar=sampling.grammar),
    )


class TokenReader:
    """Gives each token once. The stop rules are ours, so both engines end an answer alike."""

    def __init__(self, command: Compute, sampling: Sampling) -> None:
        self._sampling = sampling
        self._earlier = len(command.output)
        self._read = 0

    def read(self, output: Any) -> Iterator[Token]:
        """`output` is cumulative. The iterator ends early at a token with a finish reason."""
        while self._read < len(output.token_ids):
            token = self.token(output.token_ids[self._read])
            if self._sampling.logprobs is not None:
                token = self._with_logprobs(token, output.logprobs[self._read - 1])
            if self._read == len(output.token_ids) and output.finish_reason == "length":
                token = replace(token, finish_reason=token.finish_reason or "length")
            yield token
            if token.finish_reason:
                return
        if output.finish_reason == "stop":
            yield Token(self._sampling.stop_token_ids[0], "stop")

    def token(self, token_id: int) -> Token:
        self._read += 1
        sampling, count = self._sampling, self._earlier + self._read
        if token_id in sampling.stop_token_ids and count > sampling.min_tokens:
            return Token(token_id, "stop")
        return Token(token_id, "length" if count >= sampling.max_tokens else None)

    def _with_logprobs(self, token: Token, entry: Any) -> Token:
        if not isinstance(entry, dict):
            return replace(token, logprob=float(entry))
        if token.token_id not in entry:
            raise RequestError(
                "TensorRT-LLM gives no logprobs for a sampled token outside top_logprobs.",
                param="logprobs",
            )
        pairs = [(token_id, float(each.logprob)) for token_id, each in entry.items()]
        best = sorted(pairs, key=lambda pair: -pair[1])[: self._sampling.logprobs]
        return replace(token, logprob=dict(pairs)[token.token_id], top_logprobs=tuple(best))
