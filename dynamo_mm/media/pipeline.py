"""The frontend's entry to media: read each part once, and decode only what is new."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from dynamo_mm.config.frontend import MB, FrontendConfig
from dynamo_mm.errors import RequestError, StartupError
from dynamo_mm.media.audio import decode_audio
from dynamo_mm.media.blob import Blob
from dynamo_mm.media.cache import Items, ProcessorCache, SharedWork
from dynamo_mm.media.decoder import DecodeJob, MediaDecoder
from dynamo_mm.media.documents.wording import text_item
from dynamo_mm.media.fetch import MAX_LINK_LENGTH, is_link
from dynamo_mm.media.lanes import Checkpoint, Lane, Lanes, open_lanes
from dynamo_mm.media.limits import Tally, check_bytes, check_counts
from dynamo_mm.media.options import Settings, resolve
from dynamo_mm.media.parts import MediaOptions, MediaPart, PreparedMedia
from dynamo_mm.media.requester import requester
from dynamo_mm.media.signatures import is_image, is_office, is_pdf
from dynamo_mm.media.sources import Content, Sources
from dynamo_mm.media.tensor_files import is_tensor_file
from dynamo_mm.media.tiles import pruned
from dynamo_mm.media.uploads import Uploads
from dynamo_mm.media.uuids import Uuids
from dynamo_mm.media.voice import RATE, Recording, find_speech
from dynamo_mm.models.interface import MediaAdapter
from dynamo_mm.offload import run_bounded

if TYPE_CHECKING:
    from dynamo_mm.models.registry import Model

# Of one request, so that its many parts neither fill the queues nor outrun its limits.
_PARTS_AT_ONCE = 8
_MOST_UNEXPECTED_CLIPS = 64  # their files are held together
_USUAL_BYTES = (16 * MB, 128 * MB)  # that a picture and a clip decode to


@dataclass(frozen=True)
class MediaCommons:
    """What the models of a frontend share, so that more of them take no more threads or memory."""

    lanes: dict[str, Lane] = field(default_factory=open_lanes)
    cache: set[ProcessorCache] = field(default_factory=set)
    uploads: Uploads = field(default_factory=Uploads)
    uuids: Uuids = field(default_factory=Uuids)


class MediaPipeline:
    """Used from one event loop. Bad server settings raise `StartupError`."""

    def __init__(
        self,
        config: FrontendConfig,
        model: "Model | None",
        adapter: MediaAdapter | None,
        towers_on_gpu: Callable[[], bool],
        commons: MediaCommons,
    ) -> None:
        self._config = config
        self._towers_on_gpu = towers_on_gpu
        self._option_names = adapter.option_names if adapter else frozenset()
        self._lanes = Lanes(commons.lanes, config.media.media_decode_timeout)
        self._sources = Sources(config.media, self._lanes, commons.uploads)
        self._cache = ProcessorCache(int(config.mm_processor_cache_gb * 1024 * MB), commons.cache)
        self._decoder = None
        if model and adapter is not None and not config.text_only:
            self._decoder = MediaDecoder(config.media, model, adapter, self._lanes, self._cache)
            try:
                resolve(MediaOptions(), config, self._option_names)
            except RequestError as error:
                raise StartupError(str(error)) from None
        self._sees_pages = bool(self._decoder and adapter and "image" in adapter.markers)
        self._reads_text = not (model and model.pooling)  # an embedder's texts are its inputs
        self._shared = SharedWork()
        self._uuids = commons.uuids
        self.cache_hits = 0  # parts that needed no decoding of their own
        self.cache_misses = 0

    @property
    def cache_bytes(self) -> int:
        return self._cache.bytes

    @property
    def pages_drawn(self) -> int:
        return self._decoder.pages.drawn if self._decoder else 0

    async def prepare(
        self, parts: Sequence[MediaPart], options: MediaOptions, max_tokens: int
    ) -> list[list[PreparedMedia]]:
        """The items of each part. `max_tokens` is the context length.

        With ready embeddings, an item's `layout.modality` need not be that of its part's kind.
        """
        unread = {part.uuid for part in parts if part.uuid and part.source}
        try:
            on_gpu = self._towers_on_gpu()
            settings = resolve(options, self._config, self._option_names, on_gpu=on_gpu)
            return await self._prepare(parts, settings, max_tokens, unread) if parts else []
        finally:
            # The client has given these a new meaning, even if its data was never read.
            self._uuids.forget(unread, options.salt)

    async def decode_recording(self, file: Blob) -> Recording:
        """An uploaded file, which is not cached."""
        policy = self._config.media
        if self._config.text_only:
            raise RequestError("This server was started with --text-only and takes no media.")
        check_counts(Counter(audio=1), policy)

        def decode(checkpoint: Checkpoint) -> np.ndarray:
            def progress(count: int) -> None:
                checkpoint()
                check_bytes(2 * count, policy)

            return decode_audio(file, RATE, policy.max_audio_seconds, progress)

        claim = requester().claim
        async with claim.room(min(8 * file.size, _USUAL_BYTES[1])):
            with _blaming(MediaPart("input_audio", None, param="file")):
                samples = await self._lanes.for_audio(file.size).run(decode)
            claim.hold_media(samples.nbytes)
        lane = self._lanes.for_audio(samples.nbytes)
        return Recording(samples, await lane.run(partial(find_speech, samples)))

    async def digest(self, url: str) -> bytes:
        """Only of media: the hash of any other file that the server can reach may be a secret."""
        part = MediaPart("image_url", url, param="url")
        decoder = self._seeing(part)
        with _blaming(part):
            async with requester().claim.room(_USUAL_BYTES[0]):
                content = await self._sources.read(part)
                blob = content.blob
                is_known = is_image(blob) or is_pdf(blob) or is_tensor_file(blob)
                if not is_known and (await decoder.identify(part, content)).kind == part.kind:
                    raise RequestError("The file is not an image, a document, a video or audio.")
        return content.digest

    async def close(self) -> None:
        self._shared.cancel()
        self._cache.close()
        await self._sources.close()

    async def _prepare(
        self, given: Sequence[MediaPart], settings: Settings, max_tokens: int, unread: set[str]
    ) -> list[list[PreparedMedia]]:
        self._admit(given)
        parts = _with_named_sources(given)
        tally, claim = Tally(self._config.media, max_tokens), requester().claim
        results: list[list[PreparedMedia]] = [[] for _ in parts]
        # A clip's frames depend on how many clips there are, so those in image parts wait.
        unexpected_clips: list[tuple[list[int], Content]] = []

        def deliver(index: int, items: Items) -> None:
            results[index] = [pruned(item, settings.pruning_rate) for item in items]
            claim.hold_media(tally.add(results[index]))

        async def load(group: list[int]) -> None:
            first = parts[group[0]]
            with _blaming(first):
                content = await self._sources.read(first)
                kind = first.kind
                if not self._is_text(first, content):
                    kind = (await self._seeing(first).identify(first, content)).kind
                for index in group:
                    parts[index] = replace(parts[index], kind=kind)
                if first.kind != kind == "video_url":
                    unexpected_clips.append((group, content))
                    _check_unexpected(len(unexpected_clips))
                    return
            await process((group, content))

        async def process(loaded: tuple[list[int], Content]) -> None:
            for index in loaded[0]:
                with _blaming(parts[index]):
                    job = DecodeJob(parts[index], loaded[1], settings, max_tokens, clips)
                    async with claim.room(_USUAL_BYTES[job.part.kind == "video_url"]):
                        deliver(index, await self._process(job))
                uuid, kind = job.part.uuid or "", job.part.kind
                if uuid in unread and await self._uuids.bind(uuid, settings.salt, loaded[1], kind):
                    unread.discard(uuid)

        async def reload(missed: tuple[int, bytes]) -> None:
            part = parts[missed[0]]
            content = await self._uuids.read(str(part.uuid), settings.salt, missed[1])
            if content is None:
                raise _unknown_uuid(part)
            await process(([missed[0]], content))

        # These come first, before the request's other parts can push them out of the cache.
        uncached = []
        for index, part in enumerate(parts):
            if not part.source:
                with _blaming(part):
                    parts[index], digest, items = await self._recall(part, settings)
                    if items:
                        deliver(index, items)
                    else:
                        uncached.append((index, digest))
        groups, clips = _group_by_source(parts), 1
        videos = [group for group in groups if parts[group[0]].kind == "video_url"]
        others = [group for group in groups if parts[group[0]].kind != "video_url"]
        await run_bounded(load, others, _PARTS_AT_ONCE)
        clips = max(1, sum(part.kind == "video_url" for part in parts))
        await run_bounded(process, unexpected_clips, _PARTS_AT_ONCE)
        await run_bounded(reload, uncached, _PARTS_AT_ONCE)
        await run_bounded(load, videos, _PARTS_AT_ONCE)
        return results

    def _seeing(self, part: MediaPart) -> MediaDecoder:
        if self._decoder is None:
            cause = "was started with --text-only" if self._config.text_only else "has a text model"
            hint = " It reads the text of a document in a file part." * self._reads_text
            raise RequestError(f"This server {cause} and takes no media.{hint}", param=part.param)
        return self._decoder

    def _is_text(self, part: MediaPart, content: Content) -> bool:
        is_unseen = is_pdf(content.blob) and not self._sees_pages
        return part.is_file and self._reads_text and (is_unseen or is_office(content.blob))

    def _admit(self, parts: Sequence[MediaPart]) -> None:
        """The refusals that need no data."""
        for part in parts:
            is_fetched = isinstance(part.source, str) and is_link(part.source)
            if not (part.is_file and self._reads_text) or (is_fetched and self._config.text_only):
                self._seeing(part)
            if part.is_embeds:
                with _blaming(part):
                    self._seeing(part).require_embeddings()
        policy = self._config.media
        if not policy.enable_mm_embeds:  # or else only a file's content tells its modality
            check_counts(Counter(part.modality for part in parts), policy)

    async def _recall(self, part: MediaPart, settings: Settings) -> tuple[MediaPart, bytes, Items]:
        """The part with its file's kind, that file's digest, and its items if they are cached."""
        if not part.uuid:
            raise RequestError("The part has neither media nor a uuid.")
        found = await self._uuids.find(part.uuid, settings.salt)
        if not found or part.kind not in ("image_url", found[1]):
            raise _unknown_uuid(part)
        digest, known = found[0], replace(part, kind=found[1])
        keys = (_cache_key(digest, known, settings, is_text) for is_text in {False, part.is_file})
        items = next(filter(None, map(self._cache.get, keys)), ())
        self.cache_hits += bool(items)
        return known, digest, items

    async def _process(self, job: DecodeJob) -> Items:
        is_text = self._is_text(job.part, job.content)
        key = _cache_key(job.content.digest, job.part, job.settings, is_text)
        # The room is not in the key, so that a uuid finds its clip beside any number of others.
        items, room = self._cache.get(key), self._decoder and self._decoder.clip_tokens(job)
        if items and items[0].planned_tokens in (None, room):
            self.cache_hits += 1
            return items

        async def decode() -> Items:
            if not is_text:
                return self._cache.put(key, await self._seeing(job.part).decode(job))
            how = job.content.blob, job.settings.pages, self._config.media, job.max_tokens
            return self._cache.put(key, await self._lanes.pages.run(partial(text_item, *how)))

        # A clip's frames, and whether it is refused as too long, depend on these too.
        is_clip = job.part.kind == "video_url"
        work = (key, job.settings.pruning_rate, job.max_tokens, job.clips if is_clip else 1)
        if work in self._shared:
            self.cache_hits += 1
        else:
            self.cache_misses += 1
        return await self._shared.join(work, decode)


def _unknown_uuid(part: MediaPart) -> RequestError:
    return RequestError(
        f"No media of this kind is stored with the uuid {str(part.uuid)[:128]!r}. "
        "Send the part again with its data.",
        param=part.param,
    )


def _check_unexpected(clips: int) -> None:
    if clips > _MOST_UNEXPECTED_CLIPS:
        raise RequestError(
            f"Over {_MOST_UNEXPECTED_CLIPS} clips must go in video_url parts, not in image parts."
        )


def _cache_key(digest: bytes, part: MediaPart, settings: Settings, is_text: bool) -> Hashable:
    detail = part.detail == "low", settings.budget_of(part), settings.pages, settings.page_text
    own = (settings.fps, settings.max_frames) if part.kind == "video_url" else detail
    return digest, part.kind, is_text, own, settings.processor_json, settings.salt


def _with_named_sources(parts: Sequence[MediaPart]) -> list[MediaPart]:
    """A bare uuid stands for the data that the same request gives it."""
    named = {part.uuid: part.source for part in parts if part.uuid and part.source}
    for part in parts:
        if part.uuid and part.source and part.source != named[part.uuid]:
            raise RequestError("Two parts have one uuid but different data.", param=part.param)
    return [
        replace(part, source=named[part.uuid]) if part.uuid in named else part for part in parts
    ]


def _group_by_source(parts: Sequence[MediaPart]) -> list[list[int]]:
    """A link that is named twice is fetched once. Long data is not worth hashing for this."""
    groups: defaultdict[Hashable, list[int]] = defaultdict(list)
    for index, part in enumerate(parts):
        if source := part.source:
            short = isinstance(source, str) and len(source) <= MAX_LINK_LENGTH
            is_shared = short and part.kind.endswith("_url")
            groups[(source, part.kind, part.is_file) if is_shared else index].append(index)
    return list(groups.values())


@contextlib.contextmanager
def _blaming(part: MediaPart) -> Iterator[None]:
    """Raises a copy, since requests that share a decoding also share its error."""
    try:
        yield
    except RequestError as error:
        param = error.param or part.param
        raise RequestError(str(error), error.status, param=param) from error.__cause__
