"""The engine, driven in this process with no worker or router."""

import uuid
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from dynamo_mm.config.engine import EngineConfig
from dynamo_mm.engine.loading import Needs, load
from dynamo_mm.engine.torch_engine import TorchEngine
from dynamo_mm.errors import StartupError
from dynamo_mm.models.registry import Model
from dynamo_mm.protocol.messages import Compute, Failed, NeedAssets, Output, Supply
from dynamo_mm.protocol.request import Generate, Prompt, Sampling, Token
from dynamo_mm.transfer.interface import NoTransport


class LocalEngine:
    def __init__(
        self, model: Model, config: EngineConfig, device: torch.device, *, tower: bool = True
    ) -> None:
        loaded = load(model, config, Needs(tower=tower), device)
        self._engine = TorchEngine(loaded, lambda _: NoTransport())
        self.kernels, self.description = loaded.kernels, self._engine.info.description

    def answer(
        self, prompt: Prompt, sampling: Sampling, batch: int = 1, tiles: Mapping[bytes, Any] = {}
    ) -> list[Token]:
        """The tokens of `batch` copies, which have their own seeds and find nothing cached."""
        engine, tokens = self._engine, []
        for seed in range(batch):
            job, own = uuid.uuid4().hex, replace(sampling, seed=seed)
            engine.submit(Compute(job, job, replace(prompt, salt=job), Generate(own)))
        while engine.wait(0):
            for event in engine.step().events:
                if isinstance(event, Failed):
                    raise StartupError(f"the engine failed: {event.reason}")
                if isinstance(event, NeedAssets):
                    for key in event.keys:
                        engine.submit(Supply(event.job, tiles[key]))
                elif isinstance(event, Output):
                    tokens.append(event.token)
        if len(tokens) != batch * sampling.max_tokens:
            raise StartupError(f"the engine stopped after {len(tokens)} tokens")
        return tokens
