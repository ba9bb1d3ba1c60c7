"""A GGUF file in the terms of transformers, before it is written as a folder."""

from dataclasses import dataclass, field

import numpy as np

from dynamo_mm.errors import StartupError
from dynamo_mm.models.config import Json
from dynamo_mm.models.sources.file_tensor import FileTensor
from dynamo_mm.models.sources.gguf_file import GgufFile

# Blocks that stay in the file; several, whose rows follow one another; or a few computed floats.
Translated = FileTensor | tuple[FileTensor, ...] | np.ndarray


@dataclass
class Translation:
    file: GgufFile
    tensors: dict[str, Translated]  # by their `short_name`
    files: dict[str, Json | list[Json] | str]  # the rest of the folder
    config: Json = field(default_factory=dict)
    tokenizer_config: Json = field(default_factory=dict)

    def token_id(self, text: str) -> int:
        try:
            return self.file.get("tokenizer.ggml.tokens").index(text)
        except ValueError:
            raise StartupError(f"{self.file.path} lacks the token {text}") from None
