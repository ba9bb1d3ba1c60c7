"""`--quantization`: rounds float weights to integers as they load."""

import torch

from dynamo_mm.kernels import Norm, Weight


def quantize(weight: Weight, quantization: str | None, layer: str, norm: Norm | None) -> Weight:
    """`layer` is its name in the checkpoint, and `norm` the one before it.

    A weight that is already packed stays as it is. On the meta device only the size is right.
    """
    if quantization is None or weight.format != "float":
        return weight
    if weight.data.is_meta:
        return Weight.empty("int8", weight.outputs, weight.inputs, weight.inputs, has_zeros=False)
    scales = weight.data.abs().amax(dim=1, keepdim=True).float().clamp(min=1e-30) / 127
    levels = (weight.data / scales).round_().add_(128).to(torch.uint8)
    return Weight("int8", levels, weight.inputs, scales, None, weight.inputs)
