"""A request's media options, laid over the server's and checked."""

import json
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from dynamo_mm.config.frontend import FrontendConfig
from dynamo_mm.errors import RequestError
from dynamo_mm.media.page_choice import PageChoice
from dynamo_mm.media.parts import MediaOptions, MediaPart

_PROCESSOR, _IO = "mm_processor_kwargs", "media_io_kwargs"
# Names for how a clip is sampled, with the setting that each stands for.
_SAMPLING = {"fps": "fps", "max_frames": "max_frames", "num_frames": "max_frames"}
_MAX_FPS = 1000
_CPU_IMAGE_PIXELS = 1024 * 1024


@dataclass(frozen=True)
class Settings:
    processor: Mapping[str, Any]  # the family's own
    processor_json: str
    fps: float | None
    max_frames: int | None
    pruning_rate: float
    salt: str
    image_budget: int | None  # pixels
    pages: PageChoice
    page_text: bool

    def budget_of(self, part: MediaPart) -> int | None:
        return self.image_budget if part.kind == "image_url" and part.detail == "auto" else None


def resolve(
    options: MediaOptions, config: FrontendConfig, names: Collection[str], *, on_gpu: bool = False
) -> Settings:
    """`names` are the options that the model's family takes. `on_gpu` is where its tower runs."""
    server = _flatten(config.mm_processor_kwargs, config.media_io_kwargs, names)
    merged = server | _flatten(options.mm_processor_kwargs, options.media_io_kwargs, names)
    fps, max_frames = merged.pop("fps", None), merged.pop("max_frames", None)
    pages = PageChoice.read(merged.pop("pages", None), merged.pop("dpi", None), f"{_IO}.document.")
    if type(page_text := merged.pop("text", options.page_text)) is not bool:
        raise RequestError(f"{_IO}.document.text must be true or false.", param=f"{_IO}.document")
    if max_frames is not None and max_frames > config.media.max_video_frames:
        raise RequestError(
            f"{max_frames} frames are over the limit of {config.media.max_video_frames} "
            "(--max-video-frames)."
        )
    rate = options.video_pruning_rate
    rate = config.video_pruning_rate if rate is None else rate
    if type(rate) not in (int, float) or not 0 <= rate < 1:
        raise RequestError(
            "video_pruning_rate must be at least 0 and below 1.", param="video_pruning_rate"
        )
    return Settings(
        merged,
        json.dumps(merged, sort_keys=True),
        None if fps is None else float(fps),
        None if max_frames == -1 else max_frames,
        rate,
        options.salt,
        # Every option of a family says how to size a picture, and so takes the budget's place.
        None if merged else _image_budget(config.image_budget, on_gpu),
        pages,
        page_text,
    )


def _image_budget(setting: str | int, on_gpu: bool) -> int | None:
    if setting == "auto":
        return sys.maxsize if on_gpu else _CPU_IMAGE_PIXELS
    return setting if isinstance(setting, int) else None


def _flatten(processor: Any, io: Any, names: Collection[str]) -> dict[str, Any]:
    processor = _known(processor, _PROCESSOR, {*names, *_SAMPLING})
    io = _known(io, _IO, ("image", "video", "document"))
    _known(io.get("image"), f"{_IO}.image", ())
    video = _known(io.get("video"), f"{_IO}.video", _SAMPLING)

    flat = {name: value for name, value in processor.items() if name not in _SAMPLING}
    for param, values in ((_PROCESSOR, processor), (f"{_IO}.video", video)):
        for name in values.keys() & _SAMPLING.keys():
            setting, value = _SAMPLING[name], values[name]
            _check_sampling(setting, value, f"{param}.{name}")
            if flat.setdefault(setting, value) != value:
                raise RequestError(f"{setting} is given twice, with different values.", param=param)
    return flat | _known(io.get("document"), f"{_IO}.document", ("pages", "dpi", "text"))


def _known(values: Any, param: str, names: Collection[str]) -> dict[str, Any]:
    """A null value is the same as a missing one."""
    if values is None:
        return {}
    if not isinstance(values, Mapping):
        raise RequestError(f"{param} must be a JSON object.", param=param)
    for name in values:
        if name not in names:
            accepted = ", ".join(sorted(names)) or "none"
            raise RequestError(
                f"{param} has no option {str(name)[:64]!r}. It takes: {accepted}.", param=param
            )
    return {name: value for name, value in values.items() if value is not None}


def _check_sampling(setting: str, value: Any, param: str) -> None:
    if setting == "fps":
        if type(value) not in (int, float) or not 0 < value <= _MAX_FPS:
            raise RequestError(f"{param} must be above 0 and at most {_MAX_FPS}.", param=param)
    elif type(value) is not int or not (value > 0 or value == -1):
        raise RequestError(
            f"{param} must be a positive integer, or -1 for the model's own cap.", param=param
        )
