"""What a prompt is made of, and the request parts that carry it."""

from __future__ import annotations

import base64
import mimetypes
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import PIL.Image

from dynamo_mm.client.encoding import audio_file, image_file, is_array, tensor_file, video_file
from dynamo_mm.errors import RequestError
from dynamo_mm.media.documents.office import OFFICE_SUFFIXES

if TYPE_CHECKING:
    import numpy as np
    import torch

    File: TypeAlias = str | os.PathLike[str] | bytes
    Array: TypeAlias = np.ndarray | torch.Tensor
    Picture: TypeAlias = PIL.Image.Image | Array
    Part: TypeAlias = "File | Picture | Image | Video | Audio | Embeddings | Mapping[str, Any]"

_FILES = (str, os.PathLike, bytes)
_OWN_FPS = (
    "A video file has its own fps. To choose how it is sampled, "
    'give mm_processor_kwargs={"fps": ...}.'
)
_OWN_RATE = "An audio file has its own rate."
_OWN_GRID = "A grid goes with a tensor. A file holds its own, as image_grid_thw."


@dataclass(frozen=True, eq=False)
class Image:
    """A path, a link, a file's bytes, a PIL image or pixels. Low detail is one tile."""

    source: File | Picture = field(repr=False)
    detail: Literal["auto", "low", "high"] = "auto"


@dataclass(frozen=True, eq=False)
class Video:
    """A path, a link or a file's bytes; or frames, with the `fps` at which they were taken."""

    source: File | Array | Iterable[Picture] = field(repr=False)
    fps: float | None = None


@dataclass(frozen=True, eq=False)
class Audio:
    """A path, a link or a file's bytes; or samples, with the `rate` at which they were taken."""

    source: File | Array = field(repr=False)
    rate: int | None = None


@dataclass(frozen=True, eq=False)
class Embeddings:
    """A tower's output, or a file of it. `grid` is Qwen-VL's `image_grid_thw`."""

    source: File | Array = field(repr=False)
    grid: Sequence[int] | Array | None = None


def request_part(part: Part) -> Mapping[str, Any]:
    """A bare string is always text."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, Mapping):
        return part
    if isinstance(part, Video):
        url = _url_of(part.source, video_file, part.fps, _OWN_FPS)
        return {"type": "video_url", "video_url": {"url": url}}
    if isinstance(part, Audio):
        url = _url_of(part.source, audio_file, part.rate, _OWN_RATE)
        return {"type": "audio_url", "audio_url": {"url": url}}
    if isinstance(part, Embeddings):
        url = _url_of(part.source, tensor_file, part.grid, _OWN_GRID)
        return {"type": "image_url", "image_url": {"url": url}}
    if isinstance(part, Image):
        source = part.source
        url = _url(source if isinstance(source, _FILES) else image_file(source))
        return {"type": "image_url", "image_url": {"url": url, "detail": part.detail}}
    if isinstance(part, os.PathLike):
        kind = str(mimetypes.guess_type(part)[0]).partition("/")[0]
        # Not every system's table of types has these.
        if kind == "audio" or Path(part).suffix.lower() in (".flac", ".m4a", ".ogg"):
            return request_part(Audio(part))
        if kind == "video":
            return request_part(Video(part))
        if Path(part).suffix[1:].lower() in {"pdf", *OFFICE_SUFFIXES}:
            return {"type": "file", "file": {"file_data": _url(part)}}
    if isinstance(part, (os.PathLike, bytes, PIL.Image.Image)) or is_array(part):
        return request_part(Image(part))
    raise TypeError(
        f"a prompt cannot hold a {type(part).__name__}: give each text and image as an argument "
        "of its own, a conversation as messages=, and several prompts to generate_many"
    )


def _url_of(source: Any, write: Callable[[Any, Any], bytes], setting: Any, refusal: str) -> str:
    """`setting` describes data in memory, so a file with one is refused."""
    if not isinstance(source, _FILES):
        return _url(write(source, setting))
    if setting is not None:
        raise RequestError(refusal)
    return _url(source)


def _url(file: File) -> str:
    """Files are read here, so the server needs no access to them. It goes by their content."""
    if isinstance(file, str) and file[:8].lower().startswith(("http://", "https://", "data:")):
        return file
    if not isinstance(file, bytes):
        try:
            file = Path(file).expanduser().read_bytes()
        except OSError as error:
            raise RequestError(f"Cannot read {str(file)[:300]}: {error.strerror}.") from error
    return "data:application/octet-stream;base64," + base64.b64encode(file).decode()
