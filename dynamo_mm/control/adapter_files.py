"""Reads an adapter once, so that every frontend, also a later one, gets the same content."""

from dataclasses import dataclass
from pathlib import Path

from dynamo_mm.errors import RequestError, StartupError
from dynamo_mm.models.download import fetch_adapter

_FILES = ("adapter_config.json", "adapter_model.safetensors")
_MOST_GIB = 1.5  # in float32, it must fit in one message


@dataclass(frozen=True, eq=False)
class AdapterFiles:
    config: bytes
    weights: bytes


def read_listed(name: str, source: str) -> AdapterFiles:
    """One of --lora-modules. Raises `StartupError`."""
    try:
        return _read(fetch_adapter(source, _FILES))
    except StartupError as error:
        raise StartupError(f"the adapter {name!r}: {str(error).removeprefix('model ')}") from None


def read_requested(source: str, allowed: Path | None) -> AdapterFiles:
    """Raises `RequestError` for a place that is not allowed, and else `StartupError`."""
    if allowed is None:
        raise RequestError("Loading adapters at run time needs --allowed-lora-path.", 403)
    folder = allowed / source
    if "\0" in source or not all((folder / f).resolve().is_relative_to(allowed) for f in _FILES):
        raise RequestError("lora_path is outside --allowed-lora-path.", 403, param="lora_path")
    return _read(folder)


def _read(folder: Path) -> AdapterFiles:
    contents = []
    for file in (folder / name for name in _FILES):
        try:
            if not file.is_file():
                raise StartupError(f"{folder} has no {file.name}, as PEFT's save_pretrained writes")
            if file.stat().st_size > _MOST_GIB * 2**30:
                raise StartupError(f"{file} is larger than the limit of {_MOST_GIB} GiB")
            contents.append(file.read_bytes())
        except OSError as error:
            raise StartupError(f"{file} cannot be read: {error.strerror}") from None
    return AdapterFiles(*contents)
