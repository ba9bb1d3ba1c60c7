"""Chooses the fastest kernels that a device can run."""

import torch

from dynamo_mm.kernels.reference import Kernels


def default_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the processor computes in it, else float32."""
    if device.type == "cuda":
        supported = torch.cuda.get_device_capability(device)[0] >= 8
    else:
        supported = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if supported else torch.float32


def select_kernels(
    device: torch.device, dtype: torch.dtype, quantization: str | None = None
) -> Kernels:
    if quantization not in (None, "int8"):
        raise ValueError(f"quantization {quantization!r} is not supported; use 'int8' or none")
    return Kernels(device, dtype, quantization, "torch operators")
