"""The towers of Qwen2-VL, Qwen2.5-VL and Qwen3-VL. A tile is an image or one group of frames."""

from collections.abc import Sequence
from typing import ClassVar, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from dynamo_mm.kernels import Linear, Norm
from dynamo_mm.kernels.staging import to_device
from dynamo_mm.models.config import ModelConfig, require
from dynamo_mm.models.layers import vit
from dynamo_mm.models.layers.rotary import frequencies
from dynamo_mm.models.loading.weights import Weights, kernel_activation

Grid = tuple[int, int]  # patches down and across


class _Merger(NamedTuple):
    patch_norm: Norm | None  # None where `up` normalizes the merged patches
    up: Linear
    down: Linear


class Qwen2Tower(vit.PatchTower):
    _norm_kind: ClassVar[Literal["rms", "layer"]] = "layer"
    _patch_bias: ClassVar[bool] = False
    _mlp_names = ("fc1", "fc2")
    _merger_names = ("ln_q", "mlp.0", "mlp.2")

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        vision = self._vision = config.vision
        patch, merge = vision["patch_size"], vision["spatial_merge_size"]
        super().__init__(config, weights.kernels, vit.CLIP_STATISTICS, patch, merge)
        # Only Qwen2-VL has embed_dim; its hidden_size is that of the text model.
        self._width: int = vision.get("embed_dim") or vision["hidden_size"]
        self._text_width = config.text.hidden_size
        self._frames = vision["temporal_patch_size"]
        theta = (vision.get("rope_parameters") or vision).get("rope_theta", 1e4)
        self._rates = frequencies(theta, self._width // vision["num_heads"] // 2)
        kernel = (3, self._frames, patch, patch)
        self._embed = weights.linear(
            {"visual.patch_embed.proj": self._width}, *kernel, bias=self._patch_bias
        )
        self._blocks = [
            self._load_block(f"visual.blocks.{index}", weights) for index in range(vision["depth"])
        ]
        self._load_ending(weights)

    def _load_ending(self, weights: Weights) -> None:
        self._merger = self._load_merger("visual.merger", weights)

    def _load_norm(self, name: str, weights: Weights, patches: int = 1) -> Norm:
        return weights.norm(name, self._width * patches, 1e-6, self._norm_kind)

    def _load_block(self, name: str, weights: Weights) -> vit.TowerBlock:
        width = self._width
        norm = self._load_norm(f"{name}.norm1", weights)
        return vit.TowerBlock(
            weights.kernels,
            self._vision["num_heads"],
            weights.linear({f"{name}.attn.qkv": 3 * width}, width, norm=norm),
            weights.linear({f"{name}.attn.proj": width}, width),
            *self._load_mlp(f"{name}.mlp", self._load_norm(f"{name}.norm2", weights), weights),
        )

    def _load_mlp(self, name: str, norm: Norm, weights: Weights) -> tuple[Linear, Linear]:
        vision, width = self._vision, self._width
        inner = vision.get("intermediate_size") or int(width * vision["mlp_ratio"])
        up, down = (f"{name}.{part}" for part in self._mlp_names)
        activation = kernel_activation(vision["hidden_act"])
        return (
            weights.linear({up: inner}, width, activation=activation, norm=norm),
            weights.linear({down: width}, inner),
        )

    def _load_merger(self, name: str, weights: Weights, *, merge_first: bool = False) -> _Merger:
        norm_name, up, down = (f"{name}.{part}" for part in self._merger_names)
        merged = self._width * self._merge**2
        norm = self._load_norm(norm_name, weights, self._merge**2 if merge_first else 1)
        patch_norm, merged_norm = (None, norm) if merge_first else (norm, None)
        return _Merger(
            patch_norm,
            weights.linear({up: merged}, merged, activation="gelu", norm=merged_norm),
            weights.linear({down: self._text_width}, merged),
        )

    def _encode(self, tiles: Sequence[np.ndarray]) -> vit.Steps[Sequence[torch.Tensor]]:
        grids = [(tile.shape[2] // self._patch, tile.shape[3] // self._patch) for tile in tiles]
        x = self._embed(self._patches(tiles, self._frames))
        rotary = to_device(
            torch.cat([vit.grid_rotary(*grid, self._merge, self._rates) for grid in grids]),
            x.device,
        )
        yield
        segments = [height * width for height, width in grids]
        rows = yield from self._transform(x, rotary, grids, segments)
        return rows.split([patches // self._merge**2 for patches in segments])

    def _transform(
        self, x: torch.Tensor, rotary: torch.Tensor, grids: list[Grid], segments: list[int]
    ) -> vit.Steps[torch.Tensor]:
        for block in self._blocks:
            x = yield from block.run(x, segments, rotary)
        return (yield from self._merged(x, self._merger))

    def _merged(self, x: torch.Tensor, merger: _Merger) -> vit.Steps[torch.Tensor]:
        if merger.patch_norm:
            x = self._kernels.norm(x, merger.patch_norm)
        x = merger.up(x.view(len(x) // self._merge**2, -1))
        yield
        return merger.down(x)


class Qwen25Tower(Qwen2Tower):
    """Most blocks attend within windows, so patches are sorted by window."""

    _norm_kind = "rms"

    def _load_mlp(self, name: str, norm: Norm, weights: Weights) -> tuple[Linear, Linear]:
        require("vision hidden_act", self._vision["hidden_act"], "silu")
        inner = self._vision["intermediate_size"]
        gate_up = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
        return (
            weights.linear(gate_up, self._width, activation="swiglu", norm=norm),
            weights.linear({f"{name}.down_proj": self._width}, inner),
        )

    def _transform(
        self, x: torch.Tensor, rotary: torch.Tensor, grids: list[Grid], segments: list[int]
    ) -> vit.Steps[torch.Tensor]:
        unit = self._merge**2
        windows = self._windows(grids)
        window_lens = (windows.bincount() * unit).tolist()
        order = to_device(windows.argsort(stable=True), x.device)
        x, rotary = (part.unflatten(0, (-1, unit))[order].flatten(0, 1) for part in (x, rotary))
        for index, block in enumerate(self._blocks):
            is_full = index in self._vision["fullatt_block_indexes"]
            x = yield from block.run(x, segments if is_full else window_lens, rotary)
        rows = yield from self._merged(x, self._merger)
        return rows[order.argsort()]

    def _windows(self, grids: list[Grid]) -> torch.Tensor:
        """The window number of each output row, counted through the whole batch."""
        side = self._vision["window_size"] // self._merge // self._patch
        numbers, first = [], 0
        for grid in grids:
            down, across = (torch.arange(patches // self._merge) // side for patches in grid)
            numbers.append((first + down[:, None] * (across[-1] + 1) + across).flatten())
            first = int(numbers[-1][-1]) + 1
        return torch.cat(numbers)


class Qwen3Tower(Qwen2Tower):
    """Some blocks also feed the decoder's first layers, through extra columns of each row."""

    _patch_bias = True
    _mlp_names = ("linear_fc1", "linear_fc2")
    _merger_names = ("norm", "linear_fc1", "linear_fc2")

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        super().__init__(config, weights)
        count = config.vision["num_position_embeddings"]
        table = weights.tensor("visual.pos_embed.weight", count, self._width, dtype=torch.float32)
        self._position_map = table.unflatten(0, (1, int(count**0.5), -1)).permute(0, 3, 1, 2)
        self._taps = {
            block: self._load_merger(f"visual.deepstack_merger_list.{n}", weights, merge_first=True)
            for n, block in enumerate(config.vision["deepstack_visual_indexes"])
        }

    def _transform(
        self, x: torch.Tensor, rotary: torch.Tensor, grids: list[Grid], segments: list[int]
    ) -> vit.Steps[torch.Tensor]:
        for part, grid in zip(x.split(segments), grids, strict=True):
            table = F.interpolate(self._position_map, grid, mode="bilinear", align_corners=True)
            order = to_device(vit.merge_order(*grid, self._merge), x.device)
            part += table[0].flatten(1).T[order].to(x.dtype)
        extras = []
        for index, block in enumerate(self._blocks):
            x = yield from block.run(x, segments, rotary)
            if index in self._taps:
                extras.append((yield from self._merged(x, self._taps[index])))
        rows = yield from self._merged(x, self._merger)
        return torch.cat([rows, *extras], dim=1)
