"""Arrays as torch tensors. torch is an extra, and is imported on first use."""

from typing import Any

import numpy as np

from replaysvc.errors import ReplayError
from replaysvc.schema import Array


def import_torch() -> Any:
    try:
        import torch
    except ImportError:
        raise ReplayError("Tensors need PyTorch: pip install torch") from None
    return torch


def to_tensor(array: Array, device: Any = None, *, pin_memory: bool = False) -> Any:
    torch = import_torch()
    if array.dtype.name == "bfloat16":
        tensor = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    else:
        tensor = torch.from_numpy(array)
    # Pinned memory exists only where there is an accelerator to copy to.
    pinned = pin_memory and torch.cuda.is_available()
    if pinned:
        tensor = tensor.pin_memory()
    return tensor if device is None else tensor.to(device, non_blocking=pinned)
