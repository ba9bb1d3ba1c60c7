"""Gemma 4's prompts. A layout's grid is (rows,): of a picture, of each frame, or of a sound."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from PIL.Image import Image

from dynamo_mm.errors import RequestError
from dynamo_mm.models import adapter, tiling
from dynamo_mm.models.config import ModelConfig, require
from dynamo_mm.models.families import gemma4_towers as towers
from dynamo_mm.models.families import gemma_text
from dynamo_mm.models.family import Family
from dynamo_mm.models.interface import AudioAdapter, FramePlan, Processed
from dynamo_mm.models.media import Layout, SampledClip, VideoInfo

# Before, for each row, and after.
_TOKENS = {
    "image": ("<|image>", "<|image|>", "<image|>"),
    "video": ("<|image>", "<|video|>", "<image|>"),
    "audio": ("<|audio>", "<|audio|>", "<audio|>"),
}
_BUDGET = "max_soft_tokens"
_BUDGETS = (70, 140, 280, 560, 1120)  # the model was trained on these
_WINDOW = 30 * towers.SAMPLE_RATE  # and on no longer sound
_FRAMES_TO_A_ROW = 4


class Gemma4Adapter(adapter.BaseAdapter):
    option_names = frozenset({_BUDGET})
    _modalities: tuple[str, ...] = ("image", "video")

    def __init__(self, config: ModelConfig, tokenizer: Any) -> None:
        from transformers import Gemma4VideoProcessor

        super().__init__(config, tokenizer)
        self._videos = Gemma4VideoProcessor.from_pretrained(config.directory)
        for given in (self._images, self._videos):
            mean, std = (given.image_mean, given.image_std) if given.do_normalize else ([0], [1])
            require("image_mean and image_std", (set(mean), set(std)), ({0}, {1}))
        self._patch, self._merge = (config.vision[k] for k in ("patch_size", "pooling_kernel_size"))
        self._cell = self._patch * self._merge  # the side of a row, in pixels
        self.markers = {kind: _TOKENS[kind][1] for kind in self._modalities}
        self.placeholder_ids = {kind: self._token_id(row) for kind, row in self.markers.items()}
        for kind, id_ in self.placeholder_ids.items():
            require(f"{kind}_token_id", config.top[f"{kind}_token_id"], id_)
        self.reserved_tokens = sorted({token for kind in self.markers for token in _TOKENS[kind]})

    def process_image(
        self, image: Image, options: Mapping[str, Any], *, low_detail: bool
    ) -> Processed:
        budget = _read_budget(options, self._images.max_soft_tokens)
        tile = self._fit(_BUDGETS[0] if low_detail else budget, np.asarray(self._bounded(image)))
        return Processed(Layout("image", self._grid(tile)), [tile])

    def budget_options(self, size: tuple[int, int], budget: int) -> Mapping[str, Any]:
        areas = {n: n * self._cell**2 for n in _BUDGETS if n <= self._images.max_soft_tokens}
        tilings = (
            tiling.Tiling({_BUDGET: rows}, area, min(1, area / math.prod(size)))
            for rows, area in areas.items()
        )
        return tiling.choose(tilings, budget)

    def plan_frames(
        self,
        info: VideoInfo,
        options: Mapping[str, Any],
        fps: float | None,
        max_frames: int | None,
        tokens: int,
    ) -> FramePlan:
        rows, total = _read_budget(options, self._videos.max_soft_tokens), adapter.clip_frames(info)
        wanted = int(info.duration * fps) if fps else total
        usual = adapter.DEFAULT_MAX_FRAMES if fps else self._videos.num_frames
        cap = max_frames or min(usual, tokens // (rows + adapter.LABEL_TOKENS))
        sample = partial(self._videos.sample_frames, num_frames=max(1, min(wanted, total, cap)))
        times = self._sample_times(info, sample, self._frame_limit(rows // 2))
        return FramePlan(times, partial(self._fit, rows))

    def process_video(self, video: SampledClip) -> Processed:
        layout = Layout("video", self._grid(video.frames[0]), video.times, video.info.duration)
        return Processed(layout, video.frames)

    def infer_layout(self, shape: tuple[int, ...], grid: tuple[int, ...] | None) -> Layout:
        return Layout("image", grid or (math.prod(shape[:-1]),))

    def tile_rows(self, layout: Layout) -> list[int]:
        self._check_layout(layout, 1)
        if not 1 <= layout.grid[0] <= _BUDGETS[-1]:
            raise RequestError(f"a picture must have 1 to {_BUDGETS[-1]} rows")
        return [layout.grid[0]] * (len(layout.times) if layout.modality == "video" else 1)

    def expand(self, layout: Layout) -> str:
        start, row, end = _TOKENS[layout.modality]
        item = start + row * layout.grid[0] + end
        if layout.modality != "video":
            return item
        return " ".join("{:02d}:{:02d} ".format(*divmod(int(t), 60)) + item for t in layout.times)

    def _fit(self, rows: int, frame: np.ndarray) -> np.ndarray:
        pixels = self._images.aspect_ratio_preserving_resize(
            adapter.channels_first(frame),
            self._patch,
            rows * self._merge**2,
            self._merge,
            self._images.resample,
        )
        return adapter.as_tiles([pixels])[0]

    def _grid(self, tile: np.ndarray) -> tuple[int]:
        return (tile.shape[2] * tile.shape[3] // self._cell**2,)


class HearingAdapter(Gemma4Adapter, AudioAdapter):
    _modalities = ("image", "video", "audio")
    sample_rate = towers.SAMPLE_RATE

    def audio_rows(self, samples: int) -> int:
        whole, rest = divmod(samples, _WINDOW)
        return whole * _window_rows(_WINDOW) + _window_rows(rest)

    def process_audio(self, samples: np.ndarray) -> Processed:
        tiles = adapter.audio_windows(samples, _WINDOW, _window_rows, least_ms=10)
        grid = (self.audio_rows(len(samples)),)
        return Processed(Layout("audio", grid, duration=len(samples) / self.sample_rate), tiles)

    def tile_rows(self, layout: Layout) -> list[int]:
        if layout.modality != "audio":
            return super().tile_rows(layout)
        self._check_layout(layout, 1)
        return adapter.rows_by_window(layout.grid[0], _window_rows(_WINDOW), self._context)


def _window_rows(samples: int) -> int:
    return math.ceil(towers.count_frames(samples) / _FRAMES_TO_A_ROW)


def _read_budget(options: Mapping[str, Any], default: int) -> int:
    budget = default if options.get(_BUDGET) is None else options[_BUDGET]
    if type(budget) is not int or budget not in _BUDGETS:
        raise adapter.option_error(_BUDGET, f"one of {', '.join(map(str, _BUDGETS))}")
    return budget


_TEXT = Family(
    "Gemma4ForCausalLM",
    "gemma4",
    defaults={"tie_word_embeddings": True},
    text_defaults={"gemma4": gemma_text.DEFAULTS["gemma4"]},
    decoder=gemma_text.describe_gemma4,
)
_SEEING = replace(
    _TEXT,
    architecture="Gemma4ForConditionalGeneration",
    modalities=("image", "video"),
    tower=towers.VisionTower,
    adapter=Gemma4Adapter,
    defaults=_TEXT.defaults
    | {"image_token_id": 258880, "video_token_id": 258884, "audio_token_id": 258881},
    vision_defaults=towers.VISION_DEFAULTS,
)
FAMILIES = {
    "gemma4_text": _TEXT,
    "gemma4": _SEEING,
    "gemma4_with_audio": replace(
        _SEEING,
        modalities=("image", "video", "audio"),
        tower=towers.BothTowers,
        adapter=HearingAdapter,
        claims=lambda top: top["model_type"] == "gemma4" and top.get("audio_config") is not None,
    ),
}
