"""The server's own steps from media to tiles, for a command that runs without a server."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from dynamo_mm.config.frontend import FrontendConfig
from dynamo_mm.errors import RequestError
from dynamo_mm.media.cache import ProcessorCache
from dynamo_mm.media.decoder import Job, MediaDecoder
from dynamo_mm.media.lanes import Lanes
from dynamo_mm.media.options import resolve
from dynamo_mm.media.parts import MediaOptions, MediaPart, PreparedMedia
from dynamo_mm.media.sources import Sources
from dynamo_mm.media.tensor_files import is_tensor_file
from dynamo_mm.models.interface import MediaAdapter

if TYPE_CHECKING:
    from dynamo_mm.models.registry import Model


async def prepare_files(
    parts: Sequence[MediaPart],
    options: MediaOptions,
    config: FrontendConfig,
    model: "Model",
    adapter: MediaAdapter,
    *,
    on_gpu: bool,
) -> list[PreparedMedia]:
    """An item for each part or page. Its content tells an image from a video and from audio."""
    settings = resolve(options, config, adapter.option_names, on_gpu=on_gpu)
    lanes = Lanes(config.media.media_decode_timeout)
    sources = Sources(config.media, lanes)
    decoder = MediaDecoder(config.media, model, adapter, lanes, ProcessorCache(0))

    async def prepare(part: MediaPart) -> Sequence[PreparedMedia]:
        try:
            content = await sources.read(part)
            if is_tensor_file(content.blob):
                raise RequestError("The file is not an image, a video or audio.")
            part = await decoder.identify(part, content)
            if part.modality == "video" and set(adapter.markers) == {"audio"}:
                part = replace(part, kind="audio_url")
            # What fits the context depends on the pruning rate of the request that sends it.
            items = await decoder.decode(Job(part, content, settings, sys.maxsize))
            return [replace(item, data=tuple(await item.loaded())) for item in items]
        except RequestError as error:
            raise RequestError(f"{part.param}: {error}", error.status) from error

    try:
        return [item for part in parts for item in await prepare(part)]
    finally:
        lanes.close()
        await sources.close()
