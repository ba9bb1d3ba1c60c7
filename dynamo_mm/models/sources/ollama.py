"""The models that Ollama has pulled to this machine. Its folder is only read."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dynamo_mm.errors import StartupError
from dynamo_mm.models.config import read_json
from dynamo_mm.models.sources.local_files import GgufModel, existing_file

PREFIX = "ollama:"
_USUAL = ("registry.ollama.ai", "library")
# A user's own, and those of its Linux service.
_HOMES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models", "/var/lib/ollama/models")
_SAMPLING = {key: key for key in ("temperature", "top_p", "top_k", "min_p")}
_SAMPLING["repeat_penalty"] = "repetition_penalty"


class OllamaModel(NamedTuple):
    name: str  # as `ollama list` gives it
    weights: Path
    projector: Path | None
    size: int
    digest: str
    modified: float


def list_models() -> list[OllamaModel]:
    found = []
    for name, manifest in _manifests().items():
        with suppress(StartupError, OSError):  # a cloud model, or one that is being pulled
            layers = _layers(name, manifest)
            size = sum(path.stat().st_size for path in layers.values())
            digest = hashlib.sha256(manifest.read_bytes()).hexdigest()
            files = layers["model"], layers.get("projector")
            found.append(OllamaModel(name, *files, size, digest, manifest.stat().st_mtime))
    return found


def find_in_ollama(name: str) -> GgufModel:
    manifests = {known.lower(): path for known, path in _manifests().items()}
    name = name.removeprefix(f"{_USUAL[0]}/").removeprefix(f"{_USUAL[1]}/")
    tagged = name if ":" in name.rpartition("/")[2] else f"{name}:latest"
    if not (manifest := manifests.get(tagged.lower())):
        there = f"it has {', '.join(manifests)}" if manifests else "OLLAMA_MODELS names its folder"
        raise StartupError(f"Ollama has no model {tagged!r} on this machine; {there}")
    layers = _layers(tagged, manifest)
    if "adapter" in layers:
        raise StartupError(f"Ollama's {tagged!r} has an adapter in GGUF, which is not supported")
    given = read_json(layers["params"]) if "params" in layers else {}
    return GgufModel(
        (layers["model"],),
        (layers["projector"],) if "projector" in layers else (),
        sampling={ours: given[theirs] for theirs, ours in _SAMPLING.items() if theirs in given},
        system=layers["system"].read_text("utf-8", "replace") if "system" in layers else "",
    )


def _manifests() -> dict[str, Path]:
    found: dict[str, Path] = {}
    for home in [own] if (own := os.environ.get("OLLAMA_MODELS")) else _HOMES:
        with suppress(OSError):  # the service's folder may be closed to this user
            for path in sorted(Path(home).expanduser().glob("manifests/*/*/*/*")):
                host, owner, model, tag = path.parts[-4:]
                usual = 0 if host != _USUAL[0] else 1 + (owner == _USUAL[1])
                found.setdefault(f"{'/'.join((host, owner, model)[usual:])}:{tag}", path)
    return found


def _layers(name: str, manifest: Path) -> dict[str, Path]:
    blobs = manifest.parents[4] / "blobs"
    try:
        layers = {
            each["mediaType"].rpartition(".")[2]: blobs / each["digest"].replace(":", "-")
            for each in read_json(manifest).get("layers") or ()
        }
    except (LookupError, TypeError, AttributeError) as error:
        raise StartupError(f"cannot read {manifest}: {error!r}") from error
    if "model" not in layers:
        raise StartupError(f"Ollama's {name!r} has no GGUF file on this machine")
    return {kind: existing_file(str(path)) for kind, path in layers.items()}
