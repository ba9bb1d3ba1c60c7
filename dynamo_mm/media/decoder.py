"""From a part's bytes to its tiles, by way of the model family's adapter."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from dynamo_mm.config.frontend import MediaPolicy
from dynamo_mm.errors import RequestError
from dynamo_mm.media import embeddings
from dynamo_mm.media.audio import decode_audio
from dynamo_mm.media.cache import Items, ProcessorCache
from dynamo_mm.media.containers import find_modality
from dynamo_mm.media.documents.pages import Pages
from dynamo_mm.media.frame_list import FrameList
from dynamo_mm.media.images import count_pixels, decode_page
from dynamo_mm.media.lanes import Checkpoint, Lane, Lanes
from dynamo_mm.media.limits import check_bytes, check_tokens
from dynamo_mm.media.options import Settings
from dynamo_mm.media.parts import Kind, MediaPart, PreparedMedia
from dynamo_mm.media.printed import looks_printed
from dynamo_mm.media.signatures import is_image, is_pdf, is_tiff
from dynamo_mm.media.sources import Content
from dynamo_mm.media.tensor_files import TensorFile, is_tensor_file, read_tensor_file
from dynamo_mm.media.tiles import build_item, kept_rows
from dynamo_mm.media.video import Clip
from dynamo_mm.models.interface import AudioAdapter, FramePlan, MediaAdapter, Processed
from dynamo_mm.models.media import SampledClip

if TYPE_CHECKING:
    from dynamo_mm.models.registry import Model

_KINDS: dict[str | None, Kind] = {"video": "video_url", "audio": "audio_url", None: "image_url"}


@dataclass(frozen=True)
class DecodeJob:
    part: MediaPart
    content: Content
    settings: Settings
    max_tokens: int
    clips: int = 1  # of the request, which share the context


class MediaDecoder:
    def __init__(
        self,
        policy: MediaPolicy,
        model: "Model",
        adapter: MediaAdapter,
        lanes: Lanes,
        cache: ProcessorCache,
    ) -> None:
        self.pages = Pages(policy, adapter, lanes, cache)
        self._policy = policy
        self._model = model
        self._adapter = adapter
        self._lanes = lanes

    async def identify(self, part: MediaPart, content: Content) -> MediaPart:
        """Clients that know only `image_url` send clips and sounds in it."""
        blob = content.blob
        if part.kind != "image_url":
            return part
        if content.frames:
            return replace(part, kind="video_url")
        if is_image(blob) or is_pdf(blob) or is_tensor_file(blob):
            return part
        found = await self._lanes.for_reading(0).run(lambda _: find_modality(blob))
        return replace(part, kind=_KINDS[found])

    async def decode(self, job: DecodeJob) -> Items:
        """The items before pruning."""
        blob = job.content.blob
        lane = self._lanes.for_decoding(blob.size)
        if job.part.is_embeds or is_tensor_file(blob):
            self.require_embeddings()
            return await lane.run(lambda _: self._embeddings(job))
        self._require(job.part.modality)
        if job.part.modality == "audio":
            return (await self._lanes.for_audio(blob.size).run(partial(self._audio, job)),)
        if job.part.modality == "video":
            return (await self._lanes.video.run(partial(self._video, job)),)
        if is_pdf(blob) or is_tiff(blob):
            how = job.content, job.settings, job.part.detail == "low", job.max_tokens
            if pages := await self._lanes.pages.run(partial(self.pages.plan, *how)):
                return pages
        # Most images belong in the lane that reads their header, and need no second hand-over.
        outcome = await lane.run(partial(self._image_or_lane, job, lane))
        if isinstance(outcome, Lane):
            return await outcome.run(partial(self._image, job))
        return outcome

    def clip_tokens(self, job: DecodeJob) -> int:
        """What a clip takes at most by default. A quarter of the context is left for text."""
        return min(job.max_tokens, self._model.shape.max_positions) * 3 // 4 // job.clips

    def require_embeddings(self) -> None:
        if not self._policy.enable_mm_embeds:
            raise RequestError("Embeddings are taken only by a server with --enable-mm-embeds.")

    def _require(self, modality: str) -> None:
        if modality not in self._adapter.markers:
            raise RequestError(f"This model takes no {modality} input.")

    def _image_or_lane(self, job: DecodeJob, lane: Lane, checkpoint: Checkpoint) -> Items | Lane:
        blob = job.content.blob
        pixels = count_pixels(blob, self._policy.max_image_pixels)
        fitting = self._lanes.for_decoding(blob.size, pixels)
        return self._image(job, checkpoint) if fitting is lane else fitting

    def _image(self, job: DecodeJob, checkpoint: Checkpoint) -> Items:
        image = decode_page(job.content.blob, 0, self._policy.max_image_pixels)
        options, low_detail = job.settings.processor, job.part.detail == "low"
        # Models read text at the size at which they were trained on it, often an enlarged one.
        if (budget := job.settings.budget_of(job.part)) and not looks_printed(image):
            options = self._adapter.budget_options(image.size, budget)
        processed = self._adapter.process_image(image, options, low_detail=low_detail)
        return (self._item(processed, job),)

    def _video(self, job: DecodeJob, checkpoint: Checkpoint) -> PreparedMedia:
        settings, tokens, fps = job.settings, self.clip_tokens(job), job.settings.fps
        clip: Clip | FrameList
        if frames := job.content.frames:
            # They were sampled by the client, so the rate tells when they were taken.
            fps = fps or 1.0
            clip = FrameList(frames, fps, self._policy.max_image_pixels, checkpoint)
        else:
            clip = Clip(job.content.blob, self._policy, checkpoint)
        plan = self._adapter.plan_frames(
            clip.info, settings.processor, fps, settings.max_frames, tokens
        )
        self._check_plan(clip, plan, job)
        processed = self._adapter.process_video(clip.sample(plan.times, plan.transform))
        return replace(self._item(processed, job), planned_tokens=tokens)

    def _check_plan(self, clip: Clip | FrameList, plan: FramePlan, job: DecodeJob) -> None:
        """The first frame tells what the others will cost."""
        frames = len(plan.times)
        if frames > self._policy.max_video_frames:
            raise RequestError(
                f"The video would be sampled to {frames} frames, over the limit of "
                f"{self._policy.max_video_frames} (--max-video-frames). Lower fps or num_frames."
            )
        first = SampledClip(clip.info, [plan.transform(clip.first_frame)], plan.times[:1])
        processed = self._adapter.process_video(first)
        tile, rows = processed.tiles[0], self._adapter.tile_rows(processed.layout)[0]
        tiles = math.ceil(frames / len(tile))
        check_tokens(kept_rows(tiles, rows, job.settings.pruning_rate), job.max_tokens)
        check_bytes(tiles * tile.nbytes, self._policy)

    def _audio(self, job: DecodeJob, checkpoint: Checkpoint) -> PreparedMedia:
        adapter, policy = self._adapter, self._policy
        assert isinstance(adapter, AudioAdapter)

        def progress(count: int) -> None:
            checkpoint()
            check_tokens(adapter.audio_rows(count), job.max_tokens)
            check_bytes(2 * count, policy)

        rate, seconds = adapter.sample_rate, policy.max_audio_seconds
        samples = decode_audio(job.content.blob, rate, seconds, progress)
        return self._item(adapter.process_audio(samples), job)

    def _item(self, processed: Processed, job: DecodeJob) -> PreparedMedia:
        rows = self._adapter.tile_rows(processed.layout)
        return build_item(processed.layout, processed.tiles, rows, job.settings.salt)

    def _embeddings(self, job: DecodeJob) -> Items:
        blob, grid = job.content.blob, job.content.grid
        check_bytes(blob.size + (grid.size if grid else 0), self._policy)
        file = read_tensor_file(blob)
        if grid is not None:
            file = _with_grid(file, read_tensor_file(grid))
        width = self._model.shape.embedding_width
        items = embeddings.find_items(file, self._model.identity, width)
        # A saved tensor can repeat one row any number of times, so its file's size says nothing.
        check_bytes(sum(item.rows for item in items) * width * 4, self._policy)
        return tuple(self._embedded_item(item, job) for item in items)

    def _embedded_item(self, item: embeddings.Embedded, job: DecodeJob) -> PreparedMedia:
        if item.layout is None:
            if job.part.kind == "video_url":
                raise RequestError("A video's embeddings must come from `dynamo-mm encode`.")
            check_tokens(item.rows, job.max_tokens)
        layout = self._adapter.layout_of_tokens(item.tokens) if item.tokens else item.layout
        layout = layout or self._adapter.infer_layout(tuple(item.tensor.shape), item.grid)
        self._require(layout.modality)
        if job.part.modality == "audio":
            self._require("audio")  # or bare rows would pass for an image's
        rows = self._adapter.tile_rows(layout)
        if sum(rows) != item.rows:
            raise RequestError(
                f"The embedding has {item.rows} rows, but its layout takes {sum(rows)}."
            )
        tiles = np.split(embeddings.checked_values(item), np.cumsum(rows[:-1], dtype=int))
        return build_item(layout, tiles, rows, job.settings.salt)


def _with_grid(file: TensorFile, grid: TensorFile) -> TensorFile:
    if len(file.tensors) != 1 or len(grid.tensors) != 1:
        raise RequestError(f"{embeddings.EMBEDS} and {embeddings.GRID} must each be one tensor.")
    tensors = (*file.tensors.values(), *grid.tensors.values())
    return TensorFile(dict(zip((embeddings.EMBEDS, embeddings.GRID), tensors, strict=True)))
