"""Multimodal LLM serving with separate encode, prefill and decode workers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dynamo_mm.errors import RequestError, StartupError
from dynamo_mm.models.stand_in.finder import stand_in

if TYPE_CHECKING:
    from dynamo_mm.client.client import Client
    from dynamo_mm.client.llm import LLM
    from dynamo_mm.client.media import Audio, Embeddings, Image, Video
    from dynamo_mm.client.results import Answer, Conversion

__all__ = [
    "LLM",
    "Answer",
    "Audio",
    "Client",
    "Conversion",
    "Embeddings",
    "Image",
    "RequestError",
    "StartupError",
    "Video",
]

# Imported on first use: every worker and command imports this package.
_MODULES = {
    "Answer": "results",
    "Conversion": "results",
    "Client": "client",
    "LLM": "llm",
    "Audio": "media",
    "Embeddings": "media",
    "Image": "media",
    "Video": "media",
}

stand_in()


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"dynamo_mm.client.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
