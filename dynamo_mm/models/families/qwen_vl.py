"""The prompt side of the Qwen-VL line."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dynamo_mm.models import adapter
from dynamo_mm.models.config import ModelConfig, require
from dynamo_mm.models.families.patch_grids import GridAdapter, pixel_range, refusing_slivers
from dynamo_mm.models.families.qwen_towers import Qwen2Tower, Qwen3Tower, Qwen25Tower
from dynamo_mm.models.family import Family
from dynamo_mm.models.interface import FramePlan, Processed
from dynamo_mm.models.media import Layout, SampledClip, VideoInfo

_PADS = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
_START, _END = "<|vision_start|>", "<|vision_end|>"
_MAX_VIDEO_ROWS = 32768


class Qwen2Adapter(GridAdapter):
    def __init__(self, config: ModelConfig, tokenizer: Any) -> None:
        from transformers import AutoVideoProcessor

        super().__init__(config, tokenizer, _PADS)
        self._videos = AutoVideoProcessor.from_pretrained(config.directory, trust_remote_code=False)
        for name in ("image_mean", "image_std"):  # the tower normalizes both alike
            video, image = (list(getattr(p, name)) for p in (self._videos, self._images))
            require(f"video {name}", video, image)
        self.reserved_tokens = [*_PADS.values(), _START, _END]

    def plan_frames(
        self,
        info: VideoInfo,
        options: Mapping[str, Any],
        fps: float | None,
        max_frames: int | None,
        tokens: int,
    ) -> FramePlan:
        low, high = pixel_range(options, self._videos.size)
        fitting = tokens // (2 * adapter.LABEL_TOKENS) * self._group
        cap = max_frames or min(self._videos.max_frames, fitting, adapter.MAX_FRAMES)
        rate = min(fps or self._videos.fps or adapter.DEFAULT_FPS, info.fps)
        times = self._sample_times(info, partial(self._sample, rate, cap), adapter.MAX_FRAMES)
        # Frames shrink until the whole clip fits the context.
        groups = math.ceil(len(times) / self._group)
        rows = min(tokens, _MAX_VIDEO_ROWS) // groups - adapter.LABEL_TOKENS
        size = self._frame_size(info, groups, low, high, max(rows, 1) * self._cell**2)
        return FramePlan(times, partial(self._shrink, *size))

    def process_video(self, video: SampledClip) -> Processed:
        tiles = adapter.grouped_frames(video.frames, self._group)
        grid = (len(tiles), *(side // self._patch for side in tiles[0].shape[2:]))
        return Processed(Layout("video", grid, video.times, video.info.duration), tiles)

    def _sample(self, rate: float, cap: int, metadata: Any) -> Any:
        if cap < self._group:
            return [0]
        numbers = self._videos.sample_frames(metadata, fps=rate)
        wanted = max(len(numbers), int(metadata.duration * rate))
        if wanted > min(cap, self._videos.max_frames):
            count = min(cap, wanted)
            return self._videos.sample_frames(metadata, num_frames=count - count % self._group)
        return numbers

    def _frame_size(
        self, info: VideoInfo, groups: int, low: int, high: int, frame_limit: int
    ) -> tuple[int, int]:
        high = min(high, frame_limit)
        return self._fit(info.height, info.width, min(low, high), high)


class Qwen25Adapter(Qwen2Adapter):
    """A clip's time axis counts real time."""

    def _runs(self, layout: Layout) -> list[np.ndarray]:
        (run,) = super()._runs(layout)
        if layout.modality == "video":
            seconds = np.float32(self._group * layout.duration / len(layout.times))
            # In float32, because the truncation has to fall as the model's does.
            run[0] = run[0].astype(np.float32) * (seconds * self._vision["tokens_per_second"])
        return [run]


class Qwen3Adapter(Qwen2Adapter):
    """Each frame group stands alone behind a time label. A clip's pixel range is its total."""

    def __init__(self, config: ModelConfig, tokenizer: Any) -> None:
        super().__init__(config, tokenizer)
        self.markers = _PADS | {"video": _START + _PADS["video"] + _END}

    def expand(self, layout: Layout) -> str:
        if layout.modality == "image":
            return super().expand(layout)
        group = _START + super().expand(Layout("video", (1, *layout.grid[1:]))) + _END
        spans = (
            layout.times[i : i + self._group] for i in range(0, len(layout.times), self._group)
        )
        return "".join(f"<{(span[0] + span[-1]) / 2:.1f} seconds>{group}" for span in spans)

    def _runs(self, layout: Layout) -> list[np.ndarray]:
        return super()._runs(Layout("image", (1, *layout.grid[1:]))) * layout.grid[0]

    def _frame_size(
        self, info: VideoInfo, groups: int, low: int, high: int, frame_limit: int
    ) -> tuple[int, int]:
        from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize

        frames = groups * self._group
        high = min(high, frame_limit * frames)
        with refusing_slivers():
            return smart_resize(
                frames, info.height, info.width, self._group, self._cell, min(low, high), high
            )


_VISION = {"num_heads": 16, "spatial_merge_size": 2, "temporal_patch_size": 2}
_family = partial(Family, modalities=("image", "video"))
QWEN2_VL = _family(
    "Qwen2VLForConditionalGeneration",
    "qwen2_vl",
    tower=Qwen2Tower,
    adapter=Qwen2Adapter,
    vision_defaults=_VISION
    | {
        "depth": 32,
        "embed_dim": 1280,
        "hidden_size": 3584,
        "hidden_act": "quick_gelu",
        "mlp_ratio": 4,
        "patch_size": 14,
    },
)
QWEN2_5_VL = _family(
    "Qwen2_5_VLForConditionalGeneration",
    "qwen2_5_vl",
    tower=Qwen25Tower,
    adapter=Qwen25Adapter,
    vision_defaults=_VISION
    | {
        "depth": 32,
        "hidden_size": 3584,
        "hidden_act": "silu",
        "intermediate_size": 3420,
        "patch_size": 14,
        "tokens_per_second": 4,
        "window_size": 112,
        "fullatt_block_indexes": (7, 15, 23, 31),
    },
)
QWEN3_VL = _family(
    "Qwen3VLForConditionalGeneration",
    "qwen3_vl",
    tower=Qwen3Tower,
    adapter=Qwen3Adapter,
    vision_defaults=_VISION
    | {
        "depth": 27,
        "hidden_size": 1152,
        "hidden_act": "gelu_pytorch_tanh",
        "intermediate_size": 4304,
        "patch_size": 16,
        "num_position_embeddings": 2304,
        "deepstack_visual_indexes": (8, 16, 24),
    },
)
QWEN3_VL_MOE = replace(
    QWEN3_VL, architecture="Qwen3VLMoeForConditionalGeneration", text_type="qwen3_vl_moe"
)
