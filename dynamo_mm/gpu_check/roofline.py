"""The least work that a decoder must do, from its config."""

from typing import Any

_BFLOAT16_BYTES = 2


def _layer_weights(text: Any) -> int:
    return text.hidden_size * (2 * text.hidden_size + _kv_width(text) + 3 * text.intermediate_size)


def _kv_width(text: Any) -> int:
    return 2 * text.num_key_value_heads * text.hidden_size // text.num_attention_heads


def decode_bytes(text: Any, batch: int, context: int) -> int:
    """One step reads every weight and every sequence's KV, but not the embedding table."""
    layer = _layer_weights(text) + batch * context * _kv_width(text)
    return _BFLOAT16_BYTES * (text.num_hidden_layers * layer + text.vocab_size * text.hidden_size)


def prefill_operations(text: Any, tokens: int) -> int:
    """Causal attention counts half."""
    return 2 * tokens * text.num_hidden_layers * (_layer_weights(text) + tokens * text.hidden_size)
