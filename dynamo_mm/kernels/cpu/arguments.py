"""The C++ kernels trust their arguments, so the checks are made here."""

import torch

from dynamo_mm.kernels.batch import STATES, AttentionBatch
from dynamo_mm.kernels.reference import Norm


def checked(tensor: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    if tensor.shape != shape or tensor.dtype is not dtype or not tensor.is_cpu:
        raise ValueError(
            f"expected {dtype} {list(shape)} on the CPU, "
            f"got {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        )
    return tensor.contiguous()


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def norm_arguments(norm: Norm | None, width: int) -> tuple[int, int, float, bool]:
    """`norm` has been through `Norm.to`, and the caller keeps it alive."""
    if norm is None:
        return 0, 0, 0.0, False
    for part in (norm.weight, norm.bias):
        if part is not None:
            checked(part, (width,), torch.float32)
    return address(norm.weight), address(norm.bias), norm.eps, norm.kind == "layer"


def state_arguments(
    states: torch.Tensor, state_shape: tuple[int, ...], layer: int, batch: AttentionBatch
) -> tuple[int, ...]:
    slots, layers = states.shape[:2]
    is_whole = checked(states, (slots, layers, *state_shape), torch.float32) is states
    if not is_whole or not 0 <= layer < layers:
        raise ValueError(f"the pool of states must be contiguous and have a layer {layer}")
    if batch.block_size != STATES:
        raise ValueError("the batch has blocks in place of states")
    return batch.table.data_ptr(), len(batch.table), states.data_ptr(), slots, layers
