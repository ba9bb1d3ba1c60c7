"""Finds a Piper voice: an ONNX file, with its settings in a JSON file beside it."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dynamo_mm.config.extras import require_extra
from dynamo_mm.errors import StartupError
from dynamo_mm.models.download import explaining

_PREFIX, _REPOSITORY = "piper:", "rhasspy/piper-voices"
_NAME = re.compile(r"(([a-z]+)_[A-Z]+)-(\w+)-(\w+)")


@dataclass(frozen=True)
class Voice:
    file: Path
    commit: str | None  # if it is from the Hub
    settings: Mapping[str, Any]
    rate: int
    speakers: Mapping[str, int]  # none where it has only one


def is_voice(name: str) -> bool:
    return name.startswith(_PREFIX) or name.lower().endswith(".onnx")


def open_voice(name: str, revision: str | None = None) -> Voice:
    require_extra("speech", "A voice")
    is_remote = name.startswith(_PREFIX)
    file = _download(name, revision) if is_remote else Path(name).expanduser().absolute()
    try:
        file.stat()
        settings = json.loads(Path(f"{file}.json").read_bytes())
        kind, rate = settings.get("phoneme_type", "espeak"), int(settings["audio"]["sample_rate"])
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise StartupError(
            f"{name!r} is not a Piper voice, with {file.name}.json beside it: {error}"
        ) from None
    if kind not in ("espeak", "text"):  # Piper would download more for the others
        raise StartupError(f"the voice {name!r} has {kind} phonemes, which are not supported")
    commit = file.parents[4].name if is_remote else None
    return Voice(file, commit, settings, rate, settings.get("speaker_id_map", {}))


def _download(name: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if not (parts := _NAME.fullmatch(name.removeprefix(_PREFIX))):
        raise StartupError(f"{name!r} is not a voice's name, such as piper:en_US-ljspeech-medium")
    model = f"{parts[2]}/{parts[1]}/{parts[3]}/{parts[4]}/{parts[0]}.onnx"
    with explaining(name, revision):
        for file in (f"{model}.json", model):
            kept = try_to_load_from_cache(_REPOSITORY, file, revision=revision)
            is_kept = isinstance(kept, str)
            found = str(kept) if is_kept else hf_hub_download(_REPOSITORY, file, revision=revision)
            revision = Path(found).parents[4].name  # so that both files are of one commit
    return Path(found)
