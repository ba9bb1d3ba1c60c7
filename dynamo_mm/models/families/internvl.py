"""InternVL, in transformers' own format. A layout's grid is (tiles,), with the thumbnail."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from dynamo_mm.errors import RequestError
from dynamo_mm.models import adapter
from dynamo_mm.models.config import Json, ModelConfig, require
from dynamo_mm.models.family import Family
from dynamo_mm.models.interface import FramePlan, Processed
from dynamo_mm.models.layers import vit
from dynamo_mm.models.loading.weights import Weights, kernel_activation
from dynamo_mm.models.media import Layout, SampledClip, VideoInfo

_START, _ROW, _END = "<img>", "<IMG_CONTEXT>", "</img>"
_MERGE = 2
_MAX_PATCHES = 40  # the most tiles that a request may ask for
_BLOCK = vit.BlockNames(
    [f"attention.{part}_proj" for part in "qkv"],
    "attention.projection_layer",
    ("layernorm_before", "layernorm_after"),
    ("lambda_1", "lambda_2"),
)


def _square(vision: Json, name: str) -> int:
    height, width = np.broadcast_to(vision[name], 2).tolist()
    require(f"vision {name} width", width, height)
    return height


class InternVlTower(vit.PatchTower):
    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        top, vision = config.top, config.vision
        for name in ("vision_feature_layer", "vision_feature_select_strategy", "downsample_ratio"):
            require(name, top[name], INTERNVL.defaults[name])
        for name in _FIXED_VISION:
            require(f"vision {name}", vision[name], _FIXED_VISION[name])
        patch, width = _square(vision, "patch_size"), vision["hidden_size"]
        super().__init__(config, weights.kernels, vit.CLIP_STATISTICS, patch, _MERGE)
        side = _square(vision, "image_size") // patch
        name = "vision_tower.embeddings"
        self._embed = weights.linear(
            {f"{name}.patch_embeddings.projection": width}, 3, patch, patch
        )
        self._class_token = weights.tensor(f"{name}.cls_token", 1, 1, width)
        self._position_table = weights.tensor(f"{name}.position_embeddings", 1, side**2 + 1, width)
        order = torch.cat([torch.tensor([0]), 1 + vit.merge_order(side, side, _MERGE)])
        self._order = order.to(weights.kernels.device)
        name, bias = "vision_tower.encoder.layer", vision["attention_bias"]
        self._blocks = vit.load_blocks(name, vision, weights, _BLOCK, qkv_bias=bias)
        name, merged, out = "multi_modal_projector", width * _MERGE**2, config.text.hidden_size
        self._up = weights.linear(
            {f"{name}.linear_1": out},
            merged,
            activation=kernel_activation(top["projector_hidden_act"]),
            norm=weights.norm(f"{name}.layer_norm", merged, 1e-5, "layer"),
        )
        self._down = weights.linear({f"{name}.linear_2": out}, out)

    def _encode(self, tiles: Sequence[np.ndarray]) -> vit.Steps[Sequence[torch.Tensor]]:
        patches = self._embed(self._patches(tiles))
        x = vit.with_class_token(patches, self._class_token, self._position_table[0, self._order])
        x = yield from vit.run_blocks(self._blocks, x, [len(self._order)] * len(tiles))
        x = vit.without_class_token(x, len(tiles))
        x = self._up(x.view(len(x) // _MERGE**2, -1))
        yield
        return self._down(x).chunk(len(tiles))


class InternVlAdapter(adapter.BaseAdapter):
    option_names = frozenset({"crop_to_patches", "min_patches", "max_patches"})

    def __init__(self, config: ModelConfig, tokenizer: Any) -> None:
        super().__init__(config, tokenizer)
        self._size, size = _square(config.vision, "image_size"), self._images.size
        require("tile size", (size.height, size.width), (self._size, self._size))
        self._rows = (self._size // _square(config.vision, "patch_size") // _MERGE) ** 2
        self.markers = {"image": _ROW, "video": "<video>"}
        self.placeholder_ids = dict.fromkeys(self.markers, self._token_id(_ROW))
        self.reserved_tokens = [_START, _ROW, _END]

    def process_image(
        self, image: Image, options: Mapping[str, Any], *, low_detail: bool
    ) -> Processed:
        tiling = self._read_options(options) | ({"crop_to_patches": False} if low_detail else {})
        pixels = self._images([self._bounded(image)], **tiling, **adapter.RAW_PIXELS)[
            "pixel_values"
        ]
        return Processed(Layout("image", (len(pixels),)), adapter.as_tiles(pixels))

    def budget_options(self, size: tuple[int, int], budget: int) -> Mapping[str, Any]:
        return self._choose_grid("max_patches", size, budget)

    def plan_frames(
        self,
        info: VideoInfo,
        options: Mapping[str, Any],
        fps: float | None,
        max_frames: int | None,
        tokens: int,
    ) -> FramePlan:
        self._read_options(options)
        fitting = tokens // (self._rows + adapter.LABEL_TOKENS)
        total = adapter.clip_frames(info)
        wanted = int(info.duration * min(fps or adapter.DEFAULT_FPS, info.fps))
        count = max(1, min(wanted, total, max_frames or min(adapter.DEFAULT_MAX_FRAMES, fitting)))
        middles = (int((part + 0.5) * total / count) for part in range(count))
        times = self._sample_times(info, lambda _: middles, self._frame_limit(self._rows))
        return FramePlan(times, partial(self._shrink, self._size, self._size))

    def process_video(self, video: SampledClip) -> Processed:
        layout = Layout("video", (len(video.frames),), video.times, video.info.duration)
        return Processed(layout, video.frames)

    def infer_layout(self, shape: tuple[int, ...], grid: tuple[int, ...] | None) -> Layout:
        return Layout("image", grid or (math.ceil(math.prod(shape[:-1]) / self._rows),))

    def tile_rows(self, layout: Layout) -> list[int]:
        self._check_layout(layout, 1)
        limit = self._frame_limit(self._rows)
        if not 1 <= layout.grid[0] <= limit:
            raise RequestError(f"an item must have 1 to {limit} tiles of {self._rows} rows")
        return [self._rows] * layout.grid[0]

    def expand(self, layout: Layout) -> str:
        (tiles,), tile = layout.grid, _ROW * self._rows
        if layout.modality == "image":
            return _START + tile * tiles + _END
        return "\n".join(f"Frame{index + 1}: {_START}{tile}{_END}" for index in range(tiles))

    def _read_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        high = adapter.int_option(options, "max_patches", self._images.max_patches, 1, _MAX_PATCHES)
        low = adapter.int_option(options, "min_patches", self._images.min_patches, 1, high)
        crop = adapter.bool_option(options, "crop_to_patches", True)
        return {"crop_to_patches": crop, "min_patches": min(low, high), "max_patches": high}


# The 300M tower. The 6B one, of the models from 26B up, differs in the first two.
_FIXED_VISION: Json = {
    "use_qk_norm": False,
    "norm_type": "layer_norm",
    "use_mean_pooling": True,
    "use_absolute_position_embeddings": True,
}
INTERNVL: Family = Family(
    "InternVLForConditionalGeneration",
    "qwen2",
    modalities=("image", "video"),
    tower=InternVlTower,
    adapter=InternVlAdapter,
    defaults={
        "vision_feature_layer": -1,
        "vision_feature_select_strategy": "default",
        "downsample_ratio": 0.5,
        "projector_hidden_act": "gelu",
        "tie_word_embeddings": True,
    },
    vision_defaults=_FIXED_VISION
    | {
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "attention_bias": False,
        "image_size": (448, 448),
        "patch_size": (14, 14),
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-6,
    },
)
