"""Log probabilities, in the two shapes that OpenAI gives them."""

from collections.abc import Sequence
from typing import Any

from dynamo_mm.protocol.request import Token
from dynamo_mm.server.output.vocabulary import Vocabulary

_FLOOR = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def _finite(logprob: float | None) -> float:
    return logprob if logprob is not None and logprob > _FLOOR else _FLOOR


def chat_logprob(vocabulary: Vocabulary, token: Token) -> dict[str, Any]:
    def entry(token_id: int, logprob: float | None) -> dict[str, Any]:
        return {
            "token": vocabulary.name(token_id),
            "logprob": _finite(logprob),
            "bytes": list(vocabulary.bytes[token_id]),
        }

    alternatives = [entry(*pair) for pair in token.top_logprobs]
    return {**entry(token.token_id, token.logprob), "top_logprobs": alternatives}


def completion_logprobs(
    vocabulary: Vocabulary, tokens: Sequence[Token], offsets: Sequence[int]
) -> dict[str, Any]:
    return {
        "tokens": [vocabulary.name(token.token_id) for token in tokens],
        "token_logprobs": [_finite(token.logprob) for token in tokens],
        "top_logprobs": [
            {
                vocabulary.name(token_id): _finite(logprob)
                for token_id, logprob in (*token.top_logprobs, (token.token_id, token.logprob))
            }
            for token in tokens
        ],
        "text_offset": list(offsets),
    }
