"""Chooses the fastest kernels that a device can run."""

import os
from importlib.util import find_spec

import torch

from dynamo_mm.errors import StartupError
from dynamo_mm.kernels.backend import Kernels
from dynamo_mm.kernels.cpu import backend
from dynamo_mm.kernels.cpu.onednn import OneDnnKernels, onednn_supports

INSTRUCTION_SET = "DYNAMO_MM_INSTRUCTION_SET"


def default_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the processor or our kernels compute in it, else float32."""
    if device.type == "cuda":
        supported = torch.cuda.get_device_capability(device)[0] >= 8
    else:
        supported = torch.cpu._is_avx512_bf16_supported() or not _why_not_native(torch.bfloat16)
    return torch.bfloat16 if supported else torch.float32


def select_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    if device.type == "cuda" and find_spec("triton"):
        # Imported late: Triton takes time and memory that a CPU worker has no use for.
        from dynamo_mm.kernels.cuda.backend import TritonKernels

        return TritonKernels(device, dtype)
    if device.type != "cpu":
        reason = "Triton is not installed" if device.type == "cuda" else f"the device is {device}"
        return Kernels(device, dtype, _slow(reason))
    obstacle = _why_not_native(dtype)
    if obstacle is None:
        return backend.NativeKernels(_instruction_set())
    fallback = OneDnnKernels if onednn_supports(dtype) else Kernels
    return fallback(device, dtype, _slow(obstacle))


def _instruction_set() -> str:
    available = list(backend.instruction_sets())
    wanted = os.environ.get(INSTRUCTION_SET) or available[0]
    if wanted not in available:
        raise StartupError(f"{INSTRUCTION_SET} is {wanted!r}; this processor runs {available}")
    return wanted


def _slow(reason: str) -> str:
    return f"torch operators, which are slower, because {reason}"


def _why_not_native(dtype: torch.dtype) -> str | None:
    if dtype != torch.bfloat16:
        return f"the C++ kernels need bfloat16 and the dtype is {str(dtype).removeprefix('torch.')}"
    try:
        available = backend.instruction_sets()
    except ImportError as error:
        return f"the C++ kernels are missing; the install builds them with g++ ({error})"
    return None if available else "this processor lacks AVX2"
