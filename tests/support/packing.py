"""Quantized copies of a checkpoint, each with a twin that holds the same values in floats.

compressed-tensors and FP8 are written by their own libraries. GPTQ and AWQ are packed here, to
spare their heavy libraries: `tests/models/library_layers.py` holds the readers to those.
"""

import json
import re
import shutil
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

# Every matrix but the tables: towers, routers and heads too.
LINEARS = r"(?!.*(embed_tokens|embeddings$|position_embedding|embed_positions|pos_embed))"


def rounded(weight, bits, groups, symmetric):
    """Levels, scales, zeros and the values that they stand for. `groups` names each input's."""
    top = 2**bits - 1
    parts = [weight[:, groups == number] for number in range(int(groups.max()) + 1)]
    low = torch.stack([part.amin(1) for part in parts], 1).clamp(max=-1e-3)
    high = torch.stack([part.amax(1) for part in parts], 1).clamp(min=1e-3)
    if symmetric:
        high = high.maximum(-low)
        low = -high
    scales = ((high - low) / top).half().float()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round()
    levels = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    return levels, scales, zeros, (levels - zeros[:, groups]) * scales[:, groups]


def _words(rows, bits, places=None):
    count = 32 // bits
    fields = F.pad(rows.long(), (0, -rows.shape[1] % count)).unflatten(1, (-1, count))
    return (fields << bits * torch.tensor(places or range(count))).sum(2).int()


@dataclass(frozen=True)
class Gptq:
    bits: int = 4
    group: int = 16
    sym: bool = False
    desc_act: bool = False
    layout: str = "gptq"

    def config(self):
        settings = {"bits": self.bits, "group_size": self.group, "checkpoint_format": self.layout}
        return {"quant_method": "gptq", "sym": self.sym, "desc_act": self.desc_act} | settings

    def __call__(self, weight):
        inputs = weight.shape[1]
        groups = torch.arange(inputs) // (self.group if self.group > 0 else inputs)
        if self.desc_act:
            generator = torch.Generator().manual_seed(0)
            groups = groups[torch.randperm(inputs, generator=generator)]
        levels, scales, zeros, values = rounded(weight, self.bits, groups, self.sym)
        return values, {
            "qweight": _words(levels, self.bits).T,
            "qzeros": _words(zeros.T - int(self.layout == "gptq"), self.bits),
            "scales": scales.T.half(),
            "g_idx": groups.int(),
        }


@dataclass(frozen=True)
class Awq:
    group: int = 16

    def config(self):
        return {"quant_method": "awq", "bits": 4, "group_size": self.group, "version": "GEMM"}

    def __call__(self, weight):
        groups = torch.arange(weight.shape[1]) // self.group
        levels, scales, zeros, values = rounded(weight, 4, groups, False)
        qweight, qzeros = (_words(part.T, 4, [0, 4, 1, 5, 2, 6, 3, 7]) for part in (levels, zeros))
        return values, {"qweight": qweight, "qzeros": qzeros, "scales": scales.T.half()}


@dataclass(frozen=True)
class Fp8:
    """By transformers, which leaves a matrix alone if the blocks do not divide it."""

    block: tuple[int, int] | None = (16, 32)
    scale_fmt: str = "float"

    def config(self):
        settings = {"weight_block_size": self.block, "scale_fmt": self.scale_fmt}
        return {"quant_method": "fp8", "activation_scheme": "dynamic"} | settings

    def __call__(self, weight):
        from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

        owner = SimpleNamespace(quantization_config=SimpleNamespace(**self.config()))
        stored = Fp8Quantize(owner).convert({"x.weight": weight})
        tensors = {name.removeprefix("x."): tensor for name, tensor in stored.items()}
        if len(tensors) > 1:
            weight = Fp8Dequantize(owner)._dequantize_one(*tensors.values(), torch.float32)
        return weight, tensors


@dataclass(frozen=True)
class Compressed:
    layout: str
    weights: dict = field(hash=False)

    def scheme(self):
        from compressed_tensors.quantization import QuantizationScheme

        return QuantizationScheme(targets=["Linear"], weights=self.weights, format=self.layout)

    def config(self):
        from compressed_tensors.quantization import QuantizationConfig

        config = QuantizationConfig(config_groups={"all": self.scheme()}, format=self.layout)
        return json.loads(json.dumps(config.model_dump(), default=str))

    def __call__(self, weight):
        from compressed_tensors.compressors import BaseCompressor

        scheme, compressor = self.scheme(), BaseCompressor.get_value_from_registry(self.layout)
        scales, zeros = calibrate(weight, scheme.weights)
        given = {"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}
        tensors = compressor.compress(given, scheme)
        return compressor.decompress(tensors, scheme)["weight"], tensors


def calibrate(weight, arguments):
    """compressed-tensors' scales and zero points, from each tile's range."""
    from compressed_tensors.quantization.utils import calculate_qparams

    outputs, inputs = weight.shape
    rows, columns = {
        "tensor": (outputs, inputs),
        "channel": (1, inputs),
        "group": (1, arguments.group_size),
        "block": arguments.block_structure,
    }[arguments.strategy]
    padded = F.pad(weight, (0, -inputs % columns, 0, -outputs % rows))
    tiles = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    low, high = tiles.amin((1, 3)), tiles.amax((1, 3))
    if arguments.strategy == "tensor":
        low, high = low.flatten(), high.flatten()
    return calculate_qparams(low, high, arguments)


def pack(source, target, schemes, **config_changes):
    """The quantized folder and its twin. `schemes` is one for all, or maps patterns to them.

    The first pattern that matches a layer's name decides, and the first scheme gives the config.
    """
    schemes = schemes if isinstance(schemes, dict) else {LINEARS: schemes}
    floats = load_file(source / "model.safetensors")
    packed = dict(floats)

    def add(layer, weight):
        scheme = next((s for pattern, s in schemes.items() if re.match(pattern, layer)), None)
        values, tensors = scheme(weight) if scheme else (weight, {"weight": weight})
        packed.update({f"{layer}.{part}": tensor for part, tensor in tensors.items()})
        return values

    for name, tensor in list(floats.items()):
        layer, _, part = name.rpartition(".")
        if part == "weight" and tensor.ndim == 2:
            floats[name] = add(layer, packed.pop(name))
        elif layer.endswith("feed_forward.experts"):  # Llama 4's become linear layers
            names = ["gate_proj", "up_proj"] if part == "gate_up_proj" else [part]
            experts = [
                torch.cat(
                    [
                        add(f"{layer}.{number}.{own}", rows.clone())
                        for own, rows in zip(names, matrix.T.chunk(len(names)), strict=True)
                    ]
                )
                for number, matrix in enumerate(packed.pop(name))
            ]
            floats[name] = torch.stack(experts).transpose(1, 2)

    folders = target / "packed", target / "twin"
    for folder, tensors in zip(folders, (packed, floats), strict=True):
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model.safetensors"))
        tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = next(filter(None, schemes.values())).config() | config_changes
    (folders[0] / "config.json").write_text(json.dumps(config))
    return folders
