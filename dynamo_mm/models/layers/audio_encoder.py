"""Whisper's encoder, which other audio families have adopted."""

import numpy as np
import torch
import torch.nn.functional as F

from dynamo_mm.kernels import Linear, Norm
from dynamo_mm.models.config import Json, ModelConfig
from dynamo_mm.models.layers import vit
from dynamo_mm.models.layers.spectrogram import Spectrogram, read_framing
from dynamo_mm.models.loading.weights import Weights, kernel_activation

_TAPS = 3  # of both convolutions


class AudioEncoder:
    def __init__(self, name: str, audio: Json, config: ModelConfig, weights: Weights) -> None:
        width, bins = audio["d_model"], audio["num_mel_bins"]
        self.length: int = audio["max_source_positions"]
        self.framing = read_framing(config, self.length)
        self.final_norm = layer_norm(f"{name}.layer_norm", width, weights)
        self._dtype = weights.kernels.dtype
        self._spectrogram = Spectrogram(self.framing, bins, weights.kernels.device)
        self._first = weights.linear({f"{name}.conv1": width}, bins, _TAPS, activation="gelu")
        self._second = weights.linear({f"{name}.conv2": width}, width, _TAPS, activation="gelu")
        self._positions = weights.tensor(f"{name}.embed_positions.weight", self.length, width)
        self._blocks = [
            vit.TowerBlock(
                weights.kernels,
                audio["encoder_attention_heads"],
                *load_self_attention(f"{name}.layers.{index}", width, weights),
                *load_mlp(f"{name}.layers.{index}", audio, audio["encoder_ffn_dim"], weights),
            )
            for index in range(audio["encoder_layers"])
        ]

    def run(self, samples: np.ndarray, count: int) -> vit.Steps[torch.Tensor]:
        """The first `count` positions, which see no later ones, before `final_norm`."""
        frames = self._spectrogram(samples).to(self._dtype)
        yield
        x = self._first(_neighbourhoods(frames, 1)[: 2 * count])
        x = self._second(_neighbourhoods(x, 2)) + self._positions[:count]
        return (yield from vit.run_blocks(self._blocks, x, [count]))


def _neighbourhoods(x: torch.Tensor, stride: int) -> torch.Tensor:
    """What a padded convolution sees at each step, so that it becomes a matrix product."""
    return F.pad(x, (0, 0, 1, 1)).unfold(0, _TAPS, stride).flatten(1)


def layer_norm(name: str, width: int, weights: Weights) -> Norm:
    return weights.norm(name, width, 1e-5, "layer")


def load_projections(
    name: str, parts: str, width: int, weights: Weights, norm: Norm | None = None
) -> Linear:
    """One product for `parts`, among "q", "k" and "v". Only the keys have no bias."""
    outputs = {f"{name}.{part}_proj": width for part in parts}
    return weights.linear(outputs, width, bias=outputs.keys() - {f"{name}.k_proj"}, norm=norm)


def load_self_attention(layer: str, width: int, weights: Weights) -> tuple[Linear, Linear]:
    norm = layer_norm(f"{layer}.self_attn_layer_norm", width, weights)
    return (
        load_projections(f"{layer}.self_attn", "qkv", width, weights, norm),
        weights.linear({f"{layer}.self_attn.out_proj": width}, width),
    )


def load_mlp(layer: str, audio: Json, inner: int, weights: Weights) -> tuple[Linear, Linear]:
    width, activation = audio["d_model"], kernel_activation(audio["activation_function"])
    norm = layer_norm(f"{layer}.final_layer_norm", width, weights)
    return (
        weights.linear({f"{layer}.fc1": inner}, width, activation=activation, norm=norm),
        weights.linear({f"{layer}.fc2": width}, inner),
    )
