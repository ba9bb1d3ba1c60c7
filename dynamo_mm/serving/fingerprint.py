"""What a model's answers depend on, so that a client can tell whether old ones still hold."""

import hashlib
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

from dynamo_mm.config.frontend import FrontendConfig
from dynamo_mm.models.loading.files import module_files

if TYPE_CHECKING:
    from dynamo_mm.models.registry import Model

# A checkpoint's settings, tokenizer and templates. Its identity covers the weights.
_FILES = (
    *("*config*.json", "modules.json", "chat_template.*", "*chat_templates/*"),
    *("*token*.json", "*.model", "vocab.*", "merges.txt", "normalizer.json", "tekken.json"),
)
_SETTINGS = (
    "chat_template",
    "default_chat_template_kwargs",
    "image_budget",
    "video_pruning_rate",
    "mm_processor_kwargs",
    "media_io_kwargs",
)


def model_digest(model: "Model", config: FrontendConfig) -> str:
    """Slow. Equal for copies of a checkpoint, wherever they lie and whatever they are called."""
    paths = [path for pattern in _FILES for path in model.directory.glob(pattern)]
    files = {}
    for path in filter(Path.is_file, (*paths, *module_files(model.directory))):
        with path.open("rb") as file:
            name = os.path.relpath(path, model.directory)
            files[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return digest_of(model.identity, files, [getattr(config, name) for name in _SETTINGS])


def digest_of(*values: object) -> str:
    text = json.dumps(values, sort_keys=True, default=dict)
    return hashlib.sha256(text.encode()).hexdigest()[:32]
