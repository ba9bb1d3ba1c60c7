"""The prompt that both sides are given."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL.Image import Image

from dynamo_mm.config.frontend import MediaPolicy
from dynamo_mm.errors import RequestError, StartupError
from dynamo_mm.media.blob import Blob
from dynamo_mm.media.images import decode_image

_PLACES = ("Oslo", "Lima", "東京", "Zürich", "Cairo", "Perth", "São Paulo", "Delhi")
_GOODS = ("red lamps", "old maps", "tins of tea", "violins", "glass beads", "ropes")
_ENDING = "List the first three crates again."


@dataclass(frozen=True)
class SharedPrompt:
    text: str
    image: Image | None


def write_text(tokenizer: Any, tokens: int) -> str:
    """About that many tokens, with an answer that depends on the first of them."""
    generator, lines = random.Random(0), []
    tokens -= len(tokenizer.tokenize(_ENDING))
    while tokens > 0:
        number, count = generator.randrange(1000), generator.randrange(2, 99)
        goods, place = generator.choice(_GOODS), generator.choice(_PLACES)
        lines.append(f"Crate {number} holds {count} {goods} from {place}.\n")
        tokens -= len(tokenizer.tokenize(lines[-1]))
    return "".join(lines[:-1]) + _ENDING


def read_image(path: Path) -> Image:
    """Both sides get these pixels, so that no decoder's choices count as an error."""
    try:
        data = path.read_bytes()
        return decode_image(Blob(data, len(data), b""), MediaPolicy().max_image_pixels)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except RequestError as error:
        raise StartupError(f"{path}: {error}") from error
