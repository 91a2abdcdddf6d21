"""Linear layers with prepacked weights. On a CPU, `F.linear` is slow at the few rows of a decode step.

The operators are private to torch and differ by processor, so each is tried before it is trusted.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Container
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

# A bfloat16 weight is a float16 exactly, unless it is so tiny that it rounds by at most this much.
_FLOAT16_ROUNDING = 2**-25
_FLOAT16_MAX = 65504
_MAX_THREADS = 4  # torch packs on one, and each holds a layer in float32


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
        self._packed = kernel.pack(weight.float().contiguous(), layer.bias)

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


def pack_linears(
    model: nn.Module, on_progress: Callable[[int, int], None], spared: Container[nn.Module] = ()
) -> str:
    """Replace the model's linear layers, a few at a time. Returns the path that most weights take."""
    kernels = [kernel for kernel in (FLOAT16, FLOAT32) if _works(kernel)]
    sizes = {
        n: _matrix(m).numel()
        for n, m in model.named_modules()
        if type(m) in (nn.Linear, Conv1D) and m not in spared
    }

    def pack(name: str) -> str:
        layer = model.get_submodule(name)
        if kernel := next((kernel for kernel in kernels if _keeps(kernel, _matrix(layer))), None):
            model.set_submodule(name, PackedLinear(layer, kernel))
            return kernel.name
        layer.float()
        return "plain"

    names, num_weights = sorted(sizes, key=lambda name: -sizes[name]), Counter(plain=0)
    with ThreadPoolExecutor(min(_MAX_THREADS, torch.get_num_threads())) as pool:
        for index, path in enumerate(pool.map(pack, names)):
            num_weights[path] += sizes[names[index]]
            on_progress(index + 1, len(names))
    return num_weights.most_common(1)[0][0]


def _matrix(layer: Any) -> Tensor:
    weight: Tensor = layer.weight.detach()
    return weight.T if isinstance(layer, Conv1D) else weight


def _keeps(kernel: Kernel, weight: Tensor) -> bool:
    if kernel is FLOAT32:
        return True
    if weight.element_size() == 2:
        return all(abs(float(end)) <= _FLOAT16_MAX for end in torch.aminmax(weight))
    return all(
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
