"""The files of a checkpoint that its other files name."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from dynamo_mm.errors import StartupError
from dynamo_mm.models.config import Json, read_json

CONFIG, WHOLE, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
MODULES = "modules.json"  # sentence-transformers' list of what follows the model
# Its settings of the model itself, which early versions named after the family.
TRANSFORMER_SETTINGS = tuple(
    f"sentence_{name}_config.json" for name in ("bert", "roberta", "xlm-roberta")
)


class Module(NamedTuple):
    kind: str  # its class, with the package unless that is sentence-transformers
    folder: Path


def weight_files(directory: Path) -> list[Path]:
    """The safetensors files that a checkpoint should have."""
    whole, index = directory / WHOLE, directory / INDEX
    if whole.exists() or not index.exists():
        return [whole]
    names = json.loads(index.read_bytes())["weight_map"].values()
    return [directory / name for name in sorted(set(names))]


def list_modules(directory: Path) -> list[Module]:
    path = directory / MODULES
    try:
        entries = json.loads(path.read_bytes()) if path.exists() else []
        return [Module(_kind(each["type"]), directory / each["path"]) for each in entries]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise StartupError(f"cannot read {path}: {error!r}") from error


def module_files(directory: Path) -> Iterator[Path]:
    for kind, folder in list_modules(directory):
        if kind in ("Pooling", "Dense", "LogitScore"):
            yield folder / CONFIG
        if kind == "Dense":
            yield folder / WHOLE


def read_transformer_settings(directory: Path) -> Json:
    return next(filter(None, (read_json(directory / name) for name in TRANSFORMER_SETTINGS)), {})


def template_options(directory: Path) -> Json:
    """What sentence-transformers passes to the chat template, which may name another one."""
    processing = read_transformer_settings(directory).get("processing_kwargs") or {}
    return processing.get("chat_template") or {}


def _kind(path: str) -> str:
    return path.rpartition(".")[2] if path.startswith("sentence_transformers.") else path
