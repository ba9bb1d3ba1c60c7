"""SmolVLM and Idefics3: square tiles through SigLIP. A layout's grid is (rows, columns).

A grid of (0, 0) is the overview tile alone; any other is followed by the overview.
"""

import math
from collections.abc import Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from dynamo_mm.errors import RequestError
from dynamo_mm.models import adapter, tiling
from dynamo_mm.models.config import ModelConfig, require
from dynamo_mm.models.family import Family
from dynamo_mm.models.interface import FramePlan, Processed
from dynamo_mm.models.layers import vit
from dynamo_mm.models.layers.clip_trunks import SIGLIP_DEFAULTS, SiglipTrunk
from dynamo_mm.models.loading.weights import Weights
from dynamo_mm.models.media import Layout, SampledClip, VideoInfo

_IMAGE, _BORDER, _OVERVIEW = "<image>", "<fake_token_around_image>", "<global-img>"
_MAX_TILES_PER_SIDE = 6  # the tokenizer has row and column tokens up to here
_MAX_EDGE = 4096  # the processor's own limit


class SmolVlmTower(SiglipTrunk):
    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        super().__init__(config, weights, "vision_model", config.top["scale_factor"])
        self._project = weights.linear(
            {"connector.modality_projection.proj": config.text.hidden_size},
            config.vision["hidden_size"] * self._merge**2,
            bias=False,
        )

    def _position_numbers(self, side: int) -> torch.Tensor:
        """The model finds them by float32 bucketing, whose rounding it was trained with."""
        coordinates = torch.arange(side) * (1 / torch.tensor(side))
        buckets = torch.bucketize(coordinates, torch.arange(1 / side, 1.0, 1 / side), right=True)
        return (buckets[:, None] * side + buckets).flatten()

    def _encode(self, tiles: Sequence[np.ndarray]) -> vit.Steps[Sequence[torch.Tensor]]:
        x = yield from self._states(tiles)
        return self._project(x.view(len(x) // self._merge**2, -1)).chunk(len(tiles))


class Idefics3Adapter(adapter.BaseAdapter):
    option_names = frozenset({"do_image_splitting", "size"})
    max_aspect_ratio = 10_000

    def __init__(self, config: ModelConfig, tokenizer: Any) -> None:
        super().__init__(config, tokenizer)
        self._tile = tile = self._images.max_image_size["longest_edge"]
        require("tile size", tile, config.vision["image_size"])
        require("do_resize", self._images.do_resize, True)
        self._rows = (tile // config.vision["patch_size"] // config.top["scale_factor"]) ** 2
        self._edge = self._images.size["longest_edge"]
        self._max_edge = max(self._edge, min(_MAX_EDGE, _MAX_TILES_PER_SIDE * tile))
        self._max_side = -(-self._max_edge // tile)
        self.markers = {"image": _IMAGE}
        self.placeholder_ids = {"image": self._token_id(_IMAGE)}
        sides = range(self._max_side)
        cells = [_cell(row, column) for row in sides for column in sides]
        self.reserved_tokens = [_IMAGE, _BORDER, _OVERVIEW, *cells]

    def process_image(
        self, image: Image, options: Mapping[str, Any], *, low_detail: bool
    ) -> Processed:
        from transformers.image_utils import SizeDict

        split, edge = self._read_options(options)
        # These are the processor's steps and pixels. Calling it would put the channels first,
        # which makes each resize two to three times slower.
        pixels, side = adapter.channels_first(np.asarray(self._bounded(image))), self._tile
        tiles, grid = [], (0, 0)
        if not low_detail:
            pixels = self._images.resize(pixels, SizeDict(longest_edge=edge), self._images.resample)
        if split and not low_detail and max(pixels.shape[1:]) > side:
            pixels = self._images.resize_for_vision_encoder(pixels, side, self._images.resample)
            tiles = [tile for line in pixels.split(side, 1) for tile in line.split(side, 2)]
            grid = (pixels.shape[1] // side, pixels.shape[2] // side)
        overview = self._resize(pixels, side, side)
        return Processed(Layout("image", grid), adapter.as_tiles([*tiles, overview]))

    def budget_options(self, size: tuple[int, int], budget: int) -> Mapping[str, Any]:
        side, longest = self._tile, max(size)
        whole = {"do_image_splitting": False, "size": {"longest_edge": min(longest, self._edge)}}
        tilings = [tiling.stretched(whole, size, (side, side))]
        if self._images.do_image_splitting:
            for count in range(2, math.ceil(self._edge / side) + 1):
                edge = min(count * side, self._edge)
                tiles = count * math.ceil(count * min(size) / longest)
                kept = min(1, edge / longest) ** 2
                options = {"size": {"longest_edge": edge}}
                tilings.append(tiling.Tiling(options, tiles * side**2, kept))
        return tiling.choose(tilings, budget)

    def page_edge(self, options: Mapping[str, Any]) -> int:
        return self._read_options(options)[1]

    def infer_layout(self, shape: tuple[int, ...], grid: tuple[int, ...] | None) -> Layout:
        if grid is None and np.prod(shape[:-1]) != self._rows:
            raise RequestError(
                f"an image embedding needs its grid (tile rows, tile columns) unless it is one "
                f"tile of {self._rows} rows"
            )
        return Layout("image", grid or (0, 0))

    def tile_rows(self, layout: Layout) -> list[int]:
        self._check_layout(layout, 2)
        rows, columns = layout.grid
        if max(rows, columns) > self._max_side or (rows == 0) != (columns == 0):
            raise RequestError(f"a tile grid must be (0, 0), or 1 to {self._max_side} each way")
        tiles = len(layout.times) if layout.modality == "video" else rows * columns + 1
        return [self._rows] * tiles

    def expand(self, layout: Layout) -> str:
        rows, columns = layout.grid
        tile = _IMAGE * self._rows
        lines = [
            "".join(_BORDER + _cell(row, column) + tile for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        return "".join(lines) + ("\n" if rows else "") + _BORDER + _OVERVIEW + tile + _BORDER

    def _read_options(self, options: Mapping[str, Any]) -> tuple[bool, int]:
        size = adapter.size_options(options, "longest_edge")
        return (
            adapter.bool_option(options, "do_image_splitting", self._images.do_image_splitting),
            adapter.int_option(size, "size.longest_edge", self._edge, 1, self._max_edge),
        )


class SmolVlmAdapter(Idefics3Adapter):
    def __init__(self, config: ModelConfig, tokenizer: Any) -> None:
        from transformers import SmolVLMVideoProcessor
        from transformers.image_utils import SizeDict

        super().__init__(config, tokenizer)
        self._videos = SmolVLMVideoProcessor.from_pretrained(config.directory)
        self._frame_size = SizeDict(longest_edge=self._videos.size["longest_edge"])
        self.markers = {"image": _IMAGE, "video": "<video>"}
        self.placeholder_ids = dict.fromkeys(self.markers, self._token_id(_IMAGE))

    def plan_frames(
        self,
        info: VideoInfo,
        options: Mapping[str, Any],
        fps: float | None,
        max_frames: int | None,
        tokens: int,
    ) -> FramePlan:
        self._read_options(options)
        fitting = max(1, tokens // (self._rows + adapter.LABEL_TOKENS))
        sample = partial(
            self._videos.sample_frames,
            num_frames=max_frames
            or min(self._videos.num_frames or adapter.DEFAULT_MAX_FRAMES, fitting),
            fps=min(fps or self._videos.fps or adapter.DEFAULT_FPS, info.fps),
        )
        times = self._sample_times(info, sample, self._frame_limit(self._rows))
        return FramePlan(times, self._shrink_frame)

    def process_video(self, video: SampledClip) -> Processed:
        return Processed(Layout("video", (0, 0), video.times, video.info.duration), video.frames)

    def expand(self, layout: Layout) -> str:
        from num2words import num2words
        from transformers.models.smolvlm import processing_smolvlm as texts

        if layout.modality == "image":
            return super().expand(layout)
        intro = texts.DEFAULT_VIDEO_INTRO.format(
            frame_count=num2words(len(layout.times)),
            video_duration=timedelta(seconds=int(layout.duration)),
        )
        frame = super().expand(Layout("image", (0, 0)))
        stamps = ("{:02d}:{:02d}".format(*divmod(int(time), 60)) for time in layout.times)
        frames = (texts.FRAME_TIMESTAMP_MESSAGE.format(timestamp=stamp) + frame for stamp in stamps)
        return intro + "".join(frames) + texts.DEFAULT_MEDIA_OUTTRO

    def _shrink_frame(self, frame: np.ndarray) -> np.ndarray:
        pixels = adapter.channels_first(frame)
        tile = self._videos.resize(pixels, self._frame_size, self._videos.resample)
        return adapter.as_tiles([tile])[0]


def _cell(row: int, column: int) -> str:
    return f"<row_{row + 1}_col_{column + 1}>"


def _with_video_template(template: str) -> str:
    """The checkpoints' templates drop video parts; for those the processor has its own."""
    from transformers.models.smolvlm.processing_smolvlm import DEFAULT_CHAT_TEMPLATE

    has_video = (
        "messages | map(attribute='content') | select | reject('string')"
        " | map('selectattr', 'type', 'equalto', 'video') | map('list') | select | list"
    )
    own = template.removesuffix("\n")  # as Jinja does at the end of a template
    return f"{{% if {has_video} %}}{DEFAULT_CHAT_TEMPLATE}{{% else %}}{own}{{% endif %}}"


_family = partial(
    Family,
    text_type="llama",
    tower=SmolVlmTower,
    defaults={"scale_factor": 2},
    vision_defaults=SIGLIP_DEFAULTS
    | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32},
)
IDEFICS3 = _family(
    "Idefics3ForConditionalGeneration", modalities=("image",), adapter=Idefics3Adapter
)
SMOLVLM = _family(
    "SmolVLMForConditionalGeneration",
    modalities=("image", "video"),
    adapter=SmolVlmAdapter,
    adapt_template=_with_video_template,
)
