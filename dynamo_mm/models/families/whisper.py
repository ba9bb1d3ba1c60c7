"""Whisper, an encoder-decoder, served as a decoder whose prompt starts with its audio.

    | one placeholder per encoder row | padding | text ...
    0                                 rows      text_start

The placeholders' KV slots hold the keys and values of cross-attention, so they are scheduled,
cached and transferred as any others. Self-attention reaches back only to the start of the text.
"""

from collections.abc import Sequence
from functools import partial
from itertools import product

import numpy as np
import torch

from dynamo_mm.errors import StartupError
from dynamo_mm.kernels import AttentionBatch, CacheView, Reach
from dynamo_mm.kernels.batch import HEADER_COLUMNS
from dynamo_mm.kernels.operations import Values
from dynamo_mm.kernels.staging import to_device
from dynamo_mm.models.config import Json, ModelConfig, read_json, require
from dynamo_mm.models.family import Family
from dynamo_mm.models.interface import SpeechFormat, Step
from dynamo_mm.models.layers import audio_encoder, vit
from dynamo_mm.models.layers.attention import Attention
from dynamo_mm.models.layers.decoder import DecoderEntry, DecoderSpec
from dynamo_mm.models.layers.mlp import Mlp
from dynamo_mm.models.layers.specs import STREAM, LayerSpec, Norms, NormSpec
from dynamo_mm.models.layers.spectrogram import read_framing
from dynamo_mm.models.loading.weights import Weights, kernel_activation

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


def _describe(config: ModelConfig) -> DecoderSpec:
    top, text = config.top, config.text
    require("tie_word_embeddings", top["tie_word_embeddings"], True)
    heads, activation = text.num_attention_heads, kernel_activation(top["activation_function"])
    attention = partial(
        Attention,
        heads=heads,
        kv_heads=heads,
        head_dim=text.head_dim,
        biased=("q_proj", "v_proj", "out_proj"),
        output="out_proj",
    )
    norm = partial(NormSpec, eps=1e-5, kind="layer")
    layers = []
    for name in map("decoder.layers.{}".format, range(text.num_hidden_layers)):
        own = attention(f"{name}.self_attn", reach=Reach(start=_text_start(top)))
        audio = Reach(stop=top["max_source_positions"])
        cross = attention(f"{name}.encoder_attn", reach=audio, kv_of=own.name)
        mlp = Mlp(name, text.intermediate_size, activation, bias=True, up="fc1", down="fc2")
        later = Norms(norm(f"{cross.name}_layer_norm"), norm(f"{name}.final_layer_norm"))
        layers += [
            LayerSpec(own, None, Norms(norm(f"{own.name}_layer_norm"))),
            LayerSpec(cross, mlp, later),
        ]
    return DecoderSpec(
        text.vocab_size,
        text.hidden_size,
        layers,
        norm("decoder.layer_norm"),
        tied=True,
        embedding="decoder.embed_tokens",
        head="proj_out",
        splits=None,
        wrap_entry=partial(_AudioEntry, config),
    )


class _AudioEntry:
    """Writes the keys and values of a step's audio, and passes only its text on to the layers."""

    def __init__(self, config: ModelConfig, weights: Weights, embed: DecoderEntry) -> None:
        top, text = config.top, config.text
        width, heads = text.hidden_size, text.num_attention_heads
        self._embed = embed
        self._audio_rows, self._text_start = top["max_source_positions"], _text_start(top)
        self._positions = weights.tensor(
            "decoder.embed_positions.weight", top["max_target_positions"], width
        )
        self._write = weights.attention(heads, heads, text.head_dim, 1.0, reads=False)
        self._projections = [
            audio_encoder.load_projections(f"decoder.layers.{n}.encoder_attn", "kv", width, weights)
            for n in range(text.num_hidden_layers)
        ]

    def __call__(self, step: Step) -> tuple[Step, Values]:
        ((pool, batch),) = step.caches
        if step.media is not None:
            rows, (_, slots) = step.media[1].to(pool.dtype), _between(batch, 0, self._audio_rows)
            for index, projection in enumerate(self._projections):
                self._write(projection(rows), None, pool, index, slots)
        _, counts, ends = batch.host_table[:, :HEADER_COLUMNS].T
        if ((ends > 0) & (ends - counts < self._text_start)).any():
            own, text = _between(batch, self._text_start, int(ends.max()))
            wanted, caches = torch.searchsorted(own, step.wanted), [CacheView(pool, text)]
            step = Step(step.token_ids[own], step.positions[:, own], None, caches, wanted)
        step, values = self._embed(step)
        # A graph's padding has the position 0.
        positions = (step.positions[0] - self._text_start).clamp_(min=0)
        values[STREAM] += self._positions.index_select(0, positions)
        return step, values

    def keys(self, layer: int, source: torch.Tensor) -> torch.Tensor:
        return self._projections[layer](source).chunk(2, dim=1)[0]


def _between(batch: AttentionBatch, low: int, high: int) -> tuple[torch.Tensor, AttentionBatch]:
    """The step's tokens whose positions are in that range: their rows, and a batch of them."""
    rows: list[int] = []
    counts, ends, tables = [], [], []
    for row, count, end, *blocks in batch.host_table.tolist():
        if kept := range(max(end - count, low), min(end, high)):
            first = row + kept.start - (end - count)
            rows += range(first, first + len(kept))
            counts.append(len(kept))
            ends.append(kept.stop)
            tables.append(blocks)
    device = batch.table.device
    part = AttentionBatch.build(counts, ends, tables, batch.block_size, device)
    return to_device(np.array(rows, np.int64), device), part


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


def _alignment_heads(top: Json, generation: Json) -> tuple[tuple[int, int], ...]:
    """Without a list that fits, as after distilling, all heads of the later layers serve."""
    layers, count = top["decoder_layers"], top["decoder_attention_heads"]
    named = tuple((layer, head) for layer, head in generation.get("alignment_heads") or ())
    if named and all(0 <= layer < layers and 0 <= head < count for layer, head in named):
        return named
    return tuple(product(range(layers // 2, layers), range(count)))


def _speech_format(config: ModelConfig) -> SpeechFormat:
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    top, path = config.top, config.directory / "generation_config.json"
    given = read_json(path)
    multilingual = given.get("is_multilingual", True)
    needed = ["no_timestamps_token_id", *(("lang_to_id", "task_to_id") if multilingual else ())]
    if missing := [name for name in needed if name not in given]:
        raise StartupError(f"{path} lacks {missing[0]}; take that file from the base model")
    tokens: dict[str, int | None] = {"en": None}
    tasks: dict[str, tuple[int, ...]] = {"transcribe": ()}
    if multilingual:
        tasks = {name: (token,) for name, token in given["task_to_id"].items()}
        tokens = {name.strip("<|>"): token for name, token in given["lang_to_id"].items()}
    framing = read_framing(config, top["max_source_positions"])
    require("sampling_rate", framing.rate, 16_000)  # speech is found at no other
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
        tasks=tasks,
        alignment_heads=_alignment_heads(top, given),
        start=top["decoder_start_token_id"],
        end=top["eos_token_id"],
        previous=previous,
        no_speech=no_speech,
        no_times=no_times,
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
    decoder=_describe,
    respell=_with_text_config,
    speech=_speech_format,
)
