"""The server's own steps from media to tiles, for a command that runs without a server."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from dynamo_mm.config.frontend import FrontendConfig
from dynamo_mm.errors import RequestError
from dynamo_mm.media.decoder import Job, MediaDecoder
from dynamo_mm.media.lanes import Lanes
from dynamo_mm.media.options import resolve
from dynamo_mm.media.parts import MediaOptions, MediaPart, PreparedMedia
from dynamo_mm.media.signatures import is_video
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
    """One item per part. Whether it is an image, a video or audio is told by model and content."""
    settings = resolve(options, config, adapter.option_names, on_gpu=on_gpu)
    lanes = Lanes(config.media.media_decode_timeout)
    sources = Sources(config.media, lanes)
    decoder = MediaDecoder(config.media, model, adapter, lanes)

    async def prepare(part: MediaPart) -> PreparedMedia:
        try:
            content = await sources.read(part)
            if is_tensor_file(content.blob):
                raise RequestError("The file is not an image, a video or audio.")
            if "audio" in adapter.markers:
                part = MediaPart("audio_url", None, param=part.param)
            elif is_video(content.blob):
                part = MediaPart("video_url", None, param=part.param)
            # What fits the context depends on the pruning rate of the request that sends it.
            return (await decoder.decode(Job(part, content, settings, sys.maxsize)))[0]
        except RequestError as error:
            raise RequestError(f"{part.param}: {error}", error.status) from error

    try:
        return [await prepare(part) for part in parts]
    finally:
        lanes.close()
        await sources.close()
