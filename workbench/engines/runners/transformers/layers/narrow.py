"""Compute in float32 with a model that was read in 16 bits, so that no float32 copy of it ever exists."""

from functools import partial
from typing import Any

from torch import Tensor, nn


def widen_arithmetic(model: Any) -> None:
    """Make the model compute in float32.

    The large matrices stay as they are stored. Each is widened, exactly, for the moment of its use.
    """
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if parameter.dim() < 2:
                parameter.data = parameter.data.float()
        if isinstance(module, nn.Embedding):
            module.weight.data = module.weight.data.clone()  # it outlives the file's mapping
            module.register_forward_hook(lambda _module, _args, rows: rows.float())
        elif isinstance(module, nn.Linear):
            module.forward = partial(_linear, module.weight, module.bias)  # type: ignore[method-assign]


def _linear(weight: Tensor, bias: Tensor | None, rows: Tensor) -> Tensor:
    return nn.functional.linear(rows, weight.float(), bias)
