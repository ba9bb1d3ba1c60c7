"""What a model family gives to the frontend (its prompt side) and to the engine (its weights)."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from PIL.Image import Image

from dynamo_mm.errors import RequestError
from dynamo_mm.kernels import CacheView
from dynamo_mm.models.caches import CacheGroup
from dynamo_mm.models.media import Layout, SampledClip, VideoInfo


@dataclass(frozen=True)
class ModelShape:
    vocab_size: int
    max_positions: int
    embedding_width: int  # of a media row: the hidden size, times one more per extra layer input
    position_axes: int  # 1, or 3 for (time, height, width)
    caches: tuple[CacheGroup, ...]
    two_way_tokens: tuple[int, ...] = ()  # placeholders whose unbroken runs are computed at once


@dataclass(slots=True)
class Step:
    """The tokens of several sequences, one after another."""

    token_ids: torch.Tensor  # int64 [tokens]
    positions: torch.Tensor  # int64 [position_axes, tokens]
    media: tuple[torch.Tensor, torch.Tensor] | None  # token indices, and their rows
    caches: Sequence[CacheView]  # one for each of the shape's groups; written to
    wanted: torch.Tensor  # int64 token indices, rising; may be empty
    # For each run of tokens, its adapter's hash or b"", and its length. Empty if none has one.
    adapters: Sequence[tuple[bytes, int]] = ()


class Decoder(Protocol):
    capturable: bool  # in a CUDA graph: no decode step depends on values that the host reads

    def forward(self, step: Step) -> torch.Tensor:
        """The hidden states of the wanted tokens. A step may be repeated."""

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """The final norm and the head: float32 [len(hidden), vocab_size]."""


class Tower(Protocol):
    def __call__(self, tiles: Sequence[np.ndarray]) -> Generator[None, None, list[torch.Tensor]]:
        """Encode `TileData.pixels` of any mix of sizes, to [rows, embedding_width] each.

        It yields after every small piece of work, so that decode steps can run in between.
        """


@dataclass(frozen=True)
class Processed:
    layout: Layout
    tiles: list[np.ndarray]  # as `TileData.pixels`


@dataclass(frozen=True)
class FramePlan:
    """Which frames a family wants of a clip, and how to shrink each as soon as it is decoded."""

    times: tuple[float, ...]
    transform: Callable[[np.ndarray], np.ndarray]


class MediaAdapter(ABC):
    """A family's prompt side. It loads no weights, and any thread may call it.

    `options` are the request's `mm_processor_kwargs`, whose names are among `option_names`.
    A bad value, layout or size raises `RequestError`.
    """

    option_names: ClassVar[frozenset[str]]
    # By modality: the text that the chat template writes for a part, which `expand` replaces.
    markers: Mapping[str, str]
    # By modality: the token that takes one embedding row.
    placeholder_ids: Mapping[str, int]
    # Every token text that `expand` can write and that a user's text must never turn into.
    reserved_tokens: Sequence[str]

    def process_image(
        self, image: Image, options: Mapping[str, Any], *, low_detail: bool
    ) -> Processed:
        raise RequestError("this model does not take images")

    def budget_options(self, size: tuple[int, int], budget: int) -> Mapping[str, Any]:
        """Options for `process_image` that suit a picture of this width and height.

        They spend no more than its size calls for, than the checkpoint's defaults would, or than
        `budget` pixels beside an overview, but never less than the family's smallest tiling.
        """
        return {}

    def page_edge(self, options: Mapping[str, Any]) -> int:
        """The long side at which a document's page is drawn. This is A4 at 144 dpi."""
        return 1684

    def count_tokens(self, layout: Layout) -> int:
        """Of an item in a prompt, or a lower bound."""
        return sum(self.tile_rows(layout))

    def plan_frames(
        self,
        info: VideoInfo,
        options: Mapping[str, Any],
        fps: float | None,
        max_frames: int | None,
        tokens: int,
    ) -> FramePlan:
        """None stands for the model's own rate and cap. Its own keep the clip within `tokens`."""
        raise RequestError("this model does not take video")

    def process_video(self, video: SampledClip) -> Processed:
        """`video` holds the transformed frames, which may be fewer than planned."""
        raise RequestError("this model does not take video")

    @abstractmethod
    def infer_layout(self, shape: tuple[int, ...], grid: tuple[int, ...] | None) -> Layout:
        """The layout of an embedding of this shape that came with at most a grid."""

    def layout_of_tokens(self, tokens: Mapping[int, int]) -> Layout:
        """The layout of an image embedding that came with the ids around its rows, by offset."""
        raise RequestError("this model takes no image_special_tokens with an embedding")

    @abstractmethod
    def tile_rows(self, layout: Layout) -> list[int]:
        """The embedding rows of each tile. This also vets a layout that a client sent."""

    @abstractmethod
    def expand(self, layout: Layout) -> str:
        """The prompt text of an item, with one placeholder per row."""

    def positions(self, token_ids: np.ndarray, layouts: Sequence[Layout]) -> np.ndarray | None:
        """`Prompt.positions`. Generated tokens continue from the last column's largest, plus 1."""
        return None


class AudioAdapter(MediaAdapter):
    """The prompt side of a family that takes audio in a chat."""

    sample_rate: int

    @abstractmethod
    def audio_rows(self, samples: int) -> int:
        """The embedding rows of a clip of this length."""

    @abstractmethod
    def process_audio(self, samples: np.ndarray) -> Processed:
        """`samples` are int16, in one channel, at `sample_rate`."""


@dataclass(frozen=True)
class SpeechFormat:
    """The prompt side of a family that only transcribes, one window of audio at a time.

    A prompt is `rows` placeholders, padding up to `text_start`, and then

        [previous, CONTEXT...] start [LANGUAGE] TASK...
    """

    sample_rate: int
    window: int  # samples
    rows: int  # each has a time token
    text_start: int
    longest_context: int
    language_names: Mapping[str, str]  # by ISO 639 code
    alignment_heads: tuple[tuple[int, int], ...]  # as in `Align`
    # The rest are token ids.
    language_tokens: Mapping[str, int]  # by code; empty for a model of one language
    tasks: Mapping[str, tuple[int, ...]]  # "transcribe", and perhaps "translate"
    start: int
    end: int
    previous: int
    no_speech: int
    no_times: int
    first_time: int
    latest_first_time: int
    never: tuple[int, ...]
    never_first: tuple[int, ...]
