"""The files on this machine that make up a GGUF model."""

import re
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from pathlib import Path

from dynamo_mm.errors import StartupError
from dynamo_mm.models.config import Json

PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
NO_MMPROJ = "none"


@dataclass(frozen=True)
class GgufModel:
    parts: tuple[Path, ...]
    projectors: tuple[Path, ...] = ()  # the first that fits is used
    needs_projector: bool = False  # the user named it
    sampling: Json = field(default_factory=dict)  # as in generation_config.json
    system: str = ""  # the system message of a chat that has none


def is_projector(name: str) -> bool:
    return "mmproj" in Path(name).name.lower()


def part_names(name: str) -> list[str]:
    """From the name of any part."""
    if not (found := PART.search(name)):
        return [name]
    return [PART.sub(f"-{n + 1:05}-of-{found[2]}", name) for n in range(int(found[2]))] or [name]


def existing_file(name: str) -> Path:
    # Not resolved: the Hub's cache links to blobs, and the other files lie beside the link.
    path = Path(name).expanduser().absolute()
    if not path.is_file():
        raise StartupError(f"{path} is not a file")
    return path


def find_beside(name: str) -> GgufModel:
    parts = tuple(map(existing_file, part_names(name)))
    first = parts[0]
    # Publishers name a folder after each type, below the mmproj that all types share.
    folders = (first.parent, first.parent.parent)[
        : 1 + (first.parent.name.lower() in first.name.lower())
    ]
    found = [p for f in folders for p in sorted(f.glob("*.gguf")) if is_projector(p.name)]

    def likeness(path: Path) -> float:
        return SequenceMatcher(None, path.name.lower(), first.name.lower()).ratio()

    return GgufModel(parts, tuple(sorted(filter(Path.is_file, found), key=likeness, reverse=True)))
