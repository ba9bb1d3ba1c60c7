"""The Ray actor around a TensorRT-LLM worker. It runs on that library's torch and transformers."""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING

from dynamo_mm.config.trtllm import NOT_INSTALLED, TrtllmConfig
from dynamo_mm.errors import StartupError
from dynamo_mm.workers.actor import WorkerActor

if TYPE_CHECKING:
    from dynamo_mm.engine.interface import Engine


class TrtllmActor(WorkerActor):
    def _load(self) -> Engine:
        if not find_spec("tensorrt_llm"):
            raise StartupError(NOT_INSTALLED)

        from dynamo_mm.workers.device import choose_device

        # The library places itself, but without CUDA even its import may fail, and less clearly.
        choose_device(self._spec.gpu_share)

        from dynamo_mm.engine.trtllm.engine import TrtllmEngine
        from dynamo_mm.models.download import fetch_model
        from dynamo_mm.models.registry import open_model

        spec = self._spec
        assert isinstance(spec.engine, TrtllmConfig)
        folder = fetch_model(spec.model, spec.revision, settings_only=True)
        model = open_model(folder, task=spec.task, settings_only=True)
        return TrtllmEngine(model, spec.engine.arguments, spec.role)
