"""From a request's media parts to the tiles that workers encode."""

from dynamo_mm.frontend.media.parts import MediaOptions, MediaPart, PreparedMedia
from dynamo_mm.frontend.media.pipeline import MediaPipeline

__all__ = ["MediaOptions", "MediaPart", "MediaPipeline", "PreparedMedia"]
