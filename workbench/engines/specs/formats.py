"""These tables say how each engine loads weights that are stored quantized, on each kind of device."""

from collections.abc import Callable
from dataclasses import dataclass

from workbench.types.options import DType
from workbench.types.plan import Device, Packing


@dataclass(frozen=True, kw_only=True)
class WeightFormat:
    """A WeightFormat says what an engine needs for one `quant_method`, and whether the weights stay small."""

    reads: Callable[[Packing], bool] = lambda _: True  # this variant of it
    min_capability: int = 0  # of an NVIDIA GPU: 75 stands for 7.5
    stays_packed: Callable[[Device], bool] = lambda _: True  # or else it is unpacked to the model's dtype
    extra: str | None = None  # what must be installed
    packed_extra: str | None = None  # and what only where it stays packed
    gpu_dtypes: tuple[DType, ...] = ("bfloat16", "float16", "float32")


def _from_capability(least: int) -> Callable[[Device], bool]:
    return lambda device: (device.capability or 0) >= least


def _is_plain_4bit(packing: Packing) -> bool:
    return packing.bits == 4 and not packing.has_group_index


UNREADABLE = WeightFormat(reads=lambda _: False)
_HALF: tuple[DType, ...] = ("bfloat16", "float16")

OF_TRANSFORMERS = {
    "bitsandbytes": WeightFormat(extra="bitsandbytes"),
    "awq": WeightFormat(extra="gptqmodel", gpu_dtypes=("float16", "float32")),
    "gptq": WeightFormat(extra="gptqmodel"),
    "fp8": WeightFormat(stays_packed=_from_capability(89), packed_extra="kernels"),
    "mxfp4": WeightFormat(
        stays_packed=_from_capability(75), packed_extra="kernels", gpu_dtypes=("bfloat16",)
    ),
    # It loads packed, and unpacks at the first forward pass.
    "compressed-tensors": WeightFormat(extra="compressed-tensors", stays_packed=lambda _: False),
}
OF_MLX = {
    **dict.fromkeys(("mlx", "mxfp4", "mxfp8", "bitnet", "modelopt"), WeightFormat()),
    **dict.fromkeys(("awq", "gptq"), WeightFormat(reads=_is_plain_4bit)),
    "compressed-tensors": WeightFormat(reads=lambda p: _is_plain_4bit(p) and p.group_size in (16, 32)),
}
OF_VLLM = {
    **dict.fromkeys(("awq", "gptq", "fp8"), WeightFormat(gpu_dtypes=_HALF)),
    "bitsandbytes": UNREADABLE,
    "mxfp4": WeightFormat(min_capability=80, gpu_dtypes=("bfloat16",)),
    "compressed-tensors": WeightFormat(gpu_dtypes=_HALF),
}
OF_SGLANG = {
    **dict.fromkeys(("awq", "compressed-tensors"), WeightFormat(gpu_dtypes=_HALF)),
    **dict.fromkeys(("gptq", "fp8"), WeightFormat(min_capability=80, gpu_dtypes=_HALF)),
    "mxfp4": WeightFormat(min_capability=80, gpu_dtypes=("bfloat16",)),
}
