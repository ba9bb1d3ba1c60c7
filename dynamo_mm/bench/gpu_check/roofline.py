"""The least work that a decoder must do, from its config."""

from typing import Any

BFLOAT16_BYTES = 2


def _layer_weights(text: Any) -> int:
    return text.hidden_size * (2 * text.hidden_size + _kv_width(text) + 3 * text.intermediate_size)


def _kv_width(text: Any) -> int:
    return 2 * text.num_key_value_heads * text.hidden_size // text.num_attention_heads


def decode_bytes(
    text: Any, batch: int, context: int, weight_bytes: float = BFLOAT16_BYTES
) -> float:
    """One step reads every weight and every sequence's KV, but not the embedding table.

    `weight_bytes` is the size of one weight in the layers. The head is in bfloat16.
    """
    layer = weight_bytes * _layer_weights(text) + BFLOAT16_BYTES * batch * context * _kv_width(text)
    return text.num_hidden_layers * layer + BFLOAT16_BYTES * text.vocab_size * text.hidden_size


def prefill_operations(text: Any, tokens: int) -> int:
    """Causal attention counts half."""
    return 2 * tokens * text.num_hidden_layers * (_layer_weights(text) + tokens * text.hidden_size)
