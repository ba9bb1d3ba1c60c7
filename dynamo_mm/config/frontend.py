"""Settings of the HTTP frontend and of the media that it accepts."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

MB = 1024 * 1024


@dataclass(frozen=True)
class MediaPolicy:
    """Where media may come from and how large it may be."""

    allowed_local_media_path: Path | None = None
    allowed_media_domains: tuple[str, ...] = ()
    max_file_size_mb: float = 1024
    media_fetch_timeout: float = 120.0
    media_decode_timeout: float = 300.0
    max_decoded_media_mb: float = 2048  # resized pixels and embeddings of one request
    max_image_pixels: int = 300_000_000
    max_video_pixels: int = 40_000_000  # of one frame
    max_video_seconds: float = 4 * 3600
    max_video_frames: int = 1024  # sampled frames of one clip
    max_audio_seconds: float = 4 * 3600
    enable_mm_embeds: bool = False
    limit_mm_per_prompt: Mapping[str, int] = field(default_factory=dict)  # by modality


@dataclass(frozen=True)
class FrontendConfig:
    served_model_name: str
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    text_only: bool = False
    max_body_size_mb: float = 1536  # the largest file, as base64
    mm_processor_cache_gb: float = 0.5
    image_budget: str | int = "off"  # off, auto or pixels, for images whose detail is auto
    video_pruning_rate: float = 0.0
    # Server-wide defaults, which a request's fields of the same names override key by key.
    mm_processor_kwargs: Mapping[str, Any] = field(default_factory=dict)
    media_io_kwargs: Mapping[str, Any] = field(default_factory=dict)
    media: MediaPolicy = field(default_factory=MediaPolicy)
