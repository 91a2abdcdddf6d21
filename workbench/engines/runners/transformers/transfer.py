"""Copy small tensors to the device without blocking."""

from typing import Any

import torch
from torch import Tensor


def send(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Return `values` as a tensor on `device`.

    A plain copy to a CUDA device would wait for all the work that is queued there.
    """
    return torch.as_tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=device.type == "cuda")
