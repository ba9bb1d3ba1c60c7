"""Our engine and transformers, each driven in this process."""

import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import transformers as tf

from dynamo_mm.bench.local_engine import LocalEngine
from dynamo_mm.config.engine import EngineConfig
from dynamo_mm.models.registry import Model
from dynamo_mm.protocol.request import Prompt, Sampling

_GREEDY = Sampling(1)


class Ours(LocalEngine):
    def __init__(
        self, model: Model, device: torch.device, kv_tokens: int, quantization: str | None = None
    ) -> None:
        config = EngineConfig(
            dtype="bfloat16",
            kv_max_tokens=kv_tokens,
            token_gap_target_ms=0,
            quantization=quantization,
        )
        super().__init__(model, config, device)

    def seconds(
        self, ids: np.ndarray, batch: int, tokens: int, sampling: Sampling = _GREEDY
    ) -> float:
        started = time.perf_counter()
        self.answer(Prompt(ids), replace(sampling, max_tokens=tokens), batch)
        return time.perf_counter() - started


class Transformers:
    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self.model = tf.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype).to(device)

    @torch.inference_mode()
    def logprobs(self, inputs: dict[str, torch.Tensor], count: int) -> torch.Tensor:
        """Of the input's last `count` tokens."""
        inputs = {name: value.to(self._device) for name, value in inputs.items()}
        logits = self.model(**inputs, use_cache=False).logits[0, -count - 1 : -1].float()
        return logits.log_softmax(-1).gather(1, inputs["input_ids"][0, -count:, None])[:, 0].cpu()

    def seconds(self, ids: np.ndarray, batch: int, tokens: int) -> float:
        started = time.perf_counter()
        given = torch.tensor(ids, dtype=torch.int64, device=self._device).repeat(batch, 1)
        settings = {"max_new_tokens": tokens, "do_sample": False, "eos_token_id": None}
        self.model.generate(given, attention_mask=torch.ones_like(given), **settings).cpu()
        return time.perf_counter() - started
