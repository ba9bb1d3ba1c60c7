"""Gemma 4's encoders: a transformer for pictures of any shape, and a conformer for sound."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

from dynamo_mm.kernels import Linear, Norm
from dynamo_mm.kernels.reference import ACTIVATIONS
from dynamo_mm.kernels.staging import to_device
from dynamo_mm.models.config import Json, ModelConfig, require
from dynamo_mm.models.layers import vit
from dynamo_mm.models.layers.rotary import frequencies, rotary_table
from dynamo_mm.models.layers.specs import NormSpec
from dynamo_mm.models.layers.spectrogram import read_audio_settings, triangles
from dynamo_mm.models.loading.weights import Weights, kernel_activation

VISION_DEFAULTS: Json = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "pooling_kernel_size": 3,
    "patch_size": 16,
    "position_embedding_size": 10240,
    "use_clipped_linears": False,
    "standardize": False,
}
AUDIO_DEFAULTS: Json = {
    "hidden_size": 1024,
    "num_hidden_layers": 12,
    "num_attention_heads": 8,
    "hidden_act": "silu",
    "subsampling_conv_channels": [128, 32],
    "conv_kernel_size": 5,
    "residual_weight": 0.5,
    "attention_chunk_size": 12,
    "attention_context_left": 13,
    "attention_context_right": 0,
    "attention_logit_cap": 50.0,
    "use_clipped_linears": True,
    "rms_norm_eps": 1e-6,
    "output_proj_dims": 1536,
}
SAMPLE_RATE, FRAME, HOP = 16000, 320, 160
_FFT = 512
_FIXED_FEATURES: Json = {
    "sampling_rate": SAMPLE_RATE,
    "frame_length": FRAME,
    "hop_length": HOP,
    "fft_length": _FFT,
    "min_frequency": 0,
    "max_frequency": 8000,
    "preemphasis": 0,
    "dither": 0,
    "input_scale_factor": 1,
    "per_bin_mean": None,
    "per_bin_stddev": None,
}
_BOUNDS = ("input_min", "input_max", "output_min", "output_max")

Layer = Callable[[torch.Tensor], torch.Tensor]


class _Loader:
    """Loads the layers whose names start with `name`."""

    def __init__(self, weights: Weights, name: str, settings: Json) -> None:
        self._weights = weights
        self._name = name
        self._settings = settings

    def linear(self, part: str, outputs: int, inputs: int) -> Layer:
        """A checkpoint may give each such layer bounds for its inputs and outputs."""
        name = f"{self._name}.{part}"
        product = self._weights.linear({f"{name}.linear": outputs}, inputs, bias=False)
        if not self._settings["use_clipped_linears"]:
            return product
        stored = [self._weights.tensor(f"{name}.{bound}") for bound in _BOUNDS]
        bounds = [0.0 if bound.is_meta else bound.item() for bound in stored]
        return lambda x: product(x.clamp(*bounds[:2])).clamp_(*bounds[2:])

    def norm(self, part: str | None, width: int) -> Layer:
        spec = NormSpec(part and f"{self._name}.{part}", self._settings["rms_norm_eps"])
        kernels = self._weights.kernels
        norm = spec.load(self._weights, width).to(kernels.device, torch.float32)
        return partial(kernels.norm, norm=norm)


def _load_projection(name: str, config: ModelConfig, weights: Weights, norm: Norm) -> Linear:
    outputs = {f"{name}.embedding_projection": config.text.hidden_size}
    return weights.linear(outputs, len(norm.weight), bias=False, norm=norm)


class _VisionBlock:
    def __init__(self, name: str, vision: Json, weights: Weights) -> None:
        load, width = _Loader(weights, name, vision), vision["hidden_size"]
        self._kernels, self._heads = weights.kernels, vision["num_attention_heads"]
        self._head_dim, inner = vision["head_dim"], vision["intermediate_size"]
        attended = self._heads * self._head_dim
        self._qkv = [load.linear(f"self_attn.{part}_proj", attended, width) for part in "qkv"]
        names = ("self_attn.q_norm", "self_attn.k_norm", None)
        self._head_norms = [load.norm(part, self._head_dim) for part in names]
        self._output = load.linear("self_attn.o_proj", width, attended)
        self._gate, self._up = (load.linear(f"mlp.{p}_proj", inner, width) for p in ("gate", "up"))
        self._down = load.linear("mlp.down_proj", width, inner)
        self._activate = ACTIVATIONS[kernel_activation(vision["hidden_activation"])]
        places = ("input", "post_attention", "pre_feedforward", "post_feedforward")
        self._norms = [load.norm(f"{place}_layernorm", width) for place in places]

    def run(
        self, x: torch.Tensor, segments: Sequence[int], rotary: torch.Tensor
    ) -> vit.Steps[torch.Tensor]:
        normed, parts = self._norms[0](x), []
        for product, norm in zip(self._qkv, self._head_norms, strict=True):
            parts.append(norm(product(normed).view(-1, self._head_dim)).view(len(x), -1))
        # Each half of a head turns by one axis, and the kernels turn one half against the other.
        q, k = (y.view(-1, 2, 2, self._head_dim // 4).transpose(1, 2) for y in parts[:2])
        q = q * self._head_dim**0.5  # its scores are not scaled down, and the kernels' are
        qkv = torch.cat([y.reshape(len(x), -1) for y in (q, k, parts[2])], dim=1)
        yield
        y = self._kernels.dense_attention(qkv, self._heads, segments, rotary)
        yield
        x += self._norms[1](self._output(y))
        normed = self._norms[2](x)
        y = self._activate(self._gate(normed))
        yield
        y *= self._up(normed)
        yield
        x += self._norms[3](self._down(y))
        yield
        return x


class VisionTower(vit.PatchTower):
    """A tile is a whole picture or frame."""

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        vision, kernels = config.vision, weights.kernels
        patch, width = vision["patch_size"], vision["hidden_size"]
        heads = vision["num_attention_heads"]
        require("vision num_key_value_heads", vision["num_key_value_heads"], heads)
        # The model itself moves pixels to a range of -1 to 1.
        merge = vision["pooling_kernel_size"]
        super().__init__(config, kernels, vit.HALF_STATISTICS, patch, merge, settings={})
        name, places = "vision_tower.patch_embedder", vision["position_embedding_size"]
        self._embed = weights.linear(
            {f"{name}.input_proj": width}, 3 * patch**2, bias=False, exact=True
        )
        self._position_table = weights.tensor(f"{name}.position_embedding_table", 2, places, width)
        theta = (vision.get("rope_parameters") or {}).get("rope_theta", 100.0)
        self._rates = frequencies(theta, vision["head_dim"] // 2).to(kernels.device)
        self._blocks = [
            _VisionBlock(f"vision_tower.encoder.layers.{index}", vision, weights)
            for index in range(vision["num_hidden_layers"])
        ]
        self._standard = [
            weights.tensor(f"vision_tower.std_{part}", width, dtype=torch.float32)
            for part in ("bias", "scale")
            if vision["standardize"]
        ]
        unit = NormSpec(None, vision["rms_norm_eps"]).load(weights, width)
        self._project = _load_projection("embed_vision", config, weights, unit)

    def _encode(self, tiles: Sequence[np.ndarray]) -> vit.Steps[Sequence[torch.Tensor]]:
        grids = [(tile.shape[2] // self._patch, tile.shape[3] // self._patch) for tile in tiles]
        places = torch.cat([self._places(*grid) for grid in grids])
        places = to_device(places, self._kernels.device)
        positions = self._position_table[0, places[:, 0]] + self._position_table[1, places[:, 1]]
        channels_last = self._patches(tiles).unflatten(1, (3, -1)).transpose(1, 2).flatten(1)
        x = self._embed(channels_last, positions)
        rotary = rotary_table((places[..., None] * self._rates).flatten(1))
        yield
        segments = [height * width for height, width in grids]
        for block in self._blocks:
            x = yield from block.run(x, segments, rotary)
        pooled = x.unflatten(0, (-1, self._merge**2)).float().mean(1) * x.shape[1] ** 0.5
        if self._standard:
            pooled = (pooled - self._standard[0]) * self._standard[1]
        return self._project(pooled.to(x.dtype)).split([n // self._merge**2 for n in segments])

    def _places(self, height: int, width: int) -> torch.Tensor:
        order = vit.merge_order(height, width, self._merge)
        return torch.stack([order % width, order // width], dim=1)


class _Conformer:
    """One layer. It looks only backwards."""

    def __init__(self, name: str, audio: Json, weights: Weights) -> None:
        load, width = _Loader(weights, name, audio), audio["hidden_size"]
        self._audio, self._heads = audio, audio["num_attention_heads"]
        self._activate = ACTIVATIONS[kernel_activation(audio["hidden_act"])]
        self._feed_forwards = [
            (
                load.norm(f"feed_forward{n}.pre_layer_norm", width),
                load.linear(f"feed_forward{n}.ffw_layer_1", 4 * width, width),
                self._activate,
                load.linear(f"feed_forward{n}.ffw_layer_2", width, 4 * width),
                load.norm(f"feed_forward{n}.post_layer_norm", width),
            )
            for n in (1, 2)
        ]
        self._qkv = [load.linear(f"self_attn.{part}_proj", width, width) for part in "qkv"]
        self._output = load.linear("self_attn.post", width, width)
        outputs = {f"{name}.self_attn.relative_k_proj": width}
        self._distance_keys = weights.linear(outputs, width, bias=False)
        exact = partial(weights.tensor, dtype=torch.float32)
        self._gains = exact(f"{name}.self_attn.per_dim_scale", width // self._heads)
        taps = audio["conv_kernel_size"]
        self._taps = exact(f"{name}.lconv1d.depthwise_conv1d.weight", width, 1, taps)
        self._widen = load.linear("lconv1d.linear_start", 2 * width, width)
        self._narrow = load.linear("lconv1d.linear_end", width, width)
        norms = ("norm_pre_attn", "norm_post_attn", "lconv1d.pre_layer_norm", "lconv1d.conv_norm")
        self._norms = [load.norm(part, width) for part in (*norms, "norm_out")]

    def run(self, x: torch.Tensor, distances: torch.Tensor) -> vit.Steps[torch.Tensor]:
        x = self._feed_forward(0, x)
        yield
        x += self._norms[1](self._attend(self._norms[0](x), distances))
        yield
        y = F.glu(self._widen(self._norms[2](x))).float()
        y = (_recent(y, self._taps.shape[2]) * self._taps[:, 0]).sum(-1).to(x.dtype)
        x += self._narrow(self._activate(self._norms[3](y)))
        yield
        return self._norms[4](self._feed_forward(1, x))

    def _feed_forward(self, number: int, x: torch.Tensor) -> torch.Tensor:
        y = x
        for layer in self._feed_forwards[number]:
            y = layer(y)
        return x.add(y, alpha=self._audio["residual_weight"])

    def _attend(self, x: torch.Tensor, distances: torch.Tensor) -> torch.Tensor:
        """`distances` has a row for each key within reach, the farthest first."""
        reach, cap = len(distances), self._audio["attention_logit_cap"]
        q, k, v = (layer(x).float().unflatten(1, (self._heads, -1)) for layer in self._qkv)
        q = q * F.softplus(self._gains) * (q.shape[2] ** -0.5 / math.log(2))
        by_distance = self._distance_keys(distances).float().unflatten(1, (self._heads, -1))
        keys = _recent(k * math.log2(1 + math.e), reach) + by_distance.permute(1, 2, 0)
        scores = torch.einsum("thd,thdr->thr", q, keys).div_(cap).tanh_().mul_(cap)
        exists = _recent(torch.ones(len(x), 1, device=x.device), reach) > 0
        shares = scores.where(exists, -math.inf).softmax(-1)
        attended = torch.einsum("thr,thdr->thd", shares, _recent(v, reach))
        return self._output(attended.flatten(1).to(x.dtype))


def _recent(x: torch.Tensor, count: int) -> torch.Tensor:
    """Along a new last axis, the last `count` rows up to each row, with zeros before the first."""
    return torch.cat([x.new_zeros(count - 1, *x.shape[1:]), x]).unfold(0, count, 1)


def count_frames(samples: int) -> int:
    return max(0, (samples + FRAME // 2 - FRAME - 1) // HOP + 1)


class AudioTower:
    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        audio, self._kernels = AUDIO_DEFAULTS | config.top["audio_config"], weights.kernels
        width, (bins, channels) = audio["hidden_size"], audio["subsampling_conv_channels"]
        reach, self._eps = audio["attention_context_left"] - 1, audio["rms_norm_eps"]
        require("audio attention_context_right", audio["attention_context_right"], 0)
        require("audio attention_chunk_size", audio["attention_chunk_size"], reach)
        settings = read_audio_settings(config)
        for key, value in (_FIXED_FEATURES | {"feature_size": bins}).items():
            require(f"audio setting {key}", settings.get(key, value), value)
        self._floor = settings.get("mel_floor", 1e-3)
        corners = 700 * (np.geomspace(1, 1 + 8000 / 700, bins + 2) - 1)  # even on HTK's mel scale
        self._filters = self._placed(triangles(corners, _FFT, SAMPLE_RATE))
        self._taper = self._placed(np.hanning(FRAME + 1)[:-1])
        angles = np.outer(np.arange(reach)[::-1], np.geomspace(1, 1e-4, width // 2))
        self._distances = self._placed(np.hstack([np.sin(angles), np.cos(angles)]))

        name = "audio_tower.subsample_conv_projection"
        exact = partial(weights.tensor, dtype=torch.float32)
        self._convolutions = [
            (
                exact(f"{name}.layer{index}.conv.weight", outputs, inputs, 3, 3),
                exact(f"{name}.layer{index}.norm.weight", outputs),
            )
            for index, (outputs, inputs) in enumerate([(bins, 1), (channels, bins)])
        ]
        outputs = {f"{name}.input_proj_linear": width}
        self._embed = weights.linear(outputs, bins // 4 * channels, bias=False)
        self._layers = [
            _Conformer(f"audio_tower.layers.{index}", audio, weights)
            for index in range(audio["num_hidden_layers"])
        ]
        self._output = weights.linear({"audio_tower.output_proj": audio["output_proj_dims"]}, width)
        unit = NormSpec(None, self._eps).load(weights, audio["output_proj_dims"])
        self._project = _load_projection("embed_audio", config, weights, unit)

    def encode(self, samples: np.ndarray) -> vit.Steps[torch.Tensor]:
        wave = F.pad(to_device(samples, self._kernels.device).float() / 2**15, (FRAME // 2, 0))
        frames = wave.unfold(0, FRAME, HOP)[: count_frames(len(samples))] * self._taper
        x = (torch.fft.rfft(frames, _FFT).abs() @ self._filters + self._floor).log_()[..., None]
        for taps, gains in self._convolutions:
            x = F.conv2d(x.permute(2, 0, 1), taps, stride=2, padding=1).permute(1, 2, 0)
            x = F.layer_norm(x, gains.shape, gains, eps=self._eps).relu_()
            yield
        x = self._embed(x.flatten(1).to(self._kernels.dtype))
        for layer in self._layers:
            x = yield from layer.run(x, self._distances.to(x.dtype))
        return self._project(self._output(x))

    def _placed(self, values: np.ndarray) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self._kernels.device)


class BothTowers:
    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        self._vision = VisionTower(config, weights)
        self._audio = AudioTower(config, weights)

    def __call__(self, tiles: Sequence[np.ndarray]) -> vit.Steps[list[torch.Tensor]]:
        pictures = iter((yield from self._vision([tile for tile in tiles if tile.ndim > 1])))
        embeddings = []
        for tile in tiles:
            rows = next(pictures) if tile.ndim > 1 else (yield from self._audio.encode(tile))
            embeddings.append(rows)
        return embeddings
