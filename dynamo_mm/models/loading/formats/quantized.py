"""A checkpoint with a `quantization_config`, and the choice of its reader."""

import re
from collections.abc import Callable
from pathlib import Path

import torch

from dynamo_mm.errors import StartupError
from dynamo_mm.kernels import Weight
from dynamo_mm.models.config import Json, require
from dynamo_mm.models.loading.checkpoint import Checkpoint, Cut, part_of, whole_shape
from dynamo_mm.models.loading.formats.awq import Awq
from dynamo_mm.models.loading.formats.compressed import CompressedTensors
from dynamo_mm.models.loading.formats.fp8 import Fp8
from dynamo_mm.models.loading.formats.gptq import Gptq
from dynamo_mm.models.loading.formats.reader import Reader, StackedExpert, StoredLayer

_READERS: dict[str, Callable[[Json], Reader]] = {
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "gptq": Gptq,
    "awq": Awq,
}
_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate_up_proj|down_proj)")
_BIASES = {"bias", "e_score_correction_bias"}
# Activations and KV are not rounded as the checkpoint says, so their scales go unused.
_UNUSED = {"activation_scale", "k_scale", "v_scale", "kv_scale"} | {
    f"{side}_{kind}" for side in ("input", "output") for kind in ("scale", "zero_point")
}


def choose_reader(top: Json) -> Reader | None:
    """For config.json as it is stored. None if the model is in floats."""
    places = (top, top.get("text_config") or {}, top.get("llm_config") or {})
    keys = ("quantization_config", "compression_config")
    config = next((place[key] for place in places for key in keys if place.get(key)), None)
    if config is None:
        return None
    try:
        method = _method(config)
        require("quantization method", method, *_READERS)
        return _READERS[method](config)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise StartupError(f"the model's quantization_config is malformed: {error}") from error


def _method(config: Json) -> str:
    if config.get("load_in_4bit") or config.get("load_in_8bit"):
        return "bitsandbytes"
    method = (config.get("quant_method") or "unnamed").lower()
    return f"{method} {config['quant_algo']}" if config.get("quant_algo") else method


class QuantizedCheckpoint(Checkpoint):
    def __init__(self, directory: Path, reader: Reader) -> None:
        super().__init__(directory)
        self._reader = reader

    def __contains__(self, name: str) -> bool:
        return super().__contains__(name) or self._is_packed(name.removesuffix(".weight"))

    def packed(self, layer: str, outputs: int, inputs: int, *, dry: bool) -> Weight | None:
        if found := _EXPERT.fullmatch(layer):
            stack, number, part = found.groups()
            gate_up, down = (
                self.shape(f"{stack}.{n}") or () for n in ("gate_up_proj", "down_proj")
            )
            if f"{stack}.{part}_scale_inv" in self or f"{stack}.{part}_scale" in self:
                inputs_first = gate_up[1:2] == down[2:]  # both are then the hidden size
                place = self, f"{stack}.{part}", outputs, inputs, dry
                return self._reader.read(StackedExpert(*place, int(number), inputs_first))
        if not self._is_packed(layer):
            return None
        stored = StoredLayer(self, layer, outputs, inputs, dry)
        if unknown := self.parts(layer) - self._reader.parts - _BIASES - _UNUSED:
            raise stored.refusal(f"its {min(unknown)} is not supported")
        return self._reader.read(stored)

    def read(self, name: str, out: torch.Tensor, cut: Cut | None = None) -> None:
        """Widens the few packed matrices that are wanted in floats, such as a router."""
        layer, _, part = name.rpartition(".")
        if part == "weight" and out.ndim == 2 and self._is_packed(layer):
            weight = self.packed(layer, *whole_shape(out, cut), dry=out.is_meta)
            if weight and not out.is_meta:
                out.copy_(part_of(weight.dense(out.dtype), cut))
        else:
            super().read(name, out, cut)

    def _is_packed(self, layer: str) -> bool:
        return bool(self.parts(layer) & self._reader.parts - {"weight"})
