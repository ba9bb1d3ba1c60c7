"""Keeps a TensorRT-LLM worker: one actor with all its GPUs, as the library starts its ranks."""

from dataclasses import replace
from typing import Any

from ray.exceptions import RuntimeEnvSetupError

from dynamo_mm.cluster.worker_keeper import WorkerKeeper, listed_device
from dynamo_mm.config.trtllm import TrtllmConfig
from dynamo_mm.errors import StartupError
from dynamo_mm.workers.spec import WorkerSpec
from dynamo_mm.workers.trtllm_actor import TrtllmActor


class TrtllmKeeper(WorkerKeeper):
    def _actor_class(self) -> tuple[type, dict[str, Any]]:
        engine = self._config.engine
        assert isinstance(engine, TrtllmConfig)
        return TrtllmActor, super()._actor_class()[1] | {"runtime_env": dict(engine.runtime_env)}

    def _gpus_wanted(self) -> float:
        """It cannot run without them, so it waits for a node that has them."""
        return self._config.ranks if self._config.gpus is None else self._config.gpus

    async def _launch(self) -> None:
        try:
            await super()._launch()
        except RuntimeEnvSetupError as error:
            cause = str(error).strip().splitlines()[-1]
            raise StartupError(f"--runtime-env could not be set up: {cause}") from None

    async def _spec(self, rank: int = 0) -> WorkerSpec:
        spec, config = await super()._spec(), self._config
        if not spec.devices:
            return spec
        devices = (str(listed_device(config, self.number, rank)) for rank in range(config.ranks))
        return replace(spec, devices=",".join(devices))
