"""Finds a model's files on disk, or downloads them. It imports neither torch nor transformers."""

import json
from contextlib import suppress
from pathlib import Path

from huggingface_hub import snapshot_download

from dynamo_mm.errors import StartupError

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_WEIGHT_FILES = ["model.safetensors", "model-*.safetensors", "model.safetensors-*.safetensors"]


def fetch_model(name_or_dir: str) -> Path:
    """The folder that holds a model, given as a folder or as a name on the Hugging Face Hub."""
    folder = Path(name_or_dir).expanduser()
    if folder.is_dir():
        return folder.resolve()
    if name_or_dir.startswith(("/", ".", "~")) or folder.exists():
        raise StartupError(f"model {name_or_dir!r} is not a folder")
    with suppress(OSError, ValueError):
        folder = _snapshot(name_or_dir, _SMALL_FILES + _WEIGHT_FILES, offline=True)
        if _is_complete(folder):
            return folder
    try:
        # Weights come last, so that an interrupted download never looks complete.
        _snapshot(name_or_dir, _SMALL_FILES, offline=False)
        return _snapshot(name_or_dir, _WEIGHT_FILES, offline=False)
    except Exception as error:  # the Hub's client raises its HTTP library's errors too
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise StartupError(
            f"model {name_or_dir!r} is not a folder and could not be downloaded: {cause}"
        ) from error


def weight_files(directory: Path) -> list[Path]:
    """The safetensors files that a checkpoint should have."""
    whole = directory / "model.safetensors"
    index = directory / "model.safetensors.index.json"
    if whole.exists() or not index.exists():
        return [whole]
    names = json.loads(index.read_bytes())["weight_map"].values()
    return [directory / name for name in sorted(set(names))]


def _snapshot(name: str, patterns: list[str], *, offline: bool) -> Path:
    return Path(
        snapshot_download(
            name, allow_patterns=patterns, ignore_patterns="*/*", local_files_only=offline
        )
    )


def _is_complete(folder: Path) -> bool:
    """Another program may have cached only the part of a model that it needed."""
    config = json.loads((folder / "config.json").read_bytes())
    takes_media = any(key in config for key in ("vision_config", "audio_config", "num_mel_bins"))
    if takes_media and not any(folder.glob("*processor_config.json")):
        return False
    return all(path.exists() for path in [folder / "tokenizer_config.json", *weight_files(folder)])
