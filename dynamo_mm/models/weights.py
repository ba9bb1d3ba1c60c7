"""Builds the kernels' layers from named tensors, one at a time."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

import torch

from dynamo_mm.kernels import Kernels, Linear, Norm, PagedAttention, Weight
from dynamo_mm.models.checkpoint import TensorSource
from dynamo_mm.models.config import require
from dynamo_mm.models.rounding import quantize

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "silu": "silu",
}


def kernel_activation(name: str) -> str:
    """The kernels' name for an activation that a config names."""
    require("activation", name, *_ACTIVATIONS)
    return _ACTIVATIONS[name]


class Weights:
    def __init__(self, source: TensorSource, kernels: Kernels, quantization: str | None) -> None:
        self.source = source
        self.kernels = kernels
        self.quantization = quantization
        self.bytes_loaded = 0

    def tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self._stack({name: shape[0]}, "", shape[1:], dtype or self.kernels.dtype)

    def embedding(self, name: str, *shape: int) -> Callable[[torch.Tensor], torch.Tensor]:
        """From token ids to their rows."""
        table = self._stack({name: shape[0]}, ".weight", shape[1:], self.kernels.dtype)
        return partial(torch.index_select, table, 0)

    def attention(self, heads: int, kv_heads: int, *rest: Any, **options: Any) -> PagedAttention:
        """`Kernels.attention`, for the heads whose weights are loaded."""
        return self.kernels.attention(heads, kv_heads, *rest, **options)

    def share(self, count: int) -> range:
        """Which of `count` independent parts, such as experts, to load."""
        return range(count)

    def total(self) -> Callable[[torch.Tensor], torch.Tensor]:
        """From the sum over the parts of `share` to the sum over all."""
        return lambda values: values

    def norm(
        self, name: str, width: int, eps: float, kind: Literal["rms", "layer"] = "rms"
    ) -> Norm:
        weight = self.tensor(f"{name}.weight", width, dtype=torch.float32)
        bias = self.tensor(f"{name}.bias", width, dtype=torch.float32) if kind == "layer" else None
        return Norm(weight, bias, eps, kind)

    def linear(
        self,
        outputs: Mapping[str, int],
        *inputs: int,
        bias: bool = True,
        activation: str | None = None,
        norm: Norm | None = None,
        scale: str | None = None,
    ) -> Linear:
        """One product for all `outputs`, each a layer's name and width.

        Several `inputs` are the shape of a patch convolution, which is never quantized.
        `scale` names a tensor with a factor per output.
        """
        weight = self._stack(outputs, ".weight", inputs, self.kernels.dtype).flatten(1)
        offsets = self._stack(outputs, ".bias", (), self.kernels.dtype) if bias else None
        factors = self.tensor(scale, len(weight)) if scale else None
        # Arithmetic in a dry run would import torch's compiler.
        if factors is not None and not weight.is_meta:
            weight *= factors[:, None]
            offsets = None if offsets is None else offsets * factors
        matrix = Weight.of(weight)
        if len(inputs) == 1:
            matrix = quantize(matrix, self.quantization, next(iter(outputs)), norm)
        return self.kernels.linear(matrix, offsets, activation=activation, norm=norm)

    def _stack(
        self, rows: Mapping[str, int], suffix: str, shape: tuple[int, ...], dtype: torch.dtype
    ) -> torch.Tensor:
        out = torch.empty(sum(rows.values()), *shape, dtype=dtype, device=self.kernels.device)
        for name, part in zip(rows, out.split_with_sizes(list(rows.values())), strict=True):
            self.source.read(name + suffix, part)
        self.bytes_loaded += out.nbytes
        return out
