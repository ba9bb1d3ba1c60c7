"""Writes `library_layers.safetensors`: layers packed by AutoGPTQ, GPTQModel and AutoAWQ themselves.

To spare their many dependencies, only the file with each one's packer is run. Put the
packages of auto-gptq 0.7.1, gptqmodel 7.7.0 and autoawq 0.2.7 in FOLDER, without dependencies:

    python -m tests.models.library_layers FOLDER
"""

import importlib.machinery
import sys
from functools import cache
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock, patch

import torch
from safetensors.torch import save_file

from tests.support.packing import Awq, Gptq, rounded

FILE = Path(__file__).with_suffix(".safetensors")
OUTPUTS, INPUTS = 32, 96
LAYERS = {
    "auto_gptq.symmetric": Gptq(4, 32, sym=True),
    "auto_gptq.desc_act": Gptq(4, 32, desc_act=True),
    "auto_gptq.short_group": Gptq(8, 64, desc_act=True),
    "auto_gptq.whole_row": Gptq(8, -1, sym=True),
    "gptqmodel.v2": Gptq(4, 32, desc_act=True, layout="gptq_v2"),
    "gptqmodel.v2_in_8_bits": Gptq(8, 32, layout="gptq_v2"),
    "gptqmodel.v1": Gptq(4, 32),
    "gptqmodel.v1_in_8_bits": Gptq(8, 32),
    "awq.gemm": Awq(32),
}


@cache
def _module(folder, name):
    """One module of a package, with mocks for whatever else it imports of that or lacks."""
    package, source = name.partition(".")[0], folder / name.replace(".", "/")
    real_import = __import__

    def lenient(wanted, globals=None, locals=None, fromlist=(), level=0):
        if (globals or {}).get("__name__") != name:
            return real_import(wanted, globals, locals, fromlist, level)
        if level or wanted.startswith((package, "autogptq")):
            return MagicMock(try_import=lambda _: (None, ""), get_best_device=lambda: "cpu")
        try:
            return real_import(wanted, globals, locals, fromlist, level)
        except ImportError:
            return MagicMock()

    module = sys.modules[name] = ModuleType(name)
    path = source / "__init__.py" if source.is_dir() else source.with_suffix(".py")
    with patch("builtins.__import__", lenient):
        importlib.machinery.SourceFileLoader(name, str(path)).exec_module(module)
    return module


def pack_layer(folder, library, scheme, weight):
    """The values that the layer stands for, and its tensors."""
    outputs, inputs = weight.shape
    bits, symmetric = getattr(scheme, "bits", 4), getattr(scheme, "sym", False)
    groups = torch.arange(inputs) // (scheme.group if scheme.group > 0 else inputs)
    if getattr(scheme, "desc_act", False):
        groups = groups[torch.randperm(inputs)]
    _, scales, zeros, values = rounded(weight, bits, groups, symmetric)
    linear = torch.nn.Linear(inputs, outputs, bias=False)
    linear.weight.data = values
    if library == "awq":
        kind = _module(folder, "awq.modules.linear.gemm").WQLinear_GEMM
        layer = kind.from_linear(linear, bits, scheme.group, scales=scales.T, zeros=zeros.T)
    elif library == "auto_gptq":
        kind = _module(folder, "auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
        layer = kind(bits, scheme.group, inputs, outputs, bias=False)
        layer.pack(linear, scales, zeros, groups.int())
    else:
        layer = _gptqmodel(folder, scheme, linear, scales, zeros, groups.int())
    return values, {name: tensor.contiguous() for name, tensor in layer.state_dict().items()}


def _gptqmodel(folder, scheme, linear, *rest):
    module = _module(folder, "gptqmodel.nn_modules.qlinear")
    layer = module.PackableQuantLinear.__new__(module.PackableQuantLinear)
    torch.nn.Module.__init__(layer)
    vars(layer).update(bits=scheme.bits, maxq=2**scheme.bits - 1, pack_factor=32 // scheme.bits)
    vars(layer).update(pack_dtype=torch.int32, pack_dtype_bits=32, planar=False)
    vars(layer).update(pack_np_dtype="int32", pack_np_math_dtype="uint32")
    layer.pack_original(linear, *rest)
    if scheme.layout == "gptq":
        tools = _module(folder, "gptqmodel.utils.model")
        tools.BaseQuantLinear = module.BaseQuantLinear
        tools.convert_gptq_v2_to_v1_format_module(layer, layer)
    return layer


def main(folder):
    torch.manual_seed(0)
    tensors = {}
    for name, scheme in LAYERS.items():
        library, weight = name.partition(".")[0], torch.randn(OUTPUTS, INPUTS)
        if library != "auto_gptq":  # which cannot write a zero of 0
            weight[3].abs_()
        tensors[f"{name}_values"], parts = pack_layer(folder, library, scheme, weight)
        tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
    save_file(tensors, FILE)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
