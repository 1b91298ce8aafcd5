"""Arrays as torch tensors. torch is an extra, and is imported on first use."""

from typing import Any

import numpy as np

from replaysvc.core.errors import InvalidRequest, ReplayError, quoted
from replaysvc.core.nested import map_leaves


def import_torch() -> Any:
    try:
        import torch
    except ImportError:
        raise ReplayError("Tensors need PyTorch: pip install torch") from None
    return torch


def to_tensors(value: Any, device: Any = None, *, pin_memory: bool = False) -> Any:
    """An array, a tensor or a nested dict of them, as tensors. Only pinning or another device copies."""
    torch = import_torch()
    # Pinned memory exists only where there is an accelerator to copy to.
    pinned = pin_memory and torch.cuda.is_available()

    def convert(leaf: Any) -> Any:
        tensor = as_tensor(torch, leaf)
        if pinned and tensor.is_cpu:
            tensor = tensor.pin_memory()
        return tensor if device is None else tensor.to(device, non_blocking=pinned)

    return map_leaves(convert, value)


def as_tensor(torch: Any, array: Any) -> Any:
    try:
        return torch.from_numpy(array)
    except TypeError:
        if torch.is_tensor(array):
            return array
        if array.dtype.name == "bfloat16":
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        raise InvalidRequest(f"PyTorch has no dtype for arrays of {quoted(array.dtype.name)}.") from None


def as_index(action: Any) -> Any:
    """A discrete action's tensor as int64, which indexing and `gather` want. Others are left alone."""
    return action if action.is_floating_point() or action.is_complex() else action.long()


def to_host(value: Any) -> Any:
    """Bring a tensor to the CPU, since losses and value estimates come from wherever the network is."""
    return value.cpu() if hasattr(value, "cpu") else value
