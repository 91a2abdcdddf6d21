"""Linear layers with prepacked weights. On a CPU, `F.linear` is slow at the few rows of a decode step.

The operators are private to torch and differ by processor, so each is tried before it is trusted.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

# A bfloat16 weight is a float16 exactly, unless it is so tiny that it rounds by at most this much.
_FLOAT16_ROUNDING = 2**-25


@dataclass(frozen=True)
class Kernel:
    name: str
    bytes_per_weight: int
    pack: Callable[[Tensor, Tensor | None], Any]
    apply: Callable[[Tensor, Any], Tensor]
    unpack: Callable[[Any], Tensor]


FLOAT16 = Kernel(  # float16 in memory, float32 arithmetic
    "packed-float16",
    2,
    lambda weight, bias: torch.ops.quantized.linear_prepack_fp16(weight, bias),
    lambda rows, packed: torch.ops.quantized.linear_dynamic_fp16(rows, packed),
    lambda packed: torch.ops.quantized.linear_unpack_fp16(packed)[0],
)
FLOAT32 = Kernel(
    "packed-float32",
    4,
    lambda weight, bias: (torch.ops.mkldnn._reorder_linear_weight(weight, 16), bias),
    lambda rows, packed: torch.ops.mkldnn._linear_pointwise(rows, *packed, "none", [], ""),
    lambda packed: packed[0].to_dense(),
)


class PackedLinear(nn.Module):
    def __init__(self, layer: Any, kernel: Kernel) -> None:
        super().__init__()
        weight = _matrix(layer)
        self.out_features, self.in_features = weight.shape
        self.bias = layer.bias
        self.kernel = kernel
        self.num_bytes = weight.numel() * kernel.bytes_per_weight
        self._transposed = isinstance(layer, Conv1D)
        self._packed = kernel.pack(weight.contiguous(), layer.bias)

    @cached_property
    def weight(self) -> Tensor:
        """Only for model code that reaches into a layer. It costs a second copy."""
        weight = self.kernel.unpack(self._packed)
        return weight.T if self._transposed else weight

    def forward(self, rows: Tensor) -> Tensor:
        # Or torch asks the packed weights for an override, at the price of a C++ exception a call.
        with torch._C.DisableTorchFunction():
            return self.kernel.apply(rows, self._packed)


def as_function(layer: Any) -> Callable[[Tensor], Tensor]:
    """For a caller that has disabled torch functions itself."""
    if not isinstance(layer, PackedLinear):
        return layer.forward  # type: ignore[no-any-return]
    apply, packed = layer.kernel.apply, layer._packed
    return lambda rows: apply(rows, packed)


def pack_linears(model: nn.Module, on_progress: Callable[[int, int], None]) -> str:
    """Replace the model's linear layers one by one. Returns the name of the path that most weights take."""
    kernels = [kernel for kernel in (FLOAT16, FLOAT32) if _works(kernel)]
    names = [name for name, module in model.named_modules() if type(module) in (nn.Linear, Conv1D)]
    num_weights = {"plain": 0}
    for index, name in enumerate(names):
        layer, path = model.get_submodule(name), "plain"
        weight = _matrix(layer)
        if kernel := next((kernel for kernel in kernels if _keeps(kernel, weight)), None):
            model.set_submodule(name, PackedLinear(layer, kernel))
            path = kernel.name
        num_weights[path] = num_weights.get(path, 0) + weight.numel()
        on_progress(index + 1, len(names))
    return max(num_weights, key=lambda path: num_weights[path])


def _matrix(layer: Any) -> Tensor:
    weight: Tensor = layer.weight.detach()
    return weight.T if isinstance(layer, Conv1D) else weight


def _keeps(kernel: Kernel, weight: Tensor) -> bool:
    if weight.dtype != torch.float32:
        return False
    return kernel is FLOAT32 or all(
        bool((part.half().float() - part).abs_().max() <= _FLOAT16_ROUNDING) for part in weight.split(256)
    )


def _works(kernel: Kernel) -> bool:
    generator = torch.Generator().manual_seed(0)
    weight, rows = torch.randn(2, 24, 40, generator=generator, dtype=torch.float32).half().float()
    bias = rows[:, 0].contiguous()
    try:
        with warnings.catch_warnings(action="ignore"):
            packed = kernel.pack(weight, bias)
            right = torch.allclose(kernel.apply(rows[None], packed), rows @ weight.T + bias, atol=1e-4)
            return right and torch.equal(kernel.unpack(packed), weight)
    except (AttributeError, RuntimeError):  # missing from this build, or from this processor
        return False
