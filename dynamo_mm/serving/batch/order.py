"""The order in which lines run: those that can share cached work come together."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from dynamo_mm.serving.batch.item import MEDIA_FIELDS, CustomId

_PROMPT_FIELDS = ("tools", "instructions", "messages", "input", "prompt", "query")
_MEDIA = {*MEDIA_FIELDS, "file_id", "input_audio", "image_embeds", "audio_embeds"}
_MOST_MEDIA = 16
_PREFIXES = [128 << doublings for doublings in range(10)]  # in characters
_MARK_BYTES = 4


class Place(NamedTuple):
    """Where a line is in its file. A file's places take little memory, whatever its lines hold."""

    number: int
    id: str
    start: int
    size: int
    custom_id: CustomId | None
    affinity: bytes


def affinity(body: dict[str, Any]) -> bytes:
    """Marks of its model, its media and ever longer starts of its text.

    Media comes first wherever it stands, because a tower costs more than a question does.
    """
    media: list[str] = []
    texts: list[str] = []
    waiting = [body.get(name) for name in reversed(_PROMPT_FIELDS)]
    while waiting:
        match waiting.pop():
            case str(text):
                texts.append(text)
            case [int(), *_] as ids:
                texts.append(str(ids))
            case list(items):
                waiting += reversed(items)
            case dict(fields) if "uuid" in fields and "type" in fields:
                media.append(str(fields["uuid"]))
            case dict(fields):
                media += (_source(value) for name, value in fields.items() if name in _MEDIA)
                waiting += (fields[name] for name in reversed(fields) if name not in _MEDIA)
    text = "".join(texts)
    starts = (text[:length] for length in _PREFIXES if length <= len(text))
    marked = str(body.get("model")), *islice(media, _MOST_MEDIA), *starts
    return b"".join(
        zlib.crc32(each.encode(errors="replace")).to_bytes(_MARK_BYTES) for each in marked
    )


def _source(value: Any) -> str:
    return str(value.get("url") or value.get("data") if isinstance(value, dict) else value)


def in_order(places: Iterable[Place], depth: int = 0) -> Iterator[Place]:
    """Each group runs where its first line stood, so a file that shares nothing keeps its order."""
    groups = defaultdict[bytes, list[Place]](list)
    for place in places:
        groups[place.affinity[depth : depth + _MARK_BYTES]].append(place)
    for mark, group in groups.items():
        yield from in_order(group, depth + _MARK_BYTES) if mark and group[1:] else group
