"""What can be told of a model from its files, before any worker has loaded it."""

import hashlib
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dynamo_mm.models.loading.checkpoint import Checkpoint
from dynamo_mm.models.loading.files import weight_files
from dynamo_mm.models.sources.folder import read_manifest

if TYPE_CHECKING:
    from dynamo_mm.models.registry import Model


@dataclass(frozen=True)
class ModelFacts:
    task: str
    modalities: tuple[str, ...]
    context: int  # the most that it was made for
    width: int
    sampling: Mapping[str, Any]  # its own defaults
    family: str
    file_format: str
    number_format: str  # of most of its weights
    parameters: int
    size: int  # of its weights' files
    modified: float
    digest: str  # changes with those files


def read_facts(model: "Model") -> ModelFacts:
    folder = model.directory
    if manifest := read_manifest(folder):
        files = list(map(Path, manifest["files"]))
        stored = manifest["architecture"], "gguf", manifest["file_type"], manifest["parameters"]
    else:
        files, checkpoint, counts = weight_files(folder), Checkpoint(folder), Counter[str]()
        for name, shape in checkpoint.shapes().items():
            counts[checkpoint.describe(name).dtype] += math.prod(shape)
        commonest = max(counts, key=counts.__getitem__, default="")
        stored = model.config.top.get("model_type", ""), "safetensors", commonest, counts.total()
    states = [file.stat() for file in files]
    versions = [(str(f), s.st_size, s.st_mtime) for f, s in zip(files, states, strict=True)]
    speaks = model.load_speech_format() is not None
    return ModelFacts(
        model.pooling.task if model.pooling else "transcribe" if speaks else "generate",
        tuple(model.modalities),
        model.shape.max_positions,
        model.config.text.hidden_size,
        model.generation_defaults,
        *stored,
        sum(state.st_size for state in states),
        max(state.st_mtime for state in states),
        hashlib.sha256(repr(versions).encode()).hexdigest(),
    )
