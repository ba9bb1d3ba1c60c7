"""compressed-tensors, which llm-compressor writes: integers of 4 or 8 bits, and FP8."""

import torch

from dynamo_mm.errors import StartupError
from dynamo_mm.kernels import Weight
from dynamo_mm.models.config import Json, require
from dynamo_mm.models.loading.formats.reader import (
    INTEGER_FORMATS,
    Reader,
    StoredLayer,
    as_bytes,
    count_of,
    unpack,
)
from dynamo_mm.models.loading.formats.scaled import ScaleGrid, read_fp8

_LAYOUTS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_ZEROS = "weight_zero_point"


class CompressedTensors(Reader):
    parts = frozenset(
        {"weight", "weight_packed", "weight_scale", "weight_shape", "weight_g_idx", _ZEROS}
    )

    def __init__(self, config: Json) -> None:
        sparsity = (config.get("sparsity_config") or {}).get("format", "dense")
        require("sparsity_config format", sparsity, "dense")
        if config.get("transform_config"):
            raise StartupError("the model has a transform_config (rotations): not supported")
        self._bits: set[int] = set()
        self._tiles: set[tuple[int, int]] = set()
        self._may_be_symmetric = False
        for group in (config.get("config_groups") or {}).values():
            if scheme := group.get("weights"):
                self._add(scheme, group.get("format") or config.get("format"))

    def _add(self, scheme: Json, layout: str | None) -> None:
        if layout != "mixed-precision":  # there each layer's tensors show its layout
            require("compressed-tensors format", layout, *_LAYOUTS)
        bits, kind = scheme.get("num_bits", 8), scheme.get("type", "int")
        require("quantized weights' type", f"{kind}{bits}", "int4", "int8", "float8")
        strategy = scheme.get("strategy") or "tensor"
        require("quantization strategy", strategy, "tensor", "channel", "group", "block")
        self._bits.add(bits)
        self._may_be_symmetric |= scheme.get("symmetric", True)
        block = scheme.get("block_structure") or (1, scheme.get("group_size") or 0)
        rows, columns = block.split("x") if isinstance(block, str) else block
        self._tiles.add((int(rows), int(columns)))

    def read(self, layer: StoredLayer) -> Weight:
        if not self._bits:
            raise layer.refusal("config.json has no scheme for weights")
        if _ZEROS not in layer and not self._may_be_symmetric:
            raise layer.refusal(f"it is asymmetric, but has no {_ZEROS}")
        tiling = ScaleGrid(layer, "weight_scale", self._tiles)
        order = layer.order("weight_g_idx", tiling.group)
        if "weight_packed" in layer:
            bits = layer.bits("weight_packed", 1, self._bits)
            layer.check("weight_packed", ("I32",), layer.outputs, count_of(layer.inputs * bits, 32))
        elif layer.dtype("weight") == "F8_E4M3":
            if order is not None or (_ZEROS in layer and layer.load(_ZEROS).float().any()):
                raise layer.refusal("FP8 with zero points or reordered groups is not supported")
            return read_fp8(layer, tiling)
        else:
            bits = 8
            layer.check("weight", ("I8", "F8_E4M3"), layer.outputs, layer.inputs)
        zeros = _zeros(layer, tiling, bits)
        if layer.dry:
            return layer.empty(
                INTEGER_FORMATS[bits], tiling.group, order, has_zeros=_ZEROS in layer
            )
        if "weight_packed" in layer:
            data = as_bytes(layer.load("weight_packed"))
        else:
            data = layer.load("weight").view(torch.uint8).bitwise_xor_(128)
        scales = tiling.scales()
        return layer.weight(INTEGER_FORMATS[bits], data, scales, zeros, tiling.group, order)


def _zeros(layer: StoredLayer, tiling: ScaleGrid, bits: int) -> torch.Tensor | None:
    """Signed bytes, or packed like the weights but along the outputs. A dry run only checks."""
    if _ZEROS not in layer:
        return None
    down, across = tiling.grid
    if layer.dtype(_ZEROS) == "I32":
        layer.check(_ZEROS, ("I32",), count_of(down * bits, 32), across)
        return None if layer.dry else tiling.by_row(unpack(layer.load(_ZEROS).T, bits).T[:down])
    layer.check(_ZEROS, ("I8", "I32"), *layer.shape("weight_scale"))
    if layer.dry:
        return None
    return tiling.by_row((layer.load(_ZEROS).int() + (1 << bits - 1)).to(torch.uint8))
