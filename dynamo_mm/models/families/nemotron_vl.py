"""Nemotron Nano VL, of the V2 and Omni generations. A layout's grid is (tiles, rows of each)."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from PIL.Image import Image

from dynamo_mm.errors import RequestError
from dynamo_mm.models import adapter
from dynamo_mm.models.config import Json, ModelConfig, read_image_settings, read_json, require
from dynamo_mm.models.families import nemotron_h, radio
from dynamo_mm.models.family import Family
from dynamo_mm.models.interface import FramePlan, Processed
from dynamo_mm.models.media import Layout, SampledClip, VideoInfo

_START, _ROW, _END = "<img>", "<image>", "</img>"
_MAX_TILES = 40  # that a request may ask for
_PATCH_LIMITS = (256, 2**16)  # likewise; with fewer, a sliver would have no rows
_LABEL_TOKENS = 40  # an allowance for the text around one frame


class NemotronAdapter(adapter.BaseAdapter):
    def __init__(self, config: ModelConfig, tokenizer: Any, images: Any) -> None:
        super().__init__(config, tokenizer, images)
        self._patch = config.vision["patch_size"]
        self._frames_per_tile = config.top["video_temporal_patch_size"]
        self.markers = {"image": _ROW, "video": "<video>"}
        self.placeholder_ids = dict.fromkeys(self.markers, self._token_id(_ROW))
        self.reserved_tokens = [_START, _ROW, _END]

    @abstractmethod
    def _read_options(self, options: Mapping[str, Any]) -> int:
        """The budget of an image."""

    @abstractmethod
    def _frame_size(self, info: VideoInfo) -> tuple[int, int]:
        """Height and width."""

    def plan_frames(
        self,
        info: VideoInfo,
        options: Mapping[str, Any],
        fps: float | None,
        max_frames: int | None,
        tokens: int,
    ) -> FramePlan:
        self._read_options(options)
        size = self._frame_size(info)
        rows = max(1, self._count_rows(*size) // self._frames_per_tile)
        cap = min(adapter.DEFAULT_MAX_FRAMES, tokens // (rows + _LABEL_TOKENS))
        total = adapter.clip_frames(info)
        wanted = int(info.duration * min(fps or adapter.DEFAULT_FPS, info.fps))
        count = max(1, min(wanted, total, max_frames or cap))
        numbers = (part * (total - 1) // max(count - 1, 1) for part in range(count))
        times = self._sample_times(info, lambda _: numbers, self._frame_limit(rows))
        return FramePlan(times, partial(self._shrink, *size))

    def process_video(self, video: SampledClip) -> Processed:
        tiles = adapter.grouped_frames(video.frames, self._frames_per_tile)
        times, fps = video.times, video.info.fps
        if 0 < fps <= 1000:  # the model's labels give a frame a whole number of milliseconds
            times = tuple(round(time * fps) * int(1000 / fps) / 1000 for time in times)
        grid = len(tiles), self._count_rows(*tiles[0].shape[2:])
        return Processed(Layout("video", grid, times, video.info.duration), tiles)

    def tile_rows(self, layout: Layout) -> list[int]:
        self._check_layout(layout, 2)
        tiles, rows = layout.grid
        if not (1 <= tiles <= adapter.MAX_FRAMES and 1 <= tiles * rows <= 2 * self._context):
            raise RequestError(f"an item must have 1 to {2 * self._context} rows")
        if layout.modality == "video" and tiles != -(-len(layout.times) // self._frames_per_tile):
            raise RequestError("a clip needs the time of each of its frames")
        return [rows] * tiles

    def expand(self, layout: Layout) -> str:
        (tiles, rows), size = layout.grid, self._frames_per_tile
        if layout.modality == "image":
            return _START + _ROW * (tiles * rows) + _END
        labels = [f"{n} sampled at {time:.2f} seconds" for n, time in enumerate(layout.times, 1)]
        return "\n".join(
            f"Frame {' and frame '.join(labels[at : at + size])}: {_START}{_ROW * rows}{_END}"
            for at in range(0, len(labels), size)
        )

    def _count_rows(self, height: int, width: int) -> int:
        return height * width // (self._patch * radio.MERGE) ** 2


class TiledAdapter(NemotronAdapter):
    """V2 cuts an image as InternVL does."""

    option_names = frozenset({"max_num_tiles"})

    def __init__(self, config: ModelConfig, tokenizer: Any) -> None:
        from transformers import GotOcr2ImageProcessor

        side = self._side = config.top["force_image_size"]
        tiles = read_image_settings(config.directory).get("max_num_tiles", 12)
        images = GotOcr2ImageProcessor(
            size={"height": side, "width": side}, crop_to_patches=True, max_patches=tiles
        )
        super().__init__(config, tokenizer, images)
        self._rows = self._count_rows(side, side)

    def process_image(
        self, image: Image, options: Mapping[str, Any], *, low_detail: bool
    ) -> Processed:
        most = self._read_options(options)
        pixels = self._images(
            [self._bounded(image)], max_patches=1 if low_detail else most, **adapter.RAW_PIXELS
        )["pixel_values"]
        return Processed(Layout("image", (len(pixels), self._rows)), adapter.as_tiles(pixels))

    def budget_options(self, size: tuple[int, int], budget: int) -> Mapping[str, Any]:
        return self._choose_grid("max_num_tiles", size, budget)

    def expand(self, layout: Layout) -> str:
        text = super().expand(layout)
        return f"This is a video:\n{text}\n" if layout.modality == "video" else text

    def infer_layout(self, shape: tuple[int, ...], grid: tuple[int, ...] | None) -> Layout:
        return Layout("image", (math.ceil(math.prod(shape[:-1]) / self._rows), self._rows))

    def _read_options(self, options: Mapping[str, Any]) -> int:
        return adapter.int_option(options, "max_num_tiles", self._images.max_patches, 1, _MAX_TILES)

    def _frame_size(self, info: VideoInfo) -> tuple[int, int]:
        return self._side, self._side


class OmniAdapter(NemotronAdapter):
    """Omni keeps an image whole, and takes a clip's frames in pairs."""

    option_names = frozenset({"max_num_patches"})

    def __init__(self, config: ModelConfig, tokenizer: Any) -> None:
        from transformers import NemotronH_Omni_Reasoning_V3ImageProcessor as Images
        from transformers import NemotronH_Omni_Reasoning_V3VideoProcessor as Videos

        stated = config.vision | read_image_settings(config.directory)
        budgets = _pick(stated, "patch_size", "min_num_patches", "max_num_patches", "max_model_len")
        super().__init__(config, tokenizer, Images(**budgets))
        stated |= read_json(config.directory / "video_preprocessor_config.json")
        stated |= read_json(config.directory / "processor_config.json").get("video_processor") or {}
        sizes = _pick(stated, "video_target_num_patches", "video_maintain_aspect_ratio")
        self._videos = Videos(**sizes)

    def process_image(
        self, image: Image, options: Mapping[str, Any], *, low_detail: bool
    ) -> Processed:
        from transformers.models.nemotron_h_omni import image_processing_nemotron_h_omni as rules

        most, least = self._read_options(options), self._images.min_num_patches
        most = max(least, _PATCH_LIMITS[0]) if low_detail else most
        most = rules.get_num_patches_budget(1, radio.MERGE, least, most, self._images.max_model_len)
        image = self._bounded(image)
        grid = rules.get_patch_grid_size(*image.size[::-1], self._patch, radio.MERGE, least, most)
        height, width = (side * self._patch for side in grid)
        layout = Layout("image", (1, self._count_rows(height, width)))
        return Processed(layout, [self._shrink(height, width, np.asarray(image))])

    def budget_options(self, size: tuple[int, int], budget: int) -> Mapping[str, Any]:
        # Up to this limit, a picture keeps its own size.
        most = max(budget // self._patch**2, _PATCH_LIMITS[0])
        return {"max_num_patches": most} if most < self._images.max_num_patches else {}

    def infer_layout(self, shape: tuple[int, ...], grid: tuple[int, ...] | None) -> Layout:
        return Layout("image", (1, math.prod(shape[:-1])))

    def _read_options(self, options: Mapping[str, Any]) -> int:
        default = self._images.max_num_patches
        return adapter.int_option(options, "max_num_patches", default, *_PATCH_LIMITS)

    def _frame_size(self, info: VideoInfo) -> tuple[int, int]:
        width, height = self._videos._compute_target_patches(info.height, info.width)
        return height * self._patch, width * self._patch


def _pick(settings: Json, *names: str) -> Json:
    return {name: settings[name] for name in names if settings.get(name) is not None}


def _respell(top: Json) -> Json:
    text = top.get("text_config") or top.get("llm_config") or {}
    vision = radio.respell(top.get("vision_config") or {})
    return top | {"text_config": nemotron_h.respell(text), "vision_config": vision}


def _respell_v2(top: Json) -> Json:
    """Some checkpoints of later generations carry V2's name."""
    vision = top.get("vision_config") or {}
    stated = top | vision | (vision.get("args") or {})
    require("min_num_patches", stated.get("min_num_patches"), None)
    require("video_temporal_patch_size", stated["video_temporal_patch_size"], 1)
    require("use_thumbnail", top.get("use_thumbnail", True), True)
    return _respell(top)


_DEFAULTS: Json = {"downsample_ratio": 0.5, "projector_hidden_size": 4096}
OMNI = Family(
    "NemotronH_Omni_Reasoning_V3",
    "nemotron_h",
    modalities=("image", "video"),
    tower=radio.RadioTower,
    adapter=OmniAdapter,
    defaults=_DEFAULTS | {"video_temporal_patch_size": 2},
    vision_defaults=radio.DEFAULTS,
    text_defaults={"nemotron_h": nemotron_h.DEFAULTS},
    decoder=nemotron_h.describe,
    respell=_respell,
    other_names=("NemotronH_Nano_Omni_Reasoning_V3",),
)
V2 = replace(
    OMNI,
    architecture="NemotronH_Nano_VL_V2",
    adapter=TiledAdapter,
    defaults=_DEFAULTS | {"video_temporal_patch_size": 1, "force_image_size": 512},
    respell=_respell_v2,
    other_names=(),
)
