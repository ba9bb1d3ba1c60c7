"""What all vision towers share: patches, the transformer block, and batching."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from dynamo_mm.kernels import Kernels, Linear, Norm
from dynamo_mm.kernels.staging import to_device
from dynamo_mm.models.config import Json, ModelConfig, read_image_settings, require
from dynamo_mm.models.layers.rotary import rotary_table
from dynamo_mm.models.loading.weights import Weights, kernel_activation

T = TypeVar("T")
Steps = Generator[None, None, T]  # work that pauses after each small piece

HALF_STATISTICS = ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
CLIP_STATISTICS = ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))
# By device type. A CPU gains nothing from a batch, and its pauses would be further apart.
BATCH_PATCHES = {"cuda": 16384}


class TowerBlock(NamedTuple):
    kernels: Kernels
    heads: int
    qkv: Linear
    output: Linear
    up: Linear
    down: Linear

    def run(
        self, x: torch.Tensor, segments: Sequence[int], rotary: torch.Tensor | None = None
    ) -> Steps[torch.Tensor]:
        """Tokens attend within their segment. `x` may be overwritten."""
        y = self.qkv(x)
        yield
        y = self.kernels.dense_attention(y, self.heads, segments, rotary)
        yield
        x = self.output(y, x)
        yield
        y = self.up(x)
        yield
        x = self.down(y, x)
        yield
        return x


class BlockNames(NamedTuple):
    """Of a block's tensors. The defaults are CLIP's and SigLIP's."""

    qkv: Sequence[str] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    output: str = "self_attn.out_proj"
    norms: Sequence[str] = ("layer_norm1", "layer_norm2")
    scales: Sequence[str] = ()  # factors for the results of attention and of the MLP


_CLIP_NAMES = BlockNames()


def load_blocks(
    prefix: str,
    vision: Json,
    weights: Weights,
    names: BlockNames = _CLIP_NAMES,
    *,
    depth: int | None = None,
    qkv_bias: bool = True,
) -> list[TowerBlock]:
    width, inner = vision["hidden_size"], vision["intermediate_size"]
    activation, blocks = kernel_activation(vision["hidden_act"]), []
    for index in range(vision["num_hidden_layers"] if depth is None else depth):
        name = f"{prefix}.{index}"
        before, after = (layer_norm(f"{name}.{norm}", vision, weights) for norm in names.norms)
        first, second = [f"{name}.{scale}" for scale in names.scales] or (None, None)
        qkv = {f"{name}.{part}": 3 * width // len(names.qkv) for part in names.qkv}
        layers = (
            weights.linear(qkv, width, bias=qkv_bias, norm=before),
            weights.linear({f"{name}.{names.output}": width}, width, scale=first),
            weights.linear({f"{name}.mlp.fc1": inner}, width, activation=activation, norm=after),
            weights.linear({f"{name}.mlp.fc2": width}, inner, scale=second),
        )
        blocks.append(TowerBlock(weights.kernels, vision["num_attention_heads"], *layers))
    return blocks


def run_blocks(
    blocks: Sequence[TowerBlock],
    x: torch.Tensor,
    segments: Sequence[int],
    rotary: torch.Tensor | None = None,
) -> Steps[torch.Tensor]:
    yield
    for block in blocks:
        x = yield from block.run(x, segments, rotary)
    return x


def layer_norm(name: str, vision: Json, weights: Weights) -> Norm:
    return weights.norm(name, vision["hidden_size"], vision["layer_norm_eps"], "layer")


def feature_depth(config: ModelConfig) -> int:
    """How many blocks run, where the config names the layer that gives the features."""
    depth, last = config.vision["num_hidden_layers"], config.top["vision_feature_layer"]
    require("vision_feature_layer", last, *range(-depth, depth + 1))
    return last % (depth + 1)


def load_projector(
    name: str, config: ModelConfig, weights: Weights, inputs: int
) -> tuple[Linear, Linear]:
    """LLaVA's two layers into the decoder's width."""
    width, bias = config.text.hidden_size, config.top["multimodal_projector_bias"]
    activation, up = kernel_activation(config.top["projector_hidden_act"]), f"{name}.linear_1"
    return (
        weights.linear({up: width}, inputs, bias=bias, activation=activation),
        weights.linear({f"{name}.linear_2": width}, width, bias=bias),
    )


def merge_order(height: int, width: int, merge: int) -> torch.Tensor:
    """A grid's patch numbers, with each `merge` x `merge` square together.

    Attention does not mind the order, and in this one, merging patches is only a reshape.
    """
    grid = torch.arange(height * width).view(height // merge, merge, width // merge, merge)
    return grid.transpose(1, 2).flatten()


def grid_rotary(height: int, width: int, merge: int, rates: torch.Tensor) -> torch.Tensor:
    """In `merge_order`. Half of the channels turn by a patch's row, and half by its column."""
    order = merge_order(height, width, merge)
    places = torch.stack([order // width, order % width], dim=1)
    return rotary_table((places[:, :, None] * rates).flatten(1))


def with_class_token(
    patches: torch.Tensor, token: torch.Tensor, positions: torch.Tensor
) -> torch.Tensor:
    """Put `token` before each tile's patches, and add one tile's `positions` to all."""
    tiles = patches.unflatten(0, (-1, len(positions) - 1))
    return (torch.cat([token.expand(len(tiles), 1, -1), tiles], dim=1) + positions).flatten(0, 1)


def without_class_token(x: torch.Tensor, tiles: int) -> torch.Tensor:
    return x.unflatten(0, (tiles, -1))[:, 1:].flatten(0, 1)


class PatchTower(ABC):
    """A `Tower` whose family supplies `_encode`."""

    def __init__(
        self,
        config: ModelConfig,
        kernels: Kernels,
        default_statistics: tuple[Sequence[float], Sequence[float]],
        patch: int,
        merge: int,
        settings: Json | None = None,  # in place of the checkpoint's image settings
    ) -> None:
        self._kernels = kernels
        self._patch = patch
        self._merge = merge
        settings = read_image_settings(config.directory) if settings is None else settings
        for step in ("do_resize", "do_rescale", "do_normalize"):
            require(f"image setting {step}", settings.get(step, True), True)
        full_scale = 1 / settings.get("rescale_factor", 1 / 255)
        self._mean, self._std = (
            (torch.tensor(settings.get(name, default)) * full_scale)
            .view(-1, 1, 1)
            .to(kernels.device)
            for name, default in zip(("image_mean", "image_std"), default_statistics, strict=True)
        )

    def __call__(self, tiles: Sequence[np.ndarray]) -> Steps[list[torch.Tensor]]:
        embeddings: list[torch.Tensor] = []
        for batch in self._batches(tiles):
            embeddings += yield from self._encode(batch)
        return embeddings

    @abstractmethod
    def _encode(self, tiles: Sequence[np.ndarray]) -> Steps[Sequence[torch.Tensor]]:
        """Encode one batch."""

    def _normalize(self, pixels: torch.Tensor) -> torch.Tensor:
        return pixels.float().sub_(self._mean).div_(self._std)

    def _batches(self, tiles: Sequence[np.ndarray]) -> Iterator[list[np.ndarray]]:
        limit = BATCH_PATCHES.get(self._kernels.device.type, 0)
        batch: list[np.ndarray] = []
        patches = 0
        for tile in tiles:
            size = tile.shape[2] * tile.shape[3] // self._patch**2
            if batch and patches + size > limit:
                yield batch
                batch, patches = [], 0
            batch.append(tile)
            patches += size
        if batch:
            yield batch

    def _patches(self, tiles: Sequence[np.ndarray], frames: int = 1) -> torch.Tensor:
        """Normalized [patches, 3 * frames * patch * patch], each tile's in `merge_order`."""
        patch, merge = self._patch, self._merge
        side = patch * merge
        parts = []
        for tile in tiles:
            rows, columns = tile.shape[2] // side, tile.shape[3] // side
            pixels = to_device(tile, self._kernels.device)
            pixels = pixels[:, :, : rows * side, : columns * side]
            pixels = self._normalize(pixels).to(self._kernels.dtype)
            pixels = pixels.expand(frames, -1, -1, -1)  # an image is a clip that stands still
            pixels = pixels.reshape(frames, 3, rows, merge, patch, columns, merge, patch)
            parts.append(pixels.permute(2, 5, 3, 6, 1, 0, 4, 7).reshape(-1, 3 * frames * patch**2))
        return torch.cat(parts)
