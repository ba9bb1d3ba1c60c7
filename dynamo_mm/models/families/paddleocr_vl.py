"""PaddleOCR-VL: SigLIP at a picture's own size, with rotary positions, before an ERNIE decoder."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from dynamo_mm.kernels.staging import to_device
from dynamo_mm.models import llama
from dynamo_mm.models.config import Json, ModelConfig, require
from dynamo_mm.models.families.patch_grids import GridAdapter, refusing_slivers
from dynamo_mm.models.family import Family
from dynamo_mm.models.layers import vit
from dynamo_mm.models.layers.decoder import DecoderSpec
from dynamo_mm.models.layers.rotary import frequencies
from dynamo_mm.models.loading.weights import Weights

TEXT_DEFAULTS: Json = {
    "vocab_size": 103424,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 18,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
}


class PaddleOcrTower(vit.PatchTower):
    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        vision, name = config.vision, "visual.vision_model"
        patch, width, merge = (
            vision[k] for k in ("patch_size", "hidden_size", "spatial_merge_size")
        )
        super().__init__(config, weights.kernels, vit.CLIP_STATISTICS, patch, merge)
        theta = (vision.get("rope_parameters") or {}).get("rope_theta", 1e4)
        self._rates = frequencies(theta, width // vision["num_attention_heads"] // 2)
        self._embed = weights.linear({f"{name}.embeddings.patch_embedding": width}, 3, patch, patch)
        side, table = vision["image_size"] // patch, f"{name}.embeddings.position_embedding.weight"
        positions = weights.tensor(table, side**2, width, dtype=torch.float32)
        self._position_map = positions.unflatten(0, (1, side, side)).permute(0, 3, 1, 2)
        self._blocks = vit.load_blocks(f"{name}.encoder.layers", vision, weights)
        projector = "projector" if "projector.pre_norm.weight" in weights.source else "mlp_AR"
        self._norms = (
            vit.layer_norm(f"{name}.post_layernorm", vision, weights),
            weights.norm(f"{projector}.pre_norm", width, 1e-5, "layer"),
        )
        merged = width * merge**2
        self._up = weights.linear({f"{projector}.linear_1": merged}, merged, activation="gelu")
        self._down = weights.linear({f"{projector}.linear_2": config.text.hidden_size}, merged)

    def _encode(self, tiles: Sequence[np.ndarray]) -> vit.Steps[Sequence[torch.Tensor]]:
        grids = [(tile.shape[2] // self._patch, tile.shape[3] // self._patch) for tile in tiles]
        x = self._embed(self._patches(tiles), torch.cat(list(map(self._positions, grids))))
        tables = [vit.grid_rotary(*grid, self._merge, self._rates) for grid in grids]
        rotary, segments = to_device(torch.cat(tables), x.device), list(map(len, tables))
        x = yield from vit.run_blocks(self._blocks, x, segments, rotary)
        for norm in self._norms:
            x = self._kernels.norm(x, norm)
        x = self._up(x.view(len(x) // self._merge**2, -1))
        yield
        return self._down(x).split([patches // self._merge**2 for patches in segments])

    def _positions(self, grid: tuple[int, int]) -> torch.Tensor:
        table = F.interpolate(self._position_map, grid, mode="bilinear")
        order = to_device(vit.merge_order(*grid, self._merge), table.device)
        return table[0].flatten(1).T[order].to(self._kernels.dtype)


class PaddleOcrAdapter(GridAdapter):
    def _fit(self, height: int, width: int, low: int, high: int) -> tuple[int, int]:
        from transformers.models.paddleocr_vl.image_processing_paddleocr_vl import smart_resize

        with refusing_slivers():
            return smart_resize(height, width, self._cell, low, high)


def _describe(config: ModelConfig) -> DecoderSpec:
    require("use_bias", bool(config.text.settings.get("use_bias")), False)
    return llama.describe(config)


PADDLEOCR_VL = Family(
    "PaddleOCRVLForConditionalGeneration",
    "paddleocr_vl",
    ("image",),
    PaddleOcrTower,
    PaddleOcrAdapter,
    stored_name=lambda layer: layer.replace("projector.", "mlp_AR.", 1),
    defaults={"image_token_id": 100295, "tie_word_embeddings": True},
    vision_defaults={
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "image_size": 384,
        "patch_size": 14,
        "hidden_act": "gelu_pytorch_tanh",
        "layer_norm_eps": 1e-6,
        "spatial_merge_size": 2,
    },
    text_defaults={"paddleocr_vl": TEXT_DEFAULTS},
    decoder=_describe,
    page_format="paddleocr_vl",
)
