"""`quant_method: fp8`: e4m3 weights, with a scale for each block or for the whole matrix."""

from dynamo_mm.kernels import Weight
from dynamo_mm.models.config import Json, require
from dynamo_mm.models.loading.formats.reader import Reader, StoredLayer
from dynamo_mm.models.loading.formats.scaled import ScaleGrid, read_fp8


class Fp8(Reader):
    parts = frozenset({"weight", "weight_scale", "weight_scale_inv"})

    def __init__(self, config: Json) -> None:
        require("FP8 fmt", config.get("fmt") or "e4m3", "e4m3")
        require("FP8 expert_dtype", config.get("expert_dtype") or "fp8", "fp8")
        # GPTQModel writes this key, and divides by scales of the same name.
        require("FP8 weight_scale_semantics", config.get("weight_scale_semantics"), None)
        rows, columns = config.get("weight_block_size") or (0, 0)
        self._tiles = {(int(rows), int(columns))}

    def read(self, layer: StoredLayer) -> Weight:
        # Despite its name, it multiplies.
        part = "weight_scale_inv" if "weight_scale_inv" in layer else "weight_scale"
        return read_fp8(layer, ScaleGrid(layer, part, self._tiles))
