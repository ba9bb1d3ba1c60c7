"""The torch path on a CPU, with weights reordered once for oneDNN rather than at each call."""

from typing import Any

import torch

from dynamo_mm.kernels.backend import Kernels
from dynamo_mm.kernels.reference import Linear
from dynamo_mm.kernels.weight import Weight


def onednn_supports(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype == torch.float32


class OneDnnLinear(Linear):
    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        # The packed form cannot be indexed, so a tied table goes back to the plain one for good.
        self._weight = self._weight.to_dense()
        return super().rows(ids)

    def _product(self, x: torch.Tensor) -> torch.Tensor:
        if not self._weight.is_mkldnn or not len(x):
            return torch.nn.functional.linear(x, self._weight.to_dense(), self._bias)
        return torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, "none", [], "")


class OneDnnKernels(Kernels):
    # A call to oneDNN costs six times a plain one, which a smaller weight does not pay back.
    least_packed = 512 * 512

    def _linear(self, weight: Weight, *rest: Any) -> Linear:
        if weight.format != "float" or weight.data.numel() < self.least_packed:
            return super()._linear(weight, *rest)
        packed = torch.ops.mkldnn._reorder_linear_weight(weight.data.contiguous())
        return OneDnnLinear(packed, *rest)
