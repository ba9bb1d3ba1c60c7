"""TensorRT-LLM reads an adapter only from a folder, so each is written out again as PEFT does."""

import json
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from tensorrt_llm.executor.request import LoRARequest

from dynamo_mm.errors import RequestError
from dynamo_mm.protocol import codec
from dynamo_mm.scratch import scratch_folder

# Its names for the layers that it can adapt, by a checkpoint's.
_MODULES = {
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_dense",
    "gate_proj": "mlp_h_to_4h",
    "up_proj": "mlp_gate",
    "down_proj": "mlp_4h_to_h",
}
LORA_DEFAULTS = {"lora_target_modules": list(_MODULES.values()), "max_lora_rank": 64}


class AdapterFolders:
    def __init__(self, lora_config: Mapping[str, Any] | None) -> None:
        self.requests: dict[bytes, Any] = {}  # by the adapter's key
        self._config = lora_config
        self._held = ExitStack()
        self._root = self._held.enter_context(scratch_folder("dynamo-mm-adapters-"))

    def close(self) -> None:
        self._held.close()

    def write(self, key: bytes, content: bytes) -> None:
        """Raises `RequestError`."""
        if self._config is None:
            raise RequestError("This worker was started without --enable-lora.", 500)
        layers = codec.decode(content)
        rank = max(len(layer.down) for layer in layers)
        targets = sorted({layer.layer.rpartition(".")[2] for layer in layers})
        if rank > self._config["max_lora_rank"]:
            raise RequestError(f"The adapter's rank of {rank} is over lora_config.max_lora_rank.")
        for name in targets:
            if _MODULES.get(name) not in self._config["lora_target_modules"]:
                raise RequestError(
                    f"The adapter's {name} is not in lora_config.lora_target_modules."
                )
        # It knows no patterns of ranks and alphas. With one rank and that alpha, nothing is scaled.
        tensors, pad = {}, torch.nn.functional.pad
        for layer in layers:
            name, missing = f"base_model.model.model.{layer.layer}", rank - len(layer.down)
            tensors[f"{name}.lora_A.weight"] = pad(torch.tensor(layer.down), (0, 0, 0, missing))
            tensors[f"{name}.lora_B.weight"] = pad(torch.tensor(layer.up), (0, missing))
        folder = Path(tempfile.mkdtemp(dir=self._root))
        settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
        (folder / "adapter_config.json").write_text(json.dumps(settings))
        safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors")
        # Its caches tell adapters apart by this number alone, on every worker.
        number = int.from_bytes(key[:7])
        self.requests.setdefault(key, LoRARequest(key.hex(), number, str(folder)))
