"""The RADIO vision tower, with Nemotron VL's projector."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F

from dynamo_mm.kernels.staging import to_device
from dynamo_mm.models.config import Json, ModelConfig, read_image_settings, require
from dynamo_mm.models.layers import vit
from dynamo_mm.models.loading.weights import Weights

MERGE = 2
_MODEL = "vision_model.radio_model.model"
_SCALES = ("layer_scale1.lambda1", "layer_scale2.lambda1")
_FIXED: Json = {"use_swiglu_ffn": False, "layerscale_value": 1.0}
DEFAULTS: Json = _FIXED | {
    "hidden_size": 1280,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "mlp_ratio": 4.0,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-6,
    "qkv_bias": True,
    "patch_size": 16,
    "max_img_size": 2048,
    "num_cls_tokens": 3,
    "num_registers": 7,
}


def respell(given: Json) -> Json:
    """NVIDIA's checkpoints describe the tower by the arguments of its training."""
    if not (args := given.get("args")):
        return given
    require("vision model", args.get("model"), "vit_huge_patch16_224")
    require("vision model_norm", bool(args.get("model_norm")), False)
    for name in ("feature_normalizer_config", "vitdet_window_size"):
        require(f"vision {name}", given.get(name), None)
    teachers = {teacher["name"] for teacher in args.get("teachers") or ()}
    classes = len(teachers) if args.get("cls_token_per_teacher") else 1
    multiple = args.get("register_multiple")
    registers = args.get("cpe_num_registers") or (multiple - classes % multiple if multiple else 0)
    largest = args.get("cpe_max_size") or DEFAULTS["max_img_size"]
    return {"num_cls_tokens": classes, "num_registers": registers, "max_img_size": largest} | given


class RadioTower(vit.PatchTower):
    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        top, vision = config.top, config.vision
        for name, value in _FIXED.items():
            require(f"vision {name}", vision[name], value)
        require("downsample_ratio", top["downsample_ratio"], 1 / MERGE)
        require("ps_version", top.get("ps_version", "v2"), "v2")
        stated = top | read_image_settings(config.directory)
        mean, std = vit.CLIP_STATISTICS
        statistics = stated.get("norm_mean") or mean, stated.get("norm_std") or std
        patch, width = vision["patch_size"], vision["hidden_size"]
        super().__init__(config, weights.kernels, statistics, patch, MERGE)

        name, frames = f"{_MODEL}.patch_generator", top["video_temporal_patch_size"]
        self._embedders = {
            count: weights.kernels.linear(
                weights.tensor(f"{name}.{part}.weight", width, count * 3 * patch**2)
            )
            for count, part in {frames: "video_embedder", 1: "embedder"}.items()
        }
        self._side = vision["max_img_size"] // patch
        self._position_table = weights.tensor(f"{name}.pos_embed", 1, self._side**2, width)
        self._positions = lru_cache(maxsize=4)(self._interpolate_positions)
        leading = vision["num_cls_tokens"] + vision["num_registers"]
        self._leading = weights.tensor(f"{name}.cls_token.token", leading, width)
        # Only transformers saves these factors.
        scales = _SCALES if f"{_MODEL}.blocks.0.{_SCALES[0]}" in weights.source else ()
        names = vit.BlockNames(("attn.qkv",), "attn.proj", ("norm1", "norm2"), scales)
        sized = vision | {"intermediate_size": int(width * vision["mlp_ratio"])}
        name, bias = f"{_MODEL}.blocks", vision["qkv_bias"]
        self._blocks = vit.load_blocks(name, sized, weights, names, qkv_bias=bias)
        self._last_norm = None
        if top["text_config"]["num_nextn_predict_layers"]:
            name = "vision_projector.vision_final_layernorm"
            self._last_norm = vit.layer_norm(name, vision, weights)
        merged, inner = width * MERGE**2, top["projector_hidden_size"]
        norm = weights.norm("mlp1.0", merged, 1e-5)
        self._up = weights.linear(
            {"mlp1.1": inner}, merged, bias=False, activation="relu2", norm=norm
        )
        self._down = weights.linear({"mlp1.3": config.text.hidden_size}, inner, bias=False)

    def _encode(self, tiles: Sequence[np.ndarray]) -> vit.Steps[Sequence[torch.Tensor]]:
        embedded = [self._embed(tile) for tile in tiles]
        x = torch.cat([part for patches in embedded for part in (self._leading, patches)])
        segments = [len(self._leading) + len(patches) for patches in embedded]
        x = yield from vit.run_blocks(self._blocks, x, segments)
        x = torch.cat([part[len(self._leading) :] for part in x.split(segments)])
        if self._last_norm:
            x = self._kernels.norm(x, self._last_norm)
        rows = self._down(self._up(x.view(len(x) // MERGE**2, -1)))
        return rows.split([len(patches) // MERGE**2 for patches in embedded])

    def _embed(self, tile: np.ndarray) -> torch.Tensor:
        # A patch holds one frame after the other.
        patches = torch.cat([self._patches([frame[None]]) for frame in tile], dim=1)
        height, width = (side // self._patch for side in tile.shape[2:])
        return self._embedders[len(tile)](patches) + self._positions(height, width)

    def _interpolate_positions(self, height: int, width: int) -> torch.Tensor:
        """The top left of the table once it is scaled to the longer side.

        Only that part is computed: for a sliver, the whole would take gigabytes.
        """
        table = self._position_table.view(self._side, self._side, -1)
        identity = torch.eye(self._side, device=table.device)[None]
        shares = F.interpolate(identity, size=max(height, width), mode="linear")[0]
        rows = torch.einsum("ih,ijc->hjc", shares[:, :height], table.float())
        grid = torch.einsum("jw,hjc->hwc", shares[:, :width], rows)
        order = to_device(vit.merge_order(height, width, MERGE), table.device)
        return grid.flatten(0, 1)[order].to(table.dtype)
