"""Whisper, an encoder-decoder, served as a decoder whose prompt starts with its audio.

    | one placeholder per encoder row | padding | text ...
    0                                 rows      text_start

The placeholders' KV slots hold the keys and values of cross-attention, so they are scheduled,
cached and transferred as any others. The text starts at a block's edge, which lets
self-attention see it as a sequence of its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch

from dynamo_mm.errors import StartupError
from dynamo_mm.kernels import AttentionBatch, Linear
from dynamo_mm.kernels.batch import HEADER_COLUMNS
from dynamo_mm.kernels.staging import to_device
from dynamo_mm.models.config import Json, ModelConfig, read_json, require
from dynamo_mm.models.family import Family
from dynamo_mm.models.interface import SpeechFormat
from dynamo_mm.models.layers import audio_encoder, vit
from dynamo_mm.models.layers.spectrogram import read_framing
from dynamo_mm.models.loading.weights import Weights

_LARGEST_BLOCK = 256


def _text_start(top: Json) -> int:
    return -(-top["max_source_positions"] // _LARGEST_BLOCK) * _LARGEST_BLOCK


class WhisperTower:
    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        self._encoder = audio_encoder.AudioEncoder("encoder", config.top, config, weights)
        self._kernels = weights.kernels

    def __call__(self, tiles: Sequence[np.ndarray]) -> vit.Steps[list[torch.Tensor]]:
        encoder, embeddings = self._encoder, []
        for samples in tiles:
            x = yield from encoder.run(samples, encoder.length)
            embeddings.append(self._kernels.norm(x, encoder.final_norm))
        return embeddings


class _Layer(NamedTuple):
    qkv: Linear
    output: Linear
    cross_query: Linear
    cross_kv: Linear
    cross_output: Linear
    up: Linear
    down: Linear


@dataclass
class _Runs:
    """Of some sequences in a step, the tokens of one kind."""

    rows: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    blocks: list[np.ndarray] = field(default_factory=list)

    def add(self, row: int, start: int, end: int, blocks: np.ndarray) -> None:
        if start < end:
            self.rows += range(row, row + end - start)
            self.counts.append(end - start)
            self.ends.append(end)
            self.blocks.append(blocks)

    def batch(self, whole: AttentionBatch, ends: list[int], skip: int = 0) -> AttentionBatch:
        """`ends` are counted from token `skip`."""
        size = whole.block_size
        tables = [blocks[skip // size :].tolist() for blocks in self.blocks]
        return AttentionBatch.build(self.counts, ends, tables, size, whole.table.device)


class WhisperDecoder:
    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        top, text = config.top, config.text
        require("tie_word_embeddings", top["tie_word_embeddings"], True)
        width, heads, head_dim = text.hidden_size, text.num_attention_heads, text.head_dim
        self._audio_rows, self._text_start = top["max_source_positions"], _text_start(top)
        self._vocab_size = text.vocab_size
        norm = audio_encoder.layer_norm("decoder.layer_norm", width, weights)
        # A quantizer that packs the head unties it.
        table, tied = "decoder.embed_tokens", "proj_out.weight" not in weights.source
        head = {table if tied else "proj_out": text.vocab_size}
        self._head = weights.linear(head, width, bias=False, norm=norm)
        self._embed = self._head.rows if tied else weights.embedding(table, text.vocab_size, width)
        self._positions = weights.tensor(
            "decoder.embed_positions.weight", top["max_target_positions"], width
        )
        self._attend = weights.attention(heads, heads, head_dim, head_dim**-0.5)
        self._cross = weights.kernels.cross_attention(heads, head_dim)
        self._layers = [
            _load_layer(f"decoder.layers.{index}", top, weights)
            for index in range(text.num_hidden_layers)
        ]

    def __call__(
        self,
        token_ids: torch.Tensor,
        positions: torch.Tensor,
        media: tuple[torch.Tensor, torch.Tensor] | None,
        kv: torch.Tensor,
        batch: AttentionBatch,
        logit_rows: torch.Tensor,
    ) -> torch.Tensor:
        audio, text = self._divide(batch)
        if media is not None:
            rows, slots = media[1].to(kv.dtype), audio.batch(batch, audio.ends)
            for index, layer in enumerate(self._layers):
                self._cross.write(layer.cross_kv(rows), kv, index, slots)
        if not text.rows:
            return kv.new_zeros(len(logit_rows), self._vocab_size, dtype=torch.float32)

        written = text.batch(batch, [end - self._text_start for end in text.ends], self._text_start)
        heard = text.batch(batch, [self._audio_rows] * len(text.ends))
        own = to_device(torch.tensor(text.rows), kv.device)
        x = self._embed(token_ids[own]) + self._positions[positions[0, own] - self._text_start]
        for index, layer in enumerate(self._layers):
            x = layer.output(self._attend(layer.qkv(x), None, kv, index, written), x)
            x = layer.cross_output(self._cross.read(layer.cross_query(x), kv, index, heard), x)
            x = layer.down(layer.up(x), x)
        if not len(logit_rows):
            return kv.new_zeros(0, self._vocab_size, dtype=torch.float32)
        return self._head.logits(x[torch.searchsorted(own, logit_rows)])

    def _divide(self, batch: AttentionBatch) -> tuple[_Runs, _Runs]:
        if self._text_start % batch.block_size:
            raise StartupError(
                f"kv_cache_config.tokens_per_block is {batch.block_size}, but for this model it "
                f"must divide {self._text_start}"
            )
        audio, text = _Runs(), _Runs()
        for entry in batch.host_table:
            row, count, end = entry[:HEADER_COLUMNS].tolist()
            start, blocks = end - count, entry[HEADER_COLUMNS:]
            audio.add(row, start, min(end, self._audio_rows), blocks)
            first = max(start, self._text_start)
            text.add(row + first - start, first, end, blocks)
        return audio, text


def _load_layer(name: str, top: Json, weights: Weights) -> _Layer:
    width, cross = top["d_model"], f"{name}.encoder_attn"
    norm = audio_encoder.layer_norm(f"{cross}_layer_norm", width, weights)
    return _Layer(
        *audio_encoder.load_self_attention(name, width, weights),
        audio_encoder.load_projections(cross, "q", width, weights, norm),
        audio_encoder.load_projections(cross, "kv", width, weights),
        weights.linear({f"{cross}.out_proj": width}, width),
        *audio_encoder.load_mlp(name, top, top["decoder_ffn_dim"], weights),
    )


def _with_text_config(top: Json) -> Json:
    text = {
        "vocab_size": top["vocab_size"],
        "hidden_size": top["d_model"],
        "intermediate_size": top["decoder_ffn_dim"],
        "num_hidden_layers": top["decoder_layers"],
        "num_attention_heads": top["decoder_attention_heads"],
        "max_position_embeddings": _text_start(top) + top["max_target_positions"],
    }
    return top | {"text_config": text}


def _speech_format(config: ModelConfig) -> SpeechFormat:
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    top, path = config.top, config.directory / "generation_config.json"
    given = read_json(path)
    multilingual = given.get("is_multilingual", True)
    needed = ["no_timestamps_token_id", *(("lang_to_id", "task_to_id") if multilingual else ())]
    if missing := [name for name in needed if name not in given]:
        raise StartupError(f"{path} lacks {missing[0]}; take that file from the base model")
    tokens: dict[str, int | None] = {"en": None}
    if multilingual:
        tokens = {name.strip("<|>"): token for name, token in given["lang_to_id"].items()}
    framing = read_framing(config, top["max_source_positions"])
    # Every checkpoint ends its control tokens with these three, and then has the times.
    previous, no_speech, no_times = (given["no_timestamps_token_id"] - n for n in (2, 1, 0))
    return SpeechFormat(
        sample_rate=framing.rate,
        window=framing.window,
        rows=top["max_source_positions"],
        text_start=_text_start(top),
        longest_context=top["max_target_positions"] // 2 - 1,
        language_names={code: LANGUAGES.get(code, code) for code in tokens},
        language_tokens={code: token for code, token in tokens.items() if token is not None},
        task=(given["task_to_id"]["transcribe"],) if multilingual else (),
        start=top["decoder_start_token_id"],
        end=top["eos_token_id"],
        previous=previous,
        no_speech=no_speech,
        first_time=no_times + 1,
        latest_first_time=no_times + 1 + given.get("max_initial_timestamp_index", 50),
        never=tuple(given.get("suppress_tokens") or ()),
        never_first=tuple(given.get("begin_suppress_tokens") or ()),
    )


WHISPER = Family(
    "WhisperForConditionalGeneration",
    "llama",
    ("speech",),
    WhisperTower,
    defaults={
        "vocab_size": 51865,
        "num_mel_bins": 80,
        "d_model": 384,
        "encoder_layers": 4,
        "decoder_layers": 4,
        "encoder_attention_heads": 6,
        "decoder_attention_heads": 6,
        "encoder_ffn_dim": 1536,
        "decoder_ffn_dim": 1536,
        "activation_function": "gelu",
        "max_source_positions": 1500,
        "max_target_positions": 448,
        "decoder_start_token_id": 50257,
        "eos_token_id": 50256,
        "tie_word_embeddings": True,
    },
    decoder=WhisperDecoder,
    respell=_with_text_config,
    reshape=lambda _, shape: replace(shape, capturable=False),
    speech=_speech_format,
)
