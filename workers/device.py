"""The device that a worker computes on."""

import os

import torch

from dynamo_mm.errors import StartupError


def choose_device(gpu_share: float) -> torch.device:
    """Raises StartupError if the worker was given a GPU that it cannot use."""
    if gpu_share <= 0:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise StartupError(
            f"it was given a GPU, but {_why_no_cuda()}. "
            "To run on the CPU, pass --gpus 0 and no --devices"
        )
    return torch.device("cuda:0")


def _why_no_cuda() -> str:
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    cause = "torch finds none"
    if visible is not None:
        cause += f" with CUDA_VISIBLE_DEVICES={visible!r}"
    try:
        torch.cuda.init()  # `is_available` keeps the driver's complaint to itself
    except RuntimeError as error:
        cause += f" ({' '.join(str(error).split())})"
    return cause
