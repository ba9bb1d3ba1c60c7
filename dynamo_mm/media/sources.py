"""From what a part names to its bytes."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from dynamo_mm.config.frontend import MediaPolicy
from dynamo_mm.errors import RequestError, StartupError
from dynamo_mm.media.addresses import parse_domain
from dynamo_mm.media.blob import Blob
from dynamo_mm.media.data_url import (
    is_data_url,
    is_frame_list,
    read_base64,
    read_data_url,
    read_frame_list,
)
from dynamo_mm.media.embeddings import EMBEDS, GRID
from dynamo_mm.media.fetch import Fetcher, is_link
from dynamo_mm.media.lanes import Lanes
from dynamo_mm.media.local_files import LocalFile
from dynamo_mm.media.parts import MediaPart
from dynamo_mm.media.requester import requester
from dynamo_mm.media.signatures import is_still_image
from dynamo_mm.media.uploads import Uploads, is_file_id
from dynamo_mm.protocol.origin import DIGEST_DIGITS, link_key

_T = TypeVar("_T")
# Text up to this length takes under a millisecond, which is what waking a thread can cost.
_INLINE_CHARACTERS = 256 * 1024


@dataclass(frozen=True)
class Content:
    blob: Blob
    grid: Blob | None = None  # the second tensor of an `image_embeds` part
    frames: tuple[Blob, ...] = ()  # of a clip that came as a list; `blob` is the first

    @property
    def digest(self) -> bytes:
        if self.frames:
            return b"frames" + hashlib.sha256(b"".join(f.digest for f in self.frames)).digest()
        return self.blob.digest + (self.grid.digest if self.grid else b"")


class Sources:
    def __init__(self, policy: MediaPolicy, lanes: Lanes, uploads: Uploads) -> None:
        _check_policy(policy)
        self._policy = policy
        self._lanes = lanes
        self._uploads = uploads
        self._fetcher = Fetcher(policy)

    async def read(self, part: MediaPart) -> Content:
        source = part.source
        if part.is_embeds:
            return await self._read_embeds(
                source if isinstance(source, Mapping) else {EMBEDS: source}
            )
        if not isinstance(source, str):
            raise RequestError("The url must be a string.")
        if is_frame_list(source):
            reader = partial(read_frame_list, max_frames=self._policy.max_video_frames)
            first, *others = await self._decode(reader, source)
            is_clip = others or (part.kind == "video_url" and is_still_image(first))
            return Content(first, frames=(first, *others) if is_clip else ())
        if is_data_url(source):
            return Content(await self._decode(read_data_url, source))
        if is_file_id(source):
            return Content(await self._uploads.read(source, self._policy.max_file_size_mb))
        if part.kind == "input_audio":
            return Content(await self._decode(read_base64, source))
        if is_link(source):
            blob = await self._fetcher.fetch(source)
        else:
            file = await self._lanes.for_reading(0).run(lambda _: LocalFile(source, self._policy))
            blob = await self._lanes.for_reading(file.size).run(lambda _: file.read())
        requester().origin[link_key(source)] = blob.digest.hex()[:DIGEST_DIGITS]
        return Content(blob)

    async def close(self) -> None:
        await self._fetcher.close()

    async def _read_embeds(self, fields: Mapping[str, object]) -> Content:
        blobs = {}
        for name, text in fields.items():
            if name not in (EMBEDS, GRID):
                raise RequestError(
                    f"{EMBEDS} has no field {name[:64]!r}, only {EMBEDS} and {GRID}."
                )
            if not isinstance(text, str):
                raise RequestError(f"{name} must be a saved tensor in base64.")
            reader = read_data_url if is_data_url(text) else read_base64
            blobs[name] = await self._decode(reader, text)
        if EMBEDS not in blobs:
            raise RequestError(f"The field {EMBEDS} is missing.")
        return Content(blobs[EMBEDS], blobs.get(GRID))

    async def _decode(self, reader: Callable[[str, float], _T], text: str) -> _T:
        limit = self._policy.max_file_size_mb
        if len(text) <= _INLINE_CHARACTERS:
            return reader(text, limit)
        return await self._lanes.for_reading(len(text)).run(lambda _: reader(text, limit))


def _check_policy(policy: MediaPolicy) -> None:
    folder = policy.allowed_local_media_path
    if folder is not None and not folder.is_dir():
        raise StartupError(f"--allowed-local-media-path: {folder} is not a folder.")
    for domain in policy.allowed_media_domains:
        try:
            parse_domain(domain)
        except ValueError:
            raise StartupError(
                f"--allowed-media-domains: {domain!r} is not a host, such as example.com, "
                "example.com:8080 or [::1]."
            ) from None
