"""Gives a translated model the towers of its mmproj file."""

from dynamo_mm.errors import StartupError
from dynamo_mm.models.sources.gguf_file import GgufFile
from dynamo_mm.models.sources.translation import Translation


def add_projector(model: Translation, projector: GgufFile) -> None:
    kind = projector.get("clip.projector_type", None)
    raise StartupError(f"{projector.path} has the projector {kind!r}, which is not supported")
