"""Multiply by a view's float32 weights where they lie, through oneDNN.

torch's default on x86 is MKL, which takes twice as long on AMD's processors.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

_LEAST_WEIGHTS = 2**16  # for fewer, as in a LoRA, the call costs more than it saves


class OneDnnLinear(nn.Linear):
    """A OneDnnLinear computes what nn.Linear does, without gradients."""

    def forward(self, rows: Tensor) -> Tensor:
        return _multiply(rows, self.weight, self.bias) if rows.numel() else super().forward(rows)


def use_onednn(view: nn.Module) -> None:
    for module in view.modules() if _works() else ():
        if type(module) is nn.Linear and type(weight := module.weight) is nn.Parameter:
            is_plain = weight.dtype == torch.float32 and weight.is_cpu and weight.is_contiguous()
            if is_plain and weight.numel() >= _LEAST_WEIGHTS:
                module.__class__ = OneDnnLinear


def _multiply(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    operator: Any = torch.ops.mkldnn._linear_pointwise
    product: Tensor = operator(rows.contiguous(), weight, bias, "none", [], "")
    return product


@cache
def _works() -> bool:
    """Try the operator, since it is not public, and some builds lack it."""
    rows = torch.arange(6, dtype=torch.float32, device="cpu").view(2, 3)
    try:
        return torch.equal(_multiply(rows, rows, rows[:, 0].clone()), rows @ rows.T + rows[:, 0])
    except (AttributeError, RuntimeError):
        return False
