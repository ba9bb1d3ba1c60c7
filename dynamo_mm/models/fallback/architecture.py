"""Finds a checkpoint's class in transformers, and builds it. A checkpoint's own code never runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from dynamo_mm.errors import StartupError
from dynamo_mm.models.config import Json

_LONGEST_CAUSE = 300


class Architecture:
    def __init__(self, directory: Path, given: Json) -> None:
        self.directory = directory
        kind = given.get("model_type", "")
        for_text = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind)
        for_images = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(kind)
        self.name: str = (given.get("architectures") or [for_images or for_text or kind])[0]
        with self.refusing():
            if kind not in transformers.CONFIG_MAPPING:
                raise StartupError(
                    f"transformers {transformers.__version__} has no model type {kind!r}, and a "
                    "checkpoint's own code never runs"
                )
            self.config = self.read(transformers.AutoConfig)
            if self.name not in (for_text, for_images) or self.config.is_encoder_decoder:
                raise StartupError("it is not a decoder that continues text")
            if given.get("quantization_config"):
                raise StartupError("only a family reads a quantized checkpoint; use --quantization")
            self.text = self.config.get_text_config()
            self.takes_images = self.name == for_images and self.text is not self.config
            self._class = getattr(transformers, self.name)

    def read(self, kind: Any, **options: Any) -> Any:
        return kind.from_pretrained(self.directory, trust_remote_code=False, **options)

    def build(self, device: torch.device, dtype: torch.dtype) -> Any:
        """On the meta device it has no weights. On any other, they stay mapped on the host."""
        # A config may name implementations that transformers would download.
        options = {
            "attn_implementation": "eager",
            "experts_implementation": "eager",
            "dtype": dtype,
        }
        if device.type == "meta":
            with device:
                return self._class._from_config(
                    self.read(transformers.AutoConfig), **options
                ).eval()
        transformers.logging.disable_progress_bar()
        model, found = self.read(
            self._class, use_safetensors=True, output_loading_info=True, **options
        )
        if missing := found["missing_keys"]:  # it has made them up
            raise StartupError(f"its weights have no tensor {min(missing)}")
        return model.requires_grad_(False)

    @contextmanager
    def refusing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a class can fail in any way
            kind = "" if isinstance(error, StartupError) else f"{type(error).__name__}: "
            cause = " ".join(str(error).split())[:_LONGEST_CAUSE]
            raise StartupError(
                f"architecture {self.name} is not supported: it has no family, and cannot run "
                f"through transformers: {kind}{cause}"
            ) from error
