"""The other side: transformers' own processor and model. It shares no code with ours."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from dynamo_mm.bench.verify.question import SharedPrompt
from dynamo_mm.bench.verify.widened import load_widened
from dynamo_mm.errors import StartupError
from dynamo_mm.models.sources.folder import is_derived


class Reference:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        with _blaming_transformers():
            config = self._config = self._load(transformers.AutoConfig)
            self._takes_media = hasattr(config, "vision_config") or hasattr(config, "audio_config")
            self._processor = self._load(
                transformers.AutoProcessor if self._takes_media else transformers.AutoTokenizer
            )

    @property
    def window(self) -> int:
        """Of its sliding layers, or 0."""
        return getattr(self._config.get_text_config(), "sliding_window", None) or 0

    def inputs(self, question: SharedPrompt) -> Any:
        processor = self._processor
        content: Any = question.text
        if self._takes_media:
            images = [{"type": "image", "image": question.image}] if question.image else []
            content = [*images, {"type": "text", "text": question.text}]
        with _blaming_transformers():
            if not processor.chat_template:
                return processor(text=[question.text], return_tensors="pt")
            return processor.apply_chat_template(
                [{"role": "user", "content": content}],
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
            )

    @torch.inference_mode()
    def logits(
        self, inputs: Any, token_ids: list[int], dtype: torch.dtype, device: torch.device
    ) -> np.ndarray:
        """Those ahead of each token, when the answer is made to be `token_ids`."""
        start = inputs["input_ids"].shape[1]

        def force(so_far: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            forced = torch.full_like(scores, -torch.inf)
            forced[0, token_ids[so_far.shape[1] - start]] = 0
            return forced

        def place(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            return value.to(device, dtype if value.is_floating_point() else value.dtype)

        with _blaming_transformers():
            model = self._load_model(dtype).to(device)
            # The checkpoint's own settings might end the answer early, or search with beams.
            model.generation_config = transformers.GenerationConfig()
            result = model.generate(
                **{name: place(value) for name, value in inputs.items()},
                max_new_tokens=len(token_ids),
                logits_processor=[force],
                use_cache=True,
                output_logits=True,
                return_dict_in_generate=True,
            )
        return torch.cat(result.logits).cpu().double().numpy()

    def _load_model(self, dtype: torch.dtype) -> Any:
        kind = transformers.AutoModelForCausalLM
        kind = transformers.AutoModelForMultimodalLM if self._takes_media else kind
        if is_derived(self._directory):
            return load_widened(kind, self._config, self._directory, dtype)
        return self._load(kind, dtype=dtype)

    def _load(self, kind: Any, **options: Any) -> Any:
        return kind.from_pretrained(self._directory, trust_remote_code=False, **options)


@contextmanager
def _blaming_transformers() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # it raises many kinds, for a missing class, package or file
        cause = " ".join(str(error).split())[:400]
        raise StartupError(
            f"there is nothing to compare with, since transformers cannot run this model: {cause}"
        ) from error
