"""The bytes that each token stands for."""

from collections.abc import Callable
from typing import Any

_SPACE_MARK = "▁"  # SentencePiece's


def token_bytes(tokenizer: Any, decode: Callable[[list[int]], bytes]) -> list[bytes]:
    """`decode` is the `decode_bytes` of llguidance's form of the tokenizer."""
    # llguidance marks special tokens with the byte 0xFF, so it loses the token for that byte.
    spelt = [decode([token]) or b"\xff" for token in range(len(tokenizer))]
    for token_id, token in tokenizer.added_tokens_decoder.items():
        text = token.content
        # Gemma adds its runs of spaces with the mark, while DeepSeek's tags really contain it.
        if _SPACE_MARK in text and _SPACE_MARK not in tokenizer.decode([token_id]):
            text = text.replace(_SPACE_MARK, " ")
        spelt[token_id] = text.encode()
    return spelt
