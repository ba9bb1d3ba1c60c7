"""CLIP's and SigLIP's layers for square tiles, to which a family adds its own ending."""

from collections.abc import Sequence

import numpy as np
import torch

from dynamo_mm.models.config import Json, ModelConfig
from dynamo_mm.models.layers import vit
from dynamo_mm.models.loading.weights import Weights

_BASE: Json = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
}
CLIP_DEFAULTS = _BASE | {"patch_size": 32, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}
SIGLIP_DEFAULTS = _BASE | {
    "patch_size": 16,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}


class ClipTrunk(vit.PatchTower):
    def __init__(
        self, config: ModelConfig, weights: Weights, name: str, depth: int | None = None
    ) -> None:
        vision, stem = config.vision, f"{name}.embeddings"
        patch, width = vision["patch_size"], vision["hidden_size"]
        super().__init__(config, weights.kernels, vit.CLIP_STATISTICS, patch, 1)
        self._side = vision["image_size"] // patch
        self._embed = weights.linear(
            {f"{stem}.patch_embedding": width}, 3, patch, patch, bias=False
        )
        self._class_token = weights.tensor(f"{stem}.class_embedding", width)
        self._length = self._side**2 + 1
        self._positions = weights.tensor(f"{stem}.position_embedding.weight", self._length, width)
        self._first_norm = vit.layer_norm(f"{name}.pre_layrnorm", vision, weights)
        self._blocks = vit.load_blocks(f"{name}.encoder.layers", vision, weights, depth=depth)

    def _states(self, tiles: Sequence[np.ndarray]) -> vit.Steps[torch.Tensor]:
        """Each tile's class token and patches, before any last norm."""
        patches = self._embed(self._patches(tiles))
        x = vit.with_class_token(patches, self._class_token, self._positions)
        x = self._kernels.norm(x, self._first_norm)
        return vit.run_blocks(self._blocks, x, [self._length] * len(tiles))


class SiglipTrunk(vit.PatchTower):
    def __init__(self, config: ModelConfig, weights: Weights, name: str, merge: int = 1) -> None:
        vision, stem = config.vision, f"{name}.embeddings"
        patch, width = vision["patch_size"], vision["hidden_size"]
        super().__init__(config, weights.kernels, vit.HALF_STATISTICS, patch, merge)
        side = vision["image_size"] // patch
        self._embed = weights.linear({f"{stem}.patch_embedding": width}, 3, patch, patch)
        self._positions = weights.tensor(f"{stem}.position_embedding.weight", side**2, width)
        order = vit.merge_order(side, side, merge)
        self._order = self._position_numbers(side)[order].to(weights.kernels.device)
        self._blocks = vit.load_blocks(f"{name}.encoder.layers", vision, weights)
        self._last_norm = vit.layer_norm(f"{name}.post_layernorm", vision, weights)

    def _position_numbers(self, side: int) -> torch.Tensor:
        """Each patch's row in the table of positions."""
        return torch.arange(side**2)

    def _states(self, tiles: Sequence[np.ndarray]) -> vit.Steps[torch.Tensor]:
        """Each tile's patches, in `merge_order`."""
        x = self._embed(self._patches(tiles), self._positions[self._order.repeat(len(tiles))])
        x = yield from vit.run_blocks(self._blocks, x, [len(self._order)] * len(tiles))
        return self._kernels.norm(x, self._last_norm)
