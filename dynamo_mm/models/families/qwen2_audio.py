"""Qwen2-Audio: Whisper's encoder, with each two positions averaged into one row.

A tile is one window of the encoder, so a longer clip has several. A layout's grid is the
clip's number of rows.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from dynamo_mm.errors import RequestError
from dynamo_mm.models.adapter import audio_windows, rows_by_window, single_token_id
from dynamo_mm.models.config import Json, ModelConfig
from dynamo_mm.models.family import Family
from dynamo_mm.models.interface import AudioAdapter, Processed
from dynamo_mm.models.layers import vit
from dynamo_mm.models.layers.audio_encoder import AudioEncoder
from dynamo_mm.models.layers.spectrogram import read_framing
from dynamo_mm.models.loading.weights import Weights
from dynamo_mm.models.media import Layout

_AUDIO = "<|AUDIO|>"
AUDIO_DEFAULTS: Json = {
    "num_mel_bins": 128,
    "encoder_layers": 32,
    "encoder_attention_heads": 20,
    "encoder_ffn_dim": 5120,
    "d_model": 1280,
    "activation_function": "gelu",
    "max_source_positions": 1500,
}


def _audio_config(config: ModelConfig) -> Json:
    return AUDIO_DEFAULTS | (config.top.get("audio_config") or {})


def _positions(samples: int, hop: int) -> int:
    return math.ceil(samples / (2 * hop))


class Qwen2AudioTower:
    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        audio = _audio_config(config)
        self._encoder = AudioEncoder("audio_tower", audio, config, weights)
        self._project = weights.linear(
            {"multi_modal_projector.linear": config.text.hidden_size},
            audio["d_model"],
            norm=self._encoder.final_norm,
        )

    def __call__(self, tiles: Sequence[np.ndarray]) -> vit.Steps[list[torch.Tensor]]:
        embeddings = []
        for samples in tiles:
            count = _positions(len(samples), self._encoder.framing.hop)
            x = yield from self._encoder.run(samples, count)
            embeddings.append(self._project(x[: count // 2 * 2].unflatten(0, (-1, 2)).mean(1)))
        return embeddings


class Qwen2AudioAdapter(AudioAdapter):
    option_names = frozenset[str]()

    def __init__(self, config: ModelConfig, tokenizer: Any) -> None:
        self._framing = read_framing(config, _audio_config(config)["max_source_positions"])
        self.sample_rate = self._framing.rate
        self._context = config.text.max_position_embeddings
        self.markers = {"audio": _AUDIO}
        self.placeholder_ids = {"audio": single_token_id(tokenizer, _AUDIO)}
        self.reserved_tokens = [_AUDIO, "<|audio_bos|>", "<|audio_eos|>"]

    def audio_rows(self, samples: int) -> int:
        return _positions(samples, self._framing.hop) // 2

    def process_audio(self, samples: np.ndarray) -> Processed:
        least_ms = 2000 * self._framing.hop / self.sample_rate
        tiles = audio_windows(samples, self._framing.window, self.audio_rows, least_ms)
        grid = (self.audio_rows(len(samples)),)
        return Processed(Layout("audio", grid, duration=len(samples) / self.sample_rate), tiles)

    def infer_layout(self, shape: tuple[int, ...], grid: tuple[int, ...] | None) -> Layout:
        return Layout("audio", grid or (math.prod(shape[:-1]),))

    def tile_rows(self, layout: Layout) -> list[int]:
        if layout.modality != "audio" or len(layout.grid) != 1:
            raise RequestError("this model takes only audio, whose grid is its number of rows")
        return rows_by_window(layout.grid[0], self.audio_rows(self._framing.window), self._context)

    def expand(self, layout: Layout) -> str:
        return _AUDIO * sum(self.tile_rows(layout))


def _with_audio_parts(template: str) -> str:
    """Checkpoints may have the text model's template, or one that knows a part by its keys."""
    if _AUDIO in template:
        return template.replace("'audio' in content", "content['type'] == 'audio'")
    from transformers import Qwen2AudioProcessor

    return Qwen2AudioProcessor.default_chat_template.fget(None)


QWEN2_AUDIO = Family(
    "Qwen2AudioForConditionalGeneration",
    "qwen2",
    ("audio",),
    Qwen2AudioTower,
    Qwen2AudioAdapter,
    adapt_template=_with_audio_parts,
)
