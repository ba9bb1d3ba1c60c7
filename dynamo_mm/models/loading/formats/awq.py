"""AWQ in its GEMM layout: `qweight` [inputs, outputs] and `qzeros`, packed along the outputs."""

import torch

from dynamo_mm.kernels import Weight
from dynamo_mm.kernels.weight import pack_nibbles
from dynamo_mm.models.config import Json, require
from dynamo_mm.models.loading.checkpoint import FLOAT_TYPES
from dynamo_mm.models.loading.formats.reader import Reader, StoredLayer, count_of, unpack


class Awq(Reader):
    parts = frozenset({"qweight", "qzeros", "scales"})

    def __init__(self, config: Json) -> None:
        for key in ("version", "format", "checkpoint_format"):
            require(f"AWQ {key}", (config.get(key) or "gemm").lower(), "gemm")
        if config.get("backend") == "llm-awq":
            require("AWQ backend", "llm-awq", "autoawq")
        changes = (config.get("dynamic") or {}).values()
        schemes = [config, *(config | (change or {}) for change in changes)]
        for scheme in schemes:
            require("AWQ bits", scheme.get("bits", scheme.get("w_bit", 4)), 4)
        self._groups = {int(s.get("group_size", s.get("q_group_size", 128))) for s in schemes}

    def read(self, layer: StoredLayer) -> Weight:
        outputs, words = layer.outputs, count_of(layer.outputs, 8)
        layer.check("qweight", ("I32",), layer.inputs, words)
        groups = (*layer.shape("scales"), 1)[0]
        layer.check("scales", FLOAT_TYPES, groups, outputs)
        layer.check("qzeros", ("I32",), groups, words)
        group = layer.span(layer.inputs, groups, self._groups)
        if layer.dry:
            return layer.empty("int4", group, has_zeros=True)
        levels, zeros = (_by_output(layer.load(part))[:outputs] for part in ("qweight", "qzeros"))
        return layer.weight("int4", pack_nibbles(levels), layer.load("scales").T, zeros, group)


def _by_output(words: torch.Tensor) -> torch.Tensor:
    """A word holds its four even outputs, and then its four odd ones."""
    return unpack(words, 4).unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1).T
