"""The text decoder of the Llama and Qwen lines."""

from collections.abc import Callable

import torch

from dynamo_mm.kernels import AttentionBatch, Layer
from dynamo_mm.models.config import ModelConfig, TextConfig
from dynamo_mm.models.layers.rotary import TextRotary
from dynamo_mm.models.loading.sharding import LLAMA_SPLITS
from dynamo_mm.models.loading.weights import Weights


class TextDecoder:
    splits = LLAMA_SPLITS

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        text = self._text = config.text
        self._rotary = TextRotary(config, weights.kernels.device)
        # A checkpoint's own head wins over the flag, as in transformers.
        tied = text.tied and "lm_head.weight" not in weights.source
        self._head = weights.linear(
            {"embed_tokens" if tied else "lm_head": text.vocab_size},
            text.hidden_size,
            bias=False,
            norm=weights.norm("norm", text.hidden_size, text.rms_norm_eps),
        )
        self._embed: Callable[[torch.Tensor], torch.Tensor] = self._head.rows
        if not tied:
            self._embed = weights.embedding("embed_tokens", text.vocab_size, text.hidden_size)
        self._layers = [
            _load_layer(f"layers.{index}", text, weights) for index in range(text.num_hidden_layers)
        ]
        self._stack = weights.kernels.stack(self._layers)

    def __call__(
        self,
        token_ids: torch.Tensor,
        positions: torch.Tensor,
        media: tuple[torch.Tensor, torch.Tensor] | None,
        kv: torch.Tensor,
        batch: AttentionBatch,
        logit_rows: torch.Tensor,
    ) -> torch.Tensor:
        x = self._embed(token_ids)
        additions: list[torch.Tensor] = []  # to the media tokens, after each of the first layers
        if media is not None:
            media_tokens, rows = media
            x[media_tokens], *additions = rows.to(x).split(self._text.hidden_size, dim=1)
        rotary = self._rotary(positions)
        wanted = logit_rows.shape[0]
        narrow_at = len(self._layers) - 1 if wanted < x.shape[0] else -1
        if self._stack and narrow_at < 0 and not additions:
            return self._head.logits(self._stack(x, rotary, kv, batch))
        for index, (qkv, attend, output, gate_up, down) in enumerate(self._layers):
            attended = attend(qkv(x), rotary, kv, index, batch)
            if index == narrow_at:  # all KV is written, so only tokens that give logits go on
                if not wanted:
                    return x.new_empty(0, self._text.vocab_size, dtype=torch.float32)
                attended, x = attended[logit_rows], x[logit_rows]
            x = output(attended, x)
            x = down(gate_up(x), x)
            if additions:
                x.index_add_(0, media_tokens, additions.pop(0))
        return self._head.logits(x)


def _load_layer(name: str, text: TextConfig, weights: Weights) -> Layer:
    hidden, inner, eps = text.hidden_size, text.intermediate_size, text.rms_norm_eps
    heads, kv_heads, head_dim = text.num_attention_heads, text.num_key_value_heads, text.head_dim
    attention, mlp = f"{name}.self_attn", f"{name}.mlp"
    projections = {"q_proj": heads, "k_proj": kv_heads, "v_proj": kv_heads}
    head_norms = [
        weights.norm(f"{attention}.{part}", head_dim, eps) if text.qk_norm else None
        for part in ("q_norm", "k_norm")
    ]
    return Layer(
        weights.linear(
            {f"{attention}.{part}": count * head_dim for part, count in projections.items()},
            hidden,
            bias=text.qkv_bias,
            norm=weights.norm(f"{name}.input_layernorm", hidden, eps),
        ),
        weights.attention(heads, kv_heads, head_dim, head_dim**-0.5, *head_norms),
        weights.linear({f"{attention}.o_proj": hidden}, heads * head_dim, bias=text.output_bias),
        weights.linear(
            {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner},
            hidden,
            bias=text.mlp_bias,
            activation="swiglu",
            norm=weights.norm(f"{name}.post_attention_layernorm", hidden, eps),
        ),
        weights.linear({f"{mlp}.down_proj": hidden}, inner, bias=text.mlp_bias),
    )
