"""Copies between the host and a device that do not wait for the step that is running.

A copy from pageable memory may wait, so each goes through a pinned buffer of its own. torch lends
those from a pool, and lends one again only once the copy that reads it has finished.
"""

import numpy as np
import torch

HostValues = np.ndarray | torch.Tensor


def to_device(values: HostValues, device: torch.device | str) -> torch.Tensor:
    """On a CPU the result may share the memory of `values`. Elsewhere they may change at once."""
    tensor = _as_tensor(values)
    if torch.device(device).type == "cpu":
        return tensor
    return _pinned(tensor).to(device, non_blocking=True)


def copy_into(target: torch.Tensor, values: HostValues) -> None:
    """For a target whose address must stay. `values` may change at once."""
    tensor = _as_tensor(values)
    target.copy_(tensor if target.is_cpu else _pinned(tensor), non_blocking=True)


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """The result may be read once the device has finished all that was launched before."""
    return tensor if tensor.is_cpu else tensor.to("cpu", non_blocking=True)


def _as_tensor(values: HostValues) -> torch.Tensor:
    if isinstance(values, torch.Tensor):
        return values
    # A tensor cannot be read-only, as the arrays in a message are.
    return torch.from_numpy(values if values.flags.writeable else values.copy())


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    # `pin_memory()` would not copy a tensor that is pinned already, and its owner may change it.
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)
