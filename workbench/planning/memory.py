"""How much memory a model will take. `benchmarks.memory` holds these figures against measured ones."""

from workbench.types.options import DType, LaunchOptions
from workbench.types.plan import LEAN_FAMILIES, Device, Facts

_MB = 10**6
_GPU_RUNTIME_BYTES = 1000 * _MB
_CPU_RUNTIME_BYTES = {"transformers": 440 * _MB, "llama.cpp": 110 * _MB, "mlx": 450 * _MB}
_SERVER_RUNTIME_BYTES = 2000 * _MB  # several processes, each with torch


def width(dtype: DType) -> int:
    return 4 if dtype == "float32" else 2


def runtime_bytes(engine: str, device: Device) -> int:
    """The libraries themselves, and a step's activations."""
    return _CPU_RUNTIME_BYTES.get(engine, _SERVER_RUNTIME_BYTES) if device.id == "cpu" else _GPU_RUNTIME_BYTES


def loading_bytes(engine: str, facts: Facts, options: LaunchOptions, dtype: DType) -> int:
    """The weights, as they are before any packing."""
    if not options.quantize:
        return facts.stored_bytes if facts.quantization else facts.num_parameters * width(dtype)
    whole = 0 if engine == "mlx" else facts.embedding_parameters + facts.head_parameters
    half_bits = 2 * int(options.quantize[0]) + 1  # half a bit is for the scales
    return whole * width(dtype) + (facts.num_parameters - whole) * half_bits // 16


def narrow_dtype(facts: Facts, options: LaunchOptions) -> DType | None:
    """The dtype in which a model can wait to be packed. Other families' code rounds constants to it."""
    is_known = facts.model_type in [name.lower() for name in LEAN_FAMILIES] and not facts.has_own_code
    if not is_known or not facts.is_one_dtype or options.adapter or facts.stored_dtype == "float32":
        return None
    return "float16" if facts.stored_dtype == "float16" else "bfloat16"


def packed_bytes(facts: Facts, options: LaunchOptions) -> int:
    """In float32 on a CPU, linear layers that were stored in 16 bits go back to that. A tied output layer
    becomes a copy of its own."""
    unpacked = facts.embedding_parameters + facts.expert_parameters + facts.vision_parameters
    tied = 0 if facts.head_parameters else facts.embedding_parameters
    linear_bytes = _packed_width(facts, options) * (facts.num_parameters - unpacked + tied)
    return (2 if narrow_dtype(facts, options) else 4) * unpacked + linear_bytes


def packing_bytes(facts: Facts, options: LaunchOptions) -> int:
    """The most that the weights take on their way to being packed."""
    if narrow_dtype(facts, options):  # the output layer, which is the largest, passes through float32
        return packed_bytes(facts, options) + 4 * facts.embedding_parameters
    return 4 * facts.num_parameters


def slack_bytes(facts: Facts, options: LaunchOptions) -> int:
    return 2 * facts.packing_slack if _packed_width(facts, options) == 2 else 0


def _packed_width(facts: Facts, options: LaunchOptions) -> int:
    return 4 if facts.stored_dtype == "float32" or options.adapter else 2
