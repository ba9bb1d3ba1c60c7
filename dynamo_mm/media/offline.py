"""The server's own way from media to tiles, for a command that runs without a server."""

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from dynamo_mm.config.frontend import FrontendConfig, MediaPolicy
from dynamo_mm.media.pipeline import MediaCommons, MediaPipeline
from dynamo_mm.models.interface import MediaAdapter

if TYPE_CHECKING:
    from dynamo_mm.models.registry import Model

# The files and the machine are the user's own.
_POLICY = MediaPolicy(
    allowed_local_media_path=Path("/"),
    max_file_size_mb=math.inf,
    media_decode_timeout=86400,
    enable_mm_embeds=True,
)


@asynccontextmanager
async def own_pipeline(
    model: "Model",
    adapter: MediaAdapter | None,
    image_budget: str | int = "off",
    *,
    on_gpu: bool = False,
) -> AsyncIterator[MediaPipeline]:
    config = FrontendConfig("", image_budget=image_budget, media=_POLICY)
    pipeline = MediaPipeline(config, model, adapter, lambda: on_gpu, MediaCommons())
    try:
        yield pipeline
    finally:
        await pipeline.close()
