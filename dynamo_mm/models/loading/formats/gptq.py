"""GPTQ: `qweight` [inputs, outputs] packed along the inputs, and `qzeros` along the outputs."""

from dynamo_mm.errors import StartupError
from dynamo_mm.kernels import Weight
from dynamo_mm.models.config import Json, require
from dynamo_mm.models.loading.checkpoint import FLOAT_TYPES
from dynamo_mm.models.loading.formats.reader import (
    INTEGER_FORMATS,
    Reader,
    StoredLayer,
    as_bytes,
    count_of,
    unpack,
)

_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


class Gptq(Reader):
    parts = frozenset({"qweight", "qzeros", "scales", "g_idx"})

    def __init__(self, config: Json) -> None:
        layout = config.get("checkpoint_format") or config.get("format") or "gptq"
        layout = "marlin" if config.get("is_marlin_format") else layout.lower()
        require("GPTQ checkpoint_format", layout, "gptq", "gptq_v2")
        require("GPTQ pack_dtype", config.get("pack_dtype") or "int32", "int32")
        self._zeros_are_one_low = layout == "gptq"
        # `dynamic` gives some layers other settings.
        changes = (config.get("dynamic") or {}).values()
        schemes = [config, *(config | (change or {}) for change in changes)]
        for scheme in schemes:
            require("GPTQ bits", scheme.get("bits"), *INTEGER_FORMATS)
            for feature in ("rotation", "adapter"):
                if scheme.get(feature):
                    raise StartupError(f"the model uses GPTQ with a {feature!r}: not supported")
        self._bits = {int(scheme["bits"]) for scheme in schemes}
        self._groups = {int(scheme.get("group_size", 128)) for scheme in schemes}
        self._symmetric = all(scheme.get("sym", True) for scheme in schemes)

    def read(self, layer: StoredLayer) -> Weight:
        outputs, bits = layer.outputs, layer.bits("qweight", 0, self._bits)
        layer.check("qweight", ("I32",), count_of(layer.inputs * bits, 32), outputs)
        groups = (*layer.shape("scales"), 1)[0]
        layer.check("scales", FLOAT_TYPES, groups, outputs)
        layer.check("qzeros", ("I32",), groups, count_of(outputs * bits, 32))
        group = layer.span(layer.inputs, groups, self._groups)
        format, order = INTEGER_FORMATS[bits], layer.order("g_idx", group)
        if layer.dry:
            return layer.empty(format, group, order, has_zeros=not self._symmetric)
        words = layer.load("qzeros")
        if self._zeros_are_one_low:
            # On whole words, as GPTQModel subtracted it: a zero of 0 borrowed from its neighbour.
            words += _ONE_IN_EACH_FIELD[bits]
        data, zeros = as_bytes(layer.load("qweight").T), unpack(words, bits)[:, :outputs].T
        return layer.weight(format, data, layer.load("scales").T, zeros, group, order)
